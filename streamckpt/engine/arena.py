"""The block of host memory that a rank's snapshot is staged in."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

import numpy as np

from ..format.codec import Bytes
from ..format.errors import HostMemoryError
from ..format.text import name_size

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MAP_FAILED = ctypes.c_void_p(-1).value

_descriptors: set[int] = set()


def _close_descriptors() -> None:
    # A forked DataLoader worker would otherwise keep the memory alive after the trainer has let go of it.
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_descriptors)


class _Mapping:
    """Unmapped when the last array over it is gone.

    Python's own mmap keeps a second descriptor that a forked child could not close, and in the child it would unmap an
    address range that has since been given to something else.
    """

    def __init__(self, size: int) -> None:
        descriptor, flags = -1, mmap.MAP_PRIVATE | mmap.MAP_ANON
        if hasattr(os, "memfd_create"):
            descriptor, flags = os.memfd_create("streamckpt-arena"), mmap.MAP_SHARED
            _descriptors.add(descriptor)
            os.ftruncate(descriptor, size)
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if address == _MAP_FAILED:
            reason = os.strerror(ctypes.get_errno())
            _release(os.getpid(), None, size, descriptor)
            raise HostMemoryError(f"Could not map {name_size(size)} for staging ({reason}).\nCheck `ulimit -v`.")
        if hasattr(mmap, "MADV_DONTFORK"):
            _libc.madvise(address, size, mmap.MADV_DONTFORK)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}
        weakref.finalize(self, _release, os.getpid(), address, size, descriptor).atexit = False


def _release(owner: int, address: int | None, size: int, descriptor: int) -> None:
    if os.getpid() == owner:
        if address is not None:
            _libc.munmap(address, size)
        if descriptor >= 0:
            _descriptors.discard(descriptor)
            os.close(descriptor)


class Arena:
    """One page that holds the generation, then `size` bytes of data. It is a memfd where the system has them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory: Bytes = np.asarray(_Mapping(mmap.PAGESIZE + size))
        self.data = self.memory[mmap.PAGESIZE :]
        self._generation = self.memory[:8].view(np.uint64)

    @property
    def generation(self) -> int:
        return int(self._generation[0])

    def refill(self) -> int:
        """Announces that the data is about to change, so that a late writer cannot take it for its own."""
        self._generation[0] += 1
        return self.generation
