"""Rank 0's part of a save: collect the receipts, check them against the catalog and each other, write meta.json."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from msgspec import Raw, Struct

from ..format.entries import Catalog, Entry, Tensor, Value
from ..format.envelope import MAX_HEAD_BYTES, seal
from ..format.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CheckpointTimeoutError,
    CorruptCheckpointError,
    LayoutError,
    ReplicaMismatchError,
    UnsupportedValueError,
)
from ..format.names import show
from ..format.records import (
    MAX_INLINE_BYTES,
    MAX_META_BYTES,
    Attempt,
    Meta,
    MetaHead,
    Metrics,
    Receipt,
    receipt_name,
)
from ..format.text import name_ranks, name_size, printable
from ..storage import Storage
from .files import META, join, read_meta_head, read_receipt
from .run import check_claim, superseded
from .runtime import each
from .writer import Snapshot, attempt_key, require_current

log = logging.getLogger("streamckpt")
_REREADS = 8  # Some backends show a file before all of it is there.


class CommitTask(Struct, frozen=True):
    attempt: Attempt
    token: str
    parent: Attempt | None
    world_size: int
    catalog: Catalog


async def polls(seconds: float) -> AsyncIterator[None]:
    """Ticks until the time is up: often at first, then about once a second."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < seconds:
        await asyncio.sleep(min(0.005 + waited / 8, 1.0))
        yield


def missing_receipts(attempt: Attempt, ranks: set[int], timeout: float) -> CheckpointTimeoutError:
    return CheckpointTimeoutError(
        f"Step {attempt.step} was not committed: {name_ranks(ranks)} did not finish writing in {timeout:g} s.\n"
        "Look at the logs there. If storage is just slow, raise timeout=."
    )


def replica_mismatch(entry: Entry, rank: int, other: int) -> ReplicaMismatchError:
    where = f"{show(entry.path)} differs between ranks {rank} and {other}"
    if isinstance(entry, Tensor) and entry.scope == "sharded":
        return ReplicaMismatchError(
            f"{where}, which hold the same shard of it.\nShard it over all of them, or give each copy its own name."
        )
    return ReplicaMismatchError(
        f"{where} but has no layout.\nDeclare its sharding with layouts={{...}}, or list it in per_rank=[...]."
    )


class Tally:
    """Folds in receipts one at a time, so that memory grows with entries plus ranks."""

    def __init__(self, catalog: Catalog, world_size: int) -> None:
        catalog.check(world_size)
        self._catalog = catalog
        self._shards = [{(shard.rank, shard.box) for shard in shards} for shards in catalog.shardings]
        self._counts = [0] * len(catalog.entries)
        self._values: dict[int, bytes] = {}
        self._digests: dict[tuple[int, int], tuple[str, int]] = {}
        self._differing: set[int] = set()
        self._metrics: dict[str, tuple[int, Raw]] = {}
        self.checksums: dict[int, str] = {}
        self.raw_bytes = self.stored_bytes = 0

    def add(self, rank: int, receipt: Receipt, checksum: str, size: int) -> None:
        entries = self._catalog.entries
        receipt.check(self._catalog)
        for index, box in {(piece.entry, piece.box) for piece in receipt.pieces}:
            entry = entries[index]
            assert isinstance(entry, Tensor)
            if entry.sharding is None:
                self._counts[index] += box.size == entry.shape and self._catalog.holds(entry, rank)
            else:
                self._counts[index] += (rank, box) in self._shards[entry.sharding]
        for index, value in receipt.values.items():
            self._counts[index] += 1
            if self._values.setdefault(index, text := bytes(value)) != text:
                self._differing.add(index)
        for digest in receipt.digests:
            first, other = self._digests.setdefault((digest.entry, digest.leader), (digest.checksum, rank))
            if first != digest.checksum:
                self._differ(digest.entry, *sorted((other, rank)))
        for name, value in receipt.metrics.items():
            if name not in self._metrics or rank < self._metrics[name][0]:
                self._metrics[name] = (rank, value.copy())
        self.checksums[rank] = checksum
        self.raw_bytes += sum(chunk.size for chunk in receipt.chunks)
        self.stored_bytes += size + sum(file.size for file in receipt.files)

    def _differ(self, index: int, rank: int, other: int) -> None:
        entry = self._catalog.entries[index]
        if isinstance(entry, Tensor) and entry.shared:
            raise replica_mismatch(entry, rank, other)
        self._differing.add(index)

    def meta(self) -> Meta:
        catalog = self._catalog
        for entry, count in zip(catalog.entries, self._counts, strict=True):
            expected = catalog.holder_count(entry) if isinstance(entry, Tensor | Value) else 0
            if isinstance(entry, Tensor) and (entry.sharding is not None or not entry.nbytes):
                expected = len(catalog.shards(entry, 0))
            if count != expected:
                raise LayoutError(f"The receipts hold {count} of the {expected} parts of {show(entry.path)}.")
        inline = {
            index: Raw(text)
            for index, text in sorted(self._values.items())
            if index not in self._differing and len(text) <= MAX_INLINE_BYTES
        }
        return Meta(catalog, inline, sorted(self._differing), [value for _, value in sorted(self.checksums.items())])

    def metrics(self) -> Metrics:
        """The lowest rank that reports a name gives its value."""
        merged, room = {}, MAX_HEAD_BYTES // 2
        for name, (_, value) in sorted(self._metrics.items(), key=lambda item: item[1][0]):
            room -= len(name) * 6 + len(value) + 4
            if room < 0:
                log.warning("too many metrics to store; dropped %s and the ones after it", printable(name))
                break
            merged[name] = value
        return merged


async def commit(storage: Storage, task: CommitTask, snapshot: Snapshot) -> MetaHead:
    tally = await _collect(storage, task, snapshot)
    meta = tally.meta()
    head = MetaHead(
        task.attempt, task.parent, task.world_size, time.time(), tally.raw_bytes, tally.stored_bytes, tally.metrics()
    )
    data = seal(head, meta)
    if len(data) > MAX_META_BYTES:
        raise UnsupportedValueError(
            f"The state has so many entries that {META} would exceed {name_size(MAX_META_BYTES)}.\n"
            "Gather small values into tensors."
        )
    await check_claim(storage, task.attempt.job)
    require_current(snapshot, task.attempt)  # A sidecar that wakes late leaves the commit to the trainer.
    replaced = await _publish(storage, task.attempt, data)
    if replaced is not None:
        try:
            await _remove(storage, replaced, task.attempt.job)
        except CheckpointError as error:
            log.warning("the files of the replaced step %d remain: %s", replaced.step, error)
    return head


async def _collect(storage: Storage, task: CommitTask, snapshot: Snapshot) -> Tally:
    attempt, tally = task.attempt, Tally(task.catalog, task.world_size)
    waiting = set(range(task.world_size))
    rereads = dict.fromkeys(waiting, _REREADS)

    async def take(rank: int) -> None:
        try:
            opened, receipt = await read_receipt(storage, attempt_key(attempt, receipt_name(rank)))
        except CorruptCheckpointError:
            rereads[rank] -= 1
            if not rereads[rank]:
                raise
            await asyncio.sleep(0.25)
            return
        if (opened.head.attempt, opened.head.token, opened.head.rank) != (attempt, task.token, rank):
            raise superseded(storage, attempt.job, opened.head.attempt.job)
        if opened.head.failure:
            raise opened.head.failure.error()
        tally.add(rank, receipt, opened.checksum, opened.size)
        waiting.remove(rank)

    await take(0)
    async for _ in polls(storage.timeout):
        require_current(snapshot, attempt)
        if waiting:
            present = set(await storage.list(join(attempt.step_folder, attempt.folder)))
            await each(take, [rank for rank in sorted(waiting) if receipt_name(rank) in present])
        if not waiting:
            return tally
    raise missing_receipts(attempt, waiting, storage.timeout)


async def _publish(storage: Storage, attempt: Attempt, data: bytes) -> Attempt | None:
    """Writes meta.json, and returns the save of the same step that it replaced."""
    key, earlier = join(attempt.step_folder, META), None
    with contextlib.suppress(CheckpointExistsError):
        await storage.put(key, data, exclusive=True)
        return None
    with contextlib.suppress(CorruptCheckpointError, CheckpointNotFoundError):
        earlier = (await read_meta_head(storage, attempt.step_folder)).head.attempt
    if earlier is not None and earlier.job > attempt.job:
        raise superseded(storage, attempt.job, earlier.job)
    if earlier is not None and earlier >= attempt and earlier.step == attempt.step:
        return None  # The sidecar and the trainer have both come this far.
    await storage.put(key, data)
    return earlier if earlier is not None and earlier.step == attempt.step else None


async def _remove(storage: Storage, attempt: Attempt, job: int) -> None:
    await check_claim(storage, job)
    names = await storage.list(join(attempt.step_folder, attempt.folder))
    ours = [name for name in names if name.startswith("rank-") and name.endswith((".data", ".json"))]
    await each(storage.delete, [attempt_key(attempt, name) for name in ours])
