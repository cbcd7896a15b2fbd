"""Getting the wanted elements of a chunk to their destinations, once its checksum has matched.

Where they are evenly spaced runs in plain host memory, the codec places them, with no call for each tensor. All others
go to the receiver as arrays.
"""

from __future__ import annotations

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.engine.read.chunks import stored_chunk
from streamckpt.engine.read.damage import damaged_file_error
from streamckpt.engine.read.ranges import ChunkRange, PieceRead, PlannedChunk, boxes_in_chunk
from streamckpt.engine.read.requests import HostReceiver, Receiver
from streamckpt.format.codec import chunk_codec
from streamckpt.format.codec.buffers import Bytes, Placement, StoredChunk
from streamckpt.format.dtypes import carrier_dtype
from streamckpt.storage import Block, Storage


def unpack_range(storage: Storage, wanted: ChunkRange, data: Block, receive: Receiver) -> None:
    """Decodes, checks and delivers the chunks of a range. `data` is their file from the first chunk on."""
    data_offset = wanted.chunks[0].chunk.offset
    batch: list[StoredChunk] = []
    for count, planned in enumerate(wanted.chunks, start=1):
        placements, other_reads = _find_placements(planned, receive)
        try:
            batch.append(stored_chunk(planned.chunk, data, data_offset, placements))
        except CorruptCheckpointError as error:
            raise _damaged_chunk_error(storage, wanted.key, planned, error.reason) from None
        # Only the raw bytes of a batch's last chunk are left afterwards, so a chunk with other reads ends its batch.
        if other_reads or count == len(wanted.chunks):
            try:
                raw = chunk_codec.decode_batch(batch)
            except chunk_codec.DamagedChunkError as error:
                damaged = wanted.chunks[count - len(batch) + error.index]
                raise _damaged_chunk_error(storage, wanted.key, damaged, error.reason) from None
            _pass_as_arrays(other_reads, planned.start, raw, receive)
            batch = []


def _damaged_chunk_error(storage: Storage, key: str, planned: PlannedChunk, reason: str) -> CorruptCheckpointError:
    return damaged_file_error(storage, key, planned.reads, f"in the chunk at byte {planned.chunk.offset}, {reason}")


def hand_out(planned: PlannedChunk, raw: Bytes, receive: Receiver) -> None:
    """Delivers the wanted elements of a chunk. `raw` is the chunk, decoded and checked."""
    placements, other_reads = _find_placements(planned, receive)
    chunk_codec.place(raw, placements)
    _pass_as_arrays(other_reads, planned.start, raw, receive)


def _find_placements(planned: PlannedChunk, receive: Receiver) -> tuple[list[Placement], list[PieceRead]]:
    """The placements for those reads of a chunk that can have one, and the other reads."""
    if not isinstance(receive, HostReceiver) or not chunk_codec.can_place():
        return [], planned.reads
    placements = []
    other_reads = []
    for read in planned.reads:
        box_address = receive.address_of(read.request.destination)
        if box_address is None or read.overlap.placement is None:
            other_reads.append(read)
        else:
            offset, address, *runs = read.overlap.placement
            placements.append(Placement(read.start - planned.start + offset, box_address + address, *runs))
    return placements, other_reads


def _pass_as_arrays(reads: list[PieceRead], chunk_start: int, raw: Bytes, receive: Receiver) -> None:
    """Calls `receive` with the elements that `reads` want of a checked chunk."""
    for read in reads:
        element = carrier_dtype(read.tensor.dtype)
        for box, offset in boxes_in_chunk(read, chunk_start, len(raw)):
            part = box.intersect(read.overlap.wanted)
            if part is not None:
                elements = raw[offset : offset + box.volume * element.itemsize].view(element).reshape(box.size)
                receive(read.request.destination, part, elements[part.slices_in(box)])
