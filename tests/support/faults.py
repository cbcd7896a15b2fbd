"""Stalling, failing and watching the calls that reach local storage."""

import asyncio
import contextlib
import errno
import itertools
import os
import signal
import threading
from unittest import mock

from streamckpt.storage import Storage
from streamckpt.storage.local import LocalStorage


@contextlib.contextmanager
def intercept(hook):
    """Calls `hook(call, key, *arguments)`, off the event loop, before each read, put, stream, list and delete."""

    def wrap(call, real):
        async def method(self, key, *arguments):
            await asyncio.to_thread(hook, "put" if call == "replace" else call, key, *arguments)
            return await real(self, key, *arguments)

        return method

    with contextlib.ExitStack() as stack:
        for call in ("read", "put", "replace", "stream", "list", "delete"):
            stack.enter_context(
                mock.patch.object(LocalStorage, f"_{call}", wrap(call, getattr(LocalStorage, f"_{call}")))
            )
        yield


@contextlib.contextmanager
def stalled_writer():
    """No byte of an arena is encoded until the event is set."""
    go = threading.Event()
    with intercept(lambda call, *_: call == "stream" and go.wait(60)):
        try:
            yield go
        finally:
            go.set()


def killed_at(number, counts=lambda call: True):
    """The process gets SIGKILL just before that storage call."""
    calls = itertools.count()
    return intercept(lambda call, *_: counts(call) and next(calls) == number and os.kill(os.getpid(), signal.SIGKILL))


def disk_full(when=lambda key: key.endswith(".data")):
    def hook(call, key, *_):
        if call in ("put", "stream") and when(key):
            raise OSError(errno.ENOSPC, "No space left on device")

    return intercept(hook)


@contextlib.contextmanager
def data_reads():
    """The sizes of the reads from data files, on any storage."""
    sizes, read = [], Storage.read_block

    async def counted(self, key, start, stop):
        sizes.extend([stop - start] * key.endswith(".data"))
        return await read(self, key, start, stop)

    with mock.patch.object(Storage, "read_block", counted):
        yield sizes


def flip(path, offset, bit=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= bit
    path.write_bytes(data)
