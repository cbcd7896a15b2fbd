"""A job for torchrun with float8 layers, an 8-bit optimizer and a dataclass. It knows nothing of its world size.

Its arguments are a folder, and the step during which it is preempted.
"""

import dataclasses
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.optim import AdamW8bit

import streamckpt

SAMPLES = 640
GLOBAL_BATCH = 64


@dataclasses.dataclass
class Progress:
    samples: int = 0
    losses: list[float] = dataclasses.field(default_factory=list)


def main(folder, preempted_at):
    dist.init_process_group("gloo")
    torch.compiler.set_stance("force_eager")
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 128)
    model = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.Tanh(), torch.nn.Linear(256, 128))
    convert_to_float8_training(model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = AdamW8bit(model.parameters(), lr=0.003)
    progress = Progress()
    indices = range(SAMPLES)
    loader = DataLoader(indices, GLOBAL_BATCH // dist.get_world_size(), sampler=DistributedSampler(indices))

    state = {"model": model, "optim": optimizer, "progress": progress}
    with streamckpt.Checkpointer(folder / "run", state) as ckpt:
        for step, batch in ckpt.batches(loader, SAMPLES // GLOBAL_BATCH):
            loss = (model(inputs[batch]) - inputs[batch]).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach_())
            progress.samples += GLOBAL_BATCH
            progress.losses.append(loss.item() / dist.get_world_size())
            torch.save(batch, folder / f"seen-{step}-{dist.get_rank()}.pt")
            if step == preempted_at and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
