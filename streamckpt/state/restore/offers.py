"""Giving an object's own load the chance to take what does not fit, as by renaming, resizing or creating it.

A first binding finds the misfits. If all of them lie in objects that might adapt, a **trial** hands those objects the
misfits, with their live values for all the rest. A second binding then finds the state as they have left it. It hands
over again what was accepted and still does not fit, such as a key that a hook renames, and refuses the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from streamckpt.base.text import first_line, printable
from streamckpt.format.names import EntryPath, show_path, starts_with
from streamckpt.state.snapshot.recorder import REPLICATED_FROM
from streamckpt.state.values.containers import map_leaves

_LONGEST_COMPLAINT = 300


class Offers:
    """The misfits of one restore, and what came of offering them. In the first binding there are none.

    Attributes:
        paths: The misfits that any rank has.
        is_trial: Whether they are being offered for the first time.
        has_changed: Whether the trial has changed the state.
        complaints: The errors that objects raised in the trial, as sentences.
        strays: As in `Findings`.
    """

    def __init__(self, paths: Iterable[EntryPath] = ()) -> None:
        self.paths = frozenset(paths)
        self.is_trial = bool(self.paths)
        self.has_changed = False
        self.complaints: list[str] = []
        self.strays: list[EntryPath] = []
        self._prefixes = {path[:length] for path in self.paths for length in range(1, len(path) + 1)}
        self._accepted: set[tuple[int, EntryPath]] = set()  # With the id of the module, or of None, that has accepted.

    def includes(self, path: EntryPath, module: object = None) -> bool:
        """Whether this item is to be handed over as it was saved. A `module` may be one of several under one name."""
        if self.is_trial:
            return path in self._prefixes
        return (id(module), path) in self._accepted

    def accept(self, paths: Iterable[EntryPath], module: object = None) -> None:
        for path in paths:
            self._accepted.add((id(module), path))
            self.has_changed = True

    def note_error(self, path: EntryPath, error: Exception) -> None:
        text = " ".join(str(error).split()) if isinstance(error, RuntimeError) else first_line(error)
        detail = printable(f"{type(error).__name__}: {text}"[:_LONGEST_COMPLAINT])
        self.complaints.append(f"The load_state_dict of {show_path(path)} did not take that either ({detail}).")

    def try_on_object(self, path: EntryPath, live: Any, before: Any, given: Any, load: Callable[[], None]) -> None:
        """Calls `load`, which passes `given` to an object whose state dict is `before`. A refusal is undone."""
        attributes = getattr(live, "__dict__", {})
        earlier_attributes = dict(attributes)
        earlier_state = map_leaves(before, _copy_if_small)
        try:
            load()
        except Exception as error:
            self.note_error(path, error)
        else:
            if not _has_copied_foreign_keys(live, before, given):
                self.accept(offered for offered in self.paths if starts_with(offered, path))
                return
        attributes.clear()
        attributes.update(earlier_attributes)
        try:
            live.load_state_dict(earlier_state)  # It may have changed its lists and tensors in place.
        except Exception:
            self.has_changed = True


def _copy_if_small(leaf: Any) -> Any:
    return leaf.detach().clone() if type(leaf) is torch.Tensor and leaf.nbytes < REPLICATED_FROM else leaf


def _has_copied_foreign_keys(live: Any, before: Any, given: Any) -> bool:
    """Whether an object that was given other keys in place of its own has merely stored those, and renamed nothing."""
    if not isinstance(before, Mapping) or not isinstance(given, Mapping) or before.keys() <= given.keys():
        return False
    return any(key in live.state_dict() for key in given.keys() - before.keys())
