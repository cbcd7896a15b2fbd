"""The error for a damaged data file, which names the tensors that it affects."""

from __future__ import annotations

from collections.abc import Iterable

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.base.text import list_some
from streamckpt.engine.read.ranges import PieceRead
from streamckpt.engine.run.metadata_io import DAMAGE_ADVICE
from streamckpt.format.names import show_path
from streamckpt.storage import Storage

_INCREMENTAL_ADVICE = "An incremental checkpoint needs the rest of its run. Take one out with `streamckpt copy`."


def damaged_file_error(storage: Storage, key: str, reads: Iterable[PieceRead], reason: str) -> CorruptCheckpointError:
    """The error for a data file that is damaged where it holds the tensors of `reads`."""
    path = storage.show(key)
    tensor_names = dict.fromkeys(show_path(read.tensor.path) for read in reads)
    is_outside_the_step = key.startswith("../")  # The URL is a step's folder, and the file is an earlier save's.
    return CorruptCheckpointError(
        f"{path} is damaged where it holds {list_some(tensor_names)}: {reason}.",
        path=path,
        remedy=_INCREMENTAL_ADVICE if is_outside_the_step else DAMAGE_ADVICE,
    )
