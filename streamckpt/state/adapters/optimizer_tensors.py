"""Restoring an optimizer's state into its existing tensors, since a CUDA graph or a compiled step refers to those."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from streamckpt.base.errors import CheckpointError
from streamckpt.state.tensors.self_overlap import may_overlap_itself
from streamckpt.state.tensors.shards import LocalShards, local_shards


class TensorKeeper:
    """Puts restored values into live tensors. One serves a whole restore, since optimizers may share a tensor."""

    def __init__(self, is_written: Callable[[LocalShards], bool]) -> None:
        """`is_written` says whether the restore has filled a live tensor already. Such a one must keep its values."""
        self._is_written = is_written
        self._filled: set[Hashable] = set()  # The identities of the live tensors that were filled here.
        # (restored, destination) by the id of the restored tensor. Holding that tensor keeps its id from being reused.
        self._destinations: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def keep(self, live: Any, restored: Any) -> Any:
        """Returns `restored`, but with each tensor moved into its counterpart in `live` where that can take it."""
        if type(restored) is torch.Tensor:
            if id(restored) not in self._destinations:  # What was saved as one tensor stays one.
                self._destinations[id(restored)] = (restored, self._fill(live, restored))
            _, destination = self._destinations[id(restored)]
            return destination
        if type(restored) is dict and isinstance(live, Mapping):
            return {key: self.keep(live.get(key), item) for key, item in restored.items()}
        if type(restored) in (list, tuple) and type(live) is type(restored):
            counterparts = dict(enumerate(live))
            return type(restored)(self.keep(counterparts.get(index), item) for index, item in enumerate(restored))
        return restored

    def _fill(self, live: Any, restored: torch.Tensor) -> Any:
        """Copies `restored` into `live` and returns `live`, if that fits and is not filled yet. Else `restored`."""
        if live is restored or not _can_take(live, restored):
            return restored
        with contextlib.suppress(CheckpointError):  # The live tensor's storage has been freed.
            shards = local_shards(live)
            if not self._is_written(shards) and shards.identity() not in self._filled:
                self._filled.add(shards.identity())
                with torch.inference_mode():
                    live.copy_(restored)
                return live
        return restored


def _can_take(live: Any, restored: torch.Tensor) -> bool:
    """Whether copying `restored` into `live` gives a tensor that is just like it."""
    if type(live) is not torch.Tensor or live.requires_grad or restored.requires_grad:
        return False
    if live.layout is not torch.strided or restored.layout is not torch.strided:
        return False
    return live.shape == restored.shape and live.dtype == restored.dtype and not may_overlap_itself(live)


def place_step(state: dict[Any, Any], parameter: torch.Tensor, group: Mapping[str, Any]) -> None:
    """Moves the step count to the parameter's device if the group is fused or capturable. Those kernels need it."""
    if isinstance(state.get("step"), torch.Tensor) and (group.get("fused") or group.get("capturable")):
        state["step"] = state["step"].to(parameter.device)
