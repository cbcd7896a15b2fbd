"""Local and network file systems. A file is written under a temporary name, synced, and then given its own."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import secrets
from collections.abc import AsyncIterator

import aiofiles
import aiofiles.os

from .base import Block, Storage

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)


class LocalStorage(Storage):
    _ACCESS_ADVICE = "Check the folder's permissions, or choose another."

    def _is_passing(self, error: Exception) -> bool:
        return isinstance(error, OSError) and error.errno in (errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT)

    async def _read(self, key: str, start: int, stop: int) -> bytes:
        return await asyncio.to_thread(_read_range, self.url_of(key), start, stop)

    async def _put(self, key: str, data: bytes, exclusive: bool) -> None:
        async def blocks() -> AsyncIterator[Block]:
            yield data

        await self._stream(key, blocks(), exclusive)

    async def _stream(self, key: str, blocks: AsyncIterator[Block], exclusive: bool = False) -> None:
        path = self.url_of(key)
        folder, name = os.path.split(path)
        temporary = os.path.join(folder, f".{name}.{secrets.token_hex(4)}.tmp")
        await asyncio.to_thread(_make_folder, folder, self.url)
        try:
            async with aiofiles.open(temporary, "xb") as file:
                async for block in blocks:
                    await file.write(block)
                await file.flush()
                await asyncio.to_thread(os.fsync, file.fileno())
            await asyncio.to_thread(_publish, temporary, path, exclusive)
        finally:
            with contextlib.suppress(OSError):
                await aiofiles.os.remove(temporary)

    async def _list(self, folder: str) -> set[str]:
        try:
            return set(await aiofiles.os.listdir(self.url_of(folder)))
        except FileNotFoundError:
            return set()

    async def _delete(self, key: str) -> None:
        await aiofiles.os.remove(self.url_of(key))
        if folder := os.path.dirname(key):
            with contextlib.suppress(OSError):
                await aiofiles.os.rmdir(self.url_of(folder))


def _read_range(path: str, start: int, stop: int) -> bytes:
    # One trip to a thread, where aiofiles would make four.
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(stop - start)


def _make_folder(folder: str, root: str) -> None:
    parent = os.path.dirname(folder)
    if not os.path.isdir(folder) or len(folder) > len(root):
        _make_folder(parent, root)
        with contextlib.suppress(FileExistsError):  # If it is a file, the next call says so.
            os.mkdir(folder)
        # Also when another rank made it: that rank may not have synced it yet.
        _sync_folder(parent)


def _publish(temporary: str, path: str, exclusive: bool) -> None:
    if exclusive:
        try:
            os.link(temporary, path)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            if os.path.exists(path):  # Without hard links, this is as exclusive as an atomic write gets.
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
            os.replace(temporary, path)
    else:
        os.replace(temporary, path)
    _sync_folder(os.path.dirname(path))


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
