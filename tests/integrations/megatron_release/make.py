"""Wrote the run in this folder. It needs the first release (git 6a9f24b) as `streamckpt`, and an empty folder.

torchrun --standalone --nproc-per-node 2 tests/integrations/megatron_release/make.py FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel

import streamckpt
from tests.integrations.megatron_jobs import Setup, build_chunk, configure, run_schedule

SETUP = Setup(tp=2, layers=1, dtype=torch.float32, dropout=0.1)


class Tracker:
    """What that release's page told users to put in the state."""

    def state_dict(self):
        return tensor_parallel.get_cuda_rng_tracker().get_states()

    def load_state_dict(self, states):
        tensor_parallel.get_cuda_rng_tracker().set_states(states)


def build(setup, seed):
    config = configure(setup, seed)
    config.finalize_model_grads_func = None
    chunks = [build_chunk(setup, config)]
    return {"model": chunks, "optim": torch.optim.AdamW(chunks[0].parameters(), lr=0.01), "tracker": Tracker()}


def train(state, steps):
    for step in steps:
        run_schedule(state["model"], step)
        state["optim"].step()
        state["optim"].zero_grad()


def held(state):
    """This rank's weights and first moments."""
    tensors = {}
    for name, parameter in state["model"][0].named_parameters():
        tensors[name] = parameter.detach().clone()
        tensors[f"{name}.exp_avg"] = state["optim"].state[parameter]["exp_avg"].clone()
    tracked = state["tracker"].state_dict()["model-parallel-rng"]
    return tensors | {"draws": torch.randint(99, (8,), generator=torch.Generator().set_state(tracked))}


if __name__ == "__main__":
    import safetensors.torch

    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    state = build(SETUP, seed=0)
    with streamckpt.Checkpointer(folder / "run", state) as ckpt:
        train(state, ckpt.steps(2))
    safetensors.torch.save_file(held(state), folder / f"rank-{dist.get_rank()}.safetensors")
    dist.destroy_process_group()
