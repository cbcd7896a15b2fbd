"""The private names of transformers by which `from_pretrained` fits the keys of a model's files to the model."""

from __future__ import annotations

import copy
import functools
import importlib
import sys
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch


class KeyRoute(NamedTuple):
    """Where `from_pretrained` takes one key of the files.

    Attributes:
        key: The model's key, which the model may lack. If a converter makes several, it is the first of them.
        converter: What fuses, splits or rearranges the tensor, or None if it is taken as it is.
        pattern: Which of the converter's inputs it is.
    """

    key: str
    converter: Any = None
    pattern: str | None = None


def is_available(model: Any) -> bool:
    """Whether the model's release of transformers has these names. Those before 5 have not."""
    return "transformers.core_model_loading" in sys.modules and hasattr(model, "_adjust_missing_and_unexpected_keys")


def route_keys(model: Any, model_keys: Collection[str], file_keys: Iterable[str]) -> dict[str, KeyRoute]:
    """The route of each key of the files, in the order in which a converter must get them."""
    loading = importlib.import_module("transformers.core_model_loading")
    transforms = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known = dict.fromkeys(model_keys, True)

    routes = {}
    for file_key in sorted(file_keys, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(file_key, renamings, converters, model.base_model_prefix, known)
        if key not in known and file_key in known:
            routes[file_key] = KeyRoute(file_key)
        else:
            routes[file_key] = KeyRoute(key, converter_of.get(pattern), pattern)
    return routes


def convert(model: Any, routes: Mapping[str, KeyRoute], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Runs one converter. `routes` and `tensors` have its inputs by their keys in the files."""
    first = next(iter(routes.values()))
    converter = copy.deepcopy(first.converter)
    for file_key, route in routes.items():
        converter.add_tensor(route.key, file_key, route.pattern, functools.partial(tensors.__getitem__, file_key))
    converted = converter.convert(first.key, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}


def not_ignored(model: Any, missing: Iterable[str], unexpected: Iterable[str]) -> tuple[set[str], set[str]]:
    """Those of the keys that `from_pretrained` would report. The model's class expects the others to be so."""
    report = types.SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model._adjust_missing_and_unexpected_keys(report)
    return report.missing_keys, report.unexpected_keys
