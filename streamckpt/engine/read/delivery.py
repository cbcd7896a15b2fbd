"""Getting the wanted elements of a chunk to their destinations, once its checksum has matched.

Where they are one run of bytes in plain host memory, the codec places them, with no call for each tensor. All others
go to the receiver as arrays.
"""

from __future__ import annotations

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.engine.read.ranges import PieceRead, PlannedChunk, boxes_in_chunk
from streamckpt.engine.read.requests import HostReceiver, Receiver
from streamckpt.format.codec import chunk_codec
from streamckpt.format.codec.chunk_codec import Bytes, Placement
from streamckpt.format.dtypes import carrier_dtype


def decode_and_hand_out(planned: PlannedChunk, stored: Bytes, receive: Receiver) -> None:
    """Decodes and checks a chunk, and delivers its wanted elements. If it is damaged, none is delivered."""
    placements, other_reads = _find_placements(planned, receive)
    raw = chunk_codec.decode(stored, planned.chunk.size, planned.chunk.checksum, placements)
    _pass_as_arrays(other_reads, planned.start, raw, receive)


def hand_out(planned: PlannedChunk, raw: Bytes, receive: Receiver) -> None:
    """Delivers the wanted elements of a chunk. `raw` is the chunk, decoded and checked."""
    placements, other_reads = _find_placements(planned, receive)
    chunk_codec.place(raw, placements)
    _pass_as_arrays(other_reads, planned.start, raw, receive)


def _find_placements(planned: PlannedChunk, receive: Receiver) -> tuple[list[Placement], list[PieceRead]]:
    """The placements for those reads of a chunk that can have one, and the other reads."""
    if not isinstance(receive, HostReceiver):
        return [], planned.reads
    chunk_start = planned.start
    chunk_stop = chunk_start + planned.chunk.size
    placements = []
    other_reads = []
    for read in planned.reads:
        overlap = read.overlap
        address = receive.address_of(read.request.destination)
        if address is None or overlap.run_offset is None:
            other_reads.append(read)
            continue
        # These are positions in the stream.
        run_start = read.start + overlap.first_byte
        start = max(run_start, chunk_start)
        stop = min(read.start + overlap.stop_byte, chunk_stop)
        if (stop - start) % overlap.item_size:
            raise CorruptCheckpointError("a chunk ends inside an element")
        placements.append(
            Placement(start - chunk_start, stop - start, address + overlap.run_offset + start - run_start)
        )
    return placements, other_reads


def _pass_as_arrays(reads: list[PieceRead], chunk_start: int, raw: Bytes, receive: Receiver) -> None:
    for read in reads:
        element = carrier_dtype(read.tensor.dtype)
        for box, offset in boxes_in_chunk(read, chunk_start, len(raw)):
            part = box.intersect(read.overlap.wanted)
            if part is not None:
                elements = raw[offset : offset + box.volume * element.itemsize].view(element).reshape(box.size)
                receive(read.request.destination, part, elements[part.slices_in(box)])
