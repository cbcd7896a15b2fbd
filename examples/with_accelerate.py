"""What Accelerate has prepared goes into the state as it is.

torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py runs/accelerate
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import streamckpt

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
loader = DataLoader(torch.randn(256, 32), 16, shuffle=True)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

state = {"model": model, "optim": optimizer, "sched": scheduler, "scaler": accelerator.scaler}
with streamckpt.Checkpointer(sys.argv[1], state, every=10, keep=2) as ckpt:
    for _step, features in ckpt.batches(loader, 30):
        accelerator.backward(nn.functional.mse_loss(model(features), features.sin().sum(1, keepdim=True)))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

accelerator.print(streamckpt.checkpoints(sys.argv[1])[-1])
accelerator.end_training()
