"""The index of the user's state: its modules, and the names and layouts that they give to parameters."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from streamckpt.base.errors import LayoutError, UnsupportedValueError, UsageError
from streamckpt.base.text import list_some, printable
from streamckpt.format.names import EntryPath, current_name, dotted, encode_key, show_path
from streamckpt.state.adapters import registry
from streamckpt.state.adapters.module import ModuleView, ParameterMember
from streamckpt.state.adapters.optimizer import (
    GROUPS,
    PARAMS,
    STATE,
    OptimizerParameter,
    OptimizerView,
    inner_optimizers_to_save,
)
from streamckpt.state.compat import torch_private
from streamckpt.state.live.reader import StatefulReading, StateReader
from streamckpt.state.tensors.bits import ORDINARY_TYPES
from streamckpt.state.tensors.layout import Layout
from streamckpt.state.values.container_types import items_of
from streamckpt.state.values.containers import holds_live, is_stateful
from streamckpt.state.values.repetition import RepetitionCheck
from streamckpt.state.values.value_types import VALUE_CODEC

Layouts = Mapping[str, Layout | None] | None

_MODULES = "modules"  # The name of the modules' own generators among the random states.
_MAX_SHOWN_DEPTH = 16  # An error shows this many components of a path. A container that holds itself has far more.


class naming_entry:
    """A context that puts an entry's name in front of the message of an error that names no entry yet.

    It is a class because `contextlib.contextmanager` costs several times as much, and it is entered for many entries.
    """

    def __init__(self, path: EntryPath) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            name_entry(error, self._path)


def name_entry(error: BaseException, path: EntryPath) -> None:
    """Does what `naming_entry` does to an error. It is for a handler where even that context costs too much."""
    if isinstance(error, UnsupportedValueError | LayoutError) and error.path is None:
        error.path = show_path(path[:_MAX_SHOWN_DEPTH])
        error.reason = f"{error.path}: {error.reason.rstrip('.')}."
        error.remedy = error.remedy or "Correct it, or leave it out with exclude=[...]."


def check_state(state: object) -> None:
    """Checks the `state` argument of a public call."""
    if not isinstance(state, Mapping):
        raise UsageError(
            f"state must be a mapping, got a {type(state).__name__}.",
            remedy="A state is a dict that gives each object a name, such as {'model': model}.",
        )


def check_layouts(layouts: Layouts) -> None:
    """Checks the `layouts` argument of a public call."""
    if layouts is None:
        return
    remedy = "Pass a dict such as {'model.fc.weight': Layout(shape).split(...)}."
    if not isinstance(layouts, Mapping):
        raise UsageError(f"layouts must be a mapping, got a {type(layouts).__name__}.", remedy=remedy)
    for name, layout in layouts.items():
        if not isinstance(name, str) or not isinstance(layout, Layout | None):
            raise UsageError(
                f"layouts must map entry names to Layouts, got a {type(layout).__name__} for {name!r:.80}.",
                remedy=remedy,
            )


def modules_in(value: object) -> list[nn.Module] | None:
    """The modules that `value` is: itself, or those in a `Parts`. None if it is anything else."""
    parts = _parts_of(value)
    if all(isinstance(part, nn.Module) for part in parts):
        return list(parts)
    return None


def _parts_of(value: object) -> Sequence[Any]:
    parts = registry.parts_of(value)
    return (value,) if parts is None else parts


def read_parts(value: Any, read: Callable[[Any], StatefulReading]) -> tuple[Any, list[OptimizerView]]:
    """Does `StateIndex.read_stateful`, with `read` for each object that is not `Parts`."""
    parts = registry.parts_of(value)
    if parts is None:
        state_dict, view = read(value)
        return state_dict, [] if view is None else [view]

    views = []
    for part in parts:
        if is_stateful(part):
            _, part_views = read_parts(part, read)
            views += part_views
    if len(views) != len(parts):
        raise UnsupportedValueError("Parts takes only modules, or only optimizers")
    if any(view.extras or inner_optimizers_to_save(view.optimizer, view) for view in views):
        raise UnsupportedValueError("an optimizer in Parts may have no state beyond that of its parameters")
    return None, views


def wrapped_optimizers(value: Any, views: list[OptimizerView]) -> dict[str, Any]:
    """The optimizers inside a stateful object that are saved beside it, by name. `views` are from `read_parts`."""
    if registry.is_known_wrapper(value):
        return {}
    return inner_optimizers_to_save(value, views[0] if views else None)


class OptimizedTensor(NamedTuple):
    """A tensor that an optimizer holds, and the parameters that it stands for.

    Attributes:
        parameter: The tensor, as the optimizer has it.
        named: Whether a module of the state names it. If none does, its one member is named by its position.
        members: A (member, position) pair for each parameter in it. The position is the parameter's number in an
            optimizer over the unwrapped model.
    """

    parameter: OptimizerParameter
    named: bool
    members: list[tuple[ParameterMember, int]]


class StateIndex:
    """One reading of a state, for one save or restore. It lets an optimizer's state be stored by parameter name.

    Attributes:
        has_modules: Whether there is any module in the state.
    """

    def __init__(
        self,
        state: Mapping[Any, Any],
        layouts: Layouts,
        path_of_key: Callable[[Any], EntryPath] | None = None,
        reader: StateReader | None = None,
    ) -> None:
        """`path_of_key` gives the path of a top-level key. In a restore, a key like "model.fc" may name a submodule."""
        self._path_of_key = path_of_key
        self._reader = reader or StateReader()
        self._layouts = {current_name(name): layout for name, layout in (layouts or {}).items()}
        self._unused_layouts = {name for name, layout in self._layouts.items() if layout is not None}
        self._repetition = RepetitionCheck()
        self._stateful = list(self._find_stateful((), dict(state)))

        self._modules: list[tuple[EntryPath, ModuleView]] = []
        for path, value in self._stateful:
            with naming_entry(path):
                self._modules += [(path, self.view(module)) for module in modules_in(value) or ()]
        self.has_modules = bool(self._modules)
        if self._layouts:
            for path, view in self._modules:
                with naming_entry(path):
                    view.take_layouts(functools.partial(self._take_layout, path))

    # Modules and their parameters

    def parameters(self) -> Iterator[tuple[EntryPath, torch.Tensor, ParameterMember]]:
        """The parameters of all modules, under each of their names, as (full path, tensor, member).

        The member's own path is relative to its module.
        """
        for prefix, view in self._modules:
            for tensor, member in view.parameters:
                yield prefix + member.path, tensor, member

    @functools.cached_property
    def members(self) -> dict[int, list[ParameterMember]]:
        """The parameters that each tensor stands for, by the tensor's id.

        These have full paths, and the layouts that the user has declared. A tied parameter comes only under its first
        name, and one that several modules have keeps the name that the first gives it.
        """
        members: dict[int, list[ParameterMember]] = {}
        for prefix, view in self._modules:
            members = self._members_of(prefix, view) | members
        return members

    def view(self, module: nn.Module) -> ModuleView:
        """The view of a module. Each module is read only once."""
        return self._reader.read_module(module)

    def views(self) -> Iterable[ModuleView]:
        """The views of all modules that have been read."""
        return self._reader.views.values()

    def trained_paths(self) -> set[EntryPath]:
        """The paths of the parameters that are trainable, or that an optimizer has stepped."""
        stepped: set[int] = set()
        for optimizer in self._local_optimizers():
            states = getattr(optimizer, STATE, {})
            stepped.update(id(parameter) for parameter, state in states.items() if state)
        return {path for path, tensor, member in self.parameters() if member.trainable or id(tensor) in stepped}

    def all_parameters(self) -> Iterator[torch.Tensor]:
        """The parameters of the modules, saved or not, and those of the optimizers. Many come more than once."""
        for _, view in self._modules:
            for tensor, _ in view.parameters:
                # The local shards of a ShardedTensor are listed too.
                if type(tensor) in ORDINARY_TYPES or not torch_private.is_sharded_tensor(tensor):
                    yield tensor
        for optimizer in self._local_optimizers():
            for group in getattr(optimizer, GROUPS, None) or ():
                yield from group[PARAMS]

    def random_states(self) -> dict[str, Any]:
        """What the modules add to the global random states."""
        by_module = {dotted(path): view.random_states() for path, view in self._modules}
        by_module = {name: states for name, states in by_module.items() if states}
        return {_MODULES: by_module} if by_module else {}

    def set_random_states(self, states: Mapping[str, Any]) -> None:
        """Sets the modules' generators, given all the random states."""
        by_module = states.get(_MODULES, {})
        for path, view in self._modules:
            if dotted(path) in by_module:
                view.set_random_states(by_module[dotted(path)])

    # Layouts that the user has declared

    def layout(self, path: EntryPath, value: object = None) -> Layout | None:
        """The layout that is declared for `path`, or else for the parameter `value` under another of its names."""
        if not self._layouts:
            return None
        declared = self._declared_layout(path)
        if declared is not None:
            return declared
        members = self.members.get(id(value))
        return members[0].layout if members else None

    def _declared_layout(self, path: EntryPath) -> Layout | None:
        if not self._layouts:
            return None
        name = current_name(dotted(path))
        self._unused_layouts.discard(name)
        return self._layouts.get(name)

    def _take_layout(self, prefix: EntryPath, path: EntryPath) -> Layout | None:
        name = current_name(dotted((*prefix, *path)))
        self._unused_layouts.discard(name)
        return self._layouts.pop(name, None)

    def check_layouts_used(self) -> None:
        """Raises if a layout is declared for a name that is no parameter's, and that `layout` was never asked about."""
        unused = self._unused_layouts
        if unused:
            unused = unused - {dotted(path) for path, _, member in self.parameters() if not member.layout}
        if unused:
            names = list_some(sorted(map(printable, unused)))
            raise UsageError(
                f"layouts names {names}, but this rank has no such tensor.",
                remedy="Use full entry names without wrapper names, such as 'model.fc.weight'.",
            )

    # Optimizers

    def read_stateful(self, value: Any) -> tuple[Any, list[OptimizerView]]:
        """The state dict of a stateful object that is no module, and its views if it is an optimizer or several.

        The state dict is None where only the views can be read.
        """
        return read_parts(value, self._reader.read_stateful)

    def optimized(self, views: list[OptimizerView]) -> list[list[OptimizedTensor]]:
        """The tensors of each view, with the parameters that they stand for. Positions do not restart at each view."""
        tensors_by_view = []
        position = 0
        for view in views:
            tensors = [
                OptimizedTensor(parameter, id(parameter.model_tensor) in self.members, []) for parameter in view.params
            ]
            if view.is_flat and not all(tensor.named for tensor in tensors):
                raise UnsupportedValueError(
                    "it holds flat partitions, so its model or its engine must be in the state too"
                )
            for tensor, member in self._members_in_plain_order(tensors):
                if member is None:
                    member = ParameterMember((encode_key(position),), trainable=True)
                tensor.members.append((member, position))
                position += 1
            tensors_by_view.append(tensors)
        return tensors_by_view

    def _members_in_plain_order(
        self, tensors: list[OptimizedTensor]
    ) -> list[tuple[OptimizedTensor, ParameterMember | None]]:
        """Each tensor with each of its members, in the order that an optimizer over the unwrapped model would have.

        A tensor that no module names comes once, with None.
        """
        pairs: list[tuple[OptimizedTensor, ParameterMember | None]] = []
        has_flat_tensors = False
        for tensor in tensors:
            if not tensor.named:
                pairs.append((tensor, None))
                continue
            parameter = tensor.parameter
            for member in self.members[id(parameter.model_tensor)]:
                if parameter.elements is not None:
                    layout = member.layout or Layout(parameter.model_tensor.shape)
                    member = member._replace(layout=layout.flat(*parameter.elements))
                pairs.append((tensor, member))
                if member.span is not None or parameter.stands_for is not None:
                    has_flat_tensors = True
        if not has_flat_tensors:
            return pairs

        # Flat tensors hold the parameters in another order than the model's.
        model_order: dict[EntryPath, int] = {}
        for path, _, _ in self.parameters():
            model_order.setdefault(path, len(model_order))

        def by_group_and_model_order(pair: tuple[OptimizedTensor, ParameterMember | None]) -> tuple[int, float]:
            tensor, member = pair
            return tensor.parameter.group, math.inf if member is None else model_order[member.path]

        return sorted(pairs, key=by_group_and_model_order)

    def _local_optimizers(self) -> Iterator[Any]:
        """For each of the state's optimizers, the one that has this rank's parameters and their state."""
        for _, value in self._stateful:
            for part in _parts_of(value):
                if isinstance(part, torch.optim.Optimizer):
                    yield registry.local_optimizer(part)

    # Reading the state

    def _find_stateful(self, path: EntryPath, container: Any) -> Iterator[tuple[EntryPath, Any]]:
        """The stateful objects in a container, at any depth, with their paths."""
        is_top_level = not path
        for key, item in (items_of(container) or {}).items():
            if type(key) is str and type(item) in ORDINARY_TYPES:  # The commonest item, about which nothing can fail.
                continue
            with naming_entry(path):
                if is_top_level and self._path_of_key is not None:
                    item_path = self._path_of_key(key)
                else:
                    item_path = (*path, encode_key(key, VALUE_CODEC))
            with naming_entry(item_path):
                if is_stateful(item):
                    if not is_top_level:
                        registry.refuse_nested_engine(item)
                    yield item_path, item
                elif holds_live(item):
                    self._repetition.check(item)
                    yield from self._find_stateful(item_path, item)

    def _members_of(self, prefix: EntryPath, view: ModuleView) -> dict[int, list[ParameterMember]]:
        """As `members`, for the one module at `prefix`."""
        members: dict[int, list[ParameterMember]] = {}
        for tensor, relative in view.parameters:
            path = (*prefix, *relative.path)
            member = relative._replace(path=path, layout=relative.layout or self._declared_layout(path))
            earlier = members.setdefault(id(tensor), [])
            if not earlier or _is_another_part(member, earlier):
                earlier.append(member)
            elif member.layout is not None and earlier[0].layout is None:
                # The user has declared the layout under the second name of a tied parameter.
                earlier[0] = earlier[0]._replace(layout=member.layout)
        return members


def _is_another_part(member: ParameterMember, earlier: list[ParameterMember]) -> bool:
    """Whether `member` is a further parameter in a flat tensor, and not a second name of a tied one in `earlier`.

    The names of a tied parameter share one layout object, which is how they are recognized.
    """
    return member.span is not None and all(member.layout is not other.layout for other in earlier)
