"""Every private name of torch and torchdata that we rely on. A new release that moves one is mended here."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

# Attributes under which a wrapper keeps its module. No user would choose these names.
WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
# The ones among them that state_dict() leaves out by itself.
HIDDEN = WRAPPED - {"_orig_mod"}


def is_a(value: object, module: str, name: str) -> bool:
    """isinstance without the import: if the module is not loaded, nothing is an instance of its classes."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def local_tensor(dtensor: Any) -> torch.Tensor:
    # to_local() goes through autograd and costs ten times as much.
    local: torch.Tensor = dtensor._local_tensor
    return local


def split_factor(placement: object) -> int | None:
    """Of FSDP2's strided placement over a dimension that is sharded already. None for any other placement."""
    if is_a(placement, "torch.distributed.tensor.placement_types", "_StridedShard"):
        return int(placement.split_factor)  # type: ignore[attr-defined]
    return None


def hides_values(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass that may keep its values somewhere other than its storage."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike named_children(), this lists a shared module under each of its names."""
    return module._modules


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def keep_versions(source: Any, target: Any) -> None:
    """load_state_dict reads each module's version from an attribute of the dict."""
    if hasattr(source, "_metadata"):
        target._metadata = source._metadata


def has_load_hooks(optimizer: object) -> bool:
    """A wrapper may subclass Optimizer without ever running its constructor."""
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # The public accessors refuse an uncoalesced tensor, and coalescing would change later rounding.
    return tensor._indices(), tensor._values()


def quantized(integers: torch.Tensor, scale: Any, zero_point: Any, axis: int | None) -> torch.Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(integers, scale, zero_point, axis)


def is_torchdata_loader(loader: object) -> bool:
    return is_a(loader, "torchdata.stateful_dataloader", "StatefulDataLoader")


def loader_has_iterator(loader: Any) -> bool:
    return loader._iterator is not None


def loader_is_running(loader: Any) -> bool:
    return loader_has_iterator(loader) and not (loader._initial_iter_for_state_dict or loader._iterator._finished)
