"""Recording a position in the data: that of the loader which `batches` drives, or of a loader in the state."""

from __future__ import annotations

from typing import Any

from streamckpt.format.names import DATA_POSITION_KEY, EntryPath
from streamckpt.state.compat import loader_private
from streamckpt.state.live import data_position, loaders
from streamckpt.state.live.data_position import DataPosition
from streamckpt.state.live.index import naming_entry
from streamckpt.state.live.position_parts import COMMON, DIGEST
from streamckpt.state.snapshot.recorder import CaptureContext, EntryRecorder


def record_position(recorder: EntryRecorder, position: DataPosition) -> None:
    """Records the position of `batches`. It must add nothing but plain values."""
    stored = position.copy()
    stored.pop("is_common", None)
    stored.pop("has_other_shards", None)
    with naming_entry((DATA_POSITION_KEY,)):
        recorder.add_value((DATA_POSITION_KEY,), stored, CaptureContext(rank_bound=True))
        if "dealing" in position:
            recorder.add_value((DATA_POSITION_KEY, COMMON), _common_part(position), CaptureContext())
            recorder.add_value((DATA_POSITION_KEY, DIGEST), _digest(position), CaptureContext())


def _common_part(position: DataPosition) -> list[Any]:
    """What must be equal on all ranks for the position to carry over to another world size."""
    common = [position["epoch"], position["dealing"], position["samples"]]
    count = position["count"]
    if count is not None:
        common += [count["rows"], count["batch_rows"]]
    return common


def _digest(position: DataPosition) -> str | None:
    """A digest of what may tell one rank's data from another's."""
    if position["dealing"]["kind"] in ("cursor", "opaque"):
        generators = position["generators"][: position["own_generators"]]
        return data_position.digest_of([loader_private.without_worker_seed(position["state"]), generators])
    count = position["count"]
    return None if count is None else data_position.digest_of(count["opening"])


def record_loader(recorder: EntryRecorder, path: EntryPath, loader: Any, context: CaptureContext) -> None:
    """Records a stateful loader in the state."""
    position = loaders.read_loader(loader)
    if context.rank_bound:  # The user has declared it each rank's own, so it must not carry over.
        del position["dealing"]
    recorder.add_value(path, position, context._replace(rank_bound=True))
