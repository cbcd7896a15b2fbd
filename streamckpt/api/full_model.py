"""The full model from a live, wrapped one, and back, without going through storage. All ranks must make these calls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from streamckpt.base.checks import DEFAULT_TIMEOUT
from streamckpt.base.errors import UsageError
from streamckpt.state.collective.ranks import Group, Ranks
from streamckpt.state.full_model.gather import gather
from streamckpt.state.full_model.rebuild import rebuild
from streamckpt.state.full_model.scatter import scatter
from streamckpt.state.live.index import Layouts, StateIndex, modules_in
from streamckpt.state.values.containers import Parts


class IncompatibleKeys(NamedTuple):
    """The keys that `load_full_state_dict` went without, as `nn.Module.load_state_dict` returns them."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def full_state_dict(
    model: nn.Module | Parts,
    *,
    cpu_offload: bool = True,
    only_rank_0: bool = False,
    layouts: Layouts = None,
    timeout: float = DEFAULT_TIMEOUT,
    group: Group = None,
) -> dict[str, Any]:
    """Returns a copy of the state dict that the model would have unwrapped and unsharded. All ranks must call it.

    Args:
        model: The live model in any wrappers, or `Parts` of the pipeline stages that this rank holds.
        cpu_offload: Whether the tensors are on the CPU. If false, each is on the device of this rank's shard.
        only_rank_0: Whether the other ranks get an empty dict. They then hold one full tensor at a time.
        layouts: A `Layout` for each tensor that is sharded by hand, by its key in the model's state dict or by its
            name in a `Checkpointer`'s state.
        timeout: How many seconds to wait for another rank.
        group: The process group that shares the model, `"local"` to act alone, or `None` for the world.

    Returns:
        Full tensors and extra state, under names without those of wrappers. Tied names share one tensor.

    Raises:
        ReplicaMismatchError: A parameter differs between ranks, and has no layout.
        LayoutError: The shards of a tensor do not cover it exactly once.
        UnsupportedValueError: The model is sharded in a way that streamckpt does not understand.

    Example:
        import torch
        import streamckpt

        model = torch.nn.Linear(8, 1)  # Or one that is wrapped and sharded.
        weights = streamckpt.full_state_dict(model, only_rank_0=True)
        if weights:
            torch.save(weights, "weights.pt")
    """
    _check_model(model)
    ranks = Ranks(group, timeout)
    keep = ranks.rank == 0 or not only_rank_0
    return gather(model, layouts, ranks, "full_state_dict", keep=keep, offload=cpu_offload)


def load_full_state_dict(
    model: nn.Module | Parts,
    state_dict: Mapping[str, Any] | None,
    *,
    strict: bool = True,
    cast: bool = False,
    layouts: Layouts = None,
    timeout: float = DEFAULT_TIMEOUT,
    group: Group = None,
) -> IncompatibleKeys:
    """Loads a state dict of full tensors into a live model, giving each rank its shards. All ranks must call it.

    Args:
        model: The live model in any wrappers, or `Parts` of the pipeline stages that this rank holds.
        state_dict: The state dict of the unwrapped, unsharded model. If any rank passes `None` or an empty one, all
            take rank 0's, which is sent one tensor at a time.
        strict: Whether a missing or unexpected key is an error. A tied tensor needs only one of its keys.
        cast: Whether to convert to the live tensors' dtypes. If false, another dtype is an error.
        layouts: A `Layout` for each tensor that is sharded by hand, as in `full_state_dict`.
        timeout: How many seconds to wait for another rank.
        group: The process group that shares the model, `"local"` to act alone, or `None` for the world.

    Returns:
        A named tuple of `missing_keys` and `unexpected_keys`, over all ranks.

    Raises:
        StateMismatchError: Keys, shapes or dtypes do not fit. Nothing has been changed.

    Example:
        import torch
        import streamckpt

        model = torch.nn.Linear(8, 1)  # Or one that is wrapped and sharded.
        weights = {"weight": torch.ones(1, 8), "bias": torch.zeros(1)}  # The other ranks may pass None.
        streamckpt.load_full_state_dict(model, weights)
    """
    _check_model(model)
    if state_dict is None:
        state_dict = {}
    if not isinstance(state_dict, Mapping) or not all(type(key) is str for key in state_dict):
        raise UsageError("state_dict must be a dict from names to tensors, as a module's state_dict() returns.")
    ranks = Ranks(group, timeout)
    missing, unexpected = scatter(model, state_dict, layouts, ranks, "load_full_state_dict", strict=strict, cast=cast)
    return IncompatibleKeys(missing, unexpected)


def static_model(
    model: nn.Module,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = torch.float32,
    only_rank_0: bool = True,
    layouts: Layouts = None,
    timeout: float = DEFAULT_TIMEOUT,
    group: Group = None,
) -> nn.Module | None:
    """Returns an ordinary, independent copy of a live model, with the full weights. All ranks must call it.

    The structure is copied without running a constructor. Ties and your own hooks are kept, and wrappers and their
    hooks are dropped.

    Args:
        model: The live model, in any wrappers.
        device: Where the copy is put.
        dtype: What its floating tensors are cast to, or `None` to keep each one's own.
        only_rank_0: Whether the other ranks get `None`.
        layouts: A `Layout` for each tensor that is sharded by hand, as in `full_state_dict`.
        timeout: How many seconds to wait for another rank.
        group: The process group that shares the model, `"local"` to act alone, or `None` for the world.

    Returns:
        The copy, or `None` on a rank that gets none.

    Raises:
        UsageError: The model is scripted, or `device` or `dtype` is invalid.
        ReplicaMismatchError: A parameter differs between ranks, and has no layout.

    Example:
        import torch
        import streamckpt

        model = torch.nn.Linear(8, 1)  # Or one that is wrapped and sharded.
        plain = streamckpt.static_model(model)
        if plain is not None:
            print(plain.eval()(torch.ones(8)))
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be an nn.Module, got a {type(model).__name__}.")
    is_floating = isinstance(dtype, torch.dtype) and dtype.is_floating_point
    if dtype is not None and not is_floating:
        raise UsageError(f"dtype must be a floating torch.dtype, or None to keep each tensor's own, got {dtype!r:.80}.")
    if any(isinstance(submodule, torch.jit.ScriptModule) for submodule in model.modules()):
        raise UsageError("A scripted module cannot be copied this way.", remedy="Use full_state_dict.")
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"device must be a torch device such as 'cpu' or 'cuda:0', got {device!r:.80}.") from None

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    ranks = Ranks(group, timeout)
    keep = ranks.rank == 0 or not only_rank_0
    weights = gather(model, layouts, ranks, "static_model", keep=keep, offload=True)
    # Only the view is needed, so the index is empty. All ranks take it, since a `state_dict()` may be collective.
    view = StateIndex({}, None).view(model)
    if not keep:
        return None
    return rebuild(view, weights, convert)


def _check_model(model: object) -> None:
    if not modules_in(model):
        raise UsageError(f"model must be an nn.Module, or Parts of several, got a {type(model).__name__}.")
