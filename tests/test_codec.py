import struct

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from streamckpt import CorruptCheckpointError
from streamckpt.format import codec


def encode(raw, width, **options):
    out = np.empty(len(raw) + codec.MAX_OVERHEAD, np.uint8)
    return out[: codec.encode(raw, width, out, **options)]


def bytes_of(tensor):
    return tensor.view(torch.uint8).numpy()


@given(
    st.sampled_from([1, 2, 4, 8]), st.integers(1, 3000), st.lists(st.sampled_from([1, 7, 256]), min_size=8, max_size=8)
)
def test_any_mix_of_planes_comes_back(width, count, ranges):
    raw = np.random.default_rng(count).integers(ranges[:width], size=(count, width)).astype(np.uint8).ravel()
    assert codec.decode(encode(raw, width), len(raw), codec.checksum(raw)).tobytes() == raw.tobytes()


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda normal: normal, 0.85),
        (lambda normal: normal.bfloat16(), 0.69),
        (lambda normal: normal.bfloat16().float(), 0.35),
        (lambda normal: normal * 0 + 0, 0.001),
        (lambda normal: normal > 1, 0.2),
        (lambda normal: torch.randint(256, (1 << 20,), dtype=torch.uint8).view(torch.float32), 1.00001),
    ],
    ids=["fp32", "bf16", "bf16 in fp32", "zeros", "mask", "noise"],
)
def test_sampling_finds_the_planes_that_compress(make, most):
    torch.manual_seed(0)
    tensor = make(torch.randn(1 << 18) * 0.02 if most > 0.2 else torch.randn(1 << 18))
    assert len(encode(bytes_of(tensor), tensor.itemsize)) <= most * tensor.nbytes


def test_without_compression_the_bytes_stand_as_they_are():
    raw = np.zeros(4096, np.uint8)
    assert encode(raw, 4, compress=False)[7:].tobytes() == raw.tobytes()


def test_no_flip_or_cut_gives_wrong_bytes():
    torch.manual_seed(0)
    raw = bytes_of(torch.randn(300))
    stored, expected = encode(raw, 4), codec.checksum(raw)
    assert len(stored) < len(raw)
    for at in range(len(stored)):
        flipped = stored.copy()
        flipped[at] ^= 1 << at % 8
        try:
            assert codec.decode(flipped, len(raw), expected).tobytes() == raw.tobytes()
        except CorruptCheckpointError:
            with pytest.raises(CorruptCheckpointError):
                codec.decode(stored[:at], len(raw), expected)


def test_a_frame_that_expands_too_far_is_refused():
    frame = zstandard.compress(bytes(64 << 20))
    stored = np.frombuffer(struct.pack("<BBBI", 1, 1, 1, len(frame)) + frame, np.uint8)
    with pytest.raises(CorruptCheckpointError, match="wrong length"):
        codec.decode(stored, 1024, codec.checksum(bytes(1024)))
