"""The private names of torch's and torchdata's loaders that carrying a position over needs."""

from __future__ import annotations

import copy
from typing import Any

from torch.utils.data import DataLoader

from streamckpt.state.compat.class_names import is_a
from streamckpt.state.compat.torch_private import is_torchdata_loader


def copy_with(loader: Any, **attributes: Any) -> Any:
    """A shallow copy of a DataLoader with other `attributes`, and with no iterator or workers yet."""
    other = copy.copy(loader)
    vars(other).update(attributes)  # A DataLoader refuses to have its samplers assigned.
    forget_progress(other)
    return other


def forget_progress(component: Any) -> None:
    """Makes the next `iter()` of a loader or a sampler begin anew: with new workers, and without a loaded state."""
    if isinstance(component, DataLoader):
        component._iterator = None
    if is_torchdata_loader(component):
        component._initial_iter_for_state_dict = False
        component.next_iter_state = None
    if is_a(component, "torchdata", "StatefulDistributedSampler"):
        component.next_yielded = None


def has_dataset_state(state: dict[str, Any]) -> bool:
    """Whether a StatefulDataLoader's state holds one of its dataset, or of that dataset's iterator."""
    by_worker = [state]
    if "_snapshot" in state:
        by_worker = list(state["_snapshot"]["_worker_snapshots"].values())
    for own in by_worker:
        fetcher = own.get("fetcher_state") or {}
        if own.get("dataset_state") is not None or fetcher.get("dataset_iter_state") is not None:
            return True
    return False


def batches_since_snapshot(state: dict[str, Any]) -> int:
    """How many batches a StatefulDataLoader with workers drops after it has loaded this state."""
    return int(state.get("_steps_since_snapshot", 0))


def without_worker_seed(state: Any) -> Any:
    """A loader's state without the seed of torchdata's workers, which may differ between ranks at one position."""
    try:
        snapshot = state["_snapshot"]
        main = {**snapshot["_main_snapshot"], "_base_seed": None}
    except (TypeError, LookupError):
        return state
    return {**state, "_snapshot": {**snapshot, "_main_snapshot": main}}
