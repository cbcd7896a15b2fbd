"""A composite tensor as its inner tensors, and which part of a full inner tensor each rank has.

Nothing tells how an inner tensor is sharded, so that is inferred from shapes. One that has an element for each element
of the outer tensor, for each row or for each whole block is cut where the outer one is. Any other gets no layout.
A wrong guess does no harm: on the same sharding each rank gets its own elements back, and on another the shapes of the
full inner tensors do not match.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from streamckpt.format.boxes import Box, Shape
from streamckpt.state.compat import torchao_private
from streamckpt.state.tensors.layout import Layout, is_flat, local_shape
from streamckpt.state.tensors.shards import LocalShards, PlacedTensor, is_dtensor, outer_shards, unplaced
from streamckpt.state.tensors.subclasses import local_tensor_of


class Composite(NamedTuple):
    """A composite tensor, taken apart.

    Attributes:
        local: This rank's instance of the subclass.
        outer: Which elements of the full tensor that stands for. Its memory is not the tensor's.
        inner: The inner tensors by name. One that is a shard of a full inner tensor is a `PlacedTensor`.
        context: All else that it takes to build the full tensor, as `__tensor_flatten__` gives it.
    """

    local: Any
    outer: LocalShards
    inner: dict[str, Any]
    context: Any


def is_cut(shards: LocalShards) -> bool:
    """Whether this rank has less than the whole tensor."""
    return shards.layout is not None and shards.boxes != (Box.whole(shards.shape),)


def split_composite(value: Any, layout: Layout | None) -> Composite:
    """Takes apart a composite, or a DTensor or `PlacedTensor` of one. `layout` is as in `local_shards`."""
    outer = outer_shards(value, layout)
    local = local_tensor_of(unplaced(value))
    cls = type(local)
    names, context = local.__tensor_flatten__()
    inner = {}
    for name in names:
        tensor = getattr(local, name)
        inner_layout = None
        if outer.layout is not None and not is_table(cls, name) and not is_dtensor(tensor):
            inner_layout = _layout_by_local_shape(cls, outer, tuple(tensor.shape))
        inner[name] = tensor if inner_layout is None else PlacedTensor(tensor, inner_layout, outer.declared_ranks)
    return Composite(local, outer, inner, torchao_private.context_for_shape(cls, context, outer.shape))


def join_composite(cls: Any, inner: dict[str, Any], context: Any, shape: Shape) -> Any:
    """An instance of `cls` with these local inner tensors and this local shape."""
    stride = torch.empty(shape, device="meta").stride()
    local_context = torchao_private.context_for_shape(cls, context, shape)
    return cls.__tensor_unflatten__(inner, local_context, torch.Size(shape), stride)


def sharded_like(local: torch.Tensor, like: Any) -> Any:
    """`local` as this rank's part of a DTensor that is sharded as `like` is, if that is one."""
    if not is_dtensor(like):
        return local
    sharded = type(like).from_local(
        local, like.device_mesh, like.placements, run_check=False, shape=like.shape, stride=like.stride()
    )
    if sharded.device != local.device:  # It was moved to the mesh's device, though it is offloaded.
        return sharded.to(local.device)
    return sharded


def is_table(cls: type, name: str) -> bool:
    """Whether an inner tensor is known to be the same whichever part of the outer one a rank has."""
    return name == torchao_private.LOOKUP_TABLE and torchao_private.is_optimizer_state(cls)


def local_inner_shape(cls: type, outer: LocalShards, full_inner: Shape) -> Shape | None:
    """The shape of this rank's part of a full inner tensor, or None if the outer one is cut inside a block."""
    layout = _layout_by_full_shape(cls, outer, full_inner)
    return None if layout is None else local_shape(layout)


def _layout_by_local_shape(cls: type, outer: LocalShards, local_inner: Shape) -> Layout | None:
    """The layout of an inner tensor of which this rank has a part of this shape."""
    local_outer = tuple(outer.local.shape)
    if local_inner == local_outer:
        return outer.layout
    if not local_inner or 0 in local_inner or not outer.boxes or len(local_inner) > len(local_outer):
        return None

    pairs = list(zip(local_outer, outer.shape, strict=True))  # The local and the full extent of each dimension.
    if torchao_private.is_optimizer_state(cls):
        pairs = [(math.prod(local_outer), math.prod(outer.shape))]
    elif any(inner == 1 and own not in (1, full) for inner, (own, full) in zip(local_inner, pairs, strict=False)):
        return None  # One value for a whole shard is more likely to be one for the whole tensor.
    elif len(local_inner) < len(local_outer) and local_inner != local_outer[: len(local_inner)]:
        return None
    full_inner = tuple(inner * full // own for inner, (own, full) in zip(local_inner, pairs, strict=False))
    layout = _layout_by_full_shape(cls, outer, full_inner)
    if layout is None or local_shape(layout) != local_inner or full_inner == local_inner:
        return None
    return layout


def _layout_by_full_shape(cls: type, outer: LocalShards, full_inner: Shape) -> Layout | None:
    """The layout of an inner tensor whose elements each stand for an equal block of the outer one."""
    if full_inner == outer.shape:
        return outer.layout
    if outer.layout is None or is_flat(outer.layout) or len(outer.boxes) != 1:
        return None
    (box,) = outer.boxes
    ranges = list(zip(box.offset, box.size, outer.shape, strict=True))  # Each has a start, a length and an extent.
    if torchao_private.is_optimizer_state(cls):
        start, stop = box.span_in(Box.whole(outer.shape))
        if stop - start != box.volume:
            return None
        ranges = [(start, box.volume, math.prod(outer.shape))]
    if len(full_inner) > len(ranges):
        return None

    layout = Layout(full_inner)
    for dim, (inner, (start, length, extent)) in enumerate(zip(full_inner, ranges, strict=False)):
        if (start * inner) % extent or (length * inner) % extent:
            return None
        layout = layout.narrow(dim, start * inner // extent, length * inner // extent)
    return layout
