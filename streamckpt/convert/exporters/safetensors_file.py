"""The bytes of a safetensors file, as a stream. The safetensors package would need all the tensors in memory.

A file is the length of its header in 8 bytes, the header as JSON, and the tensors end to end.
"""

from __future__ import annotations

import json
import struct
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from streamckpt.convert.exporters.source import ExportSource
from streamckpt.convert.exporters.weights import Ties
from streamckpt.engine.read.whole_tensors import TensorSource, nbytes_of
from streamckpt.format.dtypes import ITEM_SIZE, SAFETENSORS_NAMES
from streamckpt.storage.base import Block

FileWeights = Mapping[str, TensorSource]  # By their keys in the file.

_HEADER_ALIGNMENT = 8
_FIXED_OVERHEAD = 64  # The length field, the padding, and the metadata other than ties.


def split_into_files(weights: FileWeights, ties: Ties, max_file_size: int) -> Sequence[FileWeights]:
    """Groups the tensors, in order, into files of at most `max_file_size`. A larger tensor gets a file alone."""
    limit = max_file_size - len(json.dumps(ties))  # Each file's header has all ties.
    files: list[dict[str, TensorSource]] = []
    room = 0
    for key, tensor in weights.items():
        # The tensor's offset is not known yet, so its line in the header is counted with the longest one.
        header_size = len(json.dumps({key: _header_item(tensor, max(limit, 0))}))
        size = nbytes_of(tensor) + header_size
        if not files or size > room:
            files.append({})
            room = limit - _FIXED_OVERHEAD
        files[-1][key] = tensor
        room -= size
    return files


async def file_blocks(source: ExportSource, weights: FileWeights, ties: Ties) -> AsyncGenerator[Block, None]:
    """One file. The tensors with the widest elements come first, so that each is aligned."""
    ordered = dict(sorted(weights.items(), key=lambda item: -ITEM_SIZE[item[1].dtype]))
    header: dict[str, Any] = {"__metadata__": {**ties, "format": "pt"}}
    offset = 0
    for key, tensor in ordered.items():
        header[key] = _header_item(tensor, offset)
        offset += nbytes_of(tensor)
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % _HEADER_ALIGNMENT)

    yield struct.pack("<Q", len(encoded)) + encoded
    async for block in source.concatenate(list(ordered.values())).blocks():
        yield block


def _header_item(tensor: TensorSource, offset: int) -> dict[str, Any]:
    return {
        "dtype": SAFETENSORS_NAMES[tensor.dtype],
        "shape": tensor.shape,
        "data_offsets": [offset, offset + nbytes_of(tensor)],
    }
