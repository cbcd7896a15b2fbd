"""The output format "streamckpt": the checkpoint that one rank would have saved of the whole, unsharded state."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Raw
from msgspec.structs import replace

from streamckpt.base.errors import warn
from streamckpt.convert.exporters.joined_module import joined_module
from streamckpt.convert.exporters.source import ExportSource
from streamckpt.engine.read.whole_tensors import WholeTensor
from streamckpt.engine.write.plan import SavePlan, make_plan
from streamckpt.engine.write.single_process import write_checkpoint
from streamckpt.engine.write.world_plan import Boxes, LocalEntry, WorldEntries
from streamckpt.format.boxes import Box
from streamckpt.format.entries import Container, Entry, Link, Module, Optimizer, Tensor, Value
from streamckpt.format.names import DATA_POSITION_KEY, RANDOM_STATE_KEY, EntryPath, encode_key
from streamckpt.state.adapters.optimizer import GROUPS, STATE
from streamckpt.state.restore.diagnostics import warn_about
from streamckpt.state.restore.saved_optimizer import SavedSlot, plain_groups
from streamckpt.state.restore.saved_tree import AllowedHolders, SavedNode
from streamckpt.state.restore.source import SavedCopy
from streamckpt.storage import Storage

_NO_BOXES = -1  # What a `LocalEntry` has if it is no tensor.


def write(source: ExportSource, out: Storage, overwrite: bool) -> None:
    """Writes the checkpoint into the run `out`, a window of bytes at a time."""
    head = source.reader.head
    joined = _JoinedEntries(source)
    for key, node in source.saved.root.children.items():
        if key == DATA_POSITION_KEY and head.world_size > 1:
            warn("The position in the data is left out: each rank had its own.")
        else:
            joined.add((key,), node, None)
    warn_about(source.ledger.findings)

    entries = list(joined.entries.values())
    plan = _plan_for_one_rank(entries)
    tensors = [joined.tensors[entries[copy.source].path] for copy in plan.copies]  # In the order of the stream.
    values = {number: joined.values[entry.path] for number, entry in enumerate(entries) if isinstance(entry, Value)}
    source.progress.begin(plan.size)
    stream = source.concatenate(tensors)
    runtime = source.runtime
    step = head.attempt.step
    runtime.run(write_checkpoint(out, runtime.pool, stream, plan, values, step, head.metrics, overwrite=overwrite))


def _plan_for_one_rank(entries: list[Entry]) -> SavePlan:
    """The plan of a rank that holds each of `entries` whole."""
    box_table: dict[Boxes, int] = {}
    local_entries = []
    for entry in entries:
        index = _NO_BOXES
        if isinstance(entry, Tensor):
            boxes = (Box.whole(entry.shape),) if entry.nbytes else ()
            index = box_table.setdefault(boxes, len(box_table))
        local_entries.append(LocalEntry(entry, index))
    return make_plan(WorldEntries([local_entries], [0], [list(box_table)]), 0)


class _JoinedEntries:
    """The selected entries of all ranks, as one rank would have held them.

    Each `add` method takes a saved node with all below it, and returns whether `only` selects any of that.
    """

    def __init__(self, source: ExportSource) -> None:
        self.entries: dict[EntryPath, Entry] = {}  # A parent comes before its children.
        self.tensors: dict[EntryPath, WholeTensor] = {}
        self.values: dict[EntryPath, Raw] = {}
        self._source = source
        self._saved = source.saved
        self._first_paths: dict[tuple[int, int], EntryPath] = {}  # By entry number and holder. Later names are links.

    def add(self, path: EntryPath, node: SavedNode, holders: AllowedHolders) -> bool:
        copy = self._saved.choose_copy(node, holders)
        if node.entries and copy is None:
            return False
        is_selected = self._source.options.selects(path)

        if copy is None or isinstance(copy.entry, Container | Module | Optimizer):
            has_selected_contents = self._add_branch(path, node, copy, holders)
            if not has_selected_contents and not is_selected:
                self.entries.pop(path, None)
            return has_selected_contents or is_selected

        # Random state is rank 0's, without the warning that `admit` would give.
        if is_selected and (path[0] == RANDOM_STATE_KEY or self._source.ledger.admit(path, copy)):
            self._add_leaf(path, node, copy)
        selected_keys = self._add_children(path, node.children, holders)
        return is_selected or bool(selected_keys)

    def _add_children(
        self, path: EntryPath, children: Mapping[str, SavedNode], holders: AllowedHolders
    ) -> tuple[str, ...]:
        """Returns the keys of those that are selected."""
        return tuple(key for key, child in children.items() if self.add((*path, key), child, holders))

    def _add_branch(self, path: EntryPath, node: SavedNode, copy: SavedCopy | None, holders: AllowedHolders) -> bool:
        """Adds a container, a module, an optimizer, or a prefix that has no entry."""
        children = node.children
        has_selected_parameters = False
        if copy is not None:
            self.entries[path] = replace(joined_module(self._saved, node) or copy.entry, path=path, ranks=0)
            if isinstance(copy.entry, Optimizer):
                has_selected_parameters = self._add_parameter_groups(path, node)
                children = {key: child for key, child in children.items() if key not in (STATE, GROUPS)}
            elif isinstance(copy.entry, Container) and self._saved.is_separate_on_each_rank(node, copy):
                self._source.ledger.admit(path, copy)  # It notes that the lowest rank's copy is taken.
                holders = frozenset([copy.holder])

        selected_keys = self._add_children(path, children, holders)
        entry = self.entries.get(path)
        if isinstance(entry, Container):
            self.entries[path] = replace(entry, keys=selected_keys)
        return has_selected_parameters or bool(selected_keys)

    def _add_parameter_groups(self, path: EntryPath, optimizer: SavedNode) -> bool:
        """Adds an optimizer's parameters and settings, numbered as in one optimizer over the whole model."""
        position = 0
        is_any_selected = False
        for group_number, group in enumerate(plain_groups(self._saved, optimizer)):
            for saved_slot in group.members:
                is_any_selected |= self._add_parameter(saved_slot, group_number, position)
                position += 1
            settings = optimizer.find((GROUPS, encode_key(group.settings_number)))
            if settings is not None:
                is_any_selected |= self.add((*path, GROUPS, encode_key(group_number)), settings, group.holders)
        return is_any_selected

    def _add_parameter(self, saved_slot: SavedSlot, group_number: int, position: int) -> bool:
        path = saved_slot.node.path
        slot = saved_slot.slot
        self.entries[path] = slot  # A placeholder, so that the slot comes before its state in `entries`.
        selected_keys = self._add_children(path, saved_slot.node.children, None)
        if not selected_keys and not self._source.options.selects(path):
            del self.entries[path]
            return False
        # A tensor of the parameter's state, made only to ask what dtype the parameter has in the output.
        parameter = Tensor(path=(*slot.path, ""), dtype=slot.dtype, shape=slot.shape, scope="replicated")
        self.entries[path] = replace(
            slot,
            path=path,
            ranks=0,
            position=position,
            group=group_number,
            settings=group_number,
            dtype=self._source.dtype_of(parameter),
            keys=selected_keys or slot.keys,
        )
        return True

    def _add_leaf(self, path: EntryPath, node: SavedNode, copy: SavedCopy) -> None:
        stateful = any(entry.stateful for entry in self._saved.entries_of(node))
        entry: Entry = replace(copy.entry, path=path, ranks=0, stateful=stateful)
        if isinstance(entry, Value):
            self.values[path] = self._source.runtime.run(self._source.reader.value(copy.number, copy.holder))
        elif isinstance(entry, Tensor):
            first_path = self._first_paths.setdefault((copy.number, copy.holder), path)
            if first_path == path:
                self.tensors[path] = self._source.whole_tensor(copy)
                scope = "replicated" if entry.shared else entry.scope
                entry = replace(entry, dtype=self.tensors[path].dtype, scope=scope, sharding=None)
            else:
                entry = Link(path=path, target=first_path, stateful=stateful)
        self.entries[path] = entry
