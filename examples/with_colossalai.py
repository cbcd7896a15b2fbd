"""The weights of a GeminiDDP model. This needs a GPU, and has not run.

torchrun --standalone --nproc-per-node 2 examples/with_colossalai.py runs/gemini
"""

import sys

import colossalai
import torch
from colossalai.zero import GeminiDDP
from torch import nn

import streamckpt

colossalai.launch_from_torch()
torch.manual_seed(0)
model = GeminiDDP(nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1)).cuda())

streamckpt.save(sys.argv[1], {"model": model}, overwrite=True)
streamckpt.load(sys.argv[1], {"model": model})
if (plain := streamckpt.static_model(model)) is not None:
    print(plain(torch.ones(32)))
