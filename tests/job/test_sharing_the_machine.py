"""How much of the machine a save takes, and when."""

import logging
import os
import threading

import psutil
import pytest
import torch

import streamckpt
from streamckpt import Checkpointer
from streamckpt.engine.host import concurrency, cpu
from streamckpt.engine.write import data_files
from streamckpt.state.tensors import host_copy
from tests.support import models
from tests.support.compare import assert_same, counting
from tests.support.faults import intercept, stalled_writer
from tests.support.ranks import passes_on_ranks
from tests.support.runs import steps
from tests.support.slots import only_slot


def pretend(monkeypatch, folder, *, affinity, files=(), environment=(), free=1 << 40):
    """Pretends to be a machine of 128 cores, of which this process may use `affinity`, and returns its share.

    `files` are what /proc and the cgroup file system hold. Both are mocked in `folder`.
    """
    contents = {"meminfo": f"MemAvailable: {free >> 10} kB"} | dict(files)
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    for name in ("PROC", "CGROUPS"):
        monkeypatch.setattr(cpu, name, folder)
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)))
    return concurrency.MachineShare.of_this_rank()


@pytest.mark.parametrize(
    ("affinity", "files", "environment", "expected"),
    [
        (128, {}, {}, (32, 32)),
        (3, {}, {}, (3, 2)),
        (128, {"self/cgroup": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, {}, (2, 1)),
        (
            128,
            {"self/cgroup": "3:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"},
            {},
            (3, 2),
        ),
        (20, {"self/cgroup": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, {}, (20, 10)),
        (24, {}, {"LOCAL_WORLD_SIZE": "8"}, (3, 2)),
        (104, {}, {"LOCAL_WORLD_SIZE": "8"}, (13, 6)),
        (128, {"self/cgroup": "0::/", "cpu.max": "1600000 100000"}, {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, (2, 1)),
        (5, {}, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, (5, 4)),
        (2, {}, {"LOCAL_WORLD_SIZE": "8"}, (1, 1)),
        (3, {}, {"LOCAL_WORLD_SIZE": "many"}, (3, 2)),
        (128, {"meminfo": f"MemAvailable: {3 << 20} kB"}, {}, (6, 6)),
        (3, {}, {"STREAMCKPT_THREADS": " 9"}, (9, 9)),
    ],
)
def test_the_threads_fit_the_cores_of_a_rank(tmp_path, monkeypatch, affinity, files, environment, expected):
    share = pretend(monkeypatch, tmp_path, affinity=affinity, files=files, environment=environment)
    assert (concurrency.codec_threads(share), concurrency.codec_threads(share, beside_training=True)) == expected


@pytest.mark.parametrize(
    ("free", "environment", "disk", "network"),
    [
        (1 << 40, {}, (48, 8), (64, 64)),
        (1 << 40, {"LOCAL_WORLD_SIZE": "8"}, (19, 8), (32, 32)),
        (32 << 30, {"LOCAL_WORLD_SIZE": "8"}, (8, 2), (12, 12)),
        (1 << 30, {}, (3, 1), (6, 4)),
        (1 << 30, {"STREAMCKPT_READS": "100", "STREAMCKPT_WRITES": "2", "STREAMCKPT_THREADS": ""}, (100, 2), (100, 2)),
    ],
)
def test_the_requests_in_flight_fit_the_node_and_its_memory(tmp_path, monkeypatch, free, environment, disk, network):
    share = pretend(monkeypatch, tmp_path, affinity=104, environment=environment, free=free)
    assert concurrency.in_flight(share, local=True)[:2] == disk
    assert concurrency.in_flight(share, local=False)[:2] == network


@pytest.mark.parametrize("name", ["STREAMCKPT_THREADS", "STREAMCKPT_READS", "STREAMCKPT_WRITES"])
@pytest.mark.parametrize("text", ["0", "-1", "2.5", "many", "513", "\x1b[2J", "9" * 5000])
def test_a_bad_setting_is_named_before_anything_is_written(run, monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(streamckpt.UsageError, match=f"^{name} must be an integer from 1 to 512") as raised:
        streamckpt.save(run, {})
    assert "\x1b" not in str(raised.value)
    assert not run.exists()


@pytest.mark.hooks_storage
def test_several_files_go_to_a_disk_at_once_and_as_many_ranges_come_back(run, monkeypatch, mode):
    monkeypatch.setattr(data_files, "_LEAST_FILE_SIZE", 1 << 20)
    monkeypatch.setenv("STREAMCKPT_WRITES", "9")
    monkeypatch.setenv("STREAMCKPT_READS", "9")
    monkeypatch.setattr(data_files, "FILE_SIZE", 8 << 20)
    state = {"a": counting(18 << 20)}
    together = threading.Barrier(9)

    def wait_for_the_others(call, key, *_):
        if key.endswith(".data") and call != "delete":
            together.wait(30)

    with intercept(wait_for_the_others):
        streamckpt.save(run, state, compression="none")
        assert_same(streamckpt.load(run).state, state)
    assert len(list(run.rglob("*.data"))) == 9


def test_a_state_is_cut_into_as_many_files_as_can_be_written_at_once(run, monkeypatch):
    monkeypatch.setattr(data_files, "_LEAST_FILE_SIZE", 2 << 20)
    monkeypatch.setenv("STREAMCKPT_WRITES", "3")
    state = {"a": counting(5 << 20)}
    streamckpt.save(run, state, compression="none")
    assert sorted(file.stat().st_size >> 20 for file in run.rglob("*.data")) == [6, 7, 7]
    assert_same(streamckpt.load(run).state, state)


def test_the_codec_uses_as_many_threads_as_are_set_and_no_more(run, monkeypatch):
    monkeypatch.setenv("STREAMCKPT_THREADS", "6")
    encode = data_files.DataFileWriter._encode_batch
    together = threading.Barrier(6)
    threads = set()

    def encode_together(*arguments):
        threads.add(threading.get_ident())
        together.wait(30)
        return encode(*arguments)

    monkeypatch.setattr(data_files.DataFileWriter, "_encode_batch", encode_together)
    state = {"a": counting(24 << 20)}
    streamckpt.save(run, state)
    assert len(threads) == 6
    assert_same(streamckpt.load(run).state, state)


def _cores_of_the_background(run):
    def cores():
        ours = [each for each in threading.enumerate() if each.name.startswith("streamckpt-")]
        return {len(os.sched_getaffinity(each.native_id)) for each in ours if each.name != "streamckpt-watchdog"}

    everything = len(os.sched_getaffinity(0))
    with stalled_writer() as go, Checkpointer(run, {"a": counting(9)}) as ckpt:
        handle = ckpt.save(1)
        assert everything - 1 in cores() and len(os.sched_getaffinity(0)) == everything
        go.set()
        ckpt.wait()
        assert handle.done() and cores() == {everything}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_the_background_keeps_off_the_training_core_until_training_waits(run):
    passes_on_ranks(0, _cores_of_the_background, run)


def test_a_slice_whose_helper_was_interrupted_is_still_copied(monkeypatch):
    monkeypatch.setattr(host_copy, "_SLICE_BYTES", 40)
    destination, source = torch.zeros(5, 7), counting(5, 7)
    copying = host_copy.HostCopy([(destination, source)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(host_copy.np, "copyto", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        copying.copy_remaining()
    copying.finish()
    assert_same(destination, source)


def _warms_up(run):
    state, rank = models.build("fsdp2") | {"large": torch.ones(8 << 20)}, torch.distributed.get_rank()
    before = psutil.Process().memory_info().shared
    with Checkpointer(run, state, every=None if rank else 3, per_rank="large") as ckpt:
        for step in ckpt.steps(3):
            if step == 1:
                only_slot(ckpt).memory.wait()
                arena = only_slot(ckpt).arena
                assert arena.generation == 0 and psutil.Process().memory_info().shared - before >= 32 << 20
            models.train(state)
        assert only_slot(ckpt).arena is arena


def test_the_arena_is_ready_before_the_first_save(run):
    passes_on_ranks(2, _warms_up, run)


def test_a_state_that_cannot_be_saved_yet_is_only_logged(run, caplog):
    state = {"later": object()}
    with Checkpointer(run, state, every=3) as ckpt:
        for step in ckpt.steps(3):
            if step > 0:
                state["later"] = step
    assert steps(run) == [3]
    assert streamckpt.load(run).state == {"later": 2}
    levels = [record.levelno for record in caplog.records if "first save will fail: later" in record.message]
    assert levels == [logging.WARNING]


class Restless:
    """An object whose `state_dict` draws a random number, or raises `trouble`."""

    def __init__(self, trouble=None):
        self.trouble = trouble

    def state_dict(self):
        if self.trouble:
            raise self.trouble
        return {"drawn": torch.rand(()).item()}

    def load_state_dict(self, state):
        pass


def test_planning_ahead_draws_no_random_number_and_hides_no_error_of_the_user(tmp_path):
    torch.manual_seed(0)
    with Checkpointer(tmp_path / "a", {"it": Restless()}, every=9) as ckpt:
        ckpt.maybe_save(1)
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(0))
    with Checkpointer(tmp_path / "b", {"it": Restless(TimeoutError())}, every=9) as ckpt, pytest.raises(TimeoutError):
        ckpt.maybe_save(1)


def _not_ready_at_the_first_step(run):
    restless = Restless(AttributeError() if torch.distributed.get_rank() else None)
    with Checkpointer(run, {"it": restless}) as ckpt:
        for step in ckpt.steps(2):
            if step == 1:
                restless.trouble = None


def test_without_a_schedule_a_state_need_not_be_readable_before_its_save(run):
    passes_on_ranks(2, _not_ready_at_the_first_step, run)
    assert steps(run) == [2]
