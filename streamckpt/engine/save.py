"""One rank's whole part in one save, from the staged arena to the verdict. Ranks meet only in storage."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable
from concurrent.futures import Executor, Future

import msgspec

from ..format.errors import CheckpointNotFoundError, CheckpointTimeoutError, CorruptCheckpointError, Failure
from ..format.records import MetaHead, Receipt, receipt_name
from ..storage import Storage
from .coordinator import CommitTask, commit, missing_receipts, polls
from .files import join, read_meta_head
from .run import superseded
from .writer import Snapshot, WriteTask, attempt_key, put_receipt, write

_FAILED = "failed.json"
_LAST_WORD_SECONDS = 2.0


async def save(
    storage: Storage, pool: Executor, snapshot: Snapshot, staged: Future[None], task: WriteTask, whole: CommitTask
) -> MetaHead:
    """Returns when the checkpoint is committed, and raises when it will not be."""
    written = False
    try:
        await asyncio.shield(asyncio.wrap_future(staged))
        await write(storage, pool, snapshot, task)
        written = True
        return await (commit(storage, whole) if task.rank == 0 else _follow(storage, whole))
    except Exception as error:
        failure = Failure.of(error, task.rank)
        if task.rank == 0:
            await _try(storage.put(attempt_key(task.attempt, _FAILED), msgspec.json.encode(failure)))
        elif not written:
            await _try(put_receipt(storage, task, Receipt(), failure))
        raise


async def _try(write: Awaitable[None]) -> None:
    # Storage may be the very thing that failed, and the failure is also raised here and passed on by the trainer.
    with contextlib.suppress(Exception):
        await asyncio.wait_for(write, _LAST_WORD_SECONDS)


async def _follow(storage: Storage, task: CommitTask) -> MetaHead:
    attempt = task.attempt
    # Longer than the coordinator waits, so that its verdict is the one that counts.
    async for _ in polls(2 * storage.timeout):
        with contextlib.suppress(CheckpointNotFoundError, CorruptCheckpointError):
            head = (await read_meta_head(storage, attempt.step_folder)).head
            if head.attempt == attempt:
                return head
            if head.attempt.job > attempt.job:
                raise superseded(storage, attempt.job, head.attempt.job)
        try:
            failure = msgspec.json.decode(await storage.read(attempt_key(attempt, _FAILED), 0, 1 << 16), type=Failure)
        except (CheckpointNotFoundError, msgspec.DecodeError):
            continue
        raise failure.error()
    present = set(await storage.list(join(attempt.step_folder, attempt.folder)))
    if missing := {rank for rank in range(task.world_size) if receipt_name(rank) not in present}:
        raise missing_receipts(attempt, missing, 2 * storage.timeout)
    raise CheckpointTimeoutError(
        f"All ranks have written step {attempt.step}, but rank 0 did not commit it in {2 * storage.timeout:g} s.\n"
        "Look at the logs of rank 0."
    )
