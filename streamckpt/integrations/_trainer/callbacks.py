"""A Trainer's callbacks: saving and restoring their attributes, and standing between them and an event."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

CallbackRecords = list[dict[str, Any]]  # For each exportable callback, its class's name and its attributes.


def read_records(handler: Any) -> CallbackRecords:
    return [
        {"type": type(callback).__name__, "attributes": callback.state().get("attributes", {})}
        for callback in _exportable(handler)
    ]


def restore_records(handler: Any, saved: CallbackRecords) -> None:
    """Pairs callbacks by class, as transformers does, since a restart may have others or another order."""
    attributes_by_type = collections.defaultdict(list)
    for each in saved:
        attributes_by_type[each["type"]].append(each["attributes"])
    for callback in _exportable(handler):
        remaining = attributes_by_type[type(callback).__name__]
        if remaining:
            vars(callback).update(remaining.pop(0))


def has_stopped_early(handler: Any) -> bool:
    """Whether an EarlyStoppingCallback has run out of patience."""
    for callback in _exportable(handler):
        if isinstance(callback, transformers.EarlyStoppingCallback):
            without_gain = callback.early_stopping_patience_counter
            if without_gain > 0 and without_gain >= callback.early_stopping_patience:
                return True
    return False


def _exportable(handler: Any) -> list[Any]:
    return [callback for callback in handler.callbacks if isinstance(callback, ExportableState)]


@contextlib.contextmanager
def intercepting(handler: Any, event: str, receive: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Meanwhile an event, such as "on_save", goes to `receive(args, state, control)` in place of the callbacks."""
    setattr(handler, event, receive)
    try:
        yield
    finally:
        delattr(handler, event)
