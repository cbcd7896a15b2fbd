"""What the integrations have in common."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from streamckpt.api.checkpointer import Checkpointer
from streamckpt.base.errors import warn_in_background
from streamckpt.base.text import printable
from streamckpt.state.values.containers import map_leaves
from streamckpt.storage.masking import mask_urls_in


class Bookkeeping:
    """A stateful object that stands in the state for a framework's own records.

    Its `state_dict()` is empty until `start_reading`. So a resume has no live records to match the saved ones
    against, and restores them whole.

    Args:
        read: Returns the live records.

    Attributes:
        restored: The records that a resume has restored, or None. It is for the integration to apply them.
    """

    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self._read = read
        self._is_reading = False
        self.restored: dict[str, Any] | None = None

    def start_reading(self) -> None:
        """Makes `state_dict` return the live records from now on. Call it after the resume."""
        self._is_reading = True

    def state_dict(self) -> dict[str, Any]:
        return self._read() if self._is_reading else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored = state


class _FromDevice(NamedTuple):
    """A tensor that was on an accelerator, on its way to other ranks."""

    on_host: torch.Tensor


def share_records(records: Any, broadcast: Callable[[Any], Any], device: torch.device) -> Any:
    """Gives all ranks the records of rank 0, with the tensors that were on its accelerator on their own `device`.

    A pickled tensor keeps its device's number, so sending it as it is would open rank 0's GPU in every rank.
    """

    def to_host(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
            return _FromDevice(leaf.cpu())
        return leaf

    def to_device(leaf: Any) -> Any:
        if type(leaf) is _FromDevice:
            return leaf.on_host.to(device)
        return leaf

    received = broadcast(map_leaves(records, to_host))
    return map_leaves(received, to_device)


def tell(message: str) -> None:
    """Warns, on the first rank only. It never raises, since the other ranks would then be left waiting."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        warn_in_background(message)


def shown(url: str) -> str:
    """A path or URL for a message, without credentials."""
    return printable(mask_urls_in(url))


def make_checkpointer(url: Any, state: Mapping[str, Any], options: Mapping[str, Any]) -> Checkpointer:
    """A Checkpointer for a loop that a framework drives.

    As in `steps()`, SIGTERM is held back by default until a save is made. That default holds only on the main thread,
    since no other can handle signals.
    """
    arguments = dict(options)
    arguments.setdefault("signals", threading.current_thread() is threading.main_thread())
    return Checkpointer(url, state, **arguments)


def schedule_save(checkpointer: Checkpointer) -> None:
    """Makes a save due at this step's end, for a framework's own schedule. `max_unsaved` may put it off."""
    checkpointer._loop.schedule_save()


def end_step(checkpointer: Checkpointer, step: int, metrics: Mapping[str, Any], carried: Mapping[str, Any]) -> bool:
    """As `maybe_save`, but a save that is made when due also stores the `carried` metrics. Returns whether it saves."""
    return checkpointer._loop.end_step(step, metrics, carried=carried).pending is not None


def on_any_rank(checkpointer: Checkpointer, call: str, is_true: bool) -> bool:
    """Collective. Whether any rank says so. Unlike a framework's own collectives, it does not wait for a GPU."""
    with checkpointer._lifetime.using() as job:
        return any(job.ranks.gather(call, lambda: is_true, bool))


def wait_until_stored(checkpointer: Checkpointer, step: int) -> bool:
    """Collective. Waits for the save of `step`. Returns False if `max_unsaved` has made a warning of its failure."""
    with checkpointer._lifetime.using() as job:

        def is_stored() -> bool:
            job.uploads.settle(training_at=step)
            return job.uploads.saved_step() == step

        return all(job.ranks.gather(f"waiting for the save of step {step}", is_stored, bool))


def commit_last_save(checkpointer: Checkpointer, step: int) -> None:
    """Collective. Saves `step` and waits for the commit. A failure is raised on all ranks."""
    checkpointer.save(step)
    with checkpointer._lifetime.using() as job:
        job.ranks.agree(f"waiting for the save of step {step}", job.uploads.settle)


def numeric_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a framework's metrics that are one number each."""
    return {name: value for name, value in metrics.items() if _is_number(value)}


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, int | float)
