"""The loops that cut words into lanes of their bytes, and join the lanes again.

The C kernel does the usual cases, if it was built. NumPy does all the others, and gives the same bytes.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamckpt.format.codec import kernel
from streamckpt.format.codec.buffers import Bytes

Lanes = list[tuple[int, Bytes]]  # The width and the bytes of each lane, from the lowest byte of the words up.

# The widths that a word or a lane can have, each with the unsigned integer of that width.
WORD_DTYPES = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}

_BYTE_VALUES = 256
_KERNEL_WIDTHS = ([1, 1], [2, 1, 1])  # The lanes for which the kernel has loops.


def _fits_kernel(lanes: Lanes) -> bool:
    return [lane_width for lane_width, _ in lanes] in _KERNEL_WIDTHS


def split(raw: Bytes, lanes: Lanes) -> None:
    """Fills two or more lanes from the words in `raw`."""
    if kernel.in_use and _fits_kernel(lanes):
        kernel.in_use.split(raw, [lane for _, lane in lanes])
        return
    width = sum(lane_width for lane_width, _ in lanes)
    last_word = raw[-width:]
    offset = 0  # Of the lane within a word.
    for lane_width, lane in lanes:
        # Words that are read `offset` bytes late have this lane as their lowest bytes, which a narrowing cast keeps.
        late_words = raw[offset : len(raw) - width + offset].view(WORD_DTYPES[width])
        np.copyto(lane[:-lane_width].view(WORD_DTYPES[lane_width]), late_words, casting="unsafe")
        # The last word cannot be read late, since that would pass the end.
        lane[-lane_width:] = last_word[offset : offset + lane_width]
        offset += lane_width


def join(raw: Bytes, lanes: Lanes) -> None:
    """Fills `raw` with the words that two or more lanes make."""
    if kernel.in_use and _fits_kernel(lanes):
        kernel.in_use.join(raw, [lane for _, lane in lanes])
        return
    width = sum(lane_width for lane_width, _ in lanes)
    words: NDArray[Any] = raw.view(WORD_DTYPES[width])
    # Begin with the highest lane, and shift it up to make room for each lower one.
    top_width, top_lane = lanes[-1]
    np.copyto(words, top_lane.view(WORD_DTYPES[top_width]))
    for lane_width, lane in reversed(lanes[:-1]):
        np.left_shift(words, 8 * lane_width, out=words)
        np.bitwise_or(words, lane.view(WORD_DTYPES[lane_width]), out=words)


def rotate_back(raw: Bytes, width: int) -> None:
    """Rotates the upper 16 bits of each word right by one, in place. That puts the sign of a float back on top."""
    words: NDArray[Any] = raw.view("<u2").reshape(-1, width // 2)
    upper = words[:, -1]
    upper[:] = (upper >> 1) | (upper << 15)


def count_pairs(raw: Bytes, width: int, stride: int) -> list[int]:
    """Samples every `stride`th word, and counts for each plane the pairs of sampled words that are equal there."""
    if kernel.in_use:
        return kernel.in_use.count_pairs(raw, width, stride)

    sample = raw.view(WORD_DTYPES[width])[::stride]
    sampled_bytes = np.frombuffer(sample.tobytes(), np.uint8).reshape(-1, width)
    # Each plane gets 256 bins of its own, so that one call counts the byte values of all planes.
    bins = sampled_bytes + np.arange(width) * _BYTE_VALUES
    counts = np.bincount(bins.ravel(), minlength=width * _BYTE_VALUES).reshape(width, _BYTE_VALUES)
    # A value that occurs n times makes n * (n - 1) / 2 pairs.
    pairs_by_plane: list[int] = ((counts * (counts - 1)).sum(axis=1) // 2).tolist()
    return pairs_by_plane
