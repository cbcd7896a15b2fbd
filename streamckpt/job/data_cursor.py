"""A job's position in its data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from streamckpt.base.errors import warn
from streamckpt.state.collective.ranks import Ranks
from streamckpt.state.live.batch_feed import BatchFeed
from streamckpt.state.live.carrying import needs_all_ranks
from streamckpt.state.live.data_position import DataPosition
from streamckpt.state.live.stream_match import StreamReport
from streamckpt.state.values.containers import generators_in

# Takes this thread's turn at the job, and gives its ranks.
UsingRanks = Callable[[], AbstractContextManager[Ranks]]


class DataCursor:
    """Keeps the position in the data from a resume to the loop that takes it up, and from one loop to the next.

    A restored position that no loop has taken up is saved again as it is.
    """

    def __init__(self) -> None:
        self._feed: BatchFeed | None = None
        self._restored: DataPosition | None = None
        self._may_start_anew = False

    def position(self) -> DataPosition | None:
        """The position to save, or None if the job has none."""
        if self._feed is not None:
            return self._feed.position()
        return self._restored

    def resumed_at(self, position: DataPosition | None, *, may_start_anew: bool) -> None:
        """With `may_start_anew`, a position that does not carry over to the next loop's loader is only a warning."""
        self._feed = None
        self._restored = position
        self._may_start_anew = may_start_anew

    def is_past_loop(self, start: int, total: int) -> bool:
        """Whether the job is past a loop up to `total`, which must then leave the position to a later loop.

        `start` is the job's completed steps. A position records the total of the loop that saved it. The loop with that
        total takes the position up, even if it has no steps left.
        """
        if total >= start:
            return False
        return self._restored is None or self._restored.get("total") != total

    def feed_for(
        self, loader: Iterable[Any], state: Mapping[Any, Any], start: int, total: int, using_ranks: UsingRanks
    ) -> BatchFeed:
        """The batches for a loop from `start` to `total`. The previous loop's loader goes on where it stopped."""
        if self._feed is None or self._feed.loader is not loader:
            has_position = self._feed is not None or self._restored is not None
            if 0 < start < total and not has_position:
                warn(f"Step {start} comes with no position in the data, so the loader starts from its beginning.")
            self._feed = BatchFeed(
                loader,
                self._restored,
                generators_in(dict(state)),
                gather=functools.partial(_gather_reports, using_ranks),
                may_start_anew=self._may_start_anew,
            )
            self._restored = None
        self._feed.total = total
        return self._feed

    def go_without_loader(self, using_ranks: UsingRanks) -> None:
        """Collective, if a position from another world size waits. Joins the ranks that may be taking it up now."""
        position = self._restored
        if self._feed is not None:
            position = self._feed.waiting
        if position is not None and needs_all_ranks(position) and any(_gather_reports(using_ranks, None)):
            self._feed = None
            self._restored = None

    def close(self) -> None:
        """Lets go of the loader's iterator, which ends its workers."""
        self._feed = None


def _gather_reports(using_ranks: UsingRanks, own: StreamReport | None) -> list[StreamReport | None]:
    with using_ranks() as ranks:
        return ranks.gather("the first batch after a resume", lambda: own, StreamReport | None)
