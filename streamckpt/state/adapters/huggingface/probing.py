"""Asking a framework's own code how it would save a model, at no risk to the model or to the checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, TypeVar

log = logging.getLogger("streamckpt")

T = TypeVar("T")


class Disguised:
    """Passes for an object, but with some attributes of its own. The object itself is not changed."""

    def __init__(self, original: Any, /, **attributes: Any) -> None:
        vars(self).update(attributes)
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._original)


def attempt(ask: Callable[[], T]) -> T | None:
    """The answer, or None if asking fails. It is for the parts of a description that an export can do without."""
    try:
        return ask()
    except Exception:
        log.debug("a part of a Hugging Face model could not be described for export", exc_info=True)
        return None
