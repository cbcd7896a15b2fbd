"""What a module's state dict says of each submodule beside its items: its version, by which a load may convert them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from streamckpt.base.errors import CorruptCheckpointError, UnsupportedValueError
from streamckpt.state.compat import torch_private
from streamckpt.state.values.value_types import VALUE_CODEC

DEFAULT = {"version": 1}  # That of most submodules, which is not stored.


def encode(metadata: Mapping[str, Any]) -> str:
    """The stored text of a dict, without those of its items that cannot be stored."""
    with contextlib.suppress(UnsupportedValueError):
        return VALUE_CODEC.dumps(dict(metadata)).decode()
    storable = {}
    for name, item in metadata.items():
        with contextlib.suppress(UnsupportedValueError):
            VALUE_CODEC.dumps(item)
            storable[name] = item
    return VALUE_CODEC.dumps(storable).decode()


def decode(text: str) -> dict[str, Any]:
    metadata = VALUE_CODEC.loads(text)
    if not isinstance(metadata, dict):
        raise CorruptCheckpointError("The metadata of a module is not a dict.")
    return metadata


def decode_all(text: str) -> dict[str, dict[str, Any]]:
    """The reverse of `encode_all`."""
    by_name = decode(text)
    if not all(type(name) is str and isinstance(metadata, dict) for name, metadata in by_name.items()):
        raise CorruptCheckpointError("The metadata of a state dict is malformed.")
    return by_name


def encode_all(state_dict: object) -> str | None:
    """The stored text of all submodules' metadata, by their names. None if this is not a module's state dict."""
    by_name = torch_private.metadata_of(state_dict)
    if by_name is None:
        return None
    return encode({name: metadata for name, metadata in by_name.items() if metadata != DEFAULT})


def attach(state_dict: Any, by_name: Mapping[str, Any]) -> None:
    """Gives a state dict the submodules' metadata. Those that its keys imply, and `by_name` lacks, get the default."""
    names = {""}
    for key in state_dict:
        parts = str(key).split(".")
        names.update(".".join(parts[:length]) for length in range(1, len(parts)))
    torch_private.set_metadata(state_dict, {name: dict(DEFAULT) for name in sorted(names)} | dict(by_name))
