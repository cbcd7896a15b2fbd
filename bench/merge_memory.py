"""The memory that `merge` needs.

It merges 4 GiB, with one tensor of 1 GiB that 2 ranks sharded along dimension 1. For "huggingface" it merges a model
with 3 GiB of experts in two tensors, which the hub's files have one by one.
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open

import streamckpt
from bench.peak import in_new_process, peak_growth

SHAPES = {"wide": (16384, 16384)} | {f"layer{number}": (8192, 4096) for number in range(24)}
LIMIT = 512e6


def tensor(name):
    return torch.randn(SHAPES[name], generator=torch.Generator().manual_seed(list(SHAPES).index(name)))


def save(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    dims = {name: int(name == "wide") for name in SHAPES}
    model = torch.nn.ParameterDict({name: tensor(name).chunk(2, dim)[rank].clone() for name, dim in dims.items()})
    layouts = {f"model.{name}": streamckpt.Layout(SHAPES[name]).split(dim, rank, 2) for name, dim in dims.items()}
    streamckpt.save(folder / "run", {"model": model}, layouts=layouts)
    dist.barrier()
    dist.destroy_process_group()


def merge(folder, format, dtype):
    call, found, began = streamckpt.merge, {}, time.perf_counter()
    with peak_growth(found, "peak"):
        call(folder / "run", folder / "out", format=format, dtype=dtype)
    return found["peak"], time.perf_counter() - began


def read(folder, format, name):
    if format == "streamckpt":
        return streamckpt.load(folder / "out", only=f"model.{name}").state["model"][name]
    if format == "dcp":
        state = {"model": {name: torch.empty(SHAPES[name])}}
        dcp.load(state, checkpoint_id=folder / "out", no_dist=True)
        return state["model"][name]
    with safe_open(folder / "out/model.safetensors", "pt") as file:
        return file.get_tensor(name)


def measure(folder, format, dtype):
    """Returns whether the limit is missed."""
    peak, seconds = in_new_process(merge, folder, format, dtype)
    print(f"{format}, dtype={dtype}: {peak / 1e6:.0f} MB above the interpreter, {seconds:.1f} s", flush=True)
    return peak > LIMIT


def measure_experts(folder):
    sizes = {"vocab_size": 8, "hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 1}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    streamckpt.save(folder / "run", {"model": model})
    missed = measure(folder, "huggingface", None)
    loaded = type(model).from_pretrained(folder / "out").state_dict()
    assert all(torch.equal(loaded[key], weight) for key, weight in model.state_dict().items())
    return missed


def main():
    with tempfile.TemporaryDirectory() as name:
        missed = measure_experts(Path(name))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.multiprocessing.spawn(save, (folder,), nprocs=2)
        for format, dtype in [
            ("safetensors", None),
            ("safetensors", torch.bfloat16),
            ("streamckpt", None),
            ("dcp", None),
        ]:
            missed |= measure(folder, format, dtype)
            assert all(torch.equal(read(folder, format, name), tensor(name).to(dtype)) for name in SHAPES)
            shutil.rmtree(folder / "out")
    sys.exit(missed)


if __name__ == "__main__":
    main()
