"""The states that the benchmarks save, and the training that goes on beside a save."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from bench import trained
from bench.tensors import tensors_of

PASSES = 40  # Of the launch-bound part, in one step.


class Work(NamedTuple):
    """A state and its training.

    Attributes:
        state: What is saved.
        step: Trains one step, given the contender. It is None for a state that is not trained.
        into: What is loaded into, if not the state itself.
    """

    state: dict
    step: Callable | None = None
    into: dict | None = None


def prepare(name, folder, device):
    """Trains the state of a work once, into `folder`, so that every trial starts from the same one."""
    if name == "reshard":
        name = "gpt2"
    path = Path(folder, f"{name}.pt")
    if name in trained.MAKERS and not path.exists():
        unfinished = path.with_suffix(".unfinished")
        torch.save(trained.MAKERS[name](device), unfinished)
        unfinished.replace(path)


def _optimizer_step(optimizer, contender):
    contender.before_step()
    optimizer.step()
    contender.after_step()


def _launch_bound_step(optimizer, device):
    """Makes a step like the host's share of one on a GPU, which is spent in Python and in launching kernels.

    A tiny transformer does that anywhere. The optimizer step that follows is the real one, of all parameters, with the
    gradients of the last real batch.
    """
    layer = nn.TransformerEncoderLayer(d_model=16, nhead=2, dim_feedforward=32, device=device, batch_first=True)
    tiny = nn.TransformerEncoder(layer, num_layers=6)
    tokens = torch.rand(1, 8, 16, device=device)

    def step(contender):
        for _ in range(PASSES):
            tiny(tokens).sum().backward()
        _optimizer_step(optimizer, contender)
        if device == "cuda":
            torch.cuda.current_stream().synchronize()

    return step


def _prepared(name, folder, device):
    state, gradients = torch.load(Path(folder, f"{name}.pt"), weights_only=False)
    if gradients is None:
        return Work(state)
    for parameter, gradient in zip(state["model"].parameters(), gradients, strict=True):
        parameter.grad = gradient
    return Work(state, _launch_bound_step(state["optim"], device))


def _small(folder, device):
    """1,000 small parameters with AdamW, under FSDP2."""
    torch.manual_seed(0)
    model = nn.Sequential()
    for _ in range(20):
        layers = [nn.Linear(64, 64) for _ in range(25)]
        model.append(nn.Sequential(*layers))
    model.to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for block in model:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return Work({"model": model, "optim": optimizer}, functools.partial(_optimizer_step, optimizer))


def _reshard(folder, device):
    """The tensors of distilgpt2 with AdamW, whose matrices are saved by rows and loaded by columns."""
    whole = tensors_of(_prepared("gpt2", folder, device).state)
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def sharded_along(dim):
        tensors = {}
        for name, tensor in whole.items():
            if tensor.ndim:
                placement = Shard(dim) if tensor.ndim == 2 else Replicate()
                tensors[name] = distribute_tensor(tensor.clone(), mesh, [placement], src_data_rank=None)
        return {"tensors": tensors}

    return Work(sharded_along(0), into=sharded_along(1))


# Each takes the folder of the prepared states, and the device.
WORKS = {
    "gpt2": functools.partial(_prepared, "gpt2"),
    "lora": functools.partial(_prepared, "lora"),
    "smollm": functools.partial(_prepared, "smollm"),
    "small": _small,
    "reshard": _reshard,
}
RANKS = {"small": 2, "reshard": 2}  # The others have one.
