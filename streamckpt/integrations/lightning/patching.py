"""Wrapping a method of one of the trainer's loops, in a way that leaves the trainer fit to be pickled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


class Wrapped:
    """Stands in for a method of `loop`, and passes each call on to `wrapper(original, *arguments)`.

    A pickled loop has the plain method. A loader's spawned workers get the trainer along with its data module.
    """

    def __init__(self, loop: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._place = (loop, name)
        self._original = getattr(loop, name)
        self._wrapper = wrapper

    def __call__(self, *arguments: Any) -> Any:
        return self._wrapper(self._original, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._place


@contextlib.contextmanager
def wrapping(loop: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within the block, this method of `loop` is `Wrapped`."""
    setattr(loop, name, Wrapped(loop, name, wrapper))
    try:
        yield
    finally:
        delattr(loop, name)
