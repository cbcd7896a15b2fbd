"""The containers that a state is searched through, and the scalars at which a search can stop at once."""

from __future__ import annotations

import argparse
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.format.typed import NAMED_TUPLE, OBJECT
from streamckpt.state.values import typed

SCALAR_TYPES = frozenset({bool, int, float, str, bytes, type(None)})
DICT_TYPES = (dict, OrderedDict, defaultdict, Counter)
SEQUENCE_TYPES = (list, tuple, deque)
CONTAINER_TYPES = DICT_TYPES + SEQUENCE_TYPES
NAMESPACE_TYPES = (SimpleNamespace, argparse.Namespace)

KINDS_WITH_FIELDS = (OBJECT, NAMED_TUPLE)
_CONTAINER_KINDS = frozenset({*KINDS_WITH_FIELDS, *(cls.__name__ for cls in CONTAINER_TYPES)})

ATTRIBUTES_KEY = "__dict__"  # The item that holds the attributes of a subclass of a built-in container, if it has any.


def is_container_kind(kind: str | None) -> bool:
    """Whether the typed values of this kind have items."""
    return kind in _CONTAINER_KINDS


def is_container(value: object) -> bool:
    """Whether this is a built-in container or of a subclass, or an object with fields, such as a dataclass."""
    return type(value) in CONTAINER_TYPES or typed.kind_of(type(value)) in _CONTAINER_KINDS


def items_of(value: Any) -> dict[Any, Any] | None:
    """A new dict of a container's items, by key, index or field name. None if `value` is not a container."""
    if type(value) in DICT_TYPES:
        return dict(value)
    if type(value) in SEQUENCE_TYPES:
        return dict(enumerate(value))
    parts = typed.take_apart(value) if is_container(value) else None
    if parts is None:
        return None
    if parts.kind in KINDS_WITH_FIELDS:
        return parts.fields
    items = items_of(parts.base) or {}
    if ATTRIBUTES_KEY in items:
        raise UnsupportedValueError(f"it has the key {ATTRIBUTES_KEY!r}, which is reserved in a subclass of dict")
    if parts.fields:
        items[ATTRIBUTES_KEY] = parts.fields
    return items


def values_in(container: Any) -> Any:
    """The items of a container, without their keys. Those of a built-in one are not copied."""
    if type(container) in SEQUENCE_TYPES:
        return container
    if type(container) in DICT_TYPES:
        return container.values()
    return (items_of(container) or {}).values()
