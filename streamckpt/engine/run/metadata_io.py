"""Reading meta.json, receipts and claims from storage, with errors that name the file.

Each of these files has a head on its first line, which can be read and checked without its body.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from streamckpt.base.errors import CheckpointNotFoundError, CorruptCheckpointError, FormatVersionError, LayoutError
from streamckpt.format.envelope import MAX_HEAD_BYTES, Envelope, open_body, open_head
from streamckpt.format.records import (
    MAX_META_BYTES,
    MAX_RECEIPT_BYTES,
    Attempt,
    Claim,
    Meta,
    MetaHead,
    Receipt,
    ReceiptHead,
    UnparsedReceipt,
    receipt_name,
)
from streamckpt.storage import Storage

Head = TypeVar("Head")
Body = TypeVar("Body")

META = "meta.json"
FAILED = "failed.json"  # In an attempt's folder. A rank that gives the save up writes it, so that the others stop.
DAMAGE_ADVICE = "Restore the file from a copy, or pass step= (--step) to use an earlier checkpoint."

_USUAL_HEAD_BYTES = 4096  # Enough for most heads. A longer one takes a second request.


def join_key(folder: str, name: str) -> str:
    """The key of a file in `folder`, which is empty for the root."""
    return f"{folder}/{name}" if folder else name


def attempt_key(attempt: Attempt, name: str) -> str:
    """The key of a file in an attempt's folder."""
    return f"{attempt.path}/{name}"


def receipt_key(attempt: Attempt, rank: int) -> str:
    return attempt_key(attempt, receipt_name(rank))


@contextlib.contextmanager
def naming_file(storage: Storage, key: str) -> Iterator[None]:
    """Turns an error about a file's content into one that names the file and says what to do."""
    try:
        yield
    except (CorruptCheckpointError, LayoutError) as error:
        path = storage.show(key)
        reason = error.reason.rstrip(".")
        raise CorruptCheckpointError(f"{path} is damaged: {reason}.", path=path, remedy=DAMAGE_ADVICE) from None
    except FormatVersionError as error:
        path = storage.show(key)
        raise FormatVersionError(
            f"{path} is too new: {error.reason}.", path=path, remedy="Upgrade streamckpt."
        ) from None


async def read_meta_head(storage: Storage, folder: str) -> Envelope[MetaHead]:
    """Reads only the head of the meta.json in a step's folder."""
    return await _read_head(storage, join_key(folder, META), MetaHead, MAX_META_BYTES)


async def read_meta(storage: Storage, folder: str) -> tuple[Envelope[MetaHead], Meta]:
    """Reads all of the meta.json in a step's folder, and checks its catalog."""
    key = join_key(folder, META)
    envelope, meta = await read_file(storage, key, MetaHead, Meta, MAX_META_BYTES)
    with naming_file(storage, key):
        meta.check(envelope.head)
    meta.catalog.share_equal_parts()
    for number, value in meta.values.items():
        meta.values[number] = value.copy()  # As parsed, it keeps the whole file in memory.
    return envelope, meta


async def is_committed(storage: Storage, attempt: Attempt) -> bool:
    """Whether the step has a readable meta.json, and that is this very attempt's."""
    try:
        envelope = await read_meta_head(storage, attempt.step_folder)
    except (CheckpointNotFoundError, CorruptCheckpointError):
        return False
    return envelope.head.attempt == attempt


async def read_claim(storage: Storage, key: str) -> Claim:
    envelope = await _read_head(storage, key, Claim, MAX_HEAD_BYTES)
    return envelope.head


async def read_receipt_head(storage: Storage, key: str) -> Envelope[ReceiptHead]:
    return await _read_head(storage, key, ReceiptHead, MAX_RECEIPT_BYTES)


async def read_receipt(storage: Storage, key: str) -> tuple[Envelope[ReceiptHead], Receipt]:
    return await read_file(storage, key, ReceiptHead, Receipt, MAX_RECEIPT_BYTES)


async def skim_receipt(storage: Storage, key: str) -> tuple[Envelope[ReceiptHead], UnparsedReceipt]:
    """Reads a receipt, but leaves its pieces and digests as unparsed text, since many ranks have the same ones."""
    return await read_file(storage, key, ReceiptHead, UnparsedReceipt, MAX_RECEIPT_BYTES)


async def _read_head(storage: Storage, key: str, head_type: type[Head], size_limit: int) -> Envelope[Head]:
    """Reads the head of a file that may have `size_limit` bytes in all."""
    start = await storage.read(key, 0, _USUAL_HEAD_BYTES)
    if len(start) == _USUAL_HEAD_BYTES and b"\n" not in start:
        start = await storage.read(key, 0, MAX_HEAD_BYTES)
    with naming_file(storage, key):
        return open_head(start, head_type, size_limit)


async def read_file(
    storage: Storage, key: str, head_type: type[Head], body_type: type[Body], size_limit: int
) -> tuple[Envelope[Head], Body]:
    """Reads the head and the body of a file. One request is enough for most, and the head tells how much is left."""
    data = await storage.read(key, 0, MAX_HEAD_BYTES)
    with naming_file(storage, key):
        envelope = open_head(data, head_type, size_limit)
    if len(data) == MAX_HEAD_BYTES:
        data += await storage.read(key, len(data), envelope.size + 1)  # One more byte shows a file that is too long.
    with naming_file(storage, key):
        return envelope, open_body(data, envelope, body_type)
