"""full_state_dict, load_full_state_dict and static_model."""

import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

import streamckpt
from streamckpt.state.collective.ranks import Ranks
from tests.state.test_tensors import Stateful
from tests.support import models
from tests.support.compare import assert_same, assert_same_items, counting
from tests.support.ranks import passes_on_ranks

STACKS = [
    *[(1, name) for name in ("plain", "dp", "recompute+compile_blocks+compile")],
    *[(2, name) for name in ("ddp", "fsdp1", "fsdp1_orig", "recompute+fsdp2", "tp")],
    (4, "fsdp2_tp"),
]
TOKENS = torch.arange(7)


def _from_a_live_model(wrappers):
    first = dist.get_rank() == 0
    undisturbed = models.build(wrappers)
    losses = models.train(undisturbed, 4)
    state = models.build(wrappers)
    model = state["model"]
    assert models.train(state, 2) == losses[:2]
    expected = {name: value for name, value in models.contents(state).items() if "/" not in name and name != "lr"}
    full, static = streamckpt.full_state_dict(model), streamckpt.static_model(model)
    assert bool(streamckpt.full_state_dict(model, only_rank_0=True)) == first == (static is not None)
    with torch.no_grad():
        output = model.eval()(TOKENS)
    model.train()
    assert models.train(state, 2) == losses[2:]
    assert_same(models.contents(state), models.contents(undisturbed))

    assert_same_items(full, expected)
    assert full["head.weight"] is full["embed.weight"]
    if first:
        plain = models.Net()
        assert [(name, type(sub)) for name, sub in static.named_modules()] == [
            (n, type(s)) for n, s in plain.named_modules()
        ]
        assert [name for name, _ in static.named_parameters()] == [name for name, _ in plain.named_parameters()]
        assert not any(
            sub._forward_hooks or sub._forward_pre_hooks or sub._state_dict_pre_hooks for sub in static.modules()
        )
        assert static.head.weight is static.embed.weight and static.training
        assert_same_items(pickle.loads(pickle.dumps(static)).state_dict(), expected)
        torch.testing.assert_close(static.eval()(TOKENS), output)

    for given in (full, full if first else {}):
        other = models.build(wrappers, init=1)["model"].eval()
        with torch.no_grad():
            other(TOKENS)
            assert streamckpt.load_full_state_dict(other, given) == ([], [])
            assert_same(other(TOKENS), output)


@pytest.mark.parametrize(("size", "wrappers"), STACKS)
def test_the_full_model_from_any_wrapper(size, wrappers):
    passes_on_ranks(size, _from_a_live_model, wrappers)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_static_model_keeps_the_users_hooks_and_casts_floats():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2)).eval()
    model[1].register_buffer("table", torch.ones(2), persistent=False)
    model[1].register_forward_hook(lambda module, _, output: output + module.table)
    model[1].bias.requires_grad_(False)
    static = streamckpt.static_model(nn.DataParallel(model), dtype=torch.float64)
    torch.testing.assert_close(static(torch.ones(1, 2).double()).float(), model(torch.ones(1, 2)))
    assert (static[1].table.dtype, static[1].num_batches_tracked.dtype) == (torch.float64, torch.int64)
    assert not static[1].bias.requires_grad and "1.table" not in static.state_dict()
    streamckpt.static_model(model)[1].table.zero_()
    assert model[1].table.eq(1).all()


def test_static_model_has_the_parameters_that_a_hook_renames_or_drops():
    def on_save(module, state_dict, *_):
        state_dict["kernel"] = state_dict.pop("0.weight").T
        del state_dict["1.weight"], state_dict["1.bias"]

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.register_state_dict_post_hook(on_save)
    static = streamckpt.static_model(model)
    assert_same(static(torch.ones(2)).data, model(torch.ones(2)).data)
    assert static[1].weight is static[0].weight
    assert static[0].weight.data_ptr() != model[0].weight.data_ptr()


def test_extra_state_and_hooks():
    model, other = nn.Sequential(Stateful(3)), nn.Sequential(Stateful(0))
    streamckpt.load_full_state_dict(other, streamckpt.full_state_dict(model))
    assert_same(other.state_dict(), model.state_dict())


def test_load_full_state_dict_checks_before_it_changes():
    model, source = models.Net(), models.Net().state_dict()
    before = streamckpt.full_state_dict(model)
    without = {name: tensor for name, tensor in source.items() if name not in ("shift", "head.weight")}
    for given, message in [
        (source | {"shift": counting(2)}, r"shift is float32 \(6,\), but got float32 \(2,\)"),
        (source | {"shift": counting(6).half()}, "cast=True"),
        (source | {"head.weight": counting(7, 6)}, "head.weight is tied to embed.weight"),
        (without | {"more": 1}, "(?s)Not in the state dict: shift\\..*Not in the model: more"),
    ]:
        with pytest.raises(streamckpt.StateMismatchError, match=message):
            streamckpt.load_full_state_dict(model, given)
        assert_same(model.state_dict(), before)
    assert streamckpt.load_full_state_dict(model, without | {"more": 1}, strict=False) == (["shift"], ["more"])
    assert_same(model.head.weight.data, source["head.weight"])


def test_buffers_take_the_given_shape_as_in_load_state_dict():
    used, expected, fresh = (nn.Sequential(nn.Linear(4, 3), PerChannelMinMaxObserver(ch_axis=1)) for _ in range(3))
    used(torch.randn(5, 4))
    expected.load_state_dict(used.state_dict())
    streamckpt.load_full_state_dict(fresh, streamckpt.full_state_dict(used))
    assert_same(fresh.state_dict(), expected.state_dict())


class _TensorAsExtraState(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.history = counting(size)

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


def _extra_state_of_another_shape():
    given = nn.Sequential(_TensorAsExtraState(5)).state_dict()
    for state_dict in (given, given if dist.get_rank() == 0 else None):
        model = nn.Sequential(_TensorAsExtraState(2))
        streamckpt.load_full_state_dict(model, state_dict)
        assert_same(model[0].history, counting(5))


def test_a_tensor_as_extra_state_may_have_any_shape():
    passes_on_ranks(2, _extra_state_of_another_shape)


def _one_tensor_at_a_time():
    torch.manual_seed(0)
    layers = {f"layer{number}": nn.Linear(700, 600, bias=False) for number in range(6)}  # Each is several chunks.
    given = nn.ModuleDict(layers).state_dict()
    own = "layer0" if dist.get_rank() == 0 else "layer5"
    stage = nn.ModuleDict({own: nn.Linear(700, 600, bias=False)})
    received, most_alive, combine = weakref.WeakSet(), [], Ranks.combine

    def combine_and_count(ranks, call, tensor):
        received.add(tensor.untyped_storage())
        most_alive.append(len(received))
        copy_for_gloo = tensor.clone()  # Its thread lets go of a tensor only some time after the call.
        combine(ranks, call, copy_for_gloo)
        tensor.copy_(copy_for_gloo)

    with mock.patch.object(Ranks, "combine", combine_and_count):
        result = streamckpt.load_full_state_dict(stage, given if dist.get_rank() == 0 else None, strict=False)
    assert most_alive == [1] * 6
    assert result == ([], [f"layer{number}.weight" for number in range(1, 5)])
    assert_same(stage[own].weight.data, given[f"{own}.weight"])


def test_a_stage_keeps_no_tensor_of_another_stage():
    passes_on_ranks(2, _one_tensor_at_a_time)


def test_a_state_dict_may_be_views_of_the_models_own_weights():
    model = nn.Sequential(*(nn.Linear(600, 600, bias=False) for _ in range(3)))  # Each is more than a chunk.
    own = model.state_dict()
    given = {"0.weight": own["0.weight"].t(), "1.weight": own["2.weight"], "2.weight": own["1.weight"]}
    expected = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in given.items()}
    streamckpt.load_full_state_dict(model, given)
    assert_same_items(model.state_dict(), expected)


def _with_buffer(tensor):
    module = nn.Module()
    module.register_buffer("table", tensor)
    return module


def test_what_load_state_dict_refuses_is_refused():
    quantized = torch.ao.nn.quantized.BatchNorm2d(3)
    for model, given, message in [
        (quantized, quantized.state_dict() | {"running_mean": counting(7)}, r"running_mean is float32 \(3,\)"),
        (_with_buffer(torch.zeros(4).expand(3, 4)), {"table": counting(3, 4)}, "table is an expanded view"),
        (_with_buffer(torch.zeros(4)), {"table": 1.5}, "table is a tensor, but got no tensor"),
    ]:
        with pytest.raises(streamckpt.StateMismatchError, match=message):
            streamckpt.load_full_state_dict(model, given)
        with pytest.raises(RuntimeError):
            model.load_state_dict(given)


def test_a_buffer_that_grows_is_cast_too():
    model = _with_buffer(torch.zeros(0, dtype=torch.bfloat16))
    streamckpt.load_full_state_dict(model, {"table": counting(3)}, cast=True)
    assert_same(model.table, counting(3).bfloat16())


def test_any_object_may_be_extra_state_and_hooks_always_run():
    model, given, calls = _TensorAsExtraState(0), torch.amp.GradScaler("cpu"), []
    model.history = torch.amp.GradScaler("cpu")
    model.register_load_state_dict_post_hook(lambda *_: calls.append("hook"))
    streamckpt.load_full_state_dict(model, {"_extra_state": given}, strict=False)
    assert model.history is given
    streamckpt.load_full_state_dict(model, {"other": 1}, strict=False)
    assert calls == ["hook", "hook"]


def _a_shard_that_is_empty(run):
    rows = (4, 0)[dist.get_rank()]
    layouts = {"model.table": streamckpt.Layout((4, 2)).narrow(0, 4 * dist.get_rank(), rows)}
    model, other = _with_buffer(torch.zeros(rows, 2)), _with_buffer(torch.zeros(rows, 2))
    streamckpt.load_full_state_dict(model, {"table": counting(4, 2)}, layouts=layouts)
    streamckpt.save(run, {"model": model}, layouts=layouts)
    streamckpt.load(run, {"model": other}, layouts=layouts)
    for restored in (model, other):
        assert_same(restored.table, counting(4, 2)[:rows])


def test_an_empty_buffer_with_a_layout_stays_a_shard(run):
    passes_on_ranks(2, _a_shard_that_is_empty, run)


def _undeclared_shards():
    torch.manual_seed(dist.get_rank())
    with pytest.raises(streamckpt.ReplicaMismatchError, match="weight differs between ranks 0 and 1"):
        streamckpt.full_state_dict(nn.Linear(2, 2))
    stage = nn.ModuleDict({f"layer{dist.get_rank()}": nn.Linear(1, 1, bias=False)})
    assert list(streamckpt.full_state_dict(stage)) == ["layer0.weight", "layer1.weight"]


def test_undeclared_shards_are_refused_and_stages_are_joined():
    passes_on_ranks(2, _undeclared_shards)


def _composable_and_compiled():
    from torch.distributed._composable import replicate

    model = replicate(nn.Linear(2, 2))
    model.forward = torch.compile(model.forward, backend="eager")
    static, expected = streamckpt.static_model(model), model(torch.ones(2))
    model.weight.data.zero_()
    assert type(static) is nn.Linear
    assert_same(static(torch.ones(2)), expected)


def test_the_copy_does_not_run_the_originals_compiled_forward():
    passes_on_ranks(1, _composable_and_compiled)
