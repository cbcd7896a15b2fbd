"""The commit: which checkpoints exist, which is the latest, and what survives a crash."""

import itertools
import os
import shutil

import pytest

import streamckpt
from streamckpt import Checkpointer
from streamckpt.engine.commit import coordinator
from tests.support.compare import assert_same, counting, files_of
from tests.support.faults import disk_full, killed_at, stalled_writer
from tests.support.formats import read_json
from tests.support.ranks import Died, on_ranks
from tests.support.runs import steps

pytestmark = [pytest.mark.usefixtures("mode"), pytest.mark.hooks_storage]


def version(number):
    """A small state that differs for each `number`."""
    return {"tensor": counting(1000, start=number), "number": number}


def _save_until_killed(call, run, step):
    """Saves version 2, and dies just before storage call number `call`."""
    with killed_at(call):
        streamckpt.save(run, version(2), step, overwrite=True)


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 2], ids=["the same step", "the next step"])
@pytest.mark.slow
def test_a_kill_at_any_storage_call_leaves_a_whole_checkpoint(tmp_path, step):
    resumed_versions = []
    for call in itertools.count():
        run = tmp_path / str(call)
        streamckpt.save(run, version(1), 1)
        outcome = on_ranks(0, _save_until_killed, call, run, step)[0]
        state = version(0)
        with Checkpointer(run, state) as ckpt:
            ckpt.resume()
            resumed_versions.append(state["number"])
            assert_same(state, version(state["number"]))
            ckpt.save(step)
        assert streamckpt.verify(run).step == step
        if not isinstance(outcome, Died):
            break
    assert resumed_versions == sorted(resumed_versions)
    assert resumed_versions.count(1) > 8
    assert resumed_versions[-1] == 2


def test_a_stalled_save_is_not_seen(run):
    streamckpt.save(run, version(1), 1)
    with stalled_writer() as go, Checkpointer(run, version(2)) as ckpt:
        ckpt.save(2)
        assert steps(run) == [1]
        with pytest.raises(streamckpt.CheckpointNotFoundError, match="no checkpoint of step 2.\nIt has: 1"):
            streamckpt.load(run, step=2)
        go.set()


def test_saving_a_step_again_removes_only_its_own_old_files(disk_or_s3, run):
    state = version(1)
    with Checkpointer(disk_or_s3, state) as ckpt:
        ckpt.save(5).wait()
        on_disk = run.exists()
        if on_disk:
            (run / "step-00000005/000001-000001/notes.txt").write_text("mine")
        state.update(version(2))
        if on_disk:
            with disk_full(lambda key: "meta" in key):
                with pytest.raises(streamckpt.StorageError, match="Free some space"):
                    ckpt.save(5).wait()
                assert_same(streamckpt.load(run).state, version(1))
        ckpt.save(5)
    assert_same(streamckpt.load(disk_or_s3).state, version(2))
    if on_disk:
        assert os.listdir(run / "step-00000005/000001-000001") == ["notes.txt"]


def test_a_new_job_may_not_start_a_run_over_unasked(run):
    for step in (500, 600, 700):
        streamckpt.save(run, version(step), step)
    before = files_of(run)
    for step in (100, 700):
        with pytest.raises(streamckpt.CheckpointExistsError, match="already at step 700"):
            streamckpt.save(run, version(0), step)
    assert files_of(run) == before
    streamckpt.save(run, version(100), 100, overwrite=True)
    assert steps(run) == [500, 600, 700, 100]
    assert streamckpt.load(run).step == 100


def test_the_latest_follows_from_jobs_and_parents_not_from_steps_or_times(run):
    with Checkpointer(run, {}, every=2) as ckpt:
        list(ckpt.steps(6))
    with Checkpointer(run, {}) as ckpt:
        ckpt.resume(2)
        ckpt.save(3)
    for age, path in enumerate(sorted(run.rglob("*"))):
        os.utime(path, (age, age))
    assert steps(run) == [2, 4, 6, 3]
    with Checkpointer(run, {}) as ckpt:
        assert ckpt.resume() == 3
    parents = {step: read_json(run / f"step-{step:08d}/meta.json")["head"]["parent"] for step in (2, 6, 3)}
    assert parents == {2: None, 6: {"job": 1, "save": 2, "step": 4}, 3: {"job": 1, "save": 1, "step": 2}}


def test_a_newer_job_supersedes_an_older_one(disk_or_s3):
    state = version(0)
    with Checkpointer(disk_or_s3, version(1)) as old, Checkpointer(disk_or_s3, state) as new:
        old.save(1).wait()
        new.resume()
        old.save(2).wait()  # Looking at a run does not take it over.
        state.update(version(3))
        new.save(3).wait()
        with pytest.raises(streamckpt.SupersededError, match="Job 2 has taken over"):
            old.save(3).wait()
    assert_same(streamckpt.load(disk_or_s3).state, version(3))


def test_an_old_job_that_wakes_after_its_check_does_not_replace_a_newer_commit(run, monkeypatch):
    async def passed_long_ago(*_):
        pass

    with Checkpointer(run, version(1)) as old:
        old.save(1).wait()
        streamckpt.save(run, version(2), 2)
        monkeypatch.setattr(coordinator, "check_may_commit", passed_long_ago)
        with pytest.raises(streamckpt.SupersededError):
            old.save(2).wait()
    assert_same(streamckpt.load(run).state, version(2))


def test_a_steps_folder_loads_anywhere(run, tmp_path):
    for step in (1, 2, 3):
        streamckpt.save(run, version(step), step)
    shutil.copytree(run / "step-00000003", tmp_path / "best")
    shutil.copytree(run / "step-00000003", tmp_path / "fork/step-00000003")
    shutil.rmtree(run)
    assert_same(streamckpt.load(tmp_path / "best").state, version(3))
    assert steps(tmp_path / "best") == [3]
    with pytest.raises(streamckpt.UsageError, match="one step's folder"):
        streamckpt.save(tmp_path / "best", {})
    streamckpt.save(tmp_path / "fork", version(4), 4)
    assert steps(tmp_path / "fork") == [3, 4]


def test_a_missing_run_lists_nothing_and_cannot_be_loaded(disk_or_s3):
    assert streamckpt.checkpoints(disk_or_s3) == []
    for call in (streamckpt.load, streamckpt.verify, lambda url: streamckpt.load(url, {})):
        with pytest.raises(FileNotFoundError, match="has no committed checkpoint"):
            call(disk_or_s3)
