"""Waiting for an operation of gloo: up to a deadline, and in slices, between which signal handlers run."""

from __future__ import annotations

import datetime
import time
from collections.abc import Callable
from typing import Any

# It is told how many seconds a slice took, and whether the operation has succeeded in it.
AfterSlice = Callable[[float, bool], None]


def time_left(deadline: float) -> datetime.timedelta:
    """The time until `deadline`, rounded up. gloo counts whole milliseconds, and takes zero to mean no limit."""
    seconds = max(deadline - time.monotonic(), 0)
    return datetime.timedelta(seconds=seconds, milliseconds=2)


def wait_in_slices(work: Any, length: datetime.timedelta, after_slice: AfterSlice | None = None) -> None:
    """Waits for an operation that has a deadline of its own. Raises its error if it has failed.

    A connection stays open as long as anything refers to its group or its work. A traceback keeps the variables of its
    frames, so the caller must leave neither in one.
    """
    try:
        while not work.is_completed():
            began = time.monotonic()
            try:
                has_succeeded = work.wait(length)
            except RuntimeError:  # The slice is over, or the operation has failed, which the last `wait` raises.
                has_succeeded = False
            if after_slice is not None:
                after_slice(time.monotonic() - began, has_succeeded)
        work.wait()
    finally:
        del work
