"""Finding the saved slot of a live parameter: by name where both sides have names, and else by position."""

from __future__ import annotations

from streamckpt.format.entries import Optimizer
from streamckpt.format.names import EntryPath, dotted, encode_key
from streamckpt.state.adapters.module import ParameterMember
from streamckpt.state.adapters.optimizer import STATE, WRAPPED, OptimizerView, inner_optimizers_to_save
from streamckpt.state.adapters.stand_in import StandIn
from streamckpt.state.live.index import OptimizedTensor
from streamckpt.state.restore.binding import Binding
from streamckpt.state.restore.saved_optimizer import SavedSlot, slots_of
from streamckpt.state.restore.saved_tree import SavedNode


def pooled_optimizers(binding: Binding, wrapper: SavedNode, name: str, views: list[OptimizerView]) -> list[SavedNode]:
    """The saved optimizers that may have the state of the one that a wrapper has under `name`, such as "chunks.1".

    A wrapper may have one for each pipeline chunk, and the layers may have been split anew. So those are all in the
    same list that have its class. There are none unless both sides name all their parameters.
    """
    if len(views) != 1 or views[0].extras or inner_optimizers_to_save(views[0].optimizer, views[0]):
        return []
    if not all(id(parameter.tensor) in binding.index.members for parameter in views[0].params):
        return []
    pool = []
    for key, node in (wrapper.children.get(WRAPPED) or SavedNode(())).children.items():
        entry = binding.saved.first_entry(node)
        is_in_list = key.partition(".")[0] == name.partition(".")[0]
        if not is_in_list or not isinstance(entry, Optimizer) or entry.type != views[0].type or entry.keys:
            continue
        if any(slot.startswith("#") for slot in (node.children.get(STATE) or SavedNode(())).children):
            return []
        pool.append(node)
    return pool


class SlotFinder:
    """Finds slots in one saved optimizer, or in a pool of them.

    Attributes:
        slots: Those of the first optimizer.
    """

    def __init__(self, binding: Binding, optimizers: list[SavedNode], tensors: list[OptimizedTensor]) -> None:
        """`tensors` are those of the live optimizer."""
        members = [pair for tensor in tensors for pair in tensor.members]
        parameter_count = len(members)
        self._binding = binding
        self._saved = binding.saved
        self._by_path = slots_of(self._saved, optimizers[0])
        self.slots = list(self._by_path.values())
        for other in optimizers[1:]:
            self._by_path = slots_of(self._saved, other) | self._by_path
        self._by_name_in_module: dict[str, list[SavedSlot]] = {}  # By the name without its top-level key.
        for path, slot in self._by_path.items():
            if len(path) > 1:
                self._by_name_in_module.setdefault(dotted(path[1:]), []).append(slot)

        # Positions mean something only between two optimizers that have the same number of parameters.
        # The slots that this rank saved itself are preferred to those of all ranks.
        own_slots = [slot for slot in self.slots if slot.is_own]
        self._by_position: dict[int, SavedSlot] = {}
        for candidates in (own_slots, self.slots):
            by_position = {candidate.slot.position: candidate for candidate in candidates}
            if len(by_position) == len(candidates) == parameter_count:
                self._by_position = by_position
                break

        # A module may rename a parameter to what was another's name, as when it shifts its layers by one.
        offered = binding.offers.paths
        renamed = [
            position for member, position in members if member.path in offered and member.path not in self._by_path
        ]
        former = [self._by_position[position].name for position in renamed if position in self._by_position]
        has_lost_names = any(slot.name in offered for slot in self.slots)
        self._are_names_shifted = has_lost_names and not offered.issuperset(former)

        # Behind a stand-in, a framework's hooks may rename any parameter. These are the saved names that have gone.
        self._former_names: set[EntryPath] = set()
        if any(isinstance(view.module, StandIn) for view in binding.index.views()):
            self._former_names = self._by_path.keys() - {path for path, _, _ in binding.index.parameters()}

    def find(self, tensor: OptimizedTensor, member: ParameterMember, position: int) -> SavedSlot | None:
        """By name, or by `position` where either side has no name for the parameter."""
        at_position = self._by_position.get(position)
        if not tensor.named:
            # No module in the state has it, but the optimizer may have been given its name.
            matches = self._by_name_in_module.get(tensor.parameter.name or "", [])
            return matches[0] if len(matches) == 1 else at_position

        if self._are_names_shifted:
            return at_position
        if member.path in self._by_path:
            return self._by_path[member.path]
        # A tied parameter's state is under one of its names, and a pipeline stage may have only the other.
        tied_to = self._saved.tied_to(member.path)
        if tied_to is not None and tied_to in self._by_path:
            return self._by_path[tied_to]
        if at_position is None:
            return None
        if at_position.name in self._former_names:
            return at_position
        was_saved_unnamed = at_position.node.path[-1] == encode_key(position)
        offered = self._binding.offers.paths
        was_renamed_by_its_module = member.path in offered and at_position.name in offered
        return at_position if was_saved_unnamed or was_renamed_by_its_module else None
