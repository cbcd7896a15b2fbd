"""A job takes one arena and a fixed window of host memory, checks first that they fit, and gives them back."""

import gc
import os
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import streamckpt
from bench.peak import peak_growth
from streamckpt import Checkpointer
from streamckpt.engine.host import concurrency, cpu
from tests.support.ranks import passes_on_ranks


def arenas():
    """How many bytes of arenas this process has mapped, and how many descriptors of arenas it holds."""
    mapped = 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "streamckpt-arena" in line:
            start, stop = line.split()[0].split("-")
            mapped += int(stop, 16) - int(start, 16)
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    descriptors = sum("streamckpt-arena" in link for link in links)
    return mapped, descriptors


class Usage(NamedTuple):
    """What the process holds after a save."""

    resident_bytes: int
    descriptors: int
    arena_bytes: int
    arena_descriptors: int


def _thirty_saves(run):
    gc.disable()
    model = torch.nn.Linear(2048, 2048)
    state = {"model": model, "optim": torch.optim.Adam(model.parameters()), "losses": torch.zeros(0)}
    model(torch.ones(2048)).sum().backward()
    state["optim"].step()
    process = psutil.Process()
    usage = []
    with Checkpointer(run, state) as ckpt:
        for _ in range(30):
            state["losses"] = torch.cat([state["losses"], torch.ones(1)])
            ckpt.save(1).wait()
            usage.append(Usage(process.memory_info().rss, process.num_fds(), *arenas()))
    return usage, arenas()


@pytest.mark.slow
def test_memory_stays_flat_and_the_arena_is_freed_without_the_collector(run):
    usage, left = passes_on_ranks(0, _thirty_saves, run)[0]
    early = min(each.resident_bytes for each in usage[5:15])
    late = min(each.resident_bytes for each in usage[20:])
    assert late - early < 100e6  # The allocator may keep a few freed batches. One for each save is 200 MB.
    assert len({(each.descriptors, each.arena_bytes, each.arena_descriptors) for each in usage[1:]}) == 1
    state_bytes = 3 * 2049 * 2048 * 4  # The weights and the bias, and Adam's two moments of each.
    assert 0 < usage[0].arena_bytes - state_bytes <= 2 * os.sysconf("SC_PAGE_SIZE")
    assert left == (0, 0)


def _held_after_each_round(url):
    """How many buffers are held after each of several saves and loads, with the garbage collector off.

    Small objects do not count, since aiohttp leaves some in cycles.
    """
    gc.disable()
    tracemalloc.start()
    state = {"a": torch.rand(1 << 21)}
    held = []
    with Checkpointer(url, state, keep=1) as ckpt:
        for step in range(1, 9):
            ckpt.save(step).wait()
            ckpt.save(step).wait()  # Its commit meets a file that exists, and so goes through an exception.
            streamckpt.load(url, state)
            held.append(sum(trace.size >= 1 << 20 for trace in tracemalloc.take_snapshot().traces))
    return held


@pytest.mark.slow
def test_the_buffers_of_saves_and_loads_are_freed_without_the_collector(disk_or_s3):
    held = passes_on_ranks(0, _held_after_each_round, disk_or_s3)[0]
    assert min(held[-2:]) - held[0] < 5  # A thread that starts late has up to three of its own.


def _window(url):
    """The peak memory of a save beyond its arena of 512 MiB, and that of a load."""
    state = {f"t{n}": torch.rand(1 << 24) for n in range(8)}
    peaks = {}
    with peak_growth(peaks, "save"):
        streamckpt.save(url, state)
    with peak_growth(peaks, "load"):
        streamckpt.load(url, state)
    return peaks["save"] - (512 << 20), peaks["load"]


@pytest.mark.slow
@pytest.mark.parametrize("requests", [4, 32])
def test_memory_beyond_the_arena_is_a_window_that_follows_the_settings(disk_or_s3, monkeypatch, requests):
    monkeypatch.setenv(concurrency.THREADS, "2")
    monkeypatch.setenv(concurrency.READS, str(requests))
    monkeypatch.setenv(concurrency.WRITES, str(requests if "://" in disk_or_s3 else 2))
    more = (requests - 4) * (concurrency.REQUEST_BYTES if "://" in disk_or_s3 else concurrency.FILE_RANGE_BYTES)
    assert max(passes_on_ranks(0, _window, disk_or_s3)[0]) < 256e6 + more


class ArenasOfWorker(Dataset):
    """Its one item is what `arenas` finds in the process that loads it."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return arenas()


def _forks(run):
    with Checkpointer(run, {"a": torch.ones(1 << 20)}) as ckpt:
        ckpt.save(1).wait()
        (seen,) = DataLoader(ArenasOfWorker(), None, num_workers=1, multiprocessing_context="fork")
        return arenas(), tuple(seen)


def test_forked_workers_do_not_keep_the_arena_alive(run):
    (mapped, descriptors), in_worker = passes_on_ranks(0, _forks, run)[0]
    assert mapped > 4 << 20
    assert descriptors == 1
    assert in_worker == (0, 0)


def _too_large(run):
    with pytest.raises(streamckpt.HostMemoryError, match=r"needs 70.4 TB of memory, but .* free"):
        streamckpt.save(run, {"a": torch.ones(1).expand(1 << 44)})
    return arenas()


def test_a_state_too_large_for_the_host_is_refused_before_any_allocation(run):
    assert passes_on_ranks(0, _too_large, run)[0] == (0, 0)
    assert os.listdir(run) == []


# The line in /proc/self/cgroup, the folder that has the limit, the two files there, and the field for the page cache.
CGROUPS = {
    "v1": ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    "v2": ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
    "container": ("0::/", ".", "memory.max", "memory.current", "inactive_file"),
}


def _in_a_cgroup(folder):
    cpu.PROC = cpu.CGROUPS = folder
    own = {"a": torch.zeros(10_000_000, dtype=torch.uint8)}
    streamckpt.save(folder / "once", own)
    with pytest.raises(streamckpt.HostMemoryError, match="needs 20.0 MB of memory, but cgroup .* has 15.0 MB free"):
        streamckpt.save(folder / "twice", own, per_rank="a")


@pytest.mark.parametrize("version", CGROUPS)
def test_the_ranks_in_a_cgroup_are_counted_together(tmp_path, version):
    line, level, limit, usage, cache = CGROUPS[version]
    files = {limit: "100000000", usage: "90000000", "memory.stat": f"anon 1\n{cache} 5000000", f"step/{limit}": "max"}
    tree = {f"{level}/{name}": text for name, text in files.items()}
    tree["self/cgroup"] = line
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    passes_on_ranks(2, _in_a_cgroup, tmp_path)
