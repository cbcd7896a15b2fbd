"""Copying a snapshot into the arena.

Three fences order it: earlier compute before the copy, the copy before the next change of its source, and the writer
before the arena's reuse. The first two are here. The third is the caller's wait for the previous save.
"""

from __future__ import annotations

import concurrent.futures
import functools
import math
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..engine.arena import Arena
from ..engine.plan import SAMPLES, Plan
from ..format.codec import checksum
from . import device as seam
from . import private
from .capture import Source
from .device import Device, Pinned
from .host_copy import HostCopy, Pairs
from .shards import raw

_LARGE = 1 << 20
_COPIED_EXACTLY = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.int64})
_ROOM_TO_GROW = 1 << 20

_stagers: weakref.WeakSet[Stager] = weakref.WeakSet()


def _fence_all(*_: object) -> None:
    for stager in list(_stagers):
        stager.fence()


@functools.cache
def install_step_hook() -> None:
    """Global, so that it also runs when a wrapper steps an optimizer inside it. torch.compile must not trace it."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_fence_all))


def finish_all() -> None:
    """Waits until no save reads live tensors any more."""
    for stager in list(_stagers):
        stager.finish()


class Stager:
    def __init__(self, helpers: int) -> None:
        """So many threads of the pool may join in a copy that the caller waits for."""
        self._helpers, self._unneeded = helpers, threading.Event()
        self.on_wait: Callable[[float], None] = lambda seconds: None  # Told how long a fence blocked the host.
        self._memory: Pinned | None = None
        self._plan: Plan | None = None
        self._destinations: dict[int, torch.Tensor] = {}
        self._staged: Future[None] | None = None
        self._late_events: list[tuple[Device, Any]] = []
        self._late_on_host = HostCopy([])
        _stagers.add(self)

    @property
    def arena(self) -> Arena:
        assert self._memory is not None
        return self._memory.arena

    def growth(self, plan: Plan) -> int:
        """How much more memory `adopt` would take."""
        return max(plan.size - (self._memory.arena.size if self._memory else 0), 0)

    def adopt(self, plan: Plan) -> None:
        self._plan, self._destinations = None, {}
        have = self._memory.arena.size if self._memory else -1
        if not plan.size <= have <= 2 * plan.size + _ROOM_TO_GROW:
            self.close()
            # A state that grows a little with each save must not be mapped and pinned anew each time.
            creeping = 0 < have < plan.size <= have + _ROOM_TO_GROW
            self._memory = Pinned(plan.size + creeping * _ROOM_TO_GROW)
        self._plan = plan

    def fault_in(self, pool: Executor) -> None:
        """In the background, so that the first save does not pay for the arena's pages."""
        self._unneeded = threading.Event()
        pool.submit(self.arena.fault_in, self._unneeded)

    def _pair(self, start: int, source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        destination = self._destinations.get(start)
        if destination is None or destination.dtype is not source.dtype:
            assert self._memory is not None
            window = self._memory.bytes[start : start + source.nbytes]
            destination = self._destinations[start] = window.view(source.dtype).view(source.shape)
        return destination, source

    def stage(self, sources: dict[int, Source], pool: Executor, turn: int, then: Callable[[], None]) -> Future[None]:
        """Copies or queues all that could change before the next fence.

        When the arena is complete, `then` is called and the future ends. If nothing is deferred, that is before this
        returns.
        """
        self._staged = Future()
        self._unneeded.set()
        try:
            keep_alive = self._start(sources, pool, turn)
            if self._late_on_host or self._late_events:
                self._staged = pool.submit(_complete, self._late_on_host, self._late_events, keep_alive, then)
            else:
                then()
                self._staged.set_result(None)
        except BaseException as error:  # The other ranks have gone on, so this must reach them as a failed save.
            self._late_on_host = HostCopy([])
            self._staged.set_exception(error)
            if not isinstance(error, Exception):
                raise
        return self._staged

    @torch.inference_mode()
    def _start(self, sources: dict[int, Source], pool: Executor, turn: int) -> list[Any]:
        assert self._plan is not None and self._memory is not None
        now: dict[Device | None, Pairs] = defaultdict(list)
        late: dict[Device | None, Pairs] = defaultdict(list)
        large: Pairs = []
        for at, part, start in self._plan.copies:
            views, deferred = sources[at]
            device = seam.device_of(view := views[part])
            if device is None and view.is_cpu and (deferred or view.nbytes >= _LARGE):
                (late[None] if deferred else large).append(self._pair(start, raw(view)))
            else:
                source = _exact(view.detach() if device else view)  # The user's own object may let go of its memory.
                (late if deferred and device else now)[device].append(self._pair(start, source))
        for each in self._plan.samples:
            view = sample(raw(sources[each.source].views[each.part]), each.length, None if each.head else turn)
            now[seam.device_of(view)].append(self._pair(each.start, view))
        if late:
            install_step_hook()

        devices = [device for device in now | late if device is not None]
        for device in devices:
            self._memory.pin(device)
        self._late_events, at_once = [], HostCopy(large)
        try:
            for device in devices:
                device.side_follows_compute()
                device.compute_waits(device.copy(now[device]))
                self._late_events.append((device, device.copy(late[device])))
            private.copy_all(now[None])
            self._call_helpers(at_once, pool)
            at_once.finish()
        except BaseException:
            for device in devices:  # The queued copies still read their sources and write the arena.
                device.host_waits(device.copy([]))
            raise
        self._late_on_host = HostCopy(late[None])
        return [now, late]

    def _call_helpers(self, copying: HostCopy, pool: Executor) -> None:
        for _ in range(self._helpers if copying else 0):
            pool.submit(copying.help)

    def hurry(self, pool: Executor) -> None:
        """For a caller that is about to wait. It copies nothing itself, since a signal handler might then wait too."""
        if self._staged is not None and not self._staged.done():
            self._call_helpers(self._late_on_host, pool)

    def fence(self) -> None:
        """After this the live tensors may be changed. For those on a GPU, only the compute stream waits."""
        if self._staged is None or self._staged.done():
            return
        for device, event in self._late_events:
            device.compute_waits(event)
        if self._late_on_host:
            began = time.perf_counter()
            self.finish()
            self.on_wait(time.perf_counter() - began)

    def finish(self) -> None:
        if self._staged is not None:
            concurrent.futures.wait([self._staged])  # The save reports an error, if there was one.

    def close(self) -> None:
        self._unneeded.set()
        self.finish()
        if self._memory is not None:
            self._memory.close()
        self._memory, self._plan, self._destinations = None, None, {}


def _exact(view: torch.Tensor) -> torch.Tensor:
    """Something whose copy has the bits of its values. A view of them as integers costs as much as a small copy."""
    return view if view.dtype in _COPIED_EXACTLY and view.is_contiguous() and not view.is_neg() else raw(view)


def fingerprint(view: torch.Tensor, turn: int | None = 0) -> str:
    """Of a sample. It waits for the device."""
    return checksum(sample(raw(view), min(view.numel(), SAMPLES), turn).to("cpu", copy=True).numpy().tobytes())


def sample(view: torch.Tensor, count: int, turn: int | None) -> torch.Tensor:
    """Evenly spaced elements. They shift with each save, so that a difference missed once is not missed for ever.

    Without a `turn`, the first elements: a buffer that has only begun to fill differs nowhere else.
    """
    total = view.numel()
    step = 1 if turn is None else total // count
    while math.gcd(step, total) > 1:  # Or they might all lie in one column.
        step -= 1
    first = (turn or 0) * 7919 % (total - step * (count - 1))
    if view.is_contiguous():
        return view.view(-1)[first : first + step * count : step]
    return torch.take(view, torch.arange(first, first + step * count, step, device=view.device))


def _complete(
    late: HostCopy, events: list[tuple[Device, Any]], keep_alive: list[Any], then: Callable[[], None]
) -> None:
    try:
        late.finish()
    finally:
        for device, event in events:
            device.host_waits(event)
        keep_alive.clear()  # Until now, a source that the user dropped must not go to another tensor.
    then()
