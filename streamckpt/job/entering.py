"""The checks with which a job enters a run, before it trains."""

from __future__ import annotations

from streamckpt.engine.host.runtime import Runtime
from streamckpt.engine.run.probe import Probe, new_token, wait_until_writable
from streamckpt.job.notices import warn_of_new_policy
from streamckpt.job.settings import JobSettings
from streamckpt.sidecar.snapshots import holds_snapshots_of
from streamckpt.state.collective.ranks import Ranks


def check_run(ranks: Ranks, runtime: Runtime, call: str, settings: JobSettings) -> str:
    """Collective. Checks that every rank can write the run and sees the same one. Returns the job's new token."""
    if settings.takes_snapshots:
        _wait_out_outage(ranks, runtime, call, settings)
    probe = Probe(runtime.storage, new_token())

    def follow_rank_zero(token: str) -> None:
        if ranks.rank == 0:  # It has nothing to follow, and so the time for this.
            warn_of_new_policy(runtime, settings.retention)
        else:
            runtime.run(probe.follow(token))

    try:
        token = ranks.ask_rank_zero(call, lambda: runtime.run(probe.lead()), str)
        ranks.agree(call, lambda: follow_rank_zero(token))
    finally:
        runtime.run(probe.remove())
    return token


def _wait_out_outage(ranks: Ranks, runtime: Runtime, call: str, settings: JobSettings) -> None:
    """Collective. If a sidecar holds snapshots of the run, storage that does not answer is down, not mistyped."""
    address = settings.sidecar
    assert address is not None
    storage = runtime.storage
    if any(ranks.gather(call, lambda: holds_snapshots_of(address, storage.show()), bool)):
        ranks.agree(call, lambda: runtime.run(wait_until_writable(storage)))
