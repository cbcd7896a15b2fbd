"""Copying restored data to a GPU."""

from __future__ import annotations

import queue
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from streamckpt.format.codec.buffers import MAX_CHUNK_SIZE
from streamckpt.state.tensors.device import Device, Event, Transfer
from streamckpt.state.tensors.pinning import PinnedArena

_BUFFER_COUNT = 8


class _Buffer(NamedTuple):
    """Room for one chunk in the page-locked memory."""

    start: int
    last_copy: Event | None  # The buffer may be filled again once this has happened.


class Uploader:
    """Copies chunks to one device through a few page-locked buffers, so that decoding and copying overlap.

    Several threads may call `put` at once.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memory = PinnedArena(_BUFFER_COUNT * MAX_CHUNK_SIZE)
        self._buffers: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()
        for index in range(_BUFFER_COUNT):
            self._buffers.put(_Buffer(start=index * MAX_CHUNK_SIZE, last_copy=None))
        self._memory.prepare(device, threads=1)
        self._memory.wait()
        device.side_follows_compute()  # Earlier compute may still be using the destinations.

    def put(self, destination: torch.Tensor, elements: NDArray[Any], dtype: torch.dtype) -> None:
        """Queues a copy of `elements`, read as `dtype`, into `destination`. The caller may reuse `elements` at once."""
        start, last_copy = self._buffers.get()
        try:
            if last_copy is not None:
                self._device.host_waits(last_copy)
            buffer_range = slice(start, start + elements.nbytes)
            buffer_array = self._memory.arena.data[buffer_range].view(elements.dtype).reshape(elements.shape)
            np.copyto(buffer_array, elements)
            buffer_tensor = self._memory.bytes[buffer_range].view(dtype).view(elements.shape)
            last_copy = self._device.copy([Transfer(destination, [buffer_tensor])])
        finally:
            self._buffers.put(_Buffer(start, last_copy))

    def close(self) -> None:
        """Waits until all copies have arrived, and unpins the buffers."""
        self._device.host_waits(self._device.copy([]))  # Copying nothing gives an event that follows all copies.
        self._memory.close()
        # The events are dropped now. Left to the garbage collector, one might be destroyed in a forked DataLoader
        # worker, and that would abort the worker.
        while not self._buffers.empty():
            self._buffers.get()
