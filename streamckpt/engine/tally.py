"""Checking the receipts of one save against its catalog and each other."""

from __future__ import annotations

import logging

from msgspec import Raw

from ..format.entries import Catalog, Entry, Tensor, Value
from ..format.envelope import MAX_HEAD_BYTES
from ..format.errors import LayoutError, ReplicaMismatchError
from ..format.names import show
from ..format.records import MAX_INLINE_BYTES, Attempt, DataFile, Meta, Metrics, Receipt
from ..format.text import printable

log = logging.getLogger("streamckpt")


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

    def __init__(self, catalog: Catalog, world_size: int, attempt: Attempt) -> None:
        catalog.check(world_size)
        self._catalog, self._own = catalog, f"{attempt.path}/"
        self._shards = [{(shard.rank, shard.box) for shard in shards} for shards in catalog.shardings]
        self._counts = [0] * len(catalog.entries)
        self._values: dict[int, bytes] = {}
        self._digests: dict[tuple[int, int], tuple[str, int]] = {}
        self._differing: set[int] = set()
        self._metrics: dict[str, tuple[int, Raw]] = {}
        self.checksums: dict[int, str] = {}
        self.references: set[DataFile] = set()
        self.raw_bytes = self.stored_bytes = self.referenced_bytes = 0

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
        earlier = {number: file for number, file in enumerate(receipt.files) if not file.name.startswith(self._own)}
        self.stored_bytes += size + sum(file.size for file in receipt.files if file.name.startswith(self._own))
        if earlier:
            self.references.update(earlier.values())
            self.referenced_bytes += sum(chunk.stored for chunk in receipt.chunks if chunk.file in earlier)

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
        receipts = [value for _, value in sorted(self.checksums.items())]
        return Meta(catalog, inline, sorted(self._differing), receipts, sorted(file.name for file in self.references))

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
