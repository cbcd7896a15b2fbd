"""The buffers of Megatron's DistributedDataParallel, of which each rank's distributed optimizer steps one range."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.state.adapters.module_tree import ModuleTree
from streamckpt.state.compat.class_names import instances_of, is_a
from streamckpt.state.tensors.intervals import Range

_WRAPPER = ("megatron", "DistributedDataParallel")


class Buffers:
    """How a model's parameters are divided among data-parallel ranks. It keeps no module and no tensor alive.

    Attributes:
        own_elements: By the id of a parameter, the range of its elements that this rank steps. That may be empty.
        gathered_late: The ids of the parameters whose other elements are out of date until the next forward pass.
    """

    def __init__(self, tree: ModuleTree) -> None:
        self.own_elements: dict[int, Range] = {}
        self.gathered_late: set[int] = set()
        wrappers = [wrapper for wrapper in _wrappers_of(tree) if wrapper.ddp_config.use_distributed_optimizer]
        self._wrappers = list(map(weakref.ref, wrappers))
        for wrapper in wrappers:
            for buffer in (*wrapper.buffers, *wrapper.expert_parallel_buffers):
                own_elements = _own_elements(buffer)
                self.own_elements |= own_elements
                if wrapper.ddp_config.overlap_param_gather:
                    self.gathered_late.update(own_elements)

    def wait_for_gathers(self) -> None:
        """Waits for the gathers of parameters that are in flight. Their handles stay, for Megatron to wait on too."""
        for reference in self._wrappers:
            wrapper = reference()
            if wrapper is None:
                continue
            for group in (*wrapper.bucket_groups, *wrapper.expert_parallel_bucket_groups):
                if group.param_gather_handle is not None:
                    group.param_gather_handle.wait()


def _own_elements(buffer: Any) -> dict[int, Range]:
    """Each bucket of a buffer is cut evenly among the ranks, without regard to the parameters in it."""
    group = buffer.data_parallel_group
    ranges = {}
    for parameter, (start, stop, bucket_number) in buffer.param_index_map.items():
        bucket = buffer.buckets[bucket_number]
        share = bucket.grad_data.numel() // group.size()
        first = bucket.offset + group.rank() * share - start  # It is counted from the parameter's start.
        size = stop - start
        ranges[id(parameter)] = (min(max(first, 0), size), min(max(first + share, 0), size))
    return ranges


def _wrappers_of(tree: ModuleTree) -> list[Any]:
    """The wrappers in the model, or else those around it, which are needed if its parameters lie in their buffers."""
    wrappers: list[Any] = [module for module in tree.modules if is_a(module, *_WRAPPER)]
    lacking = {id(parameter) for parameter in tree.root.parameters() if _lies_in_a_buffer(parameter)}
    for wrapper in wrappers:
        lacking.difference_update(map(id, wrapper.param_to_bucket_group))
    if not lacking:
        return wrappers

    for found in instances_of(*_WRAPPER):  # This search is made once for a model.
        parameters = set(map(id, getattr(found, "param_to_bucket_group", ())))
        if not lacking.isdisjoint(parameters):
            wrappers.append(found)
            lacking -= parameters
    if lacking:
        raise UnsupportedValueError(
            "Megatron's distributed optimizer has taken over its parameters",
            remedy="Put the model in the state with its DistributedDataParallel wrapper.",
        )
    return wrappers


def _lies_in_a_buffer(parameter: torch.Tensor) -> bool:
    if not hasattr(parameter, "main_grad") or type(parameter) is not torch.nn.Parameter:
        return False
    return parameter.untyped_storage().nbytes() > parameter.nbytes or hasattr(parameter, "main_param_sharded")
