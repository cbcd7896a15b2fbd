"""The part of the walk over a state that records an optimizer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from msgspec.structs import replace

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.format.entries import Entry, Optimizer, Slot
from streamckpt.format.names import EntryPath, encode_key, show_path
from streamckpt.state.adapters.module import ParameterMember
from streamckpt.state.adapters.optimizer import GROUPS, PARAMS, STATE, WRAPPED, OptimizerView
from streamckpt.state.adapters.parameter_state import is_shaped_like_parameter, member_part, state_part
from streamckpt.state.live.half_restored import refuse_half_restored
from streamckpt.state.live.index import OptimizedTensor, StateIndex
from streamckpt.state.snapshot.options import CaptureOptions
from streamckpt.state.snapshot.recorder import CaptureContext, EntryRecorder
from streamckpt.state.tensors.shards import outer_shards
from streamckpt.state.values.value_types import VALUE_CODEC


class Walker(Protocol):
    """What an optimizer's walk needs of the `StateWalker` that it is a part of."""

    index: StateIndex
    options: CaptureOptions
    has_patterns: bool
    recorder: EntryRecorder
    entries: list[Entry]

    def visit(self, path: EntryPath, value: Any, context: CaptureContext) -> None: ...

    def children(self, path: EntryPath, items: Mapping[Any, Any], context: CaptureContext) -> None: ...

    def keys(self, path: EntryPath, items: Mapping[Any, Any]) -> tuple[str, ...]: ...


class OptimizerWalker:
    """Records one optimizer, or the several in a `Parts` as if they were one.

    Each parameter gets a slot under its name in the model, and its state lies below that slot.
    """

    def __init__(self, walker: Walker, path: EntryPath, context: CaptureContext) -> None:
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
        has_names = any(parameter.name is not None for parameter in views[0].params[:1])  # All have one, or none.
        keys = walker.keys(path, extras)
        walker.entries.append(Optimizer(path=path, stateful=True, type=views[0].type, keys=keys, has_names=has_names))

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
            if parameter.is_master or (not is_named and self._stores_unnamed_parameters):
                first_member, _ = members[0]  # Such a tensor has only this member.
                stored = member_part(first_member, parameter.tensor)
                self._walker.visit((*self._path, PARAMS, *first_member.path), stored, parameter_context)
            if not parameter.local:  # Another rank keeps its state.
                continue
            for member, position in members:
                if member.path in self._seen_members:
                    raise UnsupportedValueError(f"it holds {show_path(member.path)} more than once")
                self._seen_members.add(member.path)

                shards = recorder.parameter_shards.get(id(parameter.tensor))
                if shards is None:
                    if torch.nn.parameter.is_lazy(parameter.tensor):
                        self._walker.entries.append(self._lazy_slot(member, position, parameter.group, first_group))
                        continue
                    shards = outer_shards(member_part(member, parameter.tensor))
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

    def _lazy_slot(self, member: ParameterMember, position: int, group: int, first_group: int) -> Slot:
        """The slot of a lazy parameter that has no shape yet."""
        return Slot(
            path=(*self._path, STATE, *member.path),
            position=position,
            group=group,
            settings=first_group + group,
            dtype="float32",
            shape=(),
            described=False,
        )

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
            item_context = context
            if is_shaped_like_parameter(key, value, parameter):
                value = state_part(member, parameter, value)
            else:
                if member.span and isinstance(value, torch.Tensor):
                    value = value.clone()  # Or the members, which share one step count here, would be stored as tied.
                if key != "step":  # Anything else, such as a norm of this rank's shard, may differ between ranks.
                    item_context = context._replace(replicated=False)
            walker.visit((*slot.path, encode_key(key, VALUE_CODEC)), value, item_context)
