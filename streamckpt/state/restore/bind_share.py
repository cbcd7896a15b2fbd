"""Binding a state dict that is a rank's share of one dict, as a loader's with a key for each rank is."""

from __future__ import annotations

from typing import Any

from streamckpt.format.entries import Container
from streamckpt.format.names import EntryPath
from streamckpt.state.restore.binding import IN_STATE_DICT, BindEntry, Binding, Builder
from streamckpt.state.restore.saved_tree import SavedNode
from streamckpt.state.tensors.shards import is_dtensor
from streamckpt.state.values.containers import ABSENT, leaves_in


def bind_share(
    binding: Binding, bind_entry: BindEntry, path: EntryPath, node: SavedNode, live: dict[Any, Any]
) -> Builder | None:
    """Each live key takes what any rank saved under it. Whether that fits is for the object's own load to say."""
    binding.ledger.take_subtree(node)  # The keys of other ranks are not unexpected, even if those are gone.
    builders = {}
    taken = set()
    for key, item in live.items():
        below = node.path_of_key(key)
        taken.add(below[0])
        # Only a sharded tensor needs the live one. Anything else comes back as it was saved.
        template = item if any(map(is_dtensor, leaves_in(item))) or node.find(below) is None else ABSENT
        builders[key] = bind_entry((*path, *below), node.find(below), template, IN_STATE_DICT)
    for encoded in _keys_yet_to_appear(binding, node, is_empty=not live):
        if encoded not in taken:
            child = node.children[encoded]
            builders[binding.key_of(path, encoded)] = bind_entry((*path, encoded), child, ABSENT, IN_STATE_DICT)
    if not any(builders.values()):
        return None

    def build() -> dict[Any, Any]:
        return live | {key: builder() for key, builder in builders.items() if builder is not None}

    return build


def _keys_yet_to_appear(binding: Binding, node: SavedNode, *, is_empty: bool) -> list[str]:
    """The saved keys that an object may get only once it is in use, as a loader's may."""
    if is_empty:
        return list(node.children)
    copy = binding.saved.choose_copy(node)
    if copy is None or not isinstance(copy.entry, Container):
        return []
    return [key for key in copy.entry.keys if key in node.children and not binding.stages.is_of_a_layer(node, key)]
