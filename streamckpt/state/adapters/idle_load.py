"""Telling when a module's `load_state_dict` would do nothing, since the restore has filled its tensors in place.

torch's load takes long even then. For each child, it goes through all the keys of the parent.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from streamckpt.state.compat import torch_private
from streamckpt.state.tensors.bits import ORDINARY_TYPES


def is_load_idle(root: nn.Module, state_dict: Mapping[str, Any]) -> bool:
    """Whether `root.load_state_dict(state_dict)` would run only torch's own code, and copy each tensor onto itself."""
    if not _is_from_base_class(root.load_state_dict) or torch.__future__.get_swap_module_params_on_conversion():
        return False
    tensor_count = 0
    pending = [("", root)]
    while pending:
        prefix, module = pending.pop()
        if _has_load_code(module):
            return False
        for name, tensor in torch_private.saved_tensors(module).items():
            if type(tensor) not in ORDINARY_TYPES or state_dict.get(prefix + name) is not tensor:
                return False
            tensor_count += 1
        for name, child in torch_private.children(module).items():
            if child is not None:
                pending.append((f"{prefix}{name}.", child))
    return tensor_count == len(state_dict)


def _has_load_code(module: nn.Module) -> bool:
    """Whether a hook or a method of the module's own has a part in loading it."""
    if torch_private.load_hooks(module):
        return True
    return not _is_from_base_class(torch_private.load_method(module)) or not _is_from_base_class(module.set_extra_state)


def _is_from_base_class(method: Any) -> bool:
    """Whether a method is the one that torch wrote for `nn.Module`. A patch is not, even if it takes on its name."""
    function = getattr(method, "__func__", None)
    return getattr(function, "__globals__", None) is vars(torch.nn.modules.module)
