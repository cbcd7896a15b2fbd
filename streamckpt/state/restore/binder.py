"""The walk that binds a state. It binds tensors and plain values itself, and passes others to the `bind_*.py` files."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from streamckpt.base.errors import UsageError
from streamckpt.format.entries import Container, Entry, Module, Omitted, Optimizer, Tensor, Value
from streamckpt.format.names import INTERNAL_KEYS, EntryPath, encode_key, show_path
from streamckpt.format.typed import TENSOR
from streamckpt.state.adapters.optimizer import WRAPPED, inner_optimizers_to_save, load_exactly, parameters_inside
from streamckpt.state.adapters.optimizer_tensors import TensorKeeper
from streamckpt.state.live import loaders
from streamckpt.state.live.index import modules_in, naming_entry
from streamckpt.state.restore.bind_composite import bind_composite, bind_local_shard
from streamckpt.state.restore.bind_container import ContainerBinder
from streamckpt.state.restore.bind_module import bind_module, bind_module_as_dict
from streamckpt.state.restore.bind_optimizer import bind_optimizer
from streamckpt.state.restore.bind_optimizer_dict import bind_optimizer_as_dict
from streamckpt.state.restore.bind_position import bind_loader
from streamckpt.state.restore.binding import BindContext, Binding, Builder
from streamckpt.state.restore.layout_change import is_about_a_shard
from streamckpt.state.restore.saved_tree import SavedNode
from streamckpt.state.restore.slot_finder import pooled_optimizers
from streamckpt.state.restore.source import SavedCopy
from streamckpt.state.tensors.shards import has_inner_entries, is_dense, local_shards
from streamckpt.state.tensors.subclasses import local_tensor_of
from streamckpt.state.values.container_types import items_of
from streamckpt.state.values.containers import ABSENT, LOCAL_SHARD, holds_live, is_stateful, leaves_in
from streamckpt.state.values.known_classes import show_name
from streamckpt.state.values.refill import refill


class Binder:
    """Walks the saved tree and the live state together, and returns the builders that restore the state."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._saved = binding.saved
        self._options = binding.options
        self._ledger = binding.ledger
        self._keeper = TensorKeeper(binding.targets.is_written)

    def bind_mapping(self, path: EntryPath, node: SavedNode, live: Mapping[Any, Any], *, wants_all: bool) -> Builder:
        """Binds the items of `live`. With `wants_all`, a saved item that `live` lacks counts as unexpected."""
        self._ledger.set_wanted(node, wants_all)
        builders = {}
        for key, item in live.items():
            below = node.path_of_key(key)
            child = node.find(below)
            if child is not None:
                self._ledger.set_wanted(child, True)
            builder = self.bind((*path, *below), child, item, BindContext())
            if builder is None:
                continue
            if not isinstance(live, MutableMapping) and not holds_live(item):
                name = show_path((*path, *below))
                raise UsageError(
                    f"{name} cannot be restored into a read-only mapping.", path=name, remedy="Pass a dict."
                )
            builders[key] = builder

        def restore_items() -> Any:
            for key, builder in builders.items():
                value = builder()
                if value is not live[key]:
                    live[key] = value  # type: ignore[index]
            return live

        return restore_items

    def bind_without_state(self) -> Builder:
        """Binds all that was saved to new CPU tensors and plain values. The builder returns the whole state."""
        on_cpu = BindContext(device_for=lambda entry: torch.device("cpu"))
        builders = {}
        for key, node in self._saved.root.children.items():
            if key not in INTERNAL_KEYS:
                builders[self._binding.key_of((key,), key)] = self.bind((key,), node, ABSENT, on_cpu)
        return lambda: {key: builder() for key, builder in builders.items() if builder}

    def bind(self, path: EntryPath, node: SavedNode | None, live: Any, context: BindContext) -> Builder | None:
        """Binds one entry and all below it. `live` is ABSENT where the live state has nothing of that name."""
        if self._options.exclude.match(path):
            return None
        copy = None if node is None else self._saved.choose_copy(node, context.holders)
        # Nothing was saved here, or nothing by the ranks in `context.holders`.
        if node is None or (node.entries and copy is None):
            self._binding.note_missing(path, live)
            return None

        # From here on, a node with no copy is a prefix that has only children, such as a part of a module.
        with naming_entry(path):
            if live is not ABSENT and is_stateful(live):
                self._ledger.take(node)
                return self._bind_stateful(path, node, copy, live)
            if self._needs_an_object(node, live, context):
                if live is not ABSENT and self._options.selects(path):
                    text = f"is a {type(live).__name__}, but an object with a state_dict was saved."
                    self._ledger.mismatch(path, text)
                return None

            self._ledger.take(node)
            if copy is None or isinstance(copy.entry, Module):
                if isinstance(live, Mapping) and live:
                    # A dict of only tensors is taken for the module's whole state dict, and any other for a selection.
                    is_state_dict = all(map(is_dense, live.values()))
                    return self.bind_mapping(path, node, live, wants_all=is_state_dict)
                return bind_module_as_dict(self._binding, self.bind, path, node, context)
            if isinstance(copy.entry, Optimizer):
                return bind_optimizer_as_dict(self._binding, self.bind, path, node, context)
            if isinstance(copy.entry, Container):
                return self._bind_container(path, node, copy, live, context)
            if self._is_shard_of_another_layout(path, node, copy):
                self._ledger.refuse_resizing(path)
                return None
            return self._bind_leaf(path, copy, live, context)

    def _bind_container(
        self, path: EntryPath, node: SavedNode, copy: SavedCopy, live: Any, context: BindContext
    ) -> Builder | None:
        assert isinstance(copy.entry, Container)
        if copy.entry.type == TENSOR:
            return bind_composite(self._binding, self.bind, path, node, copy, live, context)
        if copy.entry.type == LOCAL_SHARD:
            return bind_local_shard(self._binding, self.bind, path, node, copy, live, context)
        return ContainerBinder(self._binding, path, node, copy, live, context).bind(self.bind)

    def _is_shard_of_another_layout(self, path: EntryPath, node: SavedNode, copy: SavedCopy) -> bool:
        """Whether this rank's own tensor is about a shard that it no longer has, on the same world size."""
        if not self._binding.change.has_other_shards or not copy.is_own or not self._options.selects(path):
            return False
        return is_about_a_shard(self._saved, node, copy)

    def _needs_an_object(self, node: SavedNode, live: Any, context: BindContext) -> bool:
        """Whether an object's state dict was saved here, and the live state has neither an object nor a dict for it."""
        if context.in_state_dict or self._ledger.has_no_live_state or isinstance(live, Mapping):
            return False
        return any(entry.stateful for entry in self._saved.entries_of(node))

    def _bind_leaf(self, path: EntryPath, copy: SavedCopy, live: Any, context: BindContext) -> Builder | None:
        """Binds a tensor, a plain value or an omitted parameter."""
        entry = copy.entry
        findings = self._ledger.findings
        if not self._options.selects(path) or not self._ledger.admit(path, copy):
            return None
        if isinstance(entry, Omitted):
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
            text = f"is a {type(live).__name__} with live state in it, but a {_describe(entry)} was saved."
            if has_inner_entries(live):
                subclass = type(local_tensor_of(live)).__name__
                text = f"is a {subclass}, but a plain {_describe(entry)} was saved. Load it first, and then convert it."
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

    def _bind_stateful(self, path: EntryPath, node: SavedNode, copy: SavedCopy | None, live: Any) -> Builder | None:
        """Binds a live object that has a `load_state_dict`."""
        self._ledger.touched.append(live)
        loads = self._bind_loads(path, node, copy, live)
        if loads is None:
            self._ledger.take_subtree(node)
            saved_kind = _describe(copy.entry) if copy else "module"
            self._ledger.mismatch(path, f"is a {type(live).__name__}, but a {saved_kind} was saved.")
            return None
        needed = [load for load in loads if load is not None]
        if not needed:
            return None

        def restore_object() -> Any:
            for load in needed:
                load()
            return live

        return restore_object

    def _bind_loads(
        self, path: EntryPath, node: SavedNode, copy: SavedCopy | None, live: Any
    ) -> list[Builder | None] | None:
        """The builders that load a stateful object, in order. There is no list if another kind of object was saved."""
        entry = copy.entry if copy else None
        modules = modules_in(live)
        if modules is not None:
            if entry is not None and not isinstance(entry, Module | Container):
                return None
            index = self._binding.index
            return [bind_module(self._binding, self.bind, path, node, index.view(module)) for module in modules]
        if loaders.is_stateful_loader(live):
            if copy is None or not isinstance(entry, Value):
                return None
            return [bind_loader(self._binding, path, node, live)]

        state_dict, optimizer_views = self._binding.index.read_stateful(live)
        inner_optimizers = inner_optimizers_to_save(live, optimizer_views[0] if optimizer_views else None)
        # The inner optimizers come first, so that a wrapper's own load_state_dict has the last word.
        loads = [self._bind_inner(path, node, name, inner) for name, inner in inner_optimizers.items()]

        if isinstance(entry, Optimizer) and optimizer_views:
            return [*loads, bind_optimizer(self._binding, self.bind, path, [node], optimizer_views, self._keeper)]
        if entry is None or isinstance(entry, Optimizer) or state_dict is None:
            return None
        own_node = _without_child(node, WRAPPED) if inner_optimizers else node
        return [*loads, self._bind_own_state_dict(path, own_node, live, state_dict)]

    def _bind_inner(self, path: EntryPath, wrapper: SavedNode, name: str, inner: Any) -> Builder | None:
        """Binds an optimizer inside a wrapper. One of a list may have its parameters' state from any in that list."""
        below = (WRAPPED, encode_key(name))
        node = wrapper.find(below)
        _, views = self._binding.index.read_stateful(inner) if "." in name else (None, [])
        pool = pooled_optimizers(self._binding, wrapper, name, views)
        if not pool or self._options.exclude.match((*path, *below)):
            return self.bind((*path, *below), node, inner, BindContext())
        pool.sort(key=lambda other: other is not node)
        return bind_optimizer(self._binding, self.bind, (*path, *below), pool, views, self._keeper)

    def _bind_own_state_dict(self, path: EntryPath, node: SavedNode, live: Any, state_dict: Any) -> Builder | None:
        """Binds an object that is no module, optimizer or loader, by its state dict as it is now."""
        self._binding.classes.add(state_dict)
        self._binding.targets.templates.add([*leaves_in(state_dict), *parameters_inside(live)])
        # torch's own classes, such as schedulers, would take any state dict without a word.
        may_adapt = not str(getattr(live.load_state_dict, "__module__", "")).startswith("torch.")
        build_state_dict = self.bind(path, node, state_dict, BindContext(in_state_dict=True, may_adapt=may_adapt))
        if build_state_dict is None:
            return None

        def load() -> None:
            given = build_state_dict()
            load_given = functools.partial(load_exactly, live, given, self._keeper)
            if self._binding.offers.is_trial:
                self._binding.offers.try_on_object(path, live, state_dict, given, load_given)
            else:
                load_given()

        return load


def _without_child(node: SavedNode, key: str) -> SavedNode:
    rest = SavedNode(node.path)
    rest.entries = node.entries
    rest.children = {other: child for other, child in node.children.items() if other != key}
    return rest


def _is_private_to_its_rank(entry: Entry) -> bool:
    """Whether the user should be told when one rank takes another's copy of this."""
    return not getattr(entry, "shared", False) and getattr(entry, "role", "") != "buffer"


def _describe(entry: Entry) -> str:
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
