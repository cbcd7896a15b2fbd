"""The saved entries as a tree of names, and the choice of which rank's copy of each a restore takes."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from streamckpt.base.errors import CorruptCheckpointError, UsageError
from streamckpt.base.text import list_some, printable
from streamckpt.engine.run.metadata_io import DAMAGE_ADVICE, META
from streamckpt.format.entries import Container, Entry, Link, Module, Optimizer, Tensor, Value
from streamckpt.format.names import (
    INTERNAL_KEYS,
    ONCE_STORED_WRAPPER,
    EntryPath,
    current_name,
    current_path,
    dotted,
    encode_key,
    show_path,
    starts_with,
)
from streamckpt.state.adapters.optimizer import STATE
from streamckpt.state.restore.source import RestoreSource, SavedCopy
from streamckpt.state.values.value_types import VALUE_CODEC

# The saving ranks whose copies may be chosen. None allows all of them.
AllowedHolders = frozenset[int] | None
Rename = Mapping[str, str] | None

_NO_CHILDREN: Mapping[str, Any] = MappingProxyType({})  # Most nodes are leaves, which share this.


class SavedNode:
    """One name in the tree.

    It has several entries if ranks described it differently, and none if it only leads to others, as a submodule does.
    """

    __slots__ = ("children", "entries", "path")

    def __init__(self, path: EntryPath) -> None:
        self.path = path  # After renaming.
        self.entries: tuple[int, ...] = ()  # Indices into the catalog.
        self.children: Mapping[str, SavedNode] = _NO_CHILDREN

    def add_child(self, path: EntryPath) -> SavedNode:
        """Adds and returns the node for `path`, which is one component longer than this node's."""
        if not isinstance(self.children, dict):
            self.children = {}
        child = SavedNode(path)
        self.children[path[-1]] = child
        return child

    def share(self, path: EntryPath) -> EntryPath:
        """The node's own path if `path` equals it, and else `path`. A restore then keeps one tuple in place of two."""
        return self.path if path == self.path else path

    def walk(self) -> Iterator[SavedNode]:
        """This node and all below it, each before its children."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            if node.children:
                pending += reversed(list(node.children.values()))

    def path_of_key(self, key: Any) -> EntryPath:
        """The path below this node that a live key stands for. A key with dots may lead into a saved module."""
        encoded = encode_key(key, VALUE_CODEC)
        if encoded in self.children or not isinstance(key, str):
            return (encoded,)
        return current_path(tuple(encoded.split(".")))

    def find(self, path: EntryPath) -> SavedNode | None:
        """The node at `path` below this one."""
        node = self
        for part in path:
            if part not in node.children:
                return None
            node = node.children[part]
        return node


def check_rename(rename: Rename) -> None:
    if rename is None:
        return
    if not isinstance(rename, Mapping) or not all(isinstance(name, str) for name in (*rename, *rename.values())):
        raise UsageError(f"rename must map saved prefixes to new ones, such as {{'model': 'net'}}, got {rename!r:.80}.")


class _Renamer:
    """Applies `rename=` to saved paths, and remembers which of its prefixes have matched none."""

    def __init__(self, rename: Mapping[str, str], entries: list[Entry]) -> None:
        self._new_prefixes = {
            current_name(old.rstrip(".")): current_name(new.strip(".")) for old, new in rename.items()
        }
        self._optimizer_states = [(*entry.path, STATE) for entry in entries if isinstance(entry, Optimizer)]
        self.unused = set(self._new_prefixes)

    def apply(self, path: EntryPath) -> EntryPath:
        for state_path in self._optimizer_states:
            if starts_with(path, state_path) and len(path) > len(state_path):
                # An optimizer's state is named after its parameters, so it is renamed with them.
                parameter_path = self._replace_prefix(path[len(state_path) :])
                return self._replace_prefix((*state_path, *parameter_path))
        if path[0] in INTERNAL_KEYS:
            return path
        return self._replace_prefix(path)

    def _replace_prefix(self, path: EntryPath) -> EntryPath:
        """Replaces the longest prefix that has a new name."""
        for length in range(len(path), -1, -1):
            old = current_name(dotted(path[:length]))
            if old in self._new_prefixes:
                self.unused.discard(old)
                new = [encode_key(part) for part in self._new_prefixes[old].split(".") if part]
                return (*new, *path[length:])
        return path


class SavedTree:
    """The entries of a source under their renamed paths, as seen by one restoring rank.

    Attributes:
        rank: The saving rank whose copies count as the restoring rank's own. None if no rank's do, as on another
            world size.
    """

    def __init__(self, source: RestoreSource, rank: int | None, rename: Rename) -> None:
        self.source = source
        self.catalog = source.catalog
        self.rank = rank
        self.root = SavedNode(())
        self._last_parent = self.root
        self._own_rank_sets = set() if rank is None else self.catalog.rank_sets_with(rank)
        # A link names its target by the path that was saved, which may have been renamed since.
        self._link_targets: dict[EntryPath, SavedNode] = {}

        linked_paths = {entry.target for entry in self.catalog.entries if type(entry) is Link}
        renamer = _Renamer(rename, self.catalog.entries) if rename else None
        # A dict of the user's own may have any key.
        is_users_key = any(
            type(each) is Container and ONCE_STORED_WRAPPER in each.keys for each in self.catalog.entries
        )
        for number, entry in enumerate(self.catalog.entries):
            path = entry.path if is_users_key else current_path(entry.path)
            node = self._insert(number, entry, renamer.apply(path) if renamer else path)
            if entry.path in linked_paths:
                self._link_targets[entry.path] = node
        if renamer and renamer.unused:
            unused = list_some(sorted(map(printable, renamer.unused)))
            raise UsageError(
                f"rename names {unused}, but no saved entry begins with that.", remedy=self.list_top_level()
            )

    def _insert(self, number: int, entry: Entry, path: EntryPath) -> SavedNode:
        node = self._node_at(path)
        earlier = self.first_entry(node)
        if earlier is not None and earlier.path != entry.path:
            if isinstance(earlier, Tensor | Link | Value) or isinstance(entry, Tensor | Link | Value):
                raise UsageError(
                    f"rename gives {show_path(earlier.path)} and {show_path(entry.path)} the same name.",
                    remedy="Rename one away.",
                )
            node.entries = ()  # Two that only hold others now share a name, and the later one takes it.
        node.entries += (number,)
        return node

    def _node_at(self, path: EntryPath) -> SavedNode:
        """The node at `path`, which is added if there is none, with those above it."""
        if not path:
            return self.root
        if self._last_parent.path != path[:-1]:  # Most entries follow one of their siblings.
            self._last_parent = self._node_at(path[:-1])
        return self._last_parent.children.get(path[-1]) or self._last_parent.add_child(path)

    def as_seen_by_no_rank(self) -> SavedTree:
        """The same tree, for a rank that has no copies of its own."""
        other = copy.copy(self)
        other.rank = None
        other._own_rank_sets = set()
        return other

    def list_top_level(self) -> str:
        """A sentence that lists the names at the top of the tree."""
        names = [show_path((name,)) for name in self.root.children if name not in INTERNAL_KEYS]
        return f"The checkpoint has: {list_some(names)}."

    def is_own(self, entry: Entry) -> bool:
        """Whether the restoring rank saved a copy of this entry itself."""
        return entry.ranks in self._own_rank_sets

    def has_own_copy(self, node: SavedNode) -> bool:
        """Whether the restoring rank saved anything under this name itself."""
        return self._own_number(node) is not None

    def _own_number(self, node: SavedNode) -> int | None:
        for number in node.entries:
            if self.catalog.entries[number].ranks in self._own_rank_sets:
                return number
        return None

    def entries_of(self, node: SavedNode) -> list[Entry]:
        return [self.catalog.entries[number] for number in node.entries]

    def is_state_dict(self, node: SavedNode) -> bool:
        """Whether any rank saved what some object's `state_dict()` returned under this name."""
        for number in node.entries:  # noqa: SIM110 (A generator would take several times as long, for every entry.)
            if self.catalog.entries[number].stateful:
                return True
        return False

    def first_entry(self, node: SavedNode | None) -> Entry | None:
        """The node's entry, to tell its kind by. If ranks saved different ones under its name, it is the first."""
        if node is None or not node.entries:
            return None
        return self.catalog.entries[node.entries[0]]

    def choose_copy(self, node: SavedNode, allowed: AllowedHolders = None) -> SavedCopy | None:
        """This rank's own copy if it has one, or else the lowest rank's. A tied name gives its target's copy."""
        chosen = self._own_copy(node, allowed) or self._lowest_copy(node, allowed)
        if chosen is not None and type(chosen.entry) is Link:
            target = self._linked_copy(chosen.entry, allowed)
            return SavedCopy(
                target.number, target.entry, target.holder, target.is_own, target.differs or chosen.differs
            )
        return chosen

    def _own_copy(self, node: SavedNode, allowed: AllowedHolders) -> SavedCopy | None:
        if self.rank is None or (allowed is not None and self.rank not in allowed):
            return None
        number = self._own_number(node)
        if number is None:
            return None
        return SavedCopy(number, self.catalog.entries[number], self.rank, is_own=True, differs=False)

    def _lowest_copy(self, node: SavedNode, allowed: AllowedHolders) -> SavedCopy | None:
        candidates: list[tuple[int, int]] = []  # Each is a holder and an entry's number.
        for number in node.entries:
            entry = self.catalog.entries[number]
            if allowed is None:
                candidates.append((self.catalog.first_holder(entry), number))
            else:
                candidates += [(holder, number) for holder in self.catalog.holders(entry) if holder in allowed]
        if not candidates:
            return None

        holder, number = min(candidates)
        differs = any(other != number for _, other in candidates)
        if not differs and self.source.holders_differ(number):
            # The allowed holders may agree among themselves, though not all holders do.
            holders = [candidate for candidate, _ in candidates]
            differs = allowed is None or len(self.source.distinct_copies(number, holders)) > 1
        return SavedCopy(number, self.catalog.entries[number], holder, is_own=False, differs=differs)

    def _linked_copy(self, link: Link, allowed: AllowedHolders) -> SavedCopy:
        tensors = SavedNode(())
        target = self._link_targets.get(link.target)
        if target is not None:
            entries = self.catalog.entries
            tensors.entries = tuple(number for number in target.entries if isinstance(entries[number], Tensor))
        chosen = self.choose_copy(tensors, allowed)
        if chosen is None:
            path = f"{self.source.name}/{META}"
            reason = f"{path} is damaged: {show_path(link.path)} is tied to no tensor."
            raise CorruptCheckpointError(reason, path=path, remedy=DAMAGE_ADVICE)
        return chosen

    def is_separate_on_each_rank(self, node: SavedNode, chosen: SavedCopy) -> bool:
        """Whether a container that differs between ranks is a separate value on each, and not a share of one whole.

        Ranks hold shares of modules, of optimizers and of the tensors that are stored once, as pipeline stages and
        experts do. A container with any of those in it is joined from all ranks. For a rank's own copy this is False.
        """
        if not chosen.differs:
            return False
        for below in node.walk():
            for entry in self.entries_of(below):
                if isinstance(entry, Link):
                    entry = self._linked_copy(entry, None).entry
                if isinstance(entry, Module | Optimizer) or (isinstance(entry, Tensor) and entry.shared):
                    return False
        return True

    def tied_to(self, path: EntryPath) -> EntryPath | None:
        """The name that the tensor at `path` is stored under, if it is tied to another."""
        entry = self.first_entry(self.root.find(path))
        if not isinstance(entry, Link) or entry.target not in self._link_targets:
            return None
        return self._link_targets[entry.target].path

    def signature(self, node: SavedNode, allowed: AllowedHolders) -> Hashable:
        """A value that is equal for two nodes only if the same names and contents lie below them."""
        parts = []
        for below in node.walk():
            chosen = self.choose_copy(below, allowed)
            if chosen is None:
                continue
            contents: set[object] = set()
            if isinstance(chosen.entry, Value | Tensor):
                contents = self.source.distinct_copies(chosen.number, [chosen.holder])
            parts.append((below.path[len(node.path) :], *contents))
        return frozenset(parts)
