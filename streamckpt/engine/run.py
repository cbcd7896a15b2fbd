"""A run's folder: which checkpoints it has, which is the latest, and which job may write."""

from __future__ import annotations

import contextlib
import operator
import re
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..format.envelope import seal
from ..format.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    FormatVersionError,
    SupersededError,
    UsageError,
)
from ..format.records import Attempt, Claim, Gap, MetaHead, attempt_of, step_folder
from ..format.text import some
from ..storage import Storage
from .files import META, read_claim, read_meta_head
from .runtime import each

_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,18})")
_CLAIM = re.compile(r"([0-9]{6,18})\.json")
JOBS = "jobs"
_MAX_GAPS = 1000
_LOOKS = 8


class Commit(NamedTuple):
    folder: str  # Empty when the URL is the step's own folder.
    head: MetaHead
    checksum: str


class Unreadable(NamedTuple):
    error: CheckpointError
    step: int
    newest: tuple[int, int] | None  # The last (job, save) in its folder. It cannot be a later one.

    def may_follow(self, attempt: Attempt) -> bool:
        return self.newest is None or self.newest > (attempt.job, attempt.save)


class StepFolder(NamedTuple):
    folder: str
    names: list[str]

    @property
    def attempts(self) -> list[Attempt]:
        return [attempt for name in self.names if (attempt := attempt_of(f"{self.folder}/{name}"))]


class Listing(NamedTuple):
    commits: list[Commit]  # Oldest first.
    unreadable: list[Unreadable]

    @property
    def saves(self) -> list[tuple[int, int]]:
        """The (job, save) of each checkpoint, as far as that can be told of an unreadable one."""
        readable = [(commit.head.attempt.job, commit.head.attempt.save) for commit in self.commits]
        return readable + [bad.newest for bad in self.unreadable if bad.newest]

    def latest(self, *, past_damage: bool = False) -> Commit | None:
        """Raises if an unreadable checkpoint may be the latest: an older one must not pass for it."""
        last = self.commits[-1].head.attempt if self.commits else None
        for bad in self.unreadable:
            if past_damage and isinstance(bad.error, CorruptCheckpointError):
                continue
            if last is None or bad.may_follow(last):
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


async def look_into(storage: Storage, folder: str) -> StepFolder:
    return StepFolder(folder, await storage.list(folder))


async def list_run(storage: Storage) -> Listing:
    """A listing is not one moment: a step may commit after we looked, and the one before it be pruned before we do.

    So while some steps have no meta.json, it looks again at those, until nothing has changed.
    """
    listing, settled, names = Listing([], []), set[str](), await storage.list()
    if META in names:
        return Listing([await _read_commit(storage, "")], [])

    async def look(folder: str) -> None:
        try:
            listing.commits.append(await _read_commit(storage, folder))
        except CheckpointNotFoundError:
            return  # Unfinished, so it does not exist.
        except (CorruptCheckpointError, FormatVersionError) as error:
            attempts = [(each.job, each.save) for each in (await look_into(storage, folder)).attempts]
            if not attempts:
                error.args = (f"{error} If it is no checkpoint at all, move {folder} out of the run.",)
            listing.unreadable.append(Unreadable(error, int(folder[5:]), max(attempts, default=None)))
        settled.add(folder)

    before = None
    for _ in range(_LOOKS):
        folders = set(filter(_STEP.fullmatch, names))
        await each(look, sorted(folders - settled))
        if folders <= settled or before == (before := (folders, len(settled))):
            break
        names = await storage.list()
    listing.commits.sort(key=lambda commit: commit.head.attempt)
    return listing


async def survey(storage: Storage) -> list[StepFolder]:
    """All step folders, committed or not."""
    return await each(lambda folder: look_into(storage, folder), filter(_STEP.fullmatch, await storage.list()))


async def latest_branch(storage: Storage) -> tuple[list[Commit], list[Unreadable]]:
    """The latest checkpoint and its ancestors, newest first, and the unreadable ones that may be among them."""
    listing = await list_run(storage)
    last = listing.commits[-1].head if listing.commits else None
    gaps = last.abandoned if last else []
    if later := [bad for bad in listing.unreadable if last and bad.may_follow(last.attempt)]:
        assert last is not None
        newest = max(await newest_job(storage), last.attempt.job)
        job = max(bad.newest[0] if bad.newest else newest for bad in later)
        try:
            gaps = gaps if job == last.attempt.job else (await read_claim(storage, claim_key(job))).abandoned
        except (CheckpointNotFoundError, CorruptCheckpointError):
            return [], later  # Nothing says which branch it was on.

    def on_branch(job: int, save: int) -> bool:
        return not any(gap.holds(job, save) for gap in gaps)

    commits = [each for each in reversed(listing.commits) if on_branch(each.head.attempt.job, each.head.attempt.save)]
    return commits, [bad for bad in listing.unreadable if bad.newest is None or on_branch(*bad.newest)]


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


def claims_in(names: Iterable[str]) -> list[int]:
    return [int(match[1]) for match in map(_CLAIM.fullmatch, names) if match]


def claim_key(job: int) -> str:
    return f"{JOBS}/{job:06d}.json"


async def claim(storage: Storage, listing: Listing, token: str, parent: MetaHead | None) -> Claim:
    """Takes the next job number, for saves that go on from `parent`."""
    present = listing.saves
    gaps = [gap for gap in (parent.abandoned if parent else ()) if any(gap.holds(*each) for each in present)]
    if len(gaps) > _MAX_GAPS:
        gaps = [Gap(0, 0, gaps[-_MAX_GAPS].until), *gaps[1 - _MAX_GAPS :]]
    start = (parent.attempt.job, parent.attempt.save) if parent else (0, 0)
    # Step folders may have been copied here without their claims.
    job = max([start[0], *(job for job, _ in present), await newest_job(storage)])
    while True:
        job += 1
        record = Claim(job, token, time.time(), [*gaps, Gap(*start, job)])
        with contextlib.suppress(CheckpointExistsError):
            await storage.put(claim_key(job), seal(record, None), exclusive=True)
            return record


def superseded(storage: Storage, job: int, newer: int) -> SupersededError:
    return SupersededError(
        f"Job {newer} has taken over {storage.show()} from this one, job {job}.\n"
        "Stop one of the two, or give each a run of its own."
    )


async def newest_job(storage: Storage) -> int:
    return max(claims_in(await storage.list(JOBS)), default=0)


async def check_claim(storage: Storage, job: int) -> None:
    if (newest := await newest_job(storage)) > job:
        raise superseded(storage, job, newest)
