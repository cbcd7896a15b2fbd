"""A rank's part of a model within the whole: the global name and the layout of each tensor.

Each pipeline stage counts its layers from 0, and each rank its experts. The records of `sharded_state_dict` have the
global numbers, in their keys and in their leading offsets.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.format.names import EntryPath, starts_with
from streamckpt.state.adapters.megatron import fsdp, geometry, process_state
from streamckpt.state.adapters.module import key_name
from streamckpt.state.adapters.module_tree import ModuleTree
from streamckpt.state.compat import torch_private
from streamckpt.state.compat.class_names import is_a
from streamckpt.state.tensors.layout import Layout
from streamckpt.state.tensors.shards import is_dtensor

# By default Megatron pads a vocabulary to a multiple of this many rows for each tensor-parallel rank.
_VOCABULARY_PADDING = 128
_ASSUMED_HEADS = 64  # For an embedding whose config has no attention.
_EXPERT_PARAMETER = re.compile(r"(weight|bias)[0-9]+")  # Transformer Engine's grouped layers have one for each expert.


class _HeldTensor(NamedTuple):
    """A parameter or a buffer, the module that has it, and its path on this rank."""

    tensor: torch.Tensor
    owner: nn.Module
    path: EntryPath


class Placement:
    """What a model's `sharded_state_dict` says. It refers to no module and no tensor.

    Attributes:
        layouts: The layout of each tensor that is sharded, by its id.
        padding_multiples: As in `ParameterMember`, by the id of each tensor that may be padded.
        item_paths: As in `ModuleTree.renamed`.
    """

    def __init__(self, tree: ModuleTree) -> None:
        self.layouts: dict[int, Layout] = {}
        self.padding_multiples: dict[int, int] = {}
        self.item_paths: dict[EntryPath, EntryPath] = {}
        self._numbers: dict[EntryPath, str] = {}  # The global number of each layer and expert, by its local path.

        held: dict[int, _HeldTensor] = {}  # By the tensor's id.
        for module, _, path in tree.nodes:
            for name, tensor in own_tensors(module):
                held.setdefault(id(tensor), _HeldTensor(tensor, module, (*path, name)))
        listed = set()
        with fsdp.as_before_fsdp(tree.modules) as originals:
            for root, record in _records(tree):
                tensor_id = id(originals.get(id(record.data), record.data))
                if tensor_id in held:
                    listed.add(tensor_id)
                    self._add(root, record, held[tensor_id])

        for tensor, _, path in held.values():
            if id(tensor) not in listed and getattr(tensor, "tensor_model_parallel", False):
                raise UnsupportedValueError(f"no sharded_state_dict says where {key_name(path)} lies")
            if is_dtensor(tensor) and (id(tensor) in self.layouts or fsdp.wrapper_of(tensor) is not None):
                self._narrow_to_fsdp_shard(key_name(path), tensor)
        self._global_paths = {path: self._renumbered(path) for _, _, path in tree.nodes}

    def global_path(self, path: EntryPath) -> EntryPath:
        """The path that a submodule has in the whole model."""
        return self._global_paths.get(path) or self._renumbered(path)

    def _renumbered(self, path: EntryPath) -> EntryPath:
        return tuple(self._numbers.get(path[: index + 1], part) for index, part in enumerate(path))

    def _add(self, root: EntryPath, record: Any, held: _HeldTensor) -> None:
        """Notes a tensor whose record is from the submodule at `root`."""
        tensor, owner, path = held
        name = key_name(path)
        shards = geometry.shards_of(name, record)
        is_grouped = is_a(owner, "megatron", "GroupedMLP")
        layout = (geometry.grouped_layout_of if is_grouped else geometry.layout_of)(name, record.data, shards)
        if layout != Layout(layout.full_shape):
            self.layouts[id(tensor)] = layout
        if shards[0].allow_shape_mismatch:
            self.padding_multiples[id(tensor)] = _padding_multiple(owner)
        if starts_with(path, root):  # Else it is tied to a tensor outside, and was found under that name.
            self._learn_name(root, path, shards[0])

    def _narrow_to_fsdp_shard(self, name: str, dtensor: torch.Tensor) -> None:
        layout = self.layouts.get(id(dtensor)) or Layout(fsdp.shape_before_fsdp(dtensor))
        self.layouts[id(dtensor)] = layout.flat(*fsdp.own_elements(name, dtensor))

    def _learn_name(self, root: EntryPath, path: EntryPath, shard: Any) -> None:
        """Notes the global numbers along a path. Each is in the key after the same name, or else is an offset."""
        key_parts = shard.key.split(".")
        in_key = [pair for pair in itertools.pairwise(["", *key_parts]) if pair[1].isdigit()]
        offsets = list(map(str, shard.global_offset[: shard.prepend_axis_num]))
        for index in range(len(root), len(path) - 1):
            if not path[index].isdigit():
                continue
            list_name = path[index - 1] if index > len(root) else ""
            if in_key and (in_key[0][0] == list_name or not offsets):
                _, number = in_key.pop(0)
            else:
                number = offsets.pop(0) if offsets else path[index]
            self._numbers.setdefault(path[: index + 1], number)

        renumbered = self._renumbered(path)
        expert_parameter = _EXPERT_PARAMETER.fullmatch(path[-1])
        if _is_copy_of_another_stage(shard):
            self.item_paths[renumbered] = (*root, *key_parts)
        elif expert_parameter and offsets:
            self.item_paths[renumbered] = (*renumbered[:-1], expert_parameter[1] + offsets[-1])


def own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """A module's own parameters and buffers, with their names."""
    tensors = [*torch_private.own_parameters(module).items(), *torch_private.own_buffers(module).items()]
    return [(name, tensor) for name, tensor in tensors if tensor is not None]


def _padding_multiple(owner: nn.Module) -> int:
    """As in `ParameterMember`. The checkpoint may come from any tensor-parallel size, and those divide the heads."""
    heads = getattr(getattr(owner, "config", None), "num_attention_heads", None)
    return _VOCABULARY_PADDING * (heads or _ASSUMED_HEADS)


def _is_copy_of_another_stage(shard: Any) -> bool:
    """Whether this is a later stage's copy of the embeddings. Its key is then the first stage's name for them."""
    replica = shard.replica_id  # It counts copies along pipeline, tensor and data parallelism.
    return isinstance(replica, tuple) and len(replica) == 3 and replica[0] != 0


def _records(tree: ModuleTree) -> Iterator[tuple[EntryPath, Any]]:
    """The records of the outermost submodules that have a `sharded_state_dict`, each with that submodule's path."""
    asked: EntryPath | None = None
    for module, _, path in tree.nodes:
        if asked is not None and starts_with(path, asked):
            continue
        # A wrapper inherits the method, but the module inside it knows better.
        ask = getattr(module, "sharded_state_dict", None)
        if ask is None or isinstance(getattr(module, "module", None), nn.Module):
            continue
        asked = path
        group = process_state.data_parallel_group()
        # With this, a layer's number is always in the key, and not among the offsets.
        metadata = {"dp_cp_group": group, "non_homogeneous_layers": True}
        try:
            records = ask(metadata=metadata)
        except AssertionError as error:
            raise UnsupportedValueError(
                f"the sharded_state_dict of {type(module).__name__} fails, so nothing says where its tensors lie",
                remedy="Megatron's own checkpoints need it too. Call it yourself to see why it fails.",
            ) from error
        for record in records.values():
            if isinstance(getattr(record, "data", None), torch.Tensor):
                yield path, record
