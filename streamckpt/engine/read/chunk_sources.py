"""The places that chunks come from. A read asks a chain of them, nearest first, and storage is always the last."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Protocol

from streamckpt.base.errors import CheckpointNotFoundError
from streamckpt.engine.host.arena import Descriptor
from streamckpt.engine.read.damage import damaged_file_error
from streamckpt.engine.read.delivery import hand_out, unpack_range
from streamckpt.engine.read.ranges import ChunkRange
from streamckpt.engine.read.requests import Receiver
from streamckpt.format.codec import chunk_codec
from streamckpt.storage import Block, Storage


class ChunkSource(Protocol):
    """A place that may hold some chunks of a checkpoint."""

    async def deliver(self, wanted: ChunkRange, pool: Executor, receive: Receiver) -> ChunkRange:
        """Hands out, on `pool`, each chunk that it has and whose checksum matches. Returns the others."""


class ArenaChunks:
    """The arenas that a sidecar has kept from the job that saved the checkpoint."""

    def __init__(self, arenas: Mapping[int, Descriptor]) -> None:
        """`arenas` are by the rank that staged each. Any of them may hold another step by now."""
        self._arenas = arenas
        self.delivered_bytes = 0

    async def deliver(self, wanted: ChunkRange, pool: Executor, receive: Receiver) -> ChunkRange:
        if wanted.rank not in self._arenas:
            return wanted
        missed = await asyncio.get_running_loop().run_in_executor(pool, self._copy_chunks, wanted, receive)
        self.delivered_bytes += wanted.raw_bytes - missed.raw_bytes
        return missed

    def _copy_chunks(self, wanted: ChunkRange, receive: Receiver) -> ChunkRange:
        missed = []
        for planned in wanted.chunks:
            # The chunk is copied before it is checked, since the arena may change at any moment. An arena begins with
            # the stream, so a chunk has the same start in both.
            raw = chunk_codec.scratch(planned.chunk.size)
            was_read = self._arenas[wanted.rank].read_into(raw, planned.start)
            if was_read and chunk_codec.checksum(raw) == planned.chunk.checksum:
                hand_out(planned, raw, receive)
            else:
                missed.append(planned)
        return wanted._replace(chunks=missed)


class StoredChunks:
    """The data files in storage. A chunk that they lack is damage, so this source raises and never passes one on."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def deliver(self, wanted: ChunkRange, pool: Executor, receive: Receiver) -> ChunkRange:
        first = wanted.chunks[0].chunk
        last = wanted.chunks[-1].chunk
        data = await read_stored(self._storage, wanted, first.offset, last.offset + last.stored)
        await asyncio.get_running_loop().run_in_executor(pool, unpack_range, self._storage, wanted, data, receive)
        return wanted._replace(chunks=[])


async def read_stored(storage: Storage, wanted: ChunkRange, start: int, stop: int) -> Block:
    """Bytes [start, stop) of the data file that holds `wanted`. If that file is missing, the checkpoint is damaged."""
    try:
        return await storage.read_block(wanted.key, start, stop)
    except CheckpointNotFoundError:
        raise damaged_file_error(storage, wanted.key, wanted.chunks[0].reads, "the file is missing") from None


async def ask_in_turn(
    sources: Iterable[ChunkSource], wanted: ChunkRange, pool: Executor, receive: Receiver
) -> ChunkRange:
    """Has each source deliver what the earlier ones lacked. Returns what none of them has."""
    for source in sources:
        if wanted.chunks:
            wanted = await source.deliver(wanted, pool, receive)
    return wanted
