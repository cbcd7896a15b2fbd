"""Finding the tensors that each rank must store for itself, though nothing has declared that.

A large tensor that is no parameter is **presumed** to be a replica, so that it is stored once. Before each snapshot the
ranks compare checksums of all its elements. Once they have differed, it is each rank's own for the rest of the job.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from streamckpt.engine.write.world_plan import WorldEntries
from streamckpt.format.entries import Container, Entry, Tensor
from streamckpt.format.names import EntryPath
from streamckpt.format.typed import TENSOR
from streamckpt.state.snapshot.recorder import CapturedState
from streamckpt.state.tensors.checksums import checksums_of

Checksums = tuple[tuple[EntryPath, str], ...]  # Of one rank's presumed replicas.


class Differences(NamedTuple):
    """The paths that must be captured in another way. These are as in `CaptureOptions`."""

    own: set[EntryPath]
    only_where_held: set[EntryPath]


def with_checksums(captured: CapturedState) -> CapturedState:
    """Reads the presumed replicas, and adds their checksums."""
    if not captured.presumed:
        return captured
    paths = [captured.entries[index].entry.path for index in captured.presumed]
    checksums = checksums_of([captured.sources[index].views[0] for index in captured.presumed])
    return captured._replace(checksums=tuple(zip(paths, checksums, strict=True)))


def differing_paths(checksums_by_rank: Iterable[Checksums]) -> set[EntryPath]:
    """The presumed replicas that are not equal on all the ranks that hold them."""
    first: dict[EntryPath, str] = {}
    differing = set()
    for checksums in set(checksums_by_rank):
        differing |= {path for path, checksum in checksums if first.setdefault(path, checksum) != checksum}
    return differing


def find_differences(holdings: WorldEntries, checksums_by_rank: list[Checksums]) -> Differences:
    """Compares what the ranks hold. All ranks come to the same result."""
    found = Differences(differing_paths(checksums_by_rank), set())
    if len(holdings.schemas) == 1:
        return found

    entries: dict[EntryPath, set[Entry]] = defaultdict(set)
    for schema in holdings.schemas:
        for local in schema:
            entries[local.entry.path].add(local.entry)
    composites = {path for path, described in entries.items() if any(map(_is_composite, described))}
    presumed = {path for checksums in set(checksums_by_rank) for path, _ in checksums}
    for path, described in entries.items():
        if len(described) == 1:
            continue
        if path in presumed:
            found.own.add(path)
        elif not any(isinstance(entry, Tensor) and entry.scope == "sharded" for entry in described):
            continue
        elif path in composites and _is_plain_only_where_empty(holdings, path):
            found.only_where_held.add(path)
        else:
            # A low-bit optimizer quantizes each rank's shard, or does not, by the size of that shard.
            found.own.update({path, path[:-1]} & composites)
    return found


def _is_composite(entry: Entry) -> bool:
    return isinstance(entry, Container) and entry.type == TENSOR


def _is_plain_only_where_empty(holdings: WorldEntries, path: EntryPath) -> bool:
    """Whether no rank that has a plain tensor at `path` holds any element of it."""
    rows = []  # By schema: the row of a rank's table that has the boxes of the plain tensor, or None.
    for schema in holdings.schemas:
        plain = (local for local in schema if local.entry.path == path and isinstance(local.entry, Tensor))
        rows.append(next((local.boxes for local in plain), None))
    for schema_number, table in zip(holdings.schema_of, holdings.tables, strict=True):
        row = rows[schema_number]
        if row is not None and table[row]:
            return False
    return True
