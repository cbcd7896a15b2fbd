"""What a caller asks a reader for, and how the elements come back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from numpy.typing import NDArray

from streamckpt.format.boxes import Box


class ReadRequest(Struct, frozen=True, array_like=True, gc=False):
    """A request for one box of one stored tensor. It is plain data, so it can be printed or sent to another rank."""

    entry: int  # The tensor's index in the catalog.
    holder: int  # The rank whose copy is wanted, if each rank stored its own.
    box: Box
    destination: int  # A number of the caller's choice, which comes back with the elements.


# Takes a request's destination, a part of its box, and the elements of that part as integers of the same width.
# The elements are valid only during the call. Several threads may call it at once, with parts that do not overlap.
Receiver = Callable[[int, Box, NDArray[Any]], None]


class HostReceiver(ABC):
    """A `Receiver` some of whose destinations are plain host memory, which the codec can fill without calling it."""

    @abstractmethod
    def __call__(self, destination: int, box: Box, elements: NDArray[Any]) -> None:
        """Takes the elements that cannot be placed directly."""

    @abstractmethod
    def address_of(self, destination: int) -> int | None:
        """Where the request's whole box lies, in row-major order and in the stored dtype. None if it lies otherwise."""
