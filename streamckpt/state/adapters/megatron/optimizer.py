"""The view of Megatron's optimizers, which is read from each rank's own shards."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.state.adapters.megatron import fsdp, offload, process_state
from streamckpt.state.adapters.optimizer import GROUPS, PARAMS, OptimizerParameter, OptimizerView, settings_of
from streamckpt.state.adapters.optimizer_tensors import TensorKeeper, place_step
from streamckpt.state.compat.class_names import is_a

_GRAD_SCALERS = "grad_scalers"
# Each optimizer of a chain has a grad scaler, and they drift apart. All three are stored, whatever the layout has.
_FIRST = "first"
_LATER_CHUNKS = "later_chunks"
_EXPERTS = "experts"
_SCALER_ROLES = (_FIRST, _LATER_CHUNKS, _EXPERTS)
_IS_EXPERT_PARALLEL = "is_expert_parallel"  # This key of a group follows from the layout, and so is not stored.


def needs_view(value: object) -> bool:
    """Whether this is one of Megatron's optimizers, or a torch optimizer under Megatron-FSDP.

    `fully_shard` gives the latter a hook with which its `state_dict()` never has any state.
    """
    if isinstance(value, torch.optim.Optimizer) and process_state.is_imported():
        groups = getattr(value, GROUPS, None) or ()
        return any(fsdp.wrapper_of(tensor) is not None for group in groups for tensor in group[PARAMS][:1])
    return is_a(value, "megatron", "MegatronOptimizer")


class MegatronOptimizerView(OptimizerView):
    """The view of one of Megatron's optimizers or of a chain of them, as if it were one torch optimizer.

    Megatron gives each rank all groups, even those that are empty there. Those are left out: which ones there are
    depends on the layout, and nothing would tell which saved settings are theirs.
    """

    is_flat = True
    has_optional_extras = True  # As in Megatron's own load, a grad scaler that was not saved keeps its state.

    def __init__(self, optimizer: Any) -> None:
        parts = list(_parts_of(optimizer))
        self._groups: list[dict[str, Any]] = []
        self._steppers: list[Any] = []  # For each of `params`, the torch optimizer that has its state.
        self._hybrids = [part.optimizer for part in parts if offload.is_hybrid(part.optimizer)]
        self._masters_on_device: list[tuple[torch.Tensor, torch.Tensor]] = []  # Each comes with its offloaded copy.
        super().__init__(optimizer, params=[], state={}, settings=[])
        for part in parts:
            self._add(part)
        if self._steppers:
            self.optimizer = self._steppers[0]
        elif parts:
            self.optimizer = parts[0].optimizer

        self._scalers = _scalers_of(parts)
        if self._scalers:
            first = next(iter(self._scalers.values()))
            self.extras[_GRAD_SCALERS] = {role: _state_of(self._scalers.get(role, first)) for role in _SCALER_ROLES}

    def _add(self, part: Any) -> None:
        """Adds the groups of one optimizer of the chain."""
        _refuse_unknown(part)
        inner = part.optimizer
        is_hybrid = offload.is_hybrid(inner)
        steppers = offload.steppers_of(inner) if is_hybrid else {}
        origins = _origins_of(part)
        for group in inner.param_groups:
            if not group[PARAMS]:
                continue
            for tensor in group[PARAMS]:
                stepper = steppers.get(id(tensor)) or offload.Stepper(tensor, inner)
                self._add_tensor(tensor, stepper, origins.get(id(tensor), _Origin()))
            settings = offload.settings_in_use(inner, group) if is_hybrid else settings_of(group)
            settings.pop(_IS_EXPERT_PARALLEL, None)
            self.settings.append(settings)
            self._groups.append(group)

    def _add_tensor(self, tensor: torch.Tensor, stepper: offload.Stepper, origin: _Origin) -> None:
        key = len(self.params)
        state = stepper.optimizer.state.get(stepper.tensor)
        if state and self._hybrids:
            state = {name: item for name, item in state.items() if name != offload.MASTER}
        if state:
            self.state[key] = state
        if origin.is_master and stepper.tensor is not tensor:
            self._masters_on_device.append((tensor, stepper.tensor))
        parameter = OptimizerParameter(
            stepper.tensor,
            key,
            len(self._groups),
            stands_for=origin.stands_for,
            elements=origin.elements,
            is_master=origin.is_master or stepper.tensor.dtype != tensor.dtype,
        )
        self.params.append(parameter)
        self.keys.add(key)
        self._steppers.append(stepper.optimizer)

    def required_settings(self) -> set[str]:
        return super().required_settings() - offload.KERNEL_SETTINGS

    def changes_only_in_step(self) -> bool:
        is_one_class = all(type(stepper) is type(self.optimizer) for stepper in self._steppers)
        return is_one_class and not self._hybrids and super().changes_only_in_step()

    @torch.no_grad()
    def load(
        self, state: dict[Any, Any], settings: list[dict[str, Any]], extras: dict[Any, Any], keeper: TensorKeeper
    ) -> None:
        for group, group_settings in zip(self._groups, settings, strict=True):
            kernel = {key: group[key] for key in offload.KERNEL_SETTINGS & group.keys()} if self._hybrids else {}
            group.update(keeper.keep(group, group_settings) | kernel)
        for param, stepper in zip(self.params, self._steppers, strict=True):
            live_state = stepper.state.pop(param.tensor, {})
            if param.key in state:
                restored = keeper.keep(live_state, state[param.key])
                place_step(restored, param.tensor, self._groups[param.group])
                stepper.state[param.tensor] = restored
        for master, copy in self._masters_on_device:
            master.copy_(copy)
        for hybrid in self._hybrids:
            offload.after_load(hybrid)
        for role, scaler in self._scalers.items():
            scaler.load_state_dict(extras[_GRAD_SCALERS][role])


class _Bare(NamedTuple):
    """A torch optimizer with none of Megatron's around it, in the place of one of those."""

    optimizer: torch.optim.Optimizer
    config: None = None


class _Origin(NamedTuple):
    """What a stepped tensor is to the model. These are as in `OptimizerParameter`."""

    stands_for: torch.Tensor | None = None
    elements: tuple[int, int] | None = None
    is_master: bool = False


def _parts_of(optimizer: Any) -> Iterator[Any]:
    """The optimizers of a chain, or else the one itself. A stub, whose rank trains nothing, is left out."""
    if is_a(optimizer, "megatron", "ChainedOptimizer"):
        for part in optimizer.chained_optimizers:
            yield from _parts_of(part)
    elif isinstance(optimizer, torch.optim.Optimizer):
        yield _Bare(optimizer)
    elif optimizer.optimizer is not None:
        yield optimizer


def _origins_of(part: Any) -> dict[int, _Origin]:
    """By their ids, the tensors that an optimizer steps in place of the model's own parameters."""
    origins: dict[int, _Origin] = {}
    if is_a(part, "megatron", "DistributedOptimizer"):
        if part.ddp_config.use_megatron_fsdp:  # The model's own parameters are then the shards of the masters.
            return origins
        masters = _pairs(part.model_float16_groups, part.shard_fp32_from_float16_groups)
        views = _pairs(part.model_fp32_groups, part.shard_fp32_groups)
        views += _pairs(part.model_float16_groups, part.shard_float16_groups)  # A precision-aware one is given these.
        for pairs in (masters, views):
            for parameter, shard in pairs:
                elements = part._get_model_param_range_map(parameter)["param"]
                origins[id(shard)] = _Origin(parameter, (elements.start, elements.end), is_master=pairs is masters)
    elif is_a(part, "megatron", "Float16OptimizerWithFloat16Params"):
        for parameter, master in _pairs(part.float16_groups, part.fp32_from_float16_groups):
            origins[id(master)] = _Origin(parameter, is_master=True)
    elif not is_a(part, "megatron", "FP32Optimizer") and not isinstance(part, _Bare):
        raise UnsupportedValueError(f"it is sharded by {type(part).__name__}, which streamckpt does not understand")
    return origins


def _pairs(groups: list[list[Any]], other_groups: list[list[Any]]) -> list[tuple[Any, Any]]:
    return [pair for both in zip(groups, other_groups, strict=True) for pair in zip(*both, strict=True)]


def _refuse_unknown(part: Any) -> None:
    """Refuses Transformer Engine's FusedAdam where it hides the masters, and scales its state."""
    if getattr(part.config, "use_precision_aware_optimizer", False) and not offload.is_hybrid(part.optimizer):
        raise UnsupportedValueError(
            "it is Megatron's optimizer with use_precision_aware_optimizer, whose state streamckpt does not understand",
            remedy="Set use_precision_aware_optimizer=False in its OptimizerConfig, or optimizer_cpu_offload=True.",
        )


def _scalers_of(parts: list[Any]) -> dict[str, Any]:
    """The grad scalers that have any state, by role."""
    scalers: dict[str, Any] = {}
    for part in parts:
        scaler = getattr(part, "grad_scaler", None)
        if scaler is None or not scaler.state_dict():
            continue
        has_experts = any(group.get(_IS_EXPERT_PARALLEL) for group in part.optimizer.param_groups)
        role = _LATER_CHUNKS if _FIRST in scalers else _FIRST
        if has_experts:
            role = _EXPERTS
        if role in scalers:
            raise UnsupportedValueError("it chains more optimizers with a dynamic loss scale than Megatron does")
        scalers[role] = scaler
    return scalers


def _state_of(scaler: Any) -> dict[str, Any]:
    """A scaler's state dict, with a copy of its scale. Two roles that share a scaler would otherwise be tied."""
    state = scaler.state_dict()
    return {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in state.items()}
