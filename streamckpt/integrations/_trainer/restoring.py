"""Restoring the checkpoint or snapshot at which a Trainer starts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from streamckpt.api.checkpointer import Checkpointer
from streamckpt.base.errors import StateMismatchError, UsageError
from streamckpt.integrations._trainer.notices import tell
from streamckpt.integrations._trainer.start import Start
from streamckpt.integrations._trainer.stored_run import StoredRun

Entries = dict[str, Any]  # The state that a Checkpointer was given. It reads that afresh at each call.

OPTIMIZATION_ENTRIES = ("optim", "sched", "scaler")  # Those that `save_only_model` leaves out.


def restore_start(start: Start, run: StoredRun, checkpointer: Checkpointer, entries: Entries) -> int:
    """Collective. Restores `entries` if there is something to start from, and returns its step."""
    if start.other_run is not None:
        return _restore(functools.partial(start.other_run.restore, entries, start.step), entries)
    if start.leaves_run:
        return 0
    try:
        return _restore(functools.partial(checkpointer.resume, start.step), entries)
    except StateMismatchError:
        chosen = [each for each in run.contents().stored if start.step in (None, each.step)]
        if not chosen or not chosen[-1].is_adopted:
            raise
    if start.stock_folder is not None:  # The job before has taken it over too, and has ended before a save.
        return 0
    raise UsageError(
        f"Step {chosen[-1].step} of the run holds only weights: the best from before the run began.",
        remedy="Pass the resume_from_checkpoint that the run began with, or a later step of the run.",
    )


@contextlib.contextmanager
def leaving_out(names: Iterable[str], entries: Entries) -> Iterator[None]:
    """Takes some entries out of the state for a while."""
    complete = dict(entries)
    for name in list(names):
        entries.pop(name, None)
    try:
        yield
    finally:
        entries.clear()
        entries.update(complete)


def _restore(restore: Callable[[], int], entries: Entries) -> int:
    """Calls `restore`, and once more without the optimizer in case the checkpoint is from `save_only_model`."""
    try:
        return restore()
    except StateMismatchError as mismatch:
        try:
            with leaving_out(OPTIMIZATION_ENTRIES, entries):
                step = restore()  # It refuses a checkpoint that does have those entries.
        except StateMismatchError:
            raise mismatch from None
    tell(f"Step {step} was saved with save_only_model, so the optimizer and the scheduler start anew.")
    return step
