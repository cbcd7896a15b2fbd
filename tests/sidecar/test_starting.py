"""Starting a sidecar, by hand or on demand, and attaching to it."""

import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

import streamckpt
from bench import earlier
from streamckpt import Checkpointer, DaemonError
from streamckpt.sidecar import launch
from tests.sidecar.trainers import save_once
from tests.support import sidecars
from tests.support.compare import counting
from tests.support.ranks import passes_on_ranks, run_script
from tests.support.sidecars import command, link_of, until


def test_it_imports_no_torch(new_sidecar, s3_run):
    sidecar = new_sidecar().start(under=[])
    save_once(s3_run, sidecar.socket)
    assert not [each.path for each in psutil.Process(sidecar.pid).memory_maps() if "torch" in each.path]


def test_the_variable_attaches_and_false_overrides_it(tmp_path, sidecar, monkeypatch):
    monkeypatch.setenv("STREAMCKPT_DAEMON", sidecar.socket)
    save_once(tmp_path / "a", None)
    save_once(tmp_path / "b", False)
    streamckpt.save(tmp_path / "c", {})
    assert [each["run"] for each in sidecar.status()["runs"]] == [str(tmp_path / name) for name in "ac"]


def test_it_waits_for_a_sidecar_that_is_starting(run, new_sidecar, monkeypatch):
    late = new_sidecar()

    def refused_first(*arguments):
        try:
            return launch.reach(*arguments)
        finally:
            if late.pid is None:
                late.start(wait=False)

    monkeypatch.setattr("streamckpt.sidecar.client.reach", refused_first)
    save_once(run, late.socket)
    assert late.status()["runs"][0]["commits"] == 1


def test_no_sidecar_is_an_error_on_entry(run, new_sidecar):
    with pytest.raises(DaemonError, match="(?s)Could not attach.*No such file.*streamckpt-daemon serve"):
        save_once(run, new_sidecar().socket, timeout=1)
    for bad in (3, "", "/" + "x" * 107):
        with pytest.raises(streamckpt.UsageError, match="socket"):
            save_once(run, bad)
    for name in ("status", "stop"):
        done = command(name, "--socket", new_sidecar().socket)
        assert done.returncode == 1
        assert done.stderr.startswith("DaemonError: No sidecar answers")


def _starts_its_own(run):
    with Checkpointer(run, {"a": counting(3)}, daemon=True) as ckpt:
        ckpt.save(1).wait()
        pid = sidecars.status(launch.default_address().path)["pid"]
        started = psutil.Process(pid)
        assert os.getsid(pid) == pid
        assert started.nice() >= 10
        assert started.cwd() == "/"
        assert not [name for name in started.environ() if name.startswith("AWS_")]
        log = launch.default_address().log
        standard_streams = [os.readlink(f"/proc/{pid}/fd/{number}") for number in (0, 1, 2)]
        assert standard_streams == [os.devnull, log, log]
        dist.barrier()
    return pid


def test_racing_ranks_start_one_sidecar_which_exits_once_idle(run, runtime_folder, monkeypatch):
    monkeypatch.setenv("STREAMCKPT_DAEMON_IDLE_EXIT", "2s")
    assert len(set(passes_on_ranks(4, _starts_its_own, run))) == 1
    (log,) = runtime_folder.glob("*/*.log")
    until(lambda: "stopped" in log.read_text())
    assert re.findall("is ready|already serving|idle for", log.read_text()) == ["is ready", "idle for"]
    assert not list(runtime_folder.glob("*/*.sock"))


def test_its_own_sidecar_is_started_again_after_it_died(run, runtime_folder):
    with Checkpointer(run, {"a": counting(3)}, daemon=True) as ckpt:
        first = psutil.Process(sidecars.status(launch.default_address().path)["pid"])
        first.kill()
        until(lambda: link_of(ckpt).lost and not first.is_running())
        with pytest.warns(streamckpt.CheckpointWarning, match=r"its log is .*\.log"):
            ckpt.save(1).wait()
        assert sidecars.status(launch.default_address().path)["runs"][0]["commits"] == 1


def test_a_start_that_fails_points_to_the_log(run, runtime_folder, monkeypatch):
    monkeypatch.setenv("STREAMCKPT_DAEMON_BANDWIDTH", "fast")
    with pytest.raises(DaemonError, match=r"its log is .*v2.log\) exited with status 2"):
        save_once(run, True)
    assert "--bandwidth must be a size" in next(runtime_folder.glob("*/*.log")).read_text()
    next(runtime_folder.iterdir()).chmod(0o777)
    with pytest.raises(DaemonError, match="not a folder of this user's alone"):
        save_once(run, True)


def test_two_jobs_with_sidecars_of_their_own_start_at_once(tmp_path, new_sidecar):
    sidecar_by_run = {str(tmp_path / name): new_sidecar().start(wait=False) for name in "ab"}
    jobs = [threading.Thread(target=save_once, args=(run, sidecar.socket)) for run, sidecar in sidecar_by_run.items()]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    for run, sidecar in sidecar_by_run.items():
        assert [each["run"] for each in sidecar.status()["runs"]] == [run]


def test_serve_refuses_a_socket_in_use_and_any_other_file(sidecar, tmp_path):
    assert "already serving" in command("serve", "--socket", sidecar.socket).stderr
    assert sidecar.status()
    assert "is not a socket" in command("serve", "--socket", sidecar.log).stderr
    assert sidecar.log.read_text()
    for option in ("--retain-for=5", "--allow-user=no such user", "--metrics=port"):
        done = command("serve", "--socket", f"{sidecar.socket}2", option)
        assert done.returncode == 2
        assert done.stderr.startswith(f"UsageError: {option.partition('=')[0]}")


def test_a_sidecar_that_hangs_on_entry_is_named(run, sidecar):
    sidecar.signal(signal.SIGSTOP)
    with pytest.raises(DaemonError, match=f"(?s)hangs.*process, {sidecar.pid}"):
        save_once(run, sidecar.socket, timeout=1)


def test_a_python_that_was_built_without_memfds_still_uses_a_sidecar(run, sidecar):
    """conda's Python is built that way."""
    code = """
        import fcntl, os, sys
        del os.memfd_create, os.MFD_CLOEXEC, fcntl.F_ADD_SEALS, fcntl.F_GET_SEALS, fcntl.F_SEAL_SHRINK
        import streamckpt
        streamckpt.save(sys.argv[1], {"a": 1}, 7, daemon=sys.argv[2])
    """
    assert run_script(code, run, sidecar.socket).stderr == ""
    assert [each["last_step"] for each in sidecar.status()["runs"]] == [7]


@pytest.mark.slow
def test_beside_a_sidecar_of_the_first_release(run, runtime_folder, tmp_path):
    if subprocess.run(["git", "cat-file", "-e", earlier.FIRST_RELEASE], cwd=earlier.ROOT).returncode:
        pytest.skip("needs the project's git history")
    earlier.check_out(earlier.FIRST_RELEASE, tmp_path)
    old_socket = Path(launch.default_address().path).with_name("v1.sock")
    command = [sys.executable, "-m", "streamckpt_daemon", "serve"]
    with subprocess.Popen(command, cwd=tmp_path, env=earlier.environment_of(tmp_path)) as old:
        try:
            until(old_socket.exists)
            with pytest.raises(streamckpt.DaemonError, match="(?s)speaks version 1.*same release"):
                Checkpointer(run, {}, snapshot_every=1, daemon=old_socket).__enter__()
            with Checkpointer(run, {}, snapshot_every=1) as ckpt:
                ckpt.maybe_save(1)
                until(lambda: sidecars.status(launch.default_address().path)["snapshots"])
                status = sidecars.status(launch.default_address().path)
                assert status["pid"] != old.pid and status["snapshots"][0]["step"] == 1
        finally:
            old.kill()
