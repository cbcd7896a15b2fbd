"""A local disk gets every byte durably, whatever its file system lacks."""

import collections
import contextlib
import errno
import fcntl
import os

import aiofiles
import numpy as np
import pytest
import torch

import streamckpt
from streamckpt.engine.host.runtime import Runtime
from streamckpt.storage import direct_io, final_name
from tests.support.compare import counting

MIB = 1 << 20
PAGE = 4096


def test_all_is_synced_before_the_commit_and_the_commit_too(run, monkeypatch):
    synced_inodes = []
    synced_before_commit = set()
    real_fsync = os.fsync
    real_link = os.link

    def fsync(descriptor):
        real_fsync(descriptor)
        synced_inodes.append(os.fstat(descriptor).st_ino)

    def link(source, target):
        if target.endswith("meta.json"):
            synced_before_commit.update(synced_inodes)
            synced_inodes.clear()
        real_link(source, target)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "link", link)

    streamckpt.save(run, {"a": counting(3)})

    for path in [run.parent, run, *run.rglob("*")]:
        assert path.stat().st_ino in synced_before_commit, path
    synced_after_commit = synced_inodes
    assert (run / "step-00000000").stat().st_ino in synced_after_commit


def test_a_file_system_without_hard_links_holds_a_run(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "no links")

    monkeypatch.setattr(os, "link", refuse)

    streamckpt.save(run, {"a": 1}, overwrite=True)
    streamckpt.save(run, {"a": 2}, overwrite=True)

    assert streamckpt.load(run).state == {"a": 2}


def random_bytes(size, *, aligned):
    """Random bytes that begin at a page boundary, or else one byte after it."""
    start = 0 if aligned else 1
    data = direct_io.aligned_buffer(size + 1)[start : start + size]
    data[:] = np.random.default_rng(0).integers(256, size=size)
    return data


def append_in_blocks(path, data, block_sizes):
    path.touch()
    with contextlib.closing(direct_io.Appender(str(path))) as file:
        start = 0
        for size in block_sizes:
            file.write(data[start : start + size].data)
            start += size
        file.sync()


def read_from_disk(path, start, stop):
    with Runtime(path.parent, None) as runtime:
        return runtime.run(runtime.storage.read(path.name, start, stop))


def make_trouble(monkeypatch, trouble):
    """Makes the disk misbehave in that way. Returns a list that records for each write whether it was direct."""
    real_writev = os.writev
    was_direct = []

    def writev(descriptor, parts):
        is_direct = bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)
        was_direct.append(is_direct)
        if trouble == "refused write" and is_direct and len(was_direct) > 1:
            raise OSError(errno.EINVAL, "another alignment")
        if trouble == "short writes":
            most = MIB + PAGE if is_direct else MIB
            parts = [parts[0][:most]]
        return real_writev(descriptor, parts)

    monkeypatch.setattr(os, "writev", writev)
    monkeypatch.setattr(direct_io, "is_on_disk", lambda _: trouble != "not a disk")
    return was_direct


@pytest.mark.parametrize("trouble", [None, "not a disk", "refused write", "short writes"])
@pytest.mark.parametrize("aligned", [False, True])
def test_blocks_of_any_size_reach_the_disk_past_the_cache_or_through_it(tmp_path, monkeypatch, aligned, trouble):
    block_sizes = [5, MIB + 3, 0, 5 * MIB, PAGE - 5, 4 * MIB + PAGE - 3, 77]
    data = random_bytes(sum(block_sizes), aligned=aligned)
    path = tmp_path / "file"
    was_direct = make_trouble(monkeypatch, trouble)

    append_in_blocks(path, data, block_sizes)

    assert path.read_bytes() == data.tobytes()
    assert not was_direct[-1], "the tail is not a whole page"
    ranges = [(0, len(data)), (PAGE + 1, 3 * MIB), (8 * MIB, 99 * MIB), (len(data), 99 * MIB), (50 * MIB, 60 * MIB)]
    for start, stop in ranges:
        assert read_from_disk(path, start, stop) == data[start:stop].tobytes()

    should_be_direct = trouble != "not a disk"
    if should_be_direct and not any(was_direct):
        pytest.skip("this file system has no direct writes")
    assert any(was_direct) == should_be_direct


def test_off_a_disk_every_file_is_written_and_read_through_aiofiles(run, monkeypatch):
    real_open = aiofiles.open
    modes_by_name = collections.defaultdict(set)

    def open_and_note(path, mode, **options):
        modes_by_name[final_name(os.path.basename(path))].add(mode)
        return real_open(path, mode, **options)

    monkeypatch.setattr(aiofiles, "open", open_and_note)
    monkeypatch.setattr(direct_io, "is_on_disk", lambda _: False)
    tensor = torch.randn(3 * MIB)

    streamckpt.save(run, {"a": tensor})

    assert torch.equal(streamckpt.load(run).state["a"], tensor)
    files = [path.name for path in run.glob("step-*/**/*") if path.is_file()]
    assert len(files) == 3
    assert all(modes_by_name[name] == {"r+b", "rb"} for name in files)


def test_encoded_blocks_go_to_a_disk_from_where_they_lie(run, monkeypatch):
    monkeypatch.setenv("STREAMCKPT_THREADS", "1")
    make_trouble(monkeypatch, None)
    lines_up = direct_io.Appender._lines_up
    answers = []

    def lines_up_and_note(appender, data):
        answers.append(lines_up(appender, data))
        return answers[-1]

    monkeypatch.setattr(direct_io.Appender, "_lines_up", lines_up_and_note)

    streamckpt.save(run, {"a": torch.randn(8 * MIB)})

    if not answers:
        pytest.skip("this file system has no direct writes")
    assert all(answers)
