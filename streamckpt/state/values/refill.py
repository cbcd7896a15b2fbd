"""Restoring a plain value into the object that the live state has, since the user may hold a reference to it."""

from __future__ import annotations

import io
from collections import deque
from typing import Any

import numpy as np
import torch

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.format.typed import CONFIG, ENUM, NAMED_TUPLE, OBJECT, OWN_STATE
from streamckpt.state.values import omegaconf_configs, randomness, typed
from streamckpt.state.values.attributes import is_frozen, set_attributes
from streamckpt.state.values.container_types import DICT_TYPES, NAMESPACE_TYPES, SCALAR_TYPES, items_of
from streamckpt.state.values.value_types import VALUE_CODEC


def refill(live: Any, value: Any, refilled_ids: set[int], *, deep: bool = True) -> Any:
    """Puts the contents of the restored `value` into `live` where that can be done.

    Args:
        live: What the live state has at this place.
        value: What was saved there.
        refilled_ids: The ids of the objects that were refilled before, to which this adds. One live object cannot
            take two different values.
        deep: Whether to refill the items of a container too.

    Returns:
        What the state must hold from now on: `live` if it was refilled, and otherwise a new value.
    """
    live_type = type(live)
    if live_type is not type(value) or live_type in SCALAR_TYPES:
        return value
    if id(live) in refilled_ids:
        return live if are_stored_alike(live, value) else value
    refilled_ids.add(id(live))
    if live_type in NAMESPACE_TYPES:
        refill(vars(live), vars(value), refilled_ids)
        return live
    if typed.kind_of(live_type) is not None:
        return _refill_typed(live, value, refilled_ids, deep=deep)
    if deep:
        value = _with_items_refilled(live, value, refilled_ids)
    if _overwrite(live, value):
        return live
    return value


def _refill_typed(live: Any, value: Any, refilled_ids: set[int], *, deep: bool) -> Any:
    """Does `refill` for two instances of one of the user's classes. One that is immutable is replaced."""
    live_parts = typed.take_apart(live)
    parts = typed.take_apart(value)
    if live_parts is None or parts is None or parts.kind in (ENUM, OWN_STATE):
        return value
    if parts.kind == CONFIG:
        omegaconf_configs.overwrite(live, parts.base)
        return live
    if deep:
        base = _with_items_refilled(live_parts.base, parts.base, refilled_ids)
        if isinstance(base, dict) and base is not parts.base:
            dict.update(parts.base, base)  # It keeps the type, and a defaultdict's factory.
            base = parts.base
        parts = parts._replace(base=base, fields=_with_items_refilled(live_parts.fields, parts.fields, refilled_ids))

    is_mutable = parts.kind != NAMED_TUPLE and not is_frozen(type(live))
    if is_mutable and (parts.kind == OBJECT or typed.overwrite_builtin(live, parts.base)):
        set_attributes(live, parts.fields)
        return live
    return typed.put_together(type(live), parts)


def are_stored_alike(first: Any, second: Any) -> bool:
    """Whether two values have the same stored form. False if either has none."""
    try:
        return VALUE_CODEC.dumps(first) == VALUE_CODEC.dumps(second)
    except UnsupportedValueError:
        return False


def _with_items_refilled(live: Any, value: Any, refilled_ids: set[int]) -> Any:
    """Refills each item of `live` from the one that `value` has under the same key or index.

    Returns the results in a new container, or `value` itself if `live` is no container or holds only scalars.
    """
    live_items = items_of(live)
    if live_items is None or SCALAR_TYPES.issuperset(map(type, live_items.values())):
        return value
    saved_items = items_of(value) or {}
    refilled = {key: refill(live_items.get(key), item, refilled_ids) for key, item in saved_items.items()}
    if isinstance(live, dict):
        return refilled
    if isinstance(live, deque):
        return deque(refilled.values(), value.maxlen)
    return type(live)(refilled.values())


def _overwrite(live: Any, value: Any) -> bool:
    """Replaces the contents of `live` with those of `value`. Returns whether that could be done."""
    live_type = type(live)
    if live_type in randomness.GENERATOR_TYPES:
        randomness.copy_generator(live, value)
        return True
    if live_type in (torch.Tensor, np.ndarray):
        return _overwrite_elements(live, value)
    if live_type is io.BytesIO and not live.closed:
        live.__init__(value.getvalue())
        live.seek(value.tell())
        return True
    if live_type in DICT_TYPES or live_type is set:
        live.clear()
        live.update(value)
        return True
    if live_type in (list, bytearray) or (live_type is deque and live.maxlen == value.maxlen):
        live.clear()
        live.extend(value)
        return True
    return False


def _overwrite_elements(live: Any, value: Any) -> bool:
    """Copies one tensor or array into another. Returns whether that could be done."""
    if (live.shape, live.dtype) != (value.shape, value.dtype):
        return False
    try:
        with torch.no_grad():
            live[...] = value
    except ValueError:  # The array is read-only.
        return False
    return True
