"""The buffers that the codec works on, and their limits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

CHUNK_SIZE = 1 << 20  # The most raw bytes that this version puts in a chunk.
MAX_CHUNK_SIZE = 4 << 20  # The most that the format allows.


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
    """Says that some bytes of a raw chunk belong at an address in host memory. Its maker vouches for that memory."""

    offset: int  # In the chunk.
    size: int
    address: int


def address_of(buffer: Bytes, size: int = 0) -> int:
    """The address of a buffer that must be at least `size` contiguous bytes. C code can check neither."""
    if buffer.nbytes < size or not buffer.flags.c_contiguous:
        raise ValueError(f"the codec needs {size} contiguous bytes, got {buffer.nbytes} with strides {buffer.strides}")
    return buffer.ctypes.data
