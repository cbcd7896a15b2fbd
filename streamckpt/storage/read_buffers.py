"""The memory that ranges of files are read into."""

from __future__ import annotations

import math
import threading
import weakref

import numpy as np

from streamckpt.format.codec.buffers import PAGE_SIZE, Bytes, aligned_buffer

_SIZE_STEP = 2 << 20  # Ranges differ a little in size. In steps of this, most fit into one another's memory.
_MARGIN = 2 * PAGE_SIZE  # A direct read takes the whole pages at both ends of its range.


class ReadBuffers:
    """Lends buffers, and lends each again once nothing refers to it or to any view of it.

    The kernel would have to clear a new one, which costs a load a seventh of its processor time. The spare ones are
    freed as soon as none is lent, so nothing stays behind after a load.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A garbage collection within `lend` may give a buffer back.
        self._spare: list[Bytes] = []
        self._lent_count = 0

    def lend(self, size: int) -> Bytes:
        """A buffer that begins at a page boundary, and has room for the whole pages around a range of `size` bytes."""
        with self._lock:
            self._lent_count += 1
            memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) < size + _MARGIN:
            memory = aligned_buffer(math.ceil(size / _SIZE_STEP) * _SIZE_STEP + _MARGIN)
        # Views of a plain slice would refer to `memory` itself. Those of an array over a memoryview keep that array.
        buffer = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(buffer, self._take_back, memory)
        return buffer

    def _take_back(self, memory: Bytes) -> None:
        with self._lock:
            self._lent_count -= 1
            self._spare.append(memory)
            if not self._lent_count:
                self._spare.clear()
