"""Stored size, the time that `save` blocks, and memory. Exits non-zero if a target is missed.

python bench/first_targets.py [--s3 s3://bucket/prefix]
"""

import argparse
import multiprocessing
import secrets
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import work
from peak import peak_growth

import streamckpt

ROUNDS = 11
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
missed = []


def report(measure, value, limit, detail=""):
    verdict = "" if value <= limit else ": MISSED"
    print(f"{measure:<46}{value:>9.4f}  (at most {limit:g}{verdict})  {detail}", flush=True)
    if value > limit:
        missed.append(measure)


def as_dicts(state):
    return {name: value.state_dict() if hasattr(value, "state_dict") else value for name, value in state.items()}


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        assert torch.equal(found.reshape(-1).view(torch.uint8), expected.cpu().reshape(-1).view(torch.uint8))
    else:
        assert found == expected


def size(name, state, limit, run):
    """Every file of the run over the tensors' bytes. A tied tensor counts once."""
    stats = streamckpt.save(run, state)
    assert_same(streamckpt.load(run).state, as_dicts(state))
    stored = sum(file.stat().st_size for file in run.rglob("*") if file.is_file())
    report(f"stored over raw, {name}", stored / stats.raw_bytes, limit, f"{stats.raw_bytes / 1e6:.0f} MB raw")
    shutil.rmtree(run)


def blocking(state, folder):
    """The two take turns, and each save is durable before the next begins."""
    ours, theirs = [], []
    with streamckpt.Checkpointer(folder / "ours", state) as ckpt:
        for step in range(1, ROUNDS + 2):
            began = time.perf_counter()
            handle = ckpt.save(step)
            ours.append(time.perf_counter() - began)
            handle.wait()
            shutil.rmtree(folder / "ours" / f"step-{step - 1:08d}", ignore_errors=True)

            began = time.perf_counter()
            future = dcp.async_save(as_dicts(state), checkpoint_id=folder / "dcp")
            theirs.append(time.perf_counter() - began)
            future.result()
            shutil.rmtree(folder / "dcp")
    assert_same(streamckpt.load(folder / "ours").state, as_dicts(state))

    def spread(times):
        return f"{statistics.median(times) * 1e3:.0f} ms ({min(times) * 1e3:.0f} to {max(times) * 1e3:.0f})"

    ratio = statistics.median(ours[1:]) / statistics.median(theirs[1:])
    report("save blocks, over DCP's async_save", ratio, 0.1, f"{spread(ours[1:])} over {spread(theirs[1:])}")
    print(f"  a job's first save, which also faults the arena in: {ours[0] * 1e3:.0f} ms over {theirs[0] * 1e3:.0f} ms")


def measure_memory(url, gigabytes):
    state = {f"w{index}": torch.randn(8192, 4096) for index in range(gigabytes * 8)}
    peaks = {}
    with peak_growth(peaks, "save"):
        arena = streamckpt.save(url, state).raw_bytes
    with peak_growth(peaks, "load"):
        streamckpt.load(url, state)
    return {"save": peaks["save"] - arena, "load": peaks["load"]}


def memory(where, url, gigabytes):
    # In a new process, so that no memory that was freed earlier hides the growth.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peaks = process.submit(measure_memory, url, gigabytes).result()
    for call, peak in peaks.items():
        report(f"MB beyond the arena, {call}, {gigabytes} GiB, {where}", peak / 1e6, 256)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--s3", help="also measure memory against this URL, and leave the files there")
    s3 = parser.parse_args().s3
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'no GPU'}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size("SmolLM2-135M in bf16", work.smollm(), 0.68, folder / "run")
        size("random bytes", work.random_bytes(), 1.001, folder / "run")
        state = work.distilgpt2(device=DEVICE)
        size("distilgpt2 with AdamW", state, 0.845, folder / "run")
        blocking(state, folder)
        for gigabytes in (1, 4):
            memory("disk", folder / f"memory-{gigabytes}", gigabytes)
            if s3:
                memory("S3", f"{s3}/{secrets.token_hex(4)}", gigabytes)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
