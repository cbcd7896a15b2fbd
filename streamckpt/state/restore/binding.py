"""What the binders have in common.

To bind is to pair a saved entry with the live object of the same name. Binding changes no live object. It adds to the
plan and to the ledger, and returns a builder. That is called once all ranks have agreed and the tensors are read.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from streamckpt.base.errors import CheckpointError
from streamckpt.format.entries import Module, Tensor
from streamckpt.format.names import EntryPath, decode_key, dotted, lies_in
from streamckpt.format.typed import Place, Reviver, Typed, in_plain_form
from streamckpt.state.live.index import StateIndex, modules_in
from streamckpt.state.restore.layout_change import LayoutChange
from streamckpt.state.restore.ledger import Ledger
from streamckpt.state.restore.offers import Offers
from streamckpt.state.restore.options import RestoreOptions
from streamckpt.state.restore.saved_tree import AllowedHolders, SavedNode, SavedTree
from streamckpt.state.restore.source import SavedCopy
from streamckpt.state.restore.stages import Stages
from streamckpt.state.restore.targets import Targets
from streamckpt.state.tensors.placement import device_like
from streamckpt.state.tensors.shards import local_shards
from streamckpt.state.values.containers import ABSENT
from streamckpt.state.values.known_classes import DoesNotFit, KnownClasses, show_name
from streamckpt.state.values.value_types import VALUE_CODEC

# Returns the restored value, after calling `load_state_dict` if it is an object. The tensors must have been read.
# Where a binder returns None in place of one, the live value stays as it is.
Builder = Callable[[], Any]


def _saved_device(entry: Tensor) -> torch.device:
    return device_like(entry.device)


# Gives the ids that an optimizer's state dict is to have for the parameters with these paths.
NameParameters = Callable[[list[EntryPath]], list[str]]


class BindContext(NamedTuple):
    """What an entry inherits from the entries above it."""

    # Whether it is part of some object's state dict. If not, it is in the user's own containers, which are refilled.
    in_state_dict: bool = False
    holders: AllowedHolders = None  # The saving ranks whose copies may be chosen, or None for all.
    device_for: Callable[[Tensor], torch.device] = _saved_device  # Where a new tensor goes.
    like: Any = None  # The parameter that it is optimizer state of. A new composite of its shape is sharded like it.
    may_adapt: bool = False  # Whether it goes to an object's own load, which might take what does not fit.
    takes_anything: bool = False  # Whether it is a module's extra state, which need not be like the live one.
    name_parameters: NameParameters | None = None  # For an optimizer that comes back as a dict. None numbers them.


IN_PLACE = BindContext()
IN_STATE_DICT = BindContext(in_state_dict=True)

# Binds any one entry: its live name, its saved node if there is one, and its live value or ABSENT.
# The binders of modules and optimizers are given this for their contents.
BindEntry = Callable[[EntryPath, SavedNode | None, Any, BindContext], Builder | None]


@dataclass(frozen=True)
class Binding:
    """One rank's restore as the binders see it: they pair `saved` with `index`, and add to `ledger` and `targets`."""

    # On the same world size, this rank's own copies are here those of the rank with its number, whatever it holds now.
    saved_by_number: SavedTree
    index: StateIndex  # Of the live state.
    options: RestoreOptions
    ledger: Ledger
    targets: Targets
    change: LayoutChange
    classes: KnownClasses
    offers: Offers
    refilled: set[int] = field(default_factory=set)  # The ids of the live objects that have been given their contents.

    @functools.cached_property
    def saved(self) -> SavedTree:
        """The saved tree. What a rank saved for itself, such as a scheduler's rates, is void if it has other layers."""
        if self.change.has_other_layers:
            return self.saved_by_number.as_seen_by_no_rank()
        return self.saved_by_number

    @functools.cached_property
    def stages(self) -> Stages:
        return Stages(self.saved, self.index, self.options)

    def has_metadata(self, node: SavedNode) -> bool:
        """Whether a module or a part of one was saved with its metadata. An import or format 1 has none."""
        entry = next((entry for below in node.walk() for entry in self.saved.entries_of(below)), None)
        return entry is not None and lies_in(entry.path, self._modules_with_metadata)

    @functools.cached_property
    def _modules_with_metadata(self) -> set[EntryPath]:
        """Their paths before any renaming."""
        entries = self.saved.catalog.entries
        return {entry.path for entry in entries if isinstance(entry, Module) and entry.metadata is not None}

    def value_of(self, path: EntryPath, copy: SavedCopy, live: Any = None) -> Any:
        """The plain value that was saved at `path`, to take the place of `live`. If it does not fit, that is noted."""
        return self.saved.source.value(copy, self._reviver(path, live))

    def key_of(self, path: EntryPath, encoded: str) -> Any:
        """The key that `encoded` stands for in the container at `path`."""
        return decode_key(encoded, VALUE_CODEC, self._reviver(path, None))

    def _reviver(self, path: EntryPath, live: Any) -> Reviver:
        def revive(value: Typed, place: Place) -> Any:
            self.classes.add(live)
            counterpart = live if place.is_outermost else None
            cls = self.classes.find(value.class_name, value.kind, counterpart)
            self.note_class(path, value.class_name, cls)
            try:
                if cls is not None:
                    return self.classes.build(cls, value, counterpart)
            except DoesNotFit as misfit:
                self.ledger.mismatch(path, misfit.reason)
            return in_plain_form(value, place)

        return revive

    def note_class(self, path: EntryPath, class_name: str, cls: type | None) -> None:
        """Notes if a typed value comes back in its plain form, or with a class of another name."""
        findings = self.ledger.findings
        if cls is None:
            noted = findings.in_plain_form
        elif not self.classes.goes_by(cls, class_name):
            noted = findings.in_another_class
        else:
            return
        name = (f"{dotted(path)} ({show_name(class_name)})",)
        if name not in noted[-1:]:
            noted.append(name)

    def note_missing(self, path: EntryPath, live: Any) -> None:
        """Notes that nothing was saved for `live`. For a module, it notes each item of its state dict."""
        if live is ABSENT or self.options.exclude.match(path):
            return
        paths = [path]
        modules = modules_in(live)
        if modules:
            paths = [(*path, *name) for module in modules for name in self.index.view(module).items]
        self.ledger.findings.missing.extend(filter(self.options.selects, paths))

    def note_excluded(self, path: EntryPath, tensor: Any) -> None:
        """Notes an excluded tensor, so that a write to it under a tied name can be reported."""
        with contextlib.suppress(CheckpointError):  # It may have been excluded because it cannot be stored.
            self.ledger.excluded[path] = local_shards(tensor, self.index.layout(path, tensor))
