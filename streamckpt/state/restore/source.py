"""What a restore takes its state from: a stored checkpoint, or anything that can describe itself like one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from streamckpt.base.progress import SILENT, Progress
from streamckpt.engine.host.runtime import Runtime
from streamckpt.engine.read.chunk_sources import ChunkSource
from streamckpt.engine.read.ranges import ChunkRange
from streamckpt.engine.read.reader import CheckpointReader
from streamckpt.engine.read.requests import ReadRequest, Receiver
from streamckpt.engine.read.whole_tensors import WholeTensor, hash_tensors
from streamckpt.engine.run.metadata_io import naming_file
from streamckpt.format.entries import Catalog, Entry, Tensor
from streamckpt.format.typed import Reviver, in_plain_form
from streamckpt.state.values.value_types import VALUE_CODEC


class SavedCopy(Struct, frozen=True, gc=False):
    """One rank's copy of one saved entry, as chosen for the rank that is restoring."""

    number: int  # The entry's index in the catalog.
    entry: Entry
    holder: int  # The rank that saved this copy.
    is_own: bool  # Whether the restoring rank saved it itself, on the same world size.
    differs: bool  # Whether another holder saved something else under this name. Always False if `is_own`.

    @property
    def tensor(self) -> Tensor:
        """The entry, which the caller knows to be a tensor."""
        assert isinstance(self.entry, Tensor)
        return self.entry


class RestoreSource(Protocol):
    """A catalog of saved entries, and the values and elements behind it."""

    name: str  # For messages.
    catalog: Catalog

    def value(self, copy: SavedCopy, revive: Reviver = in_plain_form) -> Any:
        """The plain value of a `Value` entry. `revive` makes the typed values in it."""

    def holders_differ(self, number: int) -> bool:
        """Whether the ranks that hold an entry saved different things for it."""

    def distinct_copies(self, number: int, holders: list[int]) -> set[object]:
        """A set with one item for each different copy that `holders` saved of an entry."""

    def are_equal(self, first: SavedCopy, second: SavedCopy) -> bool:
        """Whether two tensors have the same dtype, shape and bits. It may read both whole."""

    def prepare(self, requests: list[ReadRequest]) -> None:
        """Finds where the requested elements are, and raises if it cannot. Nothing has been changed yet."""

    def read(self, receive: Receiver) -> None:
        """Passes the elements of the prepared requests to `receive`, in parts of at most one chunk."""


class CheckpointSource:
    """A committed checkpoint as a `RestoreSource`. Each call blocks until the runtime's threads have done the work."""

    def __init__(
        self,
        runtime: Runtime,
        reader: CheckpointReader,
        *,
        nearer: Sequence[ChunkSource] = (),
        progress: Progress = SILENT,
    ) -> None:
        """The `nearer` sources, such as an arena that a sidecar kept, are asked for each chunk before storage is."""
        self.name = reader.storage.show(reader.folder)
        self.catalog = reader.catalog
        self.head = reader.head
        self.ranges: list[ChunkRange] = []  # What `read` will fetch.
        self._runtime = runtime
        self._reader = reader
        self._nearer = nearer
        self._progress = progress
        self._differing = set(reader.meta.differing)

    @property
    def planned_bytes(self) -> int:
        return sum(chunk_range.raw_bytes for chunk_range in self.ranges)

    def value(self, copy: SavedCopy, revive: Reviver = in_plain_form) -> Any:
        reader = self._reader
        # Most values are in meta.json, and need no trip to another thread.
        text = reader.meta.values.get(copy.number) or self._runtime.run(reader.value(copy.number, copy.holder))
        with naming_file(reader.storage, reader.folder):
            return VALUE_CODEC.loads(text, revive)

    def holders_differ(self, number: int) -> bool:
        return number in self._differing

    def distinct_copies(self, number: int, holders: list[int]) -> set[object]:
        return self._runtime.run(self._reader.distinct_copies(number, holders))

    def are_equal(self, first: SavedCopy, second: SavedCopy) -> bool:
        shape = first.tensor.shape
        dtype = first.tensor.dtype
        if second.tensor.shape != shape or second.tensor.dtype != dtype:
            return False
        tensors = [WholeTensor(copy.number, copy.holder, shape, dtype) for copy in (first, second)]
        first_hash, second_hash = self._runtime.run(hash_tensors(self._reader, self._runtime.pool, tensors))
        return first_hash == second_hash

    def prepare(self, requests: list[ReadRequest]) -> None:
        self.ranges = self._runtime.run(self._reader.locate(requests))

    def read(self, receive: Receiver) -> None:
        self._progress.begin(self.planned_bytes)
        pool = self._runtime.pool
        self._runtime.run(self._reader.read(self.ranges, receive, pool, nearer=self._nearer, progress=self._progress))
