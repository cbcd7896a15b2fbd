"""Resuming from the latest checkpoint that is whole. Only damage is passed over, and only along the latest's branch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ..engine import run
from ..engine.arena import Descriptor
from ..engine.runtime import Runtime
from ..format.errors import CheckpointError, CorruptCheckpointError, warn
from ..format.names import Path
from ..state import restore
from ..state.choice import Choice
from ..state.ranks import Ranks
from ..storage import Storage

Found = tuple[restore.Place | None, list[str]]


def resume(
    runtime: Runtime,
    ranks: Ranks,
    call: str,
    state: Mapping[Any, Any],
    step: int | None,
    choice: Choice,
    arenas: Mapping[int, Descriptor],
) -> tuple[restore.Outcome | None, bool]:
    """Returns the outcome, None for an empty run, and whether it fell back. All ranks raise alike."""
    restoring = functools.partial(restore.InPlace, runtime, ranks, call, state, choice, resuming=True)
    if step is not None:
        return restoring().run(restore.locate(runtime, ranks, call, step), arenas), False
    tried: list[str] = []
    reasons: dict[str, None] = {}
    overwritten: set[Path] = set()
    while True:
        place, unreadable = ranks.agree(
            call, lambda: (None, []) if ranks.rank else runtime.run(_next(runtime.storage, tried)), Found
        )[0]
        reasons |= dict.fromkeys(unreadable)
        if place is None:
            break
        attempt = restoring(overwritten=overwritten)
        try:
            outcome = attempt.run(place, {} if reasons else arenas)
        except CorruptCheckpointError as error:
            if attempt.applying:
                raise
            tried.append(place.checksum)
            reasons[str(error).partition("\n")[0]] = None
            overwritten |= attempt.overwritten
        except CheckpointError as error:
            if reasons:
                partial = f"\n{restore.PARTIAL}" * bool(overwritten and restore.PARTIAL not in str(error))
                error.args = (f"{error}\nThis was a fall-back, because: {next(iter(reasons))}{partial}",)
            raise
        else:
            if reasons:
                warn(
                    f"Resumed from step {outcome.head.attempt.step}, since a later one is damaged. {' '.join(reasons)}"
                )
            return outcome, bool(reasons)
    if not reasons:
        return None, False
    lines = [f"No checkpoint on the latest branch of {runtime.storage.show()} loads.", *list(reasons)[:8]]
    lines.append("Restore the files from a copy, or pick a checkpoint from `streamckpt ls` and pass step=.")
    raise CorruptCheckpointError("\n".join(lines + [restore.PARTIAL] * bool(overwritten)))


async def _next(storage: Storage, tried: list[str]) -> Found:
    branch, unreadable = await run.latest_branch(storage)
    commit = next((commit for commit in branch if commit.checksum not in tried), None)
    passed = [bad for bad in unreadable if commit is None or bad.may_follow(commit.head.attempt)]
    for bad in passed:
        if not isinstance(bad.error, CorruptCheckpointError):  # A newer format is no damage.
            raise bad.error
    place = restore.Place(commit.folder, commit.checksum) if commit else None
    return place, [str(bad.error).partition("\n")[0] for bad in passed]
