"""The element types of stored tensors, under torch's names."""

from __future__ import annotations

from typing import Any

import numpy as np

_NAMES_BY_SIZE = {
    1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 "
    "bits8 bits1x8 bits2x4 bits4x2 int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7",
    2: "int16 uint16 float16 bfloat16 bits16",
    4: "int32 uint32 float32 complex32 bcomplex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
ITEM_SIZE = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

# Types that NumPy copies without looking at the bits, one for each item size.
_CARRIERS = {1: "u1", 2: "<i2", 4: "<i4", 8: "<i8", 16: "<c16"}
SAFETENSORS_NAMES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def carrier(dtype: str) -> np.dtype[Any]:
    return np.dtype(_CARRIERS[ITEM_SIZE[dtype]])


def word_size(dtype: str) -> int:
    """The period at which bytes of the same significance repeat."""
    return ITEM_SIZE[dtype] // 2 if "complex" in dtype else ITEM_SIZE[dtype]
