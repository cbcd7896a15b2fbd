"""`merge`: from a sharded checkpoint to a whole model, in one process and with no model code."""

from __future__ import annotations

import os
from typing import Literal

import torch

from .engine.progress import SILENT, Progress
from .engine.runtime import Runtime
from .export import checkpoint, safetensors, torch_file
from .export.source import Source, parse_dtype
from .format.errors import UsageError, one_of
from .format.names import Names, Patterns
from .format.units import parse_size
from .listing import open_checkpoint
from .state.choice import Choice
from .state.saved import Rename
from .storage import StorageOptions, Url, pinned

Format = Literal["safetensors", "torch", "streamckpt"]
_TORCH_FILE = "state.pt"


def merge(
    url: Url,
    out: Url,
    step: int | None = None,
    *,
    only: Names = None,
    rename: Rename = None,
    dtype: str | torch.dtype | None = None,
    format: Format = "safetensors",
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Writes the latest checkpoint of a run, or `step`, to `out` with its sharding undone."""
    choice = Choice(Patterns(only, "only"), Patterns(None, "exclude"), rename)
    run_merge(url, out, step, choice, dtype, format, max_shard_size, overwrite, storage_options, SILENT)


def run_merge(
    url: Url,
    out: Url,
    step: int | None,
    choice: Choice,
    dtype: str | torch.dtype | None,
    format: Format,
    max_shard_size: int | str,
    overwrite: bool,
    storage_options: StorageOptions,
    progress: Progress,
) -> None:
    one_of("format", format, Format)
    limit, cast = parse_size(max_shard_size, "max_shard_size"), parse_dtype(dtype)
    folder, file = _place(out, format)
    with Runtime(url, storage_options) as runtime, runtime.beside(folder, storage_options) as target:
        reader = open_checkpoint(runtime, step)
        reader.refuse_as_output(target, is_run=format == "streamckpt")
        source = Source(runtime, reader, choice, cast, progress)
        if format == "safetensors":
            safetensors.write(source, target, file, limit, overwrite)
        elif format == "torch":
            torch_file.write(source, target, file or _TORCH_FILE, overwrite)
        else:
            checkpoint.write(source, target, overwrite)


def _place(out: Url, format: Format) -> tuple[str, str | None]:
    """The folder, and the name of the file if `out` names one."""
    text = pinned(out)
    is_folder = os.fspath(out).endswith("/") or os.path.isdir(text) or format == "streamckpt"
    if format == "safetensors" and not is_folder and text.endswith((".pt", ".pth")):
        raise UsageError("The output is named like a torch file.\nPass format='torch', or name a folder.")
    if is_folder or (format == "safetensors" and not text.endswith(".safetensors")):
        return text, None
    folder, _, file = text.rpartition("/")
    return folder + "/", file
