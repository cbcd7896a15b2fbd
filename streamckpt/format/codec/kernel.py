"""The C kernel as Python sees it. The structs here mirror those in c/, and each call releases the GIL once."""

from __future__ import annotations

import array
import contextlib
import ctypes
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from ctypes import c_bool, c_char_p, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import xxhash

from streamckpt.format.codec import build
from streamckpt.format.codec.buffers import (
    MAX_CHUNK_SIZE,
    Bytes,
    EncodedChunk,
    Placement,
    RawChunk,
    StoredChunk,
    address_of,
    aligned_buffer,
)

_INTERFACE_VERSION = 1
_CHECKSUM_DIGITS = 32


class _Cut(ctypes.Structure):
    _fields_ = (("width", c_size_t), ("is_rotated", c_bool), ("low_is_zero", c_bool))


class _Encoding(ctypes.Structure):
    _fields_ = (
        ("raw", c_void_p),
        ("size", c_size_t),
        ("width", c_size_t),
        ("stored", c_size_t),
        ("checksum", ctypes.c_char * _CHECKSUM_DIGITS),
    )


class _Decoding(ctypes.Structure):
    _fields_ = (
        ("stored", c_void_p),
        ("stored_size", c_size_t),
        ("size", c_size_t),
        ("placement_count", c_size_t),
        ("checksum", ctypes.c_char * _CHECKSUM_DIGITS),
    )


# The types of each function's result and arguments.
_SIGNATURES = {
    "encode_chunks": (c_size_t, [c_void_p, c_size_t, c_void_p, c_void_p]),
    "decode_chunks": (c_size_t, [c_void_p, c_size_t, c_void_p, c_void_p, c_void_p]),
    "place": (None, [c_void_p, c_size_t, c_void_p, c_size_t]),
    "encode_lane": (c_size_t, [c_void_p, c_size_t, c_void_p, c_size_t, c_void_p]),
    "decode_tiers": (c_bool, [c_void_p, c_size_t, c_void_p, c_size_t]),
    "split_words": (c_bool, [_Cut, c_size_t, c_void_p, c_void_p, c_void_p, c_void_p]),
    "join_words": (None, [_Cut, c_size_t, c_void_p, c_void_p, c_void_p, c_void_p]),
    "count_pairs": (None, [c_size_t, c_void_p, c_size_t, c_size_t, c_void_p]),
    "can_run": (c_bool, [c_char_p]),
}


class _Workspace(threading.local):
    """Each thread's own working memory."""

    def __init__(self, size: int) -> None:
        self.memory = aligned_buffer(size)
        self.address = address_of(self.memory)


class Kernel:
    """One build of the C kernel. Its methods check every size that the C code takes on trust."""

    def __init__(self, name: str, path: Path) -> None:
        """Loads it. Raises `OSError` if it is missing, or was built from another version."""
        self.name = name
        self._library = ctypes.CDLL(str(path))
        has_version = hasattr(self._library, "interface_version")
        if not has_version or ctypes.c_int.in_dll(self._library, "interface_version").value != _INTERFACE_VERSION:
            raise OSError(f"{path} was built from another version")
        for function_name, (result_type, argument_types) in _SIGNATURES.items():
            function = getattr(self._library, function_name)
            function.restype = result_type
            function.argtypes = argument_types
        self._workspace = _Workspace(c_size_t.in_dll(self._library, "workspace_size").value)

    def can_run(self, name: str) -> bool:
        """Whether this processor can run the build of that name."""
        return bool(self._library.can_run(name.encode()))

    def encode_chunks(self, chunks: Sequence[RawChunk], out: Bytes) -> list[EncodedChunk]:
        """Encodes chunks of floats end to end into `out`, and stops before the first that it is not made for."""
        encodings = (_Encoding * len(chunks))(
            *(_Encoding(address_of(chunk.data), len(chunk.data), chunk.word_size) for chunk in chunks)
        )
        out_address = address_of(out, sum(len(chunk.data) for chunk in chunks))
        done = self._library.encode_chunks(encodings, len(chunks), out_address, self._workspace.address)
        return [EncodedChunk(encoding.checksum.decode(), encoding.stored) for encoding in encodings[:done]]

    def decode_chunks(self, chunks: Sequence[StoredChunk], scratch: Bytes) -> int:
        """Decodes each chunk into `scratch` unless it is stored raw, checks it, and only then places it.

        It stops before the first that is damaged, or is not one that the kernel writes. Returns how many it has done.
        """
        decodings = (_Decoding * len(chunks))(*map(_decoding_of, chunks))
        table = _placement_table(itertools.chain.from_iterable(chunk.placements for chunk in chunks))
        scratch_address = address_of(scratch, max(chunk.size for chunk in chunks))
        done: int = self._library.decode_chunks(
            decodings, len(chunks), table.buffer_info()[0], scratch_address, self._workspace.address
        )
        return done

    def place(self, raw: Bytes, placements: Sequence[Placement]) -> None:
        """Copies parts of a raw chunk to their places."""
        table = _placement_table(placements)
        self._library.place(address_of(raw), len(raw), table.buffer_info()[0], len(placements))

    def encode_lane(self, lane: Bytes, most: int) -> Bytes | None:
        """A lane of bytes in the tiered code, or None if that takes more than `most` bytes."""
        _require_lane_size(len(lane))
        out = np.empty(most, np.uint8)
        size = self._library.encode_lane(address_of(lane), len(lane), address_of(out), most, self._workspace.address)
        return out[:size] if size else None

    def decode_lane(self, stored: Bytes, count: int) -> Bytes | None:
        """The `count` bytes of a lane in the tiered code, or None if it is malformed."""
        _require_lane_size(count)
        if not self._library.decode_tiers(address_of(stored), len(stored), self._workspace.address, count):
            return None
        return self._workspace.memory[:count].copy()

    def split(self, raw: Bytes, lanes: Sequence[Bytes]) -> None:
        """Cuts words of 2 bytes into lanes of 1 and 1, or words of 4 bytes into lanes of 2, 1 and 1."""
        self._library.split_words(*_word_arguments(raw, lanes))

    def join(self, raw: Bytes, lanes: Sequence[Bytes]) -> None:
        """The reverse of `split`."""
        self._library.join_words(*_word_arguments(raw, lanes))

    def count_pairs(self, raw: Bytes, width: int, stride: int) -> list[int]:
        """As `planes.count_pairs`."""
        pairs = (ctypes.c_uint64 * width)()
        self._library.count_pairs(len(raw) // width, address_of(raw), width, stride, pairs)
        return list(pairs)


def _decoding_of(chunk: StoredChunk) -> _Decoding:
    digits = chunk.checksum.encode()
    if len(digits) != _CHECKSUM_DIGITS:
        digits = b""  # It then matches nothing.
    return _Decoding(address_of(chunk.data), len(chunk.data), chunk.size, len(chunk.placements), digits)


def _placement_table(placements: Iterable[Placement]) -> array.array[int]:
    """The placements as C structs, all of whose fields have 64 bits."""
    return array.array("q", itertools.chain.from_iterable(placements))


def _require_lane_size(count: int) -> None:
    if not 0 < count <= MAX_CHUNK_SIZE:
        raise ValueError(f"a lane must have from 1 to {MAX_CHUNK_SIZE} bytes, got {count}")


def _word_arguments(raw: Bytes, lanes: Sequence[Bytes]) -> tuple[_Cut, int, int, int | None, int, int]:
    *low, middle, top = lanes
    width = 4 if low else 2
    words = len(raw) // width
    low_address = address_of(low[0], 2 * words) if low else None
    return _Cut(width), words, address_of(raw), low_address, address_of(middle, words), address_of(top, words)


def runnable() -> Iterator[Kernel]:
    """Yields the builds that are installed and that this processor can run, from the fastest down."""
    try:
        portable = Kernel("portable", build.library_path("portable"))
    except OSError:
        return
    for name in build.FLAGS:
        if portable.can_run(name):  # Merely to load another one could run instructions that the processor lacks.
            with contextlib.suppress(OSError):
                yield Kernel(name, build.library_path(name))


def is_sound(kernel: Kernel) -> bool:
    """Whether a build gives back a small sample, with the checksum that the xxhash package finds.

    A faulty compiler or emulator could otherwise write checkpoints that nothing can read.
    """
    numbers = np.arange(1, 3002, dtype=np.float64)
    sample = np.tan(numbers * numbers).astype(np.float32).view(np.uint8)  # As good as random.
    expected = xxhash.xxh3_128_hexdigest(sample.data)
    out = np.empty_like(sample)
    encoded = kernel.encode_chunks([RawChunk(sample, word_size=4, has_wide_exponent=True)], out)
    if not encoded or encoded[0].checksum != expected:
        return False
    placed = np.zeros_like(sample)
    whole = Placement(offset=0, address=address_of(placed), size=len(placed))
    stored = StoredChunk(out[: encoded[0].stored], len(sample), expected, [whole])
    kernel.decode_chunks([stored], np.empty_like(sample))
    return np.array_equal(placed, sample)


# The build that this process uses. If it is None, NumPy and zstd do all the work.
in_use = next(filter(is_sound, runnable()), None)
