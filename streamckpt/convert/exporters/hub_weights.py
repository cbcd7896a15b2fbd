"""Giving a transformers model's weights the keys and shapes that they have in the hub's files."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from msgspec.structs import replace

from streamckpt.base.errors import CorruptCheckpointError, UsageError
from streamckpt.base.text import list_some, printable
from streamckpt.convert.exporters.source import TensorInMemory
from streamckpt.convert.exporters.weights import Weights
from streamckpt.engine.read.rearranged import RearrangedTensor, stored_bases
from streamckpt.engine.read.whole_tensors import TensorSource
from streamckpt.format.pretrained import SERIES_NUMBER, HubLayout, HubTensor, Stored, View
from streamckpt.state.tensors.bits import DTYPES

_MAX_SERIES = 1 << 20
_OWN_KEYS_REMEDY = "Use format='safetensors', which keeps the model's own keys."


def in_hub_layout(weights: Weights, layout: HubLayout) -> dict[str, TensorSource]:
    """The tensors that `save_pretrained` makes of `weights`."""
    derived: list[tuple[str, TensorSource]] = []
    left_out = set(layout.dropped)
    for record in layout.derived:
        for hub_key, view in _unfold(record):
            bases = list(stored_bases(view))
            if any(base.key in weights for base in bases):  # Else they are tied to others, or are not selected.
                derived.append((hub_key, RearrangedTensor(view, weights, _common_dtype(hub_key, bases, weights))))
                left_out.update(base.key for base in bases)

    for placeholder in layout.placeholders:
        like = weights.get(placeholder.like)
        if like is not None:
            filled = torch.full(like.shape, placeholder.value, dtype=DTYPES[like.dtype])
            derived.append((placeholder.key, TensorInMemory(filled)))

    new_keys = dict(layout.renamed)
    kept = [(new_keys.get(key, key), tensor) for key, tensor in weights.items() if key not in left_out]
    converted: dict[str, TensorSource] = {}
    for hub_key, tensor in (*kept, *derived):
        if hub_key in converted:
            raise UsageError(f"The key {printable(hub_key)} would appear twice.", remedy=_OWN_KEYS_REMEDY)
        converted[hub_key] = tensor
    return converted


def _unfold(record: HubTensor) -> Iterator[tuple[str, View]]:
    """The key and the view of each tensor of a series."""
    if record.numbers is None:
        yield record.key, record.view
        return
    numbers = range(*record.numbers)
    if len(numbers) > _MAX_SERIES:
        raise CorruptCheckpointError(f"The stored layout of the hub's files has more than {_MAX_SERIES:,} experts.")
    before, _, after = record.key.rpartition(SERIES_NUMBER)
    for place, number in enumerate(numbers):
        yield f"{before}{number}{after}", replace(record.view, offset=record.view.offset + place * record.step)


def _common_dtype(hub_key: str, bases: list[Stored], weights: Weights) -> str:
    """The dtype of the tensors that `hub_key` is made from. Raises unless all are there, and are alike in that."""
    lacking = [base.key for base in bases if base.key not in weights or weights[base.key].shape != base.shape]
    if lacking:
        raise UsageError(
            f"{printable(hub_key)} is made from {list_some(map(printable, lacking))}, which is left out, renamed or "
            "of another shape.",
            remedy=_OWN_KEYS_REMEDY,
        )
    dtypes = sorted({weights[base.key].dtype for base in bases})
    if len(dtypes) > 1:
        raise UsageError(f"{printable(hub_key)} would join {' and '.join(dtypes)}.", remedy=_OWN_KEYS_REMEDY)
    return dtypes[0]
