"""The view of an optimizer: its state and settings by parameter, and a way to load them that alters none of it."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from streamckpt.state.adapters.optimizer_tensors import TensorKeeper
from streamckpt.state.compat import torch_private
from streamckpt.state.values.containers import holds_live

# These are keys of torch's state dict, and also the names of the entries below an optimizer.
STATE = "state"
GROUPS = "param_groups"
PARAMS = "params"
# These name entries only.
OTHER_STATE = "other_state"  # What an optimizer keeps in its `state` under a key that is no parameter.
WRAPPED = "wrapped"  # The optimizers inside a wrapper.

UNKNOWN_TYPE = ""  # The type of an optimizer that was imported from a state dict.

_PARAM_NAMES = "param_names"
_MEMBERSHIP = (PARAMS, _PARAM_NAMES)  # The keys of a group that say what is in it. All others are its settings.
_MAX_SEARCHED_ITEMS = 1024  # A larger list or dict is not searched for inner optimizers.


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group without its parameters: the learning rate and the like."""
    return {key: value for key, value in group.items() if key not in _MEMBERSHIP}


class OptimizerParameter(NamedTuple):
    """A tensor that an optimizer steps.

    Attributes:
        tensor: The tensor.
        key: The key of its state in the view's `state`.
        group: The index of its parameter group.
        name: Its name, if it was given to the optimizer with one.
        local: Whether this rank keeps its state.
        stands_for: The model's parameter, if the tensor is a copy or a view that is stepped in its place.
        elements: Which of that parameter's local elements it has, as (start, stop), if it is a flat part of them.
        is_master: Whether it is a copy in full precision. That is stored below the optimizer, under `params`.
    """

    tensor: torch.Tensor
    key: Any
    group: int
    name: str | None = None
    local: bool = True
    stands_for: torch.Tensor | None = None
    elements: tuple[int, int] | None = None
    is_master: bool = False

    @property
    def model_tensor(self) -> torch.Tensor:
        """The tensor by which a module may know it."""
        return self.tensor if self.stands_for is None else self.stands_for


class OptimizerView(abc.ABC):
    """An optimizer's state at one moment. A subclass says how it is read, in its constructor, and how it is loaded.

    Attributes:
        optimizer: The optimizer that steps on this rank.
        params: The tensors that it steps, group by group.
        keys: The keys of `params`.
        state: The state of each tensor that has any, by its key.
        settings: The settings of each parameter group.
        extras: Whatever else its state dict has.
        is_flat: Whether its tensors are flat partitions, so that only the module's view knows the parameters in them.
        covers_inner_optimizers: Whether the view has the state of any optimizer inside this one. If not, those are
            saved too.
        has_optional_extras: Whether a restore may go without any of `extras`, as when another optimizer was saved.
    """

    is_flat = False
    has_optional_extras = False
    covers_inner_optimizers = True

    def __init__(
        self,
        optimizer: Any,
        *,
        params: list[OptimizerParameter],
        state: dict[Any, dict[Any, Any]],
        settings: list[dict[str, Any]],
    ) -> None:
        self.optimizer = optimizer
        self.params = params
        self.keys = {param.key for param in params}
        self.state = state
        self.settings = settings
        self.extras: dict[Any, Any] = {}

    @property
    def type(self) -> str:
        """The name of the optimizer's class."""
        return type(self.optimizer).__name__

    def required_settings(self) -> set[str]:
        """The settings that another class of optimizer must have saved, for its state to pass as this one's."""
        return set(getattr(self.optimizer, "defaults", {}))

    def changes_only_in_step(self) -> bool:
        """Whether torch's global step hook is sure to run before the state changes. A CUDA graph runs no hooks."""
        is_torch_optimizer = type(self.optimizer).__module__.startswith("torch.optim.")
        return is_torch_optimizer and not any(group.get("capturable") for group in self.settings)

    @abc.abstractmethod
    def load(
        self, state: dict[Any, Any], settings: list[dict[str, Any]], extras: dict[Any, Any], keeper: TensorKeeper
    ) -> None:
        """Replaces the optimizer's state, settings and extras. Each has the form of the attribute of that name."""


class StateDictView(OptimizerView):
    """The view of an optimizer whose state dict has the form of torch's own."""

    covers_inner_optimizers = False

    def __init__(self, optimizer: Any, state_dict: dict[str, Any]) -> None:
        self._packed_groups = state_dict[GROUPS]  # They have keys in place of the parameters.
        params = []
        for index, (group, packed) in enumerate(zip(optimizer.param_groups, self._packed_groups, strict=True)):
            names = group.get(_PARAM_NAMES) or [None] * len(group[PARAMS])
            for tensor, key, name in zip(group[PARAMS], packed[PARAMS], names, strict=True):
                params.append(OptimizerParameter(tensor, key, index, name))
        settings = [settings_of(group) for group in self._packed_groups]
        super().__init__(optimizer, params=params, state=state_dict[STATE], settings=settings)

        self.extras = {key: value for key, value in state_dict.items() if key not in (STATE, GROUPS)}
        other_state = {key: value for key, value in self.state.items() if key not in self.keys}
        if other_state:
            self.extras[OTHER_STATE] = other_state

    def load(
        self, state: dict[Any, Any], settings: list[dict[str, Any]], extras: dict[Any, Any], keeper: TensorKeeper
    ) -> None:
        groups = []
        for group_settings, packed in zip(settings, self._packed_groups, strict=True):
            membership = {key: packed[key] for key in _MEMBERSHIP if key in packed}
            groups.append({**group_settings, **membership})
        all_state = {**state, **extras.pop(OTHER_STATE, {})}
        load_exactly(self.optimizer, {STATE: all_state, GROUPS: groups, **extras}, keeper)


def view_of_state_dict(value: Any, state_dict: Any) -> OptimizerView | None:
    """The view of `value`, if its state dict has the form of that of torch's optimizers. Else None."""
    try:
        view = StateDictView(value, state_dict)
        if all(isinstance(view.state.get(param.key, {}), dict) for param in view.params):
            return view
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        pass
    return None


# Optimizers inside other objects


def inner_optimizers_to_save(value: object, view: OptimizerView | None) -> dict[str, Any]:
    """The optimizers inside a wrapper that must be saved beside it, by name. `view` is the wrapper's, if it has one.

    A wrapper's `state_dict()` often leaves out their state, or their fp32 copies of the parameters.
    """
    if view is not None and view.covers_inner_optimizers:
        return {}
    if not _stands_in_for_an_optimizer(value):
        return {}
    outer_state = None if view is None else getattr(value, STATE, None)
    found = {}
    for name, inner in _inner_optimizers(value).items():
        if inner.state is outer_state:  # The wrapper's view has this state already.
            continue
        if view is None or not _only_passes_on(view, inner):
            found[name] = inner
    return found


def parameters_inside(value: object) -> list[torch.Tensor]:
    """The parameters of the optimizers that an object has among its attributes."""
    groups = [group for inner in _inner_optimizers(value).values() for group in getattr(inner, GROUPS, ())]
    return _parameters_in(groups)


def _stands_in_for_an_optimizer(value: object) -> bool:
    """Tells a wrapper from a scheduler, which also has an optimizer and a `step()`."""
    return hasattr(value, "zero_grad") or hasattr(value, GROUPS) or "optim" in type(value).__name__.lower()


def _only_passes_on(view: OptimizerView, inner: Optimizer) -> bool:
    """Whether a wrapper has no state of its own, so that its view shows exactly that of `inner`."""
    outer_ids = [id(param.tensor) for param in view.params]
    inner_ids = [id(tensor) for tensor in _parameters_in(inner.param_groups)]
    return outer_ids == inner_ids and not hasattr(view.optimizer, STATE) and not view.extras


def _inner_optimizers(value: object) -> dict[str, Optimizer]:
    """The optimizers that are attributes of `value`, or items of a list, tuple or dict that is one."""
    candidates = {}
    for name, attribute in getattr(value, "__dict__", {}).items():
        candidates[name] = attribute
        if type(attribute) in (list, tuple, dict) and len(attribute) <= _MAX_SEARCHED_ITEMS:
            items = attribute.items() if isinstance(attribute, dict) else enumerate(attribute)
            for key, item in items:
                if isinstance(item, Optimizer):
                    candidates[f"{name}.{key}"] = item
    return {name: each for name, each in candidates.items() if isinstance(each, Optimizer) and each is not value}


def _parameters_in(groups: list[dict[str, Any]]) -> list[Any]:
    """The parameters of all groups in one list. In the groups of a state dict, those are keys."""
    return [param for group in groups for param in group[PARAMS]]


# Loading


def load_exactly(target: Any, state_dict: Any, keeper: TensorKeeper) -> None:
    """Calls `load_state_dict`, and keeps torch from altering what reaches `target` or any optimizer inside it."""
    with contextlib.ExitStack() as stack:
        for optimizer in _optimizers_involved(target, seen=set()):
            hooks = _ExactLoadHooks(keeper)
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(hooks.hold_back))
            stack.enter_context(optimizer.register_load_state_dict_post_hook(hooks.put_back, prepend=True))
        target.load_state_dict(state_dict)


def _optimizers_involved(value: Any, seen: set[int]) -> Iterator[Optimizer]:
    """Those of `value` and the optimizers inside it, at any depth, that take load hooks."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Optimizer) and torch_private.has_load_hooks(value):
        yield value
    for inner in _inner_optimizers(value).values():
        yield from _optimizers_involved(inner, seen)


class _ExactLoadHooks:
    """The two hooks around one optimizer's `load_state_dict` that undo what torch would alter.

    torch casts state to its parameter's dtype, garbles strings, and replaces the groups and the tensors with new ones.
    """

    def __init__(self, keeper: TensorKeeper) -> None:
        self._keeper = keeper
        self._live_state: Any = None
        self._live_groups: list[dict[str, Any]] = []
        self._settings: list[dict[str, Any]] = []
        self._held_back: list[tuple[torch.Tensor, Any, Any]] = []  # As (parameter, name, value).

    def hold_back(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """The pre-hook. Moves the restored values into live tensors, and sets aside those that torch would cast."""
        self._live_state = optimizer.state
        self._live_groups = optimizer.param_groups
        self._held_back = []

        # The settings come first, since a tensor among them may be in the state too. torch loads copies of them.
        self._settings = [
            self._keeper.keep(live_group, settings_of(group))
            for live_group, group in zip(optimizer.param_groups, state_dict[GROUPS], strict=False)
        ]

        keys = _parameters_in(state_dict[GROUPS])
        parameters = dict(zip(keys, _parameters_in(optimizer.param_groups), strict=False))
        state = dict(state_dict[STATE])
        for key in parameters.keys() & state.keys():
            parameter = parameters[key]
            state[key] = self._keeper.keep(optimizer.state.get(parameter, {}), dict(state[key]))
            self._hold_back_state(parameter, state[key])
        return {**state_dict, STATE: state}

    def put_back(self, optimizer: Optimizer) -> None:
        """The post-hook. Puts in what was set aside, and moves all that was loaded into the optimizer's old dicts."""
        for parameter, name, value in self._held_back:
            optimizer.state[parameter][name] = value
        _replace_contents(self._live_state, optimizer.state)
        for live_group, loaded, settings in zip(self._live_groups, optimizer.param_groups, self._settings, strict=True):
            live_settings = {name: value for name, value in settings.items() if holds_live(value)}
            _replace_contents(live_group, {**loaded, **live_settings})
        optimizer.state = self._live_state
        optimizer.param_groups = self._live_groups

    def _hold_back_state(self, parameter: torch.Tensor, state: dict[Any, Any]) -> None:
        for name, value in state.items():
            # "step" is left to torch, which moves it to where a fused or capturable kernel needs it.
            if name == "step" or _needs_no_cast(value, parameter):
                continue
            self._held_back.append((parameter, name, value))
            # __setstate__ may look at scalars, but a cast copy of anything larger would only cost memory.
            if not _is_scalar(value):
                state[name] = None


def _needs_no_cast(value: object, parameter: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == parameter.dtype and value.device == parameter.device


def _is_scalar(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, int | float)


def _replace_contents(target: dict[Any, Any], source: Mapping[Any, Any]) -> None:
    contents = dict(source)  # The two may be one dict.
    target.clear()
    target.update(contents)
