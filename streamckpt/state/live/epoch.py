"""One pass over a loader: beginning it, and counting what is taken from it."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator
from typing import Any

from streamckpt.state.live import data_position
from streamckpt.state.live.batch_rows import MOST_OPENING_ROWS, RowCounter
from streamckpt.state.live.data_position import RandomPoint
from streamckpt.state.live.redealing import RestOfEpoch
from streamckpt.state.values import randomness

END = object()  # Stands for a batch once the epoch has no more.


class Epoch:
    """A running iterator of a loader, with all that is needed to come back to its position.

    Making one notes the random states, and then calls `set_epoch` and `iter()`.

    Args:
        loader: The user's loader.
        number: The number of the epoch, from 0.
        generators: The generators that the loader may draw from.
        first_start: As in `DataPosition`, or None if no epoch has started the workers.
        counts_rows: Whether the batches' rows are counted.
        rest: If given, only this rest of the epoch is loaded.
        starts_workers: Whether persistent workers are yet to be started, although it may be a later epoch.

    Attributes:
        taken: How many batches were taken.
        start: The random states that the epoch began with.
        counter: The count of the rows that were taken, if they are counted.
        is_own_state_valid: Whether the loader's own state is at the position. It is not after looking ahead.
    """

    def __init__(
        self,
        loader: Any,
        number: int,
        generators: list[Any],
        first_start: RandomPoint | None,
        *,
        counts_rows: bool,
        rest: RestOfEpoch | None = None,
        starts_workers: bool = False,
    ) -> None:
        self.number = number
        self.rest = rest
        self.taken = 0
        self.counter = RowCounter() if counts_rows else None
        self.is_own_state_valid = rest is None
        self.first_start = first_start
        self.start = data_position.note_random_point(generators)

        source = loader if rest is None else rest.make_loader()
        if getattr(loader, "persistent_workers", False):
            if first_start is None:
                self.first_start = self.start
            elif starts_workers and number > 0:
                _start_workers(source, first_start, generators)
        data_position.set_epoch(loader, number)
        self._iterator: Iterator[Any] = iter(source)
        self._ahead: collections.deque[Any] = collections.deque()
        self._cut: Any = None
        if rest is not None:
            rest.draw_order()

    def take(self) -> Any:
        """The next batch, or END."""
        batch = self._ahead.popleft() if self._ahead else next(self._iterator, END)
        if batch is END:
            return END
        self.taken += 1
        if self.counter is not None:
            self.counter.add(batch)
        if self._cut is not None:
            batch = self._cut
            self._cut = None
        return batch

    def skip(self, count: int) -> None:
        """Takes `count` batches and drops them, or as many as there are."""
        for _ in range(count):
            if self.take() is END:
                return

    def peek(self, index: int = 0) -> Any:
        """A batch that is yet to be taken, or END. The next one has the index 0."""
        while len(self._ahead) <= index:
            batch = next(self._iterator, END)
            if batch is END:
                return END
            self._ahead.append(batch)
        return self._ahead[index]

    def look_at_opening(self) -> RowCounter:
        """Counts and digests the next batches, up to the longest opening, without taking them."""
        self.is_own_state_valid = False
        counter = RowCounter(MOST_OPENING_ROWS)
        index = 0
        while counter.wants_digests() and self.peek(index) is not END:
            counter.add(self.peek(index))
            index += 1
        return counter

    def shorten_next(self, cut: Any) -> None:
        """Has the next `take` return `cut`, while it counts the whole batch."""
        self._cut = cut

    def go_on_from(self, other: Epoch) -> None:
        """Takes over what `other` has only looked at, if both read one iterator, which cannot begin again."""
        if self._iterator is other._iterator:
            self._ahead = other._ahead


def _start_workers(loader: Any, first_start: RandomPoint, generators: list[Any]) -> None:
    """Starts persistent workers with the seed that they got in an earlier epoch. It changes no random state.

    Only the `iter()` that starts the workers draws their seed. So that call is repeated here, before this epoch's own.
    """
    present = copy.deepcopy(generators)
    with randomness.preserved():
        data_position.rewind_to(first_start, generators)
        iter(loader)
    data_position.set_generators(generators, present)
