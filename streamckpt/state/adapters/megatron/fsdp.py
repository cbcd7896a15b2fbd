"""Parameters that FSDP has sharded further: torch's own, as Megatron wraps it, or Megatron-FSDP.

Both make DTensors of a rank's tensor-parallel shards. Those do not tell their place in the full tensor: torch's know
nothing of tensor parallelism, and Megatron-FSDP's are uneven and take no account of fused weights.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.state.compat import torch_private
from streamckpt.state.tensors.intervals import Range
from streamckpt.state.tensors.shards import is_dtensor, local_shards
from streamckpt.state.tensors.subclasses import local_tensor_of


def wrapper_of(parameter: torch.Tensor) -> Any | None:
    """The MegatronFSDP that has sharded a parameter, if one has."""
    return getattr(parameter, "_megatron_fsdp_model", None)


def shape_before_fsdp(dtensor: Any) -> torch.Size:
    shape: torch.Size = (dtensor if wrapper_of(dtensor) is None else dtensor.orig_param).shape
    return shape


def own_elements(name: str, dtensor: Any) -> Range:
    """The elements that this rank has, counted in row-major order in the parameter as it was before FSDP."""
    shape = shape_before_fsdp(dtensor)
    size = local_tensor_of(dtensor).numel()
    wrapper = wrapper_of(dtensor)
    if wrapper is None or not is_dtensor(dtensor.orig_param):
        if size in (0, shape.numel()):
            return 0, size
        start, stop = _rows_as_elements(dtensor) if wrapper is None else _range_in_buffer(wrapper, dtensor.orig_param)
        if stop - start == size:
            return start, stop
    raise UnsupportedValueError(f"FSDP shards {name} in a way that streamckpt does not understand")


def _rows_as_elements(dtensor: Any) -> Range:
    """The elements of all the rows in the first shard. They are more than it has, if it is cut in another dimension."""
    box = local_shards(dtensor).boxes[0]
    row_size = math.prod(dtensor.shape[1:])
    return box.offset[0] * row_size, (box.offset[0] + box.size[0]) * row_size


def _range_in_buffer(wrapper: Any, original: torch.Tensor) -> Range:
    buffers = wrapper.param_and_grad_buffer
    group = buffers.parameter_groups[buffers.param_to_param_group[original]]
    buffer = group.main_weight_buffer or group.model_weight_buffer
    start, stop = buffer._get_item_slice_in_shard(buffer.param_idx[original])
    return start, stop


@contextlib.contextmanager
def as_before_fsdp(modules: Sequence[nn.Module]) -> Iterator[dict[int, torch.Tensor]]:
    """Inside it, a stand-in without memory takes the place of each DTensor. It gives those by their stand-ins' ids.

    Given a DTensor, `sharded_state_dict` would gather it, or would cut a fused weight's shard in half.
    """
    swapped: list[tuple[Any, str, Any]] = []
    for module in modules:
        table = torch_private.own_parameters(module)
        swapped += [(table, name, parameter) for name, parameter in table.items() if is_dtensor(parameter)]
    stand_ins: dict[int, nn.Parameter] = {}
    originals: dict[int, torch.Tensor] = {}
    try:
        for table, name, parameter in swapped:
            blank = torch.empty(shape_before_fsdp(parameter), dtype=parameter.dtype, device="meta")
            table[name] = stand_ins.setdefault(id(parameter), nn.Parameter(blank, requires_grad=False))
            originals[id(table[name])] = parameter
        yield originals
    finally:
        for table, name, parameter in swapped:
            table[name] = parameter
