"""The metrics that are stored with a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from msgspec import Raw

from ..format.errors import UsageError
from ..format.records import Metrics
from ..format.text import name_size, printable
from ..format.values import PLAIN, is_utf8

MetricsLike = Mapping[str, Any] | None
MAX_METRIC_BYTES = 16_000


def keep_metrics(metrics: MetricsLike) -> dict[str, Any]:
    """Checks them and takes a copy, without waiting for a GPU."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) and is_utf8(name) for name in metrics):
        raise UsageError("metrics is a dict from names to numbers, such as {'loss': loss}.")
    kept = {}
    for name, value in metrics.items():
        if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
            value = value.detach().clone()
        else:
            value = value.item() if isinstance(value, np.generic | np.ndarray) and value.size == 1 else value
            if type(value) not in (bool, int, float, str):
                raise UsageError(f"The metric {printable(name)} must be one number or a string, not {value!r:.60}.")
        kept[name] = value
    return kept


def encode_metrics(metrics: MetricsLike) -> Metrics:
    encoded = {
        name: Raw(PLAIN.dumps(value.item() if isinstance(value, torch.Tensor) else value))
        for name, value in keep_metrics(metrics).items()
    }
    if sum(len(name) + len(value) for name, value in encoded.items()) > MAX_METRIC_BYTES:
        raise UsageError(f"The metrics exceed {name_size(MAX_METRIC_BYTES)}.\nPut larger records in the state.")
    return encoded
