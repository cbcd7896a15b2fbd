"""Deadlines for storage requests, which count only the time in which no data moves."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator

_LONGEST_TICK_SECONDS = 1.0  # A deadline looks this often, and so notices that the process was suspended.


class Activity:
    """A record of when data last moved to or from one storage, which the deadlines of all its requests share.

    Requests in flight share one link, so on a slow link each takes longer the more there are. That must not count as
    a time-out, so progress by any request extends the deadlines of all.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._moved_at = 0.0
        self._pauses = 0  # The number of `paused` blocks that are open.

    def note(self) -> None:
        """Records that data has moved. It may be called from any thread."""
        self._moved_at = time.monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Holds off all deadlines during a wait that is our own choice, and so not the fault of storage."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self.note()

    @contextlib.asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """Raises `TimeoutError`, as `asyncio.timeout` does, once no data has moved for the length of the timeout."""
        async with asyncio.timeout(None) as expiry:
            countdown = _Countdown(self._timeout, self._idle_seconds, expiry)
            try:
                yield
            finally:
                countdown.stop()

    def _idle_seconds(self) -> float:
        if self._pauses:
            return 0.0
        return time.monotonic() - self._moved_at


class _Countdown:
    """The timer of one deadline.

    A closure that schedules itself would be a reference cycle. That would keep the task and its buffers alive until the
    next garbage collection, which many training loops turn off.
    """

    def __init__(self, timeout: float, idle_seconds: Callable[[], float], expiry: asyncio.Timeout) -> None:
        self._timeout = timeout
        self._idle_seconds = idle_seconds
        self._expiry = expiry
        self._loop = asyncio.get_running_loop()
        self._tick = min(timeout / 4, _LONGEST_TICK_SECONDS)
        self._counts_from = time.monotonic()
        self._timer = self._loop.call_later(self._tick, self._expire_if_idle, self._counts_from + self._tick)

    def stop(self) -> None:
        self._timer.cancel()

    def _expire_if_idle(self, due: float) -> None:
        now = time.monotonic()
        if now - due > self._tick:  # The process was suspended, which is not the fault of storage.
            self._counts_from = now
        seconds_left = self._timeout - min(self._idle_seconds(), now - self._counts_from)
        if seconds_left > 0:
            pause = min(seconds_left, self._tick)
            self._timer = self._loop.call_later(pause, self._expire_if_idle, now + pause)
        else:
            self._expiry.reschedule(self._loop.time())


def is_expired_deadline(error: Exception) -> bool:
    """Whether `Activity.deadline` raised the error. Unlike a socket's time-out, it is caused by a cancellation."""
    return isinstance(error, TimeoutError) and isinstance(error.__cause__, asyncio.CancelledError)
