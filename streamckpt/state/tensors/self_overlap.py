"""Views in which several elements are the same memory, such as those of `expand` and `unfold`."""

from __future__ import annotations

import torch

from streamckpt.base.errors import StateMismatchError
from streamckpt.format.names import EntryPath, show_path
from streamckpt.state.tensors.bits import value_bits


def is_expanded(view: torch.Tensor) -> bool:
    """Whether the view repeats its elements along a dimension. torch refuses to copy into such a one."""
    if view.numel() == 0:
        return False
    return any(size > 1 and stride == 0 for size, stride in zip(view.shape, view.stride(), strict=True))


def may_overlap_itself(view: torch.Tensor) -> bool:
    """Whether two of its elements may be the same memory. It is false for slices and transposes of a whole tensor."""
    if view.is_contiguous():
        return False
    span = 1  # How many elements the dimensions with smaller strides reach across.
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


def copy_into(view: torch.Tensor, values: torch.Tensor) -> None:
    """Copies into a view that may overlap itself. Where it does, only one of the values is left."""
    index = tuple(slice(None) if stride else slice(1) for stride in view.stride())
    with torch.inference_mode():  # It allows writing to parameters and to inference tensors alike.
        view[index].copy_(values[index])


def holds(view: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether the two have the same bits."""
    return torch.equal(_bytes_of(view), _bytes_of(values))


def cannot_hold_error(path: EntryPath) -> StateMismatchError:
    """The error for saved values that differ where the live view has only one element."""
    name = show_path(path)
    return StateMismatchError(
        f"{name} is a view whose elements share memory, as after expand(), but the saved ones differ.",
        path=name,
        remedy="Give it memory of its own with clone() or copy(), and restore again.",
    )


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return value_bits(tensor).clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
