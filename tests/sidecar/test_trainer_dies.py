"""A save that is staged commits although its trainers are killed, and one that is not leaves nothing behind."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

import streamckpt
from streamckpt import Checkpointer
from streamckpt.sidecar.client import SidecarClient
from streamckpt.state.snapshot import staging
from tests.sidecar.trainers import KILLED, data_files, die, killed_once_staged, node_of, trained
from tests.support import sidecars
from tests.support.compare import assert_same, counting
from tests.support.ranks import on_ranks
from tests.support.runs import noise, steps
from tests.support.sidecars import until


def _assert_latest_is_trained_once(url):
    found = streamckpt.load(url).state
    expected = trained(1)
    assert_same(found["model"]["weight"], expected["model"].weight.detach())
    assert_same(found["optim"]["state"], expected["optim"].state_dict()["state"])


@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
def test_a_staged_save_commits_after_all_trainers_are_killed(disk_or_s3, sidecar, overlap):
    sidecar.hold()
    assert on_ranks(2, killed_once_staged, disk_or_s3, [sidecar], overlap) == [KILLED] * 2
    assert steps(disk_or_s3) == []
    sidecar.let_go()
    sidecar.idle()
    _assert_latest_is_trained_once(disk_or_s3)


def _killed_while_the_sidecar_is_stopped(url, sidecar):
    state = trained(1)
    with Checkpointer(url, state, daemon=sidecar.socket) as ckpt:
        ckpt.save(1).wait()
        sidecar.signal(signal.SIGSTOP)
        ckpt.save(2)
        state["optim"].step()
        die()


def test_a_save_that_the_sidecar_has_not_even_read_commits_with_its_own_values(disk_or_s3, sidecar):
    assert on_ranks(0, _killed_while_the_sidecar_is_stopped, disk_or_s3, sidecar) == [KILLED]
    sidecar.signal(signal.SIGCONT)
    until(lambda: steps(disk_or_s3) == [1, 2])
    _assert_latest_is_trained_once(disk_or_s3)


def _one_dies_unstaged(url, nodes, moment):
    """Rank 1 ends at the given moment of step 2's save, once rank 0 is writing its part."""

    def die_once_rank_0_writes(*_):
        nodes[0].held()
        die()

    def exit_once_rank_0_writes(*_):
        nodes[0].held()
        sys.exit()

    state = {"own": noise(dist.get_rank())}
    with Checkpointer(url, state, daemon=node_of(nodes).socket, per_rank="own") as ckpt:
        ckpt.save(1).wait()
        node_of(nodes).hold()
        if dist.get_rank() == 1:
            if moment == "while staging":
                staging.Stager._start = die_once_rank_0_writes
            elif moment == "before staging":
                SidecarClient.begin = die_once_rank_0_writes
            else:
                SidecarClient.begin = exit_once_rank_0_writes
                with pytest.raises(SystemExit), ckpt:
                    ckpt.save(2)
                die()
        ckpt.save(2)
        die()


@pytest.mark.parametrize("moment", ["while staging", "before staging", "interrupted"])
def test_a_snapshot_that_one_rank_had_not_staged_is_dropped_everywhere(request, disk_or_s3, new_sidecar, moment):
    nodes = [new_sidecar().start("--retain-memory", 0) for _ in range(2)]
    assert on_ranks(2, _one_dies_unstaged, disk_or_s3, nodes, moment) == [KILLED] * 2
    for node in nodes:  # The gate stays shut, so rank 0's upload is cut off.
        found = node.status_once(lambda status: not status["jobs"])
        assert "before it had staged" in found["failures"][0]["message"]
        until(lambda node=node: "streamckpt-arena" not in str(psutil.Process(node.pid).memory_maps()))
    assert steps(disk_or_s3) == [1]
    assert data_files(disk_or_s3, 2) == []
    if disk_or_s3.startswith("s3"):
        assert request.getfixturevalue("s3_server").uploads(disk_or_s3) == []


TORCHRUN_JOB = """
import os, signal, sys, torch, torch.distributed as dist, streamckpt
dist.init_process_group("gloo")
for url in sys.argv[1:]:
    streamckpt.Checkpointer(url, {"a": torch.arange(1 << 20)}, daemon=True).save(7)
dist.barrier()
if dist.get_rank() == 1:
    os._exit(3)
signal.pause()
"""


@pytest.mark.slow
def test_torchrun_tears_the_job_down_and_the_sidecar_that_it_started_commits(run, s3_run, tmp_path, runtime_folder):
    script = tmp_path / "job.py"
    script.write_text(TORCHRUN_JOB)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    slow = {"STREAMCKPT_DAEMON_BANDWIDTH": "1MB"}
    done = subprocess.run(  # It returns, so the sidecar holds none of its pipes.
        [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", script, run, s3_run],
        capture_output=True,
        text=True,
        env=os.environ | slow,
    )
    assert done.returncode == 1, done.stderr
    assert "exitcode  : 3" in done.stderr, done.stderr
    (log,) = runtime_folder.glob("*/*.log")
    assert log.read_text().count("is ready") == 1
    assert "already serving" not in log.read_text()
    assert sidecars.command("stop").returncode == 0
    for url in (run, s3_run):
        assert_same(streamckpt.load(url, step=7).state["a"], torch.arange(1 << 20))


def _forks_and_dies(url, sidecar, pipe):
    with Checkpointer(url, {"a": counting(3)}, daemon=sidecar.socket) as ckpt:
        ckpt.save(1).wait()
        is_worker = os.fork() == 0
        if is_worker:
            pipe.read_text()
            os._exit(0)
        die()


def test_a_forked_worker_does_not_hide_the_trainers_death(run, sidecar, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    trainer = threading.Thread(target=on_ranks, args=(0, _forks_and_dies, run, sidecar, pipe))
    trainer.start()
    with open(pipe, "w"):  # The worker lives until this closes.
        until(lambda: sidecar.status()["memory"]["retained_bytes"])
    trainer.join()
