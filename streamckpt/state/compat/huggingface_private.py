"""The private names of transformers and PEFT that describing a model needs. Neither package is imported here."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

_LOADING = "transformers.core_model_loading"

# With these attributes, PEFT does not gather a model's tensors from other ranks.
WITHOUT_TENSOR_PARALLELISM = {"_tp_plan": None}
# With these, it takes a transformers model for a PeftModel whose adapters are layers.
WITHOUT_PROMPT_LEARNING = {"_is_prompt_learning": False}


def has_own_adapters(model: Any) -> bool:
    """Whether a transformers model has had `add_adapter` or `load_adapter` called."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def auto_classes(model: Any) -> tuple[str | None, str | None]:
    """The Auto classes that the model's and its config's own code are registered for, if they have such code."""
    return getattr(model, "_auto_class", None), getattr(model.config, "_auto_class", None)


def keys_not_saved(model: Any) -> list[str]:
    """The keys that `save_pretrained` leaves out."""
    return sorted(model._keys_to_ignore_on_save or ())


def keys_kept_in_float32(model: Any, keys: Iterable[str], dtype: torch.dtype) -> list[str]:
    """Those of `keys` that the model declares to stay in float32 where the rest has `dtype`."""
    patterns = list(model._get_dtype_plan(dtype))
    if not patterns:
        return []
    expression, _, _ = sys.modules[_LOADING].build_glob_alternation(patterns)
    return [key for key in keys if expression.search(key)]


def convert_to_hub_format(model: Any, state_dict: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The state dict with the keys and shapes that `save_pretrained` writes."""
    return dict(sys.modules[_LOADING].revert_weight_conversion(model, state_dict))
