"""Time and memory at ten times the bytes, and at ten times the tensors. With --s3, against the tests' S3 server."""

import contextlib
import os
import statistics
import sys
import tempfile
import time

import torch

import streamckpt
from bench.peak import in_new_process, peak_growth
from streamckpt.engine.host import concurrency
from tests.support import s3server

# How many tensors, and the elements of each. The second of a pair is ten times the first.
PAIRS = {"bytes": [(40, 2_500_000), (40, 25_000_000)], "tensors": [(3_000, 4096), (30_000, 4096)]}
REPEATS = 3
WINDOW = 256e6  # With up to 6 requests in flight.


def _fill(tensor, seed):
    return tensor.normal_(generator=torch.Generator().manual_seed(seed))


def _measure(url, count, elements):
    tensors = [_fill(torch.empty(elements), seed) for seed in range(count)]
    state, times, peaks = {"model": torch.nn.ParameterList(tensors)}, {"blocks": [], "durable": [], "load": []}, {}
    with peak_growth(peaks, "save"), streamckpt.Checkpointer(url, state, keep=1, daemon=False) as ckpt:
        for step in range(1 + REPEATS):
            (handle := ckpt.save(step)).wait()
            times["blocks"].append(handle.stats.stall_seconds)
            times["durable"].append(handle.stats.duration_seconds)
    with peak_growth(peaks, "load"):
        for _ in range(1 + REPEATS):
            for tensor in tensors:
                tensor.zero_()
            began = time.perf_counter()
            streamckpt.load(url, state)
            times["load"].append(time.perf_counter() - began)
    assert all(torch.equal(tensor, _fill(torch.empty(elements), seed)) for seed, tensor in enumerate(tensors))
    peaks["save"] -= handle.stats.raw_bytes
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}, peaks


def main():
    os.environ.update(s3server.ENVIRONMENT)
    passed = True
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory(dir="."))
        if "--s3" in sys.argv:
            os.environ["AWS_ENDPOINT_URL"] = stack.enter_context(s3server.running()).endpoint
            root = f"s3://{s3server.BUCKET}"
        requests = concurrency.in_flight(concurrency.MachineShare.of_this_rank(), local="--s3" not in sys.argv).reads
        request_bytes = concurrency.REQUEST_BYTES if "--s3" in sys.argv else concurrency.FILE_RANGE_BYTES
        window = WINDOW + max(requests - 6, 0) * request_bytes
        print(f"{requests} requests in flight, and so a limit of {window / 1e6:.0f} MB")
        for name, pair in PAIRS.items():
            results = [in_new_process(_measure, f"{root}/{name}{at}", *sizes) for at, sizes in enumerate(pair)]
            for (count, elements), (times, peaks) in zip(pair, results, strict=True):
                shown = [f"{what} {seconds * 1e3:.0f} ms" for what, seconds in times.items()]
                shown += [f"{what} {peak / 1e6:.0f} MB" for what, peak in peaks.items()]
                print(f"{count} tensors, {count * elements * 4 / 1e6:.0f} MB: {', '.join(shown)}")
                passed &= max(peaks.values()) < window
            ratios = {what: results[1][0][what] / results[0][0][what] for what in results[0][0]}
            print(f"ten times the {name}: {', '.join(f'{what} {ratio:.1f}' for what, ratio in ratios.items())}")
            passed &= max(ratios.values()) < 12  # Ten, and the noise.
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
