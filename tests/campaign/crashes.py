"""A power cut at every storage call and every fsync. What was not yet synced is kept, lost, or some of each."""

import contextlib
import os
import random
import shutil
import stat
import threading
from collections import Counter
from unittest import mock

import torch

import streamckpt
from streamckpt import Checkpointer
from tests.support import runs
from tests.support.compare import assert_same, counting
from tests.support.faults import intercept


def version(number):
    """Two chunks, of which the second changes at every third save only."""
    return {"fast": counting(50, start=number), "slow": counting(50, start=number // 3, dtype=torch.int16), "n": number}


class Disk:
    """Knows each folder's entries and each file's bytes as of their last fsync."""

    def __init__(self, root, chance):
        self.root, self.chance, self.lock = root, chance, threading.Lock()
        self.synced, self.held, self.images, self.reported, self.moments = {}, {}, {}, 0, 0

    def _hold(self, path):
        """Open, so that its number is not used again, and it can be read once it is deleted."""
        descriptor = os.open(path, os.O_RDONLY)
        if self.held.setdefault(inode := os.fstat(descriptor).st_ino, descriptor) != descriptor:
            os.close(descriptor)
        return inode

    def _now(self, inode):
        descriptor = self.held[inode]
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return os.pread(descriptor, 1 << 24, 0)
        entries = {}
        for name in os.listdir(descriptor):
            with contextlib.suppress(FileNotFoundError):
                entries[name] = self._hold(f"/proc/self/fd/{descriptor}/{name}")
        return entries

    def _image(self, inode, path, survives):
        now = self._now(inode)
        then = self.synced.get(inode, type(now)())
        if isinstance(now, bytes):
            yield path, now if survives() else then
            return
        yield path, None
        for name in sorted(now | then):
            if child := (now if survives() else then).get(name):
                yield from self._image(child, f"{path}/{name}", survives)

    def cut(self, *_):
        with self.lock:
            self.moments += 1
            for survives in (lambda: True, lambda: False, lambda: self.chance.random() < 0.5):
                self.images[tuple(self._image(self._hold(self.root), ".", survives))] = self.reported

    def fsync(self, descriptor):
        self.cut()
        with self.lock:
            inode = self._hold(f"/proc/self/fd/{descriptor}")
            self.synced[inode] = self._now(inode)

    def close(self):
        for descriptor in self.held.values():
            os.close(descriptor)


def _saves(run, disk, steps, **options):
    with Checkpointer(run, state := version(0), daemon=False, **options) as ckpt:
        for number, step in enumerate(steps, 1):
            state.update(version(number))
            ckpt.save(step).wait()
            disk.reported = number
            disk.cut()


def _prune(run, disk):
    _saves(run, disk, [1, 2, 3, 4], incremental=True)
    disk.images.clear()
    assert runs.prune(run, 1).removed == [1, 2, 3]


SCENARIOS = {
    "save": lambda run, disk: _saves(run, disk, [1, 2]),
    "overwrite": lambda run, disk: _saves(run, disk, [1, 1, 1], incremental=True),
    "retention": lambda run, disk: _saves(run, disk, [1, 2, 3], keep=1),
    "incremental clean-up": lambda run, disk: _saves(run, disk, [1, 2, 3, 4], keep=1, incremental=True),
    "prune": _prune,
}


def _recover(run, reported):
    for each in streamckpt.checkpoints(run):
        found = streamckpt.load(run, step=each.step).state
        assert_same(found, version(found["n"]))
    with Checkpointer(run, state := version(0), keep=1, incremental=True, daemon=False) as ckpt:
        step = ckpt.resume()
        assert state["n"] >= reported
        assert_same(state, version(state["n"]))
        ckpt.save(step + 1)
    assert_same(streamckpt.load(run).state, state)
    assert not list(run.glob("step-*/**/.*.tmp"))


def campaign(folder, name, count=None, seed=0):
    """Checks `count` of the disks that a cut can leave, or all."""
    (root := folder / "disk").mkdir()
    with contextlib.closing(Disk(root, chance := random.Random(seed))) as disk:
        with intercept(disk.cut), mock.patch("os.fsync", disk.fsync):
            SCENARIOS[name](root / "run", disk)
        disk.cut()
    images = list(disk.images.items())
    for image, reported in images if count is None else chance.sample(images, min(count, len(images))):
        shutil.rmtree(root)
        for path, data in image:
            (root / path).mkdir() if data is None else (root / path).write_bytes(data)
        with mock.patch("os.fsync"):
            _recover(root / "run", reported)
    shutil.rmtree(root)
    return Counter({"moments": disk.moments, "distinct disks": min(count or len(images), len(images))})
