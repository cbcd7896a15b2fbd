"""SIGKILL at random moments of real training, to one rank, both, the sidecar or all."""

import itertools
import os
import random
import signal
import threading
import time
import warnings
from collections import Counter

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import streamckpt
from streamckpt.job import predecessor
from tests.support import models, sidecars
from tests.support.compare import assert_same
from tests.support.ranks import on_ranks, passes_on_ranks

VICTIMS = {"rank 0": {0}, "rank 1": {1}, "both ranks": {0, 1}, "the sidecar": {"sidecar"}, "all": {0, 1, "sidecar"}}


def _train(batches, state, on_step=lambda: None):
    for _, batch in batches:
        state["model"](batch).square().mean().backward()
        models.train(state)
        on_step()
    return models.contents(state)


def _setup():
    data = torch.arange(7 * 8).remainder(7).view(14, 4)
    return models.build("fsdp2"), DataLoader(data, 2, sampler=DistributedSampler(data))


def _unbroken(total):
    state, loader = _setup()

    def epochs():
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader

    return _train(zip(range(total), epochs(), strict=False), state)


def _life(url, sidecar, total, plan):
    predecessor.GRACE_SECONDS = 1
    warnings.filterwarnings("ignore", "Lost the sidecar|No longer waiting|Storage is slower")
    state, loader = _setup()
    steps, struck = threading.Semaphore(0), threading.Event()

    def strike(victims, after_steps, delay, linger):
        for _ in range(after_steps):
            steps.acquire()
        struck.set()
        time.sleep(delay)
        if "sidecar" in victims and dist.get_rank() == 0:
            sidecar.signal(signal.SIGKILL)
        time.sleep(0 if dist.get_rank() in victims else linger)  # The launcher ends the others a little later.
        os.kill(os.getpid(), signal.SIGKILL)

    dist.barrier()
    if plan:
        threading.Thread(target=strike, args=plan, daemon=True).start()
    options = {"every": 2, "keep": 2, "incremental": True, "daemon": sidecar.socket if sidecar else False}
    try:
        with streamckpt.Checkpointer(url, state, **options) as ckpt:
            return _train(ckpt.batches(loader, total), state, steps.release)
    except (streamckpt.CorruptCheckpointError, streamckpt.CheckpointWarning):
        raise
    except Exception:
        steps.release(100)
        assert plan and struck.wait(10)
        signal.pause()


def campaign(url, count, seed=0):
    chance, counts = random.Random(seed), Counter()
    with sidecars.sidecar() as sidecar:
        for _ in range(count):
            if not sidecar.status():
                sidecar.kill()
                sidecar.start()
            name = chance.choice(list(VICTIMS))
            attached = "sidecar" in VICTIMS[name] or chance.random() < 0.6
            plan = VICTIMS[name], chance.choice([0, 1, 2, 2, 3, 4, 5, 6]), chance.random() / 10, chance.random() / 4
            ends = on_ranks(2, _life, url, sidecar if attached else None, 10**9, plan)
            assert ends == [-signal.SIGKILL] * 2, ends
            counts[name + ("" if attached else ", without a sidecar")] += 1
        if sidecar.status():
            sidecar.idle()
    reached = streamckpt.verify(url).step
    found = passes_on_ranks(2, _life, url, None, reached + 3, None)
    assert_same(found, passes_on_ranks(2, _unbroken, reached + 3))
    return Counter(dict(sorted(counts.items())) | {"steps trained": reached + 3})
