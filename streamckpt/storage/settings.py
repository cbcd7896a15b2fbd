"""The settings with which one process uses a storage, whichever backend that has."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import NamedTuple

# A limit on bandwidth. It is awaited with a number of bytes, and returns when so many may be streamed.
Pace = Callable[[int], Awaitable[None]]


class InFlight(NamedTuple):
    """The number of large requests that a rank has under way at once."""

    reads: int  # Ranges of up to `range_size`.
    writes: int  # Files, or parts where a file is uploaded in several at once.
    range_size: int = 8 << 20  # Adjacent chunks are fetched in one request, up to this many stored bytes.


class StorageSettings(NamedTuple):
    """The limits and hints that a process gives to each storage that it opens."""

    timeout: float  # The seconds for which a request may move no data.
    in_flight: InFlight  # A backend may lower it, so callers use `Storage.in_flight`.
    has_neighbours: bool = False  # Whether other ranks may read the same bytes, and so gain from a shared cache.
    pace: Pace | None = None  # The limit on the bandwidth of `Storage.stream`, if there is one.
