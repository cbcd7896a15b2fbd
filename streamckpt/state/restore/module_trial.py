"""The trial of one module: calling its `load_state_dict` with items that do not fit, and seeing which it takes."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from streamckpt.base.errors import CheckpointError
from streamckpt.format.names import EntryPath
from streamckpt.state.adapters.module import ModuleView
from streamckpt.state.compat import torch_private
from streamckpt.state.restore.offers import Offers
from streamckpt.state.tensors.sampling import fingerprint
from streamckpt.state.tensors.shards import local_shards


class ModuleMisfits(NamedTuple):
    """The items, relative to a module, that it is handed as they were saved.

    Attributes:
        reshaped: Those that have another shape.
        unsaved: Those that only the module has. They are left out of what it is given.
        unknown: Those that only the checkpoint has.
    """

    reshaped: set[EntryPath]
    unsaved: set[EntryPath]
    unknown: set[EntryPath]


def try_on_module(
    offers: Offers, path: EntryPath, view: ModuleView, restored: dict[EntryPath, Any], misfits: ModuleMisfits
) -> None:
    """Loads the module, and notes in `offers` which of the misfits it has accepted."""
    watched = {name: view.items[name] for name in misfits.reshaped | misfits.unsaved}
    signs_before = {name: _signs_of(item) for name, item in watched.items()}
    left_over: list[set[EntryPath]] = []  # What torch found missing or unexpected, if the load came that far.

    def note_left_over(module: torch.nn.Module, keys: Any) -> None:
        left_over.append(set(map(view.tree.path_of_key, [*keys.missing_keys, *keys.unexpected_keys])))
        keys.missing_keys.clear()  # The second binding decides whether those are errors.
        keys.unexpected_keys.clear()

    has_failed = False
    with view.module.register_load_state_dict_post_hook(note_left_over):
        try:
            view.module.load_state_dict(view.state_dict_to_load(restored, without=misfits.unsaved))
        except Exception as error:
            has_failed = True
            offers.note_error(path, error)

    changed = {name for name, item in watched.items() if _signs_of(item) != signs_before[name]}
    if has_failed:
        offers.has_changed |= bool(changed)
        return
    if left_over:
        rejected = set().union(*left_over)
        if not rejected <= misfits.unsaved | misfits.unknown:  # A key was renamed to one that does not fit either.
            rejected |= misfits.unknown
    else:
        # The module loads in its own way, and may ignore what it does not know. So only a change counts.
        rejected = misfits.unsaved - changed
        if not changed & misfits.unsaved:
            rejected |= misfits.unknown
    accepted = set().union(*misfits) - rejected
    offers.accept(((*path, *name) for name in accepted), view.module)


def _signs_of(item: Any) -> Hashable:
    """A value that differs once a tensor has been written to or resized."""
    if isinstance(item, torch.Tensor):
        with contextlib.suppress(CheckpointError):  # It is lazy, or has inner tensors.
            shards = local_shards(item)
            return shards.shape, *torch_private.versions([item]), *map(fingerprint, shards.views)
    return None
