"""The event `on_save`: holding it back until a step is stored, and lending callbacks the folder that they expect."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import gather_object
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from streamckpt.integrations._shared import shown, tell
from streamckpt.integrations._trainer.callbacks import intercepting
from streamckpt.integrations._trainer.output_dir import is_remote
from streamckpt.integrations._trainer.stock_folder import is_stock_folder

# The `on_save` of transformers' reporting callbacks does nothing unless one of these attributes says to upload.
_UPLOAD_SWITCHES = ("_log_model", "_log_artifacts", "_should_upload_checkpoint", "sync_checkpoints")
_NO_UPLOAD_AT_SAVES = (None, False, "false", "end")
_BACKDATING_NS = 2_000_000_000  # More than any file system's tick, so that a rewritten file has another time.


def has_listener(trainer: transformers.Trainer) -> bool:
    """Whether any of this rank's callbacks does something in `on_save`."""
    return any(map(_listens, trainer.callback_handler.callbacks))


def _listens(callback: Any) -> bool:
    function = getattr(callback.on_save, "__func__", None)
    if function is transformers.TrainerCallback.on_save:
        return False
    if getattr(function, "__module__", "").startswith("transformers.integrations."):
        return any(getattr(callback, name, None) not in _NO_UPLOAD_AT_SAVES for name in _UPLOAD_SWITCHES)
    return True


def held_back(handler: Any) -> contextlib.AbstractContextManager[None]:
    """Keeps transformers from telling the callbacks of a save, which at that point has only been asked for."""

    def only_reset(args: Any, state: Any, control: transformers.TrainerControl) -> transformers.TrainerControl:
        control.should_save = False
        return control

    return intercepting(handler, "on_save", only_reset)


def announce(trainer: transformers.Trainer) -> None:
    """Collective. Calls `on_save` for the current step, which is stored."""
    with _lent_folder(trainer):
        trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


@contextlib.contextmanager
def _lent_folder(trainer: transformers.Trainer) -> Iterator[None]:
    """Collective. Provides `checkpoint-N` with the model and the trainer's state. What callbacks write there stays."""
    args = trainer.args
    if is_remote(args.output_dir):
        yield
        return
    folder = Path(args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
    if any(gather_object([is_stock_folder(str(folder))])):
        tell(f"on_save finds another training's files in {shown(str(folder))}, since that folder is not overwritten.")
        yield
        return

    earlier = _modification_times(folder)
    lent: dict[Path, int] = {}
    try:
        trainer.save_model(str(folder), _internal_call=True)
        trainer.accelerator.wait_for_everyone()
        if args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            trainer.state.save_to_json(str(folder / TRAINER_STATE_NAME))
            lent = _backdate_new_files(folder, earlier)
        trainer.accelerator.wait_for_everyone()
        yield
        trainer.accelerator.wait_for_everyone()
    finally:
        if args.should_save:
            _take_back(folder, lent)


def _modification_times(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def _backdate_new_files(folder: Path, earlier: dict[Path, int]) -> dict[Path, int]:
    """Returns the times that the new files have afterwards."""
    new = {path: time for path, time in _modification_times(folder).items() if earlier.get(path) != time}
    for path, time in new.items():
        with contextlib.suppress(OSError):  # A mounted bucket may not allow it.
            os.utime(path, ns=(time, time - _BACKDATING_NS))
    return {path: path.stat().st_mtime_ns for path in new}


def _take_back(folder: Path, lent: dict[Path, int]) -> None:
    """Removes the lent files that no callback has rewritten, and the folders that are then empty."""
    for path, time in _modification_times(folder).items():
        if lent.get(path) == time:
            path.unlink()
    for parent, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):  # It is not empty.
            os.rmdir(parent)
