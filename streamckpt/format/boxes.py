"""Boxes are rectangular regions of a full tensor. Every kind of sharding is described as a set of them."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

Shape = tuple[int, ...]

# entries.py enforces both limits.
MAX_DIMS = 32  # The most that an array of NumPy 1 can have.
# A shard may end before its tensor does in so many dimensions. For n of them, the coverage check visits 2**n corners.
MAX_CUT_DIMS = 8


class Box(msgspec.Struct, frozen=True, array_like=True, order=True, gc=False):
    """A rectangular region of a tensor, in the coordinates of the full tensor.

    `Box(offset=(2, 0), size=(3, 4))` is `tensor[2:5, 0:4]`.
    """

    offset: Shape  # The index of its first element, in each dimension.
    size: Shape  # Its length in each dimension.

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        """The box that covers all of a tensor of this shape."""
        return cls((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        """The number of elements in it."""
        return math.prod(self.size)

    def lies_in(self, shape: Shape) -> bool:
        """Whether it is a non-empty region of a tensor of this shape."""
        if not len(self.offset) == len(self.size) == len(shape):
            return False
        for start, length, extent in zip(self.offset, self.size, shape, strict=True):
            if start < 0 or length <= 0 or start + length > extent:
                return False
        return True

    def intersect(self, other: Box) -> Box | None:
        """The box of the elements that are in both, or None if there are none."""
        offset = []
        size = []
        dimensions = zip(self.offset, self.size, other.offset, other.size, strict=True)
        for own_start, own_length, other_start, other_length in dimensions:
            start = max(own_start, other_start)
            stop = min(own_start + own_length, other_start + other_length)
            if stop <= start:
                return None
            offset.append(start)
            size.append(stop - start)
        return Box(tuple(offset), tuple(size))

    def slices_in(self, outer: Box) -> Any:
        """The index that selects this box in an array that holds the elements of `outer`."""
        slices = []
        for own_start, length, outer_start in zip(self.offset, self.size, outer.offset, strict=True):
            start = own_start - outer_start
            slices.append(slice(start, start + length))
        # With the ellipsis, indexing gives a view even of an array with no dimensions.
        return (*slices, ...)

    def span_in(self, outer: Box) -> tuple[int, int]:
        """The shortest row-major range [start, stop) of `outer`'s elements that holds this box."""
        first = 0
        last = 0
        dimensions = zip(self.offset, self.size, outer.offset, outer.size, strict=True)
        for own_start, length, outer_start, outer_length in dimensions:
            start = own_start - outer_start
            first = first * outer_length + start
            last = last * outer_length + start + length - 1
        return first, last + 1

    def boxes_of_range(self, start: int, stop: int) -> Iterator[Box]:
        """Yields boxes that hold this box's row-major elements [start, stop), in order.

        A range is the end of one row, some whole rows, and the start of another. A partial row is cut in the same way,
        so n dimensions give fewer than 2 * n boxes.
        """
        if start >= stop:
            return
        if stop - start == self.volume:
            yield self
            return
        row = Box(self.offset[1:], self.size[1:])
        row_volume = row.volume
        while start < stop:
            row_number, start_in_row = divmod(start, row_volume)
            row_offset = self.offset[0] + row_number
            whole_rows = (stop - start) // row_volume
            if start_in_row == 0 and whole_rows:
                yield Box((row_offset, *row.offset), (whole_rows, *row.size))
                start += whole_rows * row_volume
            else:
                stop_in_row = min(row_volume, start_in_row + stop - start)
                for part in row.boxes_of_range(start_in_row, stop_in_row):
                    yield Box((row_offset, *part.offset), (1, *part.size))
                start += stop_in_row - start_in_row


class Runs(NamedTuple):
    """The elements of a box as evenly spaced runs, in the row-major order of each of two boxes around it."""

    length: int  # Of one run.
    number: int
    steps: tuple[int, int]  # From one run to the next, in each of the two.


def runs_in_both(box: Box, first: Box, second: Box) -> Runs | None:
    """The runs of `box` in the two boxes around it, or None if they are not evenly spaced."""
    levels = [(1, (1, 1))]  # From the innermost out: how many items a level has, and the steps between them.
    steps = (1, 1)
    for length, first_length, second_length in reversed(list(zip(box.size, first.size, second.size, strict=True))):
        count, inner_steps = levels[-1]
        continues_the_level = steps == (count * inner_steps[0], count * inner_steps[1])
        if continues_the_level:
            levels[-1] = (count * length, inner_steps)
        elif length > 1:
            levels.append((length, steps))
        steps = (steps[0] * first_length, steps[1] * second_length)
    if len(levels) > 2:
        return None
    run_length, _ = levels[0]
    number, run_steps = levels[1] if len(levels) == 2 else (1, (run_length, run_length))
    return Runs(run_length, number, run_steps)


def count_cut_dims(box: Box, shape: Shape) -> int:
    """The number of dimensions in which the box ends before a tensor of this shape does."""
    return sum(start + length < extent for start, length, extent in zip(box.offset, box.size, shape, strict=True))


def find_miscovered_element(shape: Shape, boxes: Iterable[Box]) -> Shape | None:
    """The index of an element that the boxes do not cover exactly once, or None if they tile the tensor.

    In one dimension, the range [a, b) is everything from a on, minus everything from b on. Likewise any box is a signed
    sum of orthants, one for each of its corners: an orthant is everything from a corner on, in every dimension. The
    whole tensor is the orthant at the origin, so the boxes tile it exactly when all their other corners cancel. That
    takes linear time, where comparing pairs would take quadratic.
    """
    if math.prod(shape) == 0:
        return None
    origin = (0,) * len(shape)
    weights: Counter[Shape] = Counter({origin: -1})
    for box in boxes:
        for edges in itertools.product(*_signed_edges(box, shape)):
            corner = tuple(position for position, _ in edges)
            weights[corner] += math.prod(sign for _, sign in edges)
    uncancelled = [corner for corner, weight in weights.items() if weight != 0]
    # No other uncancelled corner affects the lowest one, so that element is covered too often or too seldom.
    return min(uncancelled, default=None)


def _signed_edges(box: Box, shape: Shape) -> list[list[tuple[int, int]]]:
    """For each dimension: (where the box starts, +1), and (where it stops, -1) unless the tensor stops there too."""
    dimensions = []
    for start, length, extent in zip(box.offset, box.size, shape, strict=True):
        edges = [(start, 1)]
        if start + length < extent:
            edges.append((start + length, -1))
        dimensions.append(edges)
    return dimensions
