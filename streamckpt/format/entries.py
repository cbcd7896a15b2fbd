"""The catalog, which lists all that a checkpoint holds and on which ranks, and the kinds of entry in it.

The saved state is a tree, and an entry describes one node of it. An entry holds no data: a tensor's elements are in the
data files, and a plain value is in meta.json or in the receipts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamckpt.base.errors import CorruptCheckpointError, LayoutError
from streamckpt.base.text import name_ranks
from streamckpt.format.boxes import MAX_CUT_DIMS, MAX_DIMS, Box, Shape, count_cut_dims, find_miscovered_element
from streamckpt.format.dtypes import ITEM_SIZE
from streamckpt.format.names import EntryPath, show_path
from streamckpt.format.pretrained import HubLayout, KeyPairs, PeftAdapter

MAX_PATH_COMPONENTS = 128  # The most components in an entry's path.
MAX_RANKS = 1 << 20
MAX_TENSOR_BYTES = 1 << 48

# A stored count or index. Decoding refuses one that is negative or does not fit in a signed 64-bit integer.
Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]

# How the ranks that hold a tensor store it.
Scope = Literal[
    "sharded",  # They hold parts of one tensor, and each element is stored once.
    "replicated",  # They hold equal copies, and each element is stored once.
    "per_rank",  # Each stores a whole copy of its own. It is the default for small tensors and plain values.
    "rank_bound",  # The same, but valid on the same world size only. The user's option `per_rank=` gives this one.
]

# What an entry is to training: a parameter with or without gradients, a module's buffer, or a generator's state.
Role = Literal["", "trainable", "frozen", "buffer", "random"]

# A set of ranks as sorted ranges [start, stop) that do not touch. Ranks 0, 1, 2 and 5 are ((0, 3), (5, 6)).
RankSet = tuple[tuple[Count, Count], ...]


class _Entry(Struct, frozen=True, omit_defaults=True, tag_field="is", kw_only=True, gc=False):
    """The fields that every kind of entry has. The kind is stored under "is", and defaults are left out."""

    path: EntryPath  # Where it lies in the state.
    ranks: Count = 0  # The ranks that hold it, as an index into Catalog.rank_sets.
    stateful: bool = False  # Whether it is what some object's state_dict() returned.


class Container(_Entry, tag="container", kw_only=True, frozen=True):
    """A mapping, a sequence, an object with fields, or a tensor taken apart. Its items are the entries below it."""

    type: str  # Such as "dict", "tuple" or "sparse_coo".
    keys: tuple[str, ...] = ()  # The path components of its items, in their order.
    detail: str | int | None = None  # The name of a defaultdict's factory, or a deque's maxlen.
    class_name: str | None = None  # Of a typed value, whose kind is then `type`. It is never imported.
    metadata: str | None = None  # Of a module's state dict: the typed JSON of what it says of its submodules, by name.


class Module(_Entry, tag="module", kw_only=True, frozen=True):
    """A torch module. Its state dict lies below it, with each key split at its dots."""

    # The typed JSON of what its state dict says of it, such as its version. If the outermost module has this, each
    # submodule that lacks it has the default.
    metadata: str | None = None
    working_dtype: str | None = None  # What it computes in, if its trained parameters are stored as float32 masters.
    # These are set for a transformers model.
    config: str | None = None  # The text of its config.json.
    generation_config: str | None = None  # The text of its generation_config.json.
    ties: KeyPairs = ()  # The (key, source key) pairs that from_pretrained ties by itself.
    code: KeyPairs = ()  # The (name, text) of each file that defines it, unless transformers does. It is never run.
    float32_beside_float16: tuple[str, ...] = ()  # The keys that it keeps in float32 when the others are float16.
    float32_beside_bfloat16: tuple[str, ...] = ()  # Likewise.
    hub_layout: HubLayout | None = None  # None if it is not known. With adapters, it is that of the resized base.
    # These are set for a model with PEFT adapters. The first three are about the active one.
    adapter_name: str | None = None  # None in format 1, whose keys leave out the embeddings.
    adapter_config: str | None = None  # The text of its adapter_config.json.
    adapter_keys: KeyPairs = ()  # The (key, key in the adapter's file) pairs.
    other_adapters: tuple[PeftAdapter, ...] = ()
    # The (key, key in the base model) pairs, if its vocabulary was resized. The original base then no longer fits.
    resized_base_keys: KeyPairs = ()
    export_problem: str | None = None  # Why from_pretrained would not open an export of either kind of model.


class Optimizer(_Entry, tag="optimizer", kw_only=True, frozen=True):
    """An optimizer. Below it lie a `Slot` for each parameter under `state`, and the settings under `param_groups`."""

    type: str  # Its class's name, or empty if that is unknown. It is compared and shown, and never imported.
    keys: tuple[str, ...] = ()  # The keys of its state dict, beyond `state` and `param_groups`.
    has_names: bool = False  # Whether its groups had `param_names`. The names themselves are not stored.


class Slot(_Entry, tag="slot", kw_only=True, frozen=True):
    """One parameter of an optimizer. The optimizer's state for it, if there is any, lies below."""

    position: Count  # The parameter's number in its rank's optimizer.
    group: Count  # The number of its parameter group in that optimizer.
    # Where that group's settings lie below `param_groups`. It differs from `group` in a `Parts` of several optimizers,
    # whose groups are all numbered in one sequence.
    settings: Count
    dtype: str  # The parameter's dtype.
    shape: Shape  # The parameter's shape.
    device: str = "cpu"  # The kind of device that the parameter was on.
    keys: tuple[str, ...] | None = None  # The keys of its state, such as "exp_avg", or None if it has no state.
    described: bool = True  # If False, dtype and shape are placeholders: an imported state dict did not tell them.


class Tensor(_Entry, tag="tensor", kw_only=True, frozen=True):
    """A tensor or a NumPy array, whose elements are in the data files."""

    dtype: str  # Torch's name for it, such as "bfloat16".
    shape: Shape  # The shape of the full tensor, however it is sharded.
    scope: Scope  # How its holders store it.
    role: Role = ""  # What it is to training, or empty if it is none of those things.
    form: Literal["tensor", "requires_grad", "parameter", "numpy"] = "tensor"  # The kind of object that it was.
    device: str = "cpu"  # The kind of device that it was on.
    sharding: Count | None = None  # An index into Catalog.shardings, or None if each holder stores its own copy.

    @property
    def shared(self) -> bool:
        """Whether it is one tensor that its holders store between them, and not a separate one on each."""
        return self.scope in ("sharded", "replicated")

    @property
    def nbytes(self) -> int:
        """The raw size of the full tensor."""
        return math.prod(self.shape) * ITEM_SIZE[self.dtype]


class Link(_Entry, tag="link", kw_only=True, frozen=True):
    """A tensor that is tied to another one. Only the other is stored."""

    target: EntryPath  # The path of the tensor that is stored.


class Value(_Entry, tag="value", kw_only=True, frozen=True):
    """A plain value. Its JSON is in each holder's receipt, and also in meta.json if it is small and equal on all."""

    scope: Literal["per_rank", "rank_bound"] = "per_rank"  # As for a tensor.
    role: Role = ""  # As for a tensor.


class Omitted(_Entry, tag="omitted", kw_only=True, frozen=True):
    """A frozen parameter that `trainable_only` left out on purpose, or a lazy one that had no values yet."""


Entry = Container | Module | Optimizer | Slot | Tensor | Link | Value | Omitted


class Shard(Struct, frozen=True, array_like=True, gc=False):
    """One box of a tensor, and the rank that stores it."""

    rank: Count
    box: Box


class Catalog(Struct, frozen=True, weakref=True):
    """The list of a checkpoint's entries, with the tables that say who holds and who stores each.

    Entries share the rows of those tables, so the catalog does not grow with entries times ranks.
    """

    entries: list[Entry]  # Other records refer to an entry by its index here.
    rank_sets: list[RankSet]  # The distinct sets of ranks that hold entries.
    shardings: list[tuple[Shard, ...]]  # The distinct ways in which a tensor is divided among its writers.

    def holders(self, entry: Entry) -> list[int]:
        """The ranks that hold the entry, in order."""
        ranks: list[int] = []
        for start, stop in self.rank_sets[entry.ranks]:
            ranks.extend(range(start, stop))
        return ranks

    def holds(self, entry: Entry, rank: int) -> bool:
        """Whether `rank` holds the entry."""
        return _is_among(rank, self.rank_sets[entry.ranks])

    def rank_sets_with(self, rank: int) -> set[int]:
        """The indices of the rank sets that `rank` is in. It holds the entries whose `ranks` is one of those."""
        return {index for index, ranks in enumerate(self.rank_sets) if _is_among(rank, ranks)}

    def first_holder(self, entry: Entry) -> int:
        """The lowest rank that holds the entry."""
        start, _ = self.rank_sets[entry.ranks][0]
        return start

    def holder_count(self, entry: Entry) -> int:
        """The number of ranks that hold the entry."""
        return sum(stop - start for start, stop in self.rank_sets[entry.ranks])

    def shards(self, entry: Tensor, holder: int) -> tuple[Shard, ...]:
        """Where the elements of `holder`'s tensor are stored. For a shared tensor, all holders get the same answer."""
        if entry.sharding is not None:
            return self.shardings[entry.sharding]
        if entry.nbytes == 0:
            return ()
        return (Shard(holder, Box.whole(entry.shape)),)

    def share_equal_parts(self) -> None:
        """Makes the equal names, dtypes and shapes of tensors and slots one object each.

        Parsing gives each entry its own, and those are half of its memory.
        """
        shared: dict[Any, Any] = {}
        share = shared.setdefault
        for number, entry in enumerate(self.entries):
            if type(entry) is Tensor or type(entry) is Slot:
                path = tuple(map(share, entry.path, entry.path))
                dtype = share(entry.dtype, entry.dtype)
                shape = share(entry.shape, entry.shape)
                self.entries[number] = replace(entry, path=path, dtype=dtype, shape=shape)

    def check(self, world_size: int) -> None:
        """Checks a catalog that was read from storage.

        Raises:
            CorruptCheckpointError: An index is out of range, or an entry is impossible.
            LayoutError: The shards of a tensor do not cover it exactly once.
        """
        for ranks in self.rank_sets:
            if not _is_valid_rank_set(ranks, world_size):
                raise CorruptCheckpointError("a set of ranks is malformed")

        # Many tensors have the same sharding and shape, and one check of the coverage serves them all.
        covered: set[tuple[int, Shape]] = set()
        for entry in self.entries:
            if not 0 < len(entry.path) <= MAX_PATH_COMPONENTS or entry.ranks >= len(self.rank_sets):
                raise CorruptCheckpointError("an entry is malformed")
            if isinstance(entry, (Tensor, Slot)) and not _is_possible_tensor(entry.dtype, entry.shape):
                raise CorruptCheckpointError(f"{show_path(entry.path)} has an impossible dtype or shape")
            if not isinstance(entry, Tensor):
                continue
            has_sharding = entry.sharding is not None
            if has_sharding != entry.shared:
                raise _invalid_sharding(entry)
            if entry.sharding is not None and (entry.sharding, entry.shape) not in covered:
                self._check_sharding(entry, entry.sharding, world_size)
                covered.add((entry.sharding, entry.shape))

    def _check_sharding(self, entry: Tensor, sharding: int, world_size: int) -> None:
        """Raises unless that sharding exists, names only ranks that exist, and covers the tensor exactly once."""
        if sharding >= len(self.shardings):
            raise _invalid_sharding(entry)
        shards = self.shardings[sharding]
        if any(shard.rank >= world_size for shard in shards):
            raise _invalid_sharding(entry)
        check_coverage(entry, shards)


def _is_among(rank: int, ranks: RankSet) -> bool:
    return any(start <= rank < stop for start, stop in ranks)


def _invalid_sharding(entry: Tensor) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{show_path(entry.path)} has no valid sharding")


def _is_valid_rank_set(ranks: RankSet, world_size: int) -> bool:
    """Whether it is not empty, its ranges are in order and apart, and all of its ranks exist."""
    if not ranks:
        return False
    edges: list[int] = []
    for start, stop in ranks:
        edges += (start, stop)
    strictly_ascending = edges == sorted(set(edges))
    return strictly_ascending and edges[-1] <= world_size


@functools.lru_cache(maxsize=1024)  # Many tensors have the same dtype and shape.
def _is_possible_tensor(dtype: str, shape: Shape) -> bool:
    """Whether the dtype is known, and the shape is within the format's limits."""
    if dtype not in ITEM_SIZE or len(shape) > MAX_DIMS:
        return False
    if any(extent < 0 for extent in shape):
        return False
    # An empty dimension counts as 1, so that it cannot hide absurd lengths in the others.
    elements = math.prod(extent or 1 for extent in shape)
    return elements * ITEM_SIZE[dtype] <= MAX_TENSOR_BYTES


def check_coverage(entry: Tensor, shards: tuple[Shard, ...]) -> None:
    """Raises `LayoutError` unless the shards cover each element of the tensor exactly once."""
    name = show_path(entry.path)
    for shard in shards:
        if not shard.box.lies_in(entry.shape):
            raise LayoutError(f"{name}: the shard of rank {shard.rank} lies outside the shape {entry.shape}.")
        if count_cut_dims(shard.box, entry.shape) > MAX_CUT_DIMS:
            raise LayoutError(f"{name} is cut along more than {MAX_CUT_DIMS} dimensions on rank {shard.rank}.")
    miscovered = find_miscovered_element(entry.shape, (shard.box for shard in shards))
    if miscovered is not None:
        raise _coverage_error(entry, shards, miscovered)


def _coverage_error(entry: Tensor, shards: tuple[Shard, ...], flaw: Shape) -> LayoutError:
    """The error for the element at index `flaw`, which either several shards hold or none does."""
    name = show_path(entry.path)
    element = Box(offset=flaw, size=(1,) * len(flaw))
    holders = {shard.rank for shard in shards if shard.box.intersect(element) is not None}
    if holders:
        return LayoutError(
            f"{name}: the shards of {name_ranks(holders)} overlap at element {flaw} without being the same shard.",
            remedy="Correct their layouts, so that any two are either equal or disjoint.",
        )
    writers = {shard.rank for shard in shards}
    subject = f"the shards of {name_ranks(writers)}" if writers else "empty shards"
    return LayoutError(
        f"{name}: {subject} leave a gap at element {flaw} of {entry.shape}.",
        remedy="Save from every rank that holds a part, and check their layouts.",
    )


def rank_set(ranks: Iterable[int]) -> RankSet:
    """The given ranks as sorted ranges, with neighbours merged."""
    ranges: list[tuple[int, int]] = []
    for rank in sorted(ranks):
        extends_last_range = ranges and ranges[-1][1] == rank
        if extends_last_range:
            start, _ = ranges[-1]
            ranges[-1] = (start, rank + 1)
        else:
            ranges.append((rank, rank + 1))
    return tuple(ranges)
