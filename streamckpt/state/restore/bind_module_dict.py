"""A saved module as the state dict that it had: its keys, its metadata, and binding it where no module is live."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from streamckpt.format.entries import Container, Module
from streamckpt.format.names import EntryPath, decode_key, dotted
from streamckpt.state.restore.binding import BindContext, BindEntry, Binding, Builder
from streamckpt.state.restore.saved_tree import SavedNode, SavedTree
from streamckpt.state.values import module_metadata
from streamckpt.state.values.containers import ABSENT


def metadata_at(saved: SavedTree, node: SavedNode | None) -> dict[str, Any] | None:
    """The metadata of the module at `node`, if any was stored there."""
    entry = saved.first_entry(node)
    if not isinstance(entry, Module) or entry.metadata is None:
        return None
    return module_metadata.decode(entry.metadata)


def bind_module_as_dict(
    binding: Binding, bind_entry: BindEntry, path: EntryPath, node: SavedNode, context: BindContext
) -> Builder | None:
    """Binds a saved module, or a part of one, that has no live module to go into. The builder returns a state dict."""
    items: Iterable[tuple[str, SavedNode]]
    if _is_level_made_by_rename(binding.saved, node):
        items = [(binding.key_of(path, key), child) for key, child in node.children.items()]
    else:
        items = state_dict_items(binding, node, set())

    context = context._replace(in_state_dict=True)
    builders = {}
    for key, leaf in items:
        builder = bind_entry((*path, *leaf.path[len(node.path) :]), leaf, ABSENT, context)
        if builder is not None:
            builders[key] = builder
    if not builders and not binding.options.selects(path):
        return None
    saved_metadata = {dotted(below.path[len(node.path) :]): metadata_at(binding.saved, below) for below in node.walk()}

    def build() -> OrderedDict[str, Any]:
        state_dict = OrderedDict((key, builder()) for key, builder in builders.items())
        if binding.has_metadata(node):
            module_metadata.attach(state_dict, {name: found for name, found in saved_metadata.items() if found})
        return state_dict

    return build


def _is_level_made_by_rename(saved: SavedTree, node: SavedNode) -> bool:
    """Whether `node` is a mere prefix above whole objects. Its children are then not flattened into dotted keys."""
    if node.entries:
        return False
    return any(map(saved.is_state_dict, node.walk()))


def state_dict_items(
    binding: Binding, node: SavedNode, live_keys: set[str], prefix: str = ""
) -> Iterator[tuple[str, SavedNode]]:
    """The dotted keys that a state dict of all below `node` would have, with their nodes.

    A saved container is one item, as extra state is, unless some of `live_keys` lead into it. The nodes on the way to
    the items are noted in the ledger as taken.
    """
    for encoded, child in node.children.items():
        key = prefix + _key_part(encoded)
        entry = binding.saved.first_entry(child)
        if isinstance(entry, Container) and not any(live_key.startswith(key + ".") for live_key in live_keys):
            yield key, child
            continue
        if entry is None or isinstance(entry, (Module, Container)):
            binding.ledger.take(child)
        else:
            yield key, child
        if child.children:
            yield from state_dict_items(binding, child, live_keys, key + ".")


def _key_part(encoded: str) -> str:
    """What stands for a path component in a dotted key."""
    if not encoded.startswith("#"):
        return encoded
    is_escaped_string = encoded.startswith('#"')
    return str(decode_key(encoded)) if is_escaped_string else dotted((encoded,))
