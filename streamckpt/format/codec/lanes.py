"""Any chunk as lanes: choosing them, and writing and reading the headers and the lanes. docs/format.md has the layout.

A width is the number of bytes that a word has, or that a lane takes from each word.
"""

from __future__ import annotations

import struct
import threading
from typing import NamedTuple

import numpy as np

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.format.codec import planes, tiers, zstd
from streamckpt.format.codec.buffers import MAX_CHUNK_SIZE, Bytes

_MAX_LANES = 8
_COUNT_SIZE = 1  # The byte that holds the number of lanes.
_ROTATED = 0x80  # It is added to that number if the upper 16 bits of each word were rotated left by one.
_LANE_HEADER = struct.Struct("<BBI")  # A lane's width, method and stored size.
MAX_HEADERS_SIZE = _COUNT_SIZE + _MAX_LANES * _LANE_HEADER.size

_METHOD_RAW = 0
_METHOD_ZSTD = 1
_METHOD_TIERS = 2
_METHOD_ZEROS = 3

_SAMPLED_WORDS = 1024  # About so many words of a chunk decide which of its planes are compressed.
_FEWEST_SAMPLED_WORDS = 64  # A chunk with fewer words stays raw.
# A plane is compressed if two of its sampled bytes are equal more often than this. For random bytes that is 1 in 256,
# and a quarter more means a gain of about 2% or more.
_WORTH_COMPRESSING = 1.25 / 256

# Where a few values make up most of a lane, as in a mask, zstd finds matches by chance that cost more than they save.
# The tiered code is tried too if the frame is between these shares of its lane. It takes at least a bit for each byte.
_LEAST_SHARE_FOR_TIERS = 1 / 8
_GREATEST_SHARE_FOR_TIERS = 2 / 3

# For each lane, from the lowest byte up: its width, and whether to compress it.
_LaneChoices = list[tuple[int, bool]]


class _LaneHeader(NamedTuple):
    """What a chunk says of one of its lanes."""

    width: int
    method: int
    size: int  # As it is stored.


class _Workspace(threading.local):
    """Each thread's room for the lanes of one chunk. It is reused, so that it stays in the processor's cache."""

    def __init__(self) -> None:
        self.lanes = np.empty(MAX_CHUNK_SIZE + MAX_HEADERS_SIZE, np.uint8)


_workspace = _Workspace()


def encode(raw: Bytes, width: int, out: Bytes) -> int | None:
    """Encodes a chunk into `out`, which has room for it and `MAX_HEADERS_SIZE`.

    Returns the encoded size, or None if the chunk would get no smaller.
    """
    choices = _choose_lanes(raw, width)
    if not any(compressed for _, compressed in choices):
        return None
    size = _write_lanes(raw, width, choices, out)
    return size if size < len(raw) else None


def _choose_lanes(raw: Bytes, width: int) -> _LaneChoices:
    """Decides from a sample which planes to compress. Returns no lanes if the chunk is too short to tell."""
    words = len(raw) // width
    # An odd stride does not fall into step with rows, whose lengths are mostly powers of two.
    stride = (words // _SAMPLED_WORDS) | 1
    sampled = len(range(0, words, stride))
    if sampled < _FEWEST_SAMPLED_WORDS:
        return []
    sampled_pairs = sampled * (sampled - 1) // 2

    choices: _LaneChoices = []
    for equal_pairs in planes.count_pairs(raw, width, stride):
        compressed = equal_pairs > _WORTH_COMPRESSING * sampled_pairs
        lane_width = 1
        # Raw neighbours of equal width merge into one lane, so that every width is 1, 2, 4 or 8.
        while not compressed and choices and choices[-1] == (lane_width, False):
            choices.pop()
            lane_width *= 2
        choices.append((lane_width, compressed))
    return choices


def _write_lanes(raw: Bytes, width: int, choices: _LaneChoices, out: Bytes) -> int:
    """Writes the headers and the lanes into `out`, and returns their size. At least one lane is to be compressed."""
    # The raw lanes before the first compressed one have a known place in `out`, so they are cut straight into it.
    lanes_in_place = [compressed for _, compressed in choices].index(True)
    lanes = _cut_into_lanes(raw, width, choices, out, lanes_in_place)

    view = out.data
    view[0] = len(lanes)
    end = _header_offset(len(lanes))
    for index, (lane_width, lane) in enumerate(lanes):
        _, compressed = choices[index]
        method, data = _compress(lane) if compressed else (_METHOD_RAW, lane)
        if index >= lanes_in_place:  # The earlier lanes are already there.
            view[end : end + len(data)] = data.data
        _LANE_HEADER.pack_into(view, _header_offset(index), lane_width, method, len(data))
        end += len(data)
    return end


def _compress(lane: Bytes) -> tuple[int, Bytes]:
    """The method that stores a lane of width 1 in the fewest bytes, and those bytes."""
    frame = zstd.encode_lane(lane)
    if len(frame) >= len(lane):
        return _METHOD_RAW, lane
    if _LEAST_SHARE_FOR_TIERS < len(frame) / len(lane) < _GREATEST_SHARE_FOR_TIERS:
        tiered = tiers.encode_lane(lane, most=len(frame))
        if tiered is not None:
            return _METHOD_TIERS, tiered
    return _METHOD_ZSTD, frame


def _cut_into_lanes(raw: Bytes, width: int, choices: _LaneChoices, out: Bytes, lanes_in_place: int) -> planes.Lanes:
    """The chunk's lanes. The first `lanes_in_place` lie in `out` after the headers, and the rest in the workspace."""
    if width == 1:
        return [(1, raw)]
    words = len(raw) // width
    lanes: planes.Lanes = []
    start = _header_offset(len(choices))
    for index, (lane_width, _) in enumerate(choices):
        buffer = out if index < lanes_in_place else _workspace.lanes
        stop = start + words * lane_width
        lanes.append((lane_width, buffer[start:stop]))
        start = stop
    planes.split(raw, lanes)
    return lanes


def _header_offset(index: int) -> int:
    """Where the header of that lane begins. With `index` equal to the count of lanes, where the headers end."""
    return _COUNT_SIZE + index * _LANE_HEADER.size


def decode(stored: Bytes, raw: Bytes) -> Bytes:
    """The raw bytes of an encoded chunk, unchecked. They have the size of `raw`, and may lie in it.

    Raises:
        CorruptCheckpointError: The chunk is malformed.
    """
    headers = _read_headers(stored)
    start = _header_offset(len(headers))
    if start + sum(header.size for header in headers) != len(stored):
        raise CorruptCheckpointError("its lanes do not fill it")
    width = sum(header.width for header in headers)
    is_rotated = stored[0] >= _ROTATED
    if width not in planes.WORD_DTYPES or len(raw) % width != 0 or (is_rotated and len(headers) == 1):
        raise CorruptCheckpointError("its lanes do not add up to a word")

    lanes: planes.Lanes = []
    for header in headers:
        lane = _decode_lane(header, stored[start : start + header.size], words=len(raw) // width)
        lanes.append((header.width, lane))
        start += header.size
    if len(lanes) == 1:
        return lane
    planes.join(raw, lanes)
    if is_rotated:
        planes.rotate_back(raw, width)
    return raw


def _read_headers(stored: Bytes) -> list[_LaneHeader]:
    """The header of each lane. The widths are checked."""
    count = int(stored[0]) % _ROTATED if len(stored) else 0
    end = _header_offset(count)
    if not 1 <= count <= _MAX_LANES or end > len(stored):
        raise CorruptCheckpointError("its header is malformed")
    headers = list(map(_LaneHeader._make, _LANE_HEADER.iter_unpack(stored[_COUNT_SIZE:end].data)))
    if any(header.width not in planes.WORD_DTYPES for header in headers):
        raise CorruptCheckpointError("its header is malformed")
    return headers


def _decode_lane(header: _LaneHeader, stored: Bytes, words: int) -> Bytes:
    size = words * header.width
    if header.method == _METHOD_RAW and header.size == size:
        return stored
    if header.method == _METHOD_ZSTD:
        return zstd.decode_lane(stored, size)
    if header.method == _METHOD_TIERS and header.width == 1:
        return tiers.decode_lane(stored, size)
    if header.method == _METHOD_ZEROS and header.size == 0:
        return np.zeros(size, np.uint8)
    raise CorruptCheckpointError("a lane has an unknown method or the wrong length")
