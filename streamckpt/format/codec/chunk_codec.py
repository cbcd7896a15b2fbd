"""Encoding batches of chunks, decoding and placing one, and the checksum that the whole format uses.

Each call of C or NumPy here releases the GIL, and taking it back interrupts the training thread. So the calls are few.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Sequence

import numpy as np
import xxhash

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.format.codec import kernel, lanes
from streamckpt.format.codec.buffers import (
    CHUNK_SIZE,
    MAX_CHUNK_SIZE,
    Bytes,
    EncodedChunk,
    Placement,
    RawChunk,
    address_of,
)

__all__ = [
    "CHUNK_SIZE",
    "MAX_CHUNK_SIZE",
    "SLACK",
    "Bytes",
    "EncodedChunk",
    "Placement",
    "RawChunk",
    "checksum",
    "decode",
    "encode_batch",
    "place",
    "scratch",
]

SLACK = lanes.MAX_HEADERS_SIZE  # What `encode_batch` may write beyond the raw size.


class _Scratch(threading.local):
    """Each thread's room for one raw chunk. It is reused, so that it stays in the processor's cache."""

    def __init__(self) -> None:
        self.chunk = np.empty(MAX_CHUNK_SIZE, np.uint8)


_scratch = _Scratch()


def scratch(size: int) -> Bytes:
    """Room for a reader to put one raw chunk. It is valid until this thread next calls `scratch` or `decode`."""
    return _scratch.chunk[:size]


def checksum(data: bytes | memoryview | Bytes) -> str:
    """The XXH3-128 hash of the data, as 32 hexadecimal digits."""
    # Before xxhash 4, only update() releases the GIL.
    state = xxhash.xxh3_128()
    state.update(data.data if isinstance(data, np.ndarray) else data)
    return state.hexdigest()


def encode_batch(chunks: Sequence[RawChunk], out: Bytes, *, compress: bool = True) -> list[EncodedChunk]:
    """Checksums chunks, and encodes them end to end into `out`, which has room for their raw bytes and `SLACK`."""
    encoded: list[EncodedChunk] = []
    end = 0
    while len(encoded) < len(chunks):
        remaining = chunks[len(encoded) :]
        floats = list(itertools.takewhile(lambda chunk: chunk.has_wide_exponent, remaining))
        more = []
        if compress and floats and kernel.in_use:
            more = kernel.in_use.encode_chunks(floats, out[end:])
        if not more:
            more = [_encode_one(remaining[0], out[end:], compress)]
        encoded += more
        end += sum(chunk.stored for chunk in more)
    return encoded


def _encode_one(chunk: RawChunk, out: Bytes, compress: bool) -> EncodedChunk:
    raw = chunk.data
    digest = checksum(raw)
    stored = lanes.encode(raw, chunk.word_size, out) if compress else None
    if stored is None:
        stored = len(raw)
        np.copyto(out[:stored], raw)
    return EncodedChunk(digest, stored)


def decode(stored: Bytes, size: int, expected: str, placements: Sequence[Placement] = ()) -> Bytes:
    """Decodes a chunk, checks it, and only then copies parts of it to their places.

    Args:
        stored: The encoded bytes.
        size: The number of raw bytes.
        expected: The checksum of the raw bytes.
        placements: Where its parts belong.

    Returns:
        The raw bytes. They are valid while `stored` is, and until this thread next calls `scratch` or `decode`.

    Raises:
        CorruptCheckpointError: The chunk is malformed, or fails its checksum. Nothing has been placed.
    """
    _require_inside(placements, size)
    is_raw = len(stored) == size
    raw = stored if is_raw else scratch(size)
    if kernel.in_use and kernel.in_use.decode_chunk(stored, raw, expected, placements):
        return raw

    if not is_raw:
        raw = lanes.decode(stored, raw)
    if checksum(raw) != expected:
        raise CorruptCheckpointError("its checksum does not match")
    place(raw, placements)
    return raw


def place(raw: Bytes, placements: Sequence[Placement]) -> None:
    """Copies parts of a raw chunk, which has been checked, to their places."""
    if not placements:
        return
    _require_inside(placements, len(raw))
    if kernel.in_use:
        kernel.in_use.place(raw, placements)
        return
    raw_address = address_of(raw)
    for offset, size, address in placements:
        ctypes.memmove(address, raw_address + offset, size)


def _require_inside(placements: Sequence[Placement], chunk_size: int) -> None:
    for offset, size, _ in placements:
        if not 0 <= offset <= offset + size <= chunk_size <= MAX_CHUNK_SIZE:
            raise ValueError(f"bytes {offset} to {offset + size} are not inside a chunk of {chunk_size}")
