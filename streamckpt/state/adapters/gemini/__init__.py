"""The adapter for ColossalAI. It reads Gemini from each rank's own chunks, and refuses ColossalAI's other sharding.

Every name of ColossalAI's that we rely on is in this package.
"""

from __future__ import annotations

import sys
from typing import Any

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.state.adapters.base import Adapter
from streamckpt.state.adapters.gemini.chunks import GEMINI
from streamckpt.state.adapters.gemini.hooks import GatheredGeminiView, is_customized
from streamckpt.state.adapters.gemini.model import GeminiView, has_chunked_parameters
from streamckpt.state.adapters.gemini.optimizer import GeminiOptimizerView, is_taken_over
from streamckpt.state.adapters.gemini.tensor_parallel import PARALLEL_LAYER
from streamckpt.state.adapters.module import ModuleView
from streamckpt.state.adapters.module_tree import ModuleTree, Wrapper
from streamckpt.state.adapters.optimizer import OptimizerView
from streamckpt.state.compat.class_names import classes_of, is_a


class GeminiAdapter(Adapter):
    """Gives a model with a GeminiDDP in it, and a GeminiOptimizer, their views."""

    name = "Gemini"
    refused = classes_of("colossalai", "OptimizerWrapper", "HybridParallelModule", "LowLevelZeroModel")
    wrappers = (Wrapper("module", owner=GEMINI, in_keys=False),)
    hook_modules = ("colossalai.",)

    def module_view(self, tree: ModuleTree) -> type[ModuleView] | None:
        if is_customized(tree.root):
            return GatheredGeminiView
        if GEMINI in tree.class_names:
            return GeminiView
        # This is the model inside a GeminiDDP, or a part of that.
        if "colossalai" in sys.modules and any(map(has_chunked_parameters, tree.modules)):
            return GeminiView
        if PARALLEL_LAYER in tree.class_names:
            layer = next(module for module in tree.examples if is_a(module, *PARALLEL_LAYER))
            raise UnsupportedValueError(
                f"it is sharded by {type(layer).__name__}, which streamckpt understands only inside a GeminiDDP"
            )
        return None

    def optimizer_view(self, value: Any) -> OptimizerView | None:
        if is_a(value, "colossalai", "GeminiOptimizer"):
            return GeminiOptimizerView(value)
        if is_taken_over(value):
            raise UnsupportedValueError(
                "Gemini has taken over its parameters",
                remedy="Put the GeminiOptimizer in the state. It is the optimizer that Booster.boost returns.",
            )
        return None
