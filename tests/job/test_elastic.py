"""A job that is preempted and comes back on another number of ranks, under torchrun."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import streamckpt
from tests.support.compare import assert_same

JOB = Path(__file__).with_name("elastic_job.py")


def torchrun(size, folder, preempted_at=-1):
    folder.mkdir(exist_ok=True)
    options = [
        f"--nproc-per-node={size}",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *options, JOB, folder, str(preempted_at)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (ended.returncode == 0) == (preempted_at == -1), ended.stderr
    return streamckpt.load(folder / "run", only="progress")


def samples_by_step(folder):
    return [sorted(torch.cat([*map(torch.load, folder.glob(f"seen-{step}-*"))]).tolist()) for step in range(10)]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_float8_an_8_bit_optimizer_and_a_dataclass_go_from_two_ranks_to_four_and_back(tmp_path):
    assert torchrun(2, tmp_path / "elastic", preempted_at=2).step == 3
    assert torchrun(4, tmp_path / "elastic", preempted_at=6).step == 7
    found = torchrun(2, tmp_path / "elastic").state["progress"]
    expected = torchrun(2, tmp_path / "unbroken").state["progress"]

    seen = samples_by_step(tmp_path / "elastic")
    assert sorted(sample for step in seen for sample in step) == list(range(640))
    assert seen == samples_by_step(tmp_path / "unbroken")
    assert_same([found["samples"], found["losses"][:3]], [640, expected["losses"][:3]])
    # Each rank scales its own batch to float8, so another world size rounds differently.
    assert found["losses"] == pytest.approx(expected["losses"], rel=0.002)
