"""A request times out only once no data has moved for the length of the timeout."""

import asyncio
import weakref

import pytest

from streamckpt.base.collector import garbage_collector_paused
from streamckpt.storage import deadline

TIMEOUT = 0.01


class StoppedClock:
    """A stand-in for the `time` module, which moves only when the test moves it."""

    def __init__(self):
        self.now = 100.0

    def monotonic(self):
        return self.now


def test_a_deadline_passes_only_once_no_data_has_moved(monkeypatch):
    """While the clock stands still after data has moved, no real time is too long. A leap is a suspension."""
    clock = StoppedClock()
    monkeypatch.setattr(deadline, "time", clock)
    activity = deadline.Activity(TIMEOUT)
    survived = []

    async def request():
        async with activity.deadline():
            activity.note()
            await asyncio.sleep(5 * TIMEOUT)
            survived.append("data moved")

            with activity.paused():
                clock.now += 100
                await asyncio.sleep(5 * TIMEOUT)
            survived.append("paused")

            clock.now += 100
            await asyncio.sleep(5 * TIMEOUT)
            survived.append("suspended")

            for _ in range(100):
                clock.now += TIMEOUT / 8
                await asyncio.sleep(TIMEOUT / 2)

    with pytest.raises(TimeoutError):
        asyncio.run(request())
    assert survived == ["data moved", "paused", "suspended"]


def test_a_deadline_does_not_keep_the_result_of_its_task_alive():
    async def request():
        async with deadline.Activity(60).deadline():
            return {"a buffer"}

    async def main():
        return weakref.ref(await asyncio.create_task(request()))

    with garbage_collector_paused():
        assert asyncio.run(main())() is None
