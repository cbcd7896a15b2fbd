"""A run's folder: which checkpoints it has, which is the latest, and which job may write."""

from __future__ import annotations

import contextlib
import operator
import re
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from ..format.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    FormatVersionError,
    SupersededError,
    UsageError,
)
from ..format.records import MetaHead, step_folder
from ..format.text import some
from ..storage import Storage
from .files import META, read_meta_head
from .runtime import each

_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,18})")
_ATTEMPT = re.compile(r"([0-9]{6,18})-([0-9]{6,18})")
_CLAIM = re.compile(r"([0-9]{6,18})\.json")
_JOBS = "jobs"


class Commit(NamedTuple):
    folder: str  # Empty when the URL is the step's own folder.
    head: MetaHead
    checksum: str


class Unreadable(NamedTuple):
    error: CheckpointError
    step: int
    newest: tuple[int, int] | None  # The last (job, save) in its folder. It cannot be a later one.


class Listing(NamedTuple):
    commits: list[Commit]  # Oldest first.
    unreadable: list[Unreadable]

    def latest(self, *, past_damage: bool = False) -> Commit | None:
        """Raises if an unreadable checkpoint may be the latest: an older one must not pass for it."""
        last = self.commits[-1].head.attempt if self.commits else None
        for bad in self.unreadable:
            if past_damage and isinstance(bad.error, CorruptCheckpointError):
                continue
            if last is None or bad.newest is None or bad.newest > (last.job, last.save):
                raise bad.error
        return self.commits[-1] if self.commits else None


def check_step(step: Any, name: str = "step", least: int = 0) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool) and least <= operator.index(step) < 1 << 63:
            return operator.index(step)
    raise UsageError(f"{name} is a whole number from {least}, not {step!r:.80}.")


async def _read_commit(storage: Storage, folder: str) -> Commit:
    opened = await read_meta_head(storage, folder)
    if folder and folder != opened.head.attempt.step_folder:
        raise CorruptCheckpointError(
            f"{storage.show(folder)} holds step {opened.head.attempt.step}.\n"
            f"Rename it to {opened.head.attempt.step_folder}, or move it out of the run."
        )
    return Commit(folder, opened.head, opened.checksum)


async def list_run(storage: Storage) -> Listing:
    names = await storage.list()
    if META in names:
        return Listing([await _read_commit(storage, "")], [])
    listing = Listing([], [])

    async def look(folder: str) -> None:
        try:
            listing.commits.append(await _read_commit(storage, folder))
        except CheckpointNotFoundError:
            pass  # Unfinished, so it does not exist.
        except (CorruptCheckpointError, FormatVersionError) as error:
            attempts = [(int(m[1]), int(m[2])) for m in map(_ATTEMPT.fullmatch, await storage.list(folder)) if m]
            listing.unreadable.append(Unreadable(error, int(folder[5:]), max(attempts, default=None)))

    await each(look, filter(_STEP.fullmatch, names))
    listing.commits.sort(key=lambda commit: commit.head.attempt)
    return listing


async def find(storage: Storage, step: int | None) -> Commit:
    """The given step, or the latest."""
    if step is not None:
        try:
            return await _read_commit(storage, step_folder(step))
        except CheckpointNotFoundError:
            pass
    listing = await list_run(storage)
    for commit in [listing.latest()] if step is None else listing.commits:
        if commit and step in (None, commit.head.attempt.step):
            return commit
    if listing.commits:
        steps = some(commit.head.attempt.step for commit in reversed(listing.commits))
        raise CheckpointNotFoundError(f"{storage.show()} has no checkpoint of step {step}.\nIt has: {steps}.")
    raise CheckpointNotFoundError(
        f"{storage.show()} has no committed checkpoint.\nCheck the URL: it names a run, or one step's folder."
    )


def _claims(names: Iterable[str]) -> list[int]:
    return [int(match[1]) for match in map(_CLAIM.fullmatch, names) if match]


async def claim(storage: Storage, listing: Listing, token: str) -> int:
    """Takes the next job number."""
    # Step folders may have been copied here without their claims.
    used = [commit.head.attempt.job for commit in listing.commits]
    used += [bad.newest[0] for bad in listing.unreadable if bad.newest]
    job = max([0, *used, *_claims(await storage.list(_JOBS))])
    record = msgspec.json.encode({"token": token, "time": time.time()})
    while True:
        job += 1
        try:
            await storage.put(f"{_JOBS}/{job:06d}.json", record, exclusive=True)
            return job
        except CheckpointExistsError:
            continue


def superseded(storage: Storage, job: int, newer: int) -> SupersededError:
    return SupersededError(
        f"Job {newer} has taken over {storage.show()} from this one, job {job}.\n"
        "Stop one of the two, or give each a run of its own."
    )


async def check_claim(storage: Storage, job: int) -> None:
    newest = max(_claims(await storage.list(_JOBS)), default=job)
    if newest > job:
        raise superseded(storage, job, newest)
