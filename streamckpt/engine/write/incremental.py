"""Incremental saves: finding the chunks of a rank's stream that the previous checkpoint has stored already."""

from __future__ import annotations

import asyncio
from collections import Counter
from concurrent.futures import Executor
from typing import NamedTuple

from msgspec import Struct

from streamckpt.base.errors import CheckpointNotFoundError, CorruptCheckpointError
from streamckpt.engine.host.runtime import map_concurrently
from streamckpt.engine.host.stream_source import StreamSource
from streamckpt.engine.read.chunks import group_adjacent, is_file_complete, read_checked
from streamckpt.engine.run.metadata_io import is_committed, read_receipt, receipt_key
from streamckpt.engine.write.stream import Batch, Span, group_ranges
from streamckpt.format.codec import chunk_codec
from streamckpt.format.records import Attempt, Chunk, DataFile, Receipt
from streamckpt.storage import Storage

_HASH_BATCH_SIZE = 32 << 20  # Raw bytes in one trip to the pool.

# A file is "mostly dead" when the base's chunks fill less than `_LEAST_USED_SHARE` of it, and the rest is more than
# `_NEGLIGIBLE_BYTES`. The rest is chunks that only older saves use. Referring to the file would keep them stored.
_LEAST_USED_SHARE = 0.25
_NEGLIGIBLE_BYTES = 1 << 18

# A chunk's raw size and 128-bit checksum. Chunks for which these are equal have the same content.
_ContentKey = tuple[int, str]


class IncrementalBase(Struct, frozen=True):
    """The checkpoint whose chunks an incremental save may refer to.

    Attributes:
        attempt: The checkpoint.
        trusted: Whether this job wrote it or restored all of it, and no save has failed since. If not, each
            chunk is read and checked before it is referenced.
    """

    attempt: Attempt
    trusted: bool


class Reuse(NamedTuple):
    """The chunks of a stream that have not changed since the base. Each is given by its index in the stream.

    Attributes:
        base_files: The files of the base's receipt.
        referenced: The chunks to refer to, as they are in the base's receipt.
        rewritten: The chunks that move to a new file. They are written again although they have not changed, because
            their file in the base is mostly dead, missing or damaged. They get files of their own, apart from the
            changed chunks, so that later saves can refer to those files whole.
    """

    base_files: list[DataFile]
    referenced: dict[int, Chunk]
    rewritten: set[int]


async def find_reuse(
    storage: Storage, pool: Executor, source: StreamSource, base: IncrementalBase | None, rank: int, spans: list[Span]
) -> Reuse:
    """Finds the chunks that the same rank has stored for `base`. `spans` has one span for each chunk of the stream.

    Nothing is reused if there is no base, or if its receipt is missing or damaged.
    """
    nothing = Reuse(base_files=[], referenced={}, rewritten=set())
    if base is None:
        return nothing
    receipt = await _read_base_receipt(storage, base.attempt, rank)
    if receipt is None:
        return nothing

    unchanged = _match_chunks(await _hash_chunks(pool, source, spans), receipt.chunks)
    usable = await _files_worth_using(storage, receipt, {chunk.file for chunk in unchanged.values()})
    if not base.trusted:
        candidates = {chunk for chunk in unchanged.values() if chunk.file in usable}
        usable -= await _damaged_files(storage, pool, receipt.files, candidates)
    referenced = {index: chunk for index, chunk in unchanged.items() if chunk.file in usable}
    return Reuse(base_files=receipt.files, referenced=referenced, rewritten=unchanged.keys() - referenced.keys())


async def _read_base_receipt(storage: Storage, attempt: Attempt, rank: int) -> Receipt | None:
    """A rank's receipt for `attempt`, or None if it is missing or damaged, or `attempt` is no longer a checkpoint."""
    try:
        if not await is_committed(storage, attempt):
            return None
        envelope, receipt = await read_receipt(storage, receipt_key(attempt, rank))
        receipt.check_files()
    except (CheckpointNotFoundError, CorruptCheckpointError):
        return None
    # `is_committed` looked only at meta.json. The file in the receipt's place could still be another save's.
    return receipt if envelope.head.attempt == attempt else None


async def _hash_chunks(pool: Executor, source: StreamSource, spans: list[Span]) -> list[_ContentKey]:
    """Checksums each chunk of the stream, on as many threads as the source allows."""

    async def hash_on_pool(batch_spans: list[Span]) -> list[_ContentKey]:
        batch = await Batch.fetch(source, batch_spans)
        return await asyncio.get_running_loop().run_in_executor(pool, _hash_batch, batch)

    keys_by_batch = await map_concurrently(hash_on_pool, group_ranges(spans, _HASH_BATCH_SIZE), source.threads())
    return [key for keys in keys_by_batch for key in keys]


def _hash_batch(batch: Batch) -> list[_ContentKey]:
    return [(span.size, chunk_codec.checksum(raw)) for span, raw in zip(batch.spans, batch.raw_chunks(), strict=True)]


def _match_chunks(keys: list[_ContentKey], stored: list[Chunk]) -> dict[int, Chunk]:
    """By index into `keys`: a stored chunk with that content, where there is one."""
    by_content = {(chunk.size, chunk.checksum): chunk for chunk in stored}
    matches = {index: by_content[key] for index, key in enumerate(keys) if key in by_content}
    # Among equal chunks, the one in the same place is best, since that keeps neighbours together for the reader.
    for index, (key, chunk) in enumerate(zip(keys, stored, strict=False)):
        if key == (chunk.size, chunk.checksum):
            matches[index] = chunk
    return matches


async def _files_worth_using(storage: Storage, receipt: Receipt, numbers: set[int]) -> set[int]:
    """Those of `numbers`, which are indices into `receipt.files`, whose file is complete and not mostly dead.

    The chunks still needed from a mostly dead file are written again, so that a prune can later delete that file.
    """
    used_bytes: Counter[int] = Counter()
    for chunk in set(receipt.chunks):  # Equal parts of the stream may share one stored chunk.
        used_bytes[chunk.file] += chunk.stored
    usable = set()

    async def look_at(number: int) -> None:
        file = receipt.files[number]
        if not _is_mostly_dead(file, used_bytes[number]) and await is_file_complete(storage, file.name, file):
            usable.add(number)

    await map_concurrently(look_at, numbers)
    return usable


def _is_mostly_dead(file: DataFile, used_bytes: int) -> bool:
    return used_bytes < file.size * _LEAST_USED_SHARE and file.size - used_bytes > _NEGLIGIBLE_BYTES


async def _damaged_files(storage: Storage, pool: Executor, files: list[DataFile], chunks: set[Chunk]) -> set[int]:
    """Reads `chunks` back, and returns the numbers of the files in which any is damaged."""
    damaged = set()

    async def read_back(neighbours: list[Chunk]) -> None:
        number = neighbours[0].file
        try:
            await read_checked(storage, pool, files[number].name, neighbours)
        except CorruptCheckpointError:
            damaged.add(number)

    in_file_order = sorted(chunks, key=lambda chunk: (chunk.file, chunk.offset))
    groups = group_adjacent(in_file_order, storage.in_flight.range_size)
    await map_concurrently(read_back, groups, storage.in_flight.reads)
    return damaged
