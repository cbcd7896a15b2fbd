"""The seam in front of CUDA. Staging and restore use only these calls, so tests can put a simulated device here."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch

from ..engine.arena import Arena
from ..format.errors import warn
from ..format.text import name_size
from . import private
from .host_copy import Pairs

_PORTABLE = 1  # cudaHostRegisterPortable: page-locked for all devices.


class Device(Protocol):
    """A device with a compute stream, which is the calling thread's current one, and a side stream for copies."""

    def pin(self, address: int, size: int) -> str | None:
        """Page-locks host memory. Returns the reason if it cannot."""

    def unpin(self, address: int) -> None: ...

    def side_follows_compute(self) -> None:
        """Later work on the side stream waits for the work that the compute stream has now."""

    def copy(self, pairs: Pairs) -> Any:
        """Queues (destination, source) copies on the side stream, and returns an event that follows them."""

    def compute_waits(self, event: Any) -> None: ...

    def host_waits(self, event: Any) -> None: ...


class Cuda:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side = torch.cuda.Stream(device)

    def _runtime_call(self, name: str, *arguments: int) -> int:
        def call() -> int:
            torch.cuda.set_device(self._device)
            return int(getattr(torch.cuda.cudart(), name)(*arguments))

        # A failure leaves an error pending on its thread, and the next kernel launched there would raise it.
        with ThreadPoolExecutor(1) as throwaway:
            return throwaway.submit(call).result()

    def pin(self, address: int, size: int) -> str | None:
        code = self._runtime_call("cudaHostRegister", address, size, _PORTABLE)
        return f"cudaHostRegister returned {code}" if code else None

    def unpin(self, address: int) -> None:
        self._runtime_call("cudaHostUnregister", address)

    def side_follows_compute(self) -> None:
        self._side.wait_stream(torch.cuda.current_stream(self._device))

    def copy(self, pairs: Pairs) -> Any:
        with torch.cuda.device(self._device), torch.cuda.stream(self._side):
            private.copy_all(pairs, non_blocking=True)
            event = torch.cuda.Event(blocking=True)  # A host that waits for it sleeps rather than spins.
            event.record(self._side)
        return event

    def compute_waits(self, event: Any) -> None:
        torch.cuda.current_stream(self._device).wait_event(event)

    def host_waits(self, event: Any) -> None:
        with torch.cuda.device(self._device):
            event.synchronize()


_cuda = functools.cache(Cuda)  # Streams come from a small pool, so each device keeps one.


def device_of(tensor: torch.Tensor) -> Device | None:
    """None where a plain blocking copy is all there is: the CPU, and accelerators other than CUDA."""
    return _cuda(tensor.device) if tensor.is_cuda else None


class Pinned:
    """An arena that is page-locked once a device is to use it. No copy may be under way when it is closed."""

    def __init__(self, size: int) -> None:
        self.arena = Arena(size)
        self.bytes = torch.from_numpy(self.arena.data)
        self._tried = False
        self._pinned_by: Device | None = None

    def pin(self, device: Device) -> None:
        if self._tried:
            return
        self._tried = True
        if reason := device.pin(self.arena.memory.ctypes.data, self.arena.memory.nbytes):
            warn(
                f"Could not page-lock {name_size(self.arena.size)} of host memory ({reason}). "
                "Checkpoints stay correct, but copies between host and GPU will block training."
            )
        else:
            self._pinned_by = device

    def close(self) -> None:
        if self._pinned_by is not None:
            self._pinned_by.unpin(self.arena.memory.ctypes.data)
            self._pinned_by = None
