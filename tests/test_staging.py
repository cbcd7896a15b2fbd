"""A checkpoint holds the values at the moment of the call, on the CPU and on a device."""

import copy
import gc
import threading

import pytest
import torch
from torch import nn

import streamckpt
from streamckpt import Checkpointer
from streamckpt.job import handle, job
from streamckpt.state import staging
from tests.support import devices
from tests.support.compare import assert_same, counting
from tests.support.faults import stalled_writer
from tests.support.ranks import passes_on_ranks

pytestmark = [pytest.mark.usefixtures("mode"), pytest.mark.hooks_storage]

OVERLAPS = ["none", "optimizer", "all"]


def trained(kind=torch.optim.Adam, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 200), nn.BatchNorm1d(200))
    optimizer = kind(model.parameters(), **options)
    model(torch.rand(4, 200)).square().sum().backward()
    optimizer.step()
    return {"model": model, "optim": optimizer, "count": 1, "nested": {"list": [1]}}


def as_saved(state):
    return copy.deepcopy({k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()})


@pytest.fixture
def late_copies(monkeypatch):
    """What is deferred is not copied until someone waits for it. Lists the sources that were."""
    waited, deferred = threading.Event(), []
    complete, finish = staging._complete, staging.Stager.finish

    def slow(late, events, keep_alive, then):
        deferred.extend(source.data_ptr() for _, source in keep_alive[1][None])
        assert waited.wait(60)
        complete(late, events, keep_alive, then)

    def finishing(self):
        if self._staged is not None:
            waited.set()
        finish(self)

    monkeypatch.setattr(staging, "_complete", slow)
    monkeypatch.setattr(staging.Stager, "finish", finishing)
    yield deferred
    waited.set()


@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("through", ["step", "wrapper", "fence", "load"])
def test_changes_made_as_early_as_allowed_are_not_saved(tmp_path, request, overlap, through):
    other = trained(lr=torch.tensor(0.1))
    other["optim"].step()
    streamckpt.save(tmp_path / "other", other)
    late_copies = request.getfixturevalue("late_copies")
    state = trained(lr=torch.tensor(0.1))
    model, optimizer = state["model"], state["optim"]
    weight, moments = model[0].weight, optimizer.state[model[0].weight]
    expected = as_saved(state)
    with stalled_writer() as go, Checkpointer(tmp_path / "run", state, overlap=overlap) as ckpt:
        ckpt.save(1)
        state["count"] += 1
        state["nested"]["list"].append(2)
        optimizer.param_groups[0]["lr"].mul_(2)
        model(torch.rand(4, 200))
        if overlap != "all":
            weight.data.add_(1)
        if through == "fence":
            ckpt.fence()
            for tensor in (weight.data, *moments.values()):
                tensor.add_(1)
        elif through == "load":
            streamckpt.load(tmp_path / "other", state)
        else:
            (optimizer.step if through == "step" else Wrapper(optimizer).step)()
        staging.finish_all()
        go.set()
    assert_same(streamckpt.load(tmp_path / "run").state, expected)
    large = [moments["exp_avg"], moments["exp_avg_sq"], weight][: {"none": 0, "optimizer": 2, "all": 3}[overlap]]
    assert sorted(late_copies) == sorted(tensor.data_ptr() for tensor in large)


class Wrapper:
    def __init__(self, inner):
        self.step = inner.step


class Custom(torch.optim.Adam):
    pass


@pytest.mark.parametrize("capturable", [False, True])
def test_other_classes_and_capturable_optimizers_are_copied_at_once(run, late_copies, capturable):
    state = trained() if capturable else trained(Custom)
    state["optim"].param_groups[0]["capturable"] = capturable
    with Checkpointer(run, state, overlap="all") as ckpt:
        ckpt.save(1)
        staging.finish_all()
    assert late_copies == []


def _compiled_step(run):
    with pytest.MonkeyPatch.context() as patch:
        next(late_copies.__wrapped__(patch))
        state = trained()
        step = torch.compile(state["optim"].step, backend="eager")
        with Checkpointer(run, state) as ckpt:
            for _ in range(3):
                step()
            expected = as_saved(state)
            ckpt.save(1)
            step()
            staging.finish_all()
    assert_same(streamckpt.load(run).state, expected)


def test_a_step_that_was_compiled_before_the_first_save_is_fenced(run):
    passes_on_ranks(0, _compiled_step, run)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def make_device(request, monkeypatch):
    return devices.Real if request.param == "cuda" else lambda first: devices.Simulated(monkeypatch, first)


def train_beside_a_save(run, device, overlap):
    """Queues work before the save, after it, and after the optimizer's step. Only the first may be saved."""
    model = nn.Module()
    model.weight = nn.Parameter(device.place(counting(300, 300)))
    model.register_buffer("mean", device.place(counting(20, 30).t()))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.weight]["momentum_buffer"] = momentum = device.place(counting(300, 300, start=5))
    state = {"model": model, "optim": optimizer, "dropped": device.place(counting(1000))}
    with Checkpointer(run, state, overlap=overlap) as ckpt:
        # The first save maps and pins the arena, and may synchronize while it does.
        device.release()
        ckpt.save(0).wait()
        device.hold()
        device.compute(lambda: [tensor.add_(1) for tensor in (model.weight, model.mean, momentum)])
        ckpt.save(1)
        del state["dropped"]
        device.place(torch.zeros(1000))
        device.compute(lambda: [tensor.add_(10) for tensor in (model.mean, model.weight)[: 1 + (overlap != "all")]])
        optimizer.step()
        device.compute(lambda: [tensor.add_(100) for tensor in (model.weight, momentum)])
        device.release()
    saved = streamckpt.load(run).state
    assert_same(dict(saved["model"]), {"weight": counting(300, 300) + 1, "mean": counting(20, 30).t() + 1})
    assert_same(
        [saved["optim"]["state"][0]["momentum_buffer"], saved["dropped"]], [counting(300, 300, start=6), counting(1000)]
    )


@pytest.mark.parametrize("first", ["compute", "side"])
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_a_snapshot_on_a_device_is_whole(run, make_device, overlap, first):
    device = make_device(first)
    train_beside_a_save(run, device, overlap)
    if isinstance(device, devices.Simulated):
        assert threading.main_thread() not in device.host_waits_by_thread
        assert device.pinned == {}


@pytest.mark.parametrize(
    ("fence", "first"),
    [
        ("side follows compute", "side"),
        ("compute waits at once", "compute"),
        ("compute waits at the step", "compute"),
        ("host waits", "compute"),
    ],
)
def test_without_any_one_fence_the_snapshot_is_torn(run, monkeypatch, fence, first):
    with pytest.raises(AssertionError, match="is not"):
        train_beside_a_save(run, devices.Simulated(monkeypatch, first, ignore=[fence]), "optimizer")


def save_twice_over_a_slow_writer(run, monkeypatch, device):
    device.release()
    state = {"a": device.place(counting(1000))}
    with stalled_writer() as go, Checkpointer(run, state) as ckpt:
        settle = handle.SaveHandle._settle
        monkeypatch.setattr(handle.SaveHandle, "_settle", lambda self: (go.set(), settle(self)))
        first = ckpt.save(1)
        device.compute(lambda: state["a"].add_(1))
        ckpt.save(2)
        first.wait()
    assert_same([streamckpt.load(run, step=step).state["a"] for step in (1, 2)], [counting(1000), counting(1000) + 1])


def test_the_arena_is_reused_only_after_the_writer(run, monkeypatch, make_device):
    save_twice_over_a_slow_writer(run, monkeypatch, make_device("compute"))


@pytest.mark.thread_only
def test_without_that_fence_a_late_writer_still_commits_nothing(run, monkeypatch):
    monkeypatch.setattr(job.Job, "settle", lambda self: None)
    with pytest.raises(streamckpt.CheckpointError, match="replaced before it was written"):
        save_twice_over_a_slow_writer(run, monkeypatch, devices.Simulated(monkeypatch, "compute"))
    assert 1 not in [each.step for each in streamckpt.checkpoints(run)]


def load_onto(run, device):
    state = {"large": counting(12, 1 << 18), "narrow": counting(30, 20), "scalar": counting()}
    streamckpt.save(run, state)
    live = {"large": torch.zeros(12, 1 << 18), "narrow": torch.zeros(20, 30).double().t(), "scalar": torch.ones(())}
    live = {name: device.place(tensor) for name, tensor in live.items()}
    device.release()
    device.compute(lambda: live["large"].fill_(-1))
    streamckpt.load(run, live, cast=True)
    device.synchronize()
    assert_same(live, state | {"narrow": state["narrow"].double()})


@pytest.mark.parametrize("first", ["compute", "side"])
def test_loading_onto_a_device(run, make_device, first):
    load_onto(run, make_device(first))


@pytest.mark.parametrize(("fence", "first"), [("side follows compute", "side"), ("host waits", "compute")])
def test_without_any_one_fence_the_load_is_wrong(run, monkeypatch, fence, first):
    with pytest.raises(AssertionError, match="is not"):
        load_onto(run, devices.Simulated(monkeypatch, first, ignore=[fence]))


def test_if_pinning_fails_there_is_one_warning_and_a_whole_snapshot(run, monkeypatch):
    with pytest.warns(streamckpt.CheckpointWarning, match="Could not page-lock") as caught:
        train_beside_a_save(run, devices.Simulated(monkeypatch, "compute", can_pin=False), "all")
    assert len(caught) == 1


def test_pinned_bytes_are_not_rounded_up(run, monkeypatch):
    device = devices.Simulated(monkeypatch, "side")
    device.release()
    with Checkpointer(run, {"a": device.place(torch.zeros((1 << 22) + 1, dtype=torch.uint8))}) as ckpt:
        ckpt.save(1)
        assert 1 << 22 < sum(device.pinned.values()) < (1 << 22) + 70_000


@pytest.mark.cuda
def test_a_real_arena_is_pinned_and_save_does_not_wait_for_the_gpu(run):
    with Checkpointer(run, {"a": torch.ones(1 << 20, device="cuda")}) as ckpt:
        ckpt.save(1).wait()
        assert ckpt._job().stager._memory.bytes.is_pinned()
        torch.cuda._sleep(4_000_000_000)
        busy = torch.cuda.current_stream().record_event()
        ckpt.save(2)
        assert not busy.query()


@pytest.mark.cuda
def test_a_failed_registration_leaves_cuda_usable():
    assert staging.seam.device_of(torch.ones(1, device="cuda")).pin(0, 0) is not None
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_the_collector_is_left_as_it_was(run):
    streamckpt.save(run, {})
    assert gc.isenabled()


def test_a_source_that_the_user_offloads_keeps_its_memory_until_it_is_copied(run, monkeypatch):
    device = devices.Simulated(monkeypatch, "compute")
    optimizer = torch.optim.SGD([weight := nn.Parameter(counting(2))], momentum=0.9)
    optimizer.state[weight]["momentum_buffer"] = momentum = device.place(counting(300, 300))
    with Checkpointer(run, {"optim": optimizer}) as ckpt:
        ckpt.save(1)
        momentum.data = torch.zeros(0)
        device.release()
    assert_same(streamckpt.load(run).state["optim"]["state"][0]["momentum_buffer"], counting(300, 300))


def test_tensors_can_still_be_resized_after_a_save_and_a_load(run):
    state = trained() | {"large": counting(1 << 20), "inside": {counting(3)}}
    tensors = [state["large"], *state["inside"], *state["optim"].state[state["model"][0].weight].values()]
    with Checkpointer(run, state) as ckpt:
        ckpt.save(1)
        ckpt.resume()
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)
