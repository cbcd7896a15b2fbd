"""No save is lost when the sidecar dies, hangs or drains."""

import asyncio
import os
import signal
import threading

import pytest
import torch.distributed as dist

import streamckpt
from streamckpt import Checkpointer, CheckpointWarning
from tests.sidecar.trainers import (
    KILLED,
    data_files,
    killed_once_staged,
    shorten_patience,
)
from tests.support import sidecars
from tests.support.compare import assert_same, counting
from tests.support.ranks import on_ranks, passes_on_ranks
from tests.support.runs import noise, steps
from tests.support.sidecars import until


@pytest.mark.parametrize("moment", [".data", "rank-00000.json", "meta.json"])
def test_when_the_sidecar_dies_the_thread_finishes_and_a_new_one_is_attached_to(request, disk_or_s3, sidecar, moment):
    state = {"a": noise(1)}
    with Checkpointer(disk_or_s3, state, daemon=sidecar.socket) as ckpt:
        sidecar.hold(moment)
        handle = ckpt.save(1)
        state["a"] = noise(2)
        sidecar.held()
        with pytest.warns(CheckpointWarning, match="Lost the sidecar.*finishes step 1"):
            sidecar.kill()
            handle.wait()
        ckpt.save(2).wait()
        sidecar.let_go()
        sidecar.start()
        ckpt.save(3).wait()
        assert sidecar.status()["runs"][0]["last_step"] == 3
    assert len(data_files(disk_or_s3, 1)) == 1
    if disk_or_s3.startswith("s3"):
        assert request.getfixturevalue("s3_server").uploads(disk_or_s3) == []
    for step, seed in ((1, 1), (2, 2), (3, 2)):
        assert_same(streamckpt.load(disk_or_s3, step=step).state["a"], noise(seed))


def _loses_it_between_saves(url, sidecar):
    state = {"own": noise(dist.get_rank())}
    with Checkpointer(url, state, daemon=sidecar.socket, per_rank="own") as ckpt:
        ckpt.save(1).wait()
        dist.barrier()
        sidecar.signal(signal.SIGKILL)
        with pytest.warns(CheckpointWarning, match="Lost the sidecar"):
            ckpt.save(2).wait()
        state["own"].zero_()
        assert ckpt.resume() == 2
        assert_same(state["own"], noise(dist.get_rank()))


def test_all_ranks_go_on_without_a_sidecar_that_died_between_saves(disk_or_s3, sidecar):
    passes_on_ranks(2, _loses_it_between_saves, disk_or_s3, sidecar)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["unread", ".data", "rank-00000.json", "meta.json", "meta.json replaced"])
def test_a_stopped_sidecar_that_wakes_after_a_refill_changes_nothing(disk_or_s3, sidecar, monkeypatch, moment):
    state = {"a": noise(0)}
    with Checkpointer(disk_or_s3, state, daemon=sidecar.socket) as ckpt:
        ckpt.save(1 if "replaced" in moment else 0).wait()
        shorten_patience(ckpt)
        state["a"].copy_(noise(1))
        if moment == "unread":
            sidecar.signal(signal.SIGSTOP)
        else:
            sidecar.hold(moment)
        with pytest.warns(CheckpointWarning, match="Lost the sidecar.*did not answer"):
            handle = ckpt.save(1)
            if moment != "unread":
                sidecar.held()
                sidecar.signal(signal.SIGSTOP)
            handle.wait()
        monkeypatch.setattr("streamckpt.sidecar.client._REATTACH_SECONDS", 0)
        state["a"].copy_(noise(2))
        ckpt.save(1).wait()  # The same step again, so that a late commit would put older values in its place.
        before = streamckpt.checkpoints(disk_or_s3)
        sidecar.let_go()
        sidecar.signal(signal.SIGCONT)
        until(lambda: not sidecar.status()["jobs"])
        assert streamckpt.checkpoints(disk_or_s3) == before
        assert_same(streamckpt.load(disk_or_s3).state["a"], noise(2))
        assert len(data_files(disk_or_s3, 1)) == 1
        ckpt.save(2).wait()
        assert sidecar.status()["runs"][0]["last_step"] == 2


def test_a_sidecar_that_is_back_but_of_no_use_says_why_and_is_not_tried_at_each_save(run, sidecar, monkeypatch):
    tries = []

    async def absent(*_):
        await asyncio.sleep(0.2)
        tries.append("probe")
        return False

    with Checkpointer(run, {}, daemon=sidecar.socket) as ckpt, pytest.warns(streamckpt.CheckpointWarning) as caught:
        sidecar.kill()
        ckpt.save(0).wait()
        sidecar.start()
        monkeypatch.setattr("streamckpt.engine.run.probe.is_visible", absent)
        for step in (1, 2):
            ckpt.save(step).wait()
    assert len(tries) == 1
    assert "but it is not there" in str(caught[-1].message)


@pytest.mark.parametrize("how", ["SIGTERM", "stop"])
def test_it_drains_before_it_exits(disk_or_s3, sidecar, how):
    stopped = []

    def run_stop_command():
        stopped.append(sidecars.command("stop", "--socket", sidecar.socket))

    sidecar.hold()
    assert on_ranks(2, killed_once_staged, disk_or_s3, [sidecar], "none") == [KILLED] * 2
    stopping = threading.Thread(target=run_stop_command)
    if how == "SIGTERM":
        sidecar.signal(signal.SIGTERM)
    else:
        stopping.start()
    until(lambda: sidecar.status()["draining"])
    assert steps(disk_or_s3) == []
    assert not stopped
    sidecar.let_go()
    if how == "stop":
        stopping.join()
        assert stopped[0].returncode == 0
        assert steps(disk_or_s3) == [1]
    assert sidecar.wait() == 0
    assert streamckpt.verify(disk_or_s3).step == 1
    assert not os.path.exists(sidecar.socket)


def test_a_trainer_that_outlasts_the_drain_saves_by_itself(run, sidecar):
    with Checkpointer(run, {"a": counting(3)}, daemon=sidecar.socket) as ckpt:
        ckpt.save(1).wait()
        sidecar.signal(signal.SIGTERM)
        assert sidecar.wait() == 0
        with pytest.warns(CheckpointWarning, match="Lost the sidecar"):
            ckpt.save(2).wait()
    assert steps(run) == [1, 2]
