"""Large reads and writes of a local disk that bypass the page cache, with O_DIRECT.

Filling that cache costs more processor time than encoding does. Direct I/O needs the address, the file offset and the
length to be whole pages. aiofiles has no say in those, so this module makes its own calls. Network and FUSE mounts
always keep their cache, since without it each call would wait for a round trip.
"""

from __future__ import annotations

import asyncio
import errno
import fcntl
import functools
import os
import threading
from collections.abc import AsyncIterator

import numpy as np

from streamckpt.format.codec.buffers import PAGE_SIZE, Bytes, aligned_buffer
from streamckpt.storage.base import Block
from streamckpt.storage.lookup_cache import past_cached_miss

LARGE_SIZE = 1 << 20  # A read or a block of this size is worth a direct call of its own.
_BUFFER_SIZE = 4 << 20  # Other blocks are gathered into writes of this size.


def _to_page_boundary(position: int) -> int:
    """The number of bytes from an address or an offset up to the next multiple of the page size, or 0 at one."""
    return -position % PAGE_SIZE


def is_on_disk(file: int | str) -> bool:
    """Whether a file, given by its descriptor or path, lies on a block device, and not on a network or other mount."""
    return _is_block_device(os.stat(file).st_dev)


@functools.cache
def _is_block_device(device: int) -> bool:
    return os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")


def _start_direct(descriptor: int) -> bool:
    """Switches a file to direct I/O if it lies on a disk that allows that, and returns whether it did."""
    if not hasattr(os, "O_DIRECT") or not is_on_disk(descriptor):
        return False
    return _set_flags(descriptor, os.O_DIRECT)


def _stop_direct(descriptor: int) -> None:
    """Switches a file back to the page cache."""
    if hasattr(os, "O_DIRECT"):
        _set_flags(descriptor, 0)


def _set_flags(descriptor: int, flags: int) -> bool:
    """Sets a file's status flags. Returns False if its file system does not support them."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


async def read_range(path: str, start: int, stop: int, room: Bytes) -> Block | None:
    """Bytes [start, stop) of a file, or fewer where it ends earlier. None if they cannot be read past the cache.

    They lie in `room`, which is as `ReadBuffers.lend` gives it.
    """
    return await asyncio.to_thread(past_cached_miss, path, lambda: _read_pages(path, start, stop, room))


def _read_pages(path: str, start: int, stop: int, room: Bytes) -> Block | None:
    """Reads the whole pages around the range into `room`, in one call."""
    with open(path, "rb", buffering=0) as file:
        if not _start_direct(file.fileno()):
            return None
        page_start = start - start % PAGE_SIZE
        stop = min(stop, os.fstat(file.fileno()).st_size)
        length = max(stop - page_start, 0)
        buffer = room[: length + _to_page_boundary(stop)]
        try:
            count = os.preadv(file.fileno(), [buffer.data], page_start)
        except OSError as error:
            if error.errno == errno.EINVAL:  # The disk wants another alignment.
                return None
            raise
    if count < length:
        return None
    return buffer[start - page_start : length].data


async def write_file(path: str, blocks: AsyncIterator[Block]) -> None:
    """Writes the blocks into an existing, empty file on a disk, and makes it durable."""
    file = await asyncio.to_thread(Appender, path)
    try:
        async for block in blocks:
            await asyncio.to_thread(file.write, block)
        await asyncio.to_thread(file.sync)
    finally:
        await asyncio.to_thread(file.close)


class Appender:
    """A writer of one existing, empty file, which takes blocks of any size and writes whole pages where it can.

    Its methods block, and may be called from any thread.
    """

    def __init__(self, path: str) -> None:
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()  # A cancelled caller may close the file while its last write is still running.
        self._buffer = aligned_buffer(_BUFFER_SIZE)
        self._buffered = 0  # The number of bytes at the start of the buffer that are still to be written.
        self._direct: bool | None = None  # Whether the file uses direct I/O. None until there is much to write.

    def write(self, block: Block) -> None:
        """Appends a block, whose memory the caller may then reuse."""
        data = np.frombuffer(block, np.uint8)
        with self._lock:
            if self._direct is False:
                self._flush(data)
                return
            if len(data) >= LARGE_SIZE and self._lines_up(data):
                data = self._write_without_copy(data)
            while len(data):
                data = self._buffer_some(data, _BUFFER_SIZE - self._buffered)
                if self._buffered == _BUFFER_SIZE:
                    self._flush()

    def sync(self) -> None:
        """Writes what is still buffered, and makes the file durable. It comes after the last write."""
        with self._lock:
            # The tail is not a whole page, so it goes through the cache.
            if self._direct:
                _stop_direct(self._file.fileno())
            self._direct = False
            self._flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        """Closes the file, without writing what is still buffered."""
        with self._lock:
            self._file.close()

    def _lines_up(self, data: Bytes) -> bool:
        """Whether the data's page boundaries in memory will be page boundaries in the file, as an arena's are."""
        # All that is written so far is whole pages, so `_buffered` tells where in a page the data will begin.
        return data.ctypes.data % PAGE_SIZE == self._buffered % PAGE_SIZE

    def _write_without_copy(self, data: Bytes) -> Bytes:
        """Fills up the buffer's last page, writes the data's whole pages from where they lie, and returns the rest."""
        data = self._buffer_some(data, _to_page_boundary(self._buffered))
        pages_end = len(data) - len(data) % PAGE_SIZE
        self._flush(data[:pages_end])
        return data[pages_end:]

    def _buffer_some(self, data: Bytes, most: int) -> Bytes:
        """Copies up to `most` bytes of the data into the buffer, and returns the rest."""
        taken = data[:most]
        end = self._buffered + len(taken)
        np.copyto(self._buffer[self._buffered : end], taken)
        self._buffered = end
        return data[most:]

    def _flush(self, extra: Bytes | None = None) -> None:
        """Writes the buffer's bytes and then `extra`, in one call if the kernel takes them all."""
        if self._direct is None:
            self._direct = _start_direct(self._file.fileno())
        parts = [self._buffer[: self._buffered]]
        self._buffered = 0
        if extra is not None:
            parts.append(extra)
        self._write_all(parts)

    def _write_all(self, parts: list[Bytes]) -> None:
        parts = [part for part in parts if len(part)]
        while parts:
            try:
                count = os.writev(self._file.fileno(), [part.data for part in parts])
            except OSError as error:
                if not self._direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                # The disk wants another alignment, a write was cut short, or the kernel cannot lend it this memory.
                _stop_direct(self._file.fileno())
                self._direct = False
            else:
                parts = _remaining(parts, count)


def _remaining(parts: list[Bytes], written: int) -> list[Bytes]:
    """What is left of the parts once their first `written` bytes are gone."""
    remaining = []
    for part in parts:
        if written < len(part):
            remaining.append(part[written:])
        written = max(written - len(part), 0)
    return remaining
