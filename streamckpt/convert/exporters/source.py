"""What every output format starts from: the chosen entries of one checkpoint, with sharding undone and dtypes cast."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamckpt.base.errors import UsageError
from streamckpt.base.progress import Progress
from streamckpt.engine.host.runtime import Runtime
from streamckpt.engine.read.reader import CheckpointReader
from streamckpt.engine.read.whole_tensors import TensorConcatenation, WholeTensor
from streamckpt.format.entries import Container, Optimizer, Slot, Tensor
from streamckpt.format.names import starts_with
from streamckpt.format.typed import TENSOR
from streamckpt.state.restore.diagnostics import check_only
from streamckpt.state.restore.ledger import Ledger
from streamckpt.state.restore.options import RestoreOptions
from streamckpt.state.restore.saved_tree import SavedTree
from streamckpt.state.restore.source import CheckpointSource, SavedCopy
from streamckpt.state.tensors.bits import DTYPE_NAMES, DTYPES, integer_view

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}
_CASTABLE = [name for name in DTYPES if "float" in name and not name.endswith("_x2")]  # An _x2 packs two in a byte.


def parse_dtype(dtype: str | torch.dtype | None) -> str | None:
    """The stored name of the dtype that a user asked for."""
    if dtype is None:
        return None
    if isinstance(dtype, torch.dtype):
        name = DTYPE_NAMES.get(dtype)
    else:
        name = str(dtype).lower().removeprefix("torch.")
        name = _SHORT_NAMES.get(name, name)
    if name not in _CASTABLE:
        raise UsageError(
            f"dtype must be a floating type such as 'bfloat16', 'float16' or 'float32', got {dtype!r:.80}."
        )
    return name


class ExportSource:
    """One open checkpoint, with the user's choice of entries and dtype.

    Attributes:
        saved: The saved entries as a tree of their new names.
        ledger: What the user must be warned of, such as copies that differed between ranks.
    """

    def __init__(
        self, runtime: Runtime, reader: CheckpointReader, options: RestoreOptions, dtype: str | None, progress: Progress
    ) -> None:
        self.runtime = runtime
        self.reader = reader
        self.options = options
        self.progress = progress
        self.checkpoint = CheckpointSource(runtime, reader, progress=progress)
        self.saved = SavedTree(self.checkpoint, None, options.rename)
        entries = reader.catalog.entries
        self.ledger = Ledger(len(entries), options.on_resize, has_no_live_state=True)
        check_only(self.saved, options.only)

        self._dtype = dtype
        self._optimizers = [entry.path for entry in entries if isinstance(entry, Optimizer)]
        self._scalar_parameters = {entry.path for entry in entries if isinstance(entry, Slot) and not entry.shape}
        self._quantized = {
            entry.path for entry in entries if isinstance(entry, Container) and entry.type in ("quantized", TENSOR)
        }

    def dtype_of(self, entry: Tensor) -> str:
        """The dtype that a tensor has in the output."""
        if self._dtype is None or entry.dtype not in _CASTABLE:
            return entry.dtype
        is_quantization_scale = entry.path[:-1] in self._quantized
        if is_quantization_scale or entry.form == "numpy" or self._is_optimizer_scalar(entry):
            return entry.dtype
        return self._dtype

    def _is_optimizer_scalar(self, entry: Tensor) -> bool:
        """Whether it is a step count or a rate, which a narrower type would round."""
        if entry.shape or not any(starts_with(entry.path, optimizer) for optimizer in self._optimizers):
            return False
        # The moments of a parameter with no dimensions have none either, and are cast with it.
        return entry.path[-1] == "step" or entry.path[:-1] not in self._scalar_parameters

    def whole_tensor(self, copy: SavedCopy) -> WholeTensor:
        """A saved tensor as it is to be written. Nothing is read yet."""
        entry = copy.tensor
        dtype = self.dtype_of(entry)
        convert = None
        if dtype != entry.dtype:
            convert = functools.partial(_cast, DTYPES[entry.dtype], DTYPES[dtype])
        return WholeTensor(copy.number, copy.holder, entry.shape, dtype, convert)

    def concatenate(self, tensors: list[WholeTensor]) -> TensorConcatenation:
        """The bytes of `tensors` end to end, read as they are needed."""
        return TensorConcatenation(self.reader, self.runtime.pool, tensors, self.progress)


def _cast(stored: torch.dtype, wanted: torch.dtype, elements: NDArray[Any]) -> NDArray[Any]:
    """Converts elements, which come and go as integers of their width."""
    values = torch.from_numpy(np.array(elements)).view(stored)
    return integer_view(values.to(wanted)).numpy()
