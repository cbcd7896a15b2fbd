"""Wrote the runs in this folder. It needs the first release (git 6a9f24b) as `streamckpt`, and 4 ranks."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import streamckpt
from tests.support import layerzero

if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    state, layouts = layerzero.build(1)
    streamckpt.save(folder / "wrapped", state, layouts=layouts)

    layout = streamckpt.Layout.from_param_dist_meta(layerzero.METAS[dist.get_rank()], (2, 3))
    streamckpt.save(folder / "meta", {"w": torch.full((2, 3), dist.get_rank())}, layouts={"w": layout})
    dist.destroy_process_group()
