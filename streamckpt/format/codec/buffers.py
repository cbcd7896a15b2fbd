"""The buffers that the codec works on, and their limits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

CHUNK_SIZE = 1 << 20  # The most raw bytes that this version puts in a chunk.
MAX_CHUNK_SIZE = 4 << 20  # The most that the format allows.
PAGE_SIZE = 4096


class RawChunk(NamedTuple):
    """A chunk to encode."""

    data: Bytes
    word_size: int  # 1, 2, 4 or 8.
    has_wide_exponent: bool  # Whether the words are floats with 8 bits of exponent, as float32 and bfloat16 are.


class EncodedChunk(NamedTuple):
    """What a receipt needs to know of a chunk that has been encoded."""

    checksum: str  # Of the raw bytes.
    stored: int  # The encoded size. If that is the raw size, the encoded bytes are the raw ones.


class Placement(NamedTuple):
    """Says where some bytes of a raw chunk belong in host memory. Its maker vouches for that memory.

    The bytes are evenly spaced runs, such as the same columns of many rows. What lies outside the chunk is left out.
    """

    offset: int  # Of the first run, from the start of the chunk. It is negative if that run begins in an earlier one.
    address: int  # Where the first run belongs.
    size: int  # Of one run.
    runs: int = 1
    step: int = 1 << 62  # From one run to the next in the chunk. It is at least `size`.
    address_step: int = 0  # The same in memory.


class StoredChunk(NamedTuple):
    """A chunk to decode."""

    data: Bytes
    size: int  # Of its raw bytes.
    checksum: str  # Of its raw bytes.
    placements: Sequence[Placement] = ()

    @property
    def is_raw(self) -> bool:
        return len(self.data) == self.size


def aligned_buffer(size: int) -> Bytes:
    """An uninitialised buffer that begins at a page boundary."""
    room = np.empty(size + PAGE_SIZE, np.uint8)
    start = -room.ctypes.data % PAGE_SIZE
    return room[start : start + size]


def address_of(buffer: Bytes, size: int = 0) -> int:
    """The address of a buffer that must be at least `size` contiguous bytes. C code can check neither."""
    if buffer.nbytes < size or not buffer.flags.c_contiguous:
        raise ValueError(f"the codec needs {size} contiguous bytes, got {buffer.nbytes} with strides {buffer.strides}")
    return buffer.ctypes.data
