"""The limit on how many entries a state may expand to by holding the same containers again and again.

A container is stored once for each place that holds it. So `x = [x, x]`, done 30 times, takes 30 small lists in memory
and would take a billion entries.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.format.values import MAX_DEPTH
from streamckpt.state.values.container_types import SCALAR_TYPES, is_container, values_in
from streamckpt.state.values.containers import is_split

MAX_REPEATED_ENTRIES = 1_000_000


class _Counted(NamedTuple):
    """A container and its number of entries. It is kept alive, so that no other object gets its id."""

    container: Any
    entries: int


class RepetitionCheck:
    """Counts the entries of the containers that one walk meets, and looks into each container only once."""

    def __init__(self) -> None:
        self._counted: dict[int, _Counted] = {}  # By the container's id.
        self._distinct_items = 0  # In all of those, each taken once.

    def check(self, container: Any) -> None:
        """Raises if `container` expands past the limit. Call it before walking into any container.

        If one item is past the limit by itself, the error is left to that item, which the walk may exclude.
        """
        entries = self._count(container, depth=0)
        limit = MAX_REPEATED_ENTRIES + self._distinct_items
        if entries <= limit or any(self._count(item, depth=0) > limit for item in values_in(container)):
            return
        raise UnsupportedValueError(
            f"it holds the same containers so often that it would exceed {MAX_REPEATED_ENTRIES:,} entries",
            remedy="Keep each container in one place, and refer to it elsewhere by a key or an index.",
        )

    def _count(self, value: Any, depth: int) -> int:
        """How many entries lie below `value`. What is nested too deep is left for the walk to refuse."""
        if not is_container(value) or depth > MAX_DEPTH:
            return 0
        if id(value) in self._counted:
            return self._counted[id(value)].entries
        self._counted[id(value)] = _Counted(value, 0)  # In case it contains itself.
        try:
            if not is_split(value):
                return 0
        except UnsupportedValueError:
            return 0
        items = values_in(value)
        self._distinct_items += len(items)
        entries = len(items)
        for item in items:
            if type(item) not in SCALAR_TYPES:
                entries += self._count(item, depth + 1)
        self._counted[id(value)] = _Counted(value, entries)
        return entries
