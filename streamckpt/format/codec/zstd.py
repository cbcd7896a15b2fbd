"""One lane as one zstd frame."""

from __future__ import annotations

import threading

import numpy as np
import zstandard

from streamckpt.base.errors import CorruptCheckpointError
from streamckpt.format.codec.buffers import Bytes

# The cheapest search for matches that zstd has. It still finds runs, and the rest of the gain is from Huffman coding.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST,
    window_log=17,
    hash_log=6,
    chain_log=6,
    search_log=1,
    min_match=7,
    write_content_size=True,
)


class _Contexts(threading.local):
    """Each thread's own contexts, since one must not be used by two at once."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def encode_lane(lane: Bytes) -> Bytes:
    """The lane as one frame that declares its content size."""
    return np.frombuffer(_contexts.compressor.compress(lane.data), np.uint8)


def decode_lane(frame: Bytes, size: int) -> Bytes:
    """Decompresses exactly one frame of `size` bytes, or raises `CorruptCheckpointError`."""
    try:
        # The decompressor allocates what a frame declares, whatever its limit. So a damaged one could fill the memory.
        if zstandard.frame_content_size(frame.data) != size:
            raise CorruptCheckpointError("a lane has the wrong length")
        return np.frombuffer(_contexts.decompressor.decompress(frame.data, allow_extra_data=False), np.uint8)
    except zstandard.ZstdError as error:
        raise CorruptCheckpointError(f"a lane does not decompress ({error})") from None
