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
    MAX_CHUNK_SIZE,
    Bytes,
    EncodedChunk,
    Placement,
    RawChunk,
    StoredChunk,
    aligned_buffer,
)

SLACK = lanes.MAX_HEADERS_SIZE  # What `encode_batch` may write beyond the raw size.


class DamagedChunkError(Exception):
    """A chunk of a batch cannot be decoded. The caller knows where it came from, and so makes the user's error."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index
        self.reason = reason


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
    while len(encoded) < len(chunks):
        by_kernel = _encode_in_kernel(chunks[len(encoded) :], out) if compress else []
        encoded += by_kernel
        out = out[sum(chunk.stored for chunk in by_kernel) :]
        if len(encoded) < len(chunks):  # The kernel has stopped at this one.
            encoded.append(_encode_one(chunks[len(encoded)], out, compress))
            out = out[encoded[-1].stored :]
    return encoded


def _encode_in_kernel(chunks: Sequence[RawChunk], out: Bytes) -> list[EncodedChunk]:
    """Encodes as many of the first chunks as one call of the kernel can."""
    floats = list(itertools.takewhile(lambda chunk: chunk.has_wide_exponent, chunks))
    if not floats or kernel.in_use is None:
        return []
    return kernel.in_use.encode_chunks(floats, out)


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


def decode_batch(chunks: Sequence[StoredChunk]) -> Bytes:
    """Decodes each of one or more chunks, checks it, and only then copies parts of it to their places.

    Returns:
        The raw bytes of the last. They are valid while its stored ones are, and until this thread next decodes or calls
        `scratch`.

    Raises:
        DamagedChunkError: A chunk is malformed, or fails its checksum. Only those before it have been placed.
    """
    done = 0
    while done < len(chunks):
        if kernel.in_use is not None:
            done += kernel.in_use.decode_chunks(chunks[done:], _scratch.chunk)
        if done < len(chunks):  # The kernel has stopped at this one.
            try:
                raw = _decode_one(chunks[done])
            except CorruptCheckpointError as error:
                raise DamagedChunkError(done, error.reason) from None
            done += 1
            if done == len(chunks):
                return raw
    last = chunks[-1]
    return last.data if last.is_raw else scratch(last.size)


def _decode_one(chunk: StoredChunk) -> Bytes:
    raw = chunk.data if chunk.is_raw else lanes.decode(chunk.data, scratch(chunk.size))
    if checksum(raw) != chunk.checksum:
        raise CorruptCheckpointError("its checksum does not match")
    place(raw, chunk.placements)
    return raw


def place(raw: Bytes, placements: Sequence[Placement]) -> None:
    """Copies parts of raw bytes, such as a chunk that has been checked, to their places."""
    if placements:
        assert kernel.in_use is not None
        kernel.in_use.place(raw, placements)
