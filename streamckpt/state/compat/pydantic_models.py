"""Reading and setting the insides of a pydantic model. No validator runs, since one may import what a value names."""

from __future__ import annotations

import types
from typing import Any

from streamckpt.state.compat.class_names import derives_from

FIELDS_SET = "__fields_set__"  # The note that lists the fields which were given, and not left at their defaults.

_FIELDS_SET_SLOT = "__pydantic_fields_set__"
_EXTRA_SLOT = "__pydantic_extra__"
_PRIVATE_SLOT = "__pydantic_private__"


def is_model(cls: type) -> bool:
    return derives_from(cls, "pydantic", "BaseModel") and hasattr(cls, "model_fields")


def declared_names(cls: Any) -> set[str]:
    return {*cls.model_fields, *cls.__private_attributes__}


def takes_any_name(cls: Any) -> bool:
    return bool(cls.model_config.get("extra") == "allow")


def defaults(cls: Any, names: set[str]) -> dict[str, Any]:
    """A new default value for each of these fields that has one."""
    fields = {name: cls.model_fields[name] for name in names & cls.model_fields.keys()}
    optional = {name: field for name, field in fields.items() if not field.is_required()}
    return {name: field.get_default(call_default_factory=True) for name, field in optional.items()}


def fields_of(model: Any) -> dict[str, Any]:
    declared = {name: value for name, value in vars(model).items() if name in type(model).model_fields}
    extra = getattr(model, _EXTRA_SLOT) or {}
    private = getattr(model, _PRIVATE_SLOT) or {}
    return {**declared, **extra, **private, FIELDS_SET: set(model.model_fields_set)}


def blank(cls: Any) -> Any:
    """An instance with no field set."""
    model = object.__new__(cls)
    slots: dict[str, Any] = {
        _FIELDS_SET_SLOT: set(),
        _EXTRA_SLOT: {} if takes_any_name(cls) else None,
        _PRIVATE_SLOT: {} if cls.__private_attributes__ else None,
    }
    for name, value in slots.items():
        if isinstance(getattr(cls, name), types.MemberDescriptorType):  # A RootModel lacks the last two.
            object.__setattr__(model, name, value)
    return model


def set_fields(model: Any, fields: dict[str, Any]) -> None:
    cls = type(model)
    for name, value in fields.items():
        if name == FIELDS_SET:
            object.__setattr__(model, _FIELDS_SET_SLOT, set(value))
        elif name in cls.model_fields:
            vars(model)[name] = value
        elif name in cls.__private_attributes__:
            getattr(model, _PRIVATE_SLOT)[name] = value
        else:
            getattr(model, _EXTRA_SLOT)[name] = value
