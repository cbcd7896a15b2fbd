"""The codec against ZipNN, on one core. Ours includes its checksum, and copies what it decodes to its place in main
memory. ZipNN has no checksum, and leaves its result in a buffer of its own."""

import ctypes
import itertools
import time
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import torch

from bench.tensors import tensors_of
from bench.work import WORKS
from streamckpt.format.codec import chunk_codec, kernel
from streamckpt.format.codec.chunk_codec import CHUNK_SIZE, Placement, RawChunk, StoredChunk

_SAMPLE = 192 << 20
_BATCH = 4 << 20  # The codecs take turns after so many bytes. ZipNN is fastest on inputs of this size.
_PASSES = 3
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class Ours:
    """`encode` returns the stored bytes, and a note for `decode`. That returns the raw bytes, in `place` if it can."""

    def __init__(self, dtype):
        self._width = dtype.itemsize
        self._out = np.empty(_BATCH + chunk_codec.SLACK, np.uint8)

    def encode(self, raw):
        chunks = [RawChunk(data, self._width, has_wide_exponent=True) for data in raw.reshape(-1, CHUNK_SIZE)]
        encoded = chunk_codec.encode_batch(chunks, self._out)
        return self._out[: sum(chunk.stored for chunk in encoded)], encoded

    def decode(self, stored, encoded, place):
        chunks = []
        for (checksum, size), target in zip(encoded, place.reshape(-1, CHUNK_SIZE), strict=True):
            whole = Placement(offset=0, address=target.ctypes.data, size=CHUNK_SIZE)
            chunks.append(StoredChunk(stored[:size], CHUNK_SIZE, checksum, [whole]))
            stored = stored[size:]
        done = chunk_codec.place_batch(chunks)
        for chunk, target in zip(chunks[done:], place.reshape(-1, CHUNK_SIZE)[done:], strict=True):
            np.copyto(target, chunk_codec.decode(chunk._replace(placements=())))
        return place


class WithoutCompiler(Ours):
    def encode(self, raw):
        with mock.patch.object(kernel, "in_use", None):
            return super().encode(raw)

    def decode(self, stored, encoded, place):
        with mock.patch.object(kernel, "in_use", None):
            return super().decode(stored, encoded, place)


class ReadWithoutCompiler(WithoutCompiler):
    encode = Ours.encode


class ZipNN:
    def __init__(self, dtype):
        import zipnn

        self._codec = zipnn.ZipNN(input_format="byte", bytearray_dtype=str(dtype).removeprefix("torch."), threads=1)

    def encode(self, raw):
        return self._codec.compress(raw.data), None

    def decode(self, stored, note, place):
        return self._codec.decompress(stored.data)


CODECS = {
    "streamckpt": Ours,
    "streamckpt, no compiler": WithoutCompiler,
    "streamckpt, only read with no compiler": ReadWithoutCompiler,
    "ZipNN": ZipNN,
}


def _one_pass(coders, batches):
    """The seconds and the stored bytes of each codec, by its name and the measure."""
    totals = Counter()
    stored = {}
    buffers = {name: batches.copy() for name in coders}  # ZipNN alters its input.
    turns = list(itertools.product(range(len(batches)), coders.items()))
    for row, (name, coder) in turns:
        began = time.perf_counter()
        data, note = coder.encode(buffers[name][row])
        totals[name, "encode"] += time.perf_counter() - began
        totals[name, "size"] += len(data)
        stored[name, row] = (np.frombuffer(data, np.uint8).copy(), note)
    for buffer in buffers.values():
        buffer.fill(0)
    for row, (name, coder) in turns:
        began = time.perf_counter()
        decoded = coder.decode(*stored[name, row], buffers[name][row])
        totals[name, "decode"] += time.perf_counter() - began
        assert np.array_equal(np.frombuffer(decoded, np.uint8), batches[row])
    return totals


def run(work, cache):
    """The samples by codec and measure, on the model's weights."""
    tensors = tensors_of({"model": WORKS[work](cache, "cpu").state["model"]}).values()
    weights = torch.cat([tensor.reshape(-1).cpu() for tensor in tensors])
    batches = weights.view(torch.uint8).numpy()[-_SAMPLE:].reshape(-1, _BATCH)
    # Freed memory stays with the process. Otherwise each codec pays for page faults that depend on the one before it.
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    coders = {name: kind(weights.dtype) for name, kind in CODECS.items()}
    samples = {name: defaultdict(list) for name in coders}
    for _ in range(_PASSES):
        for (name, measure), total in _one_pass(coders, batches).items():
            samples[name][measure].append(total / batches.size if measure == "size" else batches.size / total / 1e9)
    return samples
