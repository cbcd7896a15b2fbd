"""A snapshot as the source of a restore. Each rank reads its own node's slots, and gets the rest from other ranks."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from streamckpt.engine.host.runtime import Runtime
from streamckpt.engine.read.delivery import hand_out
from streamckpt.engine.read.ranges import PlannedChunk
from streamckpt.engine.read.requests import Receiver
from streamckpt.engine.snapshots.reader import LentArena, SnapshotReader
from streamckpt.engine.snapshots.sealing import changed_part_error
from streamckpt.format.codec.buffers import Bytes
from streamckpt.format.codec.chunk_codec import checksum
from streamckpt.state.collective.ranks import Ranks
from streamckpt.state.restore.source import CheckpointSource

# About the most that a rank sends, or receives, in one round. Each pair of ranks may swap a chunk in any case.
_ROUND_BYTES = 32 << 20


class _WantedChunk(NamedTuple):
    """A chunk on another node."""

    part: int  # The rank that staged it.
    planned: PlannedChunk


class _ChunkPlace(NamedTuple):
    """How a rank names a chunk to the rank that has it."""

    part: int
    start: int
    size: int


class SnapshotSource(CheckpointSource):
    """A `RestoreSource` that reads no storage. Its `read` is collective unless every node holds all parts."""

    def __init__(
        self,
        runtime: Runtime,
        reader: SnapshotReader,
        ranks: Ranks,
        call: str,
        arenas: Mapping[int, LentArena],
        lenders: Mapping[int, list[int]],
    ) -> None:
        """By the rank that staged a part, `arenas` has those on this node, and `lenders` our ranks that have each."""
        super().__init__(runtime, reader)
        self.name = f"the snapshot of step {reader.head.attempt.step}"
        self._ranks = ranks
        self._call = call
        self._arenas = arenas
        self._lenders = lenders

    def read(self, receive: Receiver) -> None:
        wanted: list[list[_WantedChunk]] = [[] for _ in range(self._ranks.size)]  # By the rank that is to send them.
        for chunk_range in self.ranges:
            if chunk_range.rank not in self._arenas:
                lenders = self._lenders[chunk_range.rank]
                lender = lenders[self._ranks.rank % len(lenders)]
                wanted[lender] += [_WantedChunk(chunk_range.rank, planned) for planned in chunk_range.chunks]
        if any(len(lenders) < self._ranks.size for lenders in self._lenders.values()):
            self._swap_chunks(wanted, receive)
        local_ranges = [chunk_range for chunk_range in self.ranges if chunk_range.rank in self._arenas]
        self._runtime.run(self._reader.read(local_ranges, receive, self._runtime.pool))

    def _swap_chunks(self, wanted: list[list[_WantedChunk]], receive: Receiver) -> None:
        """Collective. Gets the `wanted` chunks, and sends those that others want, in rounds of a bounded size.

        After an error of its own a rank still takes part, so that the ranks stay in step, and raises it at the end.
        """
        ranks = self._ranks
        places = [[_place_of(chunk) for chunk in chunks] for chunks in wanted]
        requests = [np.frombuffer(msgspec.msgpack.encode(each), np.uint8) for each in places]
        asked = [msgspec.msgpack.decode(each.data, type=list[_ChunkPlace]) for each in ranks.deal(self._call, requests)]

        partner_count = max(sum(map(bool, places)), sum(map(bool, asked)), 1)
        bytes_per_pair = _ROUND_BYTES // max(ranks.gather(self._call, lambda: partner_count, int))
        incoming = [_cut_into_rounds(each, bytes_per_pair) for each in places]
        outgoing = [_cut_into_rounds(each, bytes_per_pair) for each in asked]
        round_count = max(ranks.gather(self._call, lambda: max(map(len, incoming)), int))

        first_error: Exception | None = None
        for number in range(round_count):
            to_send = [
                self._read_places(each[_round(rounds, number)]) for each, rounds in zip(asked, outgoing, strict=True)
            ]
            received = ranks.deal(self._call, to_send)
            try:
                for chunks, rounds, data in zip(wanted, incoming, received, strict=True):
                    if first_error is None:
                        _hand_out_chunks(chunks[_round(rounds, number)], data, receive)
            except Exception as error:
                first_error = error
        if first_error is not None:
            raise first_error

    def _read_places(self, places: list[_ChunkPlace]) -> Bytes:
        """These chunks of this node's arenas, end to end. Their receiver checks them."""
        data = np.empty(sum(place.size for place in places), np.uint8)
        offset = 0
        for place in places:
            self._arenas[place.part].descriptor.read_into(data[offset : offset + place.size], place.start)
            offset += place.size
        return data


def _place_of(chunk: _WantedChunk) -> _ChunkPlace:
    return _ChunkPlace(chunk.part, chunk.planned.start, chunk.planned.chunk.size)


def _cut_into_rounds(places: list[_ChunkPlace], most_bytes: int) -> list[slice]:
    """Which of `places` go in each round. Sender and receiver work this out alike."""
    starts: list[int] = []
    room = 0
    for index, place in enumerate(places):
        if not starts or place.size > room:
            starts.append(index)
            room = most_bytes
        room -= place.size
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, len(places)])]


def _round(rounds: list[slice], number: int) -> slice:
    """A pair's share of a round, which is empty once that pair is done."""
    return rounds[number] if number < len(rounds) else slice(0)


def _hand_out_chunks(chunks: list[_WantedChunk], data: Bytes, receive: Receiver) -> None:
    offset = 0
    for part, planned in chunks:
        raw = data[offset : offset + planned.chunk.size]
        if checksum(raw) != planned.chunk.checksum:
            raise changed_part_error(part)
        hand_out(planned, raw, receive)
        offset += len(raw)
