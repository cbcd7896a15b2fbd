"""Finding the entries that differ between two checkpoints, whatever the sharding of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from streamckpt.base.progress import Progress
from streamckpt.engine.host.runtime import Runtime
from streamckpt.engine.read.reader import CheckpointReader
from streamckpt.engine.read.tensor_distance import TensorDistance
from streamckpt.engine.read.whole_tensors import TensorConcatenation, WholeTensor, hash_tensors
from streamckpt.format.dtypes import ITEM_SIZE
from streamckpt.format.entries import Container, Entry, Link, Module, Optimizer, Slot, Tensor, Value
from streamckpt.format.names import EntryPath, Patterns

T = TypeVar("T")

_ELEMENTS_AT_ONCE = 1 << 17  # Each becomes a few float64 while it is measured.


class Side(NamedTuple):
    """One of the two checkpoints, and the runtime that reads it."""

    runtime: Runtime
    reader: CheckpointReader


class Difference(NamedTuple):
    """How one name differs between two checkpoints."""

    change: str  # "added", "removed" or "changed".
    detail: str
    distance: TensorDistance | None = None  # For tensors of one dtype and shape.
    first_value: bytes | None = None  # For a plain value, its stored JSON on each side that has one.
    second_value: bytes | None = None


class Comparison(NamedTuple):
    """The result of comparing two checkpoints."""

    compared: int  # How many names either has.
    differences: dict[EntryPath, Difference]


class _Copy(NamedTuple):
    """One rank's copy of one entry."""

    holder: int
    entry: int  # Its index in the catalog.


class _StoredValue(NamedTuple):
    """A plain value, as its stored JSON."""

    json: bytes


class _Content(NamedTuple):
    """What a checkpoint holds under one name. Each field has one item if all holders agree, and else one for each."""

    kinds: tuple[str, ...]
    values: tuple[object, ...]  # A tensor's hash, a `_StoredValue` or a module's config.


class _TensorPair(NamedTuple):
    """Two tensors of one name, dtype and shape."""

    path: EntryPath
    first: WholeTensor
    second: WholeTensor


_CopiesByPath = dict[EntryPath, list[_Copy]]


def kind_of(entry: Entry) -> str:
    """A few words for what an entry is, such as `float32 [4, 4]` or `dict`."""
    if isinstance(entry, Tensor):
        return f"{entry.dtype} {list(entry.shape)}"
    if isinstance(entry, Container):
        return entry.class_name or entry.type
    if isinstance(entry, Optimizer):
        return entry.type
    return type(entry).__name__.lower()


def compare(first: Side, second: Side, only: Patterns, progress: Progress) -> Comparison:
    """Finds how `second` differs from `first`, at the names that `only` matches or at all. It reads every such tensor.

    Most names have one tensor on each side. Those are read once, side by side, and measured. All other tensors are
    hashed, which tells whether the ranks' copies agree, and are read again only if there is a difference to measure.
    """
    first_copies = _copies_by_path(first.reader, only)
    second_copies = _copies_by_path(second.reader, only)
    paths = list(first_copies | second_copies)

    def pairs_at(path: EntryPath) -> list[_TensorPair]:
        first_tensors = [_whole_tensor(first.reader, copy) for copy in first_copies.get(path, [])]
        second_tensors = [_whole_tensor(second.reader, copy) for copy in second_copies.get(path, [])]
        return _pair_tensors(path, first_tensors, second_tensors)

    pairs = []
    for path in paths:
        pairs_here = pairs_at(path)
        if len(pairs_here) == 1:
            pairs += pairs_here
            del first_copies[path]
            del second_copies[path]

    first_contents = first.runtime.run(_read_contents(first, first_copies, progress))
    second_contents = second.runtime.run(_read_contents(second, second_copies, progress))
    differences = {}
    for path in first_contents | second_contents:
        difference = _find_difference(first_contents.get(path), second_contents.get(path))
        if difference is not None:
            differences[path] = difference
            pairs += pairs_at(path)

    for path, distance in _measure(first, second, pairs, progress).items():
        if distance.differing:
            differences[path] = Difference("changed", "values", distance)
    return Comparison(len(paths), {path: differences[path] for path in paths if path in differences})


def _whole_tensor(reader: CheckpointReader, copy: _Copy) -> WholeTensor | None:
    """The tensor that `copy` is, or None if it is another kind of entry."""
    entry = reader.catalog.entries[copy.entry]
    if not isinstance(entry, Tensor):
        return None
    return WholeTensor(copy.entry, copy.holder, entry.shape, entry.dtype)


def _pair_copies(first: list[T], second: list[T]) -> list[tuple[T, T]]:
    """Pairs the ranks' copies in order, or a single copy with each of the other side's. Other counts give no pairs."""
    if len(first) == 1:
        return [(first[0], copy) for copy in second]
    if len(second) == 1:
        return [(copy, second[0]) for copy in first]
    if len(first) == len(second):
        return list(zip(first, second, strict=True))
    return []


def _pair_tensors(
    path: EntryPath, first: list[WholeTensor | None], second: list[WholeTensor | None]
) -> list[_TensorPair]:
    """The pairs to measure under one name. There are none unless each is of two tensors with one dtype and shape."""
    pairs = []
    for one, other in _pair_copies(first, second):
        if one is None or other is None or one.dtype != other.dtype or one.shape != other.shape:
            return []
        pairs.append(_TensorPair(path, one, other))
    return pairs


def _measure(
    first: Side, second: Side, pairs: list[_TensorPair], progress: Progress
) -> dict[EntryPath, TensorDistance]:
    """The distance at each name, over all of its pairs. It holds one window of each checkpoint at a time."""
    pairs = sorted(pairs, key=lambda pair: -ITEM_SIZE[pair.first.dtype])  # A concatenation needs the widest first.
    progress.begin(2 * sum(pair.first.nbytes for pair in pairs))
    first_bytes = TensorConcatenation(first.reader, first.runtime.pool, [pair.first for pair in pairs], progress)
    second_bytes = TensorConcatenation(second.reader, second.runtime.pool, [pair.second for pair in pairs], progress)

    distances: dict[EntryPath, TensorDistance] = defaultdict(TensorDistance)
    start = 0
    for pair in pairs:
        for size in _block_sizes(pair.first):
            first_block = first.runtime.run(first_bytes.fetch(start, size))
            second_block = second.runtime.run(second_bytes.fetch(start, size))
            distances[pair.path].add(first_block, second_block, pair.first.dtype)
            del first_block, second_block  # They would keep their windows alive while the next ones are read.
            start += size
    return distances


def _block_sizes(tensor: WholeTensor) -> Iterator[int]:
    """The sizes in bytes of the blocks in which a tensor is measured."""
    block_size = _ELEMENTS_AT_ONCE * ITEM_SIZE[tensor.dtype]
    for offset in range(0, tensor.nbytes, block_size):
        yield min(block_size, tensor.nbytes - offset)


async def _read_contents(side: Side, copies_by_path: _CopiesByPath, progress: Progress) -> dict[EntryPath, _Content]:
    """The content of each of these names. It reads every tensor among them."""
    reader = side.reader
    entries = reader.catalog.entries
    all_copies = sorted({copy for copies in copies_by_path.values() for copy in copies})

    values = await _hash_copies(side, all_copies, progress)
    for copy in all_copies:
        entry = entries[copy.entry]
        if isinstance(entry, Value):
            values[copy] = _StoredValue(bytes(await reader.value(copy.entry, copy.holder)))
        elif isinstance(entry, Module):
            values[copy] = entry.config

    contents = {}
    for path, copies in copies_by_path.items():
        contents[path] = _Content(
            kinds=_one_if_equal([kind_of(entries[copy.entry]) for copy in copies]),
            values=_one_if_equal([values.get(copy) for copy in copies]),
        )
    return contents


def _copies_by_path(reader: CheckpointReader, only: Patterns) -> _CopiesByPath:
    """The copies to compare under each name. A tied name stands for the tensor that it is tied to."""
    catalog = reader.catalog
    differing = set(reader.meta.differing)
    entries_by_path: dict[EntryPath, list[int]] = defaultdict(list)
    for number, entry in enumerate(catalog.entries):
        entries_by_path[entry.path].append(number)

    def copies_of(number: int) -> list[_Copy]:
        entry = catalog.entries[number]
        if isinstance(entry, Slot):  # It only describes a parameter. The state below it is compared.
            return []
        holders = catalog.holders(entry) if number in differing else [catalog.first_holder(entry)]
        return [_Copy(holder, number) for holder in holders]

    copies_by_path = {}
    for path, numbers in entries_by_path.items():
        if only and not only.match(path):
            continue
        copies = set()
        for number in numbers:
            entry = catalog.entries[number]
            stored_as = entries_by_path.get(entry.target, []) if isinstance(entry, Link) else [number]
            for stored in stored_as:
                copies.update(copies_of(stored))
        if copies:
            copies_by_path[path] = sorted(copies)
    return copies_by_path


async def _hash_copies(side: Side, copies: list[_Copy], progress: Progress) -> dict[_Copy, object]:
    """The hash of each of `copies` that is a tensor."""
    tensors = []
    for copy in copies:
        tensor = _whole_tensor(side.reader, copy)
        if tensor is not None:
            tensors.append(tensor)
    tensors.sort(key=lambda tensor: -ITEM_SIZE[tensor.dtype])  # `hash_tensors` needs the widest elements first.
    progress.begin(sum(tensor.nbytes for tensor in tensors))
    digests = await hash_tensors(side.reader, side.runtime.pool, tensors, progress)
    return {_Copy(tensor.holder, tensor.entry): digest for tensor, digest in zip(tensors, digests, strict=True)}


def _one_if_equal(items: list[T]) -> tuple[T, ...]:
    if len(set(items)) == 1:
        return (items[0],)
    return tuple(items)


def _find_difference(first: _Content | None, second: _Content | None) -> Difference | None:
    """How the content of one name differs, if it does. A side that lacks the name is None."""
    if first is None:
        assert second is not None
        return Difference("added", second.kinds[0], second_value=_json_of(second.values[0]))
    if second is None:
        return Difference("removed", first.kinds[0], first_value=_json_of(first.values[0]))
    if first.kinds != second.kinds:
        return Difference("changed", f"{_list_kinds(first)} to {_list_kinds(second)}")
    if first.values == second.values:
        return None

    # Where the ranks have their own values, this takes those of the lowest rank at which the two sides differ.
    pairs = _pair_copies(list(first.values), list(second.values)) or zip(first.values, second.values, strict=False)
    for one, other in pairs:
        if one != other:
            return Difference("changed", "values", first_value=_json_of(one), second_value=_json_of(other))
    return Difference("changed", "values")


def _json_of(value: object) -> bytes | None:
    """The stored JSON of an item of `_Content.values`, if that is a plain value."""
    if isinstance(value, _StoredValue):
        return value.json
    return None


def _list_kinds(content: _Content) -> str:
    return ", ".join(dict.fromkeys(content.kinds))
