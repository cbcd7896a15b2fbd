"""The backend for local and network file systems.

A file is written under a temporary name, synced, and only then given its final name. So it is never seen half-written,
even after a power cut.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import re
import secrets
import stat
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import aiofiles.os
import numpy as np

from streamckpt.storage import buffered_io, direct_io
from streamckpt.storage.base import Block, ReplaceCheck, Storage
from streamckpt.storage.lookup_cache import cached_miss_seconds, past_cached_miss
from streamckpt.storage.read_buffers import ReadBuffers
from streamckpt.storage.settings import StorageSettings

# This backend's one option. With it, the sidecar gives files the permissions that the trainer would have given them.
UMASK_OPTION = "trainer_umask"

_FILE_MODE = 0o666
_FOLDER_MODE = 0o777
_CREATE_TRIES = 3  # A new file's folder may be removed just before the file is made.
_TRANSIENT_CODES = (errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT)
# The ways in which a file system says that it has no hard links, or cannot sync a folder.
_UNSUPPORTED_CODES = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)
_TEMPORARY_NAME = re.compile(r"\.(?P<final_name>.+)\.[0-9a-f]{8}\.tmp")


def _temporary_path(path: str) -> str:
    """A new, hidden name beside `path`, from which `final_name` can tell what the file is to become."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{secrets.token_hex(4)}.tmp")


def final_name(name: str) -> str:
    """The name that a temporary file was to get. Any other name stays as it is."""
    match = _TEMPORARY_NAME.fullmatch(name)
    return match["final_name"] if match else name


class LocalStorage(Storage):
    """The files below a folder of a local or network file system."""

    replaces_atomically = True
    _ACCESS_REMEDY = "Check the folder's permissions, or choose another."

    def __init__(self, url: str, options: Mapping[str, Any], settings: StorageSettings) -> None:
        super().__init__(url, options, settings)
        self._read_buffers = ReadBuffers()

    async def _read(self, key: str, start: int, stop: int) -> Block:
        path = self.url_of(key)
        if stop - start < direct_io.LARGE_SIZE:
            return await buffered_io.read_range(path, start, stop, np.empty(stop - start, np.uint8))
        room = self._read_buffers.lend(stop - start)
        # Ranks that read the same bytes gain more from sharing the page cache than from bypassing it.
        if not self._has_neighbours:
            block = await direct_io.read_range(path, start, stop, room)
            if block is not None:
                return block
        return await buffered_io.read_range(path, start, stop, room)

    async def _put(self, key: str, data: bytes, exclusive: bool) -> None:
        async with self._temporary_file(key, _one_block(data)) as temporary:
            await asyncio.to_thread(_publish, temporary, self.url_of(key), exclusive=exclusive)

    async def _stream(self, key: str, blocks: AsyncIterator[Block]) -> None:
        async with self._temporary_file(key, blocks, is_data=True) as temporary:
            await asyncio.to_thread(_publish, temporary, self.url_of(key), exclusive=False)

    async def _replace(self, key: str, data: bytes, allowed: ReplaceCheck) -> None:
        """A compare-and-swap without a lock: each writer removes the others' temporary files, and then asks `allowed`.

        So by the time that a later writer asks, an earlier one has either renamed its file or has none left to rename.
        """
        async with self._temporary_file(key, _one_block(data)) as temporary:
            await asyncio.to_thread(_remove_rival_temporaries, temporary)
            if not await allowed():
                return
            try:
                await asyncio.to_thread(_publish, temporary, self.url_of(key), exclusive=False)
            except FileNotFoundError:
                raise FileExistsError("another writer is replacing it") from None

    @contextlib.asynccontextmanager
    async def _temporary_file(
        self, key: str, blocks: AsyncIterator[Block], *, is_data: bool = False
    ) -> AsyncIterator[str]:
        """Writes and syncs the blocks under a temporary name, yields that path, and then removes it if it is left.

        A file that `is_data` may be large, and so is written past the page cache where that pays.
        """
        temporary = _temporary_path(self.url_of(key))
        umask = self._options.get(UMASK_OPTION)
        try:
            await asyncio.to_thread(_create_file, temporary, root=self.url, umask=umask)
            if is_data and await asyncio.to_thread(direct_io.is_on_disk, temporary):
                await direct_io.write_file(temporary, blocks)
            else:
                await buffered_io.write_file(temporary, blocks)
            yield temporary
        finally:
            with contextlib.suppress(OSError):
                await aiofiles.os.remove(temporary)

    async def _list(self, folder: str) -> set[str]:
        path = self.url_of(folder)
        try:
            return set(await asyncio.to_thread(past_cached_miss, path, lambda: os.listdir(path)))
        except FileNotFoundError:
            return set()
        except NotADirectoryError:
            if not folder:  # The run itself is a file, which must not pass for an empty run.
                raise
            return set()

    async def _delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await aiofiles.os.remove(self.url_of(key))
        folder = os.path.dirname(key)
        with contextlib.suppress(OSError):  # The first folder that is not empty ends this.
            while folder:
                await aiofiles.os.rmdir(self.url_of(folder))
                folder = os.path.dirname(folder)

    async def _sync_removal(self, key: str) -> None:
        # The file's folders may have gone with it, so this syncs the nearest one that is left.
        folder = os.path.dirname(key)
        while folder and not os.path.isdir(self.url_of(folder)):
            folder = os.path.dirname(folder)
        await asyncio.to_thread(_sync_folder, self.url_of(folder))

    async def move(self, key: str, new_key: str) -> None:
        def rename() -> None:
            os.makedirs(os.path.dirname(self.url_of(new_key)), exist_ok=True)
            _publish(self.url_of(key), self.url_of(new_key), exclusive=False)

        await self._request("write", new_key, lambda: asyncio.to_thread(rename))
        await self.delete(key)  # The file has gone, but this also removes the folders that it left empty.

    def _is_transient(self, error: Exception) -> bool:
        return isinstance(error, OSError) and error.errno in _TRANSIENT_CODES

    async def portable_options(self) -> dict[str, Any]:
        # os.umask() can read the mask only by changing it, which would affect the files of other threads.
        status = Path("/proc/self/status").read_bytes()
        match = re.search(rb"Umask:\s*([0-7]+)", status)
        if match is None:
            return {}
        return {UMASK_OPTION: int(match[1], 8)}

    async def is_linked(self, folder: str) -> bool:
        path = self.url_of(folder)
        real_path = await asyncio.to_thread(os.path.realpath, path)
        return real_path != path

    async def visibility_delay(self) -> float:
        return await asyncio.to_thread(cached_miss_seconds, self.url)


async def _one_block(data: bytes) -> AsyncIterator[Block]:
    yield data


def _create_file(path: str, *, root: str, umask: int | None) -> None:
    """Creates an empty file and the folders above it."""
    tries_left = _CREATE_TRIES
    while True:
        try:
            _make_folder(os.path.dirname(path), root, umask)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _masked(_FILE_MODE, umask))
            os.close(descriptor)
            _restore_permissions(path, _FILE_MODE, umask)
        except FileNotFoundError:  # Whoever deletes the last file of a folder removes the folder too.
            tries_left -= 1
            if tries_left == 0:
                raise
        else:
            return


def _make_folder(folder: str, root: str, umask: int | None) -> None:
    """Makes a folder and those above it, durably.

    Inside the run, even an existing folder has its parent synced: another rank may have made it and not yet done that.
    """
    is_inside_run = len(folder) > len(root)
    if not is_inside_run and os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    _make_folder(parent, root, umask)
    with contextlib.suppress(FileExistsError):  # If it is a file, the next call that uses it says so.
        os.mkdir(folder, _masked(_FOLDER_MODE, umask))
        _restore_permissions(folder, _FOLDER_MODE, umask)
    _sync_folder(parent)


def _masked(mode: int, umask: int | None) -> int:
    """The mode without the bits of the trainer's umask, if that is given."""
    return mode & ~(umask or 0)


def _restore_permissions(path: str, mode: int, umask: int | None) -> None:
    """Gives back the permissions that this process's own umask took, and the trainer's would not have."""
    if umask is None:
        return
    present = stat.S_IMODE(os.stat(path).st_mode)
    lacking = _masked(mode, umask) & ~present
    if lacking:
        with contextlib.suppress(OSError):  # Some mounts have no modes.
            os.chmod(path, present | lacking)


def _remove_rival_temporaries(temporary: str) -> None:
    """Removes the other temporary files that are to get the same name as this one."""
    folder, own_name = os.path.split(temporary)
    target = final_name(own_name)
    for name in os.listdir(folder):
        if final_name(name) == target and name not in (own_name, target):
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(folder, name))


def _publish(temporary: str, path: str, *, exclusive: bool) -> None:
    """Gives a temporary file its final name, atomically and durably."""
    if exclusive:
        _link_exclusively(temporary, path)
    else:
        os.replace(temporary, path)
    _sync_folder(os.path.dirname(path))


def _link_exclusively(temporary: str, path: str) -> None:
    """Raises `FileExistsError` if `path` exists. A hard link does that atomically, where a rename would replace it."""
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_CODES:
            raise
        # Without hard links, the write stays atomic, but two racing writers may both pass this check.
        if os.path.exists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
        os.replace(temporary, path)


def _sync_folder(folder: str) -> None:
    """Makes the names in a folder durable, where the file system supports that."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_CODES:
            raise
    finally:
        os.close(descriptor)
