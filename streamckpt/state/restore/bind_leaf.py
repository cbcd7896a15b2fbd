"""Binding a saved tensor, plain value or omitted parameter."""

from __future__ import annotations

from typing import Any

import torch

from streamckpt.format.entries import Container, Entry, Omitted, Tensor, Value
from streamckpt.format.names import EntryPath
from streamckpt.state.restore.binding import BindContext, Binding, Builder
from streamckpt.state.restore.layout_change import is_about_a_shard
from streamckpt.state.restore.saved_tree import SavedNode
from streamckpt.state.restore.source import SavedCopy
from streamckpt.state.tensors.shards import has_inner_entries, is_dense, local_shards
from streamckpt.state.tensors.subclasses import local_tensor_of
from streamckpt.state.values.container_types import items_of
from streamckpt.state.values.containers import ABSENT, holds_live, is_stateful
from streamckpt.state.values.known_classes import show_name
from streamckpt.state.values.refill import refill


class LeafBinder:
    """Binds the entries that have nothing below them."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._saved = binding.saved
        self._options = binding.options
        self._ledger = binding.ledger

    def bind(
        self, path: EntryPath, node: SavedNode, copy: SavedCopy, live: Any, context: BindContext
    ) -> Builder | None:
        """Binds `copy`, which was chosen among those of `node`."""
        if self._binding.change.has_other_shards and self._is_about_a_former_shard(path, node, copy):
            self._ledger.refuse_resizing(path)
            return None
        entry = copy.entry
        findings = self._ledger.findings
        if not self._options.selects(path) or not self._ledger.admit(path, copy):
            return None
        if type(entry) is Omitted:
            if self._ledger.has_no_live_state or live is not ABSENT:
                findings.left_unchanged.append(path)
            if self._ledger.has_no_live_state:
                findings.omitted.append(path)
            return None

        is_borrowed = not copy.is_own and self._saved.rank is not None  # This rank saved, but not this entry.
        if is_borrowed and not context.in_state_dict and _is_private_to_its_rank(entry):
            findings.borrowed.append(path)

        builder = None
        if isinstance(entry, Tensor):
            builder = self._bind_tensor(path, copy, live, context)
        elif isinstance(entry, Value):
            builder = self._bind_value(path, copy, entry, live, context)
        if builder is None:
            text = f"is a {type(live).__name__} with live state in it, but a {describe_entry(entry)} was saved."
            if has_inner_entries(live):
                subclass = type(local_tensor_of(live)).__name__
                text = f"is a {subclass}, but a plain {describe_entry(entry)} was saved. Load it before converting."
            self._ledger.mismatch(path, text)
        return builder

    def _bind_tensor(self, path: EntryPath, copy: SavedCopy, live: Any, context: BindContext) -> Builder | None:
        """Returns None if a tensor would take the place of live state."""
        targets = self._binding.targets
        layout = self._binding.index.layout(path, live)
        if context.in_state_dict and not self._must_fit(path, copy, live, context):
            device = live.device if isinstance(live, torch.Tensor) else None
            if device is None or device.type != copy.tensor.device:
                device = context.device_for(copy.tensor)
            return targets.for_state_dict(path, copy, None, None, device)
        if not is_dense(live):
            if not context.in_state_dict and holds_live(live):
                return None
            return targets.for_state_dict(path, copy, None, layout, context.device_for(copy.tensor))
        if context.in_state_dict:
            return targets.for_state_dict(path, copy, live, layout, context.device_for(copy.tensor))
        self._ledger.touched.append(live)
        return targets.restore_into(path, copy, live, layout)

    def _must_fit(self, path: EntryPath, copy: SavedCopy, live: Any, context: BindContext) -> bool:
        """Whether a tensor for a state dict must be like the live one. If not, the object's own load decides."""
        entry = copy.tensor
        if torch.nn.parameter.is_lazy(live):
            return False
        if not (context.may_adapt or context.takes_anything) or not is_dense(live) or entry.scope == "sharded":
            return True
        shards = local_shards(live, self._binding.index.layout(path, live))
        if shards.layout is not None:
            return True
        if context.takes_anything:
            return shards.shape == entry.shape and (shards.dtype == entry.dtype or self._options.cast)
        offers = self._binding.offers
        if offers.includes(path) and (offers.is_trial or shards.shape != entry.shape):
            return False
        if shards.shape != entry.shape and shards.boxes:  # An empty one takes any shape as it is.
            self._ledger.findings.adaptable.append(path)
        return True

    def _bind_value(
        self, path: EntryPath, copy: SavedCopy, entry: Value, live: Any, context: BindContext
    ) -> Builder | None:
        """Returns None if a plain value would take the place of live state."""
        value = self._binding.value_of(path, copy, live)
        if context.in_state_dict:
            return lambda: value
        is_same_generator = entry.role == "random" and type(live) is type(value)
        # A tensor that was None when it was saved, such as a best loss so far, becomes None again.
        if is_same_generator or not holds_live(live) or (value is None and not _holds_objects(live)):
            return lambda: refill(live, value, self._binding.refilled)
        return None

    def _is_about_a_former_shard(self, path: EntryPath, node: SavedNode, copy: SavedCopy) -> bool:
        """Whether this rank's own tensor is about a shard that it no longer has, on the same world size."""
        if not copy.is_own or not self._options.selects(path):
            return False
        return is_about_a_shard(self._saved, node, copy)


def _is_private_to_its_rank(entry: Entry) -> bool:
    """Whether the user should be told when one rank takes another's copy of this."""
    return not getattr(entry, "shared", False) and getattr(entry, "role", "") != "buffer"


def describe_entry(entry: Entry) -> str:
    """The kind of a saved entry, for a message."""
    if isinstance(entry, Container):
        return show_name(entry.class_name or entry.type)
    if isinstance(entry, Value):
        return "plain value"
    return type(entry).__name__.lower()


def _holds_objects(value: Any) -> bool:
    """Whether `value` is or contains a parameter or a stateful object."""
    if is_stateful(value) or isinstance(value, torch.nn.Parameter):
        return True
    items = items_of(value) or {}
    return any(map(_holds_objects, items.values()))
