"""ZeRO-3. The engine brings its optimizer, scheduler and counters along.

torchrun --standalone --nproc-per-node 2 examples/with_deepspeed.py runs/deepspeed
"""

import sys

import deepspeed
import torch
from torch import nn

import streamckpt

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1))
config = {
    "train_micro_batch_size_per_gpu": 16,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000},
}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
torch.manual_seed(1 + engine.global_rank)

with streamckpt.Checkpointer(sys.argv[1], {"model": engine}, every=10, keep=2) as ckpt:
    for _step in ckpt.steps(30):
        features = torch.randn(16, 32, dtype=torch.bfloat16, device=engine.device)
        engine.backward(nn.functional.mse_loss(engine(features), features.sin().sum(1, keepdim=True)))
        engine.step()

if engine.global_rank == 0:
    print(streamckpt.checkpoints(sys.argv[1])[-1])
torch.distributed.destroy_process_group()
