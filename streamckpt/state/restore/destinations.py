"""Writing the elements that a source delivers into the tensors behind a plan's destinations."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from streamckpt.base.errors import LayoutError
from streamckpt.engine.read.requests import HostReceiver
from streamckpt.format.boxes import Box
from streamckpt.state.live.index import name_entry
from streamckpt.state.restore.plan import Destination
from streamckpt.state.restore.source import RestoreSource
from streamckpt.state.tensors import device as device_module
from streamckpt.state.tensors import self_overlap
from streamckpt.state.tensors.bits import CARRIERS, DTYPES, as_array, integer_view, require_memory
from streamckpt.state.tensors.device import Device
from streamckpt.state.tensors.upload import Uploader


class _Target(NamedTuple):
    """A destination that takes its elements as arrays, in the form that is fastest to write to."""

    memory: NDArray[Any] | torch.Tensor  # An array if it is on the host and needs no conversion.
    element_dtype: torch.dtype  # What the delivered elements are viewed as, before they are copied into a tensor.
    device: Device | None  # The GPU that it is on.


class DestinationWriter(HostReceiver):
    """The local memory of a plan's destinations, in the same order."""

    def __init__(self) -> None:
        self._destinations: list[Destination] = []
        self._views: list[torch.Tensor] = []
        self._addresses: list[int | None] = []  # Once reading begins, of those that the codec can fill.
        self._targets: dict[int, _Target] = {}  # Each is made when it is first needed.
        self._overlapping: dict[int, torch.Tensor] = {}  # The views that may overlap. `_views` has stand-ins.
        self._uploaders: dict[Device, Uploader] = {}

    def add(self, destination: Destination, view: torch.Tensor, *, may_overlap: bool) -> None:
        """Makes `view` the memory of the next destination. `may_overlap` is about the tensor that it is a part of."""
        if may_overlap:
            self._overlapping[len(self._views)] = view
            view = torch.empty(view.shape, dtype=view.dtype, device=view.device)
        self._destinations.append(destination)
        self._views.append(view)

    def fill_from(self, source: RestoreSource) -> None:
        """Reads what `source` has prepared, and returns once the data has arrived on every device."""
        self._addresses = list(map(_host_address, self._destinations, self._views))
        with contextlib.ExitStack() as stack:
            for device in set(map(device_module.device_of, self._views)):
                if device is not None:
                    self._uploaders[device] = stack.enter_context(contextlib.closing(Uploader(device)))
            source.read(self)
        for index, view in self._overlapping.items():
            self_overlap.copy_into(view, self._views[index])
        for index, view in self._overlapping.items():  # Only now, since two boxes of a tensor may overlap too.
            if not self_overlap.holds(view, self._views[index]):
                raise self_overlap.cannot_hold_error(self._destinations[index].path)

    def address_of(self, destination: int) -> int | None:
        return self._addresses[destination]

    def __call__(self, destination: int, box: Box, elements: NDArray[Any]) -> None:
        target = self._targets.get(destination)
        if target is None:
            target = _target_of(self._destinations[destination], self._views[destination])
            self._targets[destination] = target
        index = box.slices_in(self._destinations[destination].box)
        if isinstance(target.memory, np.ndarray):
            np.copyto(target.memory[index], elements)
            return
        with torch.inference_mode():  # It allows writing to parameters and to inference tensors alike.
            if target.device is None:
                target.memory[index].copy_(torch.from_numpy(np.array(elements)).view(target.element_dtype))
            else:
                self._uploaders[target.device].put(target.memory[index], elements, target.element_dtype)


def _host_address(destination: Destination, view: torch.Tensor) -> int | None:
    """Where the codec may write the stored bytes of the destination's whole box, if anywhere.

    The codec checks nothing, and users' code has run since the tensor was bound. So this looks at the tensor again.
    """
    try:
        if view.shape != destination.box.size or view.dtype != DTYPES[destination.dtype]:
            raise LayoutError("its shape or dtype changed during the restore, as through another object's state_dict()")
        require_memory(view)
    except LayoutError as error:
        name_entry(error, destination.path)
        raise
    if not view.is_cpu or device_module.device_of(view) is not None:
        return None
    address = view.data_ptr()  # It is 0 for a tensor that has no memory of its own.
    return address if address and view.is_contiguous() and _keeps_bits(destination, view) else None


def _keeps_bits(destination: Destination, view: torch.Tensor) -> bool:
    """Whether the memory is to get the stored bits, with no conversion."""
    return destination.dtype == destination.stored_dtype and not view.is_conj() and not view.is_neg()


def _target_of(destination: Destination, view: torch.Tensor) -> _Target:
    device = device_module.device_of(view)
    stored_dtype = DTYPES[destination.stored_dtype]
    if not _keeps_bits(destination, view):
        return _Target(view, stored_dtype, device)
    integers = integer_view(view)  # No kernel alters their bits.
    is_on_host = device is None and view.is_cpu
    return _Target(as_array(integers) if is_on_host else integers, CARRIERS[stored_dtype.itemsize], device)
