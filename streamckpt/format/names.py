"""The paths that name entries, and the patterns with which users select them.

A path is a tuple with one component for each level of the state. `state["layers"][0]["bias"]` has the path
`("layers", "#0", "bias")`, and the entry name that users see and type is `layers.0.bias`.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Container, Iterable
from typing import Any

from streamckpt.base.errors import UsageError
from streamckpt.base.text import printable
from streamckpt.format.typed import Reviver, in_plain_form
from streamckpt.format.values import PLAIN_CODEC, ValueCodec, is_utf8

EntryPath = tuple[str, ...]
Names = str | Iterable[str] | None  # What an option such as `only` accepts: one pattern, several, or none.

# The top-level components of what streamckpt saves beside the user's state. `encode_key` never returns these for a
# user's key, because what follows their `#` is not JSON.
RANDOM_STATE_KEY = "#random"
DATA_POSITION_KEY = "#data"
ATTACHED_KEY = "#attached"
UNLISTED_KEY = "#unlisted"  # Below it lie a module's path, and then a tensor that only an export of that module needs.
INTERNAL_KEYS = (RANDOM_STATE_KEY, DATA_POSITION_KEY, ATTACHED_KEY, UNLISTED_KEY)

# A wrapper's attribute that the first release left in entry names. Its checkpoints have it, and so may users' options.
ONCE_STORED_WRAPPER = "_zero3_wrapped_module"


def encode_key(key: object, values: ValueCodec = PLAIN_CODEC) -> str:
    """The path component for a dict's key or a list's index.

    A string stands for itself. Any other key becomes `#` and its typed JSON, and so does a string that begins with `#`
    or is not valid UTF-8.
    """
    if type(key) is str and key[:1] != "#" and (key.isascii() or is_utf8(key)):
        return key
    return "#" + values.dumps(key).decode()


def decode_key(part: str, values: ValueCodec = PLAIN_CODEC, revive: Reviver = in_plain_form) -> Any:
    """The key that `encode_key` made this path component from."""
    if part.startswith("#"):
        return values.loads(part[1:], revive, is_key=True)
    return part


def dotted(path: EntryPath) -> str:
    """The entry name of a path, such as `layers.0.bias`. Only the internal keys keep their `#`."""
    return ".".join(part if part in INTERNAL_KEYS else part.removeprefix("#") for part in path)


def show_path(path: EntryPath) -> str:
    """The entry name of a path, made safe to print in a message."""
    return printable(dotted(path)) or "the state"


def current_path(path: EntryPath) -> EntryPath:
    """The path that an entry has now, given one that the first release may have stored."""
    if ONCE_STORED_WRAPPER not in path:
        return path
    return tuple(part for part in path if part != ONCE_STORED_WRAPPER)


def current_name(name: str) -> str:
    """As `current_path`, for a dotted name."""
    if ONCE_STORED_WRAPPER not in name:
        return name
    return ".".join(current_path(tuple(name.split("."))))


def starts_with(path: EntryPath, prefix: EntryPath) -> bool:
    """Whether `path` is `prefix` or lies below it."""
    return path[: len(prefix)] == prefix


def lies_in(path: EntryPath, prefixes: Container[EntryPath]) -> bool:
    """Whether `path` is one of `prefixes` or lies below one."""
    return any(path[:length] in prefixes for length in range(1, len(path) + 1))


class Patterns:
    """The selection of entries that an option such as `only` or `exclude` makes.

    A pattern is an entry name, a prefix of whole components, or a glob. What matches an entry also matches all that is
    inside it. The patterns that have matched are remembered, so that a mistyped one can be reported.
    """

    def __init__(self, patterns: Names, option: str) -> None:
        """Raises `UsageError`, which names `option`, unless each pattern is a non-empty string."""
        self.patterns: tuple[str, ...] = _as_tuple(patterns)
        if not all(isinstance(pattern, str) and pattern for pattern in self.patterns):
            raise UsageError(
                f"{option} must be entry names or globs, such as ['model.fc', '*.bias'], got {patterns!r}."
            )
        self._current = {pattern: current_name(pattern) for pattern in self.patterns}
        self._used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def match(self, path: EntryPath) -> bool:
        """Whether any pattern selects this entry. The root and the internal entries are never selected."""
        if not self.patterns or not path or path[0] in INTERNAL_KEYS:
            return False
        # With a dot after both the name and the pattern, only whole components match.
        name = current_name(dotted(path)) + "."
        matched = False
        for pattern, current in self._current.items():
            if name.startswith(current + ".") or fnmatch.fnmatchcase(name, current + ".*"):
                self._used.add(pattern)
                matched = True
        return matched

    def unused(self) -> list[str]:
        """The patterns that have matched nothing so far, made safe to print."""
        return [printable(pattern) for pattern in self.patterns if pattern not in self._used]


def _as_tuple(patterns: Names) -> tuple[str, ...]:
    """None, one pattern or several as a tuple, whose items are not checked yet."""
    if patterns is None:
        return ()
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        return (patterns,)
    return tuple(patterns)
