"""Binding a position in the data: that of the loader which `batches` drives, or of a loader in the state."""

from __future__ import annotations

from typing import Any

from streamckpt.base.errors import UsageError
from streamckpt.format.names import DATA_POSITION_KEY, EntryPath, show_path
from streamckpt.state.live import loaders
from streamckpt.state.live.data_position import DataPosition
from streamckpt.state.live.position_parts import COMMON, DIGEST, Origin
from streamckpt.state.live.stream_match import MOST_OPENINGS_READ
from streamckpt.state.restore.binding import Binding, Builder
from streamckpt.state.restore.saved_tree import SavedNode, SavedTree
from streamckpt.state.restore.source import SavedCopy

_PATH = (DATA_POSITION_KEY,)


def bind_position(binding: Binding) -> DataPosition | None:
    """The position that `batches` is to go on from, or None if this rank has none.

    The loader is not known yet. So this refuses only a position that would carry over to none.
    """
    saved = binding.saved_by_number
    node = saved.root.children.get(DATA_POSITION_KEY)
    copy = None if node is None else saved.choose_copy(node)
    # On the same world size, a rank that saved none drove no loader.
    if node is None or copy is None or (saved.rank is not None and not copy.is_own):
        return None
    position: DataPosition = binding.value_of(_PATH, copy)
    if "dealing" not in position:
        return position if binding.ledger.admit(_PATH, copy) else None

    kind = position["dealing"]["kind"]
    is_common = _is_equal_on_ranks(saved, node.children.get(COMMON))
    has_one_digest = _is_equal_on_ranks(saved, node.children.get(DIGEST))
    is_on_all_ranks = saved.catalog.holder_count(copy.entry) == _saved_world_size(saved)
    position["is_common"] = is_common and is_on_all_ranks
    position["has_other_shards"] = binding.change.has_other_shards

    if copy.is_own:
        fits = kind == "distributed" or not _skips_what_differs(binding) or (is_common and has_one_digest)
    elif kind in ("ordered", "stream"):
        count = position["count"]
        fits = position["is_common"] and count is not None and bool(count["opening"])
    else:
        fits = kind != "opaque" and is_common and has_one_digest
    if not fits:
        binding.ledger.refuse_resizing(_PATH)
        return None
    if not copy.is_own and "origin" not in position:
        position["origin"] = _read_origin(binding, copy, has_one_digest=has_one_digest)
    return position


def _read_origin(binding: Binding, copy: SavedCopy, *, has_one_digest: bool) -> Origin:
    holders = [copy.holder]
    if not has_one_digest:
        holders = binding.saved_by_number.catalog.holders(copy.entry)
    openings = []
    for holder in holders[:MOST_OPENINGS_READ]:
        holders_copy = SavedCopy(copy.number, copy.entry, holder, copy.is_own, copy.differs)
        count = binding.value_of(_PATH, holders_copy)["count"]
        if count is not None:
            openings.append(count["opening"])
    return Origin(ranks=len(holders), openings=openings)


def _saved_world_size(saved: SavedTree) -> int:
    """Every rank saves its random state, so the highest rank that holds anything is the last."""
    return max(stop for ranges in saved.catalog.rank_sets for _, stop in ranges)


def _is_equal_on_ranks(saved: SavedTree, node: SavedNode | None) -> bool:
    """Whether all ranks that saved this plain value saved the same. It reads no receipt."""
    return node is not None and len(node.entries) == 1 and not saved.source.holders_differ(node.entries[0])


def _skips_what_differs(binding: Binding) -> bool:
    """Whether a rank's own position is given up on the same world size, since the rank may now read other data.

    Other shards do not prove that: they also come of going from DDP to FSDP. So it takes `on_resize="skip"`.
    """
    return binding.change.has_other_shards and binding.options.on_resize == "skip"


def bind_loader(binding: Binding, path: EntryPath, node: SavedNode, loader: Any) -> Builder | None:
    """Binds a stateful loader in the state to the plain value that was saved for it."""
    saved = binding.saved_by_number
    copy = saved.choose_copy(node)
    assert copy is not None
    if not binding.options.selects(path):
        return None
    position = binding.value_of(path, copy)
    fits = loaders.fits_loader(position, loader)
    if not copy.is_own or (_skips_what_differs(binding) and "dealing" in position):
        fits = fits and _is_equal_on_ranks(saved, node) and loaders.fits_any_rank(position, loader)
    if not fits:
        binding.ledger.refuse_resizing(path)
        return None
    if loaders.is_running(loader):
        name = show_path(path)
        raise UsageError(
            f"{name} is a loader whose iterator is already running, and that would not see the restored position.",
            path=name,
            remedy="Restore before iterating, or make a new loader.",
        )
    return lambda: loaders.restore_loader(loader, position)
