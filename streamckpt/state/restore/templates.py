"""How to shard a new tensor that has no live counterpart, such as a moment for an optimizer inside an object."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from streamckpt.format.boxes import Shape
from streamckpt.format.entries import Catalog, Tensor
from streamckpt.state.restore.source import SavedCopy
from streamckpt.state.tensors.shards import is_dtensor, outer_shards
from streamckpt.state.tensors.subclasses import local_tensor_of

NO_TEMPLATE = "was saved sharded, and no live tensor shows how to shard it now. Create it before restoring."


class Templates:
    """The live DTensors of a state. A new tensor is sharded like one of its shape."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._by_shape: dict[Shape, dict[object, Any]] = {}  # For each shape, one DTensor for each sharding.

    def __bool__(self) -> bool:
        return bool(self._by_shape)

    def add(self, values: Iterable[Any]) -> None:
        """Takes note of the DTensors among `values`."""
        for tensor in filter(is_dtensor, values):
            self._by_shape.setdefault(tuple(tensor.shape), {})[tensor.device_mesh, tensor.placements] = tensor

    def choose(self, shape: Shape, copy: SavedCopy | None) -> Any:
        """The DTensor to follow for a saved tensor, or None if that cannot be told.

        Of several shardings, it takes the one that the tensor was saved with, on the same world size.
        """
        candidates = list(self._by_shape.get(shape, {}).values())
        if len(candidates) > 1 and copy is not None and copy.is_own and isinstance(copy.entry, Tensor):
            saved = {shard.box for shard in self._catalog.shards(copy.entry, copy.holder)}
            candidates = [candidate for candidate in candidates if saved.issuperset(outer_shards(candidate).boxes)]
        return candidates[0] if len(candidates) == 1 else None

    def choose_by_local_shape(self, shape: Shape | None) -> Any:
        """The one kind of DTensor whose local part has this shape, or None."""
        tensors = [tensor for by_sharding in self._by_shape.values() for tensor in by_sharding.values()]
        candidates = [tensor for tensor in tensors if tuple(local_tensor_of(tensor).shape) == shape]
        return candidates[0] if len(candidates) == 1 else None
