"""The classes that a restore may build: those of the live state, and those on torch's allow-list.

A stored name only ever chooses among these. Nothing is imported for it.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import typing
from collections.abc import Collection, Iterator
from typing import Any

from streamckpt.base.errors import CheckpointError
from streamckpt.base.text import list_some, printable
from streamckpt.format.typed import CONFIG, ENUM, NAMED_TUPLE, OBJECT, OWN_STATE, TENSOR, Place, Typed, in_plain_form
from streamckpt.state.tensors.subclasses import local_tensor_of
from streamckpt.state.values import attributes, omegaconf_configs, typed
from streamckpt.state.values.container_types import NAMESPACE_TYPES, SCALAR_TYPES, SEQUENCE_TYPES

_LONGEST_NAME_SHOWN = 120


class DoesNotFit(CheckpointError):
    """A stored value does not fit its live class. The reason continues a sentence that begins with the entry's name."""


def show_name(name: object) -> str:
    """The name of a class or a field from a checkpoint, made safe to print."""
    return printable(str(name)[:_LONGEST_NAME_SHOWN])


class KnownClasses:
    """Finds the class for a stored name, and builds instances. It looks at the live state only once a class is needed.

    Args:
        uses_allow_list: Whether torch's allow-list counts. Without it and without live values, all is in plain form.
    """

    def __init__(self, *, uses_allow_list: bool = True) -> None:
        self._uses_allow_list = uses_allow_list
        self._unread: list[Any] = []
        self._read: dict[int, Any] = {}  # By id. The objects are kept, so that no other gets the id.
        self._live: dict[str, type] = {}  # By stored name.
        self._existing_names: dict[type, set[str]] = {}  # The attributes that live instances have.
        self._configs: list[Any] = []  # The live OmegaConf configs.

    def add(self, live: Any) -> None:
        """Makes the classes known that occur anywhere in a live value, or in the annotations of those."""
        self._unread.append(live)

    def find(self, class_name: str, kind: str, live: Any = None) -> type | None:
        """The class for a stored value, or None. `live` is what the state has in its place.

        A class may have been moved or renamed since the save. So if none has the name, that of `live` is taken, or else
        a live one that has the name in another module.
        """
        self.add(live)
        self._read_live_values()
        own = type(local_tensor_of(live))
        candidates = [own] if typed.name_of(own) == class_name else []
        candidates += [self._live.get(class_name, object), self._allowed.get(class_name, object)]
        if kind != TENSOR:  # Another subclass would give the same inner tensors another meaning.
            candidates.append(own)
        candidates += [cls for cls in self._live.values() if class_name.endswith(f".{cls.__qualname__}")]
        return next((cls for cls in candidates if typed.kind_of(cls) == kind), None)

    def goes_by(self, cls: type, class_name: str) -> bool:
        """Whether a stored name is that of `cls`, in whatever module, or is an alias of it on the allow-list."""
        return class_name.rpartition(".")[2] == cls.__name__.rpartition(".")[2] or self._allowed.get(class_name) is cls

    def check_fields(self, cls: type, kind: str, names: Collection[Any], keys: Collection[Any] = ()) -> None:
        """Raises `DoesNotFit` unless an instance can be made of fields with these names.

        `keys` are those of a subclass of dict, which may mirror them as attributes.
        """
        required = attributes.required_names(cls)
        if kind == NAMED_TUPLE or not all(type(name) is str for name in names):
            forbidden = [name for name in names if name not in required]
        else:
            is_open = typed.takes_any_name(cls) or all(name in keys for name in names)
            forbidden = attributes.forbidden_names(cls, names, self._existing_names.get(cls, set()), is_open=is_open)
        if forbidden:
            raise DoesNotFit(
                f"was saved with {list_some(map(show_name, forbidden))}, which {cls.__qualname__} does not have. "
                "Add that to the class, or leave it out with exclude=[...]."
            )
        lacking = required - set(names)
        lacking -= attributes.defaults_for(cls, lacking).keys()
        if lacking:
            raise DoesNotFit(
                f"was saved without {list_some(sorted(lacking))}, which {cls.__qualname__} needs. Give that a default."
            )

    def build(self, cls: Any, value: Typed, live: Any = None) -> Any:
        """An instance of a class that `find` has returned. Raises `DoesNotFit` if the value cannot be one."""
        if value.kind == CONFIG:
            live = self._config_to_follow(cls, value.base, live)
        elif value.kind == ENUM:
            _check_member(cls, value)
        elif value.kind not in (OWN_STATE, TENSOR):
            self.check_fields(cls, value.kind, value.fields, value.base if isinstance(value.base, dict) else ())
        try:
            if value.kind == CONFIG:
                return omegaconf_configs.new_config(value.base, like=live)
            return typed.put_together(cls, value)
        except Exception as error:  # Each class rejects bad parts in its own way.
            detail = show_name(f"{type(error).__name__}: {error}")
            raise DoesNotFit(
                f"does not make a {cls.__qualname__} ({detail}). Leave it out with exclude=[...]."
            ) from error

    def revive(self, value: Typed, place: Place) -> Any:
        """A `Reviver`, which gives the plain form of a value whose class is not known."""
        cls = self.find(value.class_name, value.kind)
        return in_plain_form(value, place) if cls is None else self.build(cls, value)

    @functools.cached_property
    def _allowed(self) -> dict[str, type]:
        return typed.allow_list() if self._uses_allow_list else {}

    def _config_to_follow(self, cls: type, contents: Any, live: Any) -> Any:
        """A live config that has all the saved interpolations, and so resolves them. None if none is needed."""
        needed = set(omegaconf_configs.interpolations_in(contents))
        if type(live) is not cls and not needed:
            return None
        candidates = [live] if type(live) is cls else [config for config in self._configs if type(config) is cls]
        lacking = needed
        for config in candidates:
            lacking = needed.difference(omegaconf_configs.interpolations_in(omegaconf_configs.contents_of(config)))
            if not lacking:
                return config
        keys, text = min(lacking, key=repr)
        raise DoesNotFit(
            f"was saved with the interpolation {show_name(text)} under {show_name('.'.join(map(str, keys)))}, which "
            "the live config lacks. If you trust it, put it there too. Or leave the config out with exclude=[...]."
        )

    def _read_live_values(self) -> None:
        while self._unread:
            value = self._unread.pop()
            if type(value) not in SCALAR_TYPES and id(value) not in self._read:
                self._read[id(value)] = value
                self._read_live_value(value)

    def _read_live_value(self, value: Any) -> None:
        cls = type(local_tensor_of(value))
        self._add_class(cls)
        parts = typed.take_apart(value)
        if parts is not None:
            self._existing_names.setdefault(cls, set()).update(parts.fields)
            self._unread += [parts.base, parts.fields]
            if parts.kind == CONFIG:
                self._configs.append(value)
        elif typed.kind_of(cls) == TENSOR:
            self._unread.append(local_tensor_of(value).__tensor_flatten__()[1])
        else:
            self._unread += _contents_of(value)

    def _add_class(self, cls: type) -> None:
        kind = typed.kind_of(cls)
        if kind is None or typed.name_of(cls) in self._live:
            return
        self._live[typed.name_of(cls)] = cls
        if kind in (OBJECT, NAMED_TUPLE):  # A field that is None or empty at the start shows its class only here.
            with contextlib.suppress(NameError, TypeError):  # An annotation names what only a type checker imports.
                for annotation in typing.get_type_hints(cls).values():
                    for named in _classes_in(annotation):
                        self._add_class(named)


def _check_member(cls: Any, value: Typed) -> None:
    name = value.fields.get(typed.ENUM_NAME)
    is_member = isinstance(name, str) and name in cls.__members__
    if not is_member and not (issubclass(cls, enum.Flag) and type(value.base) is int):
        raise DoesNotFit(f"was saved as {show_name(name)}, which is no member of {cls.__qualname__}. Add it there.")


def _contents_of(value: Any) -> list[Any]:
    """The keys and items of a built-in container, or the attributes of a namespace."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if type(value) in (*SEQUENCE_TYPES, set, frozenset):
        return list(value)
    return [vars(value)] if type(value) in NAMESPACE_TYPES else []


def _classes_in(annotation: Any) -> Iterator[type]:
    for each in (annotation, typing.get_origin(annotation)):
        if isinstance(each, type):
            yield each
    for argument in typing.get_args(annotation):
        yield from _classes_in(argument)
