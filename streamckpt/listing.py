"""`checkpoints` and `verify`. Neither imports torch."""

from __future__ import annotations

import datetime
from dataclasses import dataclass, field

from .engine import run
from .engine.files import META, blaming, join
from .engine.reader import Reader
from .engine.runtime import Runtime
from .format.errors import warn
from .format.records import MetaHead
from .format.values import PLAIN
from .storage import Storage, StorageOptions, Url


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A committed checkpoint."""

    step: int
    url: str = field(repr=False)  # Of its own folder. Not shown, since a URL may hold a password.
    time: datetime.datetime
    world_size: int
    raw_bytes: int  # Of its tensors.
    stored_bytes: int  # Of the data files and receipts that its save wrote.
    referenced_bytes: int  # What an incremental one uses of earlier saves' files.
    metrics: dict[str, float | str]


def describe(storage: Storage, folder: str, head: MetaHead) -> Checkpoint:
    with blaming(storage, join(folder, META)):
        metrics = {name: PLAIN.loads(value) for name, value in head.metrics.items()}
    return Checkpoint(
        step=head.attempt.step,
        url=storage.url_of(folder),
        time=datetime.datetime.fromtimestamp(head.time, datetime.UTC),
        world_size=head.world_size,
        raw_bytes=head.raw_bytes,
        stored_bytes=head.stored_bytes,
        referenced_bytes=head.referenced_bytes,
        metrics=metrics,
    )


def checkpoints(url: Url, *, storage_options: StorageOptions = None) -> list[Checkpoint]:
    """The committed checkpoints of a run, oldest first. A run that does not exist has none."""
    with Runtime(url, storage_options) as runtime:
        listing = runtime.run(run.list_run(runtime.storage))
    listing.latest()
    for unreadable in listing.unreadable:
        warn(f"Step {unreadable.step} is not listed. {str(unreadable.error).splitlines()[0]}")
    return [describe(runtime.storage, commit.folder, commit.head) for commit in listing.commits]


def open_checkpoint(runtime: Runtime, step: int | None) -> Reader:
    commit = runtime.run(run.find(runtime.storage, None if step is None else run.check_step(step)))
    return runtime.run(Reader.open(runtime.storage, commit.folder))


def verify(url: Url, step: int | None = None, *, storage_options: StorageOptions = None) -> Checkpoint:
    """Reads and checks every byte of the latest checkpoint, or of `step`. Raises CorruptCheckpointError on damage."""
    with Runtime(url, storage_options) as runtime:
        reader = open_checkpoint(runtime, step)
        runtime.run(reader.verify(runtime.pool))
    return describe(runtime.storage, reader.folder, reader.head)
