"""A restart's wait for the save that the sidecars are still writing for the job before it."""

from __future__ import annotations

import logging
import time
from typing import NamedTuple

from streamckpt.base.errors import CheckpointTimeoutError, warn
from streamckpt.base.text import name_ranks
from streamckpt.format.records import Attempt
from streamckpt.job.backends import SaveBackend
from streamckpt.sidecar.statuses import RankStatus
from streamckpt.state.collective.ranks import Ranks

log = logging.getLogger("streamckpt")

# How long to wait for ranks that none of our sidecars knows, once the others are done. Their node may be lost.
GRACE_SECONDS = 30.0

_SHORTEST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5


class _Report(NamedTuple):
    """What one rank tells the others in each round."""

    waited: float  # In seconds. Only rank 0 fills it in.
    statuses: list[RankStatus] | None  # Of other jobs' ranks. None if the sidecar does not answer.


def await_predecessor(ranks: Ranks, call: str, backend: SaveBackend) -> bool:
    """Collective. Waits until the saves that other jobs have in flight on this run have ended.

    If a sidecar is silent or a rank's snapshot is missing, they may never end, so it warns and returns False after a
    grace period. Otherwise it raises at the job's timeout.

    All ranks decide on the same reports and by rank 0's clock, so they stop waiting in the same round.
    """
    began = time.monotonic()
    awaited: set[tuple[str, Attempt | None]] = set()  # Each as `_save_of` gives it.
    step: int | None = None
    grace_began = 0.0  # The value of `waited` when there was last no doubt, or a rank was still writing.

    def report() -> _Report:
        waited = time.monotonic() - began if ranks.rank == 0 else 0.0
        return _Report(waited, backend.other_jobs())

    while True:
        reports = ranks.gather(call, report, _Report)
        waited = reports[0].waited
        silent_ranks = [rank for rank, each in enumerate(reports) if each.statuses is None]
        statuses = _statuses_with_a_save(reports)
        if not awaited:  # Only the first saves that are seen, or a job that is alive could keep us for ever.
            awaited = {_save_of(status) for status in _busy(statuses)}
        statuses = [status for status in statuses if _save_of(status) in awaited]
        busy = _busy(statuses)
        if not busy and not silent_ranks:
            return True

        if busy:
            if step is None and ranks.rank == 0:
                log.info("waiting for the sidecar to finish step %d", _step_of(busy[0]))
            step = _step_of(busy[0])
        doubt = _reason_to_doubt(silent_ranks, statuses)
        if doubt is None or any(status.phase == "writing" for status in busy):
            grace_began = waited
        elif waited - grace_began > min(GRACE_SECONDS, ranks.timeout / 2):
            save = "a save in flight" if step is None else f"step {step}"
            warn(f"No longer waiting for {save}: {doubt}.")
            return False

        if waited > ranks.timeout:
            raise CheckpointTimeoutError(
                f"The sidecar is still writing step {step} of an earlier job after {ranks.timeout:g} s.",
                remedy="See `streamckpt-daemon status`. If storage is just slow, raise timeout=.",
            )
        time.sleep(min(_SHORTEST_PAUSE_SECONDS + waited / 8, _LONGEST_PAUSE_SECONDS))


def _statuses_with_a_save(reports: list[_Report]) -> list[RankStatus]:
    statuses: list[RankStatus] = []
    for report in reports:
        statuses += report.statuses or []
    return [status for status in statuses if status.attempt is not None]


def _busy(statuses: list[RankStatus]) -> list[RankStatus]:
    return [status for status in statuses if status.phase != "idle"]


def _save_of(status: RankStatus) -> tuple[str, Attempt | None]:
    """What tells one save from all others: its job's token, and its attempt."""
    return status.token, status.attempt


def _step_of(status: RankStatus) -> int:
    assert status.attempt is not None
    return status.attempt.step


def _reason_to_doubt(silent_ranks: list[int], statuses: list[RankStatus]) -> str | None:
    """Why the awaited save may never end, or None if the sidecars have all its ranks' snapshots."""
    if silent_ranks:
        return f"the sidecar of {name_ranks(silent_ranks)} does not answer"
    world_size = _busy(statuses)[0].world_size
    staged_ranks = {status.rank for status in statuses if status.phase != "staging"}
    unheard_ranks = set(range(world_size)) - staged_ranks
    if unheard_ranks:
        return f"there is no word from {name_ranks(unheard_ranks)} of the earlier job"
    return None
