"""What streamckpt knows of torchao's tensor subclasses beyond `__tensor_flatten__`. torchao is never imported."""

from __future__ import annotations

from typing import Any

import torch

from streamckpt.format.boxes import Shape
from streamckpt.state.compat.class_names import derives_from, is_a

_OPTIMIZER_STATES = ("OptimState8bit", "OptimState4bit", "OptimStateFp8")
LOOKUP_TABLE = "qmap"  # The inner tensor of an optimizer state that is the same whichever elements the state is for.
_SHAPE_IN_CONTEXT = 1  # Where a 4-bit state's context has its shape.


def is_float8_weight(tensor: object) -> bool:
    """Whether this is the wrapper that float8 training puts around a full-precision weight, for FSDP's all-gather."""
    return is_a(tensor, "torchao", "WeightWithDynamicFloat8CastTensor")


def weight_in(float8_weight: Any) -> torch.Tensor:
    """The weight itself. The wrapper's `__tensor_flatten__` would wait for the device, to look at its cached scale."""
    weight: torch.Tensor = float8_weight._tensor
    return weight


def forget_scale(float8_weight: Any) -> None:
    """Drops the scale that was worked out from the weight's earlier values."""
    float8_weight._precomputed_scale = None


def is_optimizer_state(cls: type) -> bool:
    """Whether this is a low-bit optimizer's state. Its blocks are runs of the elements in row-major order."""
    return any(derives_from(cls, "torchao", name) for name in _OPTIMIZER_STATES)


def copies_only_its_like(cls: type) -> bool:
    """Whether the class's `copy_` refuses a tensor that has another context."""
    return derives_from(cls, "torchao", "TorchAOBaseTensor")


def context_for_shape(cls: type, context: Any, shape: Shape) -> Any:
    """The context that a tensor of this class would have with another shape."""
    if not derives_from(cls, "torchao", "OptimState4bit"):
        return context
    changed = list(context)
    changed[_SHAPE_IN_CONTEXT] = torch.Size(shape)
    return changed
