"""Incremental saves of a frozen base with 1% trainable parameters, to local disk."""

import statistics
import sys
import tempfile

import torch
from torch import nn

import streamckpt

REPEATS = 5


def one_run(folder):
    """The first save, the next three, and the first after a restart."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1600, 1600).requires_grad_(index == 99) for index in range(100)))  # 1 GB
    optimizer = torch.optim.SGD(model[-1].parameters(), lr=0.1)
    stats = []
    for saves in (4, 1):
        with streamckpt.Checkpointer(folder, {"model": model, "optim": optimizer}, incremental=True, keep=2) as ckpt:
            start = ckpt.resume()
            for step in range(start, start + saves):
                model[-1](torch.randn(8, 1600)).square().sum().backward()
                optimizer.step()
                (handle := ckpt.save(step + 1)).wait()
                stats.append(handle.stats)
    loaded = streamckpt.load(folder).state["model"]
    assert all(torch.equal(loaded[name], tensor) for name, tensor in model.state_dict().items())
    return stats


def main():
    runs = []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            runs.append(one_run(folder))
    seconds = [run[0].duration_seconds for run in runs]
    print(f"first: {runs[0][0].stored_bytes / 1e6:.0f} MB, {statistics.median(seconds):.2f} s")
    passed = True
    for name, part in (("later", slice(1, 4)), ("first after a restart", slice(4, 5))):
        pairs = [(run[0], later) for run in runs for later in run[part]]
        size = max(later.stored_bytes / first.stored_bytes for first, later in pairs)
        times = sorted(later.duration_seconds / first.duration_seconds for first, later in pairs)
        spread = f"({times[0]:.2f} to {times[-1]:.2f})"
        print(f"{name}: {size:.4f} of its bytes, {statistics.median(times):.2f} {spread} of its time")
        passed &= size < 0.03 and statistics.median(times) < 1 / 3
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else "A limit was missed.")
