"""The arena: the block of host memory that a rank's snapshot is staged in, and that it shares with the sidecar."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import sys
import threading
import weakref

import numpy as np

from streamckpt.base.errors import HostMemoryError, UsageError
from streamckpt.base.text import name_size
from streamckpt.format.codec.buffers import Bytes

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

HAS_MEMFD = sys.platform == "linux" and hasattr(_libc, "memfd_create")

# From Linux's headers. A Python that was built against old ones, as conda's is, has neither these nor os.memfd_create.
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4
_MADV_POPULATE_WRITE = 23  # Since Linux 5.14.
_MAP_FAILED = ctypes.c_void_p(-1).value

# Pages are faulted in a few at a time, because the process cannot map or unmap anything during each call.
_BYTES_FAULTED_AT_ONCE = 2 << 20

# An arena begins with one page of header, of which two 64-bit words are in use.
_HEADER_BYTES = mmap.PAGESIZE
_USED_HEADER_BYTES = 16
_GENERATION_WORD = 0
_RECALLED_WORD = 1

_open_descriptors: set[int] = set()


def _close_descriptors_in_child() -> None:
    """Keeps a forked DataLoader worker from holding the memory alive after the trainer has let go of it."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


os.register_at_fork(after_in_child=_close_descriptors_in_child)


class Descriptor:
    """The open memfd of an arena or a record. It is closed when this object is collected, and in a forked child."""

    def __init__(self, number: int) -> None:
        self.number = number
        _open_descriptors.add(number)
        finalizer = weakref.finalize(self, _close, os.getpid(), number)
        finalizer.atexit = False

    @classmethod
    def create_empty(cls, name: str) -> Descriptor:
        """Creates an empty memfd, which /proc shows under `name`."""
        number = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        if number < 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        return cls(number)

    @classmethod
    def create(cls, size: int) -> Descriptor:
        """Creates a memfd for an arena with `size` bytes of data, and seals it so that its size cannot change."""
        descriptor = cls.create_empty("streamckpt-arena")
        os.ftruncate(descriptor.number, _HEADER_BYTES + size)
        fcntl.fcntl(descriptor.number, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
        return descriptor

    @property
    def size(self) -> int:
        """The size of the arena's data, without its header."""
        return os.fstat(self.number).st_size - _HEADER_BYTES

    @property
    def generation(self) -> int:
        """The arena's generation, read without mapping it."""
        header = np.frombuffer(os.pread(self.number, _USED_HEADER_BYTES, 0), np.uint64)
        return int(header[_GENERATION_WORD])

    def read_into(self, out: Bytes, start: int) -> bool:
        """Fills `out` with the data from byte `start` on, without mapping it. Returns whether there was that much."""
        return os.preadv(self.number, [out.data], _HEADER_BYTES + start) == len(out)


def _close(owner_pid: int, number: int) -> None:
    """Closes a descriptor, except in a forked child, which has closed it already and may have reused its number."""
    if os.getpid() == owner_pid:
        _open_descriptors.discard(number)
        os.close(number)


class _Mapping:
    """A memory mapping that NumPy can make an array of. It is unmapped when the last array over it is gone.

    Python's own mmap will not do. It keeps a second descriptor that a forked child could not close, and in the child
    it would unmap an address range that has since been given to something else.
    """

    def __init__(self, size: int, descriptor: Descriptor | None, *, writable: bool) -> None:
        protection = mmap.PROT_READ
        if writable:
            protection |= mmap.PROT_WRITE
        if descriptor is None:
            address = _libc.mmap(None, size, protection, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
        else:
            address = _libc.mmap(None, size, protection, mmap.MAP_SHARED, descriptor.number, 0)
        if address == _MAP_FAILED:
            reason = os.strerror(ctypes.get_errno())
            raise HostMemoryError(
                f"Could not map {name_size(size)} for staging ({reason}).", remedy="Check `ulimit -v`."
            )
        if hasattr(mmap, "MADV_DONTFORK"):
            _libc.madvise(address, size, mmap.MADV_DONTFORK)
        read_only = not writable
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, read_only)}
        finalizer = weakref.finalize(self, _unmap, os.getpid(), address, size)
        finalizer.atexit = False


def _unmap(owner_pid: int, address: int, size: int) -> None:
    """Unmaps a range, except in a forked child, which never had it and may have something else there."""
    if os.getpid() == owner_pid:
        _libc.munmap(address, size)


class Arena:
    """A block of host memory: one page of header, and then `size` bytes of data.

    It is a memfd where the system has them, so that the sidecar can map it too. The header holds the generation,
    which numbers the snapshots that are staged here, so that a writer can tell whether the data is still its own.

    Attributes:
        size: The size of the data, in bytes.
        descriptor: The memfd, or None if the memory is private to this process.
        memory: The header and the data.
        data: The data alone.
    """

    def __init__(self, size: int, shared: Descriptor | None = None) -> None:
        """Makes a new arena, or maps the existing one that `shared` refers to, read-only."""
        self.size = size
        self.descriptor = shared
        if shared is None and HAS_MEMFD:
            self.descriptor = Descriptor.create(size)
        mapping = _Mapping(_HEADER_BYTES + size, self.descriptor, writable=shared is None)
        self.memory: Bytes = np.asarray(mapping)
        self.data = self.memory[_HEADER_BYTES:]
        self._header = self.memory[:_USED_HEADER_BYTES].view(np.uint64)

    @classmethod
    def of(cls, descriptor: Descriptor) -> Arena:
        """Maps another process's arena, read-only."""
        with contextlib.suppress(OSError):
            # If the file could shrink, reading it could end this process with SIGBUS.
            cannot_shrink = fcntl.fcntl(descriptor.number, _F_GET_SEALS) & _F_SEAL_SHRINK
            if cannot_shrink and descriptor.size >= 0:  # It is negative if the file is too short for a header.
                return cls(descriptor.size, descriptor)
        raise UsageError("The descriptor of an arena must be a sealed memfd.")

    @staticmethod
    def fault_in(data: Bytes, unneeded: threading.Event) -> None:
        """Allocates all the pages of `data` now, where the system can. No byte changes.

        `data` is a part of an arena's data that begins on a page boundary. Setting `unneeded` stops the work early.
        """
        for start in range(0, len(data), _BYTES_FAULTED_AT_ONCE):
            if unneeded.is_set():
                return
            part = data[start : start + _BYTES_FAULTED_AT_ONCE]
            if _libc.madvise(part.ctypes.data, len(part), _MADV_POPULATE_WRITE) != 0:
                return

    @property
    def generation(self) -> int:
        """The number of the snapshot that the data holds or is being filled with. It is 0 before the first."""
        return int(self._header[_GENERATION_WORD])

    def next_generation(self) -> int:
        """Begins the next generation, and returns it.

        Call this before the data changes, so that a late writer cannot take the new data for its own.
        """
        self._header[_GENERATION_WORD] += 1
        return self.generation

    @property
    def recalled(self) -> int:
        """The last generation that the trainer took back from the sidecar, or 0."""
        return int(self._header[_RECALLED_WORD])

    def recall(self, generation: int) -> None:
        """Takes a snapshot back from the sidecar, which then stops writing it. The trainer writes it instead.

        This goes through the header and not the socket, so that the sidecar sees it even if its socket is full, or it
        wakes much later.
        """
        self._header[_RECALLED_WORD] = generation
