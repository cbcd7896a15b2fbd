"""Making a composite tensor that a saved one can be read into, where the live state has none, as in a new optimizer."""

from __future__ import annotations

from typing import Any

import torch

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.format.boxes import Shape
from streamckpt.format.entries import Container, Tensor, Value
from streamckpt.format.names import show_path
from streamckpt.format.typed import TENSOR
from streamckpt.state.compat import torchao_private
from streamckpt.state.restore.binding import BindContext, Binding
from streamckpt.state.restore.saved_tree import SavedNode
from streamckpt.state.restore.targets import require_host_memory
from streamckpt.state.tensors.bits import DTYPES, integer_view
from streamckpt.state.tensors.composite import is_cut, is_table, join_composite, local_inner_shape, sharded_like
from streamckpt.state.tensors.shards import LocalShards, PlacedTensor, outer_shards
from streamckpt.state.values.composite_spec import SPEC_KEY, CompositeSpec, is_well_formed
from streamckpt.state.values.known_classes import DoesNotFit, show_name


class CannotReshard(Exception):
    """The inner tensors of a saved composite cannot be cut as the live state needs them."""


def read_spec(binding: Binding, node: SavedNode, *, is_same_layout: bool) -> CompositeSpec:
    """The spec of the composite at `node`. Raises `CannotReshard` if each rank had its own, for another layout."""
    saved = binding.saved if is_same_layout else binding.saved.as_seen_by_no_rank()
    spec_node = node.children.get(SPEC_KEY)
    copy = None if spec_node is None else saved.choose_copy(spec_node)
    if copy is None or not isinstance(copy.entry, Value):
        raise CorruptCheckpointError(f"{show_path(node.path)} is a tensor subclass that lacks its {SPEC_KEY}.")
    if copy.differs:
        raise CannotReshard
    spec: CompositeSpec = binding.value_of(node.path, copy)
    if not is_well_formed(spec):
        raise DoesNotFit(f"has a {SPEC_KEY} that cannot be used. Leave it out with exclude=[...].")
    return spec


class BlankMaker:
    """Makes blank composites. It raises `DoesNotFit` or `CannotReshard`."""

    def __init__(self, binding: Binding, context: BindContext, *, is_same_layout: bool) -> None:
        self._binding = binding
        self._context = context
        self._is_same_layout = is_same_layout

    def make(self, node: SavedNode, like: Any) -> Any:
        """A blank for the composite at `node`. It is sharded as `like` is, if that is a tensor of its shape."""
        shape = read_spec(self._binding, node, is_same_layout=self._is_same_layout)["shape"]
        outer = None if like is None else outer_shards(like)
        if outer is None or outer.shape != shape:
            return self._make_local(node, None)
        local = self._make_local(node, outer)
        if isinstance(like, PlacedTensor):
            return like._replace(tensor=local)
        return sharded_like(local, like)

    def _make_local(self, node: SavedNode, outer: LocalShards | None) -> Any:
        """This rank's instance of the subclass. Without `outer`, it is the whole tensor."""
        binding = self._binding
        copy = binding.saved.choose_copy(node)
        entry = None if copy is None else copy.entry
        cls = binding.classes.find(entry.class_name or "", TENSOR) if isinstance(entry, Container) else None
        if cls is None or not isinstance(entry, Container) or not node.children.keys() >= set(entry.keys):
            raise DoesNotFit("has a part that is no tensor of a known class. Leave it out with exclude=[...].")
        spec = read_spec(binding, node, is_same_layout=self._is_same_layout)
        if outer is not None and outer.shape != spec["shape"]:
            outer = None

        inner = {}
        for name in entry.keys:
            if name != SPEC_KEY:
                inner[name] = self._make_inner(cls, node.children[name], spec, outer)
        try:
            blank = join_composite(cls, inner, spec["context"], spec["shape"] if outer is None else outer.local.shape)
            if not isinstance(blank, cls):
                raise TypeError("its __tensor_unflatten__ gave another class")
        except Exception as error:  # Each class rejects bad parts in its own way.
            detail = show_name(f"{type(error).__name__}: {error}")
            raise DoesNotFit(f"does not make a {cls.__name__} ({detail}). Leave it out with exclude=[...].") from error
        return blank

    def _make_inner(self, cls: type, node: SavedNode, spec: CompositeSpec, outer: LocalShards | None) -> Any:
        copy = self._binding.saved.choose_copy(node)
        if copy is None or not isinstance(copy.entry, Tensor):
            return self._make_local(node, outer)
        entry = copy.entry
        shape = self._inner_shape(cls, node.path[-1], entry, spec, outer)
        device = self._context.device_for(entry)
        if outer is None and device.type == "cpu":
            require_host_memory(entry.nbytes)
        # A class may look at its parts as it is built, so they hold no garbage.
        blank = torch.empty(shape, dtype=DTYPES[entry.dtype], device=device)
        integer_view(blank).zero_()
        return blank

    def _inner_shape(
        self, cls: type, name: str, entry: Tensor, spec: CompositeSpec, outer: LocalShards | None
    ) -> Shape:
        """The shape of this rank's part of an inner tensor."""
        is_cut_now = outer is not None and is_cut(outer)
        if not entry.shape or is_table(cls, name) or not (is_cut_now or spec["is_cut"]):
            return entry.shape
        if entry.scope != "sharded" and spec["is_cut"]:  # Each rank had its own, and nothing says of what.
            if self._is_same_layout:
                return entry.shape
            raise CannotReshard

        # With no live tensor to compare with, a guess at how it is cut is only good for the sharding that saved it.
        is_certain = entry.shape == spec["shape"] or torchao_private.is_optimizer_state(cls)
        if not is_certain and not self._is_same_layout:
            raise CannotReshard
        if outer is None or not is_cut_now:
            return entry.shape
        shape = local_inner_shape(cls, outer, entry.shape)
        if shape is None:
            raise CannotReshard
        return shape
