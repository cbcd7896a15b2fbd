"""The generators of the dropout layers of ColossalAI's tensor parallelism. Each layer has one of its own."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn

from streamckpt.base.errors import warn
from streamckpt.format.names import dotted
from streamckpt.state.adapters.gemini.tensor_parallel import PARALLEL_LAYER
from streamckpt.state.adapters.module_tree import ModuleTree
from streamckpt.state.compat.class_names import is_a
from streamckpt.state.values.randomness import pack_torch_state, unpack_torch_state


def states_of(tree: ModuleTree) -> dict[str, Any]:
    """The state of each layer's generator, and how many ranks share a layer. Empty if there is no such layer."""
    randomizers = _randomizers(tree)
    if not randomizers:
        return {}
    layers = {name: pack_torch_state(each.device_rng_state) for name, each in randomizers.items()}
    return {"tp_size": _tp_size(tree), "layers": layers}


def set_states(tree: ModuleTree, states: dict[str, Any]) -> None:
    """Sets the generators. With another tp_size other ranks must draw alike, so they then keep their seeds."""
    randomizers = _randomizers(tree)
    if randomizers and states["tp_size"] != _tp_size(tree):
        warn("tp_size has changed, so the random state of the dropout layers is not restored.")
        return
    for name, randomizer in randomizers.items():
        stored = states["layers"].get(name, b"")
        if len(stored) == len(randomizer.device_rng_state):  # Or it is new, or was on another kind of device.
            randomizer.device_rng_state = unpack_torch_state(stored)


def _randomizers(tree: ModuleTree) -> dict[str, Any]:
    """By the name of their layer. Other layers have one too, which only initializes their weights."""
    if PARALLEL_LAYER not in tree.class_names:
        return {}
    dropouts = [(path, module) for module, _, path in tree.nodes if isinstance(module, nn.Dropout)]
    return {dotted(path): module.randomizer for path, module in dropouts if is_a(module, *PARALLEL_LAYER)}


def _tp_size(tree: ModuleTree) -> int:
    groups = (vars(module).get("process_group") for module in tree.examples if is_a(module, *PARALLEL_LAYER))
    return max((dist.get_world_size(group) for group in groups if group is not None), default=1)
