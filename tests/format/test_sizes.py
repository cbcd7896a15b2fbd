"""No kind of tensor is stored larger than the first release stored it."""

import shutil
import subprocess
import sys

import pytest
import torch

import streamckpt
from bench import earlier
from tests.support.chunks import FLOATS, normal

COUNT = 1 << 20
SAVE_EACH = """
import sys, torch, streamckpt
assert streamckpt.__file__.startswith(sys.argv[1])
for name, tensor in torch.load("kinds.pt").items():
    streamckpt.save(f"old/{name}", {"tensor": tensor})
"""


def kinds():
    torch.manual_seed(0)
    numbers = normal(COUNT)
    return {
        **{name: FLOATS[name](COUNT) for name in ("fp32", "bf16", "bf16 in fp32", "first moment", "second moment")},
        "fp16": (numbers * 0.02).half(),
        "fp64": numbers.double(),
        "e4m3": (numbers * 50).to(torch.float8_e4m3fn),
        "e5m2": numbers.to(torch.float8_e5m2),
        "int8": (numbers * 20).to(torch.int8),
        "ternary": torch.randint(-1, 2, (COUNT,), dtype=torch.int8),
        "token ids": torch.randint(50_257, (COUNT,)),
        "labels": torch.randint(4, (COUNT,), dtype=torch.int32),
        "counts": torch.poisson(torch.full((COUNT,), 0.5)).int(),
        "positions": torch.arange(COUNT),
        "zeros": torch.zeros(COUNT),
        "even mask": numbers > 0,
        "mask": numbers > 1,
        "sparse mask": numbers > 3,
        "float mask": (numbers > 0).float(),
        "causal mask": torch.ones(1024, 1024).tril().bool(),
        "pruned": numbers * (normal(COUNT, seed=1) > 0),
        "unused rows": numbers.view(1024, 1024) * (torch.rand(1024, 1) > 0.7),
        "sorted bf16 in fp32": numbers.sort().values.bfloat16().float(),
        "noise": torch.randint(256, (4 * COUNT,), dtype=torch.uint8).view(torch.float32),
    }


def data_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.data"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_no_kind_is_larger_than_in_the_first_release_and_noise_hardly_grows(tmp_path):
    tensors = kinds()
    torch.save(tensors, tmp_path / "kinds.pt")
    tree = tmp_path / "release"
    tree.mkdir()
    earlier.check_out(earlier.FIRST_RELEASE, tree)
    subprocess.run([sys.executable, "-c", SAVE_EACH, tree], cwd=tmp_path, env=earlier.environment_of(tree), check=True)

    larger = {}
    for name, tensor in tensors.items():
        streamckpt.save(tmp_path / "new" / name, {"tensor": tensor})
        sizes = [data_size(tmp_path / age / name) for age in ("old", "new")]
        if sizes[1] > sizes[0]:
            larger[name] = sizes
        for age in ("old", "new"):
            loaded = streamckpt.load(tmp_path / age / name).state["tensor"]
            assert torch.equal(loaded.view(torch.uint8), tensor.view(torch.uint8))

    assert not larger
    assert data_size(tmp_path / "new/noise") < 1.001 * tensors["noise"].nbytes
