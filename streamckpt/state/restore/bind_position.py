"""Binding a position in the data: that of the loader which `batches` drives, or of a loader in the state."""

from __future__ import annotations

from typing import Any

from streamckpt.base.errors import UsageError
from streamckpt.format.names import DATA_POSITION_KEY, EntryPath, show_path
from streamckpt.state.live import loaders
from streamckpt.state.live.data_position import DataPosition
from streamckpt.state.restore.binding import Binding, Builder
from streamckpt.state.restore.saved_tree import SavedNode


def bind_position(binding: Binding) -> DataPosition | None:
    """The position that `batches` is to go on from, or None if this rank has none."""
    saved = binding.saved_by_number
    node = saved.root.children.get(DATA_POSITION_KEY)
    copy = None if node is None else saved.choose_copy(node)
    # On the same world size, a rank that saved none drove no loader.
    if copy is None or (saved.rank is not None and not copy.is_own):
        return None
    if not binding.ledger.admit((DATA_POSITION_KEY,), copy):
        return None
    position: DataPosition = binding.value_of((DATA_POSITION_KEY,), copy)
    return position


def bind_loader(binding: Binding, path: EntryPath, node: SavedNode, loader: Any) -> Builder | None:
    """Binds a stateful loader in the state to the plain value that was saved for it."""
    copy = binding.saved.choose_copy(node)
    assert copy is not None
    if not binding.options.selects(path) or not binding.ledger.admit(path, copy):
        return None
    position = binding.value_of(path, copy)
    if loaders.is_running(loader):
        name = show_path(path)
        raise UsageError(
            f"{name} is a loader whose iterator is already running, and that would not see the restored position.",
            path=name,
            remedy="Restore before iterating, or make a new loader.",
        )
    return lambda: loaders.restore_loader(loader, position)
