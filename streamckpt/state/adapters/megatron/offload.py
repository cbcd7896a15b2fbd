"""The optimizer behind `optimizer_cpu_offload`. It divides its tensors among torch optimizers, which step copies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.state.adapters.optimizer import PARAMS, settings_of
from streamckpt.state.compat.class_names import instances_of, is_a

_HYBRID = ("megatron", "HybridDeviceOptimizer")
MASTER = "master_param"  # Under this key, the state of a copy has the copy itself.
# These settings choose a kernel for the device. They are not stored, so that a run may turn offloading on or off.
KERNEL_SETTINGS = frozenset({"fused", "foreach", "bias_correction"})


class Stepper(NamedTuple):
    """A tensor that is stepped, and the torch optimizer that steps it and has its state."""

    tensor: torch.Tensor
    optimizer: Any


def is_hybrid(optimizer: object) -> bool:
    return is_a(optimizer, *_HYBRID)


def steppers_of(hybrid: Any) -> dict[int, Stepper]:
    """What is stepped in place of each tensor in the groups of `hybrid`, by that one's id."""
    steppers = {}
    for optimizer in hybrid.sub_optimizers:
        if not type(optimizer).__module__.startswith("torch.optim."):  # FusedAdam counts its steps in its own groups.
            raise UnsupportedValueError(
                f"it is offloaded in part, and streamckpt does not understand the {type(optimizer).__name__} beside it",
                remedy="Set optimizer_offload_fraction=1.0 in its OptimizerConfig.",
            )
        for group in optimizer.param_groups:
            for copy in group[PARAMS]:
                steppers[id(hybrid.inner_param_to_orig_param[copy])] = Stepper(copy, optimizer)
    if any(id(tensor) not in steppers for group in hybrid.param_groups for tensor in group[PARAMS]):
        raise UnsupportedValueError(
            "it is offloaded, but steps other tensors than it was given", remedy="Set use_distributed_optimizer=True."
        )
    return steppers


def settings_in_use(hybrid: Any, group: dict[str, Any]) -> dict[str, Any]:
    """The settings that the torch optimizers get for a group of `hybrid`, without those about offloading."""
    about_offloading = hybrid.defaults.keys() - hybrid.sub_optimizer_kwargs.keys()
    return {key: value for key, value in settings_of(group).items() if key not in about_offloading | KERNEL_SETTINGS}


def after_load(hybrid: Any) -> None:
    """Lets Megatron's own checkpoints see the state that the torch optimizers have now."""
    hybrid._sync_sub_optimizers_state_to_hdo()


def copies() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each copy that any such optimizer steps, and the tensor that it overwrites after a step."""
    for hybrid in instances_of(*_HYBRID):
        for original, copy in getattr(hybrid, "param_to_inner_param", {}).items():
            if copy is not original:
                yield copy, original
