"""The places that chunks come from. A read asks a chain of them, nearest first, and storage is always the last."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Protocol

from streamckpt.base.errors import CheckpointNotFoundError, CorruptCheckpointError
from streamckpt.base.text import list_some
from streamckpt.engine.host.arena import Descriptor
from streamckpt.engine.read.chunks import stored_chunk
from streamckpt.engine.read.delivery import find_placements, hand_out, pass_as_arrays
from streamckpt.engine.read.ranges import ChunkRange, PieceRead, PlannedChunk
from streamckpt.engine.read.requests import Receiver
from streamckpt.engine.run.metadata_io import DAMAGE_ADVICE
from streamckpt.format.codec import chunk_codec
from streamckpt.format.names import show_path
from streamckpt.storage import Block, Storage

_INCREMENTAL_ADVICE = "An incremental checkpoint needs the rest of its run. Take one out with `streamckpt copy`."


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
        first = wanted.chunks[0]
        last = wanted.chunks[-1]
        try:
            data = await self._storage.read_block(wanted.key, first.chunk.offset, last.chunk.offset + last.chunk.stored)
        except CheckpointNotFoundError:
            raise damaged_file_error(self._storage, wanted.key, first.reads, "the file is missing") from None
        await asyncio.get_running_loop().run_in_executor(pool, unpack_range, self._storage, wanted, data, receive)
        return wanted._replace(chunks=[])


def unpack_range(storage: Storage, wanted: ChunkRange, data: Block, receive: Receiver) -> None:
    """Decodes, checks and hands out the chunks of a range. `data` is their file from the first chunk on."""
    chunks = wanted.chunks
    stored = []
    other_reads = []  # For each chunk, those that have no placement.
    for planned in chunks:
        placements, others = find_placements(planned, receive)
        try:
            stored.append(stored_chunk(planned.chunk, data, chunks[0].chunk.offset, placements))
        except CorruptCheckpointError as error:
            raise _damaged_chunk_error(storage, wanted.key, planned, error) from None
        other_reads.append(others)

    done = 0
    while done < len(chunks):
        # A chunk with other reads goes by itself, since the next one would take the place of its raw bytes.
        stop = next((index for index in range(done, len(chunks)) if other_reads[index]), len(chunks))
        done += chunk_codec.place_batch(stored[done:stop])
        if done < len(chunks):
            try:
                pass_as_arrays(other_reads[done], chunks[done].start, chunk_codec.decode(stored[done]), receive)
            except CorruptCheckpointError as error:
                raise _damaged_chunk_error(storage, wanted.key, chunks[done], error) from None
            done += 1


def _damaged_chunk_error(
    storage: Storage, key: str, planned: PlannedChunk, cause: CorruptCheckpointError
) -> CorruptCheckpointError:
    reason = f"in the chunk at byte {planned.chunk.offset}, {cause.reason}"
    return damaged_file_error(storage, key, planned.reads, reason)


def damaged_file_error(storage: Storage, key: str, reads: Iterable[PieceRead], reason: str) -> CorruptCheckpointError:
    """The error for a data file that is damaged where it holds the tensors of `reads`."""
    path = storage.show(key)
    tensor_names = dict.fromkeys(show_path(read.tensor.path) for read in reads)
    is_outside_the_step = key.startswith("../")  # The URL is a step's folder, and the file is an earlier save's.
    return CorruptCheckpointError(
        f"{path} is damaged where it holds {list_some(tensor_names)}: {reason}.",
        path=path,
        remedy=_INCREMENTAL_ADVICE if is_outside_the_step else DAMAGE_ADVICE,
    )
