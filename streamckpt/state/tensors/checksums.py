"""The checksum of all of a tensor's elements, by which ranks tell whether their copies are equal."""

from __future__ import annotations

import functools

import torch

from streamckpt.format.codec.chunk_codec import checksum
from streamckpt.state.tensors.bits import as_array, value_bits

_BLOCK_ELEMENTS = 1 << 21  # A device sums this many at once, which takes 16 MB for the weights and 16 MB of scratch.
_WEIGHT_BOUND = (1 << 63) - 1


def checksums_of(tensors: list[torch.Tensor]) -> list[str]:
    """One for each tensor, with its dtype and shape. One on a device is read there, and the host waits for that."""
    sums = [None if tensor.is_cpu else weighted_sums(tensor) for tensor in tensors]  # All are queued before any wait.
    checksums = []
    for tensor, tensor_sums in zip(tensors, sums, strict=True):
        bits = value_bits(tensor) if tensor_sums is None else tensor_sums.cpu()
        digest = checksum(as_array(bits.contiguous()).reshape(-1).view("uint8"))
        checksums.append(f"{digest} {tensor.dtype} {tuple(tensor.shape)}")
    return checksums


def weighted_sums(tensor: torch.Tensor) -> torch.Tensor:
    """For each block of the tensor's bits, their sum with fixed random weights, modulo 2**64.

    The bits are taken at most 32 at a time, so two blocks that differ have the same sum with a chance below 2**-31.
    """
    words = value_bits(tensor).contiguous().view(-1)
    if words.itemsize > 4:
        words = words.view(torch.int32)
    weights = _weights(tensor.device)
    return torch.stack([(block * weights[: len(block)]).sum() for block in words.split(_BLOCK_ELEMENTS)])


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(_WEIGHT_BOUND, (_BLOCK_ELEMENTS,), generator=generator, device="cpu").to(device)
