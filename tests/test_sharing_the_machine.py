"""How much of the machine a save takes, and when."""

import logging
import os
import threading

import psutil
import pytest
import torch

import streamckpt
from streamckpt import Checkpointer
from streamckpt.engine import machine, runtime
from streamckpt.state import host_copy
from tests.support import models
from tests.support.compare import assert_same, counting
from tests.support.faults import stalled_writer
from tests.support.ranks import passes_on_ranks
from tests.support.runs import steps


@pytest.mark.parametrize(
    ("affinity", "files", "environment", "expected"),
    [
        (64, {}, {}, 4),
        (3, {}, {}, 3),
        (64, {"self/cgroup": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, {}, 2),
        (64, {"self/cgroup": "3:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, {}, 3),
        (64, {"self/cgroup": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, {}, 4),
        (24, {}, {"LOCAL_WORLD_SIZE": "8"}, 3),
        (64, {"self/cgroup": "0::/", "cpu.max": "1600000 100000"}, {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 2),
        (3, {}, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 3),
        (2, {}, {"LOCAL_WORLD_SIZE": "8"}, 1),
        (3, {}, {"LOCAL_WORLD_SIZE": "many"}, 3),
    ],
)
def test_the_threads_fit_the_cores_of_a_rank(tmp_path, monkeypatch, affinity, files, environment, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for name in ("PROC", "CGROUPS"):
        monkeypatch.setattr(machine, name, tmp_path)
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)))
    assert runtime.thread_count(beside_training=False) == expected
    assert runtime.thread_count(beside_training=True) in (expected, max(expected - 1, 1))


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


def test_a_piece_whose_helper_was_interrupted_is_still_copied(monkeypatch):
    monkeypatch.setattr(host_copy, "_PIECE", 40)
    destination, source = torch.zeros(5, 7), counting(5, 7)
    copying = host_copy.HostCopy([(destination, source)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(host_copy.np, "copyto", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        copying.help()
    copying.finish()
    assert_same(destination, source)


def _warms_up(run):
    state, rank = models.build("fsdp2") | {"large": torch.ones(8 << 20)}, torch.distributed.get_rank()
    before = psutil.Process().memory_info().shared
    with Checkpointer(run, state, every=None if rank else 3, per_rank="large") as ckpt:
        for step in ckpt.steps(3):
            if step == 1:
                ckpt._job().runtime.pool.submit(int).result()
                arena = ckpt._job().stager.arena
                assert arena.generation == 0 and psutil.Process().memory_info().shared - before >= 32 << 20
            models.train(state)
        assert ckpt._job().stager.arena is arena


def test_the_arena_is_ready_before_the_first_save(run, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000")  # One thread in the pool, so that its work ends in order.
    passes_on_ranks(2, _warms_up, run)


def test_a_state_that_cannot_be_saved_yet_is_only_logged(run, caplog):
    with Checkpointer(run, state := {"later": object()}, every=3) as ckpt:
        for step in ckpt.steps(3):
            state["later"] = step or state["later"]
    assert steps(run) == [3] and streamckpt.load(run).state == {"later": 2}
    assert [record.levelno for record in caplog.records if "first save will fail: later" in record.message] == [
        logging.WARNING
    ]


class Restless:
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
