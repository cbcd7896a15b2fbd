"""A restart goes on from the newest snapshot, reads no tensor from storage, and waits for no upload."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch import nn

import streamckpt
from streamckpt import Checkpointer
from streamckpt.state.restore import snapshot_source
from tests.job.snapshots.training import TOTAL, Crash, CrashError, assert_finishes, at_rest, live, stored_tensors
from tests.support.compare import assert_same
from tests.support.faults import data_reads
from tests.support.ranks import passes_on_ranks
from tests.support.runs import files, noise, steps
from tests.support.sidecars import ROOT

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("wrapper", "node_count", "crash", "resumed"),
    [
        ("fsdp2", 1, Crash(5), 5),
        ("ddp", 2, Crash(5, "raise"), 5),
        ("fsdp2", 2, Crash(6, "kill while staging", ranks=(0,)), 5),
        pytest.param("ddp", 1, Crash(6, "kill while staging", ranks=(1,)), 5, marks=slow),
        pytest.param("ddp", 2, Crash(5, ranks=(1,)), 5, marks=slow),
        pytest.param("fsdp2", 1, Crash(5, "raise", ranks=(0,)), 5, marks=slow),
    ],
)
def test_it_equals_an_unbroken_run(url, start_nodes, unbroken, wrapper, node_count, crash, resumed):
    nodes = start_nodes(node_count)
    live(url, nodes, wrapper=wrapper, crash=crash)
    assert steps(url) == []
    assert_finishes(url, nodes, wrapper=wrapper, resumed=resumed, expected=unbroken(wrapper))
    assert steps(url) == [resumed, TOTAL]  # What it restored has become a checkpoint too.
    assert_same(stored_tensors(url, resumed, wrapper), unbroken(wrapper, resumed))
    assert all(name.startswith(("jobs/", "step-")) for name in files(url))


@pytest.mark.parametrize("wrapper", ["fsdp2", pytest.param("ddp", marks=slow)])
def test_ranks_may_come_back_on_each_others_nodes(url, start_nodes, unbroken, wrapper):
    nodes = start_nodes(2)
    live(url, nodes, wrapper=wrapper, crash=Crash(4))
    live(url, nodes[::-1], wrapper=wrapper, crash=Crash(9))
    assert_finishes(url, nodes, wrapper=wrapper, resumed=9, expected=unbroken(wrapper))


@pytest.mark.parametrize(
    ("node_count", "size"), [(3, 3), pytest.param(1, 1, marks=slow), pytest.param(2, 4, marks=slow)]
)
def test_on_another_world_size_the_tensors_are_exact(url, start_nodes, unbroken, node_count, size):
    nodes = start_nodes(node_count)
    live(url, nodes[-2:], crash=Crash(5))  # With three nodes, the new rank 0 is on one that holds nothing.
    for outcome in live(url, nodes, size=size, init=1, total=7, on_resize="skip"):
        assert (outcome.resumed, outcome.tensor_bytes_read) == (5, 0)
        assert_same(outcome.restored, unbroken("fsdp2", 5))
    assert steps(url) == [5, 7]


def _swaps_large_parts(url, sockets, is_restart):
    snapshot_source._ROUND_BYTES = 3 << 20
    rank = dist.get_rank()
    expected = {"own": noise(rank, (2 + rank) << 20), "shared": noise(9), "text": str(rank) * (5 << 20)}
    state = {"own": torch.zeros_like(expected["own"]), "shared": torch.zeros_like(noise(9)), "text": ""}
    socket = sockets[(rank + is_restart) % len(sockets)]
    with pytest.raises(CrashError), Checkpointer(url, state, snapshot_every=1, daemon=socket, per_rank="own") as ckpt:
        with data_reads() as sizes:
            assert ckpt.resume() == is_restart
        if is_restart:
            assert_same(state, expected)
            assert not sizes
        state.update(expected)
        ckpt.maybe_save(1 + is_restart)
        raise CrashError


def test_large_parts_and_values_cross_nodes_in_rounds(run, start_nodes):
    sockets = [node.socket for node in start_nodes(3)]
    for is_restart in (0, 1):
        passes_on_ranks(3, _swaps_large_parts, run, sockets, is_restart)


@pytest.mark.slow
def test_crashes_that_come_faster_than_uploads_still_get_commits(url, start_nodes, unbroken):
    nodes = start_nodes(2)
    for node in nodes:
        node.hold()
    live(url, nodes, crash=Crash(3), every=2, max_unsaved=100, keep=1)
    for crash in (Crash(5, "raise"), Crash(7)):  # Each goes on although the upload of step 2 is stuck.
        live(url, nodes, crash=crash, init=1, every=2, max_unsaved=100, keep=1)
    assert steps(url) == []
    for node in nodes:
        assert [save["step"] for save in node.status()["saves"]] == [2]
        node.let_go()
    for node in nodes:
        node.idle()
    assert_same(stored_tensors(url, 2), unbroken("fsdp2", 2))  # Two jobs have claimed the run since it began.

    for node in nodes:
        node.hold()
    live(url, nodes, crash=Crash(9), init=1, keep=1)
    for node in nodes:
        node.let_go()
    for node in nodes:
        node.idle()
    assert steps(url) == [2, 7]  # A superseded job prunes nothing.
    assert_finishes(url, nodes, resumed=9, expected=unbroken(), keep=1)
    assert {name.partition("/")[0] for name in files(url)} == {"jobs", f"step-{TOTAL:08d}"}


def test_a_restart_that_dies_before_its_first_snapshot_loses_nothing(run, node, unbroken):
    live(run, [node], crash=Crash(5))
    node.hold()
    for _ in range(2):
        live(run, [node], crash=Crash(5), init=1)
    node.let_go()
    assert_finishes(run, [node], resumed=5, expected=unbroken())
    assert steps(run) == [5, TOTAL]


def test_a_restart_without_snapshots_of_its_own_still_goes_on_from_one(run, node, unbroken):
    live(run, [node], crash=Crash(5))
    assert_finishes(run, [node], resumed=5, expected=unbroken(), snapshot_every=None)
    assert steps(run) == [5, TOTAL]
    assert at_rest(node)["snapshots"] == []


def test_snapshots_keep_to_their_interval_and_are_no_checkpoints(run, node):
    committed = []
    state = {"count": 0}
    with (
        pytest.raises(CrashError),
        Checkpointer(run, state, snapshot_every=3, daemon=node.socket, on_commit=committed.append) as ckpt,
    ):
        for step in ckpt.steps(100):
            if step == 8:
                assert streamckpt.checkpoints(run) == []
                raise CrashError
            state["count"] += 1
    assert committed == []
    with Checkpointer(run, state, daemon=node.socket, on_commit=committed.append) as ckpt:
        with pytest.raises(streamckpt.CheckpointNotFoundError):
            ckpt.resume(step=6)
        assert (ckpt.resume(), state["count"]) == (6, 6)
    assert [each.step for each in committed] == [6]


def _tied_after_a_split(url, sockets, is_restart):
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Linear(40, 40, bias=False), "head": nn.Linear(40, 40, bias=False)})
    expected = model["embed"].weight.detach().clone()
    if is_restart:
        model["head"].weight = model["embed"].weight
        nn.init.zeros_(model["head"].weight)
        with Checkpointer(url, {"model": model}, daemon=sockets[rank]) as ckpt:
            assert ckpt.resume() == 1
        return assert_same(model["head"].weight.detach(), expected)
    model["head"].weight.data.copy_(expected)
    del model[["head", "embed"][rank]]
    with pytest.raises(CrashError), Checkpointer(url, {"model": model}, snapshot_every=1, daemon=sockets[rank]) as ckpt:
        ckpt.maybe_save(1)
        raise CrashError


def test_weights_that_must_be_compared_across_nodes_come_back_through_storage(run, start_nodes):
    sockets = [node.socket for node in start_nodes(2)]
    for is_restart in (False, True):
        passes_on_ranks(2, _tied_after_a_split, run, sockets, is_restart)


_UNDER_TORCHRUN = """
    import os, signal, sys, torch, torch.distributed as dist, streamckpt
    from tests.job.snapshots.training import TOTAL, set_up, train_step
    from tests.support import models

    run, out = sys.argv[1:]
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store = dist.FileStore(f"{out}/store-{restarts}", 2)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    state, loader = set_up("fsdp2", init=restarts)
    with streamckpt.Checkpointer(run, state, snapshot_every=1) as ckpt:
        for step, batch in ckpt.batches(loader, TOTAL):
            with open(f"{out}/steps-{dist.get_rank()}", "a") as file:
                print(step, file=file)
            if (restarts, dist.get_rank(), step) in [(0, 1, 4), (1, 0, 9)]:
                os.kill(os.getpid(), signal.SIGKILL)
            train_step(state, batch)
    torch.save(models.contents(state), f"{out}/final-{dist.get_rank()}")
    dist.destroy_process_group()
"""


@slow
def test_under_torchrun_with_restarts(url, tmp_path, runtime_folder, unbroken):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(_UNDER_TORCHRUN))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([*command, script, url, tmp_path], env=environment, check=True, timeout=300)
    assert_same(torch.load(tmp_path / "final-0"), unbroken())
    begun = (tmp_path / "steps-0").read_text().split()
    assert TOTAL < len(begun) <= TOTAL + 2 * 2
