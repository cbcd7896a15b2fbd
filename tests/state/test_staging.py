"""A checkpoint holds the values at the moment of the call. gpu/test_fences.py holds that on a device."""

import copy
import gc
import threading

import pytest
import torch
from torch import nn

import streamckpt
from streamckpt import Checkpointer
from streamckpt.state.snapshot import staging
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
    """A copy of the state as it is now, in the form in which `load` returns it."""
    plain = {name: value.state_dict() if hasattr(value, "state_dict") else value for name, value in state.items()}
    return copy.deepcopy(plain)


@pytest.fixture
def late_copies(monkeypatch):
    """Holds deferred copies back until something waits for them. Yields a list of the addresses of their sources."""
    waited = threading.Event()
    deferred = []
    complete = staging._complete
    finish = staging.Stager.finish

    def slow(copies, *more):
        deferred.extend(source.data_ptr() for _, source in copies.deferred)
        if copies.deferred:
            assert waited.wait(60)
        return complete(copies, *more)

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
    model = state["model"]
    optimizer = state["optim"]
    weight = model[0].weight
    moments = optimizer.state[weight]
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
        elif through == "wrapper":
            Wrapper(optimizer).step()
        else:
            optimizer.step()
        staging.finish_all()
        go.set()
    assert_same(streamckpt.load(tmp_path / "run").state, expected)
    large_moments = [moments["exp_avg"], moments["exp_avg_sq"]]
    deferred = {"none": [], "optimizer": large_moments, "all": [*large_moments, weight]}[overlap]
    assert sorted(late_copies) == sorted(tensor.data_ptr() for tensor in deferred)


class Wrapper:
    """Steps an optimizer without being one."""

    def __init__(self, inner):
        self.step = inner.step


class Custom(torch.optim.Adam):
    """A class that we do not know, and that may therefore change its state outside a step."""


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
        next(late_copies.__wrapped__(patch))  # This process has no fixtures, so the fixture's function is run by hand.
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


@pytest.mark.slow
def test_a_step_that_was_compiled_before_the_first_save_is_fenced(run):
    passes_on_ranks(0, _compiled_step, run)


def test_the_collector_is_left_as_it_was(run):
    streamckpt.save(run, {})
    assert gc.isenabled()


def test_tensors_can_still_be_resized_after_a_save_and_a_load(run):
    state = trained() | {"large": counting(1 << 20), "inside": {counting(3)}}
    tensors = [state["large"], *state["inside"], *state["optim"].state[state["model"][0].weight].values()]
    with Checkpointer(run, state) as ckpt:
        ckpt.save(1)
        ckpt.resume()
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)
