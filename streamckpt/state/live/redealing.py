"""Dealing the rest of an epoch anew, for a map-style DataLoader whose batch size or number of replicas has changed.

The used samples are always a prefix of the epoch's order, so one number says where the rest begins. The rest is loaded
by a shallow copy of the loader, and no used sample is loaded again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from streamckpt.state.compat import loader_private
from streamckpt.state.live import dealing


class RestOfEpoch:
    """This rank's batches of indices, from the sample at `start` of an epoch's order to its end.

    Args:
        loader: The user's loader, of the kind "distributed" or "ordered".
        start: How many samples of the order were used before.
    """

    def __init__(self, loader: Any, start: int) -> None:
        self.start: int = start
        self._loader = loader
        self._sampler = dealing.sampler_of(loader)
        self._is_batched = loader.batch_sampler is not None
        self._batch_size: int = loader.batch_sampler.batch_size if self._is_batched else 1
        self._drops_short_batch: bool = self._is_batched and loader.batch_sampler.drop_last

    def make_loader(self) -> Any:
        """A copy of the user's loader that loads this rest."""
        if self._is_batched:
            return loader_private.copy_with(self._loader, batch_sampler=self)
        return loader_private.copy_with(self._loader, sampler=self)

    def used_after(self, taken: int) -> int:
        """How many samples of the epoch's order are used, once `taken` batches of the rest are."""
        raise NotImplementedError

    def draw_order(self) -> None:
        """Has the sampler draw its order now, if it would put that off until the first batch."""


class DistributedRest(RestOfEpoch):
    """The rest of a DistributedSampler's permutation. All replicas get the same number of batches.

    The permutation is cut into rounds, and each round is dealt by stride into one batch for each replica.
    """

    def __init__(self, loader: Any, start: int) -> None:
        super().__init__(loader, start)
        self._replicas: int = self._sampler.num_replicas
        self._round_size: int = self._replicas * self._batch_size
        self._length: int = len(self._sampler.dataset)

        remaining = max(self._length - start, 0)
        if self._drops_short_batch:
            remaining -= remaining % self._round_size
        elif self._sampler.drop_last:
            remaining -= remaining % self._replicas
        self._end: int = start + remaining
        self._rounds = math.ceil(remaining / self._round_size)

    def used_after(self, taken: int) -> int:
        if taken >= self._rounds:
            return self._end
        used = self.start + taken * self._round_size
        if taken > 0 and self._batch_size > 1:
            # A last round with less than a sample for each replica takes some from the round before.
            return min(used, self._end - self._replicas)
        return used

    def __iter__(self) -> Iterator[Any]:
        sampler = self._sampler
        whole: DistributedSampler[int] = DistributedSampler(
            sampler.dataset, num_replicas=1, rank=0, shuffle=sampler.shuffle, seed=sampler.seed
        )
        whole.set_epoch(sampler.epoch)
        order = list(whole)
        for number in range(self._rounds):
            first = self.used_after(number) + sampler.rank
            batch = order[first : self.used_after(number + 1) : self._replicas]
            if not batch:  # As the sampler itself pads: with the start of the order.
                batch = [order[first % self._length]]
            yield batch if self._is_batched else batch[0]


class OrderedRest(RestOfEpoch):
    """The rest of a plain sampler's order. The loader must be started from the random state that the epoch began with.

    It calls `iter()` on the sampler whenever the loader's own batch sampler would, and so gets the same order.
    """

    def __init__(self, loader: Any, start: int) -> None:
        super().__init__(loader, start)
        self._indices: Iterator[int] = iter(())
        self._to_drop = 0

    def used_after(self, taken: int) -> int:
        return min(self.start + taken * self._batch_size, len(self._sampler))

    def draw_order(self) -> None:
        for _ in itertools.islice(self._indices, self._to_drop):
            pass
        self._to_drop = 0

    def __iter__(self) -> Iterator[list[int]]:
        self._indices = iter(self._sampler)
        self._to_drop = self.start
        return self._batches()

    def _batches(self) -> Iterator[list[int]]:
        self.draw_order()
        shortest = self._batch_size if self._drops_short_batch else 1
        while True:
            batch = list(itertools.islice(self._indices, self._batch_size))
            if len(batch) < shortest:
                return
            yield batch
