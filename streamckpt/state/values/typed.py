"""Taking an instance of one of the user's classes apart, and putting one together from a class and its parts."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from streamckpt.format.typed import CONFIG, ENUM, NAMED_TUPLE, OBJECT, OWN_STATE, TENSOR, Typed
from streamckpt.format.value_types import PLAIN_TYPES
from streamckpt.state.compat import pydantic_models
from streamckpt.state.values import omegaconf_configs
from streamckpt.state.values.attributes import attributes_of, defaults_for, required_names, set_attributes

ENUM_NAME = "name"  # An enum's one field.

# For each built-in type that may be subclassed: how to get the plain value of an instance, past its own methods.
# A type comes before its bases.
_BASES: dict[type, Callable[[Any], Any]] = {
    OrderedDict: lambda value: OrderedDict(OrderedDict.items(value)),
    defaultdict: lambda value: defaultdict(value.default_factory, dict.items(value)),
    Counter: lambda value: Counter(dict(dict.items(value))),
    dict: lambda value: dict(dict.items(value)),
    list: list.copy,
    tuple: lambda value: tuple(tuple.__iter__(value)),
    deque: lambda value: deque(deque.__iter__(value), value.maxlen),
    set: lambda value: set(set.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
    bytes: bytes.__bytes__,
    bytearray: bytearray.copy,
    SimpleNamespace: lambda value: SimpleNamespace(),  # Its attributes are its fields.
}
BASES_BY_KIND: dict[str, Any] = {base.__name__: base for base in _BASES}
_IMMUTABLE_BASES = (tuple, frozenset, str, int, float, complex, bytes)

# Two of the flags that CPython gives a class.
_IS_IMMUTABLE_TYPE = 1 << 8
_IS_HEAP_TYPE = 1 << 9

# Classes of the standard library whose instances are nothing but attributes.
_ATTRIBUTE_BAGS = (argparse.Namespace, UserDict, UserList)
# The types with a stored form of their own.
_UNTYPED = frozenset({bool, list, type(None), torch.Size, *(value_type.type for value_type in PLAIN_TYPES)})


def name_of(cls: type) -> str:
    """The name under which a class is stored. A script has one name, whether or not it runs in a spawned process."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


def allow_list() -> dict[str, type]:
    """The classes that the user, or a library, has declared safe to torch, by their names and any aliases."""
    classes: dict[str, type] = {}
    for item in torch.serialization.get_safe_globals():
        listed, *aliases = item if isinstance(item, tuple) else (item,)
        if isinstance(listed, type):
            classes |= dict.fromkeys([name_of(listed), *aliases], listed)
    return classes


def _is_listed(cls: type) -> bool:
    return any((item[0] if isinstance(item, tuple) else item) is cls for item in torch.serialization.get_safe_globals())


def kind_of(cls: Any) -> str | None:
    """What kind of typed value the instances of a class are, or None if they are none."""
    if cls in _UNTYPED:
        return None
    kind = _kind_by_bases(cls)
    if kind is not None or not _could_be_listed(cls) or not _is_listed(cls):
        return kind
    return OWN_STATE if hasattr(cls, "__setstate__") else OBJECT


@functools.lru_cache(maxsize=1024)
def _kind_by_bases(cls: Any) -> str | None:
    """The kind of a class that need not be on the allow-list."""
    if issubclass(cls, np.generic):  # Some derive from float or str.
        return None
    if issubclass(cls, torch.Tensor):
        return TENSOR if hasattr(cls, "__tensor_unflatten__") else None
    if issubclass(cls, enum.Enum):
        return ENUM
    if omegaconf_configs.is_config(cls):
        return CONFIG
    base = next((base for base in _BASES if issubclass(cls, base)), object)
    if not _adds_only_python(cls, base):
        return None
    if base is tuple and hasattr(cls, "_fields"):
        return NAMED_TUPLE
    if base is not object:
        return base.__name__
    if dataclasses.is_dataclass(cls) or pydantic_models.is_model(cls) or issubclass(cls, _ATTRIBUTE_BAGS):
        return OBJECT
    return None


def _adds_only_python(cls: type, base: type) -> bool:
    """Whether all that the class adds to `base` is written in Python, so that its attributes are all its state."""
    added = [each for each in cls.__mro__ if each not in base.__mro__]
    return not any(_has_state_in_c(each) for each in added)


def _has_state_in_c(cls: type) -> bool:
    is_written_in_python = cls.__flags__ & _IS_HEAP_TYPE and not cls.__flags__ & _IS_IMMUTABLE_TYPE
    if is_written_in_python:
        return not isinstance(vars(cls).get("__new__"), staticmethod | None)
    return cls.__basicsize__ > object.__basicsize__


@functools.lru_cache(maxsize=1024)
def _could_be_listed(cls: Any) -> bool:
    """Whether the allow-list would make the class storable. One that pickles itself by a call would have to be run."""
    pickles_plainly = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    return cls is not object and cls.__module__ != "builtins" and pickles_plainly and _adds_only_python(cls, object)


def remedy_for(value: object) -> str | None:
    """The advice for an object that torch's allow-list would make storable."""
    cls: Any = type(value)
    if not _could_be_listed(cls):
        return None
    return (
        "Make it a dataclass, pass its class to torch.serialization.add_safe_globals, give it state_dict and "
        "load_state_dict, or leave it out with exclude=[...]."
    )


def takes_any_name(cls: type) -> bool:
    """Whether a checkpoint may give instances attributes that the class does not declare and no live one has."""
    return issubclass(cls, (argparse.Namespace, SimpleNamespace)) or _is_listed(cls)


def take_apart(value: Any) -> Typed | None:
    """The parts of a typed value, which still refer to its contents. None for any other value, and for a tensor."""
    cls = type(value)
    kind = kind_of(cls)
    if kind is None or kind == TENSOR:
        return None
    base = None
    fields: dict[str, Any] = {}
    if kind == ENUM:
        fields = {ENUM_NAME: value.name}
        base = value.value if type(value.value) in (bool, int, float, str, bytes) else value.name
    elif kind == CONFIG:
        base = omegaconf_configs.contents_of(value)
    elif kind == OWN_STATE:
        base = value.__getstate__()
    elif kind == NAMED_TUPLE:
        fields = dict(zip(cls._fields, tuple.__iter__(value), strict=True))
    else:
        fields = attributes_of(value)
        if kind != OBJECT:
            base = _BASES[BASES_BY_KIND[kind]](value)
    return Typed(name_of(cls), kind, base, fields)


def put_together(cls: Any, typed: Typed) -> Any:
    """An instance of `cls`, which is of the value's kind and no config. The names of the fields have been checked.

    A field that was not saved takes its default. Parts of the wrong type may raise any exception.
    """
    if typed.kind == ENUM:
        name = typed.fields[ENUM_NAME]
        return cls.__members__[name] if name in cls.__members__ else cls(typed.base)  # Flags may be combined.
    if typed.kind == OWN_STATE:
        instance = object.__new__(cls)
        instance.__setstate__(typed.base)
        return instance

    fields = typed.fields | defaults_for(cls, required_names(cls) - typed.fields.keys())
    if typed.kind == NAMED_TUPLE:
        return tuple.__new__(cls, [fields[name] for name in cls._fields])
    if typed.kind == OBJECT:
        instance = pydantic_models.blank(cls) if pydantic_models.is_model(cls) else object.__new__(cls)
    else:
        instance = _new_builtin(cls, BASES_BY_KIND[typed.kind], typed.base)
    set_attributes(instance, fields)
    return instance


def _new_builtin(cls: Any, base: Any, contents: Any) -> Any:
    if not isinstance(contents, base):
        raise TypeError(f"it has no {base.__name__} in it")
    if base in _IMMUTABLE_BASES:
        return base.__new__(cls, contents)
    instance = base.__new__(cls)
    overwrite_builtin(instance, contents)
    return instance


def overwrite_builtin(target: Any, contents: Any) -> bool:
    """Gives an instance of a built-in type, or of a subclass, the plain `contents`. Returns whether it is mutable."""
    base: Any = type(contents)
    if base in _IMMUTABLE_BASES:
        return False
    if base is deque:
        deque.__init__(target, contents, contents.maxlen)
    elif isinstance(contents, dict):
        base.clear(target)
        for key, item in contents.items():
            base.__setitem__(target, key, item)
        if isinstance(contents, defaultdict):
            object.__setattr__(target, "default_factory", contents.default_factory)
    elif base is not SimpleNamespace:
        base.__init__(target, contents)  # For a list, a set and a bytearray, this replaces what was there.
    return True
