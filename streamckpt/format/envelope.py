"""The envelope is the checksummed frame around meta.json, a receipt or a claim.

It is one valid JSON object on exactly two lines:

    {"checksum":"...","format":2,"body_size":1234,"body_checksum":"...","head":{...},
    "body":{...}}

The first line can be read and checked alone, so listing a run reads no bodies. An error raised here is a clause such as
"it is malformed", and the caller puts the file's name in front of it.
"""

from __future__ import annotations

import re
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from streamckpt.base.errors import CorruptCheckpointError, FormatVersionError
from streamckpt.base.text import name_size, printable
from streamckpt.format.codec.chunk_codec import checksum

T = TypeVar("T")

FORMAT = 2  # The format that this version writes, and the newest that it reads.
MAX_HEAD_BYTES = 1 << 20  # The limit of the whole first line.

# Every later format keeps this much, so that a file that is too new is never taken for a damaged one, or the reverse.
# The group `covered` is the part of the line that the checksum covers.
_FIRST_LINE = re.compile(
    rb'\{"checksum":"(?P<checksum>[0-9a-f]{32})",'
    rb'(?P<covered>"format":(?P<format>[0-9]{1,9}),(?P<fields>[^\n]*)\n)'
)
# The rest of the first line, as formats 1 and 2 have it.
_FIELDS = re.compile(
    rb'"body_size":(?P<body_size>[0-9]{1,19}),'
    rb'"body_checksum":"(?P<body_checksum>[0-9a-f]{32})",'
    rb'"head":(?P<head>.*),'
)
_BODY_PREFIX = b'"body":'
_BODY_SUFFIX = b"}\n"


class Envelope(NamedTuple, Generic[T]):
    """The checked first line of a file: its head, and what is needed to read and check its body."""

    head: T
    checksum: str  # Of the first line. As that line holds `body_checksum`, this identifies the whole file.
    body_start: int  # The offset of the second line.
    body_size: int  # The length of the second line, with its newline.
    body_checksum: str  # Of the second line, with its newline.

    @property
    def size(self) -> int:
        """The length that the whole file must have."""
        return self.body_start + self.body_size


def seal(head: object, body: object) -> bytes:
    """The bytes of a file that holds these two records."""
    second_line = b"".join([_BODY_PREFIX, msgspec.json.encode(body), _BODY_SUFFIX])
    covered = b'"format":%d,"body_size":%d,"body_checksum":"%b","head":%b,\n' % (
        FORMAT,
        len(second_line),
        checksum(second_line).encode(),
        msgspec.json.encode(head),
    )
    first_line = b'{"checksum":"%b",%b' % (checksum(covered).encode(), covered)
    return first_line + second_line


def open_head(start: bytes, kind: type[T], limit: int) -> Envelope[T]:
    """Checks and parses the first line of a file.

    Args:
        start: The first bytes of the file, up to its first newline at least.
        kind: The type of the head.
        limit: The most bytes that the whole file may declare.

    Raises:
        CorruptCheckpointError: The line is malformed or fails its checksum, or the file is over the limit.
        FormatVersionError: The line is intact, and names a newer format.
    """
    line = _FIRST_LINE.match(start)
    if line is None:
        raise CorruptCheckpointError(f"its first line is malformed, or longer than {name_size(MAX_HEAD_BYTES)}")

    # The checksum comes before the version, so that a flipped bit is not taken for a newer format.
    line_checksum = line["checksum"].decode()
    if checksum(line["covered"]) != line_checksum:
        raise CorruptCheckpointError("the checksum of its first line does not match")
    version = int(line["format"])
    if version > FORMAT:
        raise FormatVersionError(f"it has format {version}, and this streamckpt reads up to format {FORMAT}")

    fields = _FIELDS.fullmatch(line["fields"])
    if version < 1 or fields is None:
        raise CorruptCheckpointError("its first line is malformed")
    body_start = line.end()
    body_size = int(fields["body_size"])
    if body_start + body_size > limit:
        raise CorruptCheckpointError(f"it is larger than the limit of {name_size(limit)}")
    return Envelope(
        head=parse(fields["head"], kind),
        checksum=line_checksum,
        body_start=body_start,
        body_size=body_size,
        body_checksum=fields["body_checksum"].decode(),
    )


def open_body(data: bytes, opened: Envelope[Any], kind: type[T]) -> T:
    """Checks and parses the body, given the whole file and what `open_head` returned for it."""
    if len(data) != opened.size:
        comparison = "larger" if len(data) > opened.size else "shorter"
        raise CorruptCheckpointError(f"it is {comparison} than the {opened.size} bytes that it declares")
    second_line = memoryview(data)[opened.body_start :]
    if checksum(second_line) != opened.body_checksum:
        raise CorruptCheckpointError("its checksum does not match")
    if not data.startswith(_BODY_PREFIX, opened.body_start) or not data.endswith(_BODY_SUFFIX):
        raise CorruptCheckpointError("its second line is malformed")
    return parse(second_line[len(_BODY_PREFIX) : -len(_BODY_SUFFIX)], kind)


def parse(text: bytes | memoryview | msgspec.Raw, kind: type[T]) -> T:
    """Decodes stored JSON as a `kind`. Raises `CorruptCheckpointError` if it is not one."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        detail = printable(str(error)[:200])
        raise CorruptCheckpointError(f"it is malformed ({detail})") from None
