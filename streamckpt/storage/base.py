"""The `Storage` class, which is both the interface that the engine calls and the base class of every backend."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import logging
import random
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from streamckpt.base.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CheckpointTimeoutError,
    UsageError,
)
from streamckpt.base.text import printable
from streamckpt.storage.deadline import Activity, is_expired_deadline
from streamckpt.storage.failures import may_be_transient, public_error
from streamckpt.storage.masking import Secrets, redact
from streamckpt.storage.settings import StorageSettings

T = TypeVar("T")

Block = bytes | memoryview
# Gives a file's blocks from its start. It is called again when the file has to start over.
BlockSource = Callable[[], AsyncGenerator[Block, None]]
# Says whether a file may be replaced. It may read that file to decide.
ReplaceCheck = Callable[[], Awaitable[bool]]

# How long a request is retried if storage has never answered, which is more likely a mistyped URL than an outage.
FIRST_CONTACT_SECONDS = 3.0
_REPORTED_OUTAGE_SECONDS = 30.0  # An outage is logged each time that it has lasted this much longer.
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 8.0
_PACED_BYTES = 256 << 10  # Under a limit on bandwidth, blocks go out in portions of this size.
_COPIED_BYTES = 16 << 20  # A file that is moved by copying is read in blocks of this size.

log = logging.getLogger("streamckpt")


class Upload(NamedTuple):
    """An upload in parts that was begun, and has been neither completed nor aborted."""

    key: str  # The file that it would become.
    id: str  # The backend's name for it.


class Storage(ABC):
    """The files below one URL.

    A file is named by its key, which is relative to the URL, uses `/`, and is never a pattern. Callers use the public
    methods, which add deadlines, retries and error messages without credentials to those of the backend.

    A backend must write `_read`, `_put`, `_stream`, `_list` and `_delete`. Where its store can do better than the
    default, it also replaces those under "What a backend may override". All of a backend's methods keep these rules:

    - They run on one event loop, many at a time, so a blocking call goes through `asyncio.to_thread`.
    - They raise built-in errors: `FileNotFoundError`, `FileExistsError`, `PermissionError`, or another `OSError`.
      A `CheckpointError` reaches the caller as it is, with no retry.
    - They are safe to repeat after an error, even if the first try took effect, and to cancel at any `await`.
    - One that moves data for long calls `self._activity.note()` as it goes, or it times out. Taking a block in
      `_stream` counts by itself.
    - A public method that a backend overrides gets no retries unless it goes through `_request`.
    """

    uploads_in_parts = False  # Whether one file alone can keep all of `in_flight.writes` busy.
    replaces_atomically = False  # Whether a `stream` that fails keeps the file that it was to replace.
    keeps_deleted_files = False  # Whether a deletion has been seen to leave an old version, which still takes space.
    _ACCESS_REMEDY = "Check the credentials and storage_options, and that they allow this."

    def __init__(self, url: str, options: Mapping[str, Any], settings: StorageSettings) -> None:
        self.url = _without_trailing_slash(url)
        self.timeout = settings.timeout
        self.in_flight = settings.in_flight
        self._has_neighbours = settings.has_neighbours
        self._pace = settings.pace
        self._options = dict(options)
        self._secrets = Secrets(url, options)
        self._activity = Activity(settings.timeout)
        self._has_answered = False
        self._outage_reported_at = 0.0

    # What callers use.

    def url_of(self, key: str) -> str:
        """The full URL or path of a key. It may hold credentials, so messages use `show`."""
        if not key:
            return self.url
        return f"{self.url.removesuffix('/')}/{key}"

    def show(self, key: str = "") -> str:
        """The full URL of a key for messages, without credentials or control characters."""
        root = redact(self.url)
        if not key:
            return root
        return f"{root.removesuffix('/')}/{printable(key)}"

    async def read(self, key: str, start: int, stop: int) -> bytes:
        """Bytes [start, stop) of a file, or fewer where it ends earlier. The key may begin with `../`."""
        return bytes(await self.read_block(key, start, stop))

    async def read_block(self, key: str, start: int, stop: int) -> Block:
        """The same as `read`, without the copy into `bytes`."""
        if stop <= start:
            return b""
        block = await self._request("read", key, lambda: self._read(key, start, stop))
        self._activity.note()
        return block

    async def size(self, key: str) -> int | None:
        """The length of a file, or None if there is no such file. The key "" asks whether the URL itself is one."""
        try:
            return await self._request("read", key, lambda: self._size(key))
        except CheckpointNotFoundError:
            return None

    async def put(self, key: str, data: bytes, *, exclusive: bool = False) -> None:
        """Writes a small file durably and all at once.

        With `exclusive`, it raises `CheckpointExistsError` if the file exists. The data must then be unique to this
        writer, since finding a file with the same data counts as success.
        """
        try:
            await self._request("write", key, lambda: self._put(key, data, exclusive))
        except CheckpointExistsError:
            # The file may be from our own first try, if that took effect and only its reply was lost.
            existing = await self.read(key, 0, len(data) + 1)
            if existing != data:
                raise

    async def replace(self, key: str, data: bytes, allowed: ReplaceCheck) -> None:
        """Replaces a small file if `allowed`, which may read it, says so.

        This is a compare-and-swap on the backends that have one. Those raise `CheckpointExistsError` if another writer
        has replaced the file since `allowed` was called, however long ago that was.
        """
        await self._request("write", key, lambda: self._replace(key, data, allowed))

    async def stream(self, key: str, source: BlockSource) -> None:
        """Writes a large file durably. A failure leaves no part of it behind, if storage still answers."""

        async def write_from_the_start() -> None:
            async with contextlib.aclosing(source()) as blocks:
                await self._stream(key, self._paced(blocks))

        await self._request("write", key, write_from_the_start)

    async def list(self, folder: str = "") -> builtins.list[str]:
        """The sorted names of the files and folders in a folder, never from a cache. A missing folder is empty."""
        return sorted(await self._request("list", folder, lambda: self._list(folder)))

    async def delete(self, key: str, *, durably: bool = False) -> None:
        """Removes a file, if it is there, and the folders below the root that this leaves empty.

        With `durably`, a power cut after it has returned cannot bring the file back.
        """
        with contextlib.suppress(CheckpointNotFoundError):
            await self._request("delete", key, lambda: self._delete(key))
        if durably:
            await self._request("delete", key, lambda: self._sync_removal(key))

    # What a backend must write.

    @abstractmethod
    async def _read(self, key: str, start: int, stop: int) -> Block:
        """Returns bytes [start, stop) of a file, and raises `FileNotFoundError` if there is no such file.

        The range is not empty. What lies past the end of the file is left out, even if that is all of it. The key may
        begin with `../`, when the URL is one step's folder and that step refers to the files of another.
        """

    @abstractmethod
    async def _put(self, key: str, data: bytes, exclusive: bool) -> None:
        """Creates or replaces a small file, and any folders above it, and returns once that is durable.

        A reader must see all of the new file or none of it, since writing meta.json is the commit. With `exclusive`, it
        raises `FileExistsError` if the file exists, and of several racing writers only one may succeed.
        """

    @abstractmethod
    async def _stream(self, key: str, blocks: AsyncIterator[Block]) -> None:
        """Creates or replaces a large file, and any folders above it, and returns once that is durable.

        It must be done with a block, or have copied it, before it asks for the next, and must hold only a bounded
        amount in memory. If it fails or is cancelled, or `blocks` raises, it must leave no part of the file behind.
        """

    @abstractmethod
    async def _list(self, folder: str) -> set[str]:
        """Returns the bare names of the files and folders directly in a folder. The folder "" is the root.

        It must show what other processes have written, so it may use no cache. A missing folder is empty, but a missing
        bucket raises `FileNotFoundError`.
        """

    @abstractmethod
    async def _delete(self, key: str) -> None:
        """Removes a file, and the folders below the root that this leaves empty.

        For a file that is not there, it may either return or raise `FileNotFoundError`.
        """

    # What a backend may override.

    async def _replace(self, key: str, data: bytes, allowed: ReplaceCheck) -> None:
        """Replaces a small file if `allowed`, and raises `FileExistsError` if it has changed since before that call.

        This default is for a store with no conditional write, and cannot tell that the file has changed.
        """
        if await allowed():
            await self._put(key, data, exclusive=False)

    async def _size(self, key: str) -> int | None:
        """Returns the length of a file, or None for a folder. This default looks for the end with small reads."""
        least = 0
        beyond = 0
        try:
            while await self._read(key, beyond, beyond + 1):
                least = beyond + 1
                beyond = 2 * least
            while least < beyond:
                middle = (least + beyond) // 2
                if await self._read(key, middle, middle + 1):
                    least = middle + 1
                else:
                    beyond = middle
        except IsADirectoryError:
            return None
        return least

    async def _sync_removal(self, key: str) -> None:  # noqa: B027
        """Makes a deletion durable, on a store that could bring the file back after a power cut."""

    def _is_transient(self, error: Exception) -> bool:
        """Whether a request that failed with this error is worth another try."""
        return may_be_transient(error)

    async def move(self, key: str, new_key: str) -> None:
        """Gives a file another name. This default, for a store with no rename, copies it."""

        async def blocks() -> AsyncGenerator[Block, None]:
            start = 0
            while block := await self.read_block(key, start, start + _COPIED_BYTES):
                yield block
                if len(block) < _COPIED_BYTES:
                    return
                start += len(block)

        await self.stream(new_key, blocks)
        await self.delete(key)

    async def portable_options(self) -> dict[str, Any]:
        """The options with which the sidecar, in another environment and working folder, reaches the same storage."""
        return self._options

    async def is_linked(self, folder: str) -> bool:
        """Whether a symbolic link leads to that folder, so that its files may be another run's."""
        return False

    async def visibility_delay(self) -> float:
        """For how many seconds a file that another host has written may still seem to be missing here."""
        return 0.0

    async def purge(self, prefix: str) -> None:  # noqa: B027
        """Frees the old versions of the deleted files whose keys begin with `prefix`, if `keeps_deleted_files`."""

    async def uploads(self) -> builtins.list[Upload]:
        """The uploads that were begun and never ended, on a store that keeps them outside its listings."""
        return []

    async def abort(self, upload: Upload) -> None:  # noqa: B027
        """Drops one of `uploads`, if it is still there."""

    async def close(self) -> None:  # noqa: B027
        """Releases the backend's connections."""

    # What all backends share.

    async def _request(self, verb: str, key: str, call: Callable[[], Awaitable[T]]) -> T:
        """Awaits `call()` under the deadline, and again with backoff after each transient error.

        When it gives up, it raises a `CheckpointError` that begins "Could not <verb> <the key's URL>".
        """
        failed_at = None
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                async with self._activity.deadline():
                    result = await call()
                self._has_answered = True
                return result
            except CheckpointError:
                raise
            except Exception as error:
                if failed_at is None:
                    failed_at = time.monotonic()
                seconds_left = failed_at + self._retry_seconds() - time.monotonic()
                timed_out = is_expired_deadline(error)
                if timed_out or not self._is_transient(error) or seconds_left <= 0:
                    # In a variable, the cause would form a cycle with this frame, and keep the request's buffers.
                    raise self._explain(verb, key, error, timed_out=timed_out) from self._if_safe_to_show(error)
                self._log_retry(verb, key, error, failed_at)
            # The global generator is part of the user's state, so the jitter must not draw from it.
            jitter = random.SystemRandom().uniform(0.5, 1)
            await asyncio.sleep(min(pause * jitter, seconds_left))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    def _retry_seconds(self) -> float:
        """For how long a request is retried, from its first failure."""
        if self._has_answered:
            return self.timeout / 2
        return min(FIRST_CONTACT_SECONDS, self.timeout / 2)

    def _log_retry(self, verb: str, key: str, error: Exception, failed_at: float) -> None:
        """Logs a retry. Now and then in a long outage that is a warning, so that the wait is not a silent one."""
        now = time.monotonic()
        level = logging.DEBUG
        if now - max(failed_at, self._outage_reported_at) > _REPORTED_OUTAGE_SECONDS:
            self._outage_reported_at = now
            level = logging.WARNING
        log.log(
            level, "trying for %.0f s now to %s %s: %s", now - failed_at, verb, self.show(key), self._describe(error)
        )

    def _explain(self, verb: str, key: str, error: Exception, *, timed_out: bool) -> CheckpointError:
        """The error that the user gets for a request that has failed for good."""
        path = self.show(key)
        failed = f"Could not {verb} {path}"
        if timed_out:
            return CheckpointTimeoutError(f"{failed}: no answer in {self.timeout:g} s.", remedy="Check the storage.")
        if isinstance(error, RuntimeError) and "shutdown" in str(error):  # A thread pool has refused the work.
            return UsageError(
                f"{failed}: the interpreter is shutting down.", remedy="Save before the main thread ends."
            )
        reason = f"{failed} ({self._describe(error)})."
        return public_error(error, reason=reason, path=path, access_remedy=self._ACCESS_REMEDY)

    def _if_safe_to_show(self, error: Exception) -> Exception | None:
        """The error, or None if it holds a credential. Tracebacks print an error's cause."""
        return None if self._secrets.appear_in(error) else error

    def _describe(self, error: Exception) -> str:
        """A backend's error as text that is safe to show."""
        return printable(self._secrets.mask(f"{type(error).__name__}: {error}"))

    async def _paced(self, blocks: AsyncIterator[Block]) -> AsyncIterator[Block]:
        """Passes the blocks on within the limit on bandwidth, and counts each one that is taken as progress."""
        async for block in blocks:
            portion_size = _PACED_BYTES if self._pace else max(len(block), 1)
            for start in range(0, len(block), portion_size):
                portion = block[start : start + portion_size]
                if self._pace:
                    with self._activity.paused():
                        await self._pace(len(portion))
                self._activity.note()
                yield portion


def _without_trailing_slash(url: str) -> str:
    """The URL without slashes at its end, unless it is a root such as "/" or "memory://"."""
    if url.endswith("://"):
        return url
    return url.rstrip("/") or "/"
