"""No snapshot is resumed or rescued that is torn, damaged, diverged, or of a run or a branch that has ended."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch
import torch.distributed as dist

import streamckpt
from streamckpt import Checkpointer, CheckpointWarning
from streamckpt.engine.write.divergence import are_finite, find_nan
from streamckpt.engine.write.stream import ParameterRange
from streamckpt.state.snapshot import staging
from tests.job.snapshots.small_jobs import crashing, resumed, set_version, train, version
from tests.job.snapshots.training import Crash, assert_finishes, at_rest, live
from tests.support.compare import assert_same
from tests.support.ranks import passes_on_ranks
from tests.support.runs import files, steps
from tests.support.sidecars import until
from tests.support.slots import slots_of


def rescued(url, node):
    """The latest checkpoint's step once the sidecar has drained. It must have that step's values."""
    node.signal(signal.SIGTERM)
    assert node.wait() == 0
    if not steps(url):
        return 0
    restored = streamckpt.load(url, version(0))
    assert_same(restored.state, version(restored.step))
    return restored.step


@pytest.fixture(params=[resumed, rescued])
def survivor(request):
    """Either way for a snapshot to live on. A resume must warn with the words that it is given."""

    def find(url, node, warning=None):
        if request.param is resumed and warning:
            with pytest.warns(CheckpointWarning, match=warning):
                return resumed(url, node)
        return request.param(url, node)

    return find


@pytest.mark.parametrize(("damaged", "expected"), [(1, 5), (3, 2)])
def test_damaged_ones_are_passed_over(url, node, survivor, damaged, expected):
    state = version(0)
    with crashing(url, node, state) as ckpt:
        train(ckpt, state, [1, 2])
        ckpt.save(2).wait()
        train(ckpt, state, [3, 4, 5, 6])
        arenas = [slot.arena for slot in slots_of(ckpt)]
    until(lambda: "has left snapshots" in node.log.read_text())  # It has taken their checksums by then.
    for arena in arenas[-damaged:]:
        arena.data[5] ^= 1
    assert survivor(url, node, "snapshot of step 6.*no longer matches its checksums") == expected


def test_a_damaged_record_is_passed_over(run, node, survivor):
    state = version(0)
    with crashing(run, node, state) as ckpt:
        train(ckpt, state, [1, 2])
        os.pwrite(slots_of(ckpt)[-1].record.descriptor.number, b"!", 5000)
    assert survivor(run, node, "record of a part is damaged") == 1


@pytest.mark.parametrize(("diverged", "expected"), [([6], 5), ([4, 5, 6], 2)])
def test_those_with_a_nan_parameter_are_passed_over(url, node, survivor, diverged, expected):
    state = version(0)
    with crashing(url, node, state) as ckpt:
        for number in range(1, 7):
            set_version(state, number)
            if number in diverged:
                state["weight"].data[-1] = torch.nan
            ckpt.maybe_save(number)
            if number == 2:
                ckpt.save(2).wait()
    assert survivor(url, node, "snapshot of step 6.*weight holds a NaN") == expected


FLOATS = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu),
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_nan_and_an_infinity_are_what_torch_takes_for_one(dtype):
    top_bytes = torch.arange(1 << 16, dtype=torch.int32).view(torch.uint8).view(-1, 4)[::8, :2]
    elements = torch.zeros(len(top_bytes), max(dtype.itemsize, 2), dtype=torch.uint8)
    elements[:, -2:] = top_bytes
    elements = elements[:, -dtype.itemsize :].unique(dim=0).contiguous()
    values = elements.view(dtype).flatten()
    is_nan = (values if dtype.is_complex else values.double()).isnan()

    def ranges_of(chosen):
        return [ParameterRange(0, str(dtype)[6:], 0, chosen.numel())]

    def finds_one(chosen):
        return find_nan(pool, chosen.flatten().numpy(), ranges_of(chosen)) is not None

    def passes_as_finite(chosen):
        return are_finite(chosen.flatten().numpy(), 0, ranges_of(chosen))

    is_finite = (values if dtype.is_complex else values.double()).isfinite()
    assert passes_as_finite(elements[is_finite])
    assert not any(passes_as_finite(element[None]) for element in elements[~is_finite])
    with ThreadPoolExecutor(1) as pool:
        assert is_nan.any() and not finds_one(elements[~is_nan])
        assert all(finds_one(element[None]) for element in elements[is_nan])


def test_one_whose_staging_failed_is_never_used_and_spares_the_one_before(run, node, survivor, monkeypatch):
    def fail_halfway(*_):
        raise RuntimeError("the copy broke")

    state = version(0)
    with crashing(run, node, state) as ckpt:
        train(ckpt, state, [1, 2])
        monkeypatch.setattr(staging, "_complete", fail_halfway)
        with pytest.warns(CheckpointWarning, match="could not be taken.*the copy broke"):
            train(ckpt, state, range(3, 12))
    assert survivor(run, node) == 2


def _replicas_drift_apart(url, nodes):
    state = version(0)
    with crashing(url, nodes[dist.get_rank()], state) as ckpt:
        train(ckpt, state, [1, 2])
        state["weight"].data += dist.get_rank()
        ckpt.maybe_save(3)


def _resumes_before_the_drift(url, nodes):
    with pytest.warns(CheckpointWarning, match="snapshot of step 3.*weight differs between ranks"):
        assert resumed(url, nodes[dist.get_rank()]) == 2


@pytest.mark.parametrize("restarts", [True, False])
def test_replicas_are_compared_as_a_commit_does(run, start_nodes, restarts):
    nodes = start_nodes(2, rescue_after="1h" if restarts else "10ms")
    passes_on_ranks(2, _replicas_drift_apart, run, nodes)
    if restarts:
        passes_on_ranks(2, _resumes_before_the_drift, run, nodes)
    until(lambda: steps(run) == [2])


@pytest.mark.parametrize("is_replaced", [False, True])
def test_those_of_a_deleted_or_replaced_run_are_never_used(url, node, survivor, is_replaced):
    state = version(0)
    with crashing(url, node, state) as ckpt:
        train(ckpt, state, [1, 2, 3])
    storage, path = fsspec.core.url_to_fs(url)
    storage.invalidate_cache()
    storage.rm(path, recursive=True)
    if is_replaced:  # Its job has the same number as the one that took the snapshots.
        streamckpt.save(url, version(1), 1)
    before = files(url)
    before.pop("", None)  # SeaweedFS lists the emptied folder itself for a while.
    assert survivor(url, node) == int(is_replaced)
    assert {name: size for name, size in files(url).items() if name} == before


def test_a_run_that_is_deleted_during_the_rescue_gets_no_checkpoint(run, start_nodes):
    (node,) = start_nodes(1, rescue_after="10ms")
    state = version(0)
    node.hold()
    with crashing(run, node, state) as ckpt:
        train(ckpt, state, [1])
    node.held()
    shutil.rmtree(run)
    node.let_go()
    at_rest(node)
    assert files(run) == {}


@pytest.mark.parametrize("how", ["a new job", "the same job", "a job elsewhere"])
def test_those_of_an_abandoned_branch_are_never_used(run, node, survivor, how):
    state = version(0)
    with crashing(run, node, state) as ckpt:
        train(ckpt, state, [1, 2])
        ckpt.save(2)
        train(ckpt, state, [3, 4, 5, 6, 7])
        if how == "the same job":
            assert ckpt.resume(step=2) == 2
            train(ckpt, state, [3])
        ckpt.wait()
    if how == "a new job":
        with crashing(run, node, state) as ckpt:
            assert ckpt.resume(step=2) == 2
            train(ckpt, state, [3])
    elif how == "a job elsewhere":
        streamckpt.save(run, version(3), 3)
    assert survivor(run, node) == 3


def test_a_running_jobs_snapshots_are_left_alone(run, node):
    state = version(0)
    with crashing(run, node, state) as ckpt:
        train(ckpt, state, [1])
        ckpt.save(1).wait()
        train(ckpt, state, [2, 3])
        with pytest.warns(CheckpointWarning, match="snapshot of step 3.*still running"):
            assert resumed(run, node) == 1
        ckpt.save(3).wait()  # Looking has not taken the run over.


def test_a_job_that_is_refused_drops_no_snapshot(run, node):
    state = version(0)
    with crashing(run, node, state) as ckpt:
        train(ckpt, state, [1])
        ckpt.save(1).wait()
        train(ckpt, state, [2, 3])
    with (
        Checkpointer(run, version(0), snapshot_every=1, daemon=node.socket) as ckpt,
        pytest.raises(streamckpt.CheckpointExistsError),
    ):
        ckpt.maybe_save(1)
    assert resumed(run, node) == 3


@pytest.mark.slow
def test_a_lost_node_sends_the_restart_to_storage(url, start_nodes, unbroken):
    nodes = start_nodes(3)
    live(url, nodes[:2], crash=Crash(5), every=3, during_step=_wait_for_saves)
    nodes[1].kill()
    warning = "snapshot of step 5, and resumed step 3. No sidecar of this job has the part of rank 1"
    assert_finishes(url, [nodes[2], nodes[0]], resumed=3, expected=unbroken(), from_memory=False, warning=warning)
    assert at_rest(nodes[0])["snapshots"] == []


def _wait_for_saves(ckpt, state, step):
    ckpt.wait()


def test_losing_the_sidecar_costs_only_the_snapshots(url, node):
    state = version(0)
    with crashing(url, node, state, every=4) as ckpt:
        train(ckpt, state, [1, 2])
        node.kill()
        until(lambda: not ckpt._job()._backends.snapshots.can_hold())
        with pytest.warns(CheckpointWarning, match="Lost the sidecar.*no snapshots are taken"):
            train(ckpt, state, [3, 4, 5])
        ckpt.wait()
        node.start("--rescue-after", "1h")
        train(ckpt, state, [6, 7])
    assert steps(url) == [4]
    assert resumed(url, node) == 7


def test_a_stopped_sidecar_holds_no_snapshot_up(run, node):
    state = version(0)
    with crashing(run, node, state) as ckpt:
        train(ckpt, state, [1])
        node.signal(signal.SIGSTOP)
        train(ckpt, state, range(2, 300))
    node.signal(signal.SIGCONT)
    assert resumed(run, node) == 299


@pytest.mark.parametrize("options", [{"snapshot_every": 1}, {"every": 1}])
def test_a_job_that_does_not_resume_cannot_start_over_a_snapshot(run, node, options):
    state = version(0)
    with crashing(run, node, state) as ckpt:
        train(ckpt, state, [1, 2, 3])
    with (
        Checkpointer(run, version(0), daemon=node.socket, **options) as ckpt,
        pytest.raises(streamckpt.CheckpointExistsError, match="snapshot of step 3"),
    ):
        ckpt.maybe_save(1)
    assert resumed(run, node) == 3


@pytest.mark.parametrize(("overwrite", "step"), [(True, 1), (False, 4)])
def test_it_may_overwrite_one_or_go_past_it(run, node, overwrite, step):
    state = version(0)
    with crashing(run, node, state) as ckpt:
        train(ckpt, state, [1, 2, 3])
    with crashing(run, node, state, overwrite=overwrite) as ckpt:
        train(ckpt, state, [step])
    assert resumed(run, node) == step
