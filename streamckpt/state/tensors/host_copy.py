"""Large copies within host memory, which several threads can share."""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np
import torch

from streamckpt.format.codec import chunk_codec
from streamckpt.format.codec.buffers import Placement, address_of
from streamckpt.state.tensors.bits import as_array

Pair = tuple[torch.Tensor, torch.Tensor]  # (destination, source)
Pairs = list[Pair]

_SLICE_BYTES = 32 << 20  # A larger tensor is cut into slices of this size, so that threads can share it.
_PAST_CACHE_FROM = 256 << 10  # For fewer bytes, calling the kernel costs more than it saves.


def _plain_copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Copies on this thread alone. torch's copy would take all of training's cores."""
    into = as_array(destination)
    values = as_array(source)
    is_one_run = values.flags.c_contiguous and values.dtype == into.dtype and values.shape == into.shape
    if is_one_run and values.nbytes >= _PAST_CACHE_FROM and chunk_codec.can_place():
        # The kernel writes past the cache. That is faster by half, and leaves the cache to training.
        whole = Placement(offset=0, address=address_of(into), size=values.nbytes)
        chunk_codec.place(values.reshape(-1).view(np.uint8), [whole])
    else:
        np.copyto(into, values)


class HostCopy:
    """Copies that are cut into slices. Any thread that has time may `copy_remaining`, and one must `finish`.

    The tensors must have a dtype that NumPy knows, and each destination must be contiguous. The object is false if it
    was given nothing to copy.
    """

    def __init__(self, pairs: Pairs, copy: Callable[[torch.Tensor, torch.Tensor], None] = _plain_copy) -> None:
        self._copy_slice = copy
        self._slices: list[Pair | None] = []  # A slice becomes None once it is copied.
        for destination, source in pairs:
            if source.nbytes > _SLICE_BYTES and source.is_contiguous():
                self._slices += zip(_split(destination), _split(source), strict=True)
            else:
                self._slices.append((destination, source))
        # An interrupt may leave one held. So its thread can take it again, and `copy_remaining` waits for none.
        self._locks = [threading.RLock() for _ in self._slices]
        self._not_begun = iter(range(len(self._slices)))  # All threads share it, so each index goes to one of them.

    def __bool__(self) -> bool:
        return bool(self._slices)

    def copy_remaining(self) -> None:
        """Copies slices until each has been begun. Other threads may still be copying theirs when it returns."""
        for index in self._not_begun:
            lock = self._locks[index]
            if lock.acquire(blocking=False):  # Otherwise the thread that finishes has it.
                try:
                    self._copy(index)
                finally:
                    lock.release()

    def finish(self) -> None:
        """Returns when all is copied, even a slice that another thread failed to copy.

        Nothing is copied after this call, even if it raises.
        """
        try:
            self.copy_remaining()
            for index, lock in enumerate(self._locks):
                with lock:
                    self._copy(index)
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Waits for the slices that are being copied, and drops the others."""
        for index, lock in enumerate(self._locks):
            with lock:
                self._slices[index] = None

    def _copy(self, index: int) -> None:
        """Copies one slice unless that is done. The caller holds its lock."""
        pair = self._slices[index]
        if pair is not None:
            self._copy_slice(*pair)
            self._slices[index] = None


def _split(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    slices: tuple[torch.Tensor, ...] = tensor.view(-1).split(_SLICE_BYTES // tensor.itemsize)
    return slices
