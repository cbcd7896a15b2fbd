"""500 saves and 50 restarts against one sidecar, whose memory, descriptors and threads must stay flat.

Run it from the project's root as `python -m bench.soak`, or with `--s3` for the tests' S3 server.
"""

import argparse
import contextlib
import os
import signal
import statistics
import sys
import tempfile
import warnings

import psutil
import torch
import torch.distributed as dist

import streamckpt
from tests.support import s3server, sidecars
from tests.support.ranks import on_ranks

RANKS = 2


def life(url, socket, start, saves, killed):
    """Each rank's tensor counts the steps, so a wrong resume shows."""
    warnings.filterwarnings("ignore", "Storage is slower")
    state = {"own": torch.zeros(1 << 20)}
    with streamckpt.Checkpointer(url, state, daemon=socket, per_rank="own") as ckpt:
        assert ckpt.resume() == start and state["own"].eq(start * (dist.get_rank() + 1)).all()
        for step in range(start, start + saves):
            state["own"] += dist.get_rank() + 1
            ckpt.save(step + 1)
        if killed:
            with contextlib.suppress(RuntimeError):
                dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def at_rest(sidecar):
    """The least of several looks, since the threads of a job that has just ended take a moment to go."""
    sidecars.until(lambda: not sidecar.status()["memory"]["in_use_bytes"])
    process, looks = psutil.Process(sidecar.pid), []
    for _ in range(10):
        process.cpu_percent(0.03)
        looks.append((process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()))
    return *map(min, zip(*looks, strict=True)), sidecar.status()["memory"]["retained_bytes"] / 1e6


def soak(url, restarts, saves):
    """After each life: megabytes resident, descriptors, threads, megabytes retained. Two lives in three are killed."""
    with sidecars.sidecar() as sidecar:
        sidecar.start(under=[])
        samples = []
        for number in range(restarts):
            ends = on_ranks(RANKS, life, url, sidecar.socket, number * saves, saves, number % 3 != 2)
            assert ends == [None if number % 3 == 2 else -signal.SIGKILL] * RANKS, ends
            samples.append(at_rest(sidecar))
        assert sidecar.status()["runs"][0]["commits"] == restarts * saves
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--s3", action="store_true")
    os.environ.update(s3server.ENVIRONMENT, GLOO_SOCKET_IFNAME="lo")
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(tempfile.TemporaryDirectory())
        if parser.parse_args().s3:
            os.environ["AWS_ENDPOINT_URL"] = stack.enter_context(s3server.running()).endpoint
            url = f"s3://{s3server.BUCKET}/soak"
        samples = soak(url, 50, 10)
    early, late = (
        [statistics.median(each) for each in zip(*part, strict=True)] for part in (samples[5:15], samples[-10:])
    )
    for name, before, after in zip(("MB resident", "descriptors", "threads", "MB retained"), early, late, strict=True):
        print(f"{name}: {before:.1f} in lives 6 to 15, {after:.1f} in the last 10")
    return late[0] < early[0] + 5 and late[1:] == early[1:]


if __name__ == "__main__":
    sys.exit(0 if main() else "Something grew.")
