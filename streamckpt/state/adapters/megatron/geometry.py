"""Where one of a model's tensors lies in the full tensor, according to its record in `sharded_state_dict`.

A record is a ShardedTensor, or for a fused weight a factory that builds one for each part. We call those its shards.
Megatron stacks layers and experts along leading axes of a shard's global shape. We name each of them instead.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import torch

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.state.tensors.intervals import Range
from streamckpt.state.tensors.layout import Layout, local_shape, select


def shards_of(name: str, record: Any) -> list[Any]:
    """The shards of a record, of which a fused weight has several."""
    built = record.build() if hasattr(record, "build_fn") else record
    shards = built if isinstance(built, list) else [built]
    if not shards or not all(hasattr(shard, "global_shape") for shard in shards):
        raise _not_understood(name)
    return shards


def layout_of(name: str, tensor: torch.Tensor, shards: list[Any]) -> Layout:
    """The layout of a tensor whose shards are views of it."""
    if len({shard.key for shard in shards}) > 1:
        shards = _as_sections_of_one(shards)
    layout = Layout(_full_shape(shards))
    fused_dim = None  # The dimension in which the shards differ.
    for dim in range(len(layout.full_shape)):
        ranges = _ranges_along(shards, dim)
        if len(ranges) > 1:
            fused_dim = dim
        layout = select(layout, dim, ranges)
    if not _lie_end_to_end(shards, tensor, fused_dim) or local_shape(layout) != tensor.shape:
        raise _not_understood(name)
    return layout


def grouped_layout_of(name: str, tensor: torch.Tensor, shards: list[Any]) -> Layout:
    """The layout of `weight1` or `weight2` of a GroupedMLP. Their shards are copies, of shape (expert, out, in).

    The memory of each is that of a tensor (expert, in, out). `weight2` has the shape (expert * in, out). `weight1` has
    the shape (in, expert * out), so that an expert is a range of its elements, and not one of its columns.
    """
    experts, outputs, inputs = _full_shape(shards)
    ((first_expert, end_expert),) = _ranges_along(shards, 0)
    if name.endswith("weight2"):
        rows = _repeated(_ranges_along(shards, 2), inputs, range(first_expert, end_expert))
        layout = select(Layout((experts * inputs, outputs)), 0, rows)
    else:
        columns = _repeated(_ranges_along(shards, 1), outputs, range(experts))
        layout = select(Layout((inputs, experts * outputs)), 1, columns)
        if end_expert - first_expert < experts:
            expert_size = math.prod(local_shape(layout)) // experts
            layout = layout.flat(first_expert * expert_size, end_expert * expert_size)
    if math.prod(local_shape(layout)) != tensor.numel():
        raise _not_understood(name)
    return layout


def _as_sections_of_one(shards: list[Any]) -> list[Any]:
    """Megatron stores each section of Mamba's fused weights as a tensor. At size 1, their rows follow one another."""
    rows = [shard.global_shape[shard.prepend_axis_num] for shard in shards]
    sections = []
    for number, shard in enumerate(shards):
        section = copy.copy(shard)
        axis = shard.prepend_axis_num
        section.global_shape = list(shard.global_shape)
        section.global_shape[axis] = sum(rows)
        section.global_offset = list(shard.global_offset)
        section.global_offset[axis] += sum(rows[:number])
        sections.append(section)
    return sections


def _not_understood(name: str) -> UnsupportedValueError:
    return UnsupportedValueError(f"Megatron shards {name} in a way that streamckpt does not understand")


def _full_shape(shards: list[Any]) -> tuple[int, ...]:
    return tuple(shards[0].global_shape[shards[0].prepend_axis_num :])


def _ranges_along(shards: list[Any], dim: int) -> list[Range]:
    """The distinct ranges that the shards have of one dimension of the full tensor, in their order."""
    ranges = []
    for shard in shards:
        start = shard.global_offset[shard.prepend_axis_num + dim]
        ranges.append((start, start + shard.local_shape[dim]))
    return list(dict.fromkeys(ranges))


def _repeated(ranges: list[Range], period: int, repeats: range) -> list[Range]:
    return [(repeat * period + start, repeat * period + stop) for repeat in repeats for start, stop in ranges]


def _lie_end_to_end(shards: list[Any], tensor: torch.Tensor, dim: int | None) -> bool:
    """Whether the shards are views of `tensor` that follow one another along `dim`, from its start."""
    offset = tensor.storage_offset()
    for shard in shards:
        if shard.flattened_range or shard.data.storage_offset() != offset or shard.data.stride() != tensor.stride():
            return False
        if dim is not None:
            offset += shard.local_shape[dim] * tensor.stride(dim)
    return True
