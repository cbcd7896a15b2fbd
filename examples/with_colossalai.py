"""Gemini under a Booster, with half of the optimizer on the host. Each rank saves from its own chunks.

torchrun --standalone --nproc-per-node 2 examples/with_colossalai.py runs/gemini
"""

import sys

import colossalai
import torch
from colossalai.accelerator import get_accelerator
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin
from colossalai.nn.lr_scheduler import CosineAnnealingWarmupLR
from colossalai.nn.optimizer import HybridAdam
from torch import nn

import streamckpt

colossalai.launch_from_torch(seed=0)
device = get_accelerator().get_current_device()
# The chunks are this small only so that a model this small is sharded.
plugin = GeminiPlugin(precision="bf16", offload_optim_frac=0.5, min_chunk_size_m=0.005, search_range_m=0.005)
booster = Booster(plugin=plugin)

features = torch.randn(320, 32)
data = torch.utils.data.TensorDataset(features, features.sin().sum(1, keepdim=True))
loader = plugin.prepare_dataloader(data, batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 1))
optimizer = HybridAdam(model.parameters(), lr=0.01)
scheduler = CosineAnnealingWarmupLR(optimizer, total_steps=30, warmup_steps=5)
model, optimizer, _, loader, scheduler = booster.boost(model, optimizer, dataloader=loader, lr_scheduler=scheduler)

state = {"model": model, "optim": optimizer, "sched": scheduler}
with streamckpt.Checkpointer(sys.argv[1], state, every=10, keep=2) as ckpt:
    for _step, (inputs, targets) in ckpt.batches(loader, 30):
        loss = nn.functional.mse_loss(model(inputs.to(device)).float(), targets.to(device))
        booster.backward(loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

plain = streamckpt.static_model(model)  # On rank 0, an ordinary nn.Sequential on the CPU.
if plain is not None:
    print(streamckpt.checkpoints(sys.argv[1])[-1], plain(features[0]))
torch.distributed.destroy_process_group()
