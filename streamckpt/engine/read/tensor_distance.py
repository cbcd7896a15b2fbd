"""Measuring how far tensors of two checkpoints are apart, a block of each at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamckpt.engine.read.numbers import decode_numbers
from streamckpt.format.codec.buffers import Bytes
from streamckpt.format.dtypes import ITEM_SIZE, carrier_dtype


@dataclass
class TensorDistance:
    """How far two tensors of one dtype and shape are apart, over the blocks that have been added so far.

    Attributes:
        elements: How many elements were compared.
        differing: How many of them differ in their bits. So 0.0 differs from -0.0, and a NaN equals itself.
        non_finite: How many of those are NaN or infinite on either side. No such element counts in the sizes.
        max_absolute: The largest absolute difference. It is None if the elements are bare bits.
    """

    elements: int = 0
    differing: int = 0
    non_finite: int = 0
    max_absolute: float | None = None
    _first_norm: float = 0.0
    _difference_norm: float = 0.0

    @property
    def relative(self) -> float | None:
        """The L2 norm of the difference over that of the first tensor. It is None if the elements are bare bits."""
        if self.max_absolute is None:
            return None
        if self._difference_norm == 0:
            return 0.0
        if self._first_norm == 0:
            return math.inf
        return self._difference_norm / self._first_norm

    @np.errstate(all="ignore")  # NumPy would warn of each NaN and overflow.
    def add(self, first: Bytes, second: Bytes, dtype: str) -> None:
        """Counts in the same block of both tensors, which must not be empty."""
        differs = _differs_in_bits(first, second, dtype)
        differing = int(np.count_nonzero(differs))
        self.elements += len(differs)
        self.differing += differing

        first_numbers = decode_numbers(first, dtype)
        second_numbers = decode_numbers(second, dtype) if differing else first_numbers
        if first_numbers is None or second_numbers is None:
            return
        is_finite = np.isfinite(first_numbers) & np.isfinite(second_numbers)
        if not is_finite.all():
            self.non_finite += int(np.count_nonzero(differs & ~is_finite))
            first_numbers = first_numbers[is_finite]
            second_numbers = second_numbers[is_finite]

        self._first_norm = math.hypot(self._first_norm, _norm(first_numbers))
        if self.max_absolute is None:
            self.max_absolute = 0
        if differing:
            gaps = _absolute_differences(first_numbers, second_numbers)
            self.max_absolute = max(gaps.max(initial=0).item(), self.max_absolute)
            self._difference_norm = math.hypot(self._difference_norm, _norm(gaps))


def _differs_in_bits(first: Bytes, second: Bytes, dtype: str) -> NDArray[np.bool_]:
    """For each element, whether any of its bits differ."""
    carrier = carrier_dtype(dtype)
    differs: NDArray[np.bool_]
    if carrier.kind == "c":  # NumPy has no integer that wide, and would compare complex numbers by value.
        differs = np.asarray((first != second).reshape(-1, ITEM_SIZE[dtype]).any(axis=1))
    else:
        differs = first.view(carrier) != second.view(carrier)
    return differs


def _absolute_differences(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """|first - second| for each element. For integers it is exact, where a float64 would round large ones."""
    if first.dtype.kind in "iu":
        # The subtraction may wrap around, but read without a sign, the result is right.
        wrapped = np.maximum(first, second) - np.minimum(first, second)
        return np.asarray(wrapped).view(f"u{first.itemsize}")
    return np.asarray(np.abs(first - second))


def _norm(numbers: NDArray[Any]) -> float:
    """The L2 norm. The numbers are scaled first, so that their squares neither overflow nor vanish."""
    if numbers.dtype.kind in "iu":
        numbers = numbers.astype(np.float64)
    magnitudes = np.abs(numbers)
    largest = float(magnitudes.max(initial=0))
    if largest == 0 or math.isinf(largest):
        return largest
    magnitudes /= largest
    return largest * math.sqrt(np.square(magnitudes, out=magnitudes).sum())
