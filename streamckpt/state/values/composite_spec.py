"""The plain value that is stored beside the inner tensors of a composite tensor."""

from __future__ import annotations

from typing import Any, TypedDict

from streamckpt.format.boxes import MAX_DIMS, Shape

SPEC_KEY = "flatten_spec"


class CompositeSpec(TypedDict):
    """What it takes beside the inner tensors to build a composite again.

    Attributes:
        shape: The shape of the full tensor.
        is_cut: Whether the saving rank had only a part of it.
        context: The context that `__tensor_flatten__` gave.
    """

    shape: Shape
    is_cut: bool
    context: Any


def is_well_formed(spec: Any) -> bool:
    if not isinstance(spec, dict) or spec.keys() != CompositeSpec.__annotations__.keys():
        return False
    shape = spec["shape"]
    if not isinstance(shape, tuple) or len(shape) > MAX_DIMS:
        return False
    return all(type(extent) is int and extent >= 0 for extent in shape)
