"""Giving each rank its own shard back, where the first release stored those of a `ParamDistMeta` in another order."""

from __future__ import annotations

import functools
import logging

from streamckpt.format.boxes import Box, Shape
from streamckpt.format.entries import Catalog, Tensor
from streamckpt.state.live.index import Layouts
from streamckpt.state.restore.source import CheckpointSource, RestoreSource
from streamckpt.state.tensors.layout import former_place, shifted

log = logging.getLogger("streamckpt")


def layouts_as_stored(source: RestoreSource, layouts: Layouts) -> Layouts:
    """The declared layouts, with each moved to where the first release has stored its elements.

    That takes a tensor that was stored in the record's own blocks. Which rank wrote which block is no evidence: only
    one of several replicas writes, and all must come to the same answer, on any world size.
    """
    if not layouts or not isinstance(source, CheckpointSource) or not source.head.began_in_format_1:
        return layouts
    is_stored_in_blocks = functools.cache(functools.partial(_is_stored_in_blocks, source.catalog))
    moved = {}
    for name, layout in layouts.items():
        if layout is None:
            continue
        place = former_place(layout)
        if place is not None and is_stored_in_blocks(layout.full_shape, place.block_shape):
            moved[name] = shifted(layout, place.shift)
    if moved:
        log.warning("Taking the shards of %r in the first release's order. A new save has ColossalAI's.", min(moved))
    return {**layouts, **moved}


def _is_stored_in_blocks(catalog: Catalog, full_shape: Shape, block_shape: Shape) -> bool:
    """Whether a tensor of this shape was stored in shards that each lie in one block."""
    tensors = [entry for entry in catalog.entries if isinstance(entry, Tensor) and entry.shape == full_shape]
    shardings = {entry.sharding for entry in tensors if entry.scope == "sharded" and entry.sharding is not None}
    return any(all(_lies_in_a_block(shard.box, block_shape) for shard in catalog.shardings[each]) for each in shardings)


def _lies_in_a_block(box: Box, block_shape: Shape) -> bool:
    sides = zip(box.offset, box.size, block_shape, strict=True)
    return all(start % block + length <= block for start, length, block in sides)
