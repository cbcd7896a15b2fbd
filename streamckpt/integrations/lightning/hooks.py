"""What saving and loading both need to know of the user's checkpoint hooks."""

from __future__ import annotations

from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

from streamckpt.state.adapters import registry
from streamckpt.state.adapters.module import ModuleView

Hook = Literal["on_save_checkpoint", "on_load_checkpoint"]

OWN_KEY = "streamckpt"  # In the entry `trainer`, what is not Lightning's. Hooks never see it.
OPTIMIZER_STATES = "optimizer_states"
SCHEDULER_STATES = "lr_schedulers"


def has_hook(trainer: Any, name: Hook) -> bool:
    """Whether the module, a callback or the precision plugin overrides this hook."""
    if module_has_hook(trainer.lightning_module, name) or _overrides(trainer.precision_plugin, Precision, name):
        return True
    return any(_overrides(callback, Callback, name) for callback in trainer.callbacks)


def module_has_hook(module: Any, name: Hook) -> bool:
    return _overrides(module, LightningModule, name)


def _overrides(holder: Any, base: type, name: str) -> bool:
    """A hook may also be an attribute of the instance, as in `LambdaCallback`."""
    return getattr(getattr(holder, name), "__func__", None) is not getattr(base, name)


def has_plain_state_dict(trainer: Any) -> bool:
    """Whether the module's `state_dict()` describes its weights. If not, what hooks do to it cannot count."""
    if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy):
        return False
    return registry.survey_module(trainer.strategy.model).view_class is ModuleView


def stateful_objects(trainer: Any) -> dict[str, list[Any]]:
    """By their key in Lightning's checkpoint, this rank's optimizers and its schedulers."""
    return {
        OPTIMIZER_STATES: [registry.local_optimizer(optimizer) for optimizer in trainer.optimizers],
        SCHEDULER_STATES: [config.scheduler for config in trainer.lr_scheduler_configs],
    }


def read_states(trainer: Any) -> dict[str, list[Any]]:
    """The state dicts of `stateful_objects`."""
    return {key: [each.state_dict() for each in objects] for key, objects in stateful_objects(trainer).items()}


def copy_containers(value: Any) -> Any:
    """A copy of nested dicts and lists, with the same leaves. A hook may edit it, and the live state stays."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) is list:
        return [copy_containers(item) for item in value]
    return value


def is_unchanged(copy: Any, original: Any) -> bool:
    """Whether what `copy_containers` made is still like its original. No tensor's value is read."""
    if copy is original:
        return True
    if type(copy) is dict and type(original) is dict:
        return copy.keys() == original.keys() and all(is_unchanged(copy[key], original[key]) for key in copy)
    if type(copy) is list and type(original) is list:
        return len(copy) == len(original) and all(map(is_unchanged, copy, original))
    return type(copy) is torch.Tensor and type(original) is torch.Tensor and _is_same_view(copy, original)


def _is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.layout is not torch.strided or second.layout is not torch.strided:
        return False
    return (first.device, first.dtype) == (second.device, second.dtype) and first.is_set_to(second)
