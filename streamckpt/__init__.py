"""Compressed background checkpoints for PyTorch that resume bit for bit on any world size."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .format.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CheckpointTimeoutError,
    CheckpointWarning,
    CorruptCheckpointError,
    DaemonError,
    FormatVersionError,
    HostMemoryError,
    LayoutError,
    MissingExtraError,
    RankMismatchError,
    ReplicaMismatchError,
    ResizeError,
    StateMismatchError,
    StorageAccessError,
    StorageError,
    SupersededError,
    UnsupportedValueError,
    UsageError,
)

if TYPE_CHECKING:
    from .checkpointer import Checkpointer
    from .job.handle import SaveHandle, SaveStats
    from .listing import Checkpoint, checkpoints, verify
    from .live_model import full_state_dict, load_full_state_dict, static_model
    from .loading import Restored, load
    from .merging import merge
    from .saving import save
    from .state.layout import Layout
    from .state.tree import Parts

# Imported on first use, so that listing a run does not wait for torch.
_HOMES = {
    "Checkpoint": "listing",
    "Checkpointer": "checkpointer",
    "Layout": "state.layout",
    "Parts": "state.tree",
    "Restored": "loading",
    "SaveHandle": "job.handle",
    "SaveStats": "job.handle",
    "checkpoints": "listing",
    "full_state_dict": "live_model",
    "load": "loading",
    "load_full_state_dict": "live_model",
    "merge": "merging",
    "save": "saving",
    "static_model": "live_model",
    "verify": "listing",
}

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointNotFoundError",
    "CheckpointTimeoutError",
    "CheckpointWarning",
    "Checkpointer",
    "CorruptCheckpointError",
    "DaemonError",
    "FormatVersionError",
    "HostMemoryError",
    "Layout",
    "LayoutError",
    "MissingExtraError",
    "Parts",
    "RankMismatchError",
    "ReplicaMismatchError",
    "ResizeError",
    "Restored",
    "SaveHandle",
    "SaveStats",
    "StateMismatchError",
    "StorageAccessError",
    "StorageError",
    "SupersededError",
    "UnsupportedValueError",
    "UsageError",
    "checkpoints",
    "full_state_dict",
    "load",
    "load_full_state_dict",
    "merge",
    "save",
    "static_model",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'streamckpt' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
