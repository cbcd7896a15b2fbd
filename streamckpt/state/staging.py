"""Copying a snapshot into the arena.

Three fences order it: earlier compute before the copy, the copy before the next change of its source, and the writer
before the arena's reuse. The first two are here. The third is the caller's wait for the previous save.
"""

from __future__ import annotations

import concurrent.futures
import functools
import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..engine.arena import Arena
from ..engine.plan import SAMPLES, Plan
from ..format.codec import checksum
from . import device as seam
from .capture import Source
from .device import Device, Pinned
from .shards import CARRIERS, raw

Pairs = list[tuple[torch.Tensor, torch.Tensor]]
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
    def __init__(self) -> None:
        self.on_wait: Callable[[float], None] = lambda seconds: None  # Told how long a fence blocked the host.
        self._memory: Pinned | None = None
        self._plan: Plan | None = None
        self._destinations: dict[int, torch.Tensor] = {}
        self._staged: Future[None] | None = None
        self._late_events: list[tuple[Device, Any]] = []
        self._late_on_host = False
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

    def _destination(self, start: int, like: torch.Tensor) -> torch.Tensor:
        if start not in self._destinations:
            assert self._memory is not None
            window = self._memory.bytes[start : start + like.nbytes]
            self._destinations[start] = window.view(CARRIERS[like.element_size()]).view(like.shape)
        return self._destinations[start]

    def stage(self, sources: dict[int, Source], pool: Executor, turn: int, then: Callable[[], None]) -> Future[None]:
        """Copies or queues all that could change before the next fence.

        When the arena is complete, `then` is called and the future ends. If nothing is deferred, that is before this
        returns.
        """
        self._staged = Future()
        try:
            late, events, keep_alive = self._start(sources, turn)
            if late or events:
                self._staged = pool.submit(_complete, late, events, keep_alive, then)
            else:
                then()
                self._staged.set_result(None)
        except BaseException as error:  # The other ranks have gone on, so this must reach them as a failed save.
            self._staged.set_exception(error)
            if not isinstance(error, Exception):
                raise
        return self._staged

    @torch.inference_mode()
    def _start(self, sources: dict[int, Source], turn: int) -> tuple[Pairs, list[tuple[Device, Any]], list[Any]]:
        assert self._plan is not None and self._memory is not None
        now: dict[Device | None, Pairs] = defaultdict(list)
        late: dict[Device | None, Pairs] = defaultdict(list)
        for copy in self._plan.copies:
            source = sources[copy.source]
            view = raw(source.views[copy.part])
            device = seam.device_of(view)
            deferred = source.deferred and (device is not None or view.is_cpu)
            (late if deferred else now)[device].append((self._destination(copy.start, view), view))
        for each in self._plan.samples:
            view = sample(raw(sources[each.source].views[each.part]), each.length, None if each.head else turn)
            now[seam.device_of(view)].append((self._destination(each.start, view), view))
        if late:
            install_step_hook()

        devices = [device for device in now | late if device is not None]
        for device in devices:
            self._memory.pin(device)
        self._late_events, self._late_on_host = [], False
        try:
            for device in devices:
                device.side_follows_compute()
                device.compute_waits(device.copy(now[device]))
                self._late_events.append((device, device.copy(late[device])))
            for destination, view in now[None]:
                destination.copy_(view)
        except BaseException:
            for device in devices:  # The queued copies still read their sources and write the arena.
                device.host_waits(device.copy([]))
            raise
        self._late_on_host = bool(late[None])
        return late[None], self._late_events, [now, late]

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
        self.finish()
        if self._memory is not None:
            self._memory.close()
        self._memory, self._plan, self._destinations = None, None, {}


def fingerprint(view: torch.Tensor, turn: int | None = 0) -> str:
    """Of a sample. It waits for the device."""
    return checksum(sample(raw(view), min(view.numel(), SAMPLES), turn).cpu().numpy().tobytes())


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


def _complete(late: Pairs, events: list[tuple[Device, Any]], keep_alive: list[Any], then: Callable[[], None]) -> None:
    try:
        for destination, source in late:
            np.copyto(destination.numpy(), source.numpy())  # torch would take all of training's cores for it.
    finally:
        for device, event in events:
            device.host_waits(event)
        # Until now, the allocator could have given a source that the user dropped to another tensor.
        keep_alive.clear()
        late.clear()
    then()
