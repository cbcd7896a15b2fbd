"""`streamckpt diff`."""

import math
import tracemalloc

import numpy as np
import pytest
import torch

import streamckpt
from streamckpt.engine.read import whole_tensors
from streamckpt.engine.read.numbers import decode_numbers
from tests.cli.runs import HOSTILE_METRIC, save_sharded
from tests.support.compare import counting
from tests.support.faults import data_reads, flip
from tests.support.ranks import passes_on_ranks


@pytest.mark.slow
def test_another_sharding_is_no_difference(tmp_path, call):
    passes_on_ranks(2, save_sharded, tmp_path / "fsdp2", "fsdp2")
    passes_on_ranks(2, save_sharded, tmp_path / "tp", "tp")
    assert call("diff", tmp_path / "fsdp2", tmp_path / "tp", "--only", "model", "--only", "own").code == 0


def test_it_says_how_each_entry_differs(run, call):
    first = {"same": counting(9), "bits": torch.tensor([0.0]), "wider": counting(2), "gone": 1, "lr": {"a": 0.1}}
    second = {"same": counting(9), "bits": torch.tensor([-0.0]), "wider": counting(3), "new": 1, "lr": {"a": 0.2}}
    streamckpt.save(run, first, 1)
    streamckpt.save(run, second, 2)

    result = call("diff", run, "--step", 1, "--json")
    assert result.code == 4
    differences = {each["name"]: (each["how"], each["detail"]) for each in result.json["differences"]}
    assert differences == {
        "bits": ("changed", "values"),
        "wider": ("changed", "float32 [2] to float32 [3]"),
        "gone": ("removed", "value"),
        "new": ("added", "value"),
        "lr.a": ("changed", "values"),
    }


FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
FLOATS = [*FLOAT8, "bfloat16", "float16", "float32", "float64"]


def compare(run, call, first, second):
    """The records of `--json` by name, and the lines of text with single spaces."""
    streamckpt.save(run, first, 1)
    streamckpt.save(run, second, 2)
    return outputs(run, call)


def outputs(run, call):
    records = call("diff", run, "--step", 1, "--json").json["differences"]
    lines = call("diff", run, "--step", 1).out.splitlines()
    return {record["name"]: record for record in records}, [" ".join(line.split()) for line in lines]


@pytest.mark.parametrize("name", [*FLOAT8, "bfloat16", "float16"])
def test_every_bit_pattern_has_the_value_that_torch_gives_it(name):
    dtype = getattr(torch, name)
    data = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(np.uint8)
    with np.errstate(invalid="ignore"):
        found = decode_numbers(data, name)
    np.testing.assert_array_equal(found, torch.from_numpy(data).view(dtype).double().numpy())


def test_the_size_of_a_difference_in_each_dtype(run, call):
    generator = torch.Generator().manual_seed(0)
    before = torch.rand(150_000, generator=generator) * 20 + 1  # More than one block.
    after = before.clone()
    after[::7] *= 3
    dtypes = {name: getattr(torch, name) for name in [*FLOATS, "int8", "uint8", "int32", "complex64", "complex128"]}
    first = {name: before.to(dtype) for name, dtype in dtypes.items()}
    second = {name: after.to(dtype) for name, dtype in dtypes.items()}

    records, _ = compare(run, call, first, second)
    for name in dtypes:
        wide = torch.complex128 if "complex" in name else torch.float64
        gaps = (second[name].to(wide) - first[name].to(wide)).abs()
        assert records[name]["elements"] == 150_000
        assert records[name]["differing"] == gaps.count_nonzero()
        assert records[name]["max_absolute"] == gaps.max().item()
        assert records[name]["relative"] == pytest.approx((gaps.norm() / first[name].to(wide).norm()).item())


def test_nan_zero_and_the_ends_of_the_range(run, call):
    def packed(byte, dtype):
        return torch.tensor([byte], dtype=torch.uint8).view(dtype)

    pairs = {
        "mixed": (torch.tensor([math.nan, 1, math.inf, 3, 4]), torch.tensor([math.nan, math.nan, 2, 3, 4.5])),
        "same_nan": (torch.tensor([math.nan]), torch.tensor([math.nan])),
        "diverged": (torch.ones(2), torch.full((2,), math.nan)),
        "sign": (torch.tensor(0.0), torch.tensor(-0.0)),
        "from_zero": (torch.zeros(1), torch.ones(1)),
        "huge": (torch.tensor([1e300], dtype=torch.float64), torch.tensor([3e300], dtype=torch.float64)),
        "next_int": (torch.tensor(2**62), torch.tensor(2**62 + 1)),
        "far_int": (torch.tensor(-(2**63)), torch.tensor(2**63 - 1)),
        "mask": (torch.tensor([True, True]), torch.tensor([True, False])),
        "empty": (torch.zeros(0), torch.zeros(0)),
        "bits": (packed(1, torch.bits8), packed(2, torch.bits8)),
        "fp4": (packed(0x72, torch.float4_e2m1fn_x2), packed(0xF2, torch.float4_e2m1fn_x2)),  # (1, 6) and (1, -6).
    }
    first = {name: pair[0] for name, pair in pairs.items()}
    second = {name: pair[1] for name, pair in pairs.items()}
    records, lines = compare(run, call, first, second)

    assert set(records) == set(pairs) - {"same_nan", "empty"}
    assert "changed mixed 3 of 5 elements, max abs 0.5, relative 0.1, 2 NaN or inf" in lines
    assert "changed diverged 2 of 2 elements, 2 NaN or inf" in lines
    assert "changed sign 1 of 1 elements, max abs 0, relative 0" in lines
    assert "changed mask 1 of 2 elements, max abs 1, relative 0.707" in lines
    assert "changed bits 1 of 1 elements" in lines
    assert records["from_zero"]["relative"] == "inf"
    assert records["huge"]["relative"] == pytest.approx(2)
    assert records["next_int"]["max_absolute"] == 1
    assert records["far_int"]["max_absolute"] == 2**64 - 1
    assert records["fp4"]["max_absolute"] == 12


def test_plain_values_show_both_sides(run, call):
    padding = "x" * 5000
    first = {"lr": 0.1, "name": "a", "long": f"{padding}OLD{padding}", "gone": 1}
    second = {"lr": 0.2, "name": HOSTILE_METRIC, "long": f"{padding}NEW{padding}", "new": torch.float16}
    records, lines = compare(run, call, first, second)

    assert "changed lr 0.1 to 0.2" in lines
    assert f"changed name 'a' to {HOSTILE_METRIC!r}" in lines
    assert "removed gone 1" in lines
    assert "added new torch.float16" in lines
    assert records["long"]["first"] == f"...{'x' * 12}OLD{'x' * 27}..."
    assert records["long"]["second"] == f"...{'x' * 12}NEW{'x' * 27}..."


def test_it_reads_each_tensor_once_and_holds_a_window_of_it(run, call, monkeypatch):
    monkeypatch.setattr(whole_tensors, "_WINDOW", 4 << 20)
    size = 48 << 20
    for step in (1, 2):
        streamckpt.save(run, {"weight": torch.full((size // 4,), float(step))}, step)
    stored = sum(path.stat().st_size for path in run.rglob("*.data"))

    tracemalloc.start()
    try:
        with data_reads() as reads:
            [record] = call("diff", run, "--step", 1, "--json").json["differences"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert record["differing"] == size // 4
    assert peak < size
    assert sum(reads) < 1.5 * stored


def test_damage_is_no_difference(run, call):
    for step in (1, 2):
        streamckpt.save(run, {"weight": counting(1000)}, step)
    flip(next(run.rglob("*.data")), 1000)
    assert call("diff", run, "--step", 1).code == 3


def _save_own_copies(run):
    rank = torch.distributed.get_rank()
    streamckpt.save(run, {"own": torch.tensor([3.0 + rank]), "seen": 5}, 1)
    streamckpt.save(run, {"own": torch.tensor([3.0 + 2 * rank]), "seen": 5 + rank}, 2)


@pytest.mark.slow
def test_the_copies_of_the_ranks_are_measured_together(run, call):
    passes_on_ranks(2, _save_own_copies, run)
    _, lines = outputs(run, call)
    assert "changed own 1 of 2 elements, max abs 1, relative 0.2" in lines
    assert "changed seen 5 to 6" in lines
