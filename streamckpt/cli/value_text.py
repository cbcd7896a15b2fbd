"""Stored plain values as short texts for people, made without torch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from streamckpt.base.errors import CheckpointError
from streamckpt.cli.output import ELLIPSIS, shorten
from streamckpt.format.names import EntryPath, encode_key
from streamckpt.format.typed import ENUM, Place, Typed, without_notes
from streamckpt.format.value_types import ValueType
from streamckpt.format.values import ValueCodec

_VALUE_COLUMNS = 48
_CONTEXT_CHARACTERS = 12  # How much of two long values is shown before the place where they begin to differ.
_LINE_BREAK = re.compile(r"\n\s*")


@dataclass(frozen=True, repr=False)
class _StandIn:
    """What takes the place of an object that only torch could rebuild."""

    text: str

    def __repr__(self) -> str:
        return self.text


def _stand_in_for(tag: str, describe: Callable[[Any], str]) -> ValueType:
    """A type that decodes the stored parts under `tag` to their description. Nothing is ever encoded with it."""
    return ValueType(tag, _StandIn, split=repr, join=lambda parts: _StandIn(describe(parts)))


_CODEC = ValueCodec(
    [
        _stand_in_for("torch.dtype", lambda name: f"torch.{name}"),
        _stand_in_for("torch.device", lambda name: f"torch.device({name!r})"),
        _stand_in_for("torch.Size", lambda extents: f"torch.Size({extents})"),
        _stand_in_for("torch.Tensor", lambda parts: f"<tensor {parts[0]} {parts[1]}>"),
    ]
)


def show_value(stored: bytes) -> str:
    """Returns a stored value as Python writes it, shortened and safe to print."""
    return shorten(_full_text(stored), _VALUE_COLUMNS)


def show_settings(path: EntryPath, stored: bytes) -> dict[EntryPath, str]:
    """Returns each setting of the nested dicts that are stored at `path` as `show_value` would, under its own path."""
    try:
        return dict(_settings_in(path, _CODEC.loads(stored, _describe_typed)))
    except (CheckpointError, ValueError):
        return {path: show_value(stored)}


def _settings_in(path: EntryPath, value: Any) -> Iterator[tuple[EntryPath, str]]:
    if not isinstance(value, dict) or not value:
        yield path, shorten(_LINE_BREAK.sub(" ", repr(value)), _VALUE_COLUMNS)
        return
    for key, item in value.items():
        yield from _settings_in((*path, encode_key(str(key))), item)


def _describe_typed(typed: Typed, place: Place) -> _StandIn:
    """Such as `Best(step=3, loss=0.5)`, `Phase.MAIN` or `TorchVersion('2.13.0')`."""
    class_name = typed.class_name.rpartition(".")[2]
    if typed.kind == ENUM:
        return _StandIn(f"{class_name}.{typed.fields.get('name')}")
    parts = [f"{name}={value!r}" for name, value in without_notes(typed.fields).items()]
    if typed.base is not None:
        parts.insert(0, repr(typed.base))
    return _StandIn(f"{class_name}({', '.join(parts)})")


def show_both_values(first: bytes, second: bytes) -> tuple[str, str]:
    """Returns two stored values as `show_value` does, but cut so that their first difference is in view."""
    first_text = _full_text(first)
    second_text = _full_text(second)
    if first_text == second_text:  # They differ in what Python does not write, such as the middle of an array.
        first_text = _json_text(first)
        second_text = _json_text(second)

    common_length = _common_length(first_text, second_text)
    is_long = max(len(first_text), len(second_text)) > _VALUE_COLUMNS
    if is_long and common_length > 2 * _CONTEXT_CHARACTERS:
        start = common_length - _CONTEXT_CHARACTERS
        first_text = ELLIPSIS + first_text[start:]
        second_text = ELLIPSIS + second_text[start:]
    return shorten(first_text, _VALUE_COLUMNS), shorten(second_text, _VALUE_COLUMNS)


def _common_length(first: str, second: str) -> int:
    """How many characters the texts share at their start."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _full_text(stored: bytes) -> str:
    """The value's `repr` on one line, or its stored JSON if there is no `repr` to be had here."""
    try:
        text = repr(_CODEC.loads(stored, _describe_typed))
    except (CheckpointError, ValueError):  # A random generator needs torch, and Python refuses to write a huge int.
        return _json_text(stored)
    return _LINE_BREAK.sub(" ", text)  # Only NumPy breaks lines. In a string, `repr` has escaped them.


def _json_text(stored: bytes) -> str:
    return stored.decode(errors="backslashreplace")
