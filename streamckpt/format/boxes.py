"""Boxes in a full tensor's coordinates: the one form that every kind of sharding takes."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

Shape = tuple[int, ...]

MAX_DIMS = 32
MAX_CUT_DIMS = 8


class Box(msgspec.Struct, frozen=True, array_like=True, order=True, gc=False):
    offset: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        return cls((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def lies_in(self, shape: Shape) -> bool:
        return len(self.offset) == len(self.size) == len(shape) and all(
            start >= 0 and length > 0 and start + length <= extent
            for start, length, extent in zip(self.offset, self.size, shape, strict=True)
        )

    def intersect(self, other: Box) -> Box | None:
        offset, size = [], []
        for a, m, b, n in zip(self.offset, self.size, other.offset, other.size, strict=True):
            start, stop = max(a, b), min(a + m, b + n)
            if stop <= start:
                return None
            offset.append(start)
            size.append(stop - start)
        return Box(tuple(offset), tuple(size))

    def slices_in(self, outer: Box) -> Any:
        """The index of this box in an array that holds `outer`. It gives a view even of a scalar."""
        return (*(slice(a - b, a - b + n) for a, n, b in zip(self.offset, self.size, outer.offset, strict=True)), ...)

    def span_in(self, outer: Box) -> tuple[int, int]:
        """The shortest row-major range of `outer`'s elements that holds this box."""
        first = last = 0
        for a, n, b, extent in zip(self.offset, self.size, outer.offset, outer.size, strict=True):
            first, last = first * extent + a - b, last * extent + a - b + n - 1
        return first, last + 1

    def flat(self, start: int, stop: int) -> Iterator[Box]:
        """This box's row-major elements [start, stop), in order, as fewer than two boxes a dimension."""
        if start >= stop:
            return
        if stop - start == self.volume:
            yield self
            return
        row = Box(self.offset[1:], self.size[1:])
        while start < stop:
            index, within = divmod(start, row.volume)
            rows = 0 if within else (stop - start) // row.volume
            if rows:
                yield Box((self.offset[0] + index, *row.offset), (rows, *row.size))
                start += rows * row.volume
            else:
                end = min(row.volume, within + stop - start)
                for part in row.flat(within, end):
                    yield Box((self.offset[0] + index, *part.offset), (1, *part.size))
                start += end - within


def cut_dims(box: Box, shape: Shape) -> int:
    return sum(start + length < extent for start, length, extent in zip(box.offset, box.size, shape, strict=True))


def find_flaw(shape: Shape, boxes: Iterable[Box]) -> Shape | None:
    """An element that the boxes do not cover exactly once, if there is one.

    A box is a signed sum of the orthants that begin at its corners, so the boxes tile the tensor exactly when their
    corners cancel but for the origin. That takes linear time, where comparing pairs would take quadratic.
    """
    if not math.prod(shape):
        return None
    corners: Counter[Shape] = Counter({(0,) * len(shape): -1})
    for box in boxes:
        choices = [
            ((start, 1), (start + length, -1)) if start + length < extent else ((start, 1),)
            for start, length, extent in zip(box.offset, box.size, shape, strict=True)
        ]
        for corner in itertools.product(*choices):
            corners[tuple(at for at, _ in corner)] += math.prod(sign for _, sign in corner)
    return min((corner for corner, weight in corners.items() if weight), default=None)
