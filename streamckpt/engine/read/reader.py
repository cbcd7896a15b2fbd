"""Reading a committed checkpoint: its values, and boxes of its tensors from only the chunks that hold them."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from concurrent.futures import Executor

from msgspec import Raw

from streamckpt.base.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError
from streamckpt.base.progress import SILENT, Progress
from streamckpt.engine.host.runtime import map_concurrently
from streamckpt.engine.read.chunk_sources import ChunkSource, StoredChunks, ask_in_turn
from streamckpt.engine.read.chunks import is_file_complete
from streamckpt.engine.read.damage import damaged_file_error
from streamckpt.engine.read.ranges import ChunkRange, ReceiptIndex, split_by_writer
from streamckpt.engine.read.requests import ReadRequest, Receiver
from streamckpt.engine.run.commits import was_removed
from streamckpt.engine.run.metadata_io import DAMAGE_ADVICE, META, join_key, naming_file, read_meta, read_receipt
from streamckpt.format.boxes import Box
from streamckpt.format.entries import Tensor, Value
from streamckpt.format.names import show_path
from streamckpt.format.records import DataFile, Meta, MetaHead, Receipt, receipt_name
from streamckpt.storage import Storage


class CheckpointReader:
    """One open checkpoint. It has read meta.json, and reads each rank's receipt when that is first needed."""

    def __init__(self, storage: Storage, folder: str, head: MetaHead, checksum: str, meta: Meta) -> None:
        self.storage = storage
        self.folder = folder  # Empty if the storage's URL is the step's own folder.
        self.head = head
        self.checksum = checksum  # Of meta.json.
        self.meta = meta
        self.catalog = meta.catalog
        self._receipts: dict[int, ReceiptIndex] = {}

    @classmethod
    async def open(cls, storage: Storage, folder: str) -> CheckpointReader:
        """Opens a checkpoint that has been seen in `folder`."""
        try:
            envelope, meta = await read_meta(storage, folder)
        except CheckpointNotFoundError:
            raise _removed_error(storage, folder) from None
        return cls(storage, folder, envelope.head, envelope.checksum, meta)

    def refuse_as_output(self, out: Storage, *, is_run: bool) -> None:
        """Raises if `out` lies inside this checkpoint. With `is_run`, `out` must not be its run either."""
        checkpoint_url = self.storage.url_of(self.folder)
        run_url = checkpoint_url.rpartition("/")[0]
        is_inside = f"{out.url}/".startswith(f"{checkpoint_url}/")
        if is_inside or (is_run and out.url == run_url):
            raise UsageError(
                f"Writing to {out.show()} would change the checkpoint itself.", remedy="Choose another output."
            )

    def data_key(self, name: str) -> str:
        """The storage key of a data file, whose `name` in a receipt is relative to the run."""
        step_folder, _, rest = name.partition("/")
        if step_folder == self.head.attempt.step_folder:
            return join_key(self.folder, rest)  # The folder may have been copied under any name.
        if self.folder:
            return name
        return f"../{name}"  # The URL is the step's folder, and the file is an earlier save's.

    async def receipt(self, rank: int) -> Receipt:
        index = await self._receipt_index(rank)
        return index.receipt

    async def value(self, entry: int, holder: int) -> Raw:
        """The encoded value that `holder` saved for the catalog's entry number `entry`."""
        if entry in self.meta.values:
            return self.meta.values[entry]
        receipt = await self.receipt(holder)
        with naming_file(self.storage, self._receipt_key(holder)):
            if entry not in receipt.values:
                raise CorruptCheckpointError(f"it lacks {show_path(self.catalog.entries[entry].path)}")
        return receipt.values[entry]

    async def distinct_copies(self, entry: int, holders: list[int]) -> set[object]:
        """One fingerprint for each different copy that `holders` saved of an entry. It reads no tensor data."""

        async def fingerprint_of(holder: int) -> object:
            if isinstance(self.catalog.entries[entry], Value):
                return bytes(await self.value(entry, holder))
            receipt = await self.receipt(holder)
            checksums = (digest.checksum for digest in receipt.digests if digest.entry == entry)
            return next(checksums, entry)  # A tensor with no digest equals only itself.

        return set(await map_concurrently(fingerprint_of, holders))

    async def locate(self, requests: Iterable[ReadRequest]) -> list[ChunkRange]:
        """The ranges of chunks that serve `requests`. It reads the receipts that are needed, and no tensor data."""
        reads_by_rank = split_by_writer(self.catalog, requests)
        await map_concurrently(self._receipt_index, reads_by_rank)
        range_size = self.storage.in_flight.range_size
        ranges = []
        for rank in sorted(reads_by_rank):
            with naming_file(self.storage, self._receipt_key(rank)):
                ranges += self._receipts[rank].ranges_for(rank, reads_by_rank[rank], self.data_key, range_size)
        return ranges

    async def read(
        self,
        ranges: list[ChunkRange],
        receive: Receiver,
        pool: Executor,
        *,
        nearer: Sequence[ChunkSource] = (),
        progress: Progress = SILENT,
    ) -> None:
        """Passes the requested elements to `receive`, each only after its chunk's checksum has matched.

        A chunk comes from the first of the `nearer` sources that has it, or else from storage.
        """
        chain = [*nearer, *self._own_sources()]

        async def read_range(wanted: ChunkRange) -> None:
            await ask_in_turn(chain, wanted, pool, receive)
            progress.advance(wanted.raw_bytes)

        async with self.telling_removal_from_damage():
            await map_concurrently(read_range, ranges, self.storage.in_flight.reads)

    @contextlib.asynccontextmanager
    async def telling_removal_from_damage(self) -> AsyncIterator[None]:
        """Raises CheckpointNotFoundError in place of damage, if the checkpoint has been removed since it was opened."""
        try:
            yield
        except CorruptCheckpointError:
            if await self._was_removed():
                raise _removed_error(self.storage, self.folder) from None
            raise

    async def _was_removed(self) -> bool:
        return await was_removed(self.storage, self.folder, self.checksum)

    def _own_sources(self) -> list[ChunkSource]:
        """The end of the chain of sources. The last one delivers each chunk or raises."""
        return [StoredChunks(self.storage)]

    async def verify(self, pool: Executor, progress: Progress = SILENT) -> None:
        """Reads and checks all that any load could read."""
        ranges = await self._locate_everything()
        await self.read(ranges, lambda destination, box, elements: None, pool, progress=progress)

    async def check_structure(self) -> None:
        """Checks all metadata, and that each data file has its size."""
        ranges = await self._locate_everything()
        some_reads_by_key = {chunk_range.key: chunk_range.chunks[0].reads for chunk_range in ranges}

        async def check_size(file: DataFile) -> None:
            key = self.data_key(file.name)
            if not await is_file_complete(self.storage, key, file):
                reason = f"it is missing, or does not have {file.size} bytes"
                raise damaged_file_error(self.storage, key, some_reads_by_key.get(key, []), reason)

        files = [file for index in self._receipts.values() for file in index.receipt.files]
        async with self.telling_removal_from_damage():
            await map_concurrently(check_size, files)

    async def _locate_everything(self) -> list[ChunkRange]:
        """The ranges of every copy of every tensor. On the way it checks that every value is there."""
        await map_concurrently(self._receipt_index, range(self.head.world_size))
        requests = []
        for number, entry in enumerate(self.catalog.entries):
            if isinstance(entry, Value):
                for holder in self.catalog.holders(entry):
                    await self.value(number, holder)
            elif isinstance(entry, Tensor):
                # A sharded or replicated tensor is stored once, so the holder in its request is ignored.
                holders = [0] if entry.shared else self.catalog.holders(entry)
                requests += [ReadRequest(number, holder, Box.whole(entry.shape), destination=0) for holder in holders]
        return await self.locate(requests)

    def _receipt_key(self, rank: int) -> str:
        return join_key(self.folder, f"{self.head.attempt.folder}/{receipt_name(rank)}")

    async def _receipt_index(self, rank: int) -> ReceiptIndex:
        if rank not in self._receipts:
            async with self.telling_removal_from_damage():
                receipt = await self._fetch_receipt(rank)
            with naming_file(self.storage, self._receipt_key(rank)):
                self._receipts[rank] = ReceiptIndex(receipt, self.catalog)
        return self._receipts[rank]

    async def _fetch_receipt(self, rank: int) -> Receipt:
        key = self._receipt_key(rank)
        try:
            envelope, receipt = await read_receipt(self.storage, key)
        except CheckpointNotFoundError:
            path = self.storage.show(key)
            raise CorruptCheckpointError(f"{path} is missing.", path=path, remedy=DAMAGE_ADVICE) from None
        with naming_file(self.storage, key):
            if envelope.checksum != self.meta.receipts[rank]:
                raise CorruptCheckpointError(f"it is not the receipt that {META} names")
        return receipt


def _removed_error(storage: Storage, folder: str) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"The checkpoint {storage.show(folder)} was removed while it was being read.",
        remedy="Try again with a newer one. Beside a live job, hold it first with streamckpt.follow or streamckpt.pin.",
    )
