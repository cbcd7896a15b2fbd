"""A process of many_tensors.py, which saves a state once, or loads it once for each line that it reads.

It runs with either tree's streamckpt, and so uses only the public interface. It answers in lines of JSON.
"""

import hashlib
import json
import math
import sys
import time

import torch
import torch.distributed as dist

import streamckpt
from bench.peak import peak_growth

FAN_OUT = 10


def _nested_layers(tensor_count, elements):
    width = math.isqrt(elements)

    def group(make, count=FAN_OUT):
        return torch.nn.Sequential(*(make() for _ in range(count)))

    def block():
        return group(lambda: group(lambda: torch.nn.Linear(width, width)))

    return group(block, max(round(tensor_count / (2 * FAN_OUT**2)), 1))


def _shard(model):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = dist.init_device_mesh("cpu", (1,))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)


def _build(kind, count, elements):
    if kind == "dict":
        return {"tensors": {f"tensor{number}": torch.randn(elements) for number in range(count)}}
    if kind == "list":
        return {"model": torch.nn.ParameterList([torch.randn(elements) for _ in range(count)])}
    if kind == "nested":
        return {"model": _nested_layers(count, elements)}

    model = _nested_layers(count // 4, elements)  # AdamW has three tensors for each parameter.
    if kind == "fsdp2":
        _shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()  # The gradients stay, since a load would reuse their memory.
    return {"model": model, "optim": optimizer}


def _local_tensors(state):
    """The tensors that the state has now. A load may have replaced some, such as an optimizer's step counts."""
    tensors = list(state.get("tensors", {}).values())
    if "model" in state:
        tensors += state["model"].parameters()
    if "optim" in state:
        for parameter in state["model"].parameters():
            tensors += [tensor for _, tensor in sorted(state["optim"].state[parameter].items())]
    for tensor in tensors:
        yield (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def _digest(state):
    digest = hashlib.sha1()
    for tensor in _local_tensors(state):
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _load(run, state):
    for tensor in _local_tensors(state):
        tensor.zero_()
    result = {}
    with peak_growth(result, "peak"):
        began = time.perf_counter()
        began_cpu = time.process_time()
        streamckpt.load(run, state)
        result["seconds"] = time.perf_counter() - began
        result["CPU seconds"] = time.process_time() - began_cpu
    return result | {"digest": _digest(state)}


def _answer(value):
    print(json.dumps(value), flush=True)


def main(action, run, kind, count, elements):
    torch.manual_seed(0)
    state = _build(kind, int(count), int(elements))
    if action == "save":
        streamckpt.save(run, state)
        _answer(_digest(state))
        return
    streamckpt.load  # noqa: B018 (The first use imports it.)
    _answer("ready")
    for _ in sys.stdin:
        _answer(_load(run, state))


if __name__ == "__main__":
    main(*sys.argv[1:])
