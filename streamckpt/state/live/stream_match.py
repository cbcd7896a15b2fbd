"""Finding where the ranks' streams go on, on another world size or with another batch size.

Nothing tells how a stream depends on the rank or the batch size, so that is read from the data. An opening is the
digests of a stream's first rows in an epoch. The saved openings are compared with those that the live loaders give
for the same epoch. Ranks with equal openings read one stream, as those of a tensor-parallel group do.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from streamckpt.state.live.batch_rows import DIGEST_BYTES
from streamckpt.state.live.dealing import cannot_carry

MOST_OPENINGS_READ = 64  # Each is in a receipt of its own, and every rank reads them.


class StreamReport(Struct):
    """What one rank tells the others about its live loader.

    Attributes:
        opening: The opening that it gives now.
        batch_rows: The rows in each of its batches, or None if that varies.
        saved_opening: The opening in this rank's position.
        generators: A digest of the loader's own generators, as they were built.
    """

    opening: bytes
    batch_rows: int | None
    saved_opening: bytes
    generators: str


# Collective. Returns every rank's report. A rank that drives no loader gives None.
GatherReports = Callable[[StreamReport | None], list[StreamReport | None]]


class Streams(NamedTuple):
    """The streams of all ranks, at the save or now."""

    openings: list[bytes]  # By rank. They may be only those of the first ranks.
    ranks: int
    batch_rows: int | None


class _Stride(NamedTuple):
    """A guess at how streams come from one: each of the `streams` gets `unit` rows in turn."""

    openings: list[bytes]  # By stream. They may be only those of the first streams.
    streams: int
    is_counted: bool  # Whether `streams` is known from all ranks, and is no part of the guess.
    unit: int


class _Row(NamedTuple):
    """One row of an opening."""

    digest: bytes
    stream: int
    turn: int  # How many turns its stream had before.


def rows_to_skip(saved: Streams, rows: int, live: Streams) -> int:
    """How many rows of each live stream are used, if `rows` of each saved one were. Raises if that is not proven."""
    if len(saved.openings) == saved.ranks:
        if _are_same_streams(saved.openings, live.openings):
            return rows
        if _are_same_streams(_distinct(saved.openings), _distinct(live.openings)):
            return rows

    for before, now in itertools.product(_guess_strides(saved), _guess_strides(live)):
        if rows % before.unit == 0 and _deal_one_stream(before, now):
            used = rows * before.streams
            if used % (now.streams * now.unit):
                shares = f"{now.streams} ranks" if now.unit == 1 else f"{now.streams} ranks in batches of {now.unit}"
                raise cannot_carry(f"the {used} samples that were used do not divide among {shares}")
            return used // now.streams
    raise cannot_carry("the first samples of the epoch do not show how the loader's samples match the saved ones")


def begin_alike(first: bytes, second: bytes) -> bool:
    """Whether two openings agree as far as both go, on rows that can be told apart."""
    length = min(len(first), len(second))
    return first[:length] == second[:length] and _is_telling(_split(first[:length]))


def _are_same_streams(saved: list[bytes], live: list[bytes]) -> bool:
    return len(saved) == len(live) and all(map(begin_alike, saved, live))


def _guess_strides(streams: Streams) -> list[_Stride]:
    openings = _distinct(streams.openings)
    # The ranks that were not read may repeat the streams of those that were, or go on in the same way.
    counts = sorted({len(openings), len(openings) * streams.ranks // len(streams.openings)})
    is_counted = len(streams.openings) == streams.ranks
    guesses = []
    for count in counts:
        guesses.append(_Stride(openings, count, is_counted, unit=1))
        if count > 1 and streams.batch_rows is not None:
            guesses.append(_Stride(openings, count, is_counted, unit=streams.batch_rows))
    return guesses


def _deal_one_stream(before: _Stride, now: _Stride) -> bool:
    """Whether both guesses put the same rows at the same places of one stream, at enough places to prove them."""
    saved_rows = _rows_by_place(before)
    live_rows = _rows_by_place(now)
    places = saved_rows.keys() & live_rows.keys()
    if any(saved_rows[place].digest != live_rows[place].digest for place in places):
        return False
    if not _is_telling([saved_rows[place].digest for place in places]):
        return False
    # Only a stream's second turn shows how many streams there are.
    if not before.is_counted and not any(saved_rows[place].turn for place in places):
        return False
    for stride, rows in ((before, saved_rows), (now, live_rows)):
        # The first stream begins alike under almost any way of dealing.
        if stride.streams > 1 and not any(rows[place].stream for place in places):
            return False
    return True


def _rows_by_place(stride: _Stride) -> dict[int, _Row]:
    rows = {}
    for stream, opening in enumerate(stride.openings):
        for number, digest in enumerate(_split(opening)):
            turn, offset = divmod(number, stride.unit)
            place = (turn * stride.streams + stream) * stride.unit + offset
            rows[place] = _Row(digest, stream, turn)
    return rows


def _is_telling(digests: list[bytes]) -> bool:
    """Whether a match of these proves anything. Rows that all look the same would match in any order."""
    return len(digests) == 1 or len(set(digests)) > 1


def _distinct(openings: list[bytes]) -> list[bytes]:
    return list(dict.fromkeys(openings))


def _split(opening: bytes) -> list[bytes]:
    return [opening[start : start + DIGEST_BYTES] for start in range(0, len(opening), DIGEST_BYTES)]
