"""Models that change: an object's own load gets its chance, and what it does not take is refused as ever."""

import contextlib
import copy
import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import streamckpt
from streamckpt import Checkpointer
from tests.support.compare import assert_same, counting, local_parts
from tests.support.ranks import passes_on_ranks


def with_adam(model):
    return {"model": model, "optim": torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.1)}


def train(state, step=0):
    torch.manual_seed(step)
    state["model"](torch.randn(3, 4)).square().sum().backward()
    state["optim"].step()
    state["optim"].zero_grad()


def contents(state):
    return local_parts({name: each.state_dict() for name, each in state.items()})


def assert_loads_as_by_torch(run, saved, make):
    """Loads `saved` into one `make()` by torch's own way, and into another by ours. Both then take a step."""
    streamckpt.save(run, saved, overwrite=True)
    expected, found = make(), make()
    for name, each in saved.items():
        expected[name].load_state_dict(copy.deepcopy(each.state_dict()))
    assert streamckpt.load(run, found)[2:] == ([], [])
    for state in (expected, found):
        train(state, 1)
    assert_same(contents(found), contents(expected))


def trained(model):
    state = with_adam(model)
    train(state)
    return state


class Cloud(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.points = nn.Parameter(torch.randn(count, 4))

    def forward(self, x):
        return x @ self.points.T

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.points.data = torch.empty_like(state[f"{prefix}points"]).fill_(torch.nan)
        super()._load_from_state_dict(state, prefix, *arguments)


@pytest.mark.parametrize("count", [9, 4])
def test_a_parameter_takes_the_shape_that_its_modules_load_gives_it(run, count):
    assert_loads_as_by_torch(run, trained(nn.Sequential(Cloud(count))), lambda: with_adam(nn.Sequential(Cloud(4))))


class Resetting(nn.Linear):
    def load_state_dict(self, state):
        self.reset_parameters()
        return super().load_state_dict(state)


def test_a_load_that_first_resets_the_weights_loses_nothing(run):
    assert_loads_as_by_torch(run, trained(Resetting(4, 2)), lambda: with_adam(Resetting(4, 2)))


def old_net():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 2))


def new_net():
    """What was `0.0` is now `0.fc`."""

    def rename(module, state, prefix, *_):
        for name in ("weight", "bias"):
            if f"{prefix}0.{name}" in state:
                state[f"{prefix}fc.{name}"] = state.pop(f"{prefix}0.{name}")

    block = nn.Sequential()
    block.add_module("fc", nn.Linear(4, 4))
    block.register_load_state_dict_pre_hook(rename)
    return nn.Sequential(block, nn.Linear(4, 2))


def test_a_hook_renames_and_the_optimizers_state_follows(run):
    assert_loads_as_by_torch(run, trained(old_net()), lambda: with_adam(new_net()))


def _renames_under_wrappers(run):
    def shard(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))

    for wrap in (nn.parallel.DistributedDataParallel, shard):
        torch.manual_seed(0)
        assert_loads_as_by_torch(run, trained(wrap(old_net())), lambda wrap=wrap: with_adam(wrap(new_net())))


def test_a_hook_renames_under_ddp_and_fsdp2(run):
    passes_on_ranks(2, _renames_under_wrappers, run)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_torchs_old_weight_norm_loads_into_its_new_one(run):
    saved = trained(nn.utils.weight_norm(nn.Linear(4, 2)))
    assert_loads_as_by_torch(run, saved, lambda: with_adam(nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))))


class Halved(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        if metadata["version"] < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] / 2
        super()._load_from_state_dict(state, prefix, metadata, *arguments)


@pytest.mark.parametrize("saved_class", [nn.Linear, Halved])
def test_a_module_is_told_the_version_that_was_saved(run, saved_class):
    saved = trained(nn.Sequential(saved_class(4, 2)))
    assert_loads_as_by_torch(run, saved, lambda: with_adam(nn.Sequential(Halved(4, 2))))


class Wrapper:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])


@pytest.mark.parametrize("saved_class", [nn.Linear, Halved])
def test_the_saved_version_follows_the_weights_on_every_way(run, saved_class):
    saved = nn.Sequential(saved_class(4, 2))
    wrapped = nn.DataParallel(checkpoint_wrapper(saved))
    streamckpt.save(run, {"model": wrapped, "wrapper": Wrapper(saved), "best": copy.deepcopy(saved.state_dict())})
    expected = nn.Sequential(Halved(4, 2))
    expected.load_state_dict(copy.deepcopy(saved.state_dict()))
    for load in [
        lambda model: streamckpt.load(run, {"net": model}, rename={"model": "net"}),
        lambda model: streamckpt.load(run, {"model": checkpoint_wrapper(model)}),
        lambda model: streamckpt.load(run, {"best": model}),
        lambda model: streamckpt.load(run, {"model.0": model[0]}),
        lambda model: streamckpt.load(run, {"wrapper": Wrapper(model)}),
        lambda model: model.load_state_dict(streamckpt.load(run).state["model"]),
        lambda model: model.load_state_dict(streamckpt.load(run, {"best": None}).state["best"]),
        lambda model: streamckpt.load_full_state_dict(model, streamckpt.full_state_dict(saved)),
    ]:
        live = nn.Sequential(Halved(4, 2))
        load(live)
        assert_same(live.state_dict(), expected.state_dict())


@pytest.mark.parametrize("options", [{"exclude": "model.0.weight"}, {"only": "*.bias"}, {}], ids=str)
def test_a_weight_that_is_not_restored_is_not_converted_either(run, options):
    streamckpt.save(run, {"model": nn.Sequential(nn.Linear(4, 2, bias=bool(options)))})
    model = nn.Sequential(Halved(4, 2))
    before = model[0].weight.detach().clone()
    with contextlib.nullcontext() if options else pytest.raises(streamckpt.StateMismatchError, match="Nothing was"):
        streamckpt.load(run, {"model": model}, **options)
    assert_same(model[0].weight.detach(), before)


def shifting_net():
    def shift(module, state, *_):
        if "0.weight" in state:
            shifted = {f"{int(key[0]) + 1}{key[1:]}": value for key, value in state.items()}
            state.clear()
            state.update(shifted)

    model = nn.Sequential(nn.Identity(), nn.Linear(4, 4), nn.Linear(4, 4))
    model.register_load_state_dict_pre_hook(shift)
    return model


def test_a_hook_shifts_layers_onto_each_others_names(run):
    saved = trained(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    assert_loads_as_by_torch(run, saved, lambda: with_adam(shifting_net()))


def test_a_renamed_key_that_has_no_place_is_unexpected_under_its_new_name(run):
    saved = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4, bias=False))
    streamckpt.save(run, {"model": saved})
    model = shifting_net()
    with pytest.raises(streamckpt.StateMismatchError, match="(?s)Not in the state: model.3.weight.*strict=False"):
        streamckpt.load(run, {"model": model})
    assert streamckpt.load(run, {"model": model}, strict=False).unexpected == ["model.3.weight"]
    assert_same(list(model.parameters()), list(saved[:2].parameters()))


def test_a_lazy_layer_inside_another_object(run):
    saved = nn.LazyLinear(2)
    saved(torch.ones(3))
    streamckpt.save(run, {"wrapper": Wrapper(saved)})
    live = streamckpt.load(run, {"wrapper": Wrapper(nn.LazyLinear(2))}).state["wrapper"].model
    assert_same(live.state_dict(), saved.state_dict())


class Caching(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *arguments):
        if f"{prefix}cache" in state:
            self.register_buffer("cache", torch.empty_like(state[f"{prefix}cache"]))
        super()._load_from_state_dict(state, prefix, *arguments)


def test_a_load_creates_a_buffer(run):
    saved = trained(Caching(4, 2))
    saved["model"].register_buffer("cache", counting(3))
    assert_loads_as_by_torch(run, saved, lambda: with_adam(Caching(4, 2)))


def test_a_load_gives_a_buffer_the_saved_dtype_but_may_not_convert_unasked(run):
    saved = trained(Caching(4, 2))
    saved["model"].register_buffer("cache", counting(3, start=1 << 40, dtype=torch.int64))

    def make(cls):
        model = cls(4, 2)
        model.register_buffer("cache", torch.zeros(3))
        return with_adam(model)

    assert_loads_as_by_torch(run, saved, lambda: make(Caching))
    live = make(lambda *sizes: hooked(nn.Linear(*sizes)))
    with pytest.raises(streamckpt.StateMismatchError, match="(?s)Nothing was changed.*model.cache is float32"):
        streamckpt.load(run, live)
    assert_same(live["model"].cache, torch.zeros(3))


def _creates_on_one_rank(run):
    torch.manual_seed(0)
    saved = Caching(4, 2)
    if dist.get_rank():
        saved.register_buffer("cache", counting(3))
    streamckpt.save(run, {"model": saved, "queue": Queue(**{"ab"[dist.get_rank()]: counting(1)})})
    assert_same(streamckpt.load(run, {"model": Caching(4, 2)}).state["model"].state_dict(), saved.state_dict())
    with pytest.warns(streamckpt.CheckpointWarning, match="took another rank's: queue.b, queue.a"):
        streamckpt.load(run, {"queue": Queue(a=torch.ones(1), b=torch.ones(1))})


def test_what_one_rank_has_created_is_not_silently_given_to_another(run):
    passes_on_ranks(2, _creates_on_one_rank, run)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = nn.LazyLinear(2)
        self.later = nn.LazyLinear(2)

    def forward(self, x):
        return self.used(x)


def test_a_lazy_layer_that_has_not_run_stays_lazy(run):
    saved = trained(TwoHeads())
    streamckpt.save(run, saved)
    live = with_adam(TwoHeads())
    assert streamckpt.load(run, live).missing == ["model.later.weight", "model.later.bias"]
    for state in (saved, live):
        train(state, 1)
    assert_same(live["model"].used.state_dict(), saved["model"].used.state_dict())
    assert live["model"].later(torch.ones(7)).shape == (2,)


class Ignoring(nn.Sequential):
    def load_state_dict(self, state):
        shapes = {f"0.{name}": value.shape for name, value in self[0].state_dict().items()}
        fitting = {name[2:]: value for name, value in state.items() if shapes.get(name) == value.shape}
        self[0].load_state_dict(fitting, strict=False)


def hooked(model):
    model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hooked(nn.Sequential(nn.Linear(4, 3))), r"weight has shape \(3, 4\).*did not take that either"),
        (lambda: hooked(nn.Sequential(nn.Linear(4, 2, bias=False))), "Not in the state: model.0.bias"),
        (lambda: hooked(nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2))), "Not in the checkpoint: model.1.weight"),
        (lambda: Ignoring(nn.Linear(4, 2), nn.Linear(2, 2)), "Not in the checkpoint: model.1.weight"),
        (lambda: Ignoring(nn.Linear(4, 3)), r"weight has shape \(3, 4\)"),
        (lambda: Ignoring(nn.Linear(4, 2, bias=False)), "Not in the state: model.0.bias"),
    ],
)
def test_what_the_modules_load_does_not_take_is_refused_and_nothing_is_changed(run, make, message):
    streamckpt.save(run, {"model": nn.Sequential(nn.Linear(4, 2)), "count": 1})
    state = {"model": make(), "count": 0}
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(streamckpt.StateMismatchError, match=f"(?s)Nothing was changed.*{message}"):
        streamckpt.load(run, state)
    assert_same([state["model"].state_dict(), state["count"]], [before, 0])
    streamckpt.save(run, state, 1)


def test_a_plain_mismatch_elsewhere_is_refused_before_any_load_runs(run):
    streamckpt.save(run, {"model": Cloud(9), "table": torch.ones(2)})
    model = Cloud(4)
    with pytest.raises(streamckpt.StateMismatchError, match="(?s)Nothing was changed.*table has shape"):
        streamckpt.load(run, {"model": model, "table": torch.ones(3)})
    assert model.points.shape == (4, 4)


def test_a_refusal_after_a_load_has_taken_a_part_says_so_and_strict_false_goes_on(run):
    saved = old_net()
    saved[0].register_buffer("gone", torch.ones(1))
    streamckpt.save(run, {"model": saved})
    model = new_net()
    with pytest.raises(streamckpt.StateMismatchError, match="(?s)Not in the state: model.0.gone.*partly restored"):
        streamckpt.load(run, {"model": model})
    with pytest.raises(streamckpt.UsageError, match="partly restored"):
        streamckpt.save(run, {"model": model}, 1)
    assert streamckpt.load(run, {"model": model}, strict=False)[2:] == ([], ["model.0.gone"])
    assert_same(list(model.parameters()), list(saved.parameters()))


class Queue:
    def __init__(self, **fields):
        vars(self).update(fields)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Renaming(Queue):
    def load_state_dict(self, state):
        self.rows = state["items"]


class Copying(Queue):
    def load_state_dict(self, state):
        history = list(state["history"])
        self.history.clear()
        self.rows.copy_(state["rows"])
        self.history += history


@pytest.mark.parametrize(
    ("saved", "live", "expected"),
    [
        (Queue(rows=counting(5)), Queue(rows=torch.zeros(2)), counting(5)),
        (Queue(rows=[counting(1)]), Queue(rows=[torch.zeros(1), torch.zeros(1)]), [counting(1)]),
        (Queue(items=counting(2)), Renaming(rows=torch.zeros(2)), counting(2)),
    ],
)
def test_an_objects_own_load_resizes_and_renames(run, saved, live, expected):
    streamckpt.save(run, {"queue": saved})
    streamckpt.load(run, {"queue": live})
    assert_same(vars(live), {"rows": expected})


@pytest.mark.parametrize(
    ("saved", "cls", "message"),
    [
        (Queue(rows=counting(5), history=[]), Copying, "queue.rows has shape"),
        (Queue(items=1), Queue, "checkpoint: queue.rows"),
    ],
)
def test_an_object_that_cannot_take_it_is_left_as_it_was(run, saved, cls, message):
    streamckpt.save(run, {"queue": saved})
    live = cls(rows=torch.zeros(2), history=[1, 2])
    with pytest.raises(streamckpt.StateMismatchError, match=f"(?s)Nothing was changed.*{message}"):
        streamckpt.load(run, {"queue": live})
    assert_same(vars(live), {"rows": torch.zeros(2), "history": [1, 2]})


def unfreezing_run(run, total):
    torch.manual_seed(0)
    model = old_net()
    model[0].requires_grad_(False)
    state = with_adam(model)
    with Checkpointer(run, state) as ckpt:
        for step in ckpt.steps(total):
            if step == 2:
                state["optim"].add_param_group({"params": model[0].requires_grad_(True).parameters(), "lr": 0.01})
            train(state, step)
    return contents(state)


def test_a_parameter_group_that_was_added_in_mid_run_is_added_again(tmp_path, caplog):
    unfreezing_run(tmp_path / "broken", 4)
    with caplog.at_level(logging.WARNING, "streamckpt"):
        assert_same(unfreezing_run(tmp_path / "broken", 6), unfreezing_run(tmp_path / "unbroken", 6))
    assert "added 1 parameter groups to optim" in caplog.text

    model = old_net()
    state = {"model": model, "optim": torch.optim.Adam(model[1].parameters())}
    assert streamckpt.load(tmp_path / "broken", state, strict=False).unexpected
    assert len(state["optim"].param_groups) == 1


class Fused(nn.Module):
    """Its state dict has the halves of `both` as views, and a copy of `old` under another name."""

    def __init__(self):
        super().__init__()
        self.both = nn.Linear(4, 6, bias=False)
        self.inner = nn.ParameterDict({"old": torch.randn(5)})
        self.register_state_dict_post_hook(self.split)
        self.register_load_state_dict_pre_hook(self.join)

    @staticmethod
    def split(module, state, prefix, _):
        state["q.weight"], state["k.weight"] = state.pop("both.weight").chunk(2)
        state["inner.new"] = state.pop("inner.old").clone()

    @staticmethod
    def join(module, state, *_):
        state["both.weight"] = torch.cat([state.pop("q.weight"), state.pop("k.weight")])
        state["inner.old"] = state.pop("inner.new")


def test_weights_that_a_hook_renames_or_splits_are_known_as_parameters(run, call):
    saved = Fused()
    saved.both.requires_grad_(False)
    streamckpt.save(run, {"model": saved})
    counts = call("inspect", run, "--json").json
    assert (counts["trainable"], counts["frozen"]) == (5, 24)
    live = Fused()
    streamckpt.load(run, {"model": live})
    assert_same(list(live.parameters()), list(saved.parameters()))

    streamckpt.save(run, {"model": saved}, 1, trainable_only=True)
    assert streamckpt.load(run, {"model": Fused()}).missing == ["model.q.weight", "model.k.weight"]


def test_the_log_names_real_entries_and_leaves_caches_to_the_debug_level(run, caplog):
    model = old_net()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model[1].requires_grad_(False)
    streamckpt.save(run, {"model": model}, trainable_only=True)
    with caplog.at_level(logging.DEBUG, "streamckpt"), Checkpointer(run, {"model": model}) as ckpt:
        ckpt.resume()
    assert "not restored: model.1.weight, model.1.bias\n" in caplog.text
    assert [record.levelname for record in caplog.records if "model.cache" in record.message] == ["DEBUG"]
