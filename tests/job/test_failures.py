"""A failure on any rank or in storage never hangs a job, and its error is never lost."""

import contextlib
import errno
import math
import os
import random
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import streamckpt
from streamckpt import Checkpointer, CheckpointTimeoutError
from streamckpt.state.collective.ranks import Ranks
from tests.support import mockfs
from tests.support.compare import assert_same, counting
from tests.support.faults import disk_full, flip, intercept, stalled_writer
from tests.support.formats import make_newer
from tests.support.ranks import on_ranks, passes_on_ranks, run_script
from tests.support.runs import steps
from tests.support.sidecars import until

pytestmark = [pytest.mark.usefixtures("mode"), pytest.mark.hooks_storage]


def on_rank(rank, context):
    """`context` on that rank, and one that does nothing on the others."""
    return context if dist.get_rank() == rank else contextlib.nullcontext()


def _reduces_while_saving(run):
    delays = random.Random(dist.get_rank())
    state = {"a": torch.zeros(1000)}
    with intercept(lambda *_: time.sleep(delays.random() / 200)), Checkpointer(run, state, every=1) as ckpt:
        for step in ckpt.steps(12):
            for _ in range(20):
                value = torch.tensor([step + dist.get_rank()])
                dist.all_reduce(value)
                assert value.item() == 2 * step + 1
            state["a"] += 1


def test_the_users_collectives_are_undisturbed(run):
    passes_on_ranks(2, _reduces_while_saving, run)
    assert [streamckpt.load(run, step=step).state["a"][0].item() for step in steps(run)] == list(range(1, 13))


def _throttled(run):
    faults_left = 0

    def hook(call, path):
        nonlocal faults_left
        if dist.get_rank() == 1 and faults_left:
            faults_left -= 1
            raise OSError(errno.EBUSY, "slow down")

    with Checkpointer(
        f"{mockfs.PROTOCOL}://{run}", {"a": counting(3)}, storage_options={"hook": hook}, timeout=10
    ) as ckpt:
        faults_left = 2
        ckpt.save(1).wait()
        faults_left = math.inf
        with pytest.raises(streamckpt.StorageError, match="slow down") as raised:
            ckpt.save(2).wait()
        assert dist.get_rank() == 1 or str(raised.value).startswith("On rank 1")
        faults_left = 0
        ckpt.save(3)


@pytest.mark.thread_only
def test_a_brief_fault_is_retried_and_a_lasting_one_reaches_all_ranks(run):
    passes_on_ranks(3, _throttled, run)
    assert steps(run) == [1, 3]


def _fails_in_the_loop(run, rank, suffix):
    with Checkpointer(run, {"a": counting(3)}) as ckpt:
        ckpt.save(0).wait()
        with (
            on_rank(rank, disk_full(lambda key: key.endswith(suffix))),
            pytest.raises(streamckpt.StorageError, match="No space"),
        ):
            for step in ckpt.steps(10**9):
                if step == 0:
                    ckpt.request_save()
        return step


@pytest.mark.parametrize(("rank", "suffix"), [(1, ".data"), (1, ".json"), (0, ".data"), (0, "meta.json")])
def test_a_failed_save_is_raised_at_the_same_step_on_all_ranks_and_only_once(run, rank, suffix):
    failed_at = passes_on_ranks(2, _fails_in_the_loop, run, rank, suffix)
    assert failed_at[0] == failed_at[1]
    assert steps(run) == [0]


def _through_storage_alone(run):
    Ranks.peek = lambda *_: None
    streamckpt.save(run, {"a": counting(3)}, 1)
    with on_rank(2, disk_full()), pytest.raises(streamckpt.StorageError, match="No space"):
        streamckpt.save(run, {"a": counting(3)}, 2)


def test_verdicts_also_travel_through_storage_alone(run):
    passes_on_ranks(3, _through_storage_alone, run)


def _one_is_absent(run, warm):
    if warm:
        streamckpt.save(run, {}, 1)
    if dist.get_rank() != 1:
        with pytest.raises(CheckpointTimeoutError, match="needs all ranks, but rank 1 did not"):
            streamckpt.save(run, {}, 2, timeout=2)
    dist.barrier()


@pytest.mark.parametrize("warm", [False, True], ids=["first call", "later call"])
def test_an_absent_rank_is_named(run, warm):
    passes_on_ranks(3, _one_is_absent, run, warm)


def _disagree(run):
    rank = dist.get_rank()
    with Checkpointer(run, {}) as ckpt:
        with pytest.raises(
            streamckpt.RankMismatchError, match=r"ranks 0, 2 at save\(step=5\); rank 1 at save\(step=6\)"
        ):
            ckpt.save(5 + rank % 2)
        with pytest.raises(streamckpt.RankMismatchError, match="rank 0 at resume"):
            ckpt.save(1) if rank else ckpt.resume()
        ckpt.save(7)


def test_ranks_that_disagree_are_named(run):
    passes_on_ranks(3, _disagree, run)
    assert steps(run) == [7]


def _dies_before_its_receipt(run):
    def hook(call, key, *_):
        if call == "put" and key.endswith("rank-00001.json"):
            os.kill(os.getpid(), signal.SIGKILL)

    dist.barrier()
    with intercept(hook), Checkpointer(run, {}, timeout=4) as ckpt:
        with pytest.raises(CheckpointTimeoutError, match="rank 1 did not finish writing"):
            ckpt.save(1).wait()
        with pytest.raises(CheckpointTimeoutError, match="rank 1 did not answer"):
            ckpt.save(2)


def test_a_dead_rank_is_named(run):
    assert on_ranks(2, _dies_before_its_receipt, run) == [None, -signal.SIGKILL]
    assert steps(run) == []


def test_storage_that_hangs_meets_its_deadline(run):
    with stalled_writer(), pytest.raises(CheckpointTimeoutError, match="no answer in 2 s"):
        streamckpt.save(run, {"a": counting(3)}, timeout=2)


def _one_read_fails(run):
    streamckpt.save(run, {"a": counting(3)})
    failed = run / "failed"

    def hook(call, key, *_):
        if key.endswith(".data") and dist.get_rank() == 1:
            failed.touch()
            raise OSError(errno.EIO, "bad sector")
        while key.endswith(".data") and not failed.exists():
            time.sleep(0.01)

    with intercept(hook), pytest.raises(streamckpt.StorageError, match="(?s)bad sector.*partly restored") as raised:
        streamckpt.load(run, {"a": torch.zeros(3)})
    return str(raised.value)


def test_a_read_error_is_shown_with_its_rank(run):
    assert passes_on_ranks(2, _one_read_fails, run)[0].startswith("On rank 1: Could not read")


def _sees_less(run):
    for step in (1, 2):
        streamckpt.save(run, {"step": step}, step)

    def hide(call, key, *_):
        if key.startswith("step-00000002"):
            raise FileNotFoundError(key)

    with on_rank(0, intercept(hide)):
        assert streamckpt.load(run, {"step": 0}).state == {"step": 1}
    with on_rank(1, intercept(hide)), pytest.raises(streamckpt.CheckpointNotFoundError):
        streamckpt.load(run, {"step": 0})


def test_all_ranks_restore_the_same_step_or_all_fail(run):
    passes_on_ranks(2, _sees_less, run)


def _bad_input_on_one_rank(folder):
    rank = dist.get_rank()
    os.chdir(folder / str(rank))
    with pytest.raises(streamckpt.RankMismatchError, match="not the folder that rank 0 writes to"):
        Checkpointer("run", {}).__enter__()
    run = folder / "run"
    with pytest.raises(streamckpt.CheckpointNotFoundError):
        streamckpt.load(run, {})
    with pytest.raises(streamckpt.UnsupportedValueError, match="odd: a builtins.object"):
        streamckpt.save(run, {"odd": object() if rank else 1})
    streamckpt.save(run, {"a": counting(2), "b": counting(2)})
    state = {"a": torch.zeros(2), "b": torch.zeros(2 + rank)}
    with pytest.raises(streamckpt.StateMismatchError, match=r"b has shape \(3,\)"):
        streamckpt.load(run, state)
    assert_same(state["a"], torch.zeros(2))


def test_bad_input_on_one_rank_is_an_error_on_all(tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    passes_on_ranks(2, _bad_input_on_one_rank, tmp_path)


def _cannot_open(run):
    if dist.get_rank() == 1:
        sys.modules["streamckpt.storage.s3"] = None
    for call in (streamckpt.save, streamckpt.load, lambda *arguments: Checkpointer(*arguments).resume()):
        with pytest.raises(streamckpt.MissingExtraError, match="(?s)On rank 1.*s3 extra"):
            call("s3://runs/never-reached", {})
    for name, kind in (("damaged", streamckpt.CorruptCheckpointError), ("newer", streamckpt.FormatVersionError)):
        state = {"a": 0}
        with Checkpointer(run / name, state) as ckpt, pytest.raises(kind, match="meta.json"):
            ckpt.resume()
        assert state == {"a": 0}


def test_a_missing_extra_or_a_bad_meta_file_is_an_error_on_all_ranks(run):
    for name, harm in (("damaged", lambda path: flip(path, -9, 2)), ("newer", make_newer)):
        streamckpt.save(run / name, {"a": 1})
        harm(run / name / "step-00000000/meta.json")
    passes_on_ranks(2, _cannot_open, run)


def _unwritable(folder):
    def refuse(call, *_):
        if call == "put":
            raise PermissionError(errno.EACCES, "Permission denied")

    with on_rank(1, intercept(refuse)), pytest.raises(PermissionError, match="Check the folder's permissions"):
        Checkpointer(folder / "run", {}).__enter__()
    with pytest.raises(streamckpt.StorageError, match="Not a directory"):
        Checkpointer(folder / "file/run", {}).__enter__()


def test_an_unwritable_folder_is_an_error_on_entry(tmp_path):
    (tmp_path / "file").touch()
    passes_on_ranks(2, _unwritable, tmp_path)
    assert os.listdir(tmp_path / "run") == []


def test_leaving_raises_a_failure_and_never_masks_the_loops_own(run):
    with disk_full(), pytest.raises(streamckpt.StorageError), Checkpointer(run, {"a": counting(3)}) as ckpt:
        ckpt.save(1)
    with disk_full(), pytest.raises(KeyError) as raised, Checkpointer(run, {"a": counting(3)}) as ckpt:
        ckpt.save(1)
        raise KeyError
    assert "No space" in raised.value.__notes__[0]
    until(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("streamckpt-")])


# Saves once, with a writer that starts only when the process is ending.
SCRIPT = """
    import asyncio, atexit, sys, threading, torch, streamckpt
    from streamckpt.storage import Storage
    from tests.support import faults

    atexit.register(print, "the handlers ran")
    url, how, failing = sys.argv[1:]
    if failing == "True":
        fault = faults.disk_full()
        fault.__enter__()
    stream = Storage.stream
    ending = threading.Event()

    async def late(*arguments):
        await asyncio.to_thread(ending.wait)
        await stream(*arguments)

    Storage.stream = late
    ckpt = streamckpt.Checkpointer(url, {"a": torch.ones(5 << 20)})
    if how == "exit":
        with ckpt:
            ckpt.save(1)
            ending.set()
            sys.exit(0)
    ckpt.save(1)
    threading._register_atexit(ending.set)
"""


@pytest.mark.thread_only
def test_a_script_that_just_ends_finishes_its_save(disk_or_s3):
    ended = run_script(SCRIPT, disk_or_s3, "end", False)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert streamckpt.verify(disk_or_s3).step == 1


@pytest.mark.parametrize("how", ["end", "exit"])
@pytest.mark.thread_only
def test_a_script_that_ends_with_a_failed_save_exits_non_zero(run, how):
    ended = run_script(SCRIPT, run, how, True)
    assert ended.returncode == 1
    assert "No space left" in ended.stderr
    assert ended.stdout == "the handlers ran\n"


def _async_store_and_forked_workers(run):
    url = f"{mockfs.ASYNC_PROTOCOL}://{run}"
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    with Checkpointer(url, {"a": counting(1 << 20)}, every=1) as ckpt:
        return [batch.item() for _, batch in ckpt.batches(loader, 9)]


def test_forked_workers_beside_an_async_backend(run):
    assert on_ranks(0, _async_store_and_forked_workers, run) == [[0, 1, 2, 3, 0, 1, 2, 3, 0]]
    assert streamckpt.verify(run).step == 9


@pytest.mark.slow
def test_training_that_outlives_the_main_thread_and_a_child_that_exits(run):
    code = """
        import os, sys, threading, torch, streamckpt
        entered = threading.Event()
        ending = threading.Event()

        def train():
            with streamckpt.Checkpointer(sys.argv[1], {"a": torch.ones(3)}, every=1) as ckpt:
                entered.set()
                ending.wait()
                list(ckpt.steps(3))

        with streamckpt.Checkpointer(sys.argv[1], {}):
            child = os.fork()
            if child == 0:
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        threading.Thread(target=train).start()
        entered.wait()
        threading._register_atexit(ending.set)
    """
    ended = run_script(code, run)
    assert ended.returncode == 0, ended.stderr
    assert steps(run) == [1, 2, 3], ended.stderr
