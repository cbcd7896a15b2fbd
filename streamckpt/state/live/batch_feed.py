"""The loader that `batches` drives."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from streamckpt.base.errors import ResizeError, UsageError, warn
from streamckpt.state.live import data_position, dealing
from streamckpt.state.live.carrying import PositionSeeker
from streamckpt.state.live.data_position import DataPosition
from streamckpt.state.live.epoch import END, Epoch
from streamckpt.state.live.position_parts import Dealing
from streamckpt.state.live.stream_match import GatherReports
from streamckpt.state.values import randomness


class BatchFeed:
    """An endless supply of a loader's batches, epoch after epoch, that knows its position.

    It draws the same random numbers as a plain loop over epochs with `for batch in loader` inside it.

    Args:
        loader: The loader.
        resumed: The position to go on from, or None to start at the beginning. The first `take` goes there.
        generators: The generators in the user's state, which the loader may draw from too.
        gather: How the ranks compare their streams, if the position was saved on another setup.
        may_start_anew: Whether a position that does not carry over is only a warning.

    Attributes:
        loader: The loader.
        total: The `total` of the last loop over this feed, which is stored with the position.
        waiting: The position to go on from, until the first `take`.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        resumed: DataPosition | None,
        generators: list[Any],
        *,
        gather: GatherReports,
        may_start_anew: bool,
    ) -> None:
        self.loader: Any = loader
        self.total = 0
        self.waiting = resumed
        self._generators = data_position.generators_of(loader, generators)
        self._own_generators = len(data_position.generators_of(loader))
        self._counts_rows = dealing.counts_rows(dealing.describe(loader))
        self._gather = gather
        self._may_start_anew = may_start_anew
        self._epoch: Epoch | None = None

    def take(self) -> Any:
        """Returns the next batch, and begins a new epoch if the loader has ended."""
        if self.waiting is not None:
            self._go_to(self.waiting)
            self.waiting = None
        batch = END if self._epoch is None else self._epoch.take()
        if batch is END:
            self._epoch = self._next_epoch()
            batch = self._epoch.take()
            if batch is END:
                raise UsageError(
                    f"The loader gave no batch in epoch {self._epoch.number}.",
                    remedy="Pass one that is not empty and can be iterated again, such as a DataLoader.",
                )
        return batch

    def position(self) -> DataPosition | None:
        """The position to store, or None if the feed was not resumed and has not begun."""
        if self.waiting is not None:
            return {**self.waiting, "total": self.total}
        epoch = self._epoch
        if epoch is None:
            return None

        state = None
        if epoch.is_own_state_valid and dealing.keeps_position(self.loader):
            state = self.loader.state_dict()
        dealt = dealing.describe(self.loader, state)
        count = None
        if epoch.counter is not None and dealing.counts_rows(dealt):
            count = epoch.counter.stored()
        return DataPosition(
            epoch=epoch.number,
            taken=epoch.taken,
            total=self.total,
            length=dealing.length_of(self.loader),
            epoch_start=epoch.start,
            first_start=epoch.first_start,
            generators=self._generators,
            state=state,
            dealing=dealt,
            own_generators=self._own_generators,
            samples=_samples_used(epoch, dealt),
            rest_start=None if epoch.rest is None else epoch.rest.start,
            count=count,
        )

    def _next_epoch(self) -> Epoch:
        last = self._epoch
        if last is None:
            return Epoch(self.loader, 0, self._generators, None, counts_rows=self._counts_rows)
        return Epoch(
            self.loader,
            last.number + 1,
            self._generators,
            last.first_start,
            counts_rows=self._counts_rows,
            starts_workers=last.rest is not None,  # A rest had workers of its own.
        )

    def _go_to(self, position: DataPosition) -> None:
        seeker = PositionSeeker(self.loader, position, self._generators, self._gather)
        try:
            with randomness.preserved():
                self._epoch = seeker.seek()
        except ResizeError as error:
            if not self._may_start_anew:
                raise
            warn(f"{error.reason} So on_resize='skip' starts the loader from its beginning.")
            self._epoch = self._next_epoch()
            if seeker.epoch is not None:
                self._epoch.go_on_from(seeker.epoch)


def _samples_used(epoch: Epoch, dealt: Dealing) -> int | None:
    """How far into the sampler's order the epoch is. After a short or padded last batch, that is past its end."""
    if epoch.rest is not None:
        return epoch.rest.used_after(epoch.taken)
    if dealt["kind"] not in ("distributed", "ordered"):
        return None
    return epoch.taken * (dealt["batch_size"] or 1) * (dealt["replicas"] or 1)
