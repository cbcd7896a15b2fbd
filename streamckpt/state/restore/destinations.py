"""Writing the elements that a source delivers into the tensors behind a plan's destinations."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamckpt.engine.read.requests import HostReceiver
from streamckpt.format.boxes import Box
from streamckpt.state.restore.plan import Destination
from streamckpt.state.restore.source import RestoreSource
from streamckpt.state.tensors import device as device_module
from streamckpt.state.tensors.bits import CARRIERS, DTYPES, as_array, integer_view
from streamckpt.state.tensors.device import Device
from streamckpt.state.tensors.upload import Uploader


class DestinationWriter(HostReceiver):
    """The local memory of a plan's destinations, in the same order."""

    def __init__(self) -> None:
        self._destinations: list[Destination] = []
        self._views: list[torch.Tensor] = []
        self._devices: list[Device | None] = []  # The GPU that each is on.
        self._addresses: list[int | None] = []  # Of those that the codec can fill, once reading begins.
        self._uploaders: dict[Device, Uploader] = {}

    def add(self, destination: Destination, view: torch.Tensor) -> None:
        """Makes `view` the memory of the next destination."""
        if view.shape != destination.box.size:  # The codec writes to its address without a check of its own.
            raise ValueError(f"a shard of the shape {tuple(view.shape)} cannot hold the box {destination.box}")
        self._destinations.append(destination)
        self._views.append(view)
        self._devices.append(device_module.device_of(view))

    def fill_from(self, source: RestoreSource) -> None:
        """Reads what `source` has prepared, and returns once the data has arrived on every device."""
        self._addresses = [self._find_address(destination) for destination in range(len(self._views))]
        with contextlib.ExitStack() as stack:
            for device in set(self._devices):
                if device is not None:
                    self._uploaders[device] = stack.enter_context(contextlib.closing(Uploader(device)))
            source.read(self)

    def address_of(self, destination: int) -> int | None:
        return self._addresses[destination]

    def _find_address(self, destination: int) -> int | None:
        view = self._views[destination]
        is_on_host = view.is_cpu and self._devices[destination] is None
        if is_on_host and view.is_contiguous() and self._keeps_bits(destination):
            return view.data_ptr()
        return None

    def _keeps_bits(self, destination: int) -> bool:
        """Whether the destination's memory is to get the stored bits, with no conversion."""
        view = self._views[destination]
        stored_dtype = DTYPES[self._destinations[destination].stored_dtype]
        return view.dtype == stored_dtype and not view.is_conj() and not view.is_neg()

    def __call__(self, destination: int, box: Box, elements: NDArray[Any]) -> None:
        target = self._views[destination]
        device = self._devices[destination]
        index = box.slices_in(self._destinations[destination].box)
        element_dtype = DTYPES[self._destinations[destination].stored_dtype]
        with torch.inference_mode():  # It allows writing to parameters and to inference tensors alike.
            keeps_bits = self._keeps_bits(destination)
            if keeps_bits:  # They are copied as integers, which no kernel alters.
                target = integer_view(target)
                element_dtype = CARRIERS[element_dtype.itemsize]

            if device is not None:
                self._uploaders[device].put(target[index], elements, element_dtype)
            elif keeps_bits and target.is_cpu:
                np.copyto(as_array(target)[index], elements)
            else:
                target[index].copy_(torch.from_numpy(np.array(elements)).view(element_dtype))
