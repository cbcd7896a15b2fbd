"""The context manager around a training loop."""

from __future__ import annotations

import logging
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar, overload

from . import shutdown
from .engine.run import check_step
from .engine.runtime import DEFAULT_TIMEOUT
from .format.errors import UsageError, one_of, warn
from .format.names import Patterns
from .format.text import some
from .handle import SaveHandle, log_line
from .loading import Names
from .saving import Compression, Job
from .sidecar.launch import Daemon, address_of
from .state import restore
from .state.capture import Overlap, Selection
from .state.choice import Choice, OnResize
from .state.live import Layouts, check_state
from .state.loaders import Feed, Position
from .state.metrics import MetricsLike, keep_metrics
from .state.ranks import Group, Ranks
from .state.saved import Rename
from .state.tree import generators_in
from .storage import StorageOptions, Url, pinned

T = TypeVar("T")
log = logging.getLogger("streamckpt")


class Checkpointer:
    """Saves `state` to the run at `url` in the background, and resumes from it. docs/api.md has the options.

    with Checkpointer("s3://bucket/run", {"model": model, "optim": optimizer}, every=100) as ckpt:
        for step, batch in ckpt.batches(loader, 10_000):
            train_one_step(batch)
    """

    def __init__(
        self,
        url: Url,
        state: Mapping[Any, Any],
        *,
        every: int | None = None,
        daemon: Daemon = None,
        overlap: Overlap = "optimizer",
        compression: Compression = "auto",
        layouts: Layouts = None,
        per_rank: Names = None,
        exclude: Names = None,
        trainable_only: bool = False,
        on_resize: OnResize = "raise",
        overwrite: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        group: Group = None,
        storage_options: StorageOptions = None,
    ) -> None:
        check_state(state)
        self._state = state
        self._every = None if every is None else check_step(every, "every", 1)
        self._on_resize = one_of("on_resize", on_resize, OnResize)
        self._selection = Selection(
            overlap, layouts, Patterns(per_rank, "per_rank"), Patterns(exclude, "exclude"), trainable_only
        )
        compress = one_of("compression", compression, Compression) == "auto"
        url, address = pinned(url), address_of(daemon)
        self._make_job: Callable[[], Job] | None = lambda: Job(
            ranks := Ranks(group, timeout),
            ranks.open("entering", url, storage_options),
            self._selection,
            compress=compress,
            overwrite=overwrite,
            blocking=False,
            address=address,
        )
        self._opened: Job | None = None
        self._completed: int | None = None  # None until this job has resumed or saved.
        self._left_early = False
        self._loop: weakref.ref[Generator[Any, None, None]] | None = None
        self._in_step = False
        self._feed: Feed | None = None
        self._resumed_position: Position | None = None
        self._metrics: dict[str, Any] = {}
        self._save_requested = self._stop_requested = False

    def __enter__(self) -> Self:
        self._job()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._make_job = None
        job = self._opened
        if job is None or job.process != os.getpid():  # A forked child has none of the threads.
            return
        if error is not None and not isinstance(error, Exception):
            # sys.exit(0) must not hide a failed save, so this one is left to the end of the process.
            return self._close(leave_failure=True)
        try:
            self._close()
        except Exception as failure:
            if error is None:
                raise
            log.error("a save failed too: %s", failure)
            error.add_note(f"A pending save failed too. {type(failure).__name__}: {failure}")
        if error is None and self._left_early and self._completed != (saved := job.saved_step() or 0):
            warn(
                f"The loop was left after {self._completed} steps, but the last save was at {saved}. "
                "To end it with a save, call request_stop() instead of break."
            )

    def _job(self) -> Job:
        if self._opened is None:
            if self._make_job is None:
                raise UsageError("This Checkpointer has been left, or its process is ending.\nMake a new one.")
            job = self._make_job()
            try:
                job.enter()
                job.note_trained(self._state, "entering")
            except BaseException:
                job.close()
                raise
            self._opened = job
            shutdown.register(self, self._close)
        return self._opened

    def _close(self, *, leave_failure: bool = False) -> None:
        job, self._opened, self._feed, self._make_job = self._opened, None, None, None
        shutdown.unregister(self)
        assert job is not None
        try:
            if leave_failure and (pending := job.pending):
                pending._settle()
                if pending._has_unreported_failure():
                    shutdown.register(pending, pending.wait)
            else:
                job.settle()
        finally:
            job.close()

    def resume(
        self,
        step: int | None = None,
        *,
        strict: bool = True,
        only: Names = None,
        exclude: Names = None,
        rename: Rename = None,
        cast: bool = False,
        layouts: Layouts = None,
        on_resize: OnResize | None = None,
    ) -> int:
        """Restores the latest checkpoint, or `step`, in place. Returns the completed steps: 0 for an empty run."""
        began = time.perf_counter()
        self._refuse_in_loop("resume", "Leave the loop first.")
        step = None if step is None else check_step(step)
        excluded = Patterns([*self._selection.exclude.patterns, *Patterns(exclude, "exclude").patterns], "exclude")
        layouts = self._selection.layouts if layouts is None else layouts
        choice = Choice(Patterns(only, "only"), excluded, rename, layouts, strict, cast, on_resize or self._on_resize)
        job = self._job()
        job.ranks.agree(f"resume(step={step})", job.settle)
        job.catch_up(f"resume(step={step})")
        outcome = restore.in_place(
            job.runtime, job.ranks, self._state, step, choice, resuming=True, arenas=job.borrow()
        )
        if outcome is None:
            self._completed = self._completed or 0
            return 0
        job.resumed_from(outcome.head.attempt)
        self._selection.trained |= outcome.stored
        self._completed = outcome.head.attempt.step
        self._feed, self._resumed_position = None, outcome.position
        if job.ranks.rank == 0:
            duration = time.perf_counter() - began
            left = f"; not restored: {some(outcome.missing)}" if outcome.missing else ""
            memory = f"; {outcome.from_memory:.0%} from the sidecar's memory" if outcome.from_memory else ""
            log_line("resumed", outcome.head, duration, duration, memory + left)
        return self._completed

    def save(self, step: int, metrics: MetricsLike = None) -> SaveHandle:
        """Starts a save of the state as it is now, after `step` completed steps."""
        self._refuse_in_loop("save", "Call request_save() instead. After a break, close() an iterator that you kept.")
        return self._save(check_step(step), metrics)

    def maybe_save(self, step: int, metrics: MetricsLike = None) -> SaveHandle | None:
        """Saves if `step` is a multiple of `every`, or if a rank has requested it."""
        self._refuse_in_loop("maybe_save", "The loop saves when due by itself.")
        step = check_step(step)
        due, stop = self._boundary(step)
        return self._save(step, metrics) if due or stop else None

    def wait(self) -> None:
        """Returns when all saves are committed, and raises if one failed."""
        if self._opened is not None:
            self._opened.settle()

    def fence(self) -> None:
        """Returns as soon as the live tensors may be changed."""
        if self._opened is not None:
            self._opened.stager.fence()

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Stores `metrics` with the checkpoint, if one is saved when the current step ends."""
        if not self._in_step:
            raise UsageError("report is for use inside steps() and batches().\nPass metrics to save or maybe_save.")
        self._metrics.update(keep_metrics(metrics))

    def request_save(self) -> None:
        """Makes all ranks save when the current step ends."""
        self._save_requested = True

    def request_stop(self) -> None:
        """Makes all ranks save when the current step ends, and then leave the loop."""
        self._stop_requested = True

    def steps(self, total: int) -> Iterator[int]:
        """Resumes if it can, then yields the steps up to `total`. Saves when due and after the last."""
        total = check_step(total, "total")
        return self._watch(self._run(self._begin(), total, lambda step: step))

    @overload
    def batches(self, loader: Iterable[T], total: int, *, accumulate: None = None) -> Iterator[tuple[int, T]]: ...

    @overload
    def batches(self, loader: Iterable[T], total: int, *, accumulate: int) -> Iterator[tuple[int, list[T]]]: ...

    def batches(self, loader: Iterable[T], total: int, *, accumulate: int | None = None) -> Iterator[tuple[int, Any]]:
        """Like `steps`, with a batch for each step, or a list of `accumulate`. The position in the data is saved."""
        total = check_step(total, "total")
        count = None if accumulate is None else check_step(accumulate, "accumulate", 1)
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise UsageError(f"batches takes a loader and then the total steps, not a {type(loader).__name__} first.")
        start = self._begin()
        # A loop that had ended before the checkpoint leaves the saved position to the one that had not.
        if total < start:
            return iter(())
        if self._feed is None or self._feed.loader is not loader:
            if 0 < start < total and self._feed is None and self._resumed_position is None:
                warn(f"Step {start} comes with no position in the data, so the loader starts from its beginning.")
            self._feed = Feed(loader, self._resumed_position, generators_in(dict(self._state)))
            self._resumed_position = None
        take = self._feed.take
        return self._watch(
            self._run(start, total, lambda step: (step, take() if count is None else [take() for _ in range(count)]))
        )

    def _begin(self) -> int:
        if earlier := self._loop and self._loop():
            earlier.close()
        return self.resume() if self._completed is None else self._completed

    def _watch(self, loop: Generator[T, None, None]) -> Iterator[T]:
        self._loop = weakref.ref(loop)  # Weak, so that a break still closes it.
        return loop

    def _run(self, start: int, total: int, item: Callable[[int], T]) -> Generator[T, None, None]:
        for step in range(start, total):
            value = item(step)
            self._in_step, self._left_early, self._metrics = True, True, {}
            try:
                yield value
            finally:
                self._in_step = False
            del value
            self._completed, self._left_early = step + 1, False
            due, stop = self._boundary(step + 1)
            if due or stop or step + 1 == total:
                self._save(step + 1, self._metrics)
            if stop:
                return

    def _boundary(self, step: int) -> tuple[bool, bool]:
        """Whether to save, and whether to stop. Raises on all ranks if a save has failed on one."""
        job, call = self._job(), f"the end of step {step}"
        save, stop = self._save_requested, self._stop_requested
        # Only what was read is cleared, since a signal handler may make a request at any moment.
        if save:
            self._save_requested = False
        if stop:
            self._stop_requested = False
        own = (save or self._is_due(step), stop, job.has_failed())
        save, stop, failed = map(any, zip(*job.ranks.agree(call, lambda: own, tuple[bool, bool, bool]), strict=True))
        if failed:
            job.ranks.agree(call, job.settle)
        return save, stop

    def _is_due(self, step: int) -> bool:
        return self._every is not None and step > 0 and step % self._every == 0 and step != self._job().saved_step()

    def _save(self, step: int, metrics: MetricsLike) -> SaveHandle:
        position = self._feed.position if self._feed else lambda: self._resumed_position
        handle = self._job().save(self._state, step, metrics, position)
        self._completed = step
        return handle

    def _refuse_in_loop(self, call: str, remedy: str) -> None:
        if self._in_step:
            raise UsageError(f"{call} cannot be used inside steps() or batches(): the step is not complete.\n{remedy}")
