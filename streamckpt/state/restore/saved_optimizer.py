"""The parameters and the parameter groups of a saved optimizer, gathered from all the ranks that saved a part of it."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.format.entries import Slot
from streamckpt.format.names import EntryPath, decode_key, encode_key, show_path
from streamckpt.state.adapters.optimizer import GROUPS, STATE
from streamckpt.state.restore.saved_tree import AllowedHolders, SavedNode, SavedTree

_NUMBERED_NAME = re.compile(r"(\D*)([0-9]{1,9})")
_GROUP_KEY = re.compile(r"#[0-9]{1,9}")  # A group's number, as `encode_key` writes it.


class SavedSlot(NamedTuple):
    """One parameter of a saved optimizer. Its state, such as `exp_avg`, lies below its node."""

    optimizer: SavedNode
    node: SavedNode
    slot: Slot
    holders: AllowedHolders  # The ranks that saved it, whose settings apply. None if the restoring rank is one.

    @property
    def is_own(self) -> bool:
        """Whether the restoring rank saved it itself."""
        return self.holders is None

    @property
    def name(self) -> EntryPath:
        """The parameter's name, which is its path below the optimizer's `state`."""
        return self.node.path[len(self.optimizer.path) + 1 :]

    def state_keys(self) -> list[str]:
        """The keys of its state. A rank that saved the parameter itself takes only those that it had then."""
        if not self.is_own:
            return list(self.node.children)
        return [key for key in self.node.children if key in (self.slot.keys or ())]


class PlainGroup(NamedTuple):
    """A parameter group of the one optimizer that the whole, unsharded model would have."""

    settings_number: int  # Where its settings are, below `param_groups`.
    holders: AllowedHolders  # Whose settings those are.
    members: list[SavedSlot]


def slots_of(saved: SavedTree, optimizer: SavedNode) -> dict[EntryPath, SavedSlot]:
    """The saved parameters of an optimizer, by name."""
    if STATE not in optimizer.children:
        return {}
    holders_by_rank_set: dict[int, frozenset[int]] = {}  # Thousands of slots share one set of thousands of ranks.
    slots = {}
    for node in _slot_nodes(saved, optimizer.children[STATE]):
        name = node.path[len(optimizer.path) + 1 :]
        candidates = [entry for entry in saved.entries_of(node) if isinstance(entry, Slot)]
        own = [slot for slot in candidates if saved.is_own(slot)]
        if own:
            slots[name] = SavedSlot(optimizer, node, own[0], None)
            continue
        slot = max(candidates, key=lambda candidate: candidate.keys is not None)  # One that has state, if any has.
        if slot.ranks not in holders_by_rank_set:
            holders_by_rank_set[slot.ranks] = frozenset(saved.catalog.holders(slot))
        slots[name] = SavedSlot(optimizer, node, slot, holders_by_rank_set[slot.ranks])
    return slots


def _slot_nodes(saved: SavedTree, node: SavedNode) -> Iterator[SavedNode]:
    for key in _in_layer_order(list(node.children)):
        child = node.children[key]
        if isinstance(saved.first_entry(child), Slot):
            yield child
        else:
            yield from _slot_nodes(saved, child)


def _in_layer_order(keys: list[str]) -> list[str]:
    """Sorts the keys that differ only in a final number among themselves, and leaves the others in their places.

    Interleaved pipeline stages save layers 0 and 2 before 1 and 3.
    """
    stems: dict[str, str] = {}
    numbers: dict[str, int] = {}
    for key in keys:
        match = _NUMBERED_NAME.fullmatch(key)
        if match:
            stems[key] = match[1]
            numbers[key] = int(match[2])
    highest_first: dict[str, list[str]] = {}
    for key in sorted(numbers, key=lambda key: -numbers[key]):
        highest_first.setdefault(stems[key], []).append(key)
    return [highest_first[stems[key]].pop() if key in stems else key for key in keys]


def split_by_settings(saved: SavedTree, slots: list[SavedSlot]) -> list[list[SavedSlot]]:
    """Splits `slots` into lists whose members were saved with equal settings, such as the learning rate."""
    origins = [(saved_slot.optimizer, saved_slot.slot.settings, saved_slot.holders) for saved_slot in slots]
    if len(set(origins)) == 1:
        return [slots]
    signatures: dict[tuple[SavedNode, int, AllowedHolders], Hashable] = {}
    for optimizer, number, holders in set(origins):
        settings = optimizer.find((GROUPS, encode_key(number)))
        signatures[optimizer, number, holders] = None if settings is None else saved.signature(settings, holders)
    by_signature: dict[Hashable, list[SavedSlot]] = {}
    for saved_slot, origin in zip(slots, origins, strict=True):
        by_signature.setdefault(signatures[origin], []).append(saved_slot)
    return list(by_signature.values())


def is_order_inferred(slots: list[SavedSlot]) -> bool:
    """Whether saved positions repeat, as when each pipeline stage had its own optimizer, and so give no order."""
    return len({saved_slot.slot.position for saved_slot in slots}) < len(slots)


def plain_groups(saved: SavedTree, optimizer: SavedNode) -> list[PlainGroup]:
    """The parameter groups that one optimizer over the whole model would have."""
    slots = list(slots_of(saved, optimizer).values())
    if not is_order_inferred(slots):
        slots.sort(key=lambda saved_slot: saved_slot.slot.position)
    settings_keys = optimizer.children[GROUPS].children if GROUPS in optimizer.children else {}
    if not all(_GROUP_KEY.fullmatch(key) for key in settings_keys):
        raise CorruptCheckpointError(f"The parameter groups of {show_path(optimizer.path)} are not numbered.")
    empty_groups = set(map(decode_key, settings_keys)) - {saved_slot.slot.settings for saved_slot in slots}
    group_numbers = sorted({saved_slot.slot.group for saved_slot in slots} | empty_groups)

    groups = []
    for number in group_numbers:
        in_group = [saved_slot for saved_slot in slots if saved_slot.slot.group == number]
        if not in_group:
            groups.append(PlainGroup(number, None, []))
        for members in split_by_settings(saved, in_group):
            groups.append(PlainGroup(members[0].slot.settings, members[0].holders, members))

    if len(groups) > len(group_numbers):
        # Pipeline stages meant different things by one group number, so the groups follow their first parameters.
        places = {saved_slot.node: place for place, saved_slot in enumerate(slots)}
        groups.sort(key=lambda group: places[group.members[0].node] if group.members else len(places))
    return groups
