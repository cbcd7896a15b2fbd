"""Wrote the runs in this folder. It needs the first release (git 6a9f24b) as `streamckpt`, and 2 ranks."""

import sys
from pathlib import Path

import safetensors.torch
import torch.distributed as dist

import streamckpt
from tests.integrations import gemini_support as gemini

if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    for setup in ("sharded", "gathered"):
        state = gemini.build(setup)
        gemini.train(state, 2)
        streamckpt.save(folder / setup, {"model": state["model"]}, 2)
        safetensors.torch.save_file(
            gemini.own_state_dict(state["model"]), folder / f"{setup}-{dist.get_rank()}.safetensors"
        )
    dist.destroy_process_group()
