"""Whole tensors of a checkpoint laid end to end, and read a window at a time. Exports and comparisons use this."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from streamckpt.base.progress import SILENT, Progress
from streamckpt.engine.host.concurrency import MachineShare, codec_threads
from streamckpt.engine.read.reader import CheckpointReader
from streamckpt.engine.read.requests import ReadRequest
from streamckpt.format.boxes import Box, Shape
from streamckpt.format.codec.buffers import Bytes
from streamckpt.format.dtypes import ITEM_SIZE, carrier_dtype

# Each window reads one more chunk of every shard that it crosses, so it must be much larger than a chunk.
_WINDOW = 64 << 20
_BLOCK = 8 << 20  # The bytes that are yielded or hashed at a time.
_WIDEST_ELEMENT = 16  # In bytes. A window that ends at a multiple of this cuts no element.

# Changes the dtype of elements. It takes and returns them as integers of their width.
Convert = Callable[[NDArray[Any]], NDArray[Any]]


class TensorSource(Protocol):
    """A tensor whose elements can be read a range at a time."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> str: ...

    async def fill(self, batch: BatchedRead, start: int, out: NDArray[Any]) -> None:
        """Sees that the flat array `out` has the row-major elements from `start` on, once `batch` has run."""


def nbytes_of(tensor: TensorSource) -> int:
    return math.prod(tensor.shape) * ITEM_SIZE[tensor.dtype]


def parts_of_range(shape: Shape, start: int, out: NDArray[Any]) -> Iterator[tuple[Box, NDArray[Any]]]:
    """The boxes that the flat array `out` is to hold, from element `start` on. Each comes with its part of `out`."""
    offset = 0
    for box in Box.whole(shape).boxes_of_range(start, start + len(out)):
        yield box, out[offset : offset + box.volume].reshape(box.size)
        offset += box.volume


class WholeTensor(NamedTuple):
    """One stored tensor with its sharding undone, and perhaps converted to another dtype. It is a `TensorSource`."""

    entry: int  # Its index in the catalog.
    holder: int  # The rank whose copy is meant, if each rank stored its own.
    shape: Shape
    dtype: str  # After `convert`.
    convert: Convert | None = None

    @property
    def nbytes(self) -> int:
        return nbytes_of(self)

    async def fill(self, batch: BatchedRead, start: int, out: NDArray[Any]) -> None:
        for box, part in parts_of_range(self.shape, start, out):
            batch.add(self, box, part)


class _Destination(NamedTuple):
    """The array that is to hold one box of one tensor."""

    box: Box
    array: NDArray[Any]
    convert: Convert | None


class BatchedRead:
    """Collects boxes of stored tensors, and reads them together. So a chunk that several need is fetched once."""

    def __init__(self, reader: CheckpointReader, pool: Executor) -> None:
        self._reader = reader
        self._pool = pool
        self._requests: list[ReadRequest] = []
        self._destinations: list[_Destination] = []

    def add(self, tensor: WholeTensor, box: Box, array: NDArray[Any]) -> None:
        self._requests.append(ReadRequest(tensor.entry, tensor.holder, box, destination=len(self._destinations)))
        self._destinations.append(_Destination(box, array, tensor.convert))

    async def run(self) -> None:
        """Fills the arrays that were added since the last run."""
        ranges = await self._reader.locate(self._requests)
        await self._reader.read(ranges, self._receive, self._pool)
        self._requests = []
        self._destinations = []

    def _receive(self, number: int, box: Box, elements: NDArray[Any]) -> None:
        destination = self._destinations[number]
        if destination.convert is not None:
            elements = destination.convert(elements)
        np.copyto(destination.array[box.slices_in(destination.box)], elements)


class TensorConcatenation:
    """The bytes of whole tensors laid end to end. It is a `StreamSource`, so a writer can store it.

    Tensors with wider elements must come first, so that every window begins and ends between two elements.
    """

    def __init__(
        self, reader: CheckpointReader, pool: Executor, tensors: Sequence[TensorSource], progress: Progress
    ) -> None:
        self._reader = reader
        self._pool = pool
        self._tensors = tensors
        self._progress = progress
        self._starts = [0, *itertools.accumulate(map(nbytes_of, tensors))]
        self._size = self._starts[-1]
        self._window: Bytes = np.empty(0, np.uint8)
        self._window_start = 0
        self._furthest_read = 0  # The end of the furthest window so far.
        self._threads = codec_threads(MachineShare.of_this_rank())

    async def blocks(self) -> AsyncGenerator[memoryview, None]:
        """All the bytes, in order."""
        for start in range(0, self._size, _BLOCK):
            block = await self.fetch(start, min(_BLOCK, self._size - start))
            yield block.data

    async def fetch(self, start: int, size: int) -> Bytes:
        """`size` bytes from `start`. Fetching in order is fast, since each miss reads a window ahead."""
        stop = start + size
        if start < self._window_start or stop > self._window_start + len(self._window):
            await self._move_window(start, stop)
        offset = start - self._window_start
        return self._window[offset : offset + size]

    def is_current(self) -> bool:
        return True  # A committed checkpoint does not change.

    def threads(self) -> int:
        return self._threads

    async def _move_window(self, start: int, least_stop: int) -> None:
        stop = least_stop
        if least_stop > self._furthest_read:  # Only new bytes get a whole window. A second read takes what it needs.
            stop = max(least_stop, (start + _WINDOW) // _WIDEST_ELEMENT * _WIDEST_ELEMENT)
        stop = min(stop, self._size)
        self._window = np.empty(0, np.uint8)  # The old window is freed before the new one is made.
        self._window = await self._read(start, stop)
        self._window_start = start
        self._progress.advance(max(stop - self._furthest_read, 0))
        self._furthest_read = max(stop, self._furthest_read)

    async def _read(self, start: int, stop: int) -> Bytes:
        window = np.empty(stop - start, np.uint8)
        batch = BatchedRead(self._reader, self._pool)
        first_tensor = bisect.bisect(self._starts, start) - 1
        stop_tensor = bisect.bisect_left(self._starts, stop)
        for index in range(first_tensor, stop_tensor):
            tensor = self._tensors[index]
            element = carrier_dtype(tensor.dtype)
            part_start = max(start, self._starts[index])
            part_stop = min(stop, self._starts[index + 1])
            if part_start < part_stop:
                part = window[part_start - start : part_stop - start].view(element)
                await tensor.fill(batch, (part_start - self._starts[index]) // element.itemsize, part)
        await batch.run()
        return window


async def hash_tensors(
    reader: CheckpointReader, pool: Executor, tensors: list[WholeTensor], progress: Progress = SILENT
) -> list[bytes]:
    """The hash of each whole tensor's bytes. Those with wider elements must come first."""
    concatenation = TensorConcatenation(reader, pool, tensors, progress)
    digests = []
    start = 0
    for tensor in tensors:
        hasher = xxhash.xxh3_128()
        for offset in range(0, tensor.nbytes, _BLOCK):
            size = min(_BLOCK, tensor.nbytes - offset)
            hasher.update((await concatenation.fetch(start + offset, size)).data)
        digests.append(hasher.digest())
        start += tensor.nbytes
    return digests
