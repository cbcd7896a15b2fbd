"""Reads and writes of local and network files through the page cache, with aiofiles."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator

import aiofiles

from streamckpt.format.codec.buffers import Bytes
from streamckpt.storage.base import Block
from streamckpt.storage.lookup_cache import past_cached_miss


async def read_range(path: str, start: int, stop: int, room: Bytes) -> Block:
    """Bytes [start, stop) of a file, or fewer where it ends earlier. They lie in `room`."""
    buffer = room[: stop - start].data
    async with aiofiles.open(path, "rb", opener=_open_past_cached_miss) as file:
        if start:
            await file.seek(start)
        count = await file.readinto(buffer)
    return buffer[:count]


def _open_past_cached_miss(path: str, flags: int) -> int:
    return past_cached_miss(path, lambda: os.open(path, flags))


async def write_file(path: str, blocks: AsyncIterator[Block]) -> None:
    """Writes the blocks into an existing, empty file, and makes it durable."""
    async with aiofiles.open(path, "r+b") as file:
        async for block in blocks:
            await file.write(block)
        await file.flush()
        await asyncio.to_thread(os.fsync, file.fileno())  # aiofiles has no fsync.
