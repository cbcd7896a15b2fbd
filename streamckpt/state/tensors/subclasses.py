"""Telling apart the tensor subclasses that keep their values in inner tensors.

A **wrapper** only stands for one full-precision weight, and is stored as that weight. Any other that has
`__tensor_flatten__` is a **composite**, such as a quantized weight, and is stored as its inner tensors.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from streamckpt.state.compat import torch_private, torchao_private
from streamckpt.state.compat.class_names import is_a


def local_tensor_of(value: Any) -> Any:
    """This rank's part of a DTensor. Any other value is returned as it is."""
    if is_a(value, "torch", "DTensor"):
        return torch_private.local_tensor(value)
    return value


def _has_inner_tensors(tensor: Any) -> bool:
    is_flattenable = hasattr(type(tensor), "__tensor_flatten__") and hasattr(type(tensor), "__tensor_unflatten__")
    return is_flattenable and torch_private.hides_values(tensor) and not tensor.is_nested


def wrapped_weight(tensor: Any) -> torch.Tensor | None:
    """The weight that a wrapper stands for, or None if `tensor` is no wrapper."""
    if torchao_private.is_float8_weight(tensor):
        return torchao_private.weight_in(tensor)
    if not _has_inner_tensors(tensor) or is_a(tensor, "torch", "DTensor"):
        return None
    if is_a(tensor, "torch", "AsyncCollectiveTensor"):
        tensor.wait()  # Until then, its inner tensor may hold anything.
    names, context = tensor.__tensor_flatten__()
    if len(names) != 1 or _has_numbers(context):  # A number there, such as a scale, may be a part of its value.
        return None
    inner: torch.Tensor = getattr(tensor, names[0])
    if inner.shape != tensor.shape or inner.dtype != tensor.dtype or is_a(inner, "torch", "DTensor"):
        return None
    return None if is_composite(inner) else inner


def is_composite(tensor: Any) -> bool:
    """Whether this tensor, or its local part if it is a DTensor, is a composite."""
    local = local_tensor_of(tensor)
    return _has_inner_tensors(local) and wrapped_weight(local) is None


def forget_derived_values(tensor: Any) -> None:
    """Drops what a wrapper has worked out from its weight, which has been overwritten."""
    local = local_tensor_of(tensor)
    if torchao_private.is_float8_weight(local):
        torchao_private.forget_scale(local)


def _has_numbers(context: Any) -> bool:
    if isinstance(context, Mapping):
        return any(map(_has_numbers, context.values()))
    if isinstance(context, list | tuple):
        return any(map(_has_numbers, context))
    return type(context) in (int, float, complex) or isinstance(context, torch.Tensor)
