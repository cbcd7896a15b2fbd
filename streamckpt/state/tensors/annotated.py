"""Plain tensors that say in four attributes which shards they hold: torch's protocol `CheckpointableTensor`."""

from __future__ import annotations

import operator
from typing import Any

import torch

from streamckpt.base.errors import LayoutError
from streamckpt.format.boxes import Box, Shape

MARK = "global_shape"  # The attribute that is looked for first.
_FIELDS = (MARK, "global_offsets", "local_offsets", "local_sizes")


def is_annotated(tensor: object) -> bool:
    return hasattr(tensor, MARK) and all(hasattr(tensor, name) for name in _FIELDS)


def annotated_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The memory of `tensor`, as the same shards that `like` holds."""
    alias = tensor.detach()
    for name in _FIELDS:
        setattr(alias, name, getattr(like, name))
    return alias


def annotated_shards(tensor: Any, local: torch.Tensor) -> tuple[Shape, dict[Box, torch.Tensor]]:
    """The full shape of an annotated tensor, and a view of its memory `local` for each box. The rest is padding."""
    try:
        shape = _integers(tensor.global_shape)
        fields = zip(tensor.global_offsets, tensor.local_offsets, tensor.local_sizes, strict=True)
        shards = [tuple(map(_integers, shard)) for shard in fields]
    except (TypeError, ValueError):
        raise LayoutError(f"its {', '.join(_FIELDS[1:])} must each have one tuple of integers for each shard") from None

    views = {}
    for global_offset, local_offset, size in shards:
        box = Box(global_offset, size)
        if box.volume == 0:
            continue
        local_box = Box(local_offset, size)
        if not box.lies_in(shape) or not local_box.lies_in(tuple(local.shape)) or box in views:
            raise LayoutError(
                f"its shard of size {size} at {global_offset} comes twice, or does not lie in both its global_shape "
                f"{shape} and, from {local_offset}, its own shape {tuple(local.shape)}"
            )
        views[box] = local[local_box.slices_in(Box.whole(tuple(local.shape)))]
    return shape, views


def _integers(values: Any) -> Shape:
    return tuple(map(operator.index, values))
