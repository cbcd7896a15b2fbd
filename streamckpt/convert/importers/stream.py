"""The stream of an import: the bytes of the source's tensors, end to end, as the writer asks for them."""

from __future__ import annotations

import asyncio
import bisect
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
import torch

from streamckpt.base.progress import Progress
from streamckpt.convert.importers.lazy_tensors import bytes_of, is_read_in_ranges
from streamckpt.engine.host.concurrency import MachineShare, codec_threads
from streamckpt.engine.write.plan import ArenaCopy
from streamckpt.format.codec.buffers import Bytes

_NO_BYTES = np.empty(0, np.uint8)
_WINDOW_BYTES = 64 << 20


class ImportStream:
    """A `StreamSource` that has no arena, and reads each box when the writer reaches it.

    Only one box is in memory at a time, and of a lazy one only a window.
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
        self._window_start = 0  # Where the bytes that are in memory lie in the stream.
        self._window: Bytes = _NO_BYTES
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
            if not 0 <= position - self._window_start < len(self._window):
                self._move_window(position)
            offset = position - self._window_start
            count = min(size - filled, len(self._window) - offset)
            np.copyto(data[filled : filled + count], self._window[offset : offset + count])
            filled += count
        return data

    def _move_window(self, position: int) -> None:
        self._window = _NO_BYTES  # It is dropped before the next is read, so that two are never in memory together.
        index = bisect.bisect(self._starts, position) - 1
        box = self._read_box(self._copies[index])
        start = position - self._starts[index]
        stop = box.nbytes
        if is_read_in_ranges(box):
            stop = min(stop, start + _WINDOW_BYTES)
        self._window = bytes_of(box, start, stop)
        self._window_start = position
