"""Views in which several elements are the same memory, such as those of `expand` and `unfold`."""

from __future__ import annotations

import torch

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


def fill_if_it_can_hold(view: torch.Tensor, values: torch.Tensor) -> bool:
    """Copies `values` into a view that may overlap itself. If they differ where it does, it stays as it is."""
    trial = torch.empty_strided(view.shape, view.stride(), dtype=view.dtype, device=view.device)
    _copy(trial, values)
    if not torch.equal(_bytes_of(trial), _bytes_of(values)):
        return False
    _copy(view, values)
    return True


def _copy(view: torch.Tensor, values: torch.Tensor) -> None:
    """Takes only the first of the values along each expanded dimension."""
    index = tuple(slice(None) if stride else slice(1) for stride in view.stride())
    with torch.inference_mode():  # It allows writing to parameters and to inference tensors alike.
        view[index].copy_(values[index])


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return value_bits(tensor).clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
