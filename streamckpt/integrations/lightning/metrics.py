"""Telling which of a Lightning trainer's metrics are new."""

from __future__ import annotations

from typing import Any

import torch

from streamckpt.integrations._shared import numeric_metrics


class MetricTracker:
    """Tells when each of the trainer's metrics was logged. `callback_metrics` keeps a value until the next replaces it.

    Attributes:
        since_last_save: The newest value of each metric that has been logged since the last save began.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._seen: dict[str, Any] = {}  # These tensors stay alive, so no new one can get the memory of one.
        self.since_last_save: dict[str, Any] = {}

    def take_new(self) -> dict[str, Any]:
        """Returns the metrics that have been logged since the last call."""
        current = numeric_metrics(self._trainer.callback_metrics)
        new = {name: value for name, value in current.items() if not _is_same_record(value, self._seen.get(name))}
        self._seen = current
        self.since_last_save |= new
        return new

    def latest(self) -> dict[str, Any]:
        """The value of each metric as of the last `take_new`, for a checkpoint."""
        return {name: value for name, value in self._seen.items() if type(value) in (torch.Tensor, int, float)}

    def restore(self, latest: dict[str, Any]) -> None:
        """Puts saved metrics back, and not as new ones. A scheduler or a callback may ask before they are logged."""
        self._trainer.callback_metrics.update(latest)
        self._seen = numeric_metrics(self._trainer.callback_metrics)

    def note_save(self) -> None:
        self.since_last_save = {}


def _is_same_record(value: object, earlier: object) -> bool:
    """Whether both come from one logging of a metric. No value is read: that waits for a GPU, and values may repeat.

    Lightning copies each value that is logged, and may hand out a new view of that copy whenever it is asked.
    """
    if value is earlier:
        return True
    if not isinstance(value, torch.Tensor) or not isinstance(earlier, torch.Tensor):
        return False
    has_memory = value.data_ptr() != 0  # A subclass that wraps another tensor has none of its own.
    return has_memory and value.data_ptr() == earlier.data_ptr()
