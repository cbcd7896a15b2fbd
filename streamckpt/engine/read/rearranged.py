"""Tensors that are cut out of stored ones, joined or transposed. They are read a part at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.engine.read.whole_tensors import BatchedRead, WholeTensor, parts_of_range
from streamckpt.format.boxes import Box, Shape
from streamckpt.format.pretrained import Joined, Stored, View, Zeros

_MAX_SPAN_BYTES = 16 << 20  # Of the buffer from which elements that do not lie side by side are picked.


def stored_bases(view: View) -> Iterator[Stored]:
    """The stored tensors that a view is made from. Raises if the view does not make sense."""
    base = view.base
    if isinstance(base, Joined):
        others = {(*part.shape[: base.dim], *part.shape[base.dim + 1 :]) for part in base.parts}
        if len(others) > 1 or any(base.dim >= len(part.shape) for part in base.parts):
            raise CorruptCheckpointError("The stored layout of the hub's files joins tensors that do not fit.")
        for part in base.parts:
            yield from stored_bases(part)
    elif isinstance(base, Stored):
        yield base

    is_well_formed = len(view.shape) == len(view.strides)
    if not is_well_formed or (view.volume and view.offset + view.span > Box.whole(base.shape).volume):
        raise CorruptCheckpointError("The stored layout of the hub's files reaches beyond a tensor.")


class RearrangedTensor(NamedTuple):
    """The elements of a view. It is a `TensorSource`."""

    view: View
    stored: Mapping[str, WholeTensor]  # It has the view's `stored_bases`, by their keys.
    dtype: str  # That of all those.

    @property
    def shape(self) -> Shape:
        return self.view.shape

    async def fill(self, batch: BatchedRead, start: int, out: NDArray[Any]) -> None:
        for box, part in parts_of_range(self.shape, start, out):
            await self._fill_from_view(batch, _narrow(self.view, box), part)

    async def _fill_from_view(self, batch: BatchedRead, view: View, out: NDArray[Any]) -> None:
        """Fills `out`, which has the view's shape."""
        if _is_contiguous(view) and out.flags.c_contiguous:
            await self._fill_from_base(batch, view.base, view.offset, out.reshape(-1))
        elif view.span * out.itemsize > _MAX_SPAN_BYTES:
            for half in _halves(view):
                await self._fill_from_view(batch, _narrow(view, half), out[half.slices_in(Box.whole(view.shape))])
        else:
            span = np.empty(view.span, out.dtype)
            await self._fill_from_base(batch, view.base, view.offset, span)
            await batch.run()
            strides = [stride * out.itemsize for stride in view.strides]
            out[...] = np.ndarray(view.shape, out.dtype, buffer=span, strides=strides)

    async def _fill_from_base(
        self, batch: BatchedRead, base: Stored | Zeros | Joined, start: int, out: NDArray[Any]
    ) -> None:
        """Fills the flat array `out` with the base's row-major elements from `start` on."""
        if isinstance(base, Stored):
            await self.stored[base.key].fill(batch, start, out)
        elif isinstance(base, Zeros):
            out[...] = 0
        else:
            for box, out_of_box in parts_of_range(base.shape, start, out):
                for part, place in _places(base):
                    common = box.intersect(place)
                    if common is not None:
                        view = _narrow(part, _relative_to(place, common))
                        await self._fill_from_view(batch, view, out_of_box[common.slices_in(box)])


def _places(joined: Joined) -> Iterator[tuple[View, Box]]:
    """Each part, and where it lies in the joined tensor."""
    offset = [0] * len(joined.shape)
    for part in joined.parts:
        yield part, Box(tuple(offset), part.shape)
        offset[joined.dim] += part.shape[joined.dim]


def _relative_to(outer: Box, box: Box) -> Box:
    offset = tuple(start - outer_start for start, outer_start in zip(box.offset, outer.offset, strict=True))
    return Box(offset, box.size)


def _narrow(view: View, box: Box) -> View:
    skipped = sum(start * stride for start, stride in zip(box.offset, view.strides, strict=True))
    return View(view.base, view.offset + skipped, box.size, view.strides)


def _is_contiguous(view: View) -> bool:
    expected = 1
    for size, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _halves(view: View) -> list[Box]:
    """The view, cut in the dimension that reaches furthest through its base."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    dim = reaches.index(max(reaches))
    middle = view.shape[dim] // 2
    halves = []
    for start, stop in ((0, middle), (middle, view.shape[dim])):
        offset = [0] * len(view.shape)
        size = list(view.shape)
        offset[dim] = start
        size[dim] = stop - start
        halves.append(Box(tuple(offset), tuple(size)))
    return halves
