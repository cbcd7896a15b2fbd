"""The rules by which a plain dict is taken for the state dict of a module or of an optimizer.

Other tools store only the dicts, and not what kind of object each came from.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import torch

from streamckpt.format.names import EntryPath, encode_key
from streamckpt.state.adapters.optimizer import GROUPS, PARAMS, STATE
from streamckpt.state.adapters.registry import reserved_wrapper_names
from streamckpt.state.compat.torch_private import EXTRA_STATE, has_versions

_DDP_PREFIX = "module"


def name_top_level(tree: Any) -> dict[Any, Any]:
    """Returns `tree` as a state, in which everything has a top-level name.

    A bare state dict becomes "model" or "optim". Weights that lie beside other things are gathered under "model".
    Anything that is no dict becomes "value".
    """
    if looks_like_module(tree):
        return {"model": tree}
    if not isinstance(tree, dict):
        return {"value": tree}
    if as_optimizer(tree):
        return {"optim": tree}

    weights = {key: value for key, value in tree.items() if looks_like_module({key: value}) and "." in key}
    if not weights or "model" in tree:
        return tree
    others = {key: value for key, value in tree.items() if key not in weights}
    return {"model": weights} | others


def looks_like_module(value: object) -> bool:
    """Whether `value` came straight from a module's `state_dict()`, or holds only tensors with names like weights'."""
    if not isinstance(value, dict) or not value:
        return False
    if not all(isinstance(key, str) for key in value):
        return False
    if has_versions(value):  # Only state_dict() attaches the modules' versions to its result.
        return True

    holds_only_weights = all(isinstance(item, torch.Tensor) or key.endswith(EXTRA_STATE) for key, item in value.items())
    has_a_weights_name = any("." in key or key in ("weight", "bias") for key in value)
    has_a_slash = any("/" in key for key in value)  # Metrics have such names, as in "val/acc.top1".
    return holds_only_weights and has_a_weights_name and not has_a_slash


def as_optimizer(value: object) -> dict[str, Any] | None:
    """Returns `value` in the form of `Optimizer.state_dict()`, or None if it is not the state of an optimizer."""
    if not isinstance(value, dict) or not value:
        return None

    flattened_prefixes = (f"{STATE}.", f"{GROUPS}.")
    if all(isinstance(key, str) and key.startswith(flattened_prefixes) for key in value):
        return _unflatten_optimizer(value)

    groups = value.get(GROUPS)
    if not isinstance(groups, list):
        return None
    parameter_keys: set[str] = set()
    for group in groups:
        if not isinstance(group, dict) or not isinstance(group.get(PARAMS), list):
            return None
        parameter_keys.update(str(key) for key in group[PARAMS])

    state = value.get(STATE, {})
    if not isinstance(state, dict):
        return None
    for key, parameter_state in state.items():
        if str(key) not in parameter_keys or not isinstance(parameter_state, dict):
            return None
    return value


def _unflatten_optimizer(flat: dict[str, Any]) -> dict[str, Any] | None:
    """Undoes DCP's `flatten_optimizer_state_dict`, whose keys are like "state.fc.weight.exp_avg".

    That form gives each parameter its own copy of its group's settings, so equal settings make one group again.
    Returns None if some state belongs to no parameter that has settings, since an optimizer has no place for that.
    """
    settings_by_parameter: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        section, _, rest = key.partition(".")
        if section == GROUPS:
            parameter, _, field = rest.rpartition(".")
            settings_by_parameter.setdefault(parameter, {})[field] = value

    state: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, rest = key.partition(".")
        if section == STATE and not _insert_state(state, rest.split("."), value, settings_by_parameter):
            return None

    group_of_settings: dict[str, dict[str, Any]] = {}
    for parameter, settings in settings_by_parameter.items():
        group = group_of_settings.setdefault(repr(settings), settings | {PARAMS: []})
        group[PARAMS].append(parameter)
    return {STATE: state, GROUPS: list(group_of_settings.values())}


def _insert_state(state: dict[str, Any], parts: list[str], value: Any, parameters: Container[str]) -> bool:
    """Puts `value` below the parameter whose name `parts` begin with. A parameter's state may be nested dicts."""
    for length in range(len(parts) - 1, 0, -1):
        parameter = ".".join(parts[:length])
        if parameter in parameters:
            container = state.setdefault(parameter, {})
            for part in parts[length:-1]:
                container = container.setdefault(part, {})
            container[parts[-1]] = value
            return True
    return False


def entry_paths(keys: Iterable[str]) -> dict[str, EntryPath]:
    """Returns the path within its module for each key of a state dict, without the names that wrappers add.

    "module" is taken for DDP's prefix only if every key begins with it. If two keys would end up with the same path,
    all keep their names as they are.
    """
    wrapper_names = reserved_wrapper_names()
    paths = {key: _path_without(wrapper_names, key) for key in keys}
    if all(len(path) > 1 and path[0] == _DDP_PREFIX for path in paths.values()):
        paths = {key: path[1:] for key, path in paths.items()}

    if len(set(paths.values())) < len(paths):
        return {key: tuple(map(encode_key, key.split("."))) for key in paths}
    return paths


def _path_without(wrapper_names: frozenset[str], key: str) -> EntryPath:
    path = tuple(encode_key(part) for part in key.split(".") if part not in wrapper_names)
    return path or (key,)
