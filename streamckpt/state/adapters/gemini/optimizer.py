"""The view of a GeminiOptimizer. Its state has the form of its own `state_dict()`, which is that of torch's Adam.

The Adam inside it steps one stand-in for each parameter of which this rank has a segment. A stand-in has no elements
between steps, so the view has the segment's piece in its place.
"""

from __future__ import annotations

from typing import Any

import torch

from streamckpt.base.errors import UnsupportedValueError, warn
from streamckpt.state.adapters.gemini import chunks, hooks
from streamckpt.state.adapters.optimizer import PARAMS, OptimizerParameter, OptimizerView, settings_of
from streamckpt.state.adapters.optimizer_tensors import TensorKeeper
from streamckpt.state.compat.class_names import classes_of, is_a, is_any_of

_ADAMS = classes_of("colossalai", "CPUAdam", "FusedAdam")  # HybridAdam is a CPUAdam.
_STEP = "step"
_LOSS_SCALER = "loss_scaler"
# By their stored names, the attributes of a loss scaler that training changes. Its own state dict lacks the counters.
_LOSS_SCALER_FIELDS = {"scale": "_scale", "growth_step": "_growth_step", "hysteresis_step": "_hysteresis_step"}
_DECOUPLED = "decoupled_weight_decay"  # torch's name for what ColossalAI calls adamw_mode.


def is_taken_over(value: Any) -> bool:
    """Whether this is the Adam inside a GeminiOptimizer, which has only stand-ins for parameters."""
    if not is_any_of(value, _ADAMS):
        return False
    parameters = [parameter for group in value.param_groups for parameter in group[PARAMS]]
    return bool(parameters) and all(map(_is_stand_in, parameters))


def _is_stand_in(parameter: torch.Tensor) -> bool:
    """A stand-in is empty, or a flat view of a low-precision chunk. Other wrappers mark such parameters."""
    if type(parameter) is not torch.nn.Parameter or vars(parameter):
        return False
    is_view = parameter.itemsize == 2 and parameter.untyped_storage().nbytes() > parameter.nbytes
    return parameter.ndim == 1 and (parameter.numel() == 0 or is_view)


class GeminiOptimizerView(OptimizerView):
    """This rank's share of a GeminiOptimizer, and its loss scaler. A parameter's key is Gemini's number for it."""

    is_flat = True
    has_optional_extras = True

    def __init__(self, wrapper: Any) -> None:
        adam = wrapper.optim
        if getattr(adam, "offloader", None) is not None:
            raise UnsupportedValueError(
                "it offloads its state to NVMe, where streamckpt cannot read it", remedy="Set nvme_offload_fraction=0."
            )
        if hooks.is_customized(wrapper.module):
            raise UnsupportedValueError(
                "its GeminiDDP has a hooked or overridden state dict, which cannot be read with the master weights",
                remedy="Remove the hooks or the overrides, and put what they add in the state itself.",
            )
        self._wrapper = wrapper
        self._counts_by_group = is_a(adam, "colossalai", "FusedAdam")  # The others count steps for each parameter.
        chunks.wait_for_prefetches(wrapper.module)
        segments = chunks.segments_of(wrapper.module)

        params = []
        state = {}
        settings = []
        # These groups have torch's settings too, and keys for parameters.
        for index, packed in enumerate(wrapper.get_param_groups_for_saving()):
            settings.append(settings_of(packed) | {_DECOUPLED: bool(adam.adamw_mode)})
            group_step = settings[index].pop(_STEP, None)
            for key in packed[PARAMS]:
                parameter = wrapper.id_to_real_params[key]
                segment = segments.get(id(parameter))
                params.append(
                    OptimizerParameter(parameter if segment is None else chunks.piece_of(segment), key, index)
                )
                own_state = adam.state.get(wrapper.id_to_fake_params.get(key))
                if own_state:
                    state[key] = _in_stored_form(own_state, group_step)
        super().__init__(adam, params=params, state=state, settings=settings)

        self._loss_scaler = getattr(wrapper.mix_precision_mixin, "grad_scaler", None)  # Only fp16 has one.
        if self._loss_scaler is not None:
            fields = _LOSS_SCALER_FIELDS.items()
            self.extras[_LOSS_SCALER] = {name: getattr(self._loss_scaler, attribute) for name, attribute in fields}

    def required_settings(self) -> set[str]:
        return super().required_settings() - {"bias_correction"}  # torch's Adam always corrects, and has no setting.

    def load(
        self, state: dict[Any, Any], settings: list[dict[str, Any]], extras: dict[Any, Any], keeper: TensorKeeper
    ) -> None:
        groups = self.optimizer.param_groups
        for group, live_settings, saved_settings in zip(groups, self.settings, settings, strict=True):
            _warn_of_another_algorithm(self.type, live_settings, saved_settings)
            only_for_torch = live_settings.keys() - group.keys()
            own_settings = {name: value for name, value in saved_settings.items() if name not in only_for_torch}
            group.update(keeper.keep(group, own_settings))
            group.pop(_STEP, None)

        for param in self.params:
            stand_in = self._wrapper.id_to_fake_params.get(param.key)
            self.optimizer.state.pop(stand_in, None)
            if stand_in is not None and param.key in state:
                self.optimizer.state[stand_in] = self._in_live_form(param, state[param.key])

        if self._loss_scaler is not None:
            saved = keeper.keep(self.extras[_LOSS_SCALER], extras[_LOSS_SCALER])
            for name, attribute in _LOSS_SCALER_FIELDS.items():
                setattr(self._loss_scaler, attribute, saved[name])
        chunks.forget_gradients(self._wrapper.module)

    def _in_live_form(self, param: OptimizerParameter, restored: dict[Any, Any]) -> dict[Any, Any]:
        """A parameter's state with its moments where Gemini will step it, and with an integer for its step count."""
        device = self._wrapper.module.grads_device[self._wrapper.id_to_real_params[param.key]]
        state = {}
        for name, value in restored.items():
            if name != _STEP:
                state[name] = value.to(device) if isinstance(value, torch.Tensor) else value
            elif self._counts_by_group:
                self.optimizer.param_groups[param.group][_STEP] = int(value)
            else:
                state[name] = int(value)
        return state


def _in_stored_form(state: dict[Any, Any], group_step: int | None) -> dict[Any, Any]:
    """A parameter's state with a tensor for its step count, which is its group's if it has none of its own."""
    step = torch.tensor(state.get(_STEP, group_step), dtype=torch.float32, device="cpu")
    return {_STEP: step} | {name: value for name, value in state.items() if name != _STEP}


def _warn_of_another_algorithm(name: str, live: dict[str, Any], saved: dict[str, Any]) -> None:
    """Warns of the saved settings that would change a step, but that ColossalAI's Adams do not read from a group."""
    fixed = ["amsgrad", "maximize"]
    if saved.get("weight_decay"):
        fixed.append(_DECOUPLED)
    for setting in fixed:
        if bool(saved.get(setting, live[setting])) != bool(live[setting]):
            warn(f"The optimizer was saved with {setting}={bool(saved[setting])}, which this {name} does not follow.")
