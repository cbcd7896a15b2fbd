"""Loading a tensor whose last rows are padding, as a vocabulary's are, from one that was padded to another size."""

from __future__ import annotations

import math

import torch
from msgspec.structs import replace

from streamckpt.format.boxes import Box, Shape
from streamckpt.state.tensors.shards import LocalShards

_LEAST_MULTIPLE = 128  # Fewer rows than this always pass for padding, since a program may round up in any way.


def differs_in_padding(padding_multiple: int, shape: Shape | None, saved_shape: Shape) -> bool:
    """Whether a tensor may have padding, and its shape differs from the saved one in the number of rows alone."""
    if not padding_multiple or shape is None or shape == saved_shape:
        return False
    return len(shape) == len(saved_shape) and shape[1:] == saved_shape[1:]


def most_padding(saved_rows: int, padding_multiple: int) -> int:
    """How many of the saved rows can be padding. They were rounded up to a number that divides both arguments."""
    return max(math.gcd(saved_rows, padding_multiple), _LEAST_MULTIPLE) - 1


def without_new_padding(shards: LocalShards, saved_shape: Shape) -> tuple[LocalShards, list[torch.Tensor]]:
    """The shards as parts of a tensor of the saved shape, and views of the rows that lie beyond that."""
    boxes = []
    views = []
    beyond = []
    for box, view in zip(shards.boxes, shards.views, strict=True):
        saved_rows = min(max(saved_shape[0] - box.offset[0], 0), box.size[0])
        if saved_rows:
            boxes.append(Box(box.offset, (saved_rows, *box.size[1:])))
            views.append(view[:saved_rows])
        beyond.append(view[saved_rows:])
    return replace(shards, shape=saved_shape, boxes=tuple(boxes), views=views), beyond
