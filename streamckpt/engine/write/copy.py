"""Copying a checkpoint into another run.

Chunks stay encoded. Each is checked when it is read from the original, and once more when it is read back from the
copy. The copy has all its chunks in files of its own, even if the original refers to the files of earlier saves.
"""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from streamckpt.base.errors import CheckpointExistsError
from streamckpt.base.progress import SILENT, Progress
from streamckpt.engine.commit.coordinator import commit
from streamckpt.engine.commit.task import TroubleCallback, log_trouble
from streamckpt.engine.host.runtime import map_concurrently
from streamckpt.engine.read.chunks import group_adjacent, read_checked
from streamckpt.engine.read.reader import CheckpointReader
from streamckpt.engine.run.branch import ChooseParent
from streamckpt.engine.run.claims import place_of
from streamckpt.engine.run.commits import token_of
from streamckpt.engine.run.listing import RunListing
from streamckpt.engine.run.metadata_io import naming_file
from streamckpt.engine.run.retention import KEEP_ALL, Retention
from streamckpt.engine.write.data_files import FILE_SIZE, data_key, new_writer_id
from streamckpt.engine.write.single_process import begin_single_save
from streamckpt.engine.write.writer import put_receipt
from streamckpt.format.records import Attempt, Chunk, DataFile, MetaHead, Original, ReceiptHead
from streamckpt.storage import Block, Storage

_RANKS_AT_ONCE = 2


async def copy_checkpoint(
    reader: CheckpointReader, out: Storage, pool: Executor, overwrite: bool, progress: Progress
) -> MetaHead:
    """Copies the checkpoint that `reader` has open into the run `out`, and returns the head of the copy.

    It needs `overwrite` if `out` has that step already, or a later one as its latest.
    """
    choose_parent = functools.partial(_choose_parent, out=out, step=reader.head.attempt.step, overwrite=overwrite)
    return await copy_onto_branch(reader, out, pool, choose_parent, progress)


async def copy_onto_branch(
    reader: CheckpointReader,
    out: Storage,
    pool: Executor,
    choose_parent: ChooseParent,
    progress: Progress = SILENT,
    retention: Retention = KEEP_ALL,
    on_trouble: TroubleCallback = log_trouble,
    run: str | None = None,
) -> MetaHead:
    """Copies a checkpoint as the next after the one that `choose_parent` gives, and then applies `retention`.

    `run` is as in `Original`.
    """
    reader.refuse_as_output(out, is_run=True)
    head = reader.head
    progress.begin(2 * head.raw_bytes)  # Each byte is read once from the original, and once back from the copy.
    await reader.check_structure()

    task = await begin_single_save(
        out,
        choose_parent,
        step=head.attempt.step,
        world_size=head.world_size,
        catalog=reader.catalog,
        retention=retention,
    )
    token = await token_of(reader.storage, head)
    original = Original(head.attempt, token, place_of(reader.storage), run, head.began_in_format_1)
    task = replace(task, stands_in_for=head.stands_in_for, original=original)
    copier = _RankCopier(reader=reader, out=out, pool=pool, attempt=task.attempt, token=task.token, progress=progress)
    async with reader.telling_removal_from_damage():
        await map_concurrently(copier.copy, range(head.world_size), _RANKS_AT_ONCE)
    return await commit(out, task, on_trouble=on_trouble)


def _choose_parent(listing: RunListing, *, out: Storage, step: int, overwrite: bool) -> MetaHead | None:
    """The copy continues the run's latest checkpoint if that is of an earlier step, and otherwise none."""
    latest = listing.latest(past_damage=overwrite)
    if latest is None:
        return None
    goes_back = step <= latest.head.attempt.step
    has_step = any(existing.head.attempt.step == step for existing in listing.commits)
    if (goes_back or has_step) and not overwrite:
        raise CheckpointExistsError(
            f"{out.show()} already has step {step} or a later one.",
            remedy="Choose another destination, or pass overwrite=True (--overwrite).",
        )
    return None if goes_back else latest.head


class _Repacked(NamedTuple):
    """One rank's chunks, laid end to end in new files."""

    originals_by_file: list[list[Chunk]]  # For each new file: its chunks, as they lie in the original.
    copies: list[Chunk]  # All chunks, as they lie in the new files.


def _repack(chunks: list[Chunk]) -> _Repacked:
    """Gives each chunk its place in the copy. A new file begins once the last one has reached `FILE_SIZE`."""
    originals_by_file: list[list[Chunk]] = []
    copies = []
    offset = 0
    for chunk in chunks:
        if not originals_by_file or offset >= FILE_SIZE:
            originals_by_file.append([])
            offset = 0
        originals_by_file[-1].append(chunk)
        copies.append(replace(chunk, file=len(originals_by_file) - 1, offset=offset))
        offset += chunk.stored
    return _Repacked(originals_by_file, copies)


@dataclass(frozen=True)
class _RankCopier:
    """Copies the ranks of the checkpoint in `reader` to one attempt in `out`."""

    reader: CheckpointReader
    out: Storage
    pool: Executor
    attempt: Attempt
    token: str
    progress: Progress

    async def copy(self, rank: int) -> None:
        """Writes a rank's data files, reads them back, and only then writes its receipt."""
        original = await self.reader.receipt(rank)
        repacked = _repack(original.chunks)
        writer_id = new_writer_id()
        files = []
        for number, chunks in enumerate(repacked.originals_by_file):
            key = data_key(self.attempt, rank, writer_id, number)
            await self.out.stream(key, functools.partial(self._read_originals, original.files, chunks))
            files.append(DataFile(key, sum(chunk.stored for chunk in chunks)))
        await self._read_back(files, repacked.copies)
        head = ReceiptHead(attempt=self.attempt, token=self.token, rank=rank)
        await put_receipt(self.out, head, replace(original, files=files, chunks=repacked.copies))

    async def _read_originals(self, files: list[DataFile], chunks: list[Chunk]) -> AsyncGenerator[Block, None]:
        """Yields the stored bytes of `chunks`, which lie in the original's `files`."""
        for neighbours in group_adjacent(chunks, self.reader.storage.in_flight.range_size):
            key = self.reader.data_key(files[neighbours[0].file].name)
            yield await self._read_checked(self.reader.storage, key, neighbours)

    async def _read_back(self, files: list[DataFile], chunks: list[Chunk]) -> None:
        """Raises unless each of `chunks` is intact in the copy's `files`."""

        async def check(neighbours: list[Chunk]) -> None:
            await self._read_checked(self.out, files[neighbours[0].file].name, neighbours)

        reads_at_once = max(self.out.in_flight.reads // _RANKS_AT_ONCE, 1)
        await map_concurrently(check, group_adjacent(chunks, self.out.in_flight.range_size), reads_at_once)

    async def _read_checked(self, storage: Storage, key: str, neighbours: list[Chunk]) -> Block:
        """Reads and checks neighbouring chunks of one file, and counts them as progress."""
        with naming_file(storage, key):
            data = await read_checked(storage, self.pool, key, neighbours)
        self.progress.advance(sum(chunk.size for chunk in neighbours))
        return data
