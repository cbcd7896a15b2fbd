"""Putting Lightning's checkpoint dict together from our entries, and applying it in Lightning's order."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.trainer import call

from streamckpt.base.errors import StateMismatchError
from streamckpt.base.text import list_some, printable
from streamckpt.integrations.lightning import hooks
from streamckpt.integrations.lightning.dumping import OTHER_LOOPS, class_key
from streamckpt.integrations.lightning.hyper_parameters import add_saved_hyper_parameters
from streamckpt.integrations.lightning.notices import tell
from streamckpt.state.adapters import registry
from streamckpt.state.adapters.stand_in import StandIn

_LONGEST_REASON = 1500


def model_to_restore(trainer: Any) -> Any:
    """What the state has under `model` for a restore. It is the model itself, unless names may rightly differ."""
    module = trainer.lightning_module
    has_load_hook = hooks.has_hook(trainer, "on_load_checkpoint")
    may_differ = has_load_hook or hooks.has_hook(trainer, "on_save_checkpoint") or not module.strict_loading
    if may_differ and hooks.has_plain_state_dict(trainer):
        return StandIn(module, fills_in_place=not has_load_hook)
    return trainer.strategy.model


class SavedCheckpoint:
    """What a restore has read, on its way into the live objects.

    Args:
        records: The entry `trainer`.
        model: What the state had under `model`.

    Attributes:
        contents: The dict that the hooks get, with the keys that Lightning's own checkpoint has.
        notes: What was stored out of their sight.
    """

    def __init__(self, records: Mapping[str, Any], model: Any) -> None:
        self.contents = dict(records)
        self.notes: dict[str, Any] = self.contents.pop(hooks.OWN_KEY, {})
        self._weights = None
        if isinstance(model, StandIn):
            self._weights = _with_wrapper_names(model.received, self.notes.get("added_keys", []))
        # The first release stored the module as it was, and here what the hooks had added or replaced. So do the
        # strategies whose state dict does not describe the weights.
        self._weights_beside = self.contents.pop("state_dict", {})

    def apply(self, trainer: Any) -> None:
        """Restores the module, the data module, the callbacks and the precision plugin."""
        module = trainer.lightning_module
        checkpoint = self.contents
        for key, holder in (("precision", trainer.precision_plugin), ("datamodule", trainer.datamodule)):
            if holder is not None and checkpoint.get(key):
                checkpoint[class_key(holder)] = checkpoint.pop(key)
        has_hooks = hooks.has_hook(trainer, "on_load_checkpoint")
        if has_hooks:
            add_saved_hyper_parameters(checkpoint, self.notes, [module, trainer.datamodule])
            checkpoint["loops"] |= {name: getattr(trainer, name).state_dict() for name in OTHER_LOOPS}

        is_fitting = trainer.state.fn == "fit"
        self.offer_weights(module, strict=module.strict_loading, has_hooks=has_hooks)
        call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        self.load_weights(module, strict=module.strict_loading, keeps_frozen=is_fitting)
        if trainer.datamodule is not None and class_key(trainer.datamodule) in checkpoint:
            trainer.datamodule.load_state_dict(checkpoint[class_key(trainer.datamodule)])
        call._call_callbacks_on_load_checkpoint(trainer, checkpoint)
        call._call_callbacks_load_state_dict(trainer, checkpoint)
        trainer.precision_plugin.on_load_checkpoint(checkpoint)
        if class_key(trainer.precision_plugin) in checkpoint:
            trainer.precision_plugin.load_state_dict(checkpoint[class_key(trainer.precision_plugin)])

    def offer_weights(self, module: Any, *, strict: bool, has_hooks: bool) -> None:
        """Puts `state_dict` into the dict, ahead of the hooks."""
        if self._weights is not None and self._weights_beside:
            _load_state_dict(module, self._weights, strict=strict, dispensable=[])
            self._weights = None
        if self._weights is not None:
            self.contents["state_dict"] = self._weights
        elif has_hooks:
            self.contents["state_dict"] = module.state_dict() | self._weights_beside

    def load_weights(self, module: Any, *, strict: bool, keeps_frozen: bool = False) -> Any:
        """Loads what the hooks have left as `state_dict`, and returns what the module's own load does.

        With `keeps_frozen`, a frozen parameter that `on_save_checkpoint` has removed keeps its value even if `strict`.
        """
        if self._weights is None:
            return None
        weights = self.contents["state_dict"]
        removed = self.notes.get("removed_keys", [])
        if removed:
            live = module.state_dict()
            kept = self.notes["kept_weights"]
            lacking = [key for key in removed if key in live and key not in weights]
            weights = weights.copy()
            weights.update((key, kept[key]) for key in lacking if key in kept)
            if strict and keeps_frozen:
                weights.update(_frozen_among(module, [key for key in lacking if key not in kept]))
        return _load_state_dict(module, weights, strict=strict, dispensable=self.notes.get("added_keys", []))


def _with_wrapper_names(weights: Any, added_keys: list[str]) -> Any:
    """Gives back the keys that a hook has made up, if they had such a name as `_orig_mod`, which entries never have."""
    reserved = registry.reserved_wrapper_names()
    for key in added_keys:
        stored_key = ".".join(name for name in key.split(".") if name not in reserved)
        if key not in weights and stored_key in weights:
            weights[key] = weights.pop(stored_key)
    return weights


def _frozen_among(module: Any, keys: list[str]) -> dict[str, Any]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    frozen = {key: parameters[key] for key in keys if key in parameters and not parameters[key].requires_grad}
    if frozen:
        tell(
            module.trainer,
            f"on_save_checkpoint has left out the frozen {list_some(map(printable, frozen))}, so they keep the values "
            "that the module was built with. If that is meant, set the module's strict_loading to False.",
        )
    return frozen


def _load_state_dict(module: Any, weights: Any, *, strict: bool, dispensable: list[str]) -> Any:
    """The module's own load. If it refuses, it is asked again without those `dispensable` keys that it lacks."""
    if dispensable:
        with contextlib.suppress(RuntimeError):
            return module.load_state_dict(weights, strict=strict)
        weights = weights.copy()
        for key in set(dispensable) - module.state_dict().keys():
            weights.pop(key, None)
    try:
        return module.load_state_dict(weights, strict=strict)
    except RuntimeError as error:
        detail = printable(" ".join(str(error).split())[:_LONGEST_REASON])
        raise StateMismatchError(
            f"The checkpoint's weights do not fit the module, which may now hold some of them. {detail}",
            remedy="Adapt them in on_load_checkpoint. To do without some, set the module's strict_loading to False.",
        ) from error


class OptimizerStates:
    """Shows the hooks the optimizers' and schedulers' states, which a resume restores in place, and applies edits.

    Make it before the resume, so that it knows the states that a hook goes back to by dropping the saved ones.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        has_hooks = hooks.has_hook(trainer, "on_load_checkpoint") or hooks.has_hook(trainer, "on_save_checkpoint")
        self._is_needed = has_hooks and hooks.has_plain_state_dict(trainer)
        self._initial = hooks.copy_containers(hooks.read_states(trainer)) if self._is_needed else {}
        self._restored: dict[str, list[Any]] = {}

    def offer(self, checkpoint: dict[str, Any]) -> None:
        """Adds the restored states, unless `on_save_checkpoint` has stored others."""
        if self._is_needed:
            self._restored = hooks.read_states(self._trainer)
        for key, states in self._restored.items():
            checkpoint.setdefault(key, hooks.copy_containers(states))

    def apply_edits(self, checkpoint: dict[str, Any]) -> bool:
        """Loads each state that the hooks have changed or dropped. Returns whether there was any."""
        has_edits = False
        for key, restored in self._restored.items():
            edited = list(checkpoint.get(key, restored) or [])
            edited += self._initial[key][len(edited) :]
            objects = hooks.stateful_objects(self._trainer)[key]
            for each, state, restored_state in zip(objects, edited, restored, strict=False):
                if not hooks.is_unchanged(state, restored_state):
                    each.load_state_dict(state)
                    has_edits = True
        return has_edits
