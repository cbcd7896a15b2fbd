"""One description of a module, from those of the ranks. A pipeline stage describes only the layers that it has."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from streamckpt.format.entries import Module
from streamckpt.format.pretrained import HubLayout, PeftAdapter
from streamckpt.state.restore.saved_tree import SavedNode, SavedTree

T = TypeVar("T")


def joined_module(saved: SavedTree, node: SavedNode | None) -> Module | None:
    """The entry that one rank with the whole module would have saved. None if `node` is no module."""
    first = saved.first_entry(node)
    if node is None or not isinstance(first, Module):
        return None
    parts = [entry for entry in saved.entries_of(node) if isinstance(entry, Module)]
    if len(parts) == 1:
        return first
    return replace(
        first,
        float32_beside_float16=_union(part.float32_beside_float16 for part in parts),
        float32_beside_bfloat16=_union(part.float32_beside_bfloat16 for part in parts),
        export_problem=next((part.export_problem for part in parts if part.export_problem), None),
        hub_layout=_join_layouts([part.hub_layout for part in parts]),
        adapter_keys=_union(part.adapter_keys for part in parts),
        other_adapters=tuple(_join_adapter(adapter, parts) for adapter in first.other_adapters),
        resized_base_keys=_union(part.resized_base_keys for part in parts),
    )


def _join_layouts(layouts: list[HubLayout | None]) -> HubLayout | None:
    known = [layout for layout in layouts if layout is not None]
    if len(known) < len(layouts):
        return None
    return HubLayout(
        renamed=_union(layout.renamed for layout in known),
        derived=_union(layout.derived for layout in known),
        dropped=_union(layout.dropped for layout in known),
        placeholders=_union(layout.placeholders for layout in known),
        is_required=known[0].is_required,
    )


def _join_adapter(adapter: PeftAdapter, parts: list[Module]) -> PeftAdapter:
    namesakes = [other for part in parts for other in part.other_adapters if other.name == adapter.name]
    return replace(adapter, keys=_union(other.keys for other in namesakes))


def _union(groups: Iterable[Iterable[T]]) -> tuple[T, ...]:
    """The distinct items, in the order in which they first come."""
    return tuple(dict.fromkeys(item for group in groups for item in group))
