"""The codec against ZipNN, on one core. Ours includes its checksum, and ZipNN has none.

Decoding is timed twice: into the codec's own buffer, and on to its place in main memory, as in a load.
"""

import ctypes
import itertools
import time
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import torch

from bench.tensors import tensors_of
from bench.work import WORKS
from streamckpt.engine.host.concurrency import FILE_RANGE_BYTES
from streamckpt.engine.write.data_files import BATCH_SIZE
from streamckpt.format.codec import chunk_codec, kernel
from streamckpt.format.codec.buffers import CHUNK_SIZE, Placement, RawChunk, StoredChunk

_SAMPLE = 192 << 20
_TURN = FILE_RANGE_BYTES  # The codecs take turns after so many bytes, which a load decodes in one call.
_ZIPNN_INPUT = 4 << 20  # It is fastest on inputs of this size.
_PASSES = 3
_SPARE_HEAP = 1500 << 20
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class Ours:
    """`encode` takes `input_size` bytes, and returns the stored ones and a note. `decode` takes a turn's results, and
    fills `place` with the raw bytes unless that is None."""

    input_size = BATCH_SIZE

    def __init__(self, dtype):
        self._width = dtype.itemsize
        self._out = np.empty(BATCH_SIZE + chunk_codec.SLACK, np.uint8)

    def encode(self, raw):
        chunks = [RawChunk(data, self._width, has_wide_exponent=True) for data in raw.reshape(-1, CHUNK_SIZE)]
        encoded = chunk_codec.encode_batch(chunks, self._out)
        return self._out[: sum(chunk.stored for chunk in encoded)], encoded

    def decode(self, results, place):
        chunks = []
        for stored, encoded in results:
            for checksum, size in encoded:
                chunks.append(StoredChunk(stored[:size], CHUNK_SIZE, checksum, placements=[]))
                stored = stored[size:]
        if place is not None and chunk_codec.can_place():
            address = place.ctypes.data
            for index, chunk in enumerate(chunks):
                chunk.placements.append(Placement(offset=0, address=address + index * CHUNK_SIZE, size=CHUNK_SIZE))
        if place is None or chunk_codec.can_place():
            chunk_codec.decode_batch(chunks)
        else:
            for chunk, destination in zip(chunks, place.reshape(-1, CHUNK_SIZE), strict=True):
                np.copyto(destination, chunk_codec.decode_batch([chunk]))


class WithoutCompiler(Ours):
    def encode(self, raw):
        with mock.patch.object(kernel, "in_use", None):
            return super().encode(raw)

    def decode(self, results, place):
        with mock.patch.object(kernel, "in_use", None):
            super().decode(results, place)


class ReadWithoutCompiler(WithoutCompiler):
    encode = Ours.encode


class ZipNN:
    input_size = _ZIPNN_INPUT

    def __init__(self, dtype):
        import zipnn

        self._codec = zipnn.ZipNN(input_format="byte", bytearray_dtype=str(dtype).removeprefix("torch."), threads=1)

    def encode(self, raw):
        return self._codec.compress(raw.data), None

    def decode(self, results, place):
        for index, (stored, _) in enumerate(results):
            raw = self._codec.decompress(stored.data)
            if place is not None:
                np.copyto(place.reshape(-1, _ZIPNN_INPUT)[index], np.frombuffer(raw, np.uint8))


CODECS = {
    "streamckpt": Ours,
    "streamckpt, no compiler": WithoutCompiler,
    "streamckpt, only read with no compiler": ReadWithoutCompiler,
    "ZipNN": ZipNN,
}


def _fault_in_heap():
    """Leaves the heap with free memory that is faulted in. ZipNN keeps allocating, and would pay for page faults."""
    blocks = [np.ones(_TURN, np.uint8) for _ in range(_SPARE_HEAP // _TURN)]
    del blocks


def _one_pass(coders, batches):
    """The seconds and the stored bytes of each codec, by its name and the measure."""
    totals = Counter()
    results = defaultdict(list)
    buffers = {name: batches.copy() for name in coders}  # ZipNN alters its input.
    _fault_in_heap()
    turns = list(itertools.product(range(len(batches)), coders.items()))
    for row, (name, coder) in turns:
        for raw in buffers[name][row].reshape(-1, coder.input_size):
            began = time.perf_counter()
            data, note = coder.encode(raw)
            totals[name, "encode"] += time.perf_counter() - began
            totals[name, "size"] += len(data)
            results[name, row].append((np.frombuffer(data, np.uint8).copy(), note))
    for buffer in buffers.values():
        buffer.fill(0)
    for measure in ("decode", "decode into place"):
        for row, (name, coder) in turns:
            place = None if measure == "decode" else buffers[name][row]
            began = time.perf_counter()
            coder.decode(results[name, row], place)
            totals[name, measure] += time.perf_counter() - began
    assert all(np.array_equal(buffer, batches) for buffer in buffers.values())
    return totals


def run(work, cache):
    """The samples by codec and measure, on the model's weights."""
    tensors = tensors_of({"model": WORKS[work](cache, "cpu").state["model"]}).values()
    weights = torch.cat([tensor.reshape(-1).cpu() for tensor in tensors])
    batches = weights.view(torch.uint8).numpy()[-_SAMPLE:].reshape(-1, _TURN)
    # Freed memory stays with the process. Otherwise each codec pays for page faults that depend on the one before it.
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    coders = {name: kind(weights.dtype) for name, kind in CODECS.items()}
    samples = {name: defaultdict(list) for name in coders}
    for _ in range(_PASSES):
        for (name, measure), total in _one_pass(coders, batches).items():
            samples[name][measure].append(total / batches.size if measure == "size" else batches.size / total / 1e9)
    return samples
