"""The table of the Python and NumPy types that can be stored as values, with each one's tag and parts.

The tags and the parts are the stored format. To store another type, add a `ValueType` to `PLAIN_TYPES`, or pass one to
`ValueCodec` if it needs torch. Earlier releases cannot read a new tag, so it needs a new `FORMAT` in envelope.py.
"""

from __future__ import annotations

import argparse
import array
import base64
import datetime as dt
import io
import pathlib
import struct
import types
import uuid
import zoneinfo
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.base.text import printable

# The factories that a stored defaultdict may have, by name. Any other would have to be imported.
FACTORIES: dict[str, Any] = {
    kind.__name__: kind for kind in (bool, bytes, dict, float, int, list, set, str, tuple, OrderedDict, Counter, deque)
}

_USUAL_REMEDY = "Use plain values, give it state_dict and load_state_dict, or leave it out with exclude=[...]."


class ValueType(NamedTuple):
    """The stored form of one type, which is `{tag: parts}`."""

    tag: str
    type: type
    split: Callable[[Any], Any]  # Takes a value to its parts: a list, a dict, a string or bytes.
    join: Callable[[Any], Any]  # Takes the parts back to the value. They come from a file, and may be malformed.
    hashed: slice | None = None  # Which of the parts must be hashable, if any.


def cannot_store(what: str, remedy: str | None = None) -> UnsupportedValueError:
    """The error for a value that has no stored form. `what` describes the value."""
    return UnsupportedValueError(f"{what} cannot be stored", remedy=remedy or _USUAL_REMEDY)


def unsupported(value: object, remedy: str | None = None) -> UnsupportedValueError:
    """The error for a value whose type has no stored form."""
    cls = type(value)
    return cannot_store(printable(f"a {cls.__module__}.{cls.__qualname__}"), remedy)


# Numbers, text and bytes.


def _split_float(value: float) -> str:
    """Its 8 bytes in hexadecimal, which keep even the sign and the payload of a NaN."""
    return struct.pack(">d", value).hex()


def _join_float(text: str) -> Any:
    return struct.unpack(">d", bytes.fromhex(text))[0]


def _split_fraction(value: Fraction) -> list[int]:
    return [value.numerator, value.denominator]


def _split_str(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _join_str(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _to_base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _join_typed_array(parts: list[Any]) -> array.array[Any]:
    data = b"" + parts[1]  # This raises unless they are bytes. The constructor would take any iterable.
    return array.array(parts[0], data)


def _split_buffer(buffer: io.BytesIO) -> list[Any]:
    if buffer.closed:
        raise cannot_store("a closed BytesIO")
    return [buffer.getvalue(), buffer.tell()]


def _join_buffer(parts: list[Any]) -> io.BytesIO:
    data, position = parts
    buffer = io.BytesIO(data)
    buffer.seek(position)
    return buffer


# Collections.


def _sorted_items(items: Iterable[Any]) -> list[Any]:
    """A set's items in a fixed order. Equal sets must give equal text on all ranks, whatever their hash seeds."""
    return sorted(items, key=_sort_key)


def _sort_key(item: object) -> str:
    if isinstance(item, frozenset):  # Its own repr depends on the hash seed.
        return repr(_sorted_items(item))
    return repr(item)


def _split_dict(mapping: Mapping[Any, Any]) -> list[Any]:
    """The list [key, value, key, value, ...], since a JSON object could have only strings as keys."""
    items: list[Any] = []
    for pair in mapping.items():
        items += pair
    return items


def _join_dict(items: list[Any]) -> dict[Any, Any]:
    keys = items[::2]
    values = items[1::2]
    return dict(zip(keys, values, strict=True))


def factory_name(value: defaultdict[Any, Any]) -> str | None:
    """The name of a defaultdict's factory in `FACTORIES`, or None if it has none. Raises for any other factory."""
    factory = value.default_factory
    if factory is None:
        return None
    if factory not in FACTORIES.values():
        raise UnsupportedValueError(
            f"a defaultdict can only be stored with a factory among {', '.join(FACTORIES)}",
            remedy="Make it a subclass of dict that has a __missing__ method.",
        )
    return factory.__name__


def _split_defaultdict(value: defaultdict[Any, Any]) -> list[Any]:
    return [factory_name(value), *_split_dict(value)]


def _join_defaultdict(parts: list[Any]) -> defaultdict[Any, Any]:
    name = parts[0]
    factory = None if name is None else FACTORIES[name]
    return defaultdict(factory, _join_dict(parts[1:]))


def _split_deque(value: deque[Any]) -> list[Any]:
    return [value.maxlen, *value]


def _join_deque(parts: list[Any]) -> deque[Any]:
    return deque(parts[1:], maxlen=parts[0])


def _split_range_or_slice(value: range | slice) -> list[Any]:
    return [value.start, value.stop, value.step]


# Dates and times.


def _split_clock(value: dt.datetime | dt.time) -> list[Any]:
    """[ISO text, zone, fold]. The zone is a part of its own, since ISO text would keep only its offset."""
    return [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold]


def _join_clock(cls: type[dt.datetime | dt.time], parts: list[Any]) -> dt.datetime | dt.time:
    return cls.fromisoformat(parts[0]).replace(tzinfo=parts[1], fold=parts[2])


def _split_timedelta(value: dt.timedelta) -> list[int]:
    return [value.days, value.seconds, value.microseconds]


def _split_timezone(zone: Any) -> list[Any]:
    """[offset], or [offset, name] if it was given a name."""
    return list(zone.__getinitargs__())


def _split_zone_info(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key is None:
        raise cannot_store("a time zone without a key")
    return zone.key


def _join_zone_info(key: str) -> zoneinfo.ZoneInfo:
    try:
        return zoneinfo.ZoneInfo(key)
    except zoneinfo.ZoneInfoNotFoundError:
        # The checkpoint is not corrupt, so this must not make a resume fall back to an older one.
        raise UnsupportedValueError(f"this machine lacks the time zone {key!r:.80}. Install tzdata") from None


# NumPy.


def _split_numpy_dtype(dtype: np.dtype[Any]) -> Any:
    """Its description as in .npy files. Raises unless that brings the same dtype back."""
    if not dtype.hasobject and not dtype.metadata:
        description = npy.dtype_to_descr(dtype)
        if npy.descr_to_dtype(description) == dtype:
            return description
    raise cannot_store(f"NumPy values of dtype {dtype}", "Store the list that its tolist() gives.")


def _join_numpy_dtype(description: Any) -> np.dtype[Any]:
    dtype = npy.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("a NumPy dtype holds objects")
    return dtype


def _split_numpy_array(value: Any) -> list[Any]:
    value = np.asarray(value)
    return [value.dtype, list(value.shape), value.tobytes()]


def _join_numpy_array(parts: list[Any]) -> Any:
    dtype, shape, data = parts
    if not isinstance(shape, list):
        raise ValueError("an array's shape is not a list")
    if dtype.itemsize == 0:  # frombuffer refuses such a dtype.
        return np.ndarray(shape, dtype)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _join_numpy_scalar(parts: list[Any]) -> Any:
    return _join_numpy_array(parts)[()]


# NumPy has a class for each kind of scalar and of dtype, so these two also stand for their subclasses.
NUMPY_FAMILIES = (
    ValueType("numpy.scalar", np.generic, _split_numpy_array, _join_numpy_scalar),
    ValueType("numpy.dtype", np.dtype, _split_numpy_dtype, _join_numpy_dtype),
)

_ALL = slice(None)
_KEYS = slice(0, None, 2)

PLAIN_TYPES = (
    # These three serve only for what JSON cannot hold: huge integers, infinities and NaN, and lone surrogates.
    ValueType("int", int, hex, lambda text: int(text, 16)),
    ValueType("float", float, _split_float, _join_float),
    ValueType("str", str, _split_str, _join_str),
    # Numbers and bytes.
    ValueType("complex", complex, lambda value: [value.real, value.imag], lambda parts: complex(*parts)),
    ValueType("Decimal", Decimal, str, Decimal),
    ValueType("Fraction", Fraction, _split_fraction, lambda parts: Fraction(parts[0], parts[1])),
    ValueType("bytes", bytes, _to_base64, _from_base64),
    ValueType("bytearray", bytearray, _to_base64, lambda text: bytearray(_from_base64(text))),
    ValueType("array", array.array, lambda value: [value.typecode, value.tobytes()], _join_typed_array),
    ValueType("BytesIO", io.BytesIO, _split_buffer, _join_buffer),
    # Collections.
    ValueType("tuple", tuple, list, tuple),
    ValueType("set", set, _sorted_items, set, _ALL),
    ValueType("frozenset", frozenset, _sorted_items, frozenset, _ALL),
    ValueType("dict", dict, _split_dict, _join_dict, _KEYS),
    ValueType("OrderedDict", OrderedDict, _split_dict, lambda items: OrderedDict(_join_dict(items)), _KEYS),
    ValueType("Counter", Counter, _split_dict, lambda items: Counter(_join_dict(items)), _KEYS),
    ValueType("defaultdict", defaultdict, _split_defaultdict, _join_defaultdict, slice(1, None, 2)),
    ValueType("ChainMap", ChainMap, lambda value: value.maps, lambda maps: ChainMap(*maps)),
    ValueType("deque", deque, _split_deque, _join_deque),
    ValueType("range", range, _split_range_or_slice, lambda parts: range(*parts)),
    ValueType("slice", slice, _split_range_or_slice, lambda parts: slice(*parts)),
    ValueType("SimpleNamespace", types.SimpleNamespace, vars, lambda fields: types.SimpleNamespace(**fields)),
    ValueType("Namespace", argparse.Namespace, vars, lambda fields: argparse.Namespace(**fields)),
    # Dates and times.
    ValueType("date", dt.date, dt.date.isoformat, dt.date.fromisoformat),
    ValueType("time", dt.time, _split_clock, partial(_join_clock, dt.time)),
    ValueType("datetime", dt.datetime, _split_clock, partial(_join_clock, dt.datetime)),
    ValueType("timedelta", dt.timedelta, _split_timedelta, lambda parts: dt.timedelta(*parts)),
    ValueType("timezone", dt.timezone, _split_timezone, lambda parts: dt.timezone(*parts)),
    ValueType("ZoneInfo", zoneinfo.ZoneInfo, _split_zone_info, _join_zone_info),
    # Identifiers and paths. A Path is an instance of this platform's own subclass.
    ValueType("UUID", uuid.UUID, str, uuid.UUID),
    ValueType("Path", type(pathlib.Path()), str, pathlib.Path),
    ValueType("PurePosixPath", pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    ValueType("PureWindowsPath", pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    # NumPy.
    ValueType("numpy.array", np.ndarray, _split_numpy_array, _join_numpy_array),
    *NUMPY_FAMILIES,
)
