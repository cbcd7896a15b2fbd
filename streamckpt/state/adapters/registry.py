"""The list of adapters, and the questions that the rest of streamckpt puts to all of them together."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.format.names import EntryPath
from streamckpt.state.adapters import (
    accelerate,
    deepspeed,
    fsdp1,
    gemini,
    huggingface,
    layerzero,
    megatron,
    stand_in,
    torch_wrappers,
    torchtitan,
    unsupported,
)
from streamckpt.state.adapters.base import Adapter
from streamckpt.state.adapters.module import Describer, ModuleView
from streamckpt.state.adapters.module_tree import ModuleTree, Wrapper
from streamckpt.state.adapters.optimizer import OptimizerView, view_of_state_dict
from streamckpt.state.compat import torch_private
from streamckpt.state.compat.class_names import ancestry, is_any_of
from streamckpt.state.values.containers import Parts

ADAPTERS: list[Adapter] = [
    torch_wrappers.TorchAdapter(),
    fsdp1.Fsdp1Adapter(),
    deepspeed.DeepSpeedAdapter(),
    megatron.MegatronAdapter(),
    gemini.GeminiAdapter(),
    layerzero.LayerZeroAdapter(),
    torchtitan.TorchtitanAdapter(),
    huggingface.HuggingFaceAdapter(),
    accelerate.AccelerateAdapter(),
    stand_in.StandInAdapter(),
    unsupported.UnsupportedAdapter(),
]


def parts_of(value: Any) -> Sequence[Any] | None:
    """The modules or the optimizers in a `Parts`, or in a framework's own kind of that. None for any other value."""
    if isinstance(value, Parts):
        return value.parts
    for adapter in ADAPTERS:
        parts = adapter.parts(value)
        if parts is not None:
            return parts
    return None


# Modules


class ModuleSurvey(NamedTuple):
    """All that is known of a model before its state is read.

    Attributes:
        tree: The walk over it.
        view_class: The view of the framework which has sharded it, or else the plain one.
        describers: What its view needs in order to describe its submodules.
    """

    tree: ModuleTree
    view_class: type[ModuleView]
    describers: dict[type, Describer]

    def read(self, state_dict: dict[str, Any] | None = None) -> ModuleView:
        """The model's view. `state_dict` is as in `ModuleView`."""
        return self.view_class(self.tree, self.describers, state_dict)


def survey_module(module: nn.Module) -> ModuleSurvey:
    """Looks at a model's submodules, and raises if it is sharded in an unknown way."""
    tree = ModuleTree(module, _wrappers())
    view_class = _choose_view(tree)
    for example in tree.examples:
        _refuse_unknown(example)
    return ModuleSurvey(tree, view_class, _describers(tree))


def reserved_wrapper_names() -> frozenset[str]:
    """The components of a state dict's keys that can only have come from a wrapper."""
    return frozenset(wrapper.attribute for wrapper in _wrappers() if wrapper.owner is None)


def own_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module was made with. A framework may have swapped it for one that mixes its own in."""
    mixin_modules = tuple(prefix for adapter in ADAPTERS for prefix in adapter.mixin_modules)
    cls = type(module)
    # A swapped class has the bases (the framework's mixin, the class that the module had before).
    while len(cls.__bases__) == 2 and cls.__bases__[0].__module__.startswith(mixin_modules):
        cls = cls.__bases__[1]
    return cls


def without_wrappers(tree: ModuleTree, module: nn.Module) -> nn.Module:
    """One of the tree's modules with no wrapper and no swapped class in it. Only what must differ is a shallow copy."""
    module = tree.unwrap(module)
    children = dict(torch_private.children(module).items())
    bare = {name: None if child is None else without_wrappers(tree, child) for name, child in children.items()}
    cls = own_class(module)
    if cls is type(module) and all(bare[name] is child for name, child in children.items()):
        return module
    return torch_private.shallow_copy(module, cls, bare)


def is_framework_hook(hook: object) -> bool:
    """Whether a hook of a module is a framework's, and not the user's."""
    defined_in = str(getattr(torch_private.function_of_hook(hook), "__module__", ""))
    return any(defined_in.startswith(adapter.hook_modules) for adapter in ADAPTERS)


def adaptive_paths(view: ModuleView) -> set[EntryPath]:
    """The submodules whose own load may rename, resize or create what lies below them."""
    if type(view).load is not ModuleView.load:  # The module's `load_state_dict` is not called.
        return set()
    paths: set[EntryPath] = set()
    if type(view.module).load_state_dict is not nn.Module.load_state_dict:
        paths.add(())
    for module, _, path in view.tree.nodes:
        has_own_method = not torch_private.load_method(type(module)).__module__.startswith("torch.nn.modules.")
        if has_own_method or not all(map(is_framework_hook, torch_private.load_hooks(module))):
            paths.add(path)
    return paths


def is_framework_attribute(name: object) -> bool:
    """Whether a framework has put this key into a module's `__dict__`. A user's own keys are all strings."""
    if not isinstance(name, str):
        return True
    return any(name.startswith(adapter.added_attributes) for adapter in ADAPTERS)


def _wrappers() -> list[Wrapper]:
    return [wrapper for adapter in ADAPTERS for wrapper in adapter.wrappers]


def _choose_view(tree: ModuleTree) -> type[ModuleView]:
    view_classes: dict[str, type[ModuleView]] = {}
    for adapter in ADAPTERS:
        view_class = adapter.module_view(tree)
        if view_class is not None:
            view_classes[adapter.name] = view_class
    if len(view_classes) > 1:
        raise UnsupportedValueError(f"it mixes {' and '.join(view_classes)}, whose shards streamckpt cannot combine")
    return next(iter(view_classes.values()), ModuleView)


def _describers(tree: ModuleTree) -> dict[type, Describer]:
    """For each class in the tree that an adapter describes, what does so."""
    describers: dict[type, Describer] = {}
    for adapter in ADAPTERS:
        if adapter.described.isdisjoint(tree.class_names):
            continue
        for example in tree.examples:
            if is_any_of(example, adapter.described):
                describe = partial(adapter.describe, unwrapped=partial(without_wrappers, tree))
                describers[type(example)] = Describer(describe, adapter.settings, adapter.unlisted_tensors)
    return describers


def _refuse_unknown(value: object) -> None:
    classes = ancestry(value)
    for adapter in ADAPTERS:
        if not adapter.refused.isdisjoint(classes):
            name = type(value).__name__
            raise UnsupportedValueError(f"it is sharded by {name}, which streamckpt does not understand")


# Optimizers, schedulers and loaders


def read_stateful(value: Any) -> tuple[Any, OptimizerView | None]:
    """The state dict of an object that is no module, and its view if it is an optimizer.

    The state dict is None for an optimizer that an adapter reads in its own way.
    """
    value = _unwrap(value)
    for adapter in ADAPTERS:
        view = adapter.optimizer_view(value)
        if view is not None:
            return None, view
    _refuse_unknown(value)
    state_dict = value.state_dict()
    return state_dict, view_of_state_dict(value, state_dict)


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer that has this rank's parameters and their state. That is usually `optimizer` itself."""
    for adapter in ADAPTERS:
        local = adapter.local_optimizer(optimizer)
        if local is not None:
            return local
    return optimizer


def before_load(value: Any) -> None:
    """Readies an object that is no module for its `load_state_dict`."""
    for adapter in ADAPTERS:
        adapter.before_load(value)


def is_shared_by_keys(value: object) -> bool:
    """Whether this object's state dict is a rank's share of one dict. See `Adapter.shared_by_keys`."""
    return any(is_any_of(value, adapter.shared_by_keys) for adapter in ADAPTERS)


def is_known_wrapper(value: object) -> bool:
    """Whether all that this object holds is saved through its parts, or through its share of a dict."""
    return parts_of(value) is not None or is_shared_by_keys(value)


def is_unresumable_loader(loader: object) -> bool:
    """Whether this is a loader whose `state_dict()` cannot be trusted to bring back its position."""
    return any(is_any_of(loader, adapter.unresumable_loaders) for adapter in ADAPTERS)


def _unwrap(value: Any) -> Any:
    for adapter in ADAPTERS:
        value = adapter.unwrap(value)
    return value


# Random state

PARALLEL_SIZES = "parallel_sizes"  # This lies among the random states, and says for which layout they are meant.


def random_states() -> dict[str, Any]:
    """What the frameworks add to the global random states. Each one's generators are under its name."""
    states: dict[str, Any] = {adapter.name: adapter.random_states() for adapter in ADAPTERS}
    states[PARALLEL_SIZES] = parallel_sizes()
    return {name: state for name, state in states.items() if state}


def set_random_states(states: Mapping[str, Any]) -> None:
    for adapter in ADAPTERS:
        if adapter.name in states:
            adapter.set_random_states(states[adapter.name])


def is_framework_random_state(name: str) -> bool:
    return any(adapter.name == name for adapter in ADAPTERS)


def parallel_sizes() -> dict[str, int]:
    return {kind: size for adapter in ADAPTERS for kind, size in adapter.parallel_sizes().items()}


# Lists of chunks


class _WithParts(ChainMap[Any, Any]):
    """A state in which some lists are replaced. Those are restored in place, and all else is written to the state."""

    def __setitem__(self, key: Any, value: Any) -> None:
        replaced, state = self.maps
        if key not in replaced:
            state[key] = value


def with_chunks_joined(state: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The state in which each list of one model's chunks has one item, their `Parts`.

    That gives the names which the same program has on a layout with one chunk on each rank.
    """
    joined = {}
    for key, value in state.items():
        if type(value) in (list, tuple) and any(adapter.are_chunks(value) for adapter in ADAPTERS):
            joined[key] = type(value)([Parts(value)])
    if not joined:
        return state
    return _WithParts(joined, state)  # type: ignore[arg-type]


# Engines


def with_engine_parts(state: Mapping[Any, Any], among: Container[str] | None = None) -> Mapping[Any, Any]:
    """The state, and the parts of its engines that it does not list itself. With `among`, only those names are added.

    An engine under "model" brings names such as "model_optim". They are beside it and not below it, so that a plain
    model can load from "model".
    """
    added = {}
    for adapter, key, engine in _engines_in(state):
        listed = {id(_unwrap(value)) for value in state.values()}
        for suffix, part in adapter.engine_parts(engine).items():
            if id(part) in listed:
                continue
            name = f"{key}_{suffix}"
            if name in state:
                raise UnsupportedValueError(
                    f"The name {name} is needed for the {adapter.name} engine.", remedy="Choose another."
                )
            if among is None or name in among:
                added[name] = part
    if not added:
        return state
    return ChainMap(state, added)  # type: ignore[arg-type]


def warn_before_saving(state: Mapping[Any, Any]) -> None:
    """Warns of whatever a framework holds that a save at this moment would lose."""
    for adapter, _, engine in _engines_in(state):
        adapter.warn_before_saving(engine)


def refuse_nested_engine(value: object) -> None:
    """Raises if `value`, which is inside a container of the state, is an engine. Its parts would be missed there."""
    for adapter in ADAPTERS:
        if adapter.engines and is_any_of(value, adapter.engines):
            raise UnsupportedValueError(f"a {adapter.name} engine must be at the top level of the state")


def _engines_in(state: Mapping[Any, Any]) -> Iterator[tuple[Adapter, Any, Any]]:
    """The engines at the top level of the state, as (adapter, key, engine)."""
    for adapter in ADAPTERS:
        if adapter.engines:
            for key, value in state.items():
                if is_any_of(value, adapter.engines):
                    yield adapter, key, value
