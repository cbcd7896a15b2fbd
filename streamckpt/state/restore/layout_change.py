"""Whether a rank's share of the model is still the one that it saved, although the world size is the same."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from streamckpt.base.errors import CheckpointError
from streamckpt.format.boxes import Box
from streamckpt.format.entries import Tensor
from streamckpt.state.adapters.parameter_state import member_part
from streamckpt.state.adapters.stand_in import StandIn
from streamckpt.state.live.index import StateIndex
from streamckpt.state.restore.saved_tree import SavedNode, SavedTree
from streamckpt.state.restore.source import SavedCopy
from streamckpt.state.tensors.annotated import is_annotated
from streamckpt.state.tensors.bits import ORDINARY_TYPES
from streamckpt.state.tensors.shards import LocalShards, is_dense, local_shards


class LayoutChange(NamedTuple):
    """How a rank's parameters differ from those that the rank of the same number saved.

    Attributes:
        has_other_layers: Whether it has a parameter that only other ranks saved, as when a pipeline is split anew.
        has_other_shards: Whether it has other elements of a parameter, as when FSDP gives way to tensor parallelism.
    """

    has_other_layers: bool = False
    has_other_shards: bool = False


def find_layout_change(saved: SavedTree, index: StateIndex) -> LayoutChange:
    """Compares the live parameters with the saved ones. On another world size there is nothing to compare."""
    if saved.rank is None:
        return LayoutChange()
    has_other_layers = False
    has_other_shards = False
    # Every rank has all layers of a stand-in's module, though one alone may have saved them.
    has_all_layers = any(isinstance(view.module, StandIn) for view in index.views())
    compared: set[object] = set()
    for path, tensor, member in index.parameters():
        node = saved.root.find(path)
        if node is None or not node.entries:
            continue
        if not saved.has_own_copy(node):
            has_other_layers = not has_all_layers
            continue
        sharding = getattr(saved.first_entry(node), "sharding", None)
        if sharding is None or has_other_shards:
            continue
        layout = member.layout or index.layout(path, tensor)
        is_whole = layout is None and type(tensor) in ORDINARY_TYPES and not is_annotated(tensor)
        was_whole = len(saved.catalog.shardings[sharding]) == 1
        if (is_whole and was_whole) or not is_dense(tensor):
            continue
        with contextlib.suppress(CheckpointError):  # Binding reports what is wrong with it.
            shards = local_shards(member_part(member._replace(layout=layout), tensor))
            if (sharding, shards.boxes) not in compared:
                compared.add((sharding, shards.boxes))
                has_other_shards = is_cut_anew(saved, node, shards)
    return LayoutChange(has_other_layers, has_other_shards)


def is_about_a_shard(saved: SavedTree, node: SavedNode, copy: SavedCopy) -> bool:
    """Whether a rank's own tensor differs from the other ranks', and has the shape of a shard that was saved."""
    entry = copy.entry
    if not isinstance(entry, Tensor) or entry.shared or entry.role or not entry.shape:
        return False
    if len(node.entries) == 1 and not saved.source.holders_differ(copy.number):
        return False
    divided = (shards for shards in saved.catalog.shardings if len(shards) > 1)
    return any(shard.box.size == entry.shape for shards in divided for shard in shards)


def is_cut_anew(saved: SavedTree, node: SavedNode, live: LocalShards) -> bool:
    """Whether this rank's boxes of a tensor are known not to be those that it had at the save.

    The catalog names only the writer of each box. So of a rank that wrote none, it tells only what it may have had.
    """
    entry = saved.first_entry(node)
    if not isinstance(entry, Tensor) or entry.sharding is None or entry.shape != live.shape:
        return False
    shards = saved.catalog.shardings[entry.sharding]
    written: set[Box] = {shard.box for shard in shards if shard.rank == saved.rank}
    return not written <= set(live.boxes) <= {shard.box for shard in shards}
