"""One chunk: its words split into lanes of bytes, the lanes that compress sent through zstd, the rest kept raw."""

from __future__ import annotations

import struct
import threading
from typing import Any

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from .errors import CorruptCheckpointError

Bytes = NDArray[np.uint8]

CHUNK_SIZE = 1 << 20
MAX_CHUNK_SIZE = 4 << 20
_LANE = struct.Struct("<BBI")  # width, method, stored size
MAX_OVERHEAD = 1 + 8 * _LANE.size
_RAW, _ZSTD = 0, 1
_WORDS = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}

_SAMPLES = 1024
# Two sampled bytes of a plane must be equal this much more often than chance, which is a gain of about 2% or more.
_WORTH_CODING = 1.25 / 256
# Little more than a Huffman coder. On exponent bytes it is both faster and smaller than level 1.
_TUNING = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6, search_log=1, min_match=7
)


class _Workspace(threading.local):
    """zstd contexts may not be shared between threads, and reused buffers stay in the cache."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_TUNING)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_CHUNK_SIZE)
        self.words, self.lane, self.chunk = (np.empty(MAX_CHUNK_SIZE, np.uint8) for _ in range(3))


_workspace = _Workspace()


def scratch(size: int) -> Bytes:
    """Room for one raw chunk, which is valid until this thread's next call of this or of `decode`."""
    return _workspace.chunk[:size]


def checksum(data: bytes | memoryview | Bytes) -> str:
    # Before xxhash 4, only update() released the GIL.
    state = xxhash.xxh3_128()
    state.update(data.data if isinstance(data, np.ndarray) else data)
    return state.hexdigest()


def encode(raw: Bytes, width: int, out: Bytes, *, compress: bool = True) -> int:
    """Encodes words of `width` bytes into `out`, which needs MAX_OVERHEAD bytes more than `raw`. Returns the size."""
    lanes = _choose_lanes(raw, width) if compress else []
    if not any(coded for _, coded in lanes):
        width, lanes = 1, [(1, False)]
    words = raw.view(_WORDS[width])
    out[0] = len(lanes)
    end, low = 1 + len(lanes) * _LANE.size, 0
    for index, (lane_width, coded) in enumerate(lanes):
        size, method = len(words) * lane_width, _RAW
        lane = _workspace.lane[:size] if coded else out[end : end + size]
        shifted = np.right_shift(words, 8 * low, out=_workspace.words[: len(raw)].view(words.dtype)) if low else words
        np.copyto(lane.view(_WORDS[lane_width]), shifted, casting="unsafe")
        if coded:
            frame = _workspace.compressor.compress(lane.data)
            if len(frame) < size:
                lane, size, method = np.frombuffer(frame, np.uint8), len(frame), _ZSTD
            np.copyto(out[end : end + size], lane)
        _LANE.pack_into(out.data, 1 + index * _LANE.size, lane_width, method, size)
        end, low = end + size, low + lane_width
    return end


def _choose_lanes(raw: Bytes, width: int) -> list[tuple[int, bool]]:
    """(width, whether to code it) for each lane, from the lowest byte up. Neighbouring raw planes share a lane."""
    planes = raw.reshape(-1, width)
    sample = planes[:: len(planes) // _SAMPLES | 1]
    if len(sample) < 64:
        return []
    counts = np.bincount((sample + np.arange(width) * 256).ravel(), minlength=width * 256).reshape(width, 256)
    collisions = (counts * (counts - 1)).sum(axis=1) / (len(sample) * (len(sample) - 1))
    lanes: list[tuple[int, bool]] = []
    for chance in collisions.tolist():
        lanes.append((1, chance > _WORTH_CODING))
        while len(lanes) > 1 and lanes[-1] == lanes[-2] and not lanes[-1][1]:
            lanes[-2:] = [(lanes[-1][0] * 2, False)]
    return lanes


def decode(stored: Bytes, size: int, expected: str) -> Bytes:
    """The chunk's `size` raw bytes, checked. They are valid until this thread's next call."""
    lanes = _read_lanes(stored)
    width = sum(lane_width for lane_width, _, _ in lanes)
    if width not in _WORDS or size % width:
        raise CorruptCheckpointError("its lanes do not add up to a word")
    raw = scratch(size)
    words: NDArray[Any] = raw.view(_WORDS[width])
    for index, (lane_width, method, data) in enumerate(reversed(lanes)):
        lane = _inflate(data, len(words) * lane_width) if method == _ZSTD else data
        if len(lane) != len(words) * lane_width:
            raise CorruptCheckpointError("a lane has the wrong length")
        if lane_width == width:
            raw = lane
        elif index == 0:
            np.copyto(words, lane.view(_WORDS[lane_width]))
        else:
            np.left_shift(words, 8 * lane_width, out=words)
            np.bitwise_or(words, lane.view(_WORDS[lane_width]), out=words)
    if checksum(raw) != expected:
        raise CorruptCheckpointError("its checksum does not match")
    return raw


def _read_lanes(stored: Bytes) -> list[tuple[int, int, Bytes]]:
    count = int(stored[0]) if len(stored) else 0
    end = 1 + count * _LANE.size
    if not 1 <= count <= 8 or len(stored) < end:
        raise CorruptCheckpointError("its header is malformed")
    lanes = []
    for width, method, size in _LANE.iter_unpack(stored[1:end].data):
        if width not in _WORDS or method not in (_RAW, _ZSTD):
            raise CorruptCheckpointError("its header is malformed")
        lanes.append((width, method, stored[end : end + size]))
        end += size
    if end != len(stored):
        raise CorruptCheckpointError("its lanes do not fill it")
    return lanes


def _inflate(frame: Bytes, size: int) -> Bytes:
    out = _workspace.lane[:size]
    try:
        # readinto never writes past `out`, whatever the frame claims, but it reports a cut frame only by its count.
        if zstandard.frame_content_size(frame.data) != size:
            raise CorruptCheckpointError("a lane has the wrong length")
        return out[: _workspace.decompressor.stream_reader(frame.data).readinto(out.data)]
    except zstandard.ZstdError as error:
        raise CorruptCheckpointError(f"a lane does not decompress ({error})") from None
