"""What Megatron keeps for the whole process: its parallel state, and its tracker of random states."""

from __future__ import annotations

import logging
import sys
from typing import Any

import torch

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.base.text import list_some, printable
from streamckpt.state.values.randomness import pack_torch_state, unpack_torch_state

log = logging.getLogger("streamckpt")

_PARALLEL_STATE = "megatron.core.parallel_state"
_RANDOM = "megatron.core.tensor_parallel.random"


def is_imported() -> bool:
    return _PARALLEL_STATE in sys.modules


def is_initialized() -> bool:
    if not is_imported() or not torch.distributed.is_initialized():
        return False
    return bool(sys.modules[_PARALLEL_STATE].model_parallel_is_initialized())


def data_parallel_group() -> Any:
    """The ranks that hold the same part of a model as this one."""
    if not is_initialized():
        raise UnsupportedValueError("it has Megatron layers, but Megatron's parallel state is not initialized")
    return sys.modules[_PARALLEL_STATE].get_data_parallel_group(with_context_parallel=True)


def parallel_sizes() -> dict[str, int]:
    """The sizes by which Megatron seeds a rank."""
    if not is_initialized():
        return {}
    parallel_state = sys.modules[_PARALLEL_STATE]
    return {
        "tensor": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline": parallel_state.get_pipeline_model_parallel_world_size(),
        "expert": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor": parallel_state.get_expert_tensor_parallel_world_size(),
    }


def tracked_states() -> dict[str, bytes]:
    """The state of each of the tracker's generators, by name."""
    # `get_cuda_rng_tracker` would make a tracker, and the program could then no longer choose its kind.
    tracker = getattr(sys.modules.get(_RANDOM), "_CUDA_RNG_STATE_TRACKER", None)
    if tracker is None:
        return {}
    states = {}
    for name, tracked in tracker.get_states().items():
        state = tracked.get_state() if isinstance(tracked, torch.Generator) else tracked
        states[name] = pack_torch_state(state)
    return states


def set_tracked_states(states: dict[str, bytes]) -> None:
    """Sets the tracker's generators. One that was added since the save keeps its state.

    A tracker that is seeded gets no new ones, since the program's own `add` would then fail.
    """
    if _RANDOM not in sys.modules:
        return
    tracker = sys.modules[_RANDOM].get_cuda_rng_tracker()
    tracked = dict(tracker.get_states())
    lacking = states.keys() - tracked.keys() if tracked else set()
    if lacking:
        names = list_some(sorted(map(printable, lacking)))
        log.warning("Megatron's RNG tracker lacks %s, so no state was restored. Add it before the resume.", names)
    for name, stored in states.items():
        if name in lacking:
            continue
        state = unpack_torch_state(stored)
        if isinstance(tracked.get(name), torch.Generator):  # A CUDA graph may refer to this very object.
            tracked[name].set_state(state)
        else:
            tracked[name] = state
    tracker.set_states(tracked)
