"""Turning requests for boxes into ranges of stored chunks."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.engine.read.chunks import extends_range
from streamckpt.engine.read.requests import ReadRequest
from streamckpt.format.boxes import MAX_DIMS, Box, runs_in_both
from streamckpt.format.codec.buffers import Placement
from streamckpt.format.dtypes import ITEM_SIZE
from streamckpt.format.entries import Catalog, Shard, Tensor
from streamckpt.format.names import show_path
from streamckpt.format.records import Chunk, Receipt, count_piece_kinds


class Overlap(Struct, frozen=True, gc=False):
    """The part of a requested box that one stored shard holds. Tensors with the same shape and sharding share one."""

    rank: int  # The rank that wrote the shard.
    stored: Box  # The whole shard.
    wanted: Box  # Where the shard and the request overlap.
    item_size: int
    first_byte: int  # With `stop_byte`, the shortest range of the shard's bytes that holds `wanted`.
    stop_byte: int
    has_gaps: bool  # Whether that range holds other elements too.
    # How the codec can place `wanted`, if the chunk began with the shard and the requested box lay at address 0.
    placement: Placement | None


class PieceRead(Struct, gc=False):
    """An `Overlap` of one request. A load has at least one for each tensor, so it is kept small."""

    request: ReadRequest
    tensor: Tensor
    overlap: Overlap
    start: int = 0  # The shard's first byte in its rank's stream, once `ranges_for` has found it.


class PlannedChunk(NamedTuple):
    """A chunk to read, and the reads that it holds elements for."""

    chunk: Chunk
    start: int  # Its first byte in the stream.
    reads: list[PieceRead]


class ChunkRange(NamedTuple):
    """Chunks that lie end to end in one data file, so that one request to storage fetches them."""

    rank: int  # The rank that wrote them.
    key: str  # The data file's key in storage.
    chunks: list[PlannedChunk]

    @property
    def raw_bytes(self) -> int:
        return sum(planned.chunk.size for planned in self.chunks)


def split_by_writer(catalog: Catalog, requests: Iterable[ReadRequest]) -> dict[int, list[PieceRead]]:
    """Cuts the requests along the stored shards, and sorts the parts by the rank that wrote each shard."""
    # Most tensors share their shape and sharding with many others, and a sharding may have thousands of shards.
    overlaps_by_geometry: dict[object, list[Overlap]] = {}
    reads_by_rank: dict[int, list[PieceRead]] = defaultdict(list)
    for request in requests:
        tensor = catalog.entries[request.entry]
        assert isinstance(tensor, Tensor)
        geometry = (tensor.dtype, tensor.shape, tensor.sharding, request.holder, request.box)
        overlaps = overlaps_by_geometry.get(geometry)
        if overlaps is None:
            overlaps = list(_overlaps(catalog.shards(tensor, request.holder), request.box, ITEM_SIZE[tensor.dtype]))
            overlaps_by_geometry[geometry] = overlaps
        for overlap in overlaps:
            reads_by_rank[overlap.rank].append(PieceRead(request, tensor, overlap))
    return reads_by_rank


def _overlaps(shards: Iterable[Shard], requested: Box, item_size: int) -> Iterator[Overlap]:
    for shard in shards:
        wanted = shard.box.intersect(requested)
        if wanted is None:
            continue
        first, stop = wanted.span_in(shard.box)
        yield Overlap(
            rank=shard.rank,
            stored=shard.box,
            wanted=wanted,
            item_size=item_size,
            first_byte=first * item_size,
            stop_byte=stop * item_size,
            has_gaps=stop - first != wanted.volume,
            placement=_placement(wanted, shard.box, requested, item_size),
        )


def _placement(wanted: Box, stored: Box, requested: Box, item_size: int) -> Placement | None:
    runs = runs_in_both(wanted, stored, requested)
    if runs is None:
        return None
    first_stored, _ = wanted.span_in(stored)
    first_requested, _ = wanted.span_in(requested)
    stored_step, requested_step = runs.steps
    return Placement(
        offset=first_stored * item_size,
        address=first_requested * item_size,
        size=runs.length * item_size,
        runs=runs.number,
        step=stored_step * item_size,
        address_step=requested_step * item_size,
    )


class ReceiptIndex:
    """One rank's receipt, checked against the catalog, and indexed by where each chunk and shard is in the stream."""

    def __init__(self, receipt: Receipt, catalog: Catalog) -> None:
        receipt.check(catalog, count_piece_kinds(receipt.pieces, catalog))
        self.receipt = receipt
        self._chunk_starts = [0, *itertools.accumulate(chunk.size for chunk in receipt.chunks)]
        self._piece_starts: dict[Box, dict[int, int]] = {}  # By box, and then by entry.
        starts_by_box_number = [self._piece_starts.setdefault(box, {}) for box in receipt.boxes]
        # A box that no piece names has not been checked, and may have any number of dimensions.
        volumes = [math.prod(box.size[:MAX_DIMS]) for box in receipt.boxes]
        start = 0
        for piece in receipt.pieces:
            tensor = catalog.entries[piece.entry]
            assert isinstance(tensor, Tensor)
            starts_by_box_number[piece.box][piece.entry] = start
            start += volumes[piece.box] * ITEM_SIZE[tensor.dtype]

    def ranges_for(
        self, rank: int, reads: list[PieceRead], key_of_file: Callable[[str], str], range_size: int
    ) -> list[ChunkRange]:
        """The fewest ranges that hold all that `reads` want, and no chunk that they do not."""
        reads_by_chunk: dict[int, list[PieceRead]] = defaultdict(list)
        for read in reads:
            try:
                read.start = self._piece_starts[read.overlap.stored][read.request.entry]
            except KeyError:
                raise CorruptCheckpointError(f"it lacks its part of {show_path(read.tensor.path)}") from None
            for chunk_index in self._chunks_holding(read):
                reads_by_chunk[chunk_index].append(read)

        keys = [key_of_file(file.name) for file in self.receipt.files]
        ranges: list[ChunkRange] = []
        for chunk_index in sorted(reads_by_chunk):
            chunk = self.receipt.chunks[chunk_index]
            current = ranges[-1].chunks if ranges else None
            if current is None or not extends_range(current[0].chunk, current[-1].chunk, chunk, range_size):
                ranges.append(ChunkRange(rank, keys[chunk.file], []))
            ranges[-1].chunks.append(PlannedChunk(chunk, self._chunk_starts[chunk_index], reads_by_chunk[chunk_index]))
        return ranges

    def _chunks_holding(self, read: PieceRead) -> Iterable[int]:
        """The indices of the chunks that hold any wanted element."""
        first_chunk = bisect.bisect(self._chunk_starts, read.start + read.overlap.first_byte) - 1
        stop_chunk = bisect.bisect_left(self._chunk_starts, read.start + read.overlap.stop_byte, first_chunk)
        indices = range(first_chunk, stop_chunk)
        if read.overlap.has_gaps:
            return [index for index in indices if self._holds_wanted_element(index, read)]
        return indices

    def _holds_wanted_element(self, chunk_index: int, read: PieceRead) -> bool:
        boxes = boxes_in_chunk(read, self._chunk_starts[chunk_index], self.receipt.chunks[chunk_index].size)
        return any(box.intersect(read.overlap.wanted) is not None for box, _ in boxes)


def boxes_in_chunk(read: PieceRead, chunk_start: int, chunk_size: int) -> Iterator[tuple[Box, int]]:
    """The boxes of a stored shard that one chunk holds, each with its offset in that chunk."""
    stored = read.overlap.stored
    item_size = read.overlap.item_size
    first_byte = max(chunk_start - read.start, 0)
    stop_byte = min(chunk_start + chunk_size - read.start, stored.volume * item_size)
    if first_byte % item_size or stop_byte % item_size:
        raise CorruptCheckpointError("a chunk ends inside an element")
    offset = read.start + first_byte - chunk_start
    for box in stored.boxes_of_range(first_byte // item_size, stop_byte // item_size):
        yield box, offset
        offset += box.volume * item_size
