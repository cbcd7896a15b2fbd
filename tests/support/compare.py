"""Exact comparison, and values whose every element says where it belongs."""

import dataclasses
import io
import math
import struct
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch


def counting(*shape, start=0, dtype=torch.float32):
    return torch.arange(start, start + math.prod(shape)).reshape(shape).to(dtype)


def raw_bytes(tensor):
    carrier = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}[tensor.itemsize]
    return tensor.detach().resolve_conj().resolve_neg().view(carrier).cpu().numpy().tobytes()


def assert_same(found, expected, where="value"):
    """Same types, same order, same bits."""
    assert type(found) is type(expected), f"{where}: {type(found)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        assert raw_bytes(found) == raw_bytes(expected), f"{where}: {found} is not {expected}"
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), (
            where
        )
    elif isinstance(expected, Mapping):
        assert_same(list(found), list(expected), f"{where}'s keys")
        for (key, item), other in zip(expected.items(), found.values(), strict=True):
            assert_same(other, item, f"{where}.{key}")
    elif isinstance(expected, list | tuple | deque):
        assert len(found) == len(expected), where
        for index, (a, b) in enumerate(zip(found, expected, strict=True)):
            assert_same(a, b, f"{where}.{index}")
    elif isinstance(expected, float):
        assert struct.pack("d", found) == struct.pack("d", expected), f"{where}: {found} is not {expected}"
    else:
        assert found == expected, f"{where}: {found!r} is not {expected!r}"


def assert_same_items(found, expected):
    """The same, in any order."""
    assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))


def full(tensor):
    """By torch's own gather."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def local_parts(value):
    """Nested state with all taken apart that `assert_same` cannot compare, down to this rank's plain tensors."""
    cls = type(value)
    if isinstance(value, torch.Tensor):
        if hasattr(value, "placements"):
            return [cls, value.placements, local_parts(value.detach().to_local())]
        if hasattr(value, "__tensor_flatten__"):
            names, context = value.__tensor_flatten__()
            return [cls, repr(context), {name: local_parts(getattr(value, name)) for name in names}]
        if value.is_quantized:
            return [value.int_repr(), value.dequantize()]
        return value.to_dense()
    if isinstance(value, io.BytesIO):
        return [cls, value.getvalue(), value.tell()]
    if dataclasses.is_dataclass(value):
        return [cls, local_parts(vars(value))]
    if isinstance(value, dict):
        return [cls, {key: local_parts(item) for key, item in sorted(value.items(), key=lambda pair: repr(pair[0]))}]
    if isinstance(value, list | tuple):
        return [cls, [local_parts(item) for item in value]]
    return value
