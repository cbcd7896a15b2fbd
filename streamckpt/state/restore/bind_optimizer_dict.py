"""Binding a saved optimizer that has no live one to go into, so that it comes back as a state dict.

`GroupSettings` and `build_items` also serve to bind a live optimizer.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.format.entries import Optimizer
from streamckpt.format.names import EntryPath, decode_key, dotted, encode_key, show_path
from streamckpt.state.adapters.optimizer import GROUPS, OTHER_STATE, PARAMS, STATE
from streamckpt.state.restore.binding import BindContext, BindEntry, Binding, Builder
from streamckpt.state.restore.saved_optimizer import is_order_inferred, plain_groups
from streamckpt.state.restore.saved_tree import AllowedHolders, SavedNode
from streamckpt.state.values.containers import ABSENT
from streamckpt.state.values.value_types import VALUE_CODEC

# By encoded key. None stands for an item that is not restored.
ItemBuilders = dict[str, Builder | None]


def build_items(builders: ItemBuilders) -> dict[Any, Any]:
    """The dict of the items that have a builder."""
    return {decode_key(key, VALUE_CODEC): builder() for key, builder in builders.items() if builder is not None}


class GroupSettings:
    """The saved settings of an optimizer's parameter groups, such as their learning rates."""

    def __init__(
        self, binding: Binding, bind_entry: BindEntry, path: EntryPath, optimizer: SavedNode, context: BindContext
    ) -> None:
        self._saved = binding.saved
        self._bind_entry = bind_entry
        self._path = (*path, GROUPS)
        self._context = context
        self._node = optimizer.children.get(GROUPS) or SavedNode(self._path)
        binding.ledger.take_subtree(self._node)  # A group that this rank lacks may be another rank's.

    def has_group(self, settings_number: int) -> bool:
        return encode_key(settings_number) in self._node.children

    def names(self) -> set[str]:
        """The encoded keys of all groups' settings. A live setting not among them points to another optimizer class."""
        return {name for group in self._node.children.values() for name in group.children}

    def bind(self, settings_number: int, holders: AllowedHolders, live: Any) -> Builder | None:
        """Binds the settings that `holders` saved under `settings_number`, which is as in `Slot.settings`."""
        key = encode_key(settings_number)
        path = (*self._path, key)
        node = self._node.children.get(key)
        entry = self._saved.first_entry(node)
        if entry is not None and getattr(entry, "type", "") != "dict":
            raise CorruptCheckpointError(f"{show_path(path)} is not a dict of settings.")
        return self._bind_entry(path, node, live, self._context._replace(holders=holders))


class _BoundGroup(NamedTuple):
    """One parameter group of the state dict to be built."""

    build_settings: Builder | None
    parameter_ids: list[int | str]
    parameter_names: list[str]


def bind_optimizer_as_dict(
    binding: Binding, bind_entry: BindEntry, path: EntryPath, node: SavedNode, context: BindContext
) -> Builder | None:
    """Binds a saved optimizer to the state dict that one plain optimizer over all its parameters would have.

    Returns the builder of that state dict, or None if `only` and `exclude` leave nothing of it.
    """
    context = context._replace(in_state_dict=True)
    settings = GroupSettings(binding, bind_entry, path, node, context)

    def bind_children(parent: SavedNode, leave_out: tuple[str, ...] = ()) -> ItemBuilders:
        children = parent.children.items()
        return {key: bind_entry(child.path, child, ABSENT, context) for key, child in children if key not in leave_out}

    saved_groups = plain_groups(binding.saved, node)
    groups = []
    saved_slots = [saved_slot for group in saved_groups for saved_slot in group.members]
    # As in torch's state dict, the ids are 0, 1, 2 and so on, across all groups, unless they are to be names.
    ids: Iterator[int | str] = itertools.count()
    if context.name_parameters is not None:
        ids = iter(context.name_parameters([saved_slot.name for saved_slot in saved_slots]))
    states: dict[int | str, ItemBuilders] = {}
    for saved_group in saved_groups:
        group = _BoundGroup(settings.bind(saved_group.settings_number, saved_group.holders, ABSENT), [], [])
        groups.append(group)
        for saved_slot in saved_group.members:
            parameter_id = next(ids)
            binding.ledger.take(saved_slot.node)
            state = bind_children(saved_slot.node)
            had_state = saved_slot.slot.keys is not None  # Even an empty dict counts.
            is_in_result = any(state.values()) or (had_state and binding.options.selects(saved_slot.node.path))
            if is_in_result:
                states[parameter_id] = state
            group.parameter_ids.append(parameter_id)
            group.parameter_names.append(parameter_id if isinstance(parameter_id, str) else dotted(saved_slot.name))
    extras = bind_children(node, leave_out=(STATE, GROUPS))
    if not states and not any(extras.values()) and not any(group.build_settings for group in groups):
        return None

    # Where the order is only inferred, the names are added, so that the user can check it.
    with_names = context.name_parameters is None and is_order_inferred(saved_slots)
    if with_names:
        binding.ledger.findings.order_inferred.append(path)
    entry = binding.saved.first_entry(node)
    if context.name_parameters is not None and isinstance(entry, Optimizer):
        with_names = entry.has_names

    def build() -> dict[str, Any]:
        rest = build_items(extras)
        state = {parameter_id: build_items(builders) for parameter_id, builders in states.items()}
        state |= rest.pop(OTHER_STATE, {})
        return {STATE: state, GROUPS: [_build_group(group, with_names) for group in groups], **rest}

    return build


def _build_group(group: _BoundGroup, with_names: bool) -> dict[str, Any]:
    built = dict(group.build_settings()) if group.build_settings else {}
    built[PARAMS] = group.parameter_ids
    if with_names:
        built["param_names"] = group.parameter_names
    return built
