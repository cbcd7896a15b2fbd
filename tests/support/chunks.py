"""Tensors as single chunks, and tensors of the kinds that take each path through the codec."""

import contextlib
from unittest import mock

import numpy as np
import torch

from streamckpt.format.codec import chunk_codec, kernel
from streamckpt.format.codec.buffers import RawChunk

# The builds that can run here, by name, and none at all.
KERNELS = {build.name: build for build in kernel.runnable()} | {"numpy": None}


@contextlib.contextmanager
def using(kernel_name):
    with mock.patch.object(kernel, "in_use", KERNELS[kernel_name]):
        yield


def bytes_of(tensor):
    return tensor.view(torch.uint8).numpy()


def chunk_of(tensor):
    return RawChunk(bytes_of(tensor), tensor.itemsize, tensor.dtype in (torch.float32, torch.bfloat16))


def encode(chunk, **options):
    """The encoded bytes of one chunk."""
    out = np.empty(len(chunk.data) + chunk_codec.SLACK, np.uint8)
    (encoded,) = chunk_codec.encode_batch([chunk], out, **options)
    return out[: encoded.stored]


def encode_tensor(tensor):
    return encode(chunk_of(tensor))


def normal(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def in_rows(count):
    """Like a moment of Adam's, whose rows each have a scale of their own."""
    return normal(count) * (3 * normal(count, seed=1)).exp().repeat_interleave(512)[:count]


def with_special_values(count):
    tensor = normal(count)
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-42, 3e38])
    tensor[5 : 5 + len(special)] = special
    return tensor


# Each makes that many floats, all of which the kernel codes by itself.
FLOATS = {
    "fp32": lambda count: normal(count) * 0.02,
    "bf16": lambda count: (normal(count) * 0.02).bfloat16(),
    "bf16 in fp32": lambda count: (normal(count) * 0.02).bfloat16().float(),
    "first moment": in_rows,
    "second moment": lambda count: in_rows(count).square(),
    "bf16 second moment": lambda count: in_rows(count).square().bfloat16(),
    "special values": with_special_values,
}
