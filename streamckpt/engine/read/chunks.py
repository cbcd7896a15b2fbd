"""Stored chunks as they lie in data files: grouping them into requests, and checking them there."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor

import numpy as np

from streamckpt.base.errors import CheckpointNotFoundError, CorruptCheckpointError
from streamckpt.format.codec import chunk_codec
from streamckpt.format.codec.buffers import Placement, StoredChunk
from streamckpt.format.records import Chunk, DataFile
from streamckpt.storage import Block, Storage


def extends_range(first: Chunk, last: Chunk, chunk: Chunk, range_size: int) -> bool:
    """Whether `chunk` can join the request that fetches the chunks from `first` to `last`."""
    is_adjacent = chunk.file == last.file and chunk.offset == last.offset + last.stored
    size_with_it = chunk.offset + chunk.stored - first.offset
    return is_adjacent and size_with_it <= range_size


def group_adjacent(chunks: Iterable[Chunk], range_size: int) -> Iterator[list[Chunk]]:
    """Splits `chunks`, in their order, into groups that one request each can fetch."""
    group: list[Chunk] = []
    for chunk in chunks:
        if group and not extends_range(group[0], group[-1], chunk, range_size):
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group


def stored_chunk(chunk: Chunk, data: Block, data_offset: int, placements: Sequence[Placement] = ()) -> StoredChunk:
    """`chunk` as the codec takes it. `data` is a part of its file that begins at `data_offset`."""
    start = chunk.offset - data_offset
    if start + chunk.stored > len(data):
        raise CorruptCheckpointError("the file ends before the chunk does")
    encoded = np.frombuffer(data, np.uint8, count=chunk.stored, offset=start)
    return StoredChunk(encoded, chunk.size, chunk.checksum, placements)


async def read_checked(storage: Storage, pool: Executor, key: str, group: list[Chunk]) -> Block:
    """The stored bytes of adjacent chunks, still encoded. Each has been decoded once to check its checksum.

    Raises CorruptCheckpointError if a chunk is damaged, and also if the file is missing, since a receipt names it. The
    error does not say which file it is about.
    """
    start = group[0].offset
    stop = group[-1].offset + group[-1].stored
    try:
        data = await storage.read_block(key, start, stop)
    except CheckpointNotFoundError:
        raise CorruptCheckpointError("it is missing") from None

    stored = [stored_chunk(chunk, data, start) for chunk in group]
    try:
        await asyncio.get_running_loop().run_in_executor(pool, chunk_codec.decode_batch, stored)
    except chunk_codec.DamagedChunkError as error:
        raise CorruptCheckpointError(error.reason) from None
    return data


async def is_file_complete(storage: Storage, key: str, file: DataFile) -> bool:
    """Whether a data file exists and has its recorded size. Asking for its last byte and one more shows both."""
    try:
        tail = await storage.read(key, max(file.size - 1, 0), file.size + 1)
    except CheckpointNotFoundError:
        return False
    return len(tail) == min(file.size, 1)
