"""Recording a position in the data: that of the loader which `batches` drives, or of a loader in the state."""

from __future__ import annotations

from typing import Any

from streamckpt.format.names import DATA_POSITION_KEY, EntryPath
from streamckpt.state.live import loaders
from streamckpt.state.live.data_position import DataPosition
from streamckpt.state.live.index import naming_entry
from streamckpt.state.snapshot.recorder import CaptureContext, EntryRecorder


def record_position(recorder: EntryRecorder, position: DataPosition) -> None:
    """Records the position of `batches`. It must add nothing but plain values."""
    with naming_entry((DATA_POSITION_KEY,)):
        recorder.add_value((DATA_POSITION_KEY,), position, CaptureContext(rank_bound=True))


def record_loader(recorder: EntryRecorder, path: EntryPath, loader: Any, context: CaptureContext) -> None:
    """Records a stateful loader in the state."""
    recorder.add_value(path, loaders.read_loader(loader), context._replace(rank_bound=True))
