"""The private names of diffusers by which `from_pretrained` fits the keys of a model's files to the model."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any


def fit_keys(model: Any, file_keys: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """The model's key for each key that has an earlier release's name, and the keys that its class ignores."""
    state_dict = {key: key for key in file_keys}
    if hasattr(model, "_fix_state_dict_keys_on_load"):
        model._fix_state_dict_keys_on_load(state_dict)  # It only moves the values, so each can be its own key.
    renamed = {file_key: key for key, file_key in state_dict.items() if key != file_key}
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    kept = [key for key, file_key in state_dict.items() if key == file_key]
    return renamed, [key for key in kept if any(re.search(pattern, key) for pattern in patterns)]
