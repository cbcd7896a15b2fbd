"""Tensor subclasses: torchao's, a user's own, and plain tensors that say which shards they hold."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import return_and_correct_aliasing

import streamckpt
from streamckpt import Checkpointer, CheckpointWarning
from tests.support import low_precision
from tests.support.compare import assert_same, counting, full, local_parts
from tests.support.low_precision import LOW_BIT, dequantized_moments, float8, int8, train
from tests.support.ranks import passes_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Scaled(torch.Tensor):
    """Integers with a scale for each row, and one more for all of them in the context."""

    @staticmethod
    def __new__(cls, integers, scales, factor):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=scales.dtype)

    def __init__(self, integers, scales, factor):
        self.integers = integers
        self.scales = scales
        self.factor = factor

    def __tensor_flatten__(self):
        return ["integers", "scales"], self.factor

    @staticmethod
    def __tensor_unflatten__(inner, factor, size, stride):
        return Scaled(inner["integers"], inner["scales"], factor)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        first = args[0]
        if func is torch.ops.aten.copy_.default:
            first.integers.copy_(args[1].integers)
            first.scales.copy_(args[1].scales)
            first.factor = args[1].factor
            return first
        assert func in (torch.ops.aten.detach.default, torch.ops.aten.view.default), func
        return return_and_correct_aliasing(func, args, kwargs or {}, Scaled(first.integers, first.scales, first.factor))


def scaled(start, factor=1.0, rows=slice(None)):
    return Scaled(counting(8, 3, start=start, dtype=torch.int8)[rows], counting(8, 1, start=start)[rows], factor)


def holding(tensor):
    module = nn.Module()
    module.weight = nn.Parameter(tensor, requires_grad=False)
    return module


def test_a_subclass_is_filled_in_place_and_gets_its_saved_context(run):
    streamckpt.save(run, {"model": holding(scaled(1, 0.5)), "bare": scaled(2, 0.25), "same": scaled(3)})
    state = {"model": holding(scaled(0)), "bare": scaled(0), "same": scaled(0)}
    weight = state["model"].weight
    same = state["same"]
    streamckpt.load(run, state)
    assert state["model"].weight is weight and state["same"] is same
    assert_same(local_parts([weight, state["bare"], same]), local_parts([scaled(1, 0.5), scaled(2, 0.25), scaled(3)]))


def test_with_no_live_tensor_the_class_must_be_on_the_allow_list(run):
    streamckpt.save(run, {"table": scaled(1, 0.5)})
    with pytest.raises(streamckpt.StateMismatchError, match="table was saved as a .*Scaled.*add_safe_globals"):
        streamckpt.load(run, {"table": None})
    assert_same(streamckpt.load(run).state["table"]["scales"], scaled(1).scales)
    with torch.serialization.safe_globals([Scaled]):
        for state in ({"table": None}, None):
            assert_same(local_parts(streamckpt.load(run, state).state["table"]), local_parts(scaled(1, 0.5)))


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (lambda: scaled(1), lambda: torch.zeros(8, 3), "is a Parameter, but a .*Scaled was saved"),
        (lambda: torch.zeros(8, 3), lambda: scaled(0), "is a Scaled, but a plain tensor was saved. Load it before"),
        (lambda: scaled(1), lambda: scaled(0, rows=slice(4)), r"has shape \(4, 3\), but \(8, 3\) was saved"),
    ],
)
def test_another_kind_of_weight_is_refused_by_name(run, saved, live, message):
    streamckpt.save(run, {"model": holding(saved()), "count": 1})
    state = {"model": holding(live()), "count": 0}
    with pytest.raises(streamckpt.StateMismatchError, match=f"(?s)Nothing was changed.*model.weight {message}"):
        streamckpt.load(run, state)
    assert state["count"] == 0


def test_float8_layers_load_to_and_from_a_plain_model(run, tmp_path):
    plain = low_precision.build(0)
    streamckpt.save(run, plain)
    wrapped = low_precision.build(1, convert=float8)
    wrapped["model"][0].weight._precomputed_scale = torch.tensor(9.0)
    streamckpt.load(run, wrapped)
    assert wrapped["model"][0].weight._precomputed_scale is None
    assert_same(wrapped["model"][0].weight._tensor.detach(), plain["model"][0].weight.detach())

    with Checkpointer(run, wrapped) as ckpt:  # Later saves take the shortcut.
        for step in ckpt.steps(3):
            train(wrapped, step)
            ckpt.request_save()
    streamckpt.load(run, plain)
    assert_same(plain["model"][0].weight.detach(), wrapped["model"][0].weight._tensor.detach())
    assert_same(streamckpt.full_state_dict(wrapped["model"]), plain["model"].state_dict())


def test_a_plain_adamw_goes_on_as_an_8_bit_one(run):
    plain = low_precision.build(0)
    train(plain, 0)
    streamckpt.save(run, plain)
    low_bit = low_precision.build(1, "AdamW8bit")
    streamckpt.load(run, low_bit)
    for state in (plain, low_bit):
        train(state, 1)
    torch.testing.assert_close(low_bit["model"].state_dict(), plain["model"].state_dict())


def _loads_a_plain_checkpoint_under_fsdp2(run):
    shapes = [(128, 128)]  # Each rank's shard is large enough for torchao to quantize its moments.
    plain = low_precision.build(0, shapes=shapes)
    train(plain, 0)
    streamckpt.save(run, plain)

    with_float8 = low_precision.build(1, "AdamW8bit", float8, shapes, is_sharded=True)
    streamckpt.load(run, with_float8)
    own_rows = plain["model"][0].weight.detach().chunk(2)[dist.get_rank()]
    assert_same(with_float8["model"][0].weight.to_local()._tensor.detach(), own_rows)
    train(with_float8, 1)

    low_bit = low_precision.build(1, "AdamW8bit", None, shapes, is_sharded=True)
    streamckpt.load(run, low_bit)
    for state in (plain, low_bit):
        train(state, 1)
    found = {name: full(tensor) for name, tensor in low_bit["model"].state_dict().items()}
    torch.testing.assert_close(found, dict(plain["model"].state_dict()))


@pytest.mark.slow
def test_a_plain_checkpoint_loads_into_float8_and_an_8_bit_adamw_under_fsdp2(run):
    passes_on_ranks(2, _loads_a_plain_checkpoint_under_fsdp2, run)


def test_a_roll_back_fills_a_low_bit_optimizers_own_tensors(run):
    state = low_precision.build(0, "AdamW4bit")
    train(state, 0)
    streamckpt.save(run, state)
    expected = dequantized_moments(state)
    moment = state["optim"].state[state["model"][0].weight]["exp_avg"]
    train(state, 1)
    streamckpt.load(run, state)
    assert state["optim"].state[state["model"][0].weight]["exp_avg"] is moment
    assert_same(dequantized_moments(state), expected)


def test_quantized_weights_in_every_way_out(run, tmp_path):
    saved = low_precision.build(0, convert=int8)["model"]
    streamckpt.save(run, {"model": saved})
    expected = local_parts(saved.state_dict())
    for weights in (streamckpt.load(run).state["model"], streamckpt.full_state_dict(saved)):
        by_torch, by_us = (low_precision.build(1, convert=int8)["model"] for _ in range(2))
        by_torch.load_state_dict(weights)
        streamckpt.load_full_state_dict(by_us, weights)
        assert_same([local_parts(model.state_dict()) for model in (by_torch, by_us)], [expected] * 2)

    streamckpt.merge(run, tmp_path / "out.pt", format="torch", dtype="bf16")
    merged = torch.load(tmp_path / "out.pt", weights_only=True)["model"]["0.weight"]
    assert_same([merged["qdata"], merged["scale"]], [saved[0].weight.qdata, saved[0].weight.scale])


def _trains_and_saves(folder, shapes):
    moments = {}
    for name in LOW_BIT:
        state = low_precision.build(0, name, float8, shapes, is_sharded=True)
        train(state, 0)
        streamckpt.save(folder / name, state)
        moments[name] = dequantized_moments(state)
    return moments


def _loads(folder, shapes):
    moments = {}
    for name in LOW_BIT:
        state = low_precision.build(1, name, float8, shapes, is_sharded=dist.is_initialized())
        streamckpt.load(folder / name, state)
        moments[name] = dequantized_moments(state)
        train(state, 1)
        streamckpt.save(folder / f"{name}-again", state, overwrite=True)
    return moments


def joined(moments_by_rank):
    """Each tensor's rows from all ranks."""
    first = moments_by_rank[0]
    return {
        name: [torch.cat([own[name][i] for own in moments_by_rank]) for i in range(len(first[name]))] for name in first
    }


@pytest.mark.slow
def test_low_bit_state_reshards_along_its_blocks(tmp_path):
    # The second layer's shards fall below the size that torchao quantizes. The last lies on rank 0 alone.
    shapes = [(128, 128), (64, 128), (1, 4096)]
    expected = joined(passes_on_ranks(2, _trains_and_saves, tmp_path, shapes))
    for size in (0, 2, 4):
        assert_same(joined(passes_on_ranks(size, _loads, tmp_path, shapes)), expected)


def _is_refused_until_skipped(folder, shapes):
    for name in ("AdamW8bit", "AdamWFp8"):  # The blocks of the 4-bit one are half as long, and can be cut.
        state = low_precision.build(1, name, None, shapes, is_sharded=True)
        with pytest.raises(streamckpt.ResizeError, match="(?s)^optim.state.model.0.weight.exp_avg.*on_resize='skip'"):
            streamckpt.load(folder / name, state)
        with pytest.warns(CheckpointWarning, match="optim.state.model.0.weight"):
            streamckpt.load(folder / name, state, on_resize="skip")
        train(state, 1)
        assert [int(state["optim"].state[parameter]["step"]) for parameter in state["model"].parameters()] == [1, 2]
        streamckpt.save(folder / f"{name}-again", state, overwrite=True)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(208, 64), (65, 128)], ids=["cut inside a block", "quantized on one rank only"])
def test_low_bit_state_that_cannot_be_cut_resumes_only_where_it_was(tmp_path, shape):
    expected = passes_on_ranks(2, _trains_and_saves, tmp_path, [shape])
    assert_same(passes_on_ranks(2, _loads, tmp_path, [shape]), expected)
    passes_on_ranks(3, _is_refused_until_skipped, tmp_path, [shape])


def sharded_rows(start):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    each = 8 // dist.get_world_size()
    local = scaled(start, rows=slice(each * dist.get_rank(), each * (dist.get_rank() + 1)))
    return holding(DTensor.from_local(local, mesh, [Shard(0)], run_check=False))


def sharded_columns(start):
    """Each rank has quantized its own columns, and so has its own scale for each row."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    local = Scaled(counting(8, 6 // mesh.size(), dtype=torch.int8), counting(8, 1, start=start + dist.get_rank()), 1.0)
    return holding(DTensor.from_local(local, mesh, [Shard(1)], run_check=False))


def _saves_own_subclass(run):
    streamckpt.save(run, {"rows": sharded_rows(1), "columns": sharded_columns(1)})
    columns = sharded_columns(5)
    streamckpt.load(run, {"columns": columns})
    assert_same(local_parts(columns.weight), local_parts(sharded_columns(1).weight))
    assert_same(local_parts(streamckpt.full_state_dict(sharded_rows(1))["weight"]), local_parts(scaled(1)))
    with pytest.raises(streamckpt.LayoutError, match="weight.scales differs between ranks"):
        streamckpt.full_state_dict(columns)


def _loads_own_subclass(run):
    rows = sharded_rows(0)
    streamckpt.load(run, {"rows": rows})
    assert_same(local_parts(rows.weight), local_parts(sharded_rows(1).weight))
    with pytest.raises(streamckpt.StateMismatchError, match="columns.weight was saved in shards whose inner tensors"):
        streamckpt.load(run, {"columns": sharded_columns(0)})


def test_a_subclass_in_a_dtensor_reshards_where_its_inner_tensors_allow(run):
    passes_on_ranks(2, _saves_own_subclass, run)
    passes_on_ranks(1, _loads_own_subclass, run)


def _quantized_under_fsdp2(run, init):
    model = low_precision.build(init, convert=low_precision.int8_training)["model"]
    expected = [full(part) for part in (model[0].weight.int_data, model[0].weight.scale)]
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if init == 0:
        streamckpt.save(run, {"model": model})
        return expected
    streamckpt.load(run, {"model": model})
    local = model[0].weight.detach().to_local()
    return [local.int_data, local.scale]


@pytest.mark.slow
def test_quantized_weights_reshard_under_fsdp2(run):
    expected = passes_on_ranks(2, _quantized_under_fsdp2, run, 0)[0]
    found = passes_on_ranks(3, _quantized_under_fsdp2, run, 1)
    assert_same([torch.cat(parts) for parts in zip(*found, strict=True)], expected)


def annotated(values, rows):
    """A padded buffer that holds these single rows of `values`, after one row of padding each."""
    buffer = torch.full((2 * len(rows), 3), math.inf)
    buffer[1::2] = values[rows]
    buffer.global_shape = tuple(values.shape)
    buffer.global_offsets = tuple((row, 0) for row in rows)
    buffer.local_offsets = tuple((2 * index + 1, 0) for index in range(len(rows)))
    buffer.local_sizes = ((1, 3),) * len(rows)
    return buffer


def annotated_state(values, rows):
    buffer = annotated(values, rows)
    model = holding(buffer)
    vars(model.weight).update(vars(buffer))
    return {"bare": annotated(values, rows), "model": model, "optim": torch.optim.SGD([model.weight], momentum=0.9)}


def _annotated_rows(run):
    rank = dist.get_rank()
    values = counting(4, 3)
    state = annotated_state(values, [rank, rank + 2])
    state["optim"].state[state["model"].weight]["momentum_buffer"] = -state["model"].weight.detach()
    with Checkpointer(run, state) as ckpt:
        ckpt.save(1)
        ckpt.save(2)

    rows = [3, 0, 1] if rank else [2]
    live = annotated_state(torch.zeros(4, 3), rows)
    streamckpt.load(run, live)
    assert_same([live["bare"], live["model"].weight.data], [annotated(values, rows)] * 2)
    assert_same(live["optim"].state[live["model"].weight]["momentum_buffer"][1::2], -values[rows])


def test_a_checkpointable_tensor_is_read_by_its_fields(run):
    passes_on_ranks(2, _annotated_rows, run)
    assert_same(streamckpt.load(run).state["bare"], counting(4, 3))


@pytest.mark.parametrize(
    ("name", "value"),
    [("local_sizes", ((9, 3),)), ("global_offsets", ((4, 0),)), ("local_offsets", ()), ("global_shape", 4)],
)
def test_wrong_fields_are_refused_by_name(run, name, value):
    tensor = annotated(counting(4, 3), [0])
    setattr(tensor, name, value)
    with pytest.raises(streamckpt.LayoutError, match="^table: its"):
        streamckpt.save(run, {"table": tensor})
