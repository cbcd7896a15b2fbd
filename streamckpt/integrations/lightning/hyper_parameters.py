"""Storing what `save_hyperparameters` has kept, without secrets, and getting it back without importing anything.

The entry `trainer` has each value in its plain form, which any reader can decode. Our notes beside it say what that
form lacks. So no hyper-parameter can fail a save or a resume.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import inspect
import re
import sys
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule, LightningModule

from streamckpt.base.errors import CheckpointError
from streamckpt.format.typed import OBJECT, Place, Typed
from streamckpt.state.values import omegaconf_configs, typed
from streamckpt.state.values.attachments import prepare_attachments
from streamckpt.state.values.container_types import SCALAR_TYPES
from streamckpt.state.values.known_classes import DoesNotFit, KnownClasses
from streamckpt.state.values.value_types import VALUE_CODEC
from streamckpt.storage.masking import MASK

_HOLDER_CLASSES: tuple[Any, ...] = (LightningModule, LightningDataModule)
_MAX_BYTES = 1 << 20  # Of one value, encoded.
_CACHED_FROM = 4 << 10  # A larger value is read again only when it has been replaced by another object.


def add_live_hyper_parameters(checkpoint: dict[str, Any], trainer: Any) -> None:
    """Adds those of the module and the data module, under Lightning's keys."""
    for holder in (trainer.lightning_module, trainer.datamodule):
        if holder is None or not holder.hparams:
            continue
        if hasattr(holder, "_hparams_name"):
            checkpoint[holder.CHECKPOINT_HYPER_PARAMS_NAME] = holder._hparams_name
        if omegaconf_configs.is_config(type(holder.hparams)):
            checkpoint[holder.CHECKPOINT_HYPER_PARAMS_KEY] = holder.hparams
            checkpoint[holder.CHECKPOINT_HYPER_PARAMS_TYPE] = type(holder.hparams)
        else:
            checkpoint[holder.CHECKPOINT_HYPER_PARAMS_KEY] = dict(holder.hparams)


# Saving.


class _Record(NamedTuple):
    """How one value is stored.

    Attributes:
        plain: Its plain form, with secrets masked and a class's name for what cannot be stored.
        exact: Its encoded form with its classes' names, if `plain` lacks those.
        gap: "masked" or "unstored" if the value cannot be had back, and otherwise empty.
        size: The size of its encoded form, in bytes.
    """

    plain: Any
    exact: str | None
    gap: str
    size: int


class HyperParameterRecorder:
    """Turns the hyper-parameters in one checkpoint dict after another into their stored form."""

    def __init__(self) -> None:
        self._cache: dict[tuple[str, str], tuple[Any, _Record]] = {}  # By key and name, with the value itself.

    def record(self, checkpoint: dict[str, Any], trainer: Any) -> dict[str, Any]:
        """Puts the plain forms in place of the values, and returns the notes that go with them."""
        notes = {}
        for cls, holder in zip(_HOLDER_CLASSES, (trainer.lightning_module, trainer.datamodule), strict=True):
            key = cls.CHECKPOINT_HYPER_PARAMS_KEY
            checkpoint.pop(cls.CHECKPOINT_HYPER_PARAMS_TYPE, None)  # It is a class.
            values = checkpoint.pop(key, None)
            if not isinstance(values, Mapping):
                continue
            records = {str(name): self._record_of(key, values, name) for name in values}
            checkpoint[key] = {name: record.plain for name, record in records.items()}
            gaps = {name: record.gap for name, record in records.items() if record.gap}
            notes[key] = {
                "is_config": omegaconf_configs.is_config(type(values)),
                "exact": {name: record.exact for name, record in records.items() if record.exact},
                "gaps": gaps | dict.fromkeys(_left_at_default(holder, values, gaps), "default"),
            }
        return notes

    def _record_of(self, key: str, values: Mapping[Any, Any], name: Any) -> _Record:
        try:
            value = values[name]
        except Exception:  # An OmegaConf value is missing, or its interpolation fails.
            return _Record("???", None, "unstored", 0)
        cached = self._cache.get((key, name))
        if cached is not None and cached[0] is value:
            return cached[1]
        record = _record(str(name) or "_", value)
        if record.size >= _CACHED_FROM or type(value) in SCALAR_TYPES:
            self._cache[key, name] = (value, record)
        return record


def _left_at_default(holder: Any, values: Mapping[Any, Any], names: Iterable[str]) -> Iterator[str]:
    """Those of `names` whose value is the very object that the constructor has as its default."""
    for name in names:
        parameter = inspect.signature(type(holder).__init__).parameters.get(name)
        if parameter is not None and isinstance(values, dict) and values.get(name) is parameter.default:
            yield name


def _record(name: str, value: Any) -> _Record:
    with contextlib.suppress(Exception):  # A value's own code may raise anything.
        return _record_exactly(name, value)
    plain = f"<{typed.name_of(value if inspect.isclass(value) else type(value))}>"
    if isinstance(value, Mapping) or dataclasses.is_dataclass(type(value)):  # Most of a config is still worth a record.
        with contextlib.suppress(Exception):
            plain = VALUE_CODEC.loads(_within_limit(_encode_plainly(name, value)))
    return _Record(plain, None, "unstored", _MAX_BYTES)


def _record_exactly(name: str, value: Any) -> _Record:
    """Raises if the value cannot be stored."""
    if omegaconf_configs.is_config(type(value)):  # It may refer to a parent, which is not stored.
        value = as_config(sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True))
    exact = _within_limit(VALUE_CODEC.dumps(value))
    plain = _encode_plainly(name, value)
    has_secret = _has_secret(exact, plain)
    if has_secret:
        exact = VALUE_CODEC.dumps(_masked(name, value))
        if _has_secret(exact, plain):
            raise ValueError("a secret is left")
    gap = "masked" if has_secret else ""
    return _Record(VALUE_CODEC.loads(plain), None if exact == plain else exact.decode(), gap, len(exact))


def _within_limit(encoded: bytes) -> bytes:
    if len(encoded) > _MAX_BYTES:
        raise ValueError("too large")
    return encoded


def _encode_plainly(name: str, value: Any) -> bytes:
    """The value as `attach=` stores a config. It is put in a dict, so that it is never taken for a tokenizer."""
    encoded = prepare_attachments({name: {name: value}})[name]
    assert isinstance(encoded, bytes)
    return VALUE_CODEC.dumps(VALUE_CODEC.loads(encoded)[name])


def _has_secret(exact: bytes, plain: bytes) -> bool:
    """Whether the exact form has any text that the plain form has masked."""
    if MASK.encode() not in plain:
        return False
    without_class_names = VALUE_CODEC.dumps(VALUE_CODEC.loads(exact))
    return not _texts_in(msgspec.json.decode(without_class_names)) <= _texts_in(msgspec.json.decode(plain))


def _texts_in(tree: Any) -> set[str]:
    if isinstance(tree, dict | list):
        return set().union(*map(_texts_in, tree.values() if isinstance(tree, dict) else tree))
    return {tree} if isinstance(tree, str) else set()


def _masked(name: str, value: Any) -> Any:
    """A copy of a value with its secrets masked, which keeps the classes of its dicts, objects and configs."""
    plain = _encode_plainly(name, value)
    if not _has_secret(VALUE_CODEC.dumps(value), plain):
        return value
    parts = typed.take_apart(value)
    if omegaconf_configs.is_config(type(value)):
        return omegaconf_configs.new_config(VALUE_CODEC.loads(plain))
    if parts is not None and parts.kind == OBJECT:
        fields = {field: _masked(field, item) for field, item in parts.fields.items()}
        return typed.put_together(type(value), parts._replace(fields=fields))
    if type(value) in (dict, AttributeDict):
        masked = type(value)({key: _masked(str(key), item) for key, item in value.items()})
        if not _has_secret(VALUE_CODEC.dumps(masked), plain):  # Otherwise its own name has made all of it secret.
            return masked
    if b'"typed"' in VALUE_CODEC.dumps(value):
        raise ValueError("its plain form would lose a class")
    return VALUE_CODEC.loads(plain)


# Loading.


class SavedHyperParameters(NamedTuple):
    """Those of a module or of a data module, as a load gets them back.

    Attributes:
        values: By name. One that is listed below has its plain form.
        masked: The names of those with a secret in them.
        unavailable: The names of those that could not be stored, or whose class is not at hand.
        defaults: The names of those that could not be stored, but were the constructor's defaults.
        is_config: Whether they were the items of one OmegaConf config.
    """

    values: dict[str, Any]
    masked: list[str]
    unavailable: list[str]
    defaults: list[str]
    is_config: bool


def read_hyper_parameters(
    checkpoint: Mapping[str, Any], notes: Mapping[str, Any], cls: Any, live: Iterable[Any] = ()
) -> SavedHyperParameters:
    """Those that were saved for an instance of `cls`. Classes come from its constructor, `live` or the allow-list."""
    key = cls.CHECKPOINT_HYPER_PARAMS_KEY
    own = notes.get("hyper_parameters", {}).get(key, {})
    values = dict(checkpoint.get(key, {}))
    gaps = dict(own.get("gaps", {}))
    classes = KnownClasses()
    classes.add([*live, *_examples_of_classes(cls)])

    def revive(value: Typed, place: Place) -> Any:
        found = classes.find(value.class_name, value.kind)
        if found is None:
            raise DoesNotFit("has a class that is not at hand")
        return classes.build(found, value)

    for name, exact in own.get("exact", {}).items():
        try:
            values[name] = VALUE_CODEC.loads(exact, revive)
        except CheckpointError:
            gaps[name] = "unstored"

    def names_with(gap: str) -> list[str]:
        return [name for name in values if gaps.get(name) == gap]

    is_config = bool(own.get("is_config"))
    return SavedHyperParameters(values, names_with("masked"), names_with("unstored"), names_with("default"), is_config)


def _examples_of_classes(cls: type) -> list[Any]:
    """Values that show `KnownClasses` the usual containers, and the classes that the constructors of `cls` name."""
    examples: list[Any] = [argparse.Namespace(), AttributeDict()]
    with contextlib.suppress(ImportError):
        import omegaconf

        examples += [omegaconf.DictConfig({}), omegaconf.ListConfig([])]
    hints: list[Any] = []
    for base in cls.__mro__:
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor):
            examples += [parameter.default for parameter in inspect.signature(constructor).parameters.values()]
            with contextlib.suppress(NameError, TypeError):  # An annotation names what only a type checker imports.
                hints += typing.get_type_hints(constructor).values()
    fields = [(f"field{number}", hint, None) for number, hint in enumerate(hints)]
    return [*examples, dataclasses.make_dataclass("Annotations", fields)()]


def as_config(values: Any) -> Any:
    """The items of what was an OmegaConf config, as one again. Text that looks like an interpolation stays text."""
    import omegaconf

    def escaped(value: Any) -> Any:
        if type(value) is dict:
            return {key: escaped(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return [escaped(item) for item in value]
        if isinstance(value, str) and "${" in value:
            return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
        return value

    return omegaconf.OmegaConf.create(escaped(values))


def add_saved_hyper_parameters(checkpoint: dict[str, Any], notes: Mapping[str, Any], holders: list[Any]) -> None:
    """Puts the values in place of their plain forms, for the hooks. A holder's own fill in for what was not stored."""
    for holder in holders:
        if holder is None:
            continue
        key = holder.CHECKPOINT_HYPER_PARAMS_KEY
        if key not in checkpoint:
            if not notes and holder.hparams:  # The first release stored none.
                checkpoint[key] = copy.copy(holder.hparams)
            continue
        saved = read_hyper_parameters(checkpoint, notes, type(holder), [holder.hparams])
        for name in (*saved.masked, *saved.unavailable, *saved.defaults):
            with contextlib.suppress(Exception):  # It may be absent, or an interpolation that fails.
                saved.values[name] = holder.hparams[name]
        checkpoint[key] = as_config(saved.values) if saved.is_config else saved.values
