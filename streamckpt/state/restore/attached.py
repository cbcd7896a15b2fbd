"""Reading what was attached to a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.format.entries import Container, Tensor, Value
from streamckpt.format.names import ATTACHED_KEY, decode_key, show_path
from streamckpt.state.restore.ledger import Ledger
from streamckpt.state.restore.saved_tree import SavedNode, SavedTree
from streamckpt.state.restore.source import RestoreSource
from streamckpt.state.restore.targets import Targets
from streamckpt.state.values.attachments import MAX_FILE_BYTES, is_safe_file_name


def read_attached(source: RestoreSource) -> dict[str, Any]:
    """By name, each config as plain values, and each set of files as a dict of bytes. It replaces a prepared read."""
    if not any(entry.path[0] == ATTACHED_KEY for entry in source.catalog.entries):
        return {}
    saved = SavedTree(source, None, None)
    targets = Targets(source, Ledger(len(source.catalog.entries), "raise", has_no_live_state=True), cast=False)
    attached: dict[str, Any] = {}
    files: dict[str, dict[str, Callable[[], torch.Tensor]]] = {}
    for key, node in saved.root.children[ATTACHED_KEY].children.items():
        name = str(decode_key(key))
        copy = saved.choose_copy(node)
        if copy is not None and isinstance(copy.entry, Value):
            attached[name] = source.value(copy)
        elif copy is not None and isinstance(copy.entry, Container):
            attached[name] = {}
            files[name] = _plan_files(saved, node, targets)
        else:
            raise _damaged(source, node)

    targets.allocate()
    source.prepare(targets.plan.requests)
    targets.fill()
    for name, tensors in files.items():
        attached[name] = {file: tensor().numpy().tobytes() for file, tensor in tensors.items()}
    return attached


def read_attached_files(source: RestoreSource) -> dict[str, dict[str, bytes]]:
    """As `read_attached`, but without the configs."""
    containers = [entry.path for entry in source.catalog.entries if isinstance(entry, Container)]
    names = {str(decode_key(path[1])) for path in containers if path[0] == ATTACHED_KEY and len(path) > 1}
    if not names:
        return {}
    return {name: files for name, files in read_attached(source).items() if name in names}


def _plan_files(saved: SavedTree, folder: SavedNode, targets: Targets) -> dict[str, Callable[[], torch.Tensor]]:
    tensors = {}
    room = MAX_FILE_BYTES
    for key, node in folder.children.items():
        name = decode_key(key)
        copy = saved.choose_copy(node)
        if copy is None or not isinstance(copy.entry, Tensor) or not is_safe_file_name(name):
            raise _damaged(saved.source, node)
        room -= copy.entry.nbytes
        if room < 0 or copy.entry.dtype != "uint8" or copy.entry.form != "tensor":
            raise _damaged(saved.source, node)
        tensors[name] = targets.for_state_dict(node.path, copy, None, None, torch.device("cpu"))
    return tensors


def _damaged(source: RestoreSource, node: SavedNode) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{source.name} is damaged: {show_path(node.path)} is neither a value nor a file with a safe name and size."
    )
