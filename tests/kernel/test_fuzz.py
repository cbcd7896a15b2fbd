"""Coverage-guided fuzzing of the kernel under ASan and UBSan. FUZZ_RUNS and FUZZ_SEED make it longer, or different."""

import os
import re
import subprocess

import pytest
import torch
import xxhash

from streamckpt.format.codec import build, tiers
from tests.kernel.builds import MODELLED_AVX512, compile_program
from tests.support.chunks import FLOATS, KERNELS, bytes_of, encode_tensor, normal

RUNS = int(os.environ.get("FUZZ_RUNS", 60_000))
SEED = int(os.environ.get("FUZZ_SEED", 1))
SANITIZERS = ["-g", "-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
BUILDS = {name: build.FLAGS[name] for name in KERNELS if name != "numpy"} | {"modelled avx512": MODELLED_AVX512}

# The first byte of an input, as fuzz.c reads it.
DECODE_CHUNK = 0
DECODE_LANE = 1
ENCODE_BY_WIDTH = {1: 2, 2: 3, 4: 4}


def fuzz_input(choice, raw, data):
    size = (len(raw) - 1).to_bytes(3, "little")
    return bytes([choice]) + size + xxhash.xxh3_128_hexdigest(raw).encode() + data.tobytes()


def valid_inputs():
    for make in FLOATS.values():
        tensor = make(601)
        raw = bytes_of(tensor)
        yield fuzz_input(DECODE_CHUNK, raw, encode_tensor(tensor))
        yield fuzz_input(ENCODE_BY_WIDTH[tensor.itemsize], raw, raw)
    for tensor in (normal(301) > 0, (5 * normal(301)).to(torch.int8), torch.zeros(4 << 20, dtype=torch.int8)):
        raw = bytes_of(tensor)
        yield fuzz_input(DECODE_LANE, raw, tiers.encode_lane(raw, most=len(raw)))
        yield fuzz_input(ENCODE_BY_WIDTH[1], raw, raw[:301])


@pytest.mark.timeout(max(600, RUNS / 50))
@pytest.mark.parametrize("name", BUILDS)
def test_no_input_breaks_the_kernel(name, tmp_path):
    program = compile_program("clang", [*SANITIZERS, *BUILDS[name]], "fuzz.c", tmp_path)
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    for number, content in enumerate(valid_inputs()):
        (corpus / str(number)).write_bytes(content)

    options = [f"-seed={SEED}", f"-runs={RUNS}", "-max_len=4096", "-reload=0", "-detect_leaks=0"]
    # libFuzzer's limit is on the peak resident size, which a child inherits from pytest. So only limit each allocation.
    options += ["-rss_limit_mb=0", "-malloc_limit_mb=2048"]
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # The kernel allocates nothing.
    result = subprocess.run([program, *options, corpus], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr[-5000:]
    assert re.search(rf"^Done {RUNS} runs", result.stderr, re.MULTILINE)
