"""The element types that a stored tensor can have, under torch's names for them."""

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

# The bytes in one element of each dtype. A name that is not here is not a valid dtype.
ITEM_SIZE = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

# What a safetensors header calls each dtype that it can hold.
SAFETENSORS_NAMES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
}

# The dtypes whose words are floats with 8 bits of exponent.
WIDE_EXPONENT_DTYPES = frozenset({"float32", "bfloat16", "complex64", "bcomplex32"})

_CARRIERS_BY_SIZE = {1: "u1", 2: "<i2", 4: "<i4", 8: "<i8", 16: "<c16"}


def carrier_dtype(dtype: str) -> np.dtype[Any]:
    """A NumPy dtype with the same item size, which NumPy copies without looking at the bits.

    It lets code without torch move the elements of dtypes that NumPy lacks, such as bfloat16.
    """
    return np.dtype(_CARRIERS_BY_SIZE[ITEM_SIZE[dtype]])


def word_size(dtype: str) -> int:
    """The period in bytes at which bytes of the same significance repeat. A complex number is two such words."""
    if "complex" in dtype:
        return ITEM_SIZE[dtype] // 2
    return ITEM_SIZE[dtype]
