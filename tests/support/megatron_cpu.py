"""Lets Megatron-Core run on CPU ranks. Only its device plumbing is patched, and none of its sharding.

As a program, it runs a script that was written for GPUs: python -m tests.support.megatron_cpu SCRIPT ARGUMENTS
"""

import functools
import logging
import os
import runpy
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*arguments, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def _type_as_on_gpu(tensor, *arguments, **options):
    """Megatron's optimizers tell dtypes by names such as torch.cuda.FloatTensor."""
    if arguments or options:
        return torch._C.TensorBase.type(tensor, *arguments, **options)
    return torch._C.TensorBase.type(tensor).replace("torch.", "torch.cuda.")


def _grouped_matmul(inputs, weights, counts, trans_b):
    """The one kernel of the grouped_gemm package."""
    assert not trans_b
    return torch.cat([rows @ weight for rows, weight in zip(inputs.split(counts.tolist()), weights, strict=True)])


def _moved_to_cpu(value, as_numpy=False, record_stream=False):
    return value.numpy() if as_numpy and isinstance(value, torch.Tensor) else value


def _all_gather(outputs, tensor, group):
    """gloo's own takes only tensors of one size, and experts get different numbers of tokens."""
    outputs[group.rank()].copy_(tensor)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


def _reduce_scatter(output, inputs, group):
    """As `_all_gather`."""
    total = torch.cat(inputs)
    dist.all_reduce(total, group=group)
    output.copy_(total.split(list(map(len, inputs)))[group.rank()])


class _Stream:
    """A stream or an event. All work on the CPU is done at once."""

    def __init__(self, *arguments, **options):
        pass

    def __getattr__(self, name):
        return lambda *arguments, **options: self


class _Patched:
    """A module with some of its names replaced, for one other module to use."""

    def __init__(self, module, **replaced):
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def _offloading_as_on_gpu(divide):
    """While Megatron chooses what to offload, each tensor is on the GPU but the one that it has just pinned."""

    def divide_as_on_gpu(optimizer, fraction):
        pinned = []
        is_cuda = property(lambda _: not (pinned and pinned.pop()))
        with (
            mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: pinned.append(True) or tensor),
            mock.patch.object(torch.Tensor, "is_cuda", is_cuda),
        ):
            return divide(optimizer, fraction)

    return divide_as_on_gpu


@functools.cache
def patch():
    """For a process of its own. The CPU's generator stands in for the GPU's, so dropout draws from the tracker."""
    from megatron.core.distributed.fsdp import mcore_fsdp_adapter
    from megatron.core.distributed.fsdp.src.megatron_fsdp import megatron_fsdp
    from megatron.core.optimizer import layer_wise_optimizer, optimizer_config
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer as Hybrid
    from megatron.core.tensor_parallel import mappings, random
    from megatron.core.transformer.moe import grouped_gemm_util, moe_utils, token_dispatcher

    torch.compiler.set_stance("force_eager")  # Megatron compiles its fused operations: some at import, and some later.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    for name in ("tensor", "zeros", "ones", "empty", "arange"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.type = _type_as_on_gpu
    torch.Tensor.record_stream = lambda *_: None

    cuda = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.set_device = cuda.synchronize = lambda *_: None
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = _Stream
    cuda.stream = torch.cpu.stream
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # It warns that the CPU's generator was used.

    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = lambda group, device_type, **options: from_group(group, "cpu", **options)
    mcore_fsdp_adapter.torch = megatron_fsdp.torch = _Patched(torch, device=lambda *_: torch.device("cpu"))
    mappings.torch = _Patched(torch, distributed=_Patched(dist, all_gather=_all_gather, reduce_scatter=_reduce_scatter))
    layer_wise_optimizer.torch = mappings.torch

    Hybrid._get_sub_optimizer_param_groups = _offloading_as_on_gpu(Hybrid._get_sub_optimizer_param_groups)

    # Megatron turns counts into numbers only as it moves them off a GPU.
    token_dispatcher.maybe_move_tensor_to_cpu = _moved_to_cpu

    # Where Transformer Engine is missing, Megatron leaves the first of these undefined, and the second no class.
    # It also compares that package's version, even where it does not need the package.
    moe_utils.te_general_gemm = None
    mcore_fsdp_adapter.TELinear = type("TELinear", (), {})
    optimizer_config.is_te_min_version = lambda *_: False
    grouped_gemm_util.grouped_gemm = grouped_gemm_util.ops = types.SimpleNamespace(gmm=_grouped_matmul)


if __name__ == "__main__":
    patch()
    init_process_group = dist.init_process_group
    dist.init_process_group = lambda backend, **options: init_process_group("gloo", **options)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
