"""Tensors whose bytes stay in the source until the writer needs them.

A lazy tensor is on the meta device, and its storage knows where its bytes come from. So it has a dtype and a shape,
takes no memory, and can be sliced and viewed like any other. The functions here also take ordinary tensors.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from streamckpt.convert.importers.paths import SourcePath
from streamckpt.format.codec.buffers import Bytes
from streamckpt.state.tensors.bits import value_bits

_CONTENT = "streamckpt_content"  # The attribute of a storage that has its `Content`.


class Content(Protocol):
    """The bytes of one storage."""

    def read_bytes(self, start: int, stop: int) -> Bytes: ...


@dataclass(frozen=True)
class FileContent:
    """Bytes that lie in a file as they are, from `offset` on."""

    path: SourcePath
    offset: int

    def read_bytes(self, start: int, stop: int) -> Bytes:
        return self.path.read(self.offset + start, self.offset + stop)


class _JoinedContent:
    """The bytes of several tensors, end to end."""

    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(part.nbytes for part in parts)]

    def read_bytes(self, start: int, stop: int) -> Bytes:
        data = np.empty(stop - start, np.uint8)
        position = start
        while position < stop:
            index = bisect.bisect(self._starts, position) - 1
            part_start = self._starts[index]
            end = min(stop, self._starts[index + 1])
            data[position - start : end - start] = bytes_of(self._parts[index], position - part_start, end - part_start)
            position = end
        return data


def lazy_tensor(dtype: torch.dtype, shape: Sequence[int], content: Content) -> torch.Tensor:
    """A contiguous tensor whose bytes `content` has."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device="meta")
    set_content(tensor, content)
    return tensor


def joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """What `torch.cat` would make of the flattened parts, as a lazy tensor."""
    if len({part.dtype for part in parts}) != 1:
        raise ValueError("the parts of a tensor have different dtypes")
    return lazy_tensor(parts[0].dtype, [sum(part.numel() for part in parts)], _JoinedContent(parts))


def set_content(tensor: torch.Tensor, content: Content) -> None:
    """Says where the bytes of a meta tensor's storage are."""
    setattr(tensor.untyped_storage(), _CONTENT, content)


def content_of(value: object) -> Content | None:
    """The content of a lazy tensor's storage, or None for anything else."""
    if not isinstance(value, torch.Tensor) or not value.is_meta:
        return None
    return getattr(value.untyped_storage(), _CONTENT, None)


def identity(tensor: torch.Tensor) -> Hashable:
    """A key that is equal for tensors that are tied."""
    content = content_of(tensor)
    memory = tensor.untyped_storage().data_ptr() if content is None else id(content)
    return memory, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def loaded(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with its values, on the CPU."""
    content = content_of(tensor)
    if content is None:
        return tensor.detach()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    first = int(tensor.storage_offset())
    last = first + sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride(), strict=True))
    data = content.read_bytes(first * tensor.itemsize, (last + 1) * tensor.itemsize)
    return torch.from_numpy(data).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def is_read_in_ranges(tensor: torch.Tensor) -> bool:
    """Whether `bytes_of` reads only the range that it is asked for."""
    return content_of(tensor) is not None and tensor.is_contiguous()


def bytes_of(tensor: torch.Tensor, start: int, stop: int) -> Bytes:
    """Bytes [start, stop) of the tensor's elements, in row-major order."""
    content = content_of(tensor)
    if content is not None and tensor.is_contiguous():
        origin = int(tensor.storage_offset()) * tensor.itemsize
        return content.read_bytes(origin + start, origin + stop)
    elements = value_bits(loaded(tensor)).numpy()
    return np.ascontiguousarray(elements).reshape(-1).view(np.uint8)[start:stop]
