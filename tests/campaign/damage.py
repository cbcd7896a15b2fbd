"""Random harm to any file of a run. Each load must then be exact, or raise."""

import contextlib
import random
import warnings
from collections import Counter

import torch
import torch.distributed as dist

import streamckpt
from tests.support.compare import assert_same, counting
from tests.support.ranks import passes_on_ranks

STEPS = (1, 2)
DETECTED = (streamckpt.CorruptCheckpointError, streamckpt.FormatVersionError, streamckpt.CheckpointNotFoundError)


def version(step):
    base = torch.randn(40, 100, generator=torch.Generator().manual_seed(0))
    return {"base": base, "head": counting(2, 50, start=step, dtype=torch.int16), "note": {"text": [str(step) * 1500]}}


def _save(run):
    rank = dist.get_rank()
    layouts = {name: streamckpt.Layout(version(0)[name].shape).split(0, rank, 2) for name in ("base", "head")}
    with streamckpt.Checkpointer(run, state := {}, layouts=layouts, incremental=True, daemon=False) as ckpt:
        for step in STEPS:
            state.update(version(step) | {name: version(step)[name].chunk(2)[rank] for name in layouts})
            ckpt.save(step, {"loss": 0.5}).wait()


def make_run(run):
    """Two ranks and two steps, of which the second refers to the first."""
    passes_on_ranks(2, _save, run)
    return {path: path.read_bytes() for path in sorted(run.rglob("*")) if path.is_file()}


def _harm(chance, files):
    kind = chance.choice(["bit flip", "bit flip", "truncation", "swap", "deletion"])
    path, other = chance.sample(list(files), 2)
    data = bytearray(files[path])
    if kind == "bit flip":
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        return kind, {path: data}
    if kind == "swap" and chance.random() < 0.5:
        return kind, {path: files[other], other: data}
    if kind == "swap":
        size = chance.randint(1, min(64, len(data) // 4))
        a, b = chance.randrange(len(data) // 2 - size), chance.randrange(len(data) // 2, len(data) - size)
        data[a : a + size], data[b : b + size] = data[b : b + size], data[a : a + size]
        return kind, {path: data}
    return kind, {path: data[: chance.randrange(len(data))] if kind == "truncation" else None}


def campaign(run, count, seed=0):
    files, chance, counts = make_run(run), random.Random(seed), Counter()
    for _ in range(count):
        kind, changes = _harm(chance, files)
        for path, data in changes.items():
            path.unlink() if data is None else path.write_bytes(data)
        exact = 0
        for step in STEPS:
            with contextlib.suppress(*DETECTED), warnings.catch_warnings():
                warnings.simplefilter("error")
                assert_same(streamckpt.load(run, step=step).state, version(step))
                exact += 1
        counts[f"{kind}, {'harmless' if exact == len(STEPS) else 'detected'}"] += 1
        for path in changes:
            path.write_bytes(files[path])
    return Counter(dict(sorted(counts.items())))
