"""Where a restore is less strict with an imported checkpoint than with a saved one."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from streamckpt.format.entries import Module
from streamckpt.format.names import ATTACHED_KEY, INTERNAL_KEYS, EntryPath, Patterns
from streamckpt.state.restore.saved_tree import SavedNode

# The attachment that marks the import of a model's files together with the training state that lay beside them.
IMPORTED_TRAINING_FOLDER = "imported_training_folder"

_HALF_DTYPES = ("float16", "bfloat16")


def unwanted_training_state(root: SavedNode, live_keys: Iterable[Any], exclude: Patterns) -> list[EntryPath]:
    """The other entries of an imported training folder, if a resume asks for only one: its weights."""
    if root.find((ATTACHED_KEY, IMPORTED_TRAINING_FOLDER)) is None:
        return []
    live = {root.path_of_key(key)[0] for key in live_keys}
    saved = [key for key in root.children if key not in INTERNAL_KEYS and not exclude.match((key,))]
    unwanted: list[EntryPath] = [(key,) for key in saved if key not in live]
    return unwanted if len(saved) - len(unwanted) == 1 else []


def implied_casts(module: Module) -> set[tuple[str, str]]:
    """The (saved, live) dtypes that an imported Hugging Face model or adapter takes without `cast=True`.

    `from_pretrained` widens the weights that a class keeps in float32, and gives the others the dtype in the config.
    """
    if module.config is None and module.adapter_config is None:
        return set()
    casts = {(half, "float32") for half in _HALF_DTYPES}
    try:
        config = dict(json.loads(module.config or "{}"))
    except (ValueError, TypeError, RecursionError):
        return casts
    dtype = config.get("dtype") or config.get("torch_dtype")
    if dtype in _HALF_DTYPES:
        casts.add(("float32", dtype))
    return casts
