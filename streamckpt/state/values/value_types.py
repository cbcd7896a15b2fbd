"""The codec for the plain values of a state: those that the format knows by itself, and those that need torch.

To store a new type that needs torch, write a `split` that turns it into values that can be stored already, and a `join`
that turns those back, and list the two as a `ValueType` in `VALUE_CODEC`. The tag and what `split` returns become part
of the format, so raise `FORMAT` in format/envelope.py. `join` gets untrusted data, and must raise if that is malformed,
which counts as corruption.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.format.dtypes import ITEM_SIZE
from streamckpt.format.value_types import ValueType
from streamckpt.format.values import ValueCodec
from streamckpt.state.tensors.bits import DTYPES, as_array, integer_view, value_bits
from streamckpt.state.tensors.shards import is_dense, is_dtensor, local_shards
from streamckpt.state.values import randomness, typed

LOADER_REMEDY = "Pass it to batches(), which saves its position, or use torchdata's StatefulDataLoader."


def _split_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# As a value, any dtype can be stored, even one whose tensors cannot.
_ALL_DTYPES = {_split_dtype(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def _join_dtype(name: str) -> torch.dtype:
    if name not in _ALL_DTYPES:
        # Unlike a ValueError, this does not count as corruption, so a resume tries no earlier checkpoint.
        raise UnsupportedValueError(f"this version of torch lacks the dtype {name!r:.80}")
    return _ALL_DTYPES[name]


def _split_tensor(tensor: torch.Tensor) -> list[Any]:
    """The dtype, shape and bytes of a tensor that cannot be an entry, because it lies inside a plain value."""
    if not is_dense(tensor) or is_dtensor(tensor) or tensor.requires_grad or tensor.device.type != "cpu":
        raise UnsupportedValueError(
            "a tensor of this kind can only be stored in a dict, list, tuple, deque or dataclass"
        )
    shards = local_shards(tensor)
    data = as_array(value_bits(shards.local)).tobytes()
    return [shards.dtype, list(shards.shape), data]


def _join_tensor(parts: list[Any]) -> torch.Tensor:
    dtype_name, shape, data = parts
    if not isinstance(shape, list) or math.prod(shape) * ITEM_SIZE[dtype_name] != len(data):
        raise ValueError("a tensor's bytes do not fit its shape")
    tensor = torch.empty(shape, dtype=DTYPES[dtype_name], device="cpu")
    tensor_bytes = integer_view(tensor).numpy().reshape(-1).view(np.uint8)
    tensor_bytes[:] = np.frombuffer(data, np.uint8)
    return tensor


def _remedy_for(value: object) -> str | None:
    if isinstance(value, torch.utils.data.DataLoader):
        return LOADER_REMEDY
    return typed.remedy_for(value)


VALUE_CODEC = ValueCodec(
    [
        ValueType("torch.dtype", torch.dtype, split=_split_dtype, join=_join_dtype),
        ValueType("torch.device", torch.device, split=str, join=torch.device),
        ValueType("torch.Size", torch.Size, split=list, join=torch.Size),
        ValueType("torch.Tensor", torch.Tensor, split=_split_tensor, join=_join_tensor),
        *randomness.GENERATOR_VALUE_TYPES,
    ],
    take_apart=typed.take_apart,
    remedy_for=_remedy_for,
)
