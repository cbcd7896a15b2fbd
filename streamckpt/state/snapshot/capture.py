"""Walks the live objects of a state and describes them as entries. Nothing here changes them or steps them.

Training waits for this whenever `recapture.py` cannot spare it. So the code that runs for each entry is kept to few
calls, and skips the matching of patterns where there are none.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from streamckpt.base.errors import CheckpointError, UnsupportedValueError
from streamckpt.format.entries import Container, Module, Omitted, Optimizer, Slot
from streamckpt.format.names import RANDOM_STATE_KEY, EntryPath, encode_key, show_path
from streamckpt.format.values import MAX_DEPTH
from streamckpt.state.adapters.module import ModuleView, ParameterMember, PretrainedConfigs
from streamckpt.state.adapters.optimizer import (
    GROUPS,
    OTHER_STATE,
    PARAMS,
    STATE,
    WRAPPED,
    OptimizerView,
    inner_optimizers_to_save,
)
from streamckpt.state.live import loaders
from streamckpt.state.live.data_position import DataPosition
from streamckpt.state.live.half_restored import refuse_half_restored
from streamckpt.state.live.index import OptimizedTensor, StateIndex, modules_in, naming_entry
from streamckpt.state.live.reader import StateReader
from streamckpt.state.snapshot.device_scalars import state_without_waiting
from streamckpt.state.snapshot.options import CaptureOptions
from streamckpt.state.snapshot.position import record_loader, record_position
from streamckpt.state.snapshot.recorder import CaptureContext, CapturedState, EntryRecorder
from streamckpt.state.tensors.placement import devices_used
from streamckpt.state.tensors.shards import PlacedTensor, is_dense, local_shards
from streamckpt.state.values import randomness
from streamckpt.state.values.containers import is_stateful, split_container
from streamckpt.state.values.repetition import RepetitionCheck
from streamckpt.state.values.value_types import VALUE_CODEC


def capture(
    state: Mapping[Any, Any], options: CaptureOptions, position: DataPosition | None, reader: StateReader | None = None
) -> CapturedState:
    """Describes this rank's state, its global random state and its position in the data. It copies no large tensor."""
    index = StateIndex(state, options.layouts, reader=reader)
    walker = StateWalker(index, options)
    walker.children((), state, CaptureContext())
    index.check_layouts_used()
    devices = devices_used(index.all_parameters(), walker.recorder.local_tensors())
    walker.record_globals(devices, position)
    return walker.finish()._replace(devices=tuple(devices))


def is_shaped_like_parameter(key: object, value: object, parameter: torch.Tensor) -> bool:
    """Whether an item of an optimizer's state has one element for each of its parameter's, and so is sharded alike.

    A step count is never taken for such an item, though it has the shape of a parameter with no dimensions.
    """
    return key != "step" and isinstance(value, torch.Tensor) and value.shape == parameter.shape


def member_part(member: ParameterMember, tensor: torch.Tensor) -> torch.Tensor | PlacedTensor:
    """The part of `tensor` that belongs to `member`. The tensor is a parameter, or state that is shaped like one."""
    if member.layout is None:
        return tensor
    if member.span is not None:
        tensor = tensor.detach()[member.span]
    return PlacedTensor(tensor, member.layout, member.declared_ranks)


class StateWalker:
    """Walks a state depth first, decides what each object in it is, and has the recorder make its entries.

    Every value passes through `visit`, so a subclass can override that to recognize more kinds of object. Whatever new
    fact about a module, an optimizer or a tensor it comes to depend on must be added to the outline in `outline.py`.

    Attributes:
        index: The modules, parameters and optimizers of the state.
        options: What is saved, and how.
        has_patterns: Whether there is any `exclude` or `per_rank` pattern to match.
        recorder: Where tensors and plain values go.
        entries: The recorder's own list. The walk appends the entries that have no data, such as containers, directly.
    """

    def __init__(self, index: StateIndex, options: CaptureOptions, recorder: EntryRecorder | None = None) -> None:
        self.index = index
        self.options = options
        self.has_patterns = bool(options.exclude or options.per_rank)
        self.recorder = recorder or EntryRecorder(index)
        self.entries = self.recorder.entries
        self._repetition = RepetitionCheck()

    def visit(self, path: EntryPath, value: Any, context: CaptureContext) -> None:
        """Records `value` and all that is inside it, unless it is excluded."""
        if self.has_patterns:
            if self.options.exclude.match(path):
                return
            if self.options.per_rank.match(path):
                context = context._replace(rank_bound=True)
        try:
            if len(path) > MAX_DEPTH:
                raise UnsupportedValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
            refuse_half_restored(path, (value,))
            if is_dense(value):
                self.recorder.add_tensor(path, value, context)
            elif is_stateful(value):
                self._walk_stateful(path, value, CaptureContext(rank_bound=context.rank_bound, stateful=True))
            elif isinstance(value, torch.nn.Parameter) and not context.role:
                raise UnsupportedValueError("a sparse or quantized parameter can only be stored in a module")
            elif container := split_container(value):
                self._repetition.check(value)
                self.entries.append(
                    Container(
                        path=path,
                        type=container.type,
                        keys=self.keys(path, container.items),
                        detail=container.detail,
                        stateful=context.stateful,
                    )
                )
                self.children(path, container.items, context._replace(stateful=False))
            elif type(value) in randomness.GENERATOR_TYPES:
                self.recorder.add_value(path, value, context._replace(role="random"))
            else:
                self.recorder.add_value(path, value, context)
        except CheckpointError:
            with naming_entry(path):  # It is entered only on an error, to save its cost on every other entry.
                raise

    def children(self, path: EntryPath, items: Mapping[Any, Any], context: CaptureContext) -> None:
        """Visits each of `items` below `path`."""
        for key, item in items.items():
            self.visit((*path, encode_key(key, VALUE_CODEC)), item, context)

    def keys(self, path: EntryPath, items: Mapping[Any, Any]) -> tuple[str, ...]:
        """The keys of `items` as the entry at `path` lists them: encoded, and without those that are excluded."""
        keys = [encode_key(key, VALUE_CODEC) for key in items]
        if len(set(keys)) < len(keys):
            raise UnsupportedValueError("two of its keys would be stored as the same one")
        exclude = self.options.exclude
        if exclude.patterns:
            keys = [key for key in keys if not exclude.match((*path, key))]
        return tuple(keys)

    def record_globals(self, devices: Sequence[torch.device], position: DataPosition | None) -> None:
        """Records the random states of the host and of `devices`, and the position in the data."""
        for name, random_state in randomness.get_global(devices).items():
            self.recorder.add_value((RANDOM_STATE_KEY, name), random_state, CaptureContext(role="random"))
        if position is not None:
            record_position(self.recorder, position)

    def finish(self) -> CapturedState:
        """Ends the walk, and returns what it has found."""
        return self.recorder.finish()

    def _walk_stateful(self, path: EntryPath, value: Any, context: CaptureContext) -> None:
        """Records an object that has a `state_dict()`."""
        modules = modules_in(value)
        if modules is not None:
            self.walk_modules(path, modules, context)
            return
        if loaders.is_stateful_loader(value):
            record_loader(self.recorder, path, value, context)
            return
        state_dict = state_without_waiting(value)  # It is None unless `value` is a GradScaler.
        if state_dict is not None:
            self.visit(path, state_dict, context)
            return
        self._walk_state_dict(path, value, context)

    def _walk_state_dict(self, path: EntryPath, value: Any, context: CaptureContext) -> None:
        """Records an optimizer or any other object by its own state dict, and then the optimizers that it wraps."""
        state_dict, optimizer_views = self.read_stateful(value)
        wrapped = inner_optimizers_to_save(value, optimizer_views[0] if optimizer_views else None)
        _refuse_reserved_keys(state_dict, is_wrapper=bool(wrapped), is_optimizer=bool(optimizer_views))
        if optimizer_views:
            self.walk_optimizers(path, optimizer_views, context._replace(stateful=False))
        else:
            self.visit(path, state_dict, context)
        self.children((*path, WRAPPED), wrapped, context)

    def read_stateful(self, value: Any) -> tuple[Any, list[OptimizerView]]:
        return self.index.read_stateful(value)

    def walk_optimizers(self, path: EntryPath, views: list[OptimizerView], context: CaptureContext) -> None:
        """Records an optimizer, or the several in a `Parts`."""
        OptimizerWalker(self, path, context).walk(views)

    def walk_modules(self, path: EntryPath, modules: list[nn.Module], context: CaptureContext) -> None:
        """Records a module, or the several in a `Parts`."""
        views = [self.index.view(module) for module in modules]
        self._record_module_configs(path, views)
        self._walk_module_items(path, views, rank_bound=context.rank_bound)

    def _record_module_configs(self, path: EntryPath, views: list[ModuleView]) -> None:
        """Records the module's own entry, and one for each Hugging Face model or PEFT adapter inside it."""
        configs: dict[EntryPath, PretrainedConfigs] = {(): PretrainedConfigs()}
        for view in views:
            configs.update(view.configs())
        for name, config in configs.items():
            module_path = (*path, *name)
            if not self.options.exclude.match(module_path):
                is_root = not name
                self.entries.append(Module(path=module_path, stateful=is_root, **config._asdict()))

    def _walk_module_items(self, path: EntryPath, views: list[ModuleView], *, rank_bound: bool) -> None:
        """Records the parameters, buffers and extra state of a module. `Parts` has several views, one for each part."""
        seen: dict[EntryPath, Any] = {}
        for view in views:
            refuse_half_restored(path, view.submodules)
            for name, value in view.items.items():
                if name in seen:
                    if seen[name] is value:
                        continue
                    raise UnsupportedValueError(f"two of its parts both have {show_path(name)}. Give each its own name")
                seen[name] = value

                item_path = (*path, *name)
                role = view.roles.get(name, "buffer")  # Extra state counts as a buffer too.
                if self.options.trainable_only and role == "frozen" and item_path not in self.options.trained:
                    self.entries.append(Omitted(path=item_path))
                else:
                    replicated = role != "buffer"  # Unlike a parameter, a buffer may differ between ranks.
                    self.visit(item_path, value, CaptureContext(role, replicated, rank_bound))


def _refuse_reserved_keys(state_dict: object, *, is_wrapper: bool, is_optimizer: bool) -> None:
    """Raises if a state dict has a key that would clash with the entries that we add below the same path."""
    reserved: list[str] = []
    if is_wrapper:
        reserved.append(WRAPPED)
    if is_optimizer:
        reserved += [PARAMS, OTHER_STATE]
    if isinstance(state_dict, Mapping):
        for key in reserved:
            if key in state_dict:
                raise UnsupportedValueError(f"its state_dict() has the key {key!r}, which is reserved in an optimizer")


class OptimizerWalker:
    """Records one optimizer, or the several in a `Parts` as if they were one.

    Each parameter gets a slot under its name in the model, and its state lies below that slot.
    """

    def __init__(self, walker: StateWalker, path: EntryPath, context: CaptureContext) -> None:
        self._walker = walker
        self._path = path
        self._context = context
        self._seen_members: set[EntryPath] = set()
        # A parameter that no module names, such as an fp32 copy or a parameter of the loss, is stored below the
        # optimizer, since nothing else might store it. In a state with no module, only a wrapped optimizer does that.
        is_wrapped = WRAPPED in path[-2:-1]  # The path of an optimizer inside a wrapper ends in (WRAPPED, its name).
        self._stores_unnamed_parameters = walker.index.has_modules or is_wrapped

    def walk(self, views: list[OptimizerView]) -> None:
        """Records the optimizer's entry, each view's slots and groups, and then the rest of its state dict."""
        walker = self._walker
        path = self._path
        extras = views[0].extras
        walker.entries.append(Optimizer(path=path, stateful=True, type=views[0].type, keys=walker.keys(path, extras)))

        first_group = 0  # Each view's groups are numbered from where those of the view before ended.
        for view, tensors in zip(views, self.tensors_of(views), strict=True):
            refuse_half_restored(path, (view.optimizer,))
            self.walk_parameters(view, tensors, first_group)
            groups = dict(enumerate(view.settings, start=first_group))
            walker.children((*path, GROUPS), groups, self._context)
            first_group += len(view.settings)
        walker.children(path, extras, self._context)

    def tensors_of(self, views: list[OptimizerView]) -> list[list[OptimizedTensor]]:
        return self._walker.index.optimized(views)

    def walk_parameters(self, view: OptimizerView, tensors: list[OptimizedTensor], first_group: int) -> None:
        """Records a slot for each named parameter that `tensors` stand for. A flat tensor stands for several."""
        recorder = self._walker.recorder
        overlap = self._walker.options.overlap
        changes_only_in_step = view.changes_only_in_step()
        defers_state = changes_only_in_step and overlap != "none"
        defers_parameters = changes_only_in_step and overlap == "all"
        parameter_context = self._context._replace(replicated=True, deferred=False)
        state_context = self._context._replace(replicated=True, deferred=defers_state)

        for parameter, is_named, members in tensors:
            if not is_named and self._stores_unnamed_parameters:
                first_member, _ = members[0]  # An unnamed tensor has only this member.
                self._walker.visit((*self._path, PARAMS, *first_member.path), parameter.tensor, parameter_context)
            if not parameter.local:  # Another rank keeps its state.
                continue
            for member, position in members:
                if member.path in self._seen_members:
                    raise UnsupportedValueError(f"it holds {show_path(member.path)} more than once")
                self._seen_members.add(member.path)

                shards = recorder.parameter_shards.get(id(parameter.tensor))
                if shards is None:
                    shards = local_shards(member_part(member, parameter.tensor))
                if defers_parameters:
                    recorder.defer_parameter(shards)
                if member.layout and not shards.boxes and math.prod(shards.shape) > 0:
                    # This rank holds none of the parameter, and records no slot: under some wrappers it has a step
                    # count for it, and under others no state at all.
                    continue

                slot = Slot(
                    path=(*self._path, STATE, *member.path),
                    position=position,
                    group=parameter.group,
                    settings=first_group + parameter.group,
                    dtype=shards.dtype,
                    shape=shards.shape,
                    device=shards.device,
                )
                self._walk_slot(slot, member, parameter.tensor, view.state.get(parameter.key), state_context)

    def _walk_slot(
        self,
        slot: Slot,
        member: ParameterMember,
        parameter: torch.Tensor,
        state: dict[Any, Any] | None,
        context: CaptureContext,
    ) -> None:
        """Records a slot and its member's share of `state`, which is None if the parameter has no state yet."""
        walker = self._walker
        if walker.has_patterns:
            if walker.options.exclude.match(slot.path):
                return
            if walker.options.per_rank.match(member.path):  # A parameter that is per rank has per-rank state too.
                context = context._replace(rank_bound=True)
        if state is None:
            walker.entries.append(slot)
            return

        walker.entries.append(replace(slot, keys=walker.keys(slot.path, state)))
        for key, value in state.items():
            if (member.layout or member.span) and is_shaped_like_parameter(key, value, parameter):
                value = member_part(member, value)
            elif member.span and isinstance(value, torch.Tensor):
                value = value.clone()  # Or the members, which share one step count here, would be stored as tied.
            walker.visit((*slot.path, encode_key(key, VALUE_CODEC)), value, context)
