"""Binding a saved module to a `StandIn`, which takes whatever was saved."""

from __future__ import annotations

from typing import Any

import torch

from streamckpt.format.entries import Tensor
from streamckpt.format.names import EntryPath
from streamckpt.state.adapters.module import ModuleView, key_name
from streamckpt.state.adapters.stand_in import StandIn
from streamckpt.state.restore.bind_module_dict import metadata_at, state_dict_items
from streamckpt.state.restore.binding import IN_PLACE, BindContext, BindEntry, Binding, Builder
from streamckpt.state.restore.saved_tree import SavedNode
from streamckpt.state.tensors.bits import DTYPES
from streamckpt.state.tensors.shards import has_inner_entries, local_shards
from streamckpt.state.values.containers import ABSENT

_ON_HOST = BindContext(in_state_dict=True, device_for=lambda entry: torch.device("cpu"))


def bind_stand_in(
    binding: Binding, bind_entry: BindEntry, path: EntryPath, node: SavedNode, stand_in: StandIn
) -> Builder:
    """The builder hands the stand-in the saved state dict. What was omitted or is excluded has its live value there."""
    view = binding.index.view(stand_in)
    binding.ledger.touched.extend(view.submodules)
    names = {key_name(name): name for name in view.items}
    unsaved = {name for name in view.items if binding.options.selects((*path, *name))}
    builders = {}
    for key, leaf in state_dict_items(binding, node, set(names)):
        name = names.get(key, leaf.path[len(node.path) :])
        unsaved.discard(name)
        target = _target_for(binding, path, view, name, leaf, in_place=stand_in.fills_in_place)
        builder = bind_entry((*path, *name), leaf, target, _ON_HOST if target is ABSENT else IN_PLACE)
        if builder is not None:
            builders[name] = builder

    def saved_metadata(name: EntryPath) -> dict[str, Any] | None:
        below = node.find(name)
        if below is None or not binding.has_metadata(below):
            return None
        return metadata_at(binding.saved, below) or {}

    def hand_over() -> None:
        view.assume_metadata(saved_metadata)
        restored = {name: builder() for name, builder in builders.items()}
        stand_in.received = view.state_dict_to_load(restored, without=unsaved)

    return hand_over


def _target_for(
    binding: Binding, path: EntryPath, view: ModuleView, name: EntryPath, leaf: SavedNode, *, in_place: bool
) -> Any:
    """The tensor to read an item into, or ABSENT if it is to be made anew."""
    if name not in view.items or not view.is_tensor(name) or torch.nn.parameter.is_lazy(view.items[name]):
        return ABSENT
    item = view.items[name]
    if has_inner_entries(item):
        return item
    copy = binding.saved.choose_copy(leaf)
    if copy is None or not isinstance(copy.entry, Tensor):
        return ABSENT
    shards = local_shards(item, binding.index.layout((*path, *name), item))
    has_same_dtype = shards.dtype == copy.entry.dtype
    if shards.layout is not None:
        return item if has_same_dtype else torch.empty_like(item, dtype=DTYPES[copy.entry.dtype])
    fits = has_same_dtype and shards.shape == copy.entry.shape
    return item if in_place and fits else ABSENT
