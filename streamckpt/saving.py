"""A job that writes to a run, and `save`, which is a job of one save."""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from .engine import run
from .engine import save as engine
from .engine.arena import Descriptor
from .engine.coordinator import CommitTask
from .engine.plan import Plan
from .engine.probe import Probe, new_token
from .engine.runtime import DEFAULT_TIMEOUT, Runtime, thread_count
from .engine.writer import Staged, WriteTask
from .format.errors import CheckpointExistsError, HostMemoryError, one_of
from .format.names import Path, Patterns
from .format.records import Attempt
from .handle import SaveHandle, SaveStats
from .loading import Names
from .sidecar.client import Sidecar
from .sidecar.launch import Address, Daemon, address_of
from .state import planning
from .state.capture import Captured, Selection, capture
from .state.live import Layouts, Live, check_state
from .state.loaders import Position
from .state.metrics import MetricsLike, encode_metrics
from .state.predecessor import await_predecessor
from .state.ranks import Group, Ranks
from .state.staging import Stager
from .storage import StorageOptions, Url

Compression = Literal["auto", "none"]


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """A save makes thousands of short-lived objects, and would set off a collection while training waits."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Job:
    def __init__(
        self,
        ranks: Ranks,
        runtime: Runtime,
        selection: Selection,
        *,
        compress: bool,
        overwrite: bool,
        blocking: bool,
        address: Address | None,
    ) -> None:
        self._address, self._blocking = address, blocking
        self._sidecar: Sidecar | None = None
        self._any_sidecar = False  # On any rank.
        self.runtime, self.ranks, self.selection = runtime, ranks, selection
        self.pending: SaveHandle | None = None
        self.stager, self.process = Stager(), os.getpid()
        self._compress, self._overwrite = compress, overwrite
        self._threads = thread_count(beside_training=not blocking)
        self._token = ""
        self._number: int | None = None
        self._saves = 0
        self._parent: Attempt | None = None
        self._resumed = False
        self._others: Attempt | None = None  # The run's latest checkpoint, from before this job's claim.
        self._plan: Plan | None = None
        self._planned_for: object = None

    def enter(self) -> None:
        """Checks that every rank can write the run, and sees the same one."""
        ranks, call = self.ranks, "entering"
        probe = Probe(self.runtime.storage, new_token())
        try:
            tokens = ranks.agree(call, lambda: self.runtime.run(probe.lead()) if ranks.rank == 0 else "", str)
            self._token = tokens[0]
            ranks.agree(call, lambda: self.runtime.run(probe.follow(self._token)) if ranks.rank else None)
        finally:
            self.runtime.run(probe.remove())
        self._any_sidecar = any(ranks.agree(call, self._attach, bool))

    def _attach(self) -> bool:
        if self._address is not None:
            rank, size = self.ranks.rank, self.ranks.size
            self._sidecar = Sidecar(self._address, self.runtime, self._token, rank, size, retain=not self._blocking)
            self._sidecar.attach()
        return self._sidecar is not None

    def catch_up(self, call: str) -> None:
        """Waits for what the sidecars are still writing to this run for another job."""
        if self._any_sidecar:
            await_predecessor(self.ranks, call, self._sidecar)

    def borrow(self) -> dict[int, Descriptor]:
        return self._sidecar.borrow() if self._sidecar else {}

    def note_trained(self, state: Mapping[Any, Any], call: str) -> None:
        """All ranks must leave out the same parameters, though only some may have optimizer state for one."""
        if self.selection.trainable_only:
            known = self.selection.trained
            found = self.ranks.agree(call, lambda: sorted(Live(state, None).trained_names() - known), list[Path])
            known.update(*found)

    def resumed_from(self, attempt: Attempt) -> None:
        self._parent, self._resumed = attempt, True

    def settle(self) -> None:
        """Waits for the pending save, and raises its failure unless that has been raised already."""
        if self.pending is None:
            return
        self.pending._settle()
        self.stager.finish()
        pending, self.pending = self.pending, None
        if not pending._failed():
            self._parent = pending._attempt
        elif pending._has_unreported_failure():
            pending.wait()

    def saved_step(self) -> int | None:
        """Of the checkpoint that this job last resumed from or saved, counting one that is still under way."""
        if self.pending is not None and not self.pending._failed():
            return self.pending.step
        return None if self._parent is None else self._parent.step

    def has_failed(self) -> bool:
        return self.pending is not None and self.pending._has_unreported_failure()

    @_without_collector()
    def save(
        self, state: Mapping[Any, Any], step: int, metrics: MetricsLike, position: Callable[[], Position | None]
    ) -> SaveHandle:
        began, call = time.perf_counter(), f"save(step={step})"
        taken: list[Any] = []
        self.note_trained(state, call)
        if self._number is None and not self._resumed:
            self.catch_up(call)

        def prepare() -> bool:
            self.settle()  # The third fence: the writer is done with the arena.
            taken[:] = encode_metrics(metrics), capture(state, self.selection, position())
            if self._sidecar is not None:
                self._sidecar.refresh()
                self._announce(step)
            return self._planned_for != (taken[1].held, taken[1].table)

        changed = any(self.ranks.agree(call, prepare, bool))
        encoded, snapshot = taken
        if changed:
            self._replan(call, snapshot)
        attempt = self._next_attempt(call, step)
        plan, stager, runtime = self._plan, self.stager, self.runtime
        assert plan is not None
        values = {plan.indices[at]: value for at, value in snapshot.values.items()}
        arena = Staged(stager.arena, stager.arena.refill())
        task = WriteTask(
            attempt, self._token, self.ranks.rank, plan.stream, values, encoded, self._compress, self._threads
        )
        whole = CommitTask(attempt, self._token, self._parent, self.ranks.size, plan.catalog)
        sidecar = self._sidecar
        if sidecar is not None and (oversee := sidecar.begin(arena, task, whole)):
            work = runtime.start(oversee(stager.stage(snapshot.sources, runtime.pool, attempt.save, sidecar.staged)))
        else:
            staged = stager.stage(snapshot.sources, runtime.pool, attempt.save, lambda: None)
            work = runtime.start(engine.save(runtime.storage, runtime.pool, arena, staged, task, whole))
        on_note = sidecar.drop if sidecar else None
        self.pending = SaveHandle(attempt, work, self.ranks, f"verdict/{self._token}", began, on_note)
        stager.on_wait = self.pending._note_fence
        return self.pending

    def _announce(self, step: int) -> None:
        """Inside a collective: no rank begins a save before all sidecars know of it, and could report a death."""
        if self._sidecar is not None and self._number is not None:
            self._sidecar.expect(Attempt(self._number, self._saves + 1, step))

    def _replan(self, call: str, snapshot: Captured) -> None:
        self._planned_for = None
        if self._plan is None:
            planning.warn_of_unused(self.ranks, call, self.selection)
        plan = self._plan = planning.agree_on_plan(self.ranks, call, snapshot)
        try:
            self._make_room(call, plan, everything=False)
        except HostMemoryError:
            self._make_room(call, plan, everything=True)
        self.ranks.agree(call, lambda: self.stager.adopt(plan))
        self._planned_for = (snapshot.held, snapshot.table)

    def _make_room(self, call: str, plan: Plan, *, everything: bool) -> None:
        """The memory that was retained for this restart goes before the new arena comes."""
        if self._any_sidecar:
            self.ranks.agree(call, lambda: self._sidecar.release(everything=everything) if self._sidecar else None)
        planning.require_memory(self.ranks, call, self.stager.growth(plan))

    def _next_attempt(self, call: str, step: int) -> Attempt:
        # The claim comes last of all checks, since it supersedes any job that is still running.
        if self._number is None:
            claims = self.ranks.agree(
                call, lambda: None if self.ranks.rank else self._claim(step), tuple[int, Attempt | None] | None
            )
            assert claims[0] is not None
            self._number, self._others = claims[0]
            if not self._resumed and self._others and step > self._others.step:
                self._parent = self._others
            if self._any_sidecar:
                self.ranks.agree(call, lambda: self._announce(step))
        self._refuse_going_back(step, self._others)
        self._saves += 1
        return Attempt(self._number, self._saves, step)

    def _claim(self, step: int) -> tuple[int, Attempt | None]:
        listing = self.runtime.run(run.list_run(self.runtime.storage))
        latest = None if self._resumed else listing.latest(past_damage=self._overwrite)
        self._refuse_going_back(step, latest and latest.head.attempt)
        return self.runtime.run(run.claim(self.runtime.storage, listing, self._token)), latest and latest.head.attempt

    def _refuse_going_back(self, step: int, latest: Attempt | None) -> None:
        if latest and step <= latest.step and not (self._resumed or self._overwrite):
            raise CheckpointExistsError(
                f"{self.runtime.storage.show()} is already at step {latest.step}, so saving step {step} would start "
                "it over.\nResume from it, choose another URL, or pass overwrite=True."
            )

    def close(self) -> None:
        """Abandons what is pending, unless the sidecar has it."""
        try:
            self.stager.close()
        finally:
            self.runtime.close()
            if self._sidecar is not None:
                self._sidecar.close()
            if self.pending is not None:
                self.pending._abandon()


def save(
    url: Url,
    state: Mapping[Any, Any],
    step: int = 0,
    *,
    metrics: MetricsLike = None,
    daemon: Daemon = None,
    compression: Compression = "auto",
    layouts: Layouts = None,
    per_rank: Names = None,
    exclude: Names = None,
    trainable_only: bool = False,
    overwrite: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    group: Group = None,
    storage_options: StorageOptions = None,
) -> SaveStats:
    """Saves one checkpoint, and returns when it is committed. All ranks must call it."""
    check_state(state)
    step = run.check_step(step)
    selection = Selection("none", layouts, Patterns(per_rank, "per_rank"), Patterns(exclude, "exclude"), trainable_only)
    compress = one_of("compression", compression, Compression) == "auto"
    ranks, address = Ranks(group, timeout), address_of(daemon)
    job = Job(
        ranks,
        ranks.open("entering", url, storage_options),
        selection,
        compress=compress,
        overwrite=overwrite,
        blocking=True,
        address=address,
    )
    with contextlib.closing(job):
        job.enter()
        handle = job.save(state, step, metrics, lambda: None)
        handle.wait()
    return handle.stats
