"""Encoding the chunks of a rank's stream, and streaming them into its data files."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import secrets
from collections import deque
from collections.abc import AsyncGenerator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

from streamckpt.base.errors import CheckpointError
from streamckpt.engine.host.runtime import map_concurrently
from streamckpt.engine.host.stream_source import StreamSource, require_current
from streamckpt.engine.run.metadata_io import attempt_key
from streamckpt.engine.write.stream import Batch, Span, extent_of, group_ranges
from streamckpt.format.codec import chunk_codec
from streamckpt.format.codec.buffers import CHUNK_SIZE, PAGE_SIZE, Bytes, EncodedChunk, RawChunk, aligned_buffer
from streamckpt.format.records import Attempt, Chunk, DataFile
from streamckpt.storage import Storage

FILE_SIZE = 1 << 30  # Raw bytes in a data file, at most.
_LEAST_FILE_SIZE = 128 << 20  # Files are made smaller, down to this, so that several can be written at once.
BATCH_SIZE = 8 << 20  # Raw bytes in one trip to the pool, and in one write.
_FILE_BATCH_SIZE = 16 << 20  # The same where no upload's parts take memory too. Each trip interrupts training.

# The files that are written at once where each is uploaded in parts. One keeps the network busy while the other's
# upload is begun or completed.
_UPLOADS_AT_ONCE = 2


def new_writer_id() -> str:
    """The random part of a data file's name. It keeps two writers of one rank's save out of each other's files."""
    return secrets.token_hex(4)


def rank_key_prefix(attempt: Attempt, rank: int) -> str:
    """What the keys of a rank's data files begin with. So does the key of its receipt."""
    return attempt_key(attempt, f"rank-{rank:05d}.")


def data_key(attempt: Attempt, rank: int, writer_id: str, number: int) -> str:
    return f"{rank_key_prefix(attempt, rank)}{writer_id}-{number}.data"


class WrittenFiles(NamedTuple):
    """The data files that a rank has written, and where its chunks lie in them."""

    files: list[DataFile]
    chunks: dict[int, Chunk]  # By where each starts in the stream.


@dataclass
class _PendingFile:
    """A data file that is to be written."""

    number: int
    spans: list[Span]  # One for each chunk.
    chunks: list[Chunk] = field(default_factory=list)  # Those that have been encoded so far.


class _EncodedBatch(NamedTuple):
    """The chunks of one batch."""

    chunks: list[EncodedChunk]
    block: Bytes  # Their stored bytes, end to end.
    buffer: Bytes  # What it was given to encode into. Without compression, `block` may be the source's own memory.


# One file's batches, in order. Each is a future, which may still be running on the pool.
_BatchQueue = asyncio.Queue[asyncio.Future[_EncodedBatch]]


class DataFileWriter:
    """Writes the data files of one rank's save.

    Several files are written at once, and they share the codec threads and the buffers. For each file, a feeder task
    starts the encoding of the next batches while storage writes the current one. It stays only a few batches ahead, so
    the memory that this takes does not grow with the state.
    """

    def __init__(
        self,
        storage: Storage,
        pool: Executor,
        source: StreamSource,
        *,
        attempt: Attempt,
        rank: int,
        compress: bool,
        in_order: bool,
    ) -> None:
        """Prepares to write. With `in_order`, it writes one file at a time, so that `source` is fetched in order."""
        self._storage = storage
        self._pool = pool
        self._source = source
        self._attempt = attempt
        self._rank = rank
        self._compress = compress
        self._batch_size = BATCH_SIZE
        if in_order:
            self._files_at_once = 1
        elif storage.uploads_in_parts:
            self._files_at_once = _UPLOADS_AT_ONCE
        else:
            self._files_at_once = storage.in_flight.writes
            self._batch_size = _FILE_BATCH_SIZE
        self._writer_id = new_writer_id()
        self._finished_keys: list[str] = []
        self._open_files = 0  # How many files are being encoded now.
        self._encoding: set[asyncio.Future[_EncodedBatch]] = set()  # The batches that have been given to the pool.
        self._spare_buffers: list[Bytes] = []  # New buffers would cost a page fault for every page.

    async def write(self, span_lists: list[list[Span]]) -> WrittenFiles:
        """Writes one chunk for each span. Spans of different lists never share a file."""
        pending: list[_PendingFile] = []
        for spans in span_lists:
            for file_spans in group_ranges(spans, self._file_size(spans)):
                pending.append(_PendingFile(number=len(pending), spans=file_spans))
        files = await map_concurrently(self._write_file, pending, self._files_at_once)
        chunks = {}
        for file in pending:
            for span, chunk in zip(file.spans, file.chunks, strict=True):
                chunks[span.start] = chunk
        return WrittenFiles(files, chunks)

    async def discard(self) -> None:
        """Deletes the files that have been written, as far as storage allows."""
        with contextlib.suppress(CheckpointError):
            await map_concurrently(self._storage.delete, self._finished_keys)

    def _file_size(self, spans: list[Span]) -> int:
        """The most raw bytes for one file, chosen so that `spans` make as many files as are written at once."""
        if self._storage.uploads_in_parts or not spans:
            return FILE_SIZE
        # Files end on a chunk boundary. Without room for one more chunk in each, a small last file would be left over.
        equal_share = extent_of(spans) // self._files_at_once + CHUNK_SIZE
        return min(max(equal_share, _LEAST_FILE_SIZE), FILE_SIZE)

    async def _write_file(self, file: _PendingFile) -> DataFile:
        key = data_key(self._attempt, self._rank, self._writer_id, file.number)
        await self._storage.stream(key, functools.partial(self._blocks_of, file))
        self._finished_keys.append(key)
        last = file.chunks[-1]
        return DataFile(key, last.offset + last.stored)

    async def _blocks_of(self, file: _PendingFile) -> AsyncGenerator[memoryview, None]:
        """Yields a file's bytes, one batch at a time, and notes its chunks.

        Storage calls this again when the file has to start over.
        """
        file.chunks.clear()
        batches = list(group_ranges(file.spans, self._batch_size))
        queue: _BatchQueue = asyncio.Queue()
        batch_taken = asyncio.Event()
        feeder = asyncio.create_task(self._feed(batches, queue, batch_taken))
        offset = 0
        self._open_files += 1
        try:
            for spans in batches:
                future = await queue.get()
                batch_taken.set()
                encoded = await future
                for span, (checksum, stored) in zip(spans, encoded.chunks, strict=True):
                    chunk = Chunk(size=span.size, checksum=checksum, file=file.number, offset=offset, stored=stored)
                    file.chunks.append(chunk)
                    offset += stored
                yield encoded.block.data
                # Storage is done with a block once it asks for the next.
                self._spare_buffers.append(encoded.buffer)
        finally:
            self._open_files -= 1
            feeder.cancel()
            while not queue.empty():
                queue.get_nowait().cancel()
            await asyncio.wait([feeder])

    async def _feed(self, batches: list[list[Span]], queue: _BatchQueue, batch_taken: asyncio.Event) -> None:
        """Starts the encoding of one file's batches, in order, as threads come free and the file takes them.

        An error goes into the queue in place of the next batch.
        """
        loop = asyncio.get_running_loop()
        unfinished: deque[asyncio.Future[_EncodedBatch]] = deque()
        offset = 0  # Where the first of those begins in the file.
        try:
            for spans in batches:
                while queue.qsize() > self._threads_per_file():  # The feeder is far enough ahead of storage.
                    batch_taken.clear()
                    await batch_taken.wait()
                require_current(self._source.is_current(), self._attempt)
                batch = await Batch.fetch(self._source, spans)
                while unfinished and (unfinished[0].done() or len(unfinished) >= self._threads_per_file()):
                    encoded = await asyncio.shield(unfinished.popleft())
                    offset += len(encoded.block)
                await self._wait_for_free_thread()
                future = loop.run_in_executor(self._pool, self._encode_batch, batch, offset, self._take_buffer())
                unfinished.append(future)
                self._encoding.add(future)
                queue.put_nowait(future)
        except Exception as error:
            failed = loop.create_future()
            failed.set_exception(error)
            queue.put_nowait(failed)

    def _threads_per_file(self) -> int:
        return math.ceil(self._source.threads() / self._open_files)

    async def _wait_for_free_thread(self) -> None:
        """Waits until fewer batches are being encoded than the source allows. The pool itself may be larger."""
        while len(self._encoding) >= self._source.threads():
            done, _ = await asyncio.wait(self._encoding, return_when=asyncio.FIRST_COMPLETED)
            self._encoding -= done

    def _encode_batch(self, batch: Batch, file_offset: int, buffer: Bytes) -> _EncodedBatch:
        """Checksums and encodes the chunks of a batch. This runs on the pool.

        The block begins where `file_offset` does within a page, so that a disk can take it without a copy. That offset
        is only right while the file has one thread, and a wrong one costs just that copy.
        """
        raw_chunks = batch.raw_chunks()
        if not self._compress and sum(map(len, raw_chunks)) == len(batch.data):
            # The batch has no gaps, so it is stored just as it is.
            chunks = [EncodedChunk(chunk_codec.checksum(raw), stored=len(raw)) for raw in raw_chunks]
            return _EncodedBatch(chunks, batch.data, buffer)

        out = buffer[file_offset % PAGE_SIZE :]
        to_encode = [
            RawChunk(raw, span.word_size, span.has_wide_exponent)
            for span, raw in zip(batch.spans, raw_chunks, strict=True)
        ]
        chunks = chunk_codec.encode_batch(to_encode, out, compress=self._compress)
        return _EncodedBatch(chunks, out[: sum(chunk.stored for chunk in chunks)], buffer)

    def _take_buffer(self) -> Bytes:
        """A spare buffer, or else a new one. If pool threads took them, the allocator would keep some for each."""
        if self._spare_buffers:
            return self._spare_buffers.pop()
        return aligned_buffer(PAGE_SIZE + self._batch_size + chunk_codec.SLACK)
