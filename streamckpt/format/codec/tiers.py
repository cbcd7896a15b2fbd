"""The tiered code of a lane of bytes, in which a few frequent values take a few bits. docs/format.md has its layout.

The C kernel codes and decodes it. NumPy only decodes it, so that every checkpoint can be read without a compiler.
"""

from __future__ import annotations

import numpy as np

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.format.codec import kernel
from streamckpt.format.codec.buffers import Bytes

_MAX_TIERS = 8
_MAX_TIER_BITS = 3
_CENTRED_WORDS = 256  # So many words share a centre.
_ESCAPE = 0  # The code of a symbol that is in the next tier.


def encode_lane(lane: Bytes, most: int) -> Bytes | None:
    """The lane in the tiered code. None if that takes more than `most` bytes, or if there is no kernel."""
    return kernel.in_use.encode_lane(lane, most) if kernel.in_use else None


def decode_lane(stored: Bytes, count: int) -> Bytes:
    """The `count` bytes of a lane. Raises `CorruptCheckpointError` if it is malformed."""
    lane = kernel.in_use.decode_lane(stored, count) if kernel.in_use else None
    return _decode_with_numpy(stored, count) if lane is None else lane


class _Reader:
    """The part of a stored lane that has not been read yet."""

    def __init__(self, stored: Bytes) -> None:
        self.rest = stored

    def take(self, size: int) -> Bytes:
        if size > len(self.rest):
            raise CorruptCheckpointError("a lane is cut short")
        taken = self.rest[:size]
        self.rest = self.rest[size:]
        return taken

    def take_number(self, least: int, most: int) -> int:
        number = int(self.take(1)[0])
        if not least <= number <= most:
            raise CorruptCheckpointError("a lane is malformed")
        return number


def _decode_with_numpy(stored: Bytes, count: int) -> Bytes:
    reader = _Reader(stored)
    is_centred = reader.take_number(0, 1)
    tier_count = reader.take_number(0, _MAX_TIERS)
    centres = reader.take(-(-count // _CENTRED_WORDS) if is_centred else 0)
    symbols = _decode_tiers(reader, tier_count, count)
    if is_centred:
        symbols += np.repeat(centres, _CENTRED_WORDS)[:count]
    return symbols


def _decode_tiers(reader: _Reader, tier_count: int, count: int) -> Bytes:
    """The `count` symbols that the next `tier_count` tiers and the bytes after them hold."""
    if tier_count == 0:
        if len(reader.rest) not in (count, min(count, 1)):  # One byte stands for all, if they are equal.
            raise CorruptCheckpointError("a lane has the wrong length")
        return np.broadcast_to(reader.rest, count).copy()

    bits = reader.take_number(1, _MAX_TIER_BITS)
    symbol_of_code = np.insert(reader.take(2**bits - 1), _ESCAPE, 0)
    codes = np.zeros(count, np.uint8)
    for bit in range(bits):
        plane = reader.take(-(-count // 8))
        codes += np.unpackbits(plane, count=count, bitorder="little") * np.uint8(1 << bit)

    # Looking bytes up in a table is several times as fast with `translate` as with NumPy's indexing.
    symbols = np.frombuffer(bytearray(codes).translate(symbol_of_code.tobytes().ljust(256)), np.uint8)
    escapes = np.flatnonzero(codes == _ESCAPE)
    symbols[escapes] = _decode_tiers(reader, tier_count - 1, len(escapes))
    return symbols
