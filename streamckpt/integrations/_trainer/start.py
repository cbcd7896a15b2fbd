"""What `resume_from_checkpoint` means: where a call of `train()` starts."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from streamckpt.base.checks import ChosenStep, check_chosen_step
from streamckpt.base.errors import CheckpointNotFoundError
from streamckpt.base.text import name_steps
from streamckpt.integrations._shared import shown, tell
from streamckpt.integrations._stored_run import StoredRun
from streamckpt.integrations._trainer.stock_folder import is_stock_folder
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
        return _take_over_last(output_dir, run)
    if isinstance(wish, str) and wish.isdecimal() and not os.path.isdir(wish):  # As from a command line.
        wish = int(wish)
    is_place = isinstance(wish, str | os.PathLike) and (wish not in ("best", "latest") or os.path.isdir(wish))
    if is_place:
        return _start_at(os.fspath(wish), run)
    step = check_chosen_step(wish)
    return Start() if step is None else _roll_back(run, run.find(step).step)


def _start_at(place: str, run: StoredRun) -> Start:
    named = run.at(place)
    # After `save_model` and `save_state`, a run's own folder looks like one of transformers', but has no optimizer.
    if is_local(named.url) and is_stock_folder(named.url) and not named.contents().has_training:
        return _take_over(named.url, run)
    if named.url.rstrip("/") == run.url.rstrip("/"):
        return Start()
    try:
        found = named.find(None)
    except CheckpointNotFoundError:
        return _start_without(named.url, run)
    own = [each.checksum for each in run.contents().stored]
    if own[-1:] == [found.checksum] and not found.is_whole_url:  # The run itself, by another name.
        return Start()
    if found.checksum in own:
        return _roll_back(run, found.step)
    _warn_of_leaving(run, f"Training goes on from step {found.step} of another run")
    return Start(leaves_run=True, step=found.step, other_run=named)


def _start_without(place: str, run: StoredRun) -> Start:
    """Where to start if `place` holds no checkpoint. That is an error, unless a restarted script would name it."""
    parent, name = os.path.split(place.rstrip("/"))
    number = name.removeprefix(f"{PREFIX_CHECKPOINT_DIR}-")
    example = 500
    contents = run.contents()
    if number != name and number.isdecimal() and contents.has_training:
        if os.path.isdir(place) and get_last_checkpoint(parent) == os.path.join(parent, name):
            return Start()  # A callback has made that folder, and `get_last_checkpoint` has found it.
        if int(number) not in {each.step for each in contents.trained}:
            tell(f"{shown(place)} holds no checkpoint, so the latest of {shown(run.url)} is resumed.")
            return Start()  # It may have been taken over, and deleted since.
        example = int(number)
    raise CheckpointNotFoundError(
        f"resume_from_checkpoint names {shown(place)}, which is no checkpoint of streamckpt or transformers.",
        remedy=f"Pass a step's number, or its folder, such as {shown(run.url_of(example))}.",
    ) from None


def _take_over_last(output_dir: str, run: StoredRun) -> Start:
    """A restart passes over the folder that it has taken over. One that is ahead of the run gets a warning."""
    folder = get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None
    contents = run.contents()
    if folder is None:
        return Start()
    if not contents.has_training:
        return Start(stock_folder=folder)
    folder_step = int(folder.rpartition("-")[2])
    if is_stock_folder(folder) and all(each.step < folder_step for each in contents.stored):
        _warn_of_unused_folder(folder, run)
    return Start()


def _take_over(folder: str, run: StoredRun) -> Start:
    if not run.contents().has_training:
        return Start(stock_folder=folder)
    _warn_of_unused_folder(folder, run)
    return Start()


def _warn_of_unused_folder(folder: str, run: StoredRun) -> None:
    tell(
        f"{shown(folder)} is not used, since {shown(run.url)} has checkpoints of its own, and the latest is resumed. "
        "To go back to that folder, give the Trainer a new run."
    )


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
    steps = sorted(each.step for each in run.contents().trained)
    if steps:
        tell(
            f"{cause}, which abandons {name_steps(steps)} of {shown(run.url)} at its first save. "
            f"{_WHAT_BECOMES_OF_THEM}"
        )
