"""The part of a plan that is the same on all ranks: the catalog, and which rank writes each replica.

Every rank derives it by itself from the same input, so all of it must be deterministic. Training waits for it, with
thousands of entries on thousands of ranks. So nothing here loops over entries times ranks:

- A **schema** is a list of entries. Ranks with different shards of the same tensors have the same schema, and there
  are only a few distinct ones.
- A rank's **table** has the boxes that it holds, with one **row** for all tensors that are sharded alike. Work that
  involves all ranks is done once for a row, and not for each tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from streamckpt.base.errors import ReplicaMismatchError
from streamckpt.format.boxes import Box
from streamckpt.format.entries import Catalog, Entry, Link, RankSet, Shard, Slot, Tensor, check_coverage, rank_set
from streamckpt.format.names import EntryPath, show_path

# Replicas with fewer bytes all go to their lowest holder, so that a reader finds them in one chunk.
TINY_BYTES = 4096

Boxes = tuple[Box, ...]

# Where an entry occurs: a (schema, row) pair for each schema that has it. These are plain tuples, for speed.
_Occurrences = list[tuple[int, int]]


class LocalEntry(Struct, frozen=True, array_like=True, gc=False):
    """An entry as one rank sees it. Ranks with different shards of the same tensors still have equal lists of these.

    Attributes:
        entry: The entry, without its holders and its sharding, which only the catalog has.
        boxes: For a tensor, the row of the rank's table that has its boxes. For any other entry, -1.
        declared_ranks: On how many ranks its sharding is declared. If more ranks hold it, their replicas are compared.
    """

    entry: Entry
    boxes: int = -1
    declared_ranks: int = 1


class WorldEntries(NamedTuple):
    """What all ranks hold, which is the input of a plan.

    Attributes:
        schemas: The distinct lists of entries, in the order of the first rank that has each.
        schema_of: By rank, the index of its schema.
        tables: By rank, its table of boxes.
    """

    schemas: Sequence[list[LocalEntry]]
    schema_of: Sequence[int]
    tables: Sequence[list[Boxes]]


class Replicas:
    """The holders of a tensor, grouped by the boxes that they hold. One rank of each group writes those boxes.

    Tensors that have the same shape and are sharded alike share one of these.

    Attributes:
        groups: The ranks that hold each tuple of boxes, ascending. A rank that holds no box is in no group.
        holder_count: How many ranks hold the tensor, with or without a box of it.
    """

    def __init__(self, boxes_by_rank: dict[int, Boxes]) -> None:
        self.groups: dict[Boxes, list[int]] = defaultdict(list)
        for rank, boxes in sorted(boxes_by_rank.items()):
            if boxes:
                self.groups[boxes].append(rank)
        self.holder_count = len(boxes_by_rank)

    def shards(self, turn: int) -> tuple[Shard, ...]:
        """The sharding in which the rank at index `turn` of each group writes. A shorter group wraps around."""
        shards = []
        for boxes, ranks in self.groups.items():
            writer = ranks[turn % len(ranks)]
            for box in boxes:
                shards.append(Shard(writer, box))
        return tuple(shards)


class WorldPlan(NamedTuple):
    """The part of a plan that is the same on all ranks.

    Attributes:
        holdings: What it was made from.
        catalog: The checkpoint's catalog.
        replicas: The holders of each sharded or replicated tensor, by its index in the catalog.
        indices: By schema, the catalog's index of each of its entries.
    """

    holdings: WorldEntries
    catalog: Catalog
    replicas: dict[int, Replicas]
    indices: list[list[int]]


def plan_world(holdings: WorldEntries) -> WorldPlan:
    """Makes the catalog. Raises if the ranks disagree about a tensor, or if its shards do not cover it exactly once."""
    ranks_by_schema = _ranks_by_schema(holdings)
    occurrences = _find_occurrences(holdings)  # Its order is that of the catalog.
    moved = _on_common_devices(occurrences) if len(holdings.schemas) > 1 else {}
    if moved:
        holdings = _with_entries_replaced(holdings, moved)
        occurrences = _find_occurrences(holdings)
    _refuse_conflicts(occurrences, ranks_by_schema)
    replicas = _find_replicas(occurrences, ranks_by_schema, holdings.tables)
    entries, rank_sets = _with_holders(occurrences, ranks_by_schema)
    entries, shardings = _with_writers(entries, replicas, world_size=len(holdings.schema_of))

    index_of = {entry: index for index, entry in enumerate(occurrences)}
    indices = [[index_of[local.entry] for local in schema] for schema in holdings.schemas]
    catalog = Catalog(entries=entries, rank_sets=rank_sets, shardings=shardings)
    return WorldPlan(holdings=holdings, catalog=catalog, replicas=replicas, indices=indices)


def _ranks_by_schema(holdings: WorldEntries) -> list[list[int]]:
    ranks: list[list[int]] = [[] for _ in holdings.schemas]
    for rank, schema in enumerate(holdings.schema_of):
        ranks[schema].append(rank)
    return ranks


def _find_occurrences(holdings: WorldEntries) -> dict[Entry, _Occurrences]:
    """Each distinct entry, in the order in which it first appears, and where it occurs."""
    occurrences: dict[Entry, _Occurrences] = defaultdict(list)
    for schema, local_entries in enumerate(holdings.schemas):
        for local in local_entries:
            occurrences[local.entry].append((schema, local.boxes))
    return occurrences


def _on_common_devices(occurrences: dict[Entry, _Occurrences]) -> dict[Entry, Entry]:
    """For each shard or slot that is on another kind of device than its first holder's, its entry with that device.

    Ranks may offload different shards to the host. An entry has one device, which only says where new tensors go.
    """
    first_devices: dict[EntryPath, str] = {}
    moved: dict[Entry, Entry] = {}
    for entry in occurrences:
        if isinstance(entry, Slot) or (isinstance(entry, Tensor) and entry.scope == "sharded"):
            device = first_devices.setdefault(entry.path, entry.device)
            if device != entry.device:
                moved[entry] = replace(entry, device=device)
    return moved


def _with_entries_replaced(holdings: WorldEntries, replacements: dict[Entry, Entry]) -> WorldEntries:
    schemas = [
        [replace(local, entry=replacements.get(local.entry, local.entry)) for local in schema]
        for schema in holdings.schemas
    ]
    return holdings._replace(schemas=schemas)


def _refuse_conflicts(occurrences: dict[Entry, _Occurrences], ranks_by_schema: list[list[int]]) -> None:
    """Raises if one path is a tensor that is stored once on some ranks, and something else on others.

    Per-rank entries may differ in type and shape between ranks.
    """

    def describe_on_first_rank(entry: Entry) -> str:
        schema, _ = occurrences[entry][0]
        return f"{_describe(entry)} on rank {ranks_by_schema[schema][0]}"

    first_by_path: dict[EntryPath, Entry] = {}
    for entry in occurrences:
        first = first_by_path.setdefault(entry.path, entry)
        if first is not entry and (_is_shared_tensor(entry) or _is_shared_tensor(first)):
            raise ReplicaMismatchError(
                f"{show_path(entry.path)} is {describe_on_first_rank(first)} but {describe_on_first_rank(entry)}.",
                remedy="Declare its sharding with layouts={...}, or list it in per_rank=[...].",
            )


def _is_shared_tensor(entry: Entry) -> bool:
    return isinstance(entry, Tensor) and entry.shared


def _describe(entry: Entry) -> str:
    """What an entry is, for a message: "a replicated trainable cpu float32 (3, 4)" or "a value"."""
    if isinstance(entry, Tensor):
        words = ["a", entry.scope, entry.role, entry.device, entry.dtype, str(entry.shape)]
        return " ".join(word for word in words if word)
    if isinstance(entry, Link):
        return f"tied to {show_path(entry.target)}"
    return f"a {type(entry).__name__.lower()}"


def _find_replicas(
    occurrences: dict[Entry, _Occurrences], ranks_by_schema: list[list[int]], tables: Sequence[list[Boxes]]
) -> dict[int, Replicas]:
    """Groups the holders of each sharded or replicated tensor, and checks that their boxes cover it exactly once."""
    by_geometry: dict[object, Replicas] = {}
    by_index = {}
    for index, (entry, places) in enumerate(occurrences.items()):
        if not (isinstance(entry, Tensor) and entry.shared):
            continue
        geometry = (entry.shape, *places)
        if geometry not in by_geometry:
            boxes_by_rank = {}
            for schema, row in places:
                for rank in ranks_by_schema[schema]:
                    boxes_by_rank[rank] = tables[rank][row]
            by_geometry[geometry] = Replicas(boxes_by_rank)
            check_coverage(entry, by_geometry[geometry].shards(turn=0))
        by_index[index] = by_geometry[geometry]
    return by_index


def _with_holders(
    occurrences: dict[Entry, _Occurrences], ranks_by_schema: list[list[int]]
) -> tuple[list[Entry], list[RankSet]]:
    """The entries with their `ranks` filled in, and the distinct sets of ranks that those refer to."""
    entries: list[Entry] = []
    rank_sets: list[RankSet] = []
    set_numbers: dict[tuple[int, ...], int] = {}  # By the schemas that have an entry.
    for entry, places in occurrences.items():
        schemas = tuple(schema for schema, _ in places)
        if schemas not in set_numbers:
            set_numbers[schemas] = len(rank_sets)
            rank_sets.append(rank_set(rank for schema in schemas for rank in ranks_by_schema[schema]))
        entries.append(replace(entry, ranks=set_numbers[schemas]))
    return entries, rank_sets


def _with_writers(
    entries: list[Entry], replicas: dict[int, Replicas], world_size: int
) -> tuple[list[Entry], list[tuple[Shard, ...]]]:
    """The entries with their `sharding` filled in, and the distinct shardings that those refer to.

    The largest tensors are assigned first, each to the replica that has the fewest bytes to write so far. Only a
    tensor's first group of replicas is weighed. The chosen rank's index in that group is the `turn`, which picks the
    writer in the other groups too.
    """
    assigned = list(entries)
    sharding_numbers: dict[tuple[Shard, ...], int] = {}
    numbers_by_turn: dict[tuple[Replicas, int], int] = {}  # A cache, since building a sharding visits every rank.
    bytes_by_rank = [0] * world_size
    tensors = {index: entry for index, entry in enumerate(entries) if isinstance(entry, Tensor) and entry.shared}
    for index, entry in sorted(tensors.items(), key=lambda item: -item[1].nbytes):
        holders = replicas[index]
        turn = 0
        if holders.groups and entry.nbytes >= TINY_BYTES:
            first_group = next(iter(holders.groups.values()))
            writer = min(first_group, key=bytes_by_rank.__getitem__)
            turn = first_group.index(writer)
            bytes_by_rank[writer] += entry.nbytes // len(holders.groups)
        number = numbers_by_turn.get((holders, turn))
        if number is None:
            number = sharding_numbers.setdefault(holders.shards(turn), len(sharding_numbers))
            numbers_by_turn[holders, turn] = number
        assigned[index] = replace(entry, sharding=number)
    return assigned, list(sharding_numbers)
