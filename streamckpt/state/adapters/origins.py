"""Tracing the items of a state dict that a hook has made, as by renaming or splitting, back to their parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from streamckpt.format.names import EntryPath, encode_key, starts_with
from streamckpt.state.adapters.module_tree import ModuleTree
from streamckpt.state.compat import torch_private
from streamckpt.state.tensors.bits import ORDINARY_TYPES
from streamckpt.state.tensors.subclasses import local_tensor_of


def find_origins(
    tree: ModuleTree, items: Mapping[EntryPath, Any], parameters: Mapping[EntryPath, torch.Tensor]
) -> dict[EntryPath, EntryPath]:
    """For each item that stands for a parameter which the state dict lacks, the path of that parameter.

    An item that shares memory with a parameter is made from that one. One that is a copy is taken to be made from the
    nearest absent parameters, if all of those are trainable or all are frozen.
    """
    absent = {path: tensor for path, tensor in parameters.items() if path not in items}
    if not absent:
        return {}
    known = set(parameters)
    buffer_memories = set()
    for module, _, prefix in tree.nodes:
        known.add((*prefix, torch_private.EXTRA_STATE))
        for name, buffer in torch_private.own_buffers(module).items():
            known.add((*prefix, encode_key(name)))
            buffer_memories.add(_memory_of(buffer))
    by_memory = {_memory_of(tensor): path for path, tensor in absent.items()}

    origins = {}
    for path, item in items.items():
        if path in known or not isinstance(item, torch.Tensor) or _memory_of(item) in buffer_memories:
            continue
        origin = by_memory.get(_memory_of(item)) or _nearest_alike(path, item, absent)
        if origin is not None:
            origins[path] = origin
    return origins


def _memory_of(tensor: Any) -> int:
    local = local_tensor_of(tensor)
    if type(local) in ORDINARY_TYPES and local.layout is torch.strided:
        return int(local.untyped_storage().data_ptr()) or id(tensor)
    return id(tensor)


def _nearest_alike(path: EntryPath, item: torch.Tensor, absent: dict[EntryPath, torch.Tensor]) -> EntryPath | None:
    for length in reversed(range(len(path))):
        near = {other: tensor for other, tensor in absent.items() if starts_with(other, path[:length])}
        if near:
            is_alike = len({tensor.requires_grad for tensor in near.values()}) == 1
            same_dtype = [other for other, tensor in near.items() if tensor.dtype == item.dtype]
            return same_dtype[0] if is_alike and same_dtype else None
    return None
