"""Recognizing another package's classes by name.

The package is never imported for that, and it may move its classes between its modules.
"""

from __future__ import annotations

import functools
import gc
from typing import Any

ClassName = tuple[str, str]  # The top-level package and the class, such as ("torch", "DataParallel").


def classes_of(package: str, *names: str) -> frozenset[ClassName]:
    """The names of several classes of one package."""
    return frozenset((package, name) for name in names)


def ancestry(value: Any) -> frozenset[ClassName]:
    """The names of all classes that `value` is an instance of."""
    actual_class: Any = type(value)
    return _ancestry(actual_class, value.__class__)


def is_a(value: object, package: str, name: str) -> bool:
    """Whether `value` is an instance of the named class, or of a subclass."""
    return (package, name) in ancestry(value)


def derives_from(cls: Any, package: str, name: str) -> bool:
    """Whether `cls` is the named class, or a subclass."""
    return (package, name) in _ancestry(cls, cls)


def is_any_of(value: object, classes: frozenset[ClassName]) -> bool:
    """Whether `value` is an instance of one of the named classes, or of a subclass."""
    return not classes.isdisjoint(ancestry(value))


def is_exactly(value: object, package: str, name: str) -> bool:
    """Whether `value` has the named class itself. Use it before reading insides that a subclass may rearrange."""
    return _name_of(type(value)) == (package, name)


def instances_of(package: str, name: str) -> list[Any]:
    """All objects of the named class. This search is slow, and is for wrappers to which no model refers."""
    objects = gc.get_objects()
    classes = {cls for cls in set(map(type, objects)) if derives_from(cls, package, name)}
    return [found for found in objects if type(found) in classes]


@functools.lru_cache(maxsize=1024)
def _ancestry(actual_class: Any, claimed_class: Any) -> frozenset[ClassName]:
    """As with `isinstance`, a proxy also counts as the class that its `__class__` claims."""
    bases = (*actual_class.__mro__, *getattr(claimed_class, "__mro__", ()))
    return frozenset(map(_name_of, bases))


def _name_of(cls: type) -> ClassName:
    package, _, _ = str(cls.__module__).partition(".")
    return package, cls.__name__
