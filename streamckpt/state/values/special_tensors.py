"""Sparse and quantized tensors, as the dense tensors and the numbers that they are made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from streamckpt.format.value_types import cannot_store
from streamckpt.state.compat import torch_private
from streamckpt.state.tensors.shards import is_dtensor

_COMPRESSED_LAYOUTS = {name: getattr(torch, name) for name in ("sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")}
_DENSE_REMEDY = "Convert it with to_dense(), dequantize() or unbind()."


def split_tensor(tensor: torch.Tensor) -> tuple[str, dict[str, Any]]:
    """The key of its builder in `BUILDERS`, and the keyword arguments for that."""
    if tensor.layout == torch.sparse_coo and not is_dtensor(tensor):
        indices, values = torch_private.sparse_parts(tensor.detach())
        items = {"indices": indices, "values": values, "size": tensor.shape, "is_coalesced": tensor.is_coalesced()}
        return "sparse_coo", items
    if tensor.layout in _COMPRESSED_LAYOUTS.values() and not is_dtensor(tensor):
        return "sparse_compressed", _compressed_items(tensor.detach())
    if tensor.dtype in (torch.qint8, torch.quint8, torch.qint32):
        return "quantized", _quantized_items(tensor)
    raise cannot_store(f"a tensor of {tensor.dtype} with layout {tensor.layout}", _DENSE_REMEDY)


def _compressed_items(tensor: torch.Tensor) -> dict[str, Any]:
    is_by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    return {
        "compressed": tensor.crow_indices() if is_by_rows else tensor.ccol_indices(),
        "plain": tensor.col_indices() if is_by_rows else tensor.row_indices(),
        "values": tensor.values(),
        "size": tensor.shape,
        "layout": str(tensor.layout).removeprefix("torch."),
    }


def _join_compressed(compressed: Any, plain: Any, values: Any, size: Any, layout: str) -> torch.Tensor:
    return torch.sparse_compressed_tensor(
        compressed, plain, values, size, layout=_COMPRESSED_LAYOUTS[layout], check_invariants=True
    )


def _quantized_items(tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return {
            "integers": tensor.int_repr(),
            "scale": tensor.q_scale(),
            "zero_point": tensor.q_zero_point(),
            "axis": None,
        }
    return {
        "integers": tensor.int_repr(),
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


# By the stored name of each kind, what builds it from its items.
BUILDERS: dict[str, Callable[[dict[Any, Any], Any], Any]] = {
    "sparse_coo": lambda items, _: torch.sparse_coo_tensor(**items, check_invariants=True),
    "sparse_compressed": lambda items, _: _join_compressed(**items),
    "quantized": lambda items, _: torch_private.quantized(**items),
}
