"""The part of an optimizer's state that is shaped like its parameter, and so is sharded like it."""

from __future__ import annotations

import torch

from streamckpt.state.adapters.module import ParameterMember
from streamckpt.state.tensors.annotated import annotated_like, is_annotated
from streamckpt.state.tensors.shards import PlacedTensor


def is_shaped_like_parameter(key: object, value: object, parameter: torch.Tensor) -> bool:
    """Whether an item of an optimizer's state has one element for each of its parameter's, and so is sharded alike.

    A step count is never taken for such an item, though it has the shape of a parameter with no dimensions.
    """
    return key != "step" and isinstance(value, torch.Tensor) and value.shape == parameter.shape


def member_part(member: ParameterMember, tensor: torch.Tensor) -> torch.Tensor | PlacedTensor:
    """The part of `tensor` that belongs to `member`. The tensor is a parameter, or state that is shaped like one."""
    if member.layout is None:
        return tensor
    if member.span is not None:
        tensor = tensor.detach()[member.span]
    return PlacedTensor(tensor, member.layout, member.declared_ranks)


def state_part(member: ParameterMember, parameter: torch.Tensor, state: torch.Tensor) -> torch.Tensor | PlacedTensor:
    """As `member_part`, for state that is shaped like `parameter`."""
    if member.layout is None and is_annotated(parameter):
        return annotated_like(state, parameter)
    return member_part(member, state)
