"""Stored size, the time that `save` blocks, and memory. Exits non-zero if a target is missed.

python bench/first_targets.py [--s3 s3://bucket/prefix]
"""

import argparse
import contextlib
import functools
import secrets
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import work
from peak import in_new_process, peak_growth

import streamckpt

ROUNDS = 7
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


def measure_blocking(folder):
    """The contenders take turns. Each save follows a training step, and is durable before the next step begins."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing checkpoint")
    state, train = work.distilgpt2(device=DEVICE)
    times = {"optimizer": [], "all": [], "dcp": []}

    def timed(name, save):
        train()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        began = time.perf_counter()
        pending = save()
        times[name].append(time.perf_counter() - began)
        return pending

    with contextlib.ExitStack() as stack:
        ours = {name: streamckpt.Checkpointer(folder / name, state, overlap=name) for name in ("optimizer", "all")}
        for ckpt in ours.values():
            stack.enter_context(ckpt)
        for _ in range(ROUNDS + 1):
            timed("dcp", lambda: dcp.async_save(as_dicts(state), checkpoint_id=folder / "dcp")).result()
            for name, ckpt in ours.items():
                timed(name, functools.partial(ckpt.save, 1)).wait()
    assert_same(streamckpt.load(folder / "all").state, as_dicts(state))
    shutil.rmtree(folder)
    return times


def blocking(folder):
    times = in_new_process(measure_blocking, folder)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    for name, label in {"dcp": "DCP async_save", "optimizer": "save", "all": 'save, overlap="all"'}.items():
        first, *later = (seconds * 1e3 for seconds in times[name])
        spread = f"({min(later):.0f} to {max(later):.0f}), first {first:.0f} ms"
        print(f"  {label:<22} blocks {medians[name] * 1e3:.0f} ms {spread}")
    report("save blocks, over DCP's async_save", medians["optimizer"] / medians["dcp"], 0.1)


def measure_memory(url, gigabytes):
    state = {f"w{index}": torch.randn(8192, 4096) for index in range(gigabytes * 8)}
    peaks = {}
    with peak_growth(peaks, "save"):
        arena = streamckpt.save(url, state).raw_bytes
    with peak_growth(peaks, "load"):
        streamckpt.load(url, state)
    return {"save": peaks["save"] - arena, "load": peaks["load"]}


def memory(where, url, gigabytes):
    for call, peak in in_new_process(measure_memory, url, gigabytes).items():
        report(f"MB beyond the arena, {call}, {gigabytes} GiB, {where}", peak / 1e6, 256)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--s3", help="also measure memory against this URL, and leave the files there")
    s3 = parser.parse_args().s3
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'no GPU'}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size("SmolLM2-135M in bf16", work.smollm(), 0.68, folder / "run")
        size("random bytes", work.random_bytes(), 1.001, folder / "run")
        size("distilgpt2 with AdamW", work.distilgpt2(device=DEVICE)[0], 0.845, folder / "run")
        blocking(folder / "blocking")
        for gigabytes in (1, 4):
            memory("disk", folder / f"memory-{gigabytes}", gigabytes)
            if s3:
                memory("S3", f"{s3}/{secrets.token_hex(4)}", gigabytes)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
