"""What `resume_from_checkpoint` means: where a call of `train()` starts."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from streamckpt.base.checks import ChosenStep, check_chosen_step
from streamckpt.base.errors import CheckpointNotFoundError
from streamckpt.base.text import name_steps
from streamckpt.integrations._trainer.notices import shown, tell
from streamckpt.integrations._trainer.stock_folder import is_stock_folder
from streamckpt.integrations._trainer.stored_run import StoredRun
from streamckpt.storage import is_local

_WHAT_BECOMES_OF_THEM = (
    "Each is replaced when its step is saved again, and save_total_limit deletes them first. "
    "To keep them, stop now and give this training another output_dir or run."
)


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where training starts. By default, that is the latest that the run has.

    Attributes:
        leaves_run: Whether nothing of the run is resumed, so that its checkpoints are abandoned.
        step: The checkpoint to resume.
        other_run: The run that `step` is of, unless that is the Trainer's own.
        stock_folder: One of transformers' own folders. A snapshot of the run still goes before it.
    """

    leaves_run: bool = False
    step: ChosenStep = None
    other_run: StoredRun | None = None
    stock_folder: str | None = None


def choose_start(wish: Any, run: StoredRun, output_dir: str) -> Start:
    """Collective. Interprets `resume_from_checkpoint`, and warns of the checkpoints that this start abandons."""
    if wish is None:
        return Start()
    if wish is False:
        _warn_of_leaving(run, "resume_from_checkpoint=False starts afresh")
        return Start(leaves_run=True)
    if wish is True:
        folder = get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None
        if folder is None or run.contents().has_training:
            return Start()
        return Start(stock_folder=folder)
    is_place = isinstance(wish, str | os.PathLike) and (wish not in ("best", "latest") or os.path.isdir(wish))
    if is_place:
        return _start_at(os.fspath(wish), run)
    step = check_chosen_step(wish)
    return Start() if step is None else _roll_back(run, run.find(step).step)


def _start_at(place: str, run: StoredRun) -> Start:
    named = run.at(place)
    is_named_as_stock = os.path.basename(named.url).startswith(f"{PREFIX_CHECKPOINT_DIR}-")
    if is_local(named.url) and is_stock_folder(named.url):
        return _take_over(named.url, run)
    if named.url.rstrip("/") == run.url.rstrip("/"):
        return Start()
    try:
        found = named.find(None)
    except CheckpointNotFoundError:
        if is_named_as_stock and os.path.isdir(named.url) and run.contents().has_training:
            return Start()  # A callback has made that folder, and `get_last_checkpoint` has found it.
        raise CheckpointNotFoundError(
            f"resume_from_checkpoint names {shown(named.url)}, which is no checkpoint of streamckpt or transformers.",
            remedy=f"Pass a step's number, or its folder, such as {shown(run.url_of(500))}.",
        ) from None
    if found.checksum in {each.checksum for each in run.contents().stored}:
        return _roll_back(run, found.step) if found.is_whole_url else Start()
    _warn_of_leaving(run, f"Training goes on from step {found.step} of another run")
    return Start(leaves_run=True, step=found.step, other_run=named)


def _take_over(folder: str, run: StoredRun) -> Start:
    if not run.contents().has_training:
        return Start(stock_folder=folder)
    tell(
        f"{shown(folder)} is not used, since {shown(run.url)} has checkpoints of its own, and the latest is resumed. "
        "To go back to that folder, give the Trainer a new run."
    )
    return Start()


def _roll_back(run: StoredRun, step: int) -> Start:
    steps = [each.step for each in run.contents().stored]
    later = steps[steps.index(step) + 1 :] if step in steps else []
    if later:
        tell(
            f"The roll-back to step {step} abandons {name_steps(sorted(later))} of {shown(run.url)} at its first save. "
            f"{_WHAT_BECOMES_OF_THEM}"
        )
    return Start(step=step)


def _warn_of_leaving(run: StoredRun, cause: str) -> None:
    steps = sorted(each.step for each in run.contents().stored if not each.is_adopted)
    if steps:
        tell(
            f"{cause}, which abandons {name_steps(steps)} of {shown(run.url)} at its first save. "
            f"{_WHAT_BECOMES_OF_THEM}"
        )
