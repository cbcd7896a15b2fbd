"""Encoding chunks, decoding and placing them, and the checksum that the whole format uses.

Each call of C or NumPy here releases the GIL, and taking it back interrupts the training thread. So the calls are few.
"""

from __future__ import annotations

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
    StoredChunk,
    aligned_buffer,
)

__all__ = [
    "CHUNK_SIZE",
    "MAX_CHUNK_SIZE",
    "SLACK",
    "Bytes",
    "EncodedChunk",
    "Placement",
    "RawChunk",
    "StoredChunk",
    "can_place",
    "checksum",
    "decode",
    "encode_batch",
    "place",
    "place_batch",
    "scratch",
]

SLACK = lanes.MAX_HEADERS_SIZE  # What `encode_batch` may write beyond the raw size.


class _Scratch(threading.local):
    """Each thread's room for one raw chunk. It is reused, so that it stays in the processor's cache."""

    def __init__(self) -> None:
        self.chunk = aligned_buffer(MAX_CHUNK_SIZE)


_scratch = _Scratch()


def scratch(size: int) -> Bytes:
    """Room for a reader to put one raw chunk. It is valid until this thread next calls it, or decodes."""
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


def can_place() -> bool:
    """Whether chunks may have placements. It takes the kernel to carry them out."""
    return kernel.in_use is not None


def decode(chunk: StoredChunk) -> Bytes:
    """Decodes a chunk, checks it, and only then copies parts of it to their places.

    Returns:
        The raw bytes. They are valid while the stored ones are, and until this thread next decodes or calls `scratch`.

    Raises:
        CorruptCheckpointError: The chunk is malformed, or fails its checksum. Nothing has been placed.
    """
    is_raw = len(chunk.data) == chunk.size
    raw = chunk.data if is_raw else scratch(chunk.size)
    if place_batch([chunk]):
        return raw

    if not is_raw:
        raw = lanes.decode(chunk.data, raw)
    if checksum(raw) != chunk.checksum:
        raise CorruptCheckpointError("its checksum does not match")
    place(raw, chunk.placements)
    return raw


def place_batch(chunks: Sequence[StoredChunk]) -> int:
    """Does `decode` for as many of the first chunks as one call of the kernel can, and returns how many that is."""
    if not chunks or kernel.in_use is None:
        return 0
    return kernel.in_use.decode_chunks(chunks, _scratch.chunk)


def place(raw: Bytes, placements: Sequence[Placement]) -> None:
    """Copies parts of a raw chunk, which has been checked, to their places."""
    if placements:
        assert kernel.in_use is not None
        kernel.in_use.place(raw, placements)
