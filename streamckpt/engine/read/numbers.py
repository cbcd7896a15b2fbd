"""The numbers that a tensor's bytes stand for, worked out with NumPy alone, which lacks most of torch's floats."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamckpt.format.codec.buffers import Bytes

_NUMPY_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_NUMPY_FLOATS = ("float16", "float32", "float64")
_HALVES_OF_COMPLEX = {"complex32": "float16", "bcomplex32": "bfloat16", "complex64": "float32", "complex128": "float64"}
_FLOAT8_DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")


def decode_numbers(data: Bytes, dtype: str) -> NDArray[Any] | None:
    """The exact values of the elements in `data`, or None for a dtype of bare bits, such as bits8 or int4.

    Integers keep their type, and all else becomes float64 or complex128. An element of float4_e2m1fn_x2 gives two.
    """
    if dtype == "bool":
        return data
    if dtype in _NUMPY_INTEGERS:
        return data.view(dtype)
    if dtype in _NUMPY_FLOATS:
        return data.view(dtype).astype(np.float64)
    if dtype == "bfloat16":  # It is the upper half of a float32.
        widened = data.view(np.uint16).astype(np.uint32) << 16
        return widened.view(np.float32).astype(np.float64)
    if dtype in _FLOAT8_DTYPES:
        return _float8_table(dtype)[data]
    if dtype == "float4_e2m1fn_x2":
        nibbles = np.stack([data & 0x0F, data >> 4], axis=1)
        return _finite_table(exponent_bits=2, mantissa_bits=1, bias=1)[nibbles.reshape(-1)]
    if dtype in _HALVES_OF_COMPLEX:
        halves = decode_numbers(data, _HALVES_OF_COMPLEX[dtype])
        assert halves is not None
        return halves.view(np.complex128)
    return None


@functools.cache
def _float8_table(dtype: str) -> NDArray[np.float64]:
    """The value of each of the 256 bit patterns."""
    match dtype:
        case "float8_e4m3fn":
            table = _finite_table(exponent_bits=4, mantissa_bits=3, bias=7)
            table[[0x7F, 0xFF]] = np.nan
        case "float8_e4m3fnuz":
            table = _finite_table(exponent_bits=4, mantissa_bits=3, bias=8)
            table[0x80] = np.nan
        case "float8_e5m2":
            table = _finite_table(exponent_bits=5, mantissa_bits=2, bias=15)
            table[0x7C:0x80] = [np.inf, np.nan, np.nan, np.nan]
            table[0xFC:] = [-np.inf, np.nan, np.nan, np.nan]
        case "float8_e5m2fnuz":
            table = _finite_table(exponent_bits=5, mantissa_bits=2, bias=16)
            table[0x80] = np.nan
        case _:  # float8_e8m0fnu is a bare exponent.
            table = np.ldexp(1.0, np.arange(256) - 127)
            table[0xFF] = np.nan
    return table


def _finite_table(*, exponent_bits: int, mantissa_bits: int, bias: int) -> NDArray[np.float64]:
    """The value of each bit pattern of a signed float, as if none stood for an infinity or a NaN."""
    patterns = np.arange(1 << (exponent_bits + mantissa_bits))
    exponents = patterns >> mantissa_bits
    fractions = (patterns % (1 << mantissa_bits)) / (1 << mantissa_bits)
    leading_ones = exponents > 0  # A subnormal number has none.
    magnitudes = np.ldexp(leading_ones + fractions, np.maximum(exponents, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes])
