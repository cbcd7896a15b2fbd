"""Lets ColossalAI's Gemini train on CPU ranks. Only its devices, streams and compiled kernels are replaced.

As a script, it runs the script that is its first argument.
"""

import contextlib
import functools
import importlib.machinery
import math
import runpy
import sys
import types

import peft  # noqa: F401 (It must not find the stand-in for bitsandbytes.)
import torch

GPU_BYTES = 6000  # So small that the auto placement has to evict chunks.


class _Gpu(str):
    """The CPU to torch, and a GPU to Gemini, which goes by `type`."""

    type = "cuda"


def _adam(step, lr, beta1, beta2, eps, weight_decay, corrects, weight, gradient, mean, variance, div_scale):
    gradient = gradient.float() / (div_scale if div_scale > 0 else 1)
    mean.copy_(beta1 * mean.float() + (1 - beta1) * gradient)
    variance.copy_(beta2 * variance.float() + (1 - beta2) * gradient * gradient)
    denominator = variance.float().sqrt() / math.sqrt(1 - beta2**step) + eps
    weight.copy_(weight.float() * (1 - lr * weight_decay) - lr / (1 - beta1**step) * mean.float() / denominator)


def _fused_adam(_size, _overflow, tensors, lr, beta1, beta2, eps, step, _adamw, corrects, weight_decay, div_scale):
    for gradient, weight, mean, variance in zip(*tensors, strict=True):
        _adam(step, lr, beta1, beta2, eps, weight_decay, corrects, weight, gradient, mean, variance, div_scale)


@contextlib.contextmanager
def _without_gpu_optimizers():
    """ColossalAI imports two packages of 8-bit and low-rank optimizers, which Gemini does not use."""
    attributes = {
        "galore_torch": {"GaLoreAdafactor": object, "GaLoreAdamW": object},
        "bitsandbytes": {"__version__": "0.45.0"},
        "bitsandbytes.optim": {},
        "bitsandbytes.optim.optimizer": {"Optimizer2State": torch.optim.Optimizer},
    }
    for name, contents in attributes.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(contents, __spec__=importlib.machinery.ModuleSpec(name, None))
    try:
        yield
    finally:
        for name in attributes:
            del sys.modules[name]


with _without_gpu_optimizers():
    import colossalai.booster.plugin
    from colossalai import accelerator
    from colossalai.kernel import kernel_loader
    from colossalai.legacy.utils import memory
    from colossalai.zero.gemini.memory_tracer import memory_monitor


class _Accelerator(accelerator.CpuAccelerator):
    def __init__(self):
        super().__init__()
        self._name = "cuda"

    def get_current_device(self):
        return _Gpu("cpu")

    def stream(self, stream_):
        return contextlib.nullcontext()

    def _idle_stream(self, *_, **__):
        return types.SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)

    Stream = current_stream = _idle_stream

    def device_count(self):
        return 1

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, new_state, device=None):
        torch.set_rng_state(new_state)

    def manual_seed(self, seed):
        torch.manual_seed(seed)


@functools.cache
def patch():
    """Call it in a process of its own, since nothing is undone."""
    accelerator.set_accelerator(_Accelerator())
    kernels = types.SimpleNamespace(
        CPUAdamOptimizer=lambda *_: types.SimpleNamespace(step=_adam), multi_tensor_adam=_fused_adam
    )
    kernel_loader.KernelLoader.load = lambda *_: kernels
    torch.Tensor.cuda = lambda tensor: tensor
    memory.colo_device_memory_capacity = lambda _: GPU_BYTES
    memory_monitor.SyncCudaMemoryMonitor.start = lambda _: None
    memory_monitor.SyncCudaMemoryMonitor.finish = lambda _: 0

    # Memory cannot be pinned without a GPU. Gemini still keeps the copy on the host that it would have pinned.
    chunk_module = sys.modules[colossalai.zero.gemini.chunk.Chunk.__module__]
    unpinned = types.SimpleNamespace(**vars(torch))
    unpinned.empty = lambda *shape, pin_memory=False, **options: torch.empty(*shape, **options)
    chunk_module.torch = unpinned


if __name__ == "__main__":
    patch()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
