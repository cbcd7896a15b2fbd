"""The objects that a failed restore left half changed. Saving one would pass the mixture off as a checkpoint."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from streamckpt.base.errors import CheckpointError, UsageError, join_lines
from streamckpt.format.names import EntryPath, show_path

PARTLY_RESTORED = "The state is now partly restored, and cannot be saved until a restore succeeds."


class _Unfinished(NamedTuple):
    """The restores that have begun on one object and have not succeeded.

    Attributes:
        reference: A weak reference to the object. It removes this record when the object is freed.
        selections: The selection of each of those restores.
    """

    reference: weakref.ref[object]
    selections: set[Hashable]


_unfinished: dict[int, _Unfinished] = {}  # By the id of the object.
# The objects of each restore that is under way, under a token. Only a failure marks them one by one.
_changing: dict[object, list[object]] = {}


@contextlib.contextmanager
def changing(objects: list[object], selection: Hashable = None) -> Iterator[None]:
    """Marks `objects` as half restored until the block has succeeded. An error from the block says so too.

    `selection` is the restore's `only` and `exclude` patterns, or None if it restores everything. A restore with a
    selection clears only the marks of failed restores that had the same one. A restore of everything clears all.
    """
    token = object()
    _changing[token] = objects
    try:
        with _saying_partly_restored():
            yield
    except BaseException:
        for each in objects:
            _mark(each, selection)
        del _changing[token]  # If the marking itself is interrupted, the objects stay listed there.
        raise
    del _changing[token]
    if _unfinished:
        for each in objects:
            _unmark(each, selection)


@contextlib.contextmanager
def _saying_partly_restored() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        error.remedy = join_lines(error.remedy, PARTLY_RESTORED)
        raise
    except Exception as error:
        raise CheckpointError(f"{type(error).__name__}: {error}", remedy=PARTLY_RESTORED) from error


def refuse_half_restored(path: EntryPath, objects: Iterable[object]) -> None:
    """Raises if any of `objects`, which make up the entry at `path`, is half restored."""
    if not _unfinished and not _changing:
        return
    changing_ids = {id(each) for restored in list(_changing.values()) for each in restored}
    if any(id(each) in _unfinished or id(each) in changing_ids for each in objects):
        raise UsageError(
            f"{show_path(path)} was left partly restored by a load that failed, so it cannot be saved.",
            remedy="Restore it from a good checkpoint first: all of it, or with the same only= and exclude=.",
        )


def _mark(value: object, selection: Hashable) -> None:
    key = id(value)
    try:
        reference = weakref.ref(value, lambda _: _unfinished.pop(key, None))
    except TypeError:  # It takes no weak reference, so it cannot be tracked.
        return
    record = _unfinished.setdefault(key, _Unfinished(reference, set()))
    record.selections.add(selection)


def _unmark(value: object, selection: Hashable) -> None:
    record = _unfinished.get(id(value))
    if record is None:
        return
    record.selections.discard(selection)
    if selection is None or not record.selections:
        del _unfinished[id(value)]
