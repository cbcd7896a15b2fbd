"""Exact comparison, and values whose every element says where it belongs."""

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
