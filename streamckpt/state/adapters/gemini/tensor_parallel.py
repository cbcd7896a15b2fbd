"""The part of a parameter that ColossalAI's tensor parallelism gives this rank, before Gemini shards that in turn."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.state.tensors.layout import Layout, select

PARALLEL_LAYER = ("colossalai", "ParallelModule")


class TensorParallelPart(NamedTuple):
    """Which elements of a full parameter this rank's layer has, and among how many ranks the parameter is divided.

    The layout leaves out the rows by which a vocabulary is padded. They are the last elements of the local parameter,
    so they are padding to a flat layout too.
    """

    layout: Layout
    ranks: int


def is_reshaped(parameter: object) -> bool:
    """Whether ColossalAI has sharded or padded this parameter."""
    return any(hasattr(parameter, mark) for mark in ("dist_layout", "shard_fn", "_padding_dim", "ep_group"))


def tensor_parallel_part(owner: Any, parameter: Any) -> TensorParallelPart:
    """This rank's part of a parameter of the layer `owner`. That is all of it if the layer is not parallel."""
    if hasattr(parameter, "ep_group"):
        raise _refusal(owner, "expert parallelism")
    if hasattr(parameter, "shard_fn"):
        return _part_by_function(owner, parameter)

    sharding = getattr(parameter, "dist_layout", None)
    full_shape = list(parameter.shape if sharding is None else sharding.global_shape)
    if hasattr(parameter, "_padding_dim"):
        if parameter._padding_dim != 0:
            raise _refusal(owner, "padding beyond the first dimension")
        full_shape[0] = parameter._origin_length

    layout = Layout(full_shape)
    ranks = 1
    axes_by_dim = {} if sharding is None else sharding.sharding_spec.dim_partition_dict
    for dim, axes in axes_by_dim.items():
        if sharding is None or len(axes) != 1:
            raise _refusal(owner, "several mesh axes for one dimension")
        group = sharding.device_mesh.get_process_group(axes[0])
        length = parameter.shape[dim]
        start = length * dist.get_rank(group)
        layout = select(layout, dim, [(start, start + length)])
        ranks *= dist.get_world_size(group)
    return TensorParallelPart(layout, ranks)


def _part_by_function(owner: Any, parameter: Any) -> TensorParallelPart:
    """A fused layer has only a function that cuts its part from a full tensor. It is tried on each dimension."""
    ranks = dist.get_world_size(getattr(owner, "process_group", None))
    for dim, length in enumerate(parameter.shape):
        probe_shape = [1] * parameter.ndim
        probe_shape[dim] = length * ranks
        try:
            kept = parameter.shard_fn(torch.arange(length * ranks, device="cpu").view(probe_shape))
        except (AssertionError, IndexError, RuntimeError):  # It cuts another dimension.
            continue
        if kept.numel() == length:
            full_shape = list(parameter.shape)
            full_shape[dim] = length * ranks
            ranges = [(index, index + 1) for index in kept.flatten().tolist()]
            return TensorParallelPart(select(Layout(full_shape), dim, ranges), ranks)
    raise _refusal(owner, "a shard_fn that does not cut one dimension into equal parts")


def _refusal(owner: object, feature: str) -> UnsupportedValueError:
    name = type(owner).__name__
    return UnsupportedValueError(f"it is sharded by {name} with {feature}, which streamckpt does not understand")
