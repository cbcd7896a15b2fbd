"""What the machine allows: copying a state's bytes, and writing and reading them with nothing else to do."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import torch

_BLOCK = 8 << 20
_AT_ONCE = 4
_REPEATS = 3


def measure(tensors, url, options):
    """The samples of a contender that only moves raw bytes. With `options`, `url` is on S3."""
    sources = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors.values()]
    sizes = [len(source) for source in sources]
    memory = _aligned_memory(sum(sizes))
    if any(source.is_cuda for source in sources):
        torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)
    targets = torch.from_numpy(memory)[: sum(sizes)].split(sizes)
    copies = [_seconds(_copy, sources, targets) for _ in range(_REPEATS)]
    if options:
        return {"blocks": copies, "durable": [_seconds(_upload, url, options, memory)]}
    os.makedirs(url)
    path = f"{url}/raw"
    writes = []
    reads = []
    for _ in range(_REPEATS):
        writes.append(_seconds(_write, path, memory))
        reads.append(_seconds(_read, path, memory))
        os.remove(path)
        os.sync()
    return {"blocks": copies, "durable": writes, "load": reads}


def forget(folder):
    """Drops a checkpoint from the page cache. It has been synced."""
    for path in Path(folder).rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def _seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def _aligned_memory(size):
    """At least `size` bytes in whole pages, as direct I/O needs, already faulted in."""
    pages = (size + mmap.PAGESIZE - 1) // mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    memory.fill(0)
    return memory


def _copy(sources, targets):
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source, non_blocking=True)
    if any(source.is_cuda for source in sources):
        torch.cuda.synchronize()


def _for_each_block(memory, move):
    """Calls `move(block, offset)` for all of `memory`, a few blocks at once."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        offsets = range(0, len(memory), _BLOCK)
        moves = [pool.submit(move, memory[offset : offset + _BLOCK], offset) for offset in offsets]
        for pending in moves:
            pending.result()


def _write(path, memory):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, len(memory))  # Or the writes would take turns to extend it.
    _for_each_block(memory, lambda block, offset: os.pwritev(descriptor, [block], offset))
    os.fsync(descriptor)
    os.close(descriptor)


def _read(path, memory):
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    _for_each_block(memory, lambda block, offset: os.preadv(descriptor, [block], offset))
    os.close(descriptor)


def _upload(url, options, memory):
    files, path = fsspec.url_to_fs(url, **options)
    _for_each_block(memory, lambda block, offset: files.pipe_file(f"{path}/{offset}", block.tobytes()))
