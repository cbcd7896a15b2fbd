"""The stream of an import: the bytes of the source's tensors, end to end, as the writer asks for them."""

from __future__ import annotations

import asyncio
import bisect
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
import torch

from streamckpt.base.progress import Progress
from streamckpt.engine.host.concurrency import MachineShare, codec_threads
from streamckpt.engine.write.plan import ArenaCopy
from streamckpt.format.codec.buffers import Bytes
from streamckpt.state.tensors.bits import value_bits

_NO_BYTES = np.empty(0, np.uint8)


class ImportStream:
    """A `StreamSource` that has no arena, and reads each box when the writer reaches it.

    Only one box is in memory at a time.
    """

    def __init__(
        self,
        copies: list[ArenaCopy],
        read_box: Callable[[ArenaCopy], torch.Tensor],
        pool: Executor,
        progress: Progress,
    ) -> None:
        """`copies` says where each box starts in the stream. `read_box` is called on `pool`."""
        self._copies = copies
        self._starts = [copy.start for copy in copies]
        self._read_box = read_box
        self._pool = pool
        self._progress = progress
        self._threads = codec_threads(MachineShare.of_this_rank())
        self._loaded_index: int | None = None  # Which of `copies` is in memory.
        self._loaded_bytes: Bytes = _NO_BYTES
        self._furthest = 0  # Bytes that are fetched again do not count as progress.

    async def fetch(self, start: int, size: int) -> Bytes:
        loop = asyncio.get_running_loop()
        data = await loop.run_in_executor(self._pool, self._read_range, start, size)

        furthest = max(self._furthest, start + size)
        self._progress.advance(furthest - self._furthest)
        self._furthest = furthest
        return data

    def is_current(self) -> bool:
        """Always true, since there is no arena that a later snapshot could reuse."""
        return True

    def threads(self) -> int:
        return self._threads

    def _read_range(self, start: int, size: int) -> Bytes:
        """Returns `size` bytes of the stream from `start`, which may lie in several boxes."""
        data = np.empty(size, np.uint8)
        filled = 0
        while filled < size:
            position = start + filled
            index = bisect.bisect(self._starts, position) - 1
            self._load(index)
            offset = position - self._starts[index]
            count = min(size - filled, len(self._loaded_bytes) - offset)
            np.copyto(data[filled : filled + count], self._loaded_bytes[offset : offset + count])
            filled += count
        return data

    def _load(self, index: int) -> None:
        if index == self._loaded_index:
            return
        # The last box is dropped before the next is read, so that two are never in memory together.
        self._loaded_index = None
        self._loaded_bytes = _NO_BYTES
        self._loaded_bytes = _bytes_of(self._read_box(self._copies[index]))
        self._loaded_index = index


def _bytes_of(tensor: torch.Tensor) -> Bytes:
    elements = value_bits(tensor.detach()).numpy()
    return np.ascontiguousarray(elements).reshape(-1).view(np.uint8)
