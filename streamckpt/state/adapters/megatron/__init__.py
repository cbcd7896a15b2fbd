"""The adapter for Megatron-Core. Every name of Megatron's that we rely on is in this package.

A model is stored under the names and in the shapes that it has when all parallel sizes are 1. As in Megatron's own
checkpoints, its weights keep their dtype, and their fp32 master copies belong to the optimizer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from streamckpt.state.adapters.base import Adapter
from streamckpt.state.adapters.megatron import process_state
from streamckpt.state.adapters.megatron.model import SILENT_WRAPPERS, FsdpView, MegatronView
from streamckpt.state.adapters.megatron.optimizer import MegatronOptimizerView, needs_view
from streamckpt.state.adapters.module import ModuleView
from streamckpt.state.adapters.module_tree import ModuleTree, Wrapper
from streamckpt.state.adapters.optimizer import OptimizerView
from streamckpt.state.compat.class_names import classes_of, is_a

_FSDP_WRAPPERS = classes_of("megatron", "TorchFullyShardedDataParallel", "MegatronFSDP")


class MegatronAdapter(Adapter):
    """Gives Megatron's models and optimizers their views, and saves its tracker of random states."""

    name = "Megatron"
    refused = classes_of("megatron_fsdp", "MegatronFSDP")  # That is a package of its own, with other optimizers.
    wrappers = (
        *(Wrapper("module", owner=owner, in_keys=False) for owner in sorted(SILENT_WRAPPERS)),
        Wrapper("module", owner=("megatron", "MegatronFSDP")),
    )

    def module_view(self, tree: ModuleTree) -> type[ModuleView] | None:
        if not any(package == "megatron" for package, _ in tree.class_names):
            return None
        return FsdpView if _has_fsdp(tree) else MegatronView

    def are_chunks(self, items: Sequence[Any]) -> bool:
        if len(items) < 2 or process_state.parallel_sizes().get("pipeline", 1) == 1:
            return False
        return all(_virtual_stage_of(item) == number for number, item in enumerate(items))

    def optimizer_view(self, value: Any) -> OptimizerView | None:
        return MegatronOptimizerView(value) if needs_view(value) else None

    def before_load(self, value: Any) -> None:
        if is_a(value, "megatron", "OptimizerParamScheduler"):
            value.num_steps = 0  # Its load adds the saved count to this one.

    def random_states(self) -> dict[str, Any]:
        return process_state.tracked_states()

    def set_random_states(self, states: dict[str, Any]) -> None:
        process_state.set_tracked_states(states)

    def parallel_sizes(self) -> dict[str, int]:
        return process_state.parallel_sizes()


def _has_fsdp(tree: ModuleTree) -> bool:
    """Whether one of Megatron's wrappers for FSDP is in the model, or around it."""
    if not _FSDP_WRAPPERS.isdisjoint(tree.class_names):
        return True
    return hasattr(next(tree.root.parameters(), None), "__fsdp_param__")


def _virtual_stage_of(item: object) -> int | None:
    """Which of its rank's chunks a module is. None if it is no chunk of a virtual pipeline."""
    if isinstance(item, nn.Module):
        for module in item.modules():
            stage: int | None = getattr(module, "vp_stage", None)
            if stage is not None and is_a(module, "megatron", "MegatronModule"):
                return stage
    return None
