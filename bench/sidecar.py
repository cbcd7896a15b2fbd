"""The sidecar's start, its size when idle, and a resume from its memory against one from S3.

Needs the tests' S3 server: run it from the project's root as `python -m bench.sidecar`.
"""

import logging
import os
import statistics
import sys
import time

import psutil
import torch

import streamckpt
from tests.support import s3server, sidecars

REPEATS = 5


def new_state(seed):
    torch.manual_seed(seed)
    return {f"layer{index}": torch.randn(2048, 2048) for index in range(64)}  # 1 GiB


def resident(sidecar):
    return psutil.Process(sidecar.pid).memory_info().rss / 1e6


def starts():
    seconds = []
    for _ in range(REPEATS):
        with sidecars.sidecar() as sidecar:
            began = time.perf_counter()
            sidecar.start(under=[])
            seconds.append(time.perf_counter() - began)
    return seconds


def resume(url, state, expected, daemon):
    for tensor in state.values():
        tensor.zero_()
    with streamckpt.Checkpointer(url, state, daemon=daemon) as ckpt:
        began = time.perf_counter()
        ckpt.resume()
        seconds = time.perf_counter() - began
    assert all(torch.equal(state[name], tensor) for name, tensor in expected.items())
    return seconds


def show(name, values, unit):
    print(f"{name}: {statistics.median(values):.2f} {unit} ({min(values):.2f} to {max(values):.2f})")
    return statistics.median(values)


def main():
    os.environ.update(s3server.ENVIRONMENT)
    logging.basicConfig()
    ready = show("from exec to the first answer", starts(), "s")
    with s3server.running() as server, sidecars.sidecar() as sidecar:
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        sidecar.start(under=[])
        fresh = resident(sidecar)
        url, expected, state = f"s3://{s3server.BUCKET}/bench", new_state(0), new_state(1)
        with streamckpt.Checkpointer(url, expected, daemon=sidecar.socket) as ckpt:
            ckpt.save(1)
        times = [[resume(url, state, expected, each) for each in (sidecar.socket, False)] for _ in range(REPEATS)]
        used = resident(sidecar)
    memory, storage = (
        show(f"resume 1 GiB from {name}", [row[at] for row in times], "s") for at, name in enumerate(("memory", "S3"))
    )
    print(f"memory is {storage / memory:.1f} times faster")
    print(f"resident when idle: {fresh:.0f} MB at the start, {used:.0f} MB after the S3 jobs")
    return ready < 1 and max(fresh, used) < 100 and storage / memory >= 3


if __name__ == "__main__":
    sys.exit(0 if main() else "A limit was missed.")
