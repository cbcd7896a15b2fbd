"""An object's attributes, read and set directly: no constructor, property or `__setattr__` of its class runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any

from streamckpt.format.typed import is_dunder
from streamckpt.state.compat import pydantic_models

_IS_OWN_DICT = "__is_own_dict__"  # The note on a dict whose items are its attributes, by `self.__dict__ = self`.


@functools.lru_cache(maxsize=1024)
def _slot_names(cls: type) -> tuple[str, ...]:
    names = []
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            names += [name for name, item in vars(base).items() if isinstance(item, types.MemberDescriptorType)]
    return tuple(name for name in names if not is_dunder(name))


@functools.lru_cache(maxsize=1024)
def cached_properties(cls: Any) -> frozenset[str]:
    """The attributes that an instance has only once they have been read."""
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return frozenset(name for name, item in members if isinstance(item, functools.cached_property))


def _own_dict(value: object) -> dict[str, Any]:
    """Its `__dict__`, or a new one if it has none. Its own `__getattr__` is not asked."""
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def attributes_of(value: object) -> dict[str, Any]:
    """The attributes that are stored."""
    cls: Any = type(value)
    own = _own_dict(value)
    if pydantic_models.is_model(cls):
        return pydantic_models.fields_of(value) | {name: own[name] for name in own if name in cached_properties(cls)}
    if own is value:
        return {_IS_OWN_DICT: True}
    attributes = {name: item for name, item in own.items() if not is_dunder(name)}
    for name in _slot_names(cls):
        with contextlib.suppress(AttributeError):  # The slot is empty.
            attributes[name] = object.__getattribute__(value, name)
    return attributes


def set_attributes(target: object, attributes: dict[str, Any]) -> None:
    """Sets attributes whose names `forbidden_names` has passed."""
    cls: Any = type(target)
    own = _own_dict(target)
    cached = cached_properties(cls)
    if own is not target:
        for name in cached:
            own.pop(name, None)
    if pydantic_models.is_model(cls):
        own.update({name: item for name, item in attributes.items() if name in cached})
        pydantic_models.set_fields(target, {name: item for name, item in attributes.items() if name not in cached})
        return
    for name, item in attributes.items():
        if name == _IS_OWN_DICT:
            object.__setattr__(target, "__dict__", target)
        elif name in _slot_names(cls):
            object.__setattr__(target, name, item)
        else:
            own[name] = item


def declared_names(cls: Any) -> set[str]:
    """The names that the class itself gives its instances."""
    if pydantic_models.is_model(cls):
        return pydantic_models.declared_names(cls)
    names = set(_slot_names(cls))
    if dataclasses.is_dataclass(cls):
        names.update(field.name for field in dataclasses.fields(cls))
    return names


def forbidden_names(cls: Any, names: Iterable[str], existing: set[str], *, is_open: bool) -> list[str]:
    """Those of `names` that may not be set on an instance of `cls`.

    A name must be declared, or be among the `existing` ones of live instances. A class that `is_open` takes any other
    too, unless that would hide a method or a property.
    """
    allowed = declared_names(cls) | cached_properties(cls) | existing
    if pydantic_models.is_model(cls):
        allowed.add(pydantic_models.FIELDS_SET)
        is_open = pydantic_models.takes_any_name(cls)
    elif cls.__dictoffset__ == 0:  # Its instances have only slots.
        is_open = False
    elif issubclass(cls, dict):
        allowed.add(_IS_OWN_DICT)

    def may_add(name: str) -> bool:
        hidden = inspect.getattr_static(cls, name, None)
        return is_open and not is_dunder(name) and not hasattr(type(hidden), "__get__")

    return [name for name in names if name not in allowed and not may_add(name)]


def required_names(cls: Any) -> set[str]:
    """The names that every instance has."""
    if pydantic_models.is_model(cls):
        return set(cls.model_fields)
    if dataclasses.is_dataclass(cls):
        return {field.name for field in dataclasses.fields(cls) if field.init}
    return set(getattr(cls, "_fields", ()) if issubclass(cls, tuple) else ())


def defaults_for(cls: Any, names: set[str]) -> dict[str, Any]:
    """A new default value for each of these fields that has one."""
    if not names:
        return {}
    if pydantic_models.is_model(cls):
        return pydantic_models.defaults(cls, names)
    if not dataclasses.is_dataclass(cls):
        return {name: value for name, value in getattr(cls, "_field_defaults", {}).items() if name in names}
    defaults = {}
    for field in dataclasses.fields(cls):
        if field.name in names and field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
        elif field.name in names and field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
    return defaults


def is_frozen(cls: Any) -> bool:
    """Whether instances promise not to change, so that a restore must replace one and not refill it."""
    if pydantic_models.is_model(cls):
        return bool(cls.model_config.get("frozen"))
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[union-attr]
