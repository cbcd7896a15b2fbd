"""The record of recent commits and failures, for `status`, the metrics and the log."""

from __future__ import annotations

import copy
import logging
import threading
import time
from collections import OrderedDict, deque
from typing import NamedTuple

from streamckpt.base.errors import Failure
from streamckpt.base.text import name_size, printable
from streamckpt.format.records import Attempt, MetaHead
from streamckpt.sidecar.statuses import FailureStatus, RunStatus

log = logging.getLogger("streamckpt")

_MAX_RUNS = 64
_MAX_FAILURES = 20
_MAX_COUNTED_SAVES = 256
_MAX_TYPE_CHARACTERS = 80
_MAX_MESSAGE_CHARACTERS = 1000


class OutcomeLogContents(NamedTuple):
    """A copy of what the log held at one moment. Both lists have the oldest first."""

    runs: list[RunStatus]
    failures: list[FailureStatus]


class OutcomeLog:
    """Counts each run's commits and failures, and keeps the latest failures. Any thread may use it.

    Its size is bounded: the oldest runs and failures make way for new ones.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: OrderedDict[str, RunStatus] = OrderedDict()
        self._failures: deque[FailureStatus] = deque(maxlen=_MAX_FAILURES)
        # The job's token and the attempt of each recent save, so that it counts once however many ranks report it.
        self._counted_saves: deque[tuple[str, Attempt]] = deque(maxlen=_MAX_COUNTED_SAVES)

    def record_commit(self, run: str, job_token: str, head: MetaHead, seconds: float) -> None:
        """Counts and logs a save that committed after `seconds`, unless another rank has reported it already."""
        step = head.attempt.step
        with self._lock:
            status = self._status_if_first_report(run, job_token, head.attempt)
            if status is None:
                return
            status.last_step = step
            status.last_time = time.time()
            status.last_seconds = seconds
            status.commits += 1
            status.seconds += seconds
            status.raw_bytes += head.raw_bytes
            status.stored_bytes += head.stored_bytes
        log.info("%s: committed step %d, %s in %.2f s", run, step, name_size(head.stored_bytes), seconds)

    def record_failed_save(self, run: str, job_token: str, attempt: Attempt, failure: Failure) -> None:
        """Counts and notes a save that failed, unless another rank has reported it already."""
        with self._lock:
            status = self._status_if_first_report(run, job_token, attempt)
            if status is None:
                return
            status.failures += 1
        self.note_failure(failure, run, attempt.step)

    def _status_if_first_report(self, run: str, job_token: str, attempt: Attempt) -> RunStatus | None:
        """Marks a save as counted, and returns the status to add it to. The caller holds the lock.

        Each rank on this node reports the same save, so for all but the first the result is None.
        """
        if (job_token, attempt) in self._counted_saves:
            return None
        self._counted_saves.append((job_token, attempt))
        status = self._runs.setdefault(run, RunStatus(run))
        self._runs.move_to_end(run)
        if len(self._runs) > _MAX_RUNS:
            self._runs.popitem(last=False)
        return status

    def note_failure(self, failure: Failure, run: str | None = None, step: int | None = None) -> None:
        """Logs a failure and keeps it for `status`, without counting it as a failed save."""
        one_line = failure.message.replace("\n", " ")
        message = printable(one_line[:_MAX_MESSAGE_CHARACTERS])
        error_type = printable(failure.type[:_MAX_TYPE_CHARACTERS])
        with self._lock:
            self._failures.append(FailureStatus(time=time.time(), run=run, step=step, type=error_type, message=message))
        log.warning("%s: %s", name_origin(run, step), message)

    def contents(self) -> OutcomeLogContents:
        with self._lock:
            runs = [copy.copy(status) for status in self._runs.values()]
            return OutcomeLogContents(runs, list(self._failures))


def name_origin(run: str | None, step: int | None) -> str:
    """Says where a failure happened, as the log and `status` show it."""
    origin = run or "a client"
    if step is None:
        return origin
    return f"{origin}, step {step}"
