"""A chunk comes back exactly, with any build of the C kernel or with none. Damage is refused, and reaches nothing."""

import contextlib
import shutil
import struct
from unittest import mock

import numpy as np
import pytest
import torch
import xxhash
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from streamckpt import CorruptCheckpointError
from streamckpt.format.codec import chunk_codec, kernel, lanes, tiers
from streamckpt.format.codec.buffers import Placement, RawChunk, StoredChunk
from tests.support import formats
from tests.support.chunks import FLOATS, KERNELS, bytes_of, chunk_of, encode, encode_tensor, normal, using

BUILDS = [name for name in KERNELS if name != "numpy"]
needs_kernel = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def decode(stored, raw, placements=()):
    """Decodes `stored` with the size and the checksum of `raw`."""
    chunk = StoredChunk(stored, len(raw), xxhash.xxh3_128_hexdigest(raw), placements)
    return chunk_codec.decode_batch([chunk]).tobytes()


def at_odd_address(array):
    return np.concatenate([array[:1], array])[1:]


def only_in_the_kernel():
    return mock.patch.multiple(lanes, encode=None, decode=None)


def assert_all_read_it(stored, raw):
    assert formats.decode(stored.tobytes(), len(raw)) == raw.tobytes()  # By the specification alone.
    for name in KERNELS:
        with using(name):
            assert decode(at_odd_address(stored), raw) == raw.tobytes(), name


@needs_kernel
def test_the_fastest_build_that_this_processor_can_run_is_in_use():
    with open("/proc/cpuinfo") as file:
        features = set(file.read().split())
    needs = {"avx512": "avx512_vbmi2", "avx2": "avx2", "neon": "asimd"}
    expected = [name for name, feature in needs.items() if feature in features]

    assert [*expected, "portable"] == BUILDS
    assert kernel.in_use.name == BUILDS[0]


@needs_kernel
@pytest.mark.parametrize("count", [513, 1000, 4097, 65_599, 1 << 18])
@pytest.mark.parametrize("kind", FLOATS)
def test_every_build_codes_floats_by_itself_and_into_the_same_bytes(kind, count):
    chunk = chunk_of(FLOATS[kind](count))
    chunk = chunk._replace(data=at_odd_address(chunk.data))
    encodings = set()
    for name in BUILDS:
        with using(name), only_in_the_kernel():
            stored = encode(chunk)
            assert decode(stored, chunk.data) == chunk.data.tobytes()
        encodings.add(stored.tobytes())

    assert len(encodings) == 1
    assert_all_read_it(stored, chunk.data)


@needs_kernel
@pytest.mark.parametrize("name", BUILDS)
def test_the_kernels_checksum_is_that_of_the_xxhash_package_at_any_length(name):
    noise = np.random.default_rng(0).integers(256, size=3200, dtype=np.uint8)
    for size in range(1024, len(noise)):
        raw = noise[:size]
        assert KERNELS[name].decode_chunks([StoredChunk(raw, size, xxhash.xxh3_128_hexdigest(raw))], raw) == 1, size


@needs_kernel
def test_a_batch_of_floats_takes_one_call_and_other_chunks_may_lie_between():
    floats = [FLOATS[kind](5000) for kind in FLOATS]
    others = [torch.zeros(5000), normal(5000).half(), normal(3), normal(5000) > 0]
    mixed = [tensor for pair in zip(floats, others, strict=False) for tensor in pair]
    out = np.empty(1 << 20, np.uint8)

    with mock.patch.object(kernel.in_use, "encode_chunks", wraps=kernel.in_use.encode_chunks) as call:
        chunk_codec.encode_batch([chunk_of(tensor) for tensor in floats], out)
    encoded = chunk_codec.encode_batch([chunk_of(tensor) for tensor in mixed], out)

    assert call.call_count == 1
    start = 0
    for tensor, (checksum, size) in zip(mixed, encoded, strict=True):
        assert formats.decode(out[start : start + size].tobytes(), tensor.nbytes) == bytes_of(tensor).tobytes()
        assert checksum == xxhash.xxh3_128_hexdigest(bytes_of(tensor))
        start += size


@given(
    width=st.sampled_from([1, 2, 4, 8]),
    has_wide_exponent=st.booleans(),
    count=st.integers(1, 3000),
    # A plane is constant, compressible or noise.
    values_by_plane=st.lists(st.sampled_from([1, 2, 7, 40, 256, 256]), min_size=8, max_size=8),
    writer=st.sampled_from(list(KERNELS)),
)
def test_any_mix_of_planes_comes_back(width, has_wide_exponent, count, values_by_plane, writer):
    words = np.random.default_rng(count).integers(values_by_plane[:width], size=(count, width))
    raw = at_odd_address(words.astype(np.uint8).ravel())

    with using(writer):
        stored = encode(RawChunk(raw, width, has_wide_exponent))

    assert len(stored) <= len(raw)
    assert_all_read_it(stored, raw)


@pytest.mark.parametrize("kind", ["bf16 in fp32", "second moment"])
def test_one_word_unlike_all_that_were_sampled_is_kept(kind):
    tensor = FLOATS[kind](1 << 18)
    tensor[1] = -1.2345e-30

    assert_all_read_it(encode_tensor(tensor), bytes_of(tensor))


@needs_kernel
@pytest.mark.parametrize(
    ("kind", "largest_share"),
    [("fp32", 0.835), ("bf16", 0.671), ("bf16 in fp32", 0.336), ("first moment", 0.84), ("second moment", 0.84)],
)
def test_exponents_take_little_more_than_their_entropy(kind, largest_share):
    tensor = FLOATS[kind](1 << 18)

    assert len(encode_tensor(tensor)) <= largest_share * tensor.nbytes


def test_the_exponents_of_repeated_rows_take_next_to_nothing():
    tensor = normal(4096).bfloat16().repeat(128)

    assert len(encode_tensor(tensor)) < 0.51 * tensor.nbytes


@pytest.mark.parametrize("name", KERNELS)
def test_noise_and_chunks_without_compression_are_stored_raw(name):
    noise = np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)
    floats = chunk_of(normal(4096))

    with using(name):
        assert encode(RawChunk(noise, 4, True)).tobytes() == noise.tobytes()
        assert encode(RawChunk(noise, 2, True)).tobytes() == noise.tobytes()
        assert encode(floats, compress=False).tobytes() == floats.data.tobytes()


@needs_kernel
def test_a_build_that_computes_wrongly_is_not_used():
    build = KERNELS["portable"]
    encode_chunks = build.encode_chunks

    def encode_wrongly(chunks, out):
        encoded = encode_chunks(chunks, out)
        out[100] ^= 1
        return encoded

    assert kernel.is_sound(build)
    with mock.patch.object(build, "encode_chunks", encode_wrongly):
        assert not kernel.is_sound(build)


@needs_kernel
@given(
    name=st.sampled_from(BUILDS or [None]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    offset=st.integers(-3000, 5000),
    place=st.integers(0, 70),
    size=st.integers(1, 900),
    runs=st.integers(1, 9),
    gaps=st.tuples(st.integers(0, 600), st.integers(0, 100)),
)
def test_what_a_chunk_has_of_some_runs_is_placed_and_nothing_else(name, dtype, offset, place, size, runs, gaps):
    tensor = normal(1000).to(dtype)
    raw = bytes_of(tensor)
    step, address_step = (size + gap for gap in gaps)
    memory = np.zeros(10_000, np.uint8)
    expected = memory.copy()
    sources = offset + step * np.arange(runs)[:, None] + np.arange(size)
    targets = place + address_step * np.arange(runs)[:, None] + np.arange(size)
    is_inside = (sources >= 0) & (sources < len(raw))
    expected[targets[is_inside]] = raw[sources[is_inside]]

    with using(name):
        placement = Placement(offset, memory.ctypes.data + place, size, runs, step, address_step)
        decode(encode_tensor(tensor), raw, [placement])

    assert memory.tobytes() == expected.tobytes()


SMALL_CHUNKS = {
    "fp32": lambda: FLOATS["first moment"](300),
    "bf16": lambda: FLOATS["bf16 second moment"](600),
    "fp16": lambda: normal(600).half(),
    "mask": lambda: normal(1100) > 0,
}


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("kind", SMALL_CHUNKS)
def test_a_flipped_bit_or_a_cut_is_refused_and_places_nothing_or_else_is_harmless(name, kind):
    tensor = SMALL_CHUNKS[kind]()
    raw = bytes_of(tensor)
    stored = encode_tensor(tensor)
    assert len(stored) < len(raw)
    harmless = 0

    for offset in range(len(stored)):
        flipped = stored.copy()
        flipped[offset] ^= 1 << (offset % 8)
        for damaged in (flipped, stored[:offset]):
            memory = np.zeros_like(raw)
            try:
                with using(name):
                    decode(damaged, raw, [Placement(offset=0, address=memory.ctypes.data, size=len(raw))])
            except chunk_codec.DamagedChunkError:
                assert not memory.any()
            else:
                assert memory.tobytes() == raw.tobytes()
                harmless += 1

    assert harmless < 10  # Such as the spare bits at the end of a plane.


@needs_kernel
@given(
    count=st.integers(1, 700),
    values=st.integers(1, 30),
    edits=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=2),
    cut=st.integers(0, 2),
)
def test_all_decoders_agree_on_a_tiered_lane_however_it_is_damaged(count, values, edits, cut):
    lane = (np.random.default_rng(count).geometric(0.4, count) % values).astype(np.uint8)
    stored = tiers.encode_lane(lane, most=2 * count + 100)
    assert formats.decode_lane(2, stored.tobytes(), count).tobytes() == lane.tobytes()
    for offset, value in edits:
        stored[offset % len(stored)] = value
    stored = stored[: len(stored) - cut]

    expected = None
    with using("numpy"), contextlib.suppress(CorruptCheckpointError):
        expected = tiers.decode_lane(stored, count)

    for name in BUILDS:
        assert np.array_equal(KERNELS[name].decode_lane(stored, count), expected)


def test_a_frame_that_expands_too_far_is_refused():
    frame = zstandard.compress(bytes(64 << 20))
    header = struct.pack("<BBBI", 1, 1, 1, len(frame))  # One lane, one byte wide, by zstd.
    stored = np.frombuffer(header + frame, np.uint8)

    with pytest.raises(chunk_codec.DamagedChunkError, match="wrong length"):
        decode(stored, raw=bytes(1024))
