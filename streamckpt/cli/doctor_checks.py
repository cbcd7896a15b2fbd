"""The doctor's checks that need no torch: storage, the codec, host memory and the sidecar.

A check returns a `Finding`, or raises a `CheckpointError` if it fails.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import AsyncGenerator
from typing import Literal, NamedTuple

from streamckpt.base.errors import CheckpointError, CheckpointExistsError, StorageError
from streamckpt.base.text import name_size
from streamckpt.engine.host import memory
from streamckpt.engine.host.arena import Arena
from streamckpt.engine.host.runtime import Runtime, map_concurrently
from streamckpt.engine.run.probe import Probe, new_token, probe_key
from streamckpt.format.codec import kernel
from streamckpt.sidecar.client import SidecarClient
from streamckpt.sidecar.launch import DAEMON_VARIABLE, address_of
from streamckpt.storage import Storage

_BLOCK_BYTES = 8 << 20  # The throughput is measured in writes and reads of this size.
_TRIAL_ARENA_BYTES = 1 << 20
_LEAST_LIKELY_STATE_BYTES = 10_000  # A smaller --state-size, such as 7B, was meant as billions of parameters.
_BYTES_PER_PARAMETER = 12  # A float32 weight and AdamW's two moments.


class Finding(NamedTuple):
    """The outcome of one check. `--json` prints these fields."""

    status: Literal["ok", "warning", "skipped", "failed"]
    detail: str

    @property
    def failed(self) -> bool:
        return self.status == "failed"


async def check_access(storage: Storage) -> Finding:
    """Tries each kind of request that a job makes. A job can run without some of them, which gives a warning."""
    token = new_token()
    key = probe_key(token)
    probe = Probe(storage, token)
    try:
        await probe.lead()  # This writes a file at `key`, and waits until it is listed.
        has_exclusive_create = await _refuses_to_replace(storage, key)
    finally:
        await probe.remove()

    concerns = []
    if not has_exclusive_create:
        concerns.append("it has no exclusive create, so two jobs that start at once may not notice each other")
    if key in await storage.list():
        concerns.append("it does not let files be deleted, so old checkpoints would stay")
    if storage.keeps_deleted_files:
        concerns.append(
            "the bucket is versioned, so deleting old checkpoints frees no space "
            "unless a lifecycle rule expires noncurrent versions"
        )
    try:
        await storage.uploads()
    except CheckpointError:
        concerns.append("it does not list unfinished uploads, so those of killed jobs would stay")
    if concerns:
        return Finding("warning", "; ".join(concerns))
    return Finding("ok", "write, exclusive create, list and delete")


async def _refuses_to_replace(storage: Storage, existing_key: str) -> bool:
    try:
        await storage.put(existing_key, b"second", exclusive=True)
    except CheckpointExistsError:
        return True
    return False


async def check_throughput(storage: Storage, size: int) -> Finding:
    """Writes a file of `size` random bytes, reads it back, and deletes it."""
    key = probe_key(new_token())
    noise = os.urandom(min(size, _BLOCK_BYTES))
    block_starts = range(0, size, _BLOCK_BYTES)

    def block_at(start: int) -> bytes:
        """All blocks are the same, but the last may be shorter."""
        return noise[: size - start]

    async def blocks() -> AsyncGenerator[bytes, None]:
        for start in block_starts:
            yield block_at(start)

    async def read_back(start: int) -> None:
        if await storage.read(key, start, start + _BLOCK_BYTES) != block_at(start):
            raise StorageError(f"{storage.show()} gave back other bytes than were written.")

    began_at = time.perf_counter()
    try:
        await storage.stream(key, blocks)
        written_at = time.perf_counter()
        await map_concurrently(read_back, block_starts, storage.in_flight.reads)
        read_at = time.perf_counter()
    finally:
        with contextlib.suppress(CheckpointError):
            await storage.delete(key)

    write_rate = size / (written_at - began_at)
    read_rate = size / (read_at - written_at)
    return Finding(
        "ok",
        f"{name_size(size)} written durably at {name_size(write_rate)}/s, "
        f"and read back at {name_size(read_rate)}/s, perhaps from a cache",
    )


def check_codec() -> Finding:
    """Says which build of the C kernel is in use."""
    if kernel.in_use is None:
        return Finding(
            "warning",
            "no C kernel is in use, so NumPy and zstd do its work at a fraction of the speed; "
            "install a C compiler, and reinstall streamckpt with --force-reinstall --no-deps --no-cache-dir",
        )
    return Finding("ok", f"the {kernel.in_use.name} kernel is in use")


def check_memory(state_bytes: int | None) -> Finding:
    """Checks that an arena can be made, and that a snapshot of `state_bytes` fits under every limit on memory."""
    Arena(_TRIAL_ARENA_BYTES).data.fill(1)

    free_by_pool = memory.headroom()  # A pool is the host's memory, or a cgroup with a limit.
    if state_bytes is not None:
        needed_by_pool = dict.fromkeys(free_by_pool, state_bytes)
        memory.require_free(needed_by_pool, free_by_pool, "Staging the state", "Give the job more memory.")
    if not free_by_pool:
        return Finding("warning", "the free memory cannot be read here")

    tightest = min(free_by_pool, key=lambda pool: free_by_pool[pool])
    free = name_size(free_by_pool[tightest])
    return Finding("ok", f"{tightest} has {free} free; the ranks here need one copy of their share of the state")


def question_state_size(text: str, state_bytes: int) -> Finding | None:
    """A warning if `--state-size` seems to count billions of parameters, and otherwise None."""
    digits = text.strip().lower().removesuffix("b")
    if state_bytes >= _LEAST_LIKELY_STATE_BYTES or digits.endswith(("k", "m", "g", "t", "i")):
        return None
    billions = float(digits)
    return Finding(
        "warning",
        f"--state-size {text.strip()} means {state_bytes} bytes; if you meant {billions:g} billion parameters, "
        f"pass this node's share of {billions * _BYTES_PER_PARAMETER:g}GB, which they take in float32 with AdamW",
    )


def check_sidecar(runtime: Runtime, socket: str | None) -> Finding:
    """Attaches to the sidecar as a job of one rank would, if `socket` or the environment names one."""
    address = address_of(socket)
    if address is None:
        return Finding("skipped", f"none is named by --daemon or {DAEMON_VARIABLE}, so a thread would write")

    client = SidecarClient(address, runtime, new_token(), rank=0, size=1, retain=False)
    with contextlib.closing(client):
        client.attach()
    return Finding("ok", f"the one at {address} answers, and sees the same run")
