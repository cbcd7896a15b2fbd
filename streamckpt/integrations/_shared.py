"""What the integrations have in common."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..checkpointer import Checkpointer


class Bookkeeping:
    """A framework's own records. They are restored whole, whatever they look like before."""

    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self._read, self.ready = read, False
        self.restored: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._read() if self.ready else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored = state


def checkpointer(url: Any, state: Mapping[str, Any], options: Mapping[str, Any]) -> Checkpointer:
    """The framework drives the loop as `steps()` would, so SIGTERM is held back by default here too."""
    default: dict[str, Any] = {"signals": threading.current_thread() is threading.main_thread()}
    return Checkpointer(url, state, **default | dict(options))


def scalars(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in metrics.items()
        if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    }
