"""A restart waits for the save that the sidecars are still writing for the job before it."""

from __future__ import annotations

import logging
import time

from ..format.errors import CheckpointTimeoutError, warn
from ..format.text import name_ranks
from ..sidecar.client import Sidecar
from ..sidecar.messages import RankStatus
from .ranks import Ranks

log = logging.getLogger("streamckpt")
GRACE_SECONDS = 30.0  # For ranks that none of our sidecars knows, once the others are done. Their node may be lost.


def await_predecessor(ranks: Ranks, call: str, sidecar: Sidecar | None) -> None:
    """All ranks decide on the same reports, and on rank 0's clock."""
    began, awaited, progress_at = time.monotonic(), None, 0.0
    while True:
        reports = ranks.agree(
            call,
            lambda: (0.0 if ranks.rank else time.monotonic() - began, sidecar.neighbours() if sidecar else []),
            tuple[float, list[RankStatus]],
        )
        waited, known = reports[0][0], [each for _, seen in reports for each in seen if each.attempt]
        if awaited is None:  # Only what is in flight now, or a job that is alive could keep us for ever.
            awaited = {(each.token, each.attempt) for each in known if each.phase != "idle"}
        known = [each for each in known if (each.token, each.attempt) in awaited]
        busy = [each for each in known if each.phase != "idle"]
        if not busy:
            return
        assert busy[0].attempt is not None
        step = busy[0].attempt.step
        if not progress_at and ranks.rank == 0:
            log.info("waiting for the sidecar to finish step %d", step)
        unseen = set(range(busy[0].world_size)) - {each.rank for each in known if each.phase != "staging"}
        if not progress_at or not unseen or any(each.phase == "writing" for each in busy):
            progress_at = waited or 1e-9
        elif waited - progress_at > min(GRACE_SECONDS, ranks.timeout / 2):
            return warn(
                f"Step {step} was not committed: there is no word from {name_ranks(unseen)} of the earlier job."
            )
        if waited > ranks.timeout:
            raise CheckpointTimeoutError(
                f"The sidecar is still writing step {step} of an earlier job after {ranks.timeout:g} s.\n"
                "See `streamckpt-daemon status`. If storage is just slow, raise timeout=."
            )
        time.sleep(min(0.01 + waited / 8, 0.5))
