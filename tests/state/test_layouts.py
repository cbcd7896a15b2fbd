"""Hand-made sharding, ShardedTensor and pipeline stages."""

import copy
import math
import pickle
import tempfile
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharded_optim import ShardedOptimizer
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import streamckpt
from streamckpt import Layout, LayoutError, Parts
from streamckpt.state.tensors.cuts import cuts
from tests.support.compare import assert_same, assert_same_items, counting
from tests.support.ranks import passes_on_ranks


def chunk(tensor, parts, dim, index):
    """torch.chunk, which returns fewer parts rather than empty ones."""
    chunks = tensor.chunk(parts, dim)
    return chunks[index] if index < len(chunks) else tensor.narrow(dim, 0, 0)


def apply(whole, calls):
    """The layout, and the local tensor as plain torch slices it."""
    layout, local = Layout(whole.shape), whole
    for name, *arguments in calls:
        layout = getattr(layout, name)(*arguments)
        if name == "split":
            dim, index, parts, stride = arguments
            local = torch.cat([chunk(local, parts * stride, dim, b) for b in range(index, parts * stride, parts)], dim)
        else:
            local = local.narrow(*arguments) if name == "narrow" else local.flatten()[slice(*arguments)]
    if any(name == "flat" for name, *_ in calls):
        local = torch.cat([local, torch.full((len(calls) % 3,), -1.0)])  # Padding.
    return layout, local.clone()


@st.composite
def partitions(draw, shape):
    """The calls of each rank, for ranks that together hold every element."""
    whole, ranks = torch.zeros(shape), [[]]
    for name in draw(st.lists(st.sampled_from(["split", "split", "narrow", "flat"]), min_size=1, max_size=2)):
        dim, parts, stride, fraction = (draw(st.integers(*span)) for span in [(0, 2), (2, 3), (1, 3), (0, 4)])
        more = []
        for calls in ranks:
            local = apply(whole, calls)[1]
            local = local[local >= 0] if any(call[0] == "flat" for call in calls) else local
            along = dim % local.ndim
            extent = local.numel() if name == "flat" else local.shape[along]
            cut = extent * fraction // 4
            if name == "split":
                more += [[*calls, (name, along, index, parts, stride)] for index in range(parts)]
            elif name == "narrow":
                more += [[*calls, (name, along, 0, cut)], [*calls, (name, along, cut, extent - cut)]]
            else:
                more += [[*calls, (name, 0, cut)], [*calls, (name, cut, extent + 2)]]
        ranks = more
    return ranks


def _pairs_of_layouts():
    """Rank 0 draws the examples, and the others follow."""

    def round_trip(folder, shape, saving, loading):
        whole, rank = counting(*shape), dist.get_rank()
        layout, local = apply(whole, saving[rank % len(saving)])
        streamckpt.save(folder, {"a": local}, layouts={"a": layout})
        for calls in loading[rank :: dist.get_world_size()]:
            layout, expected = apply(whole, calls)
            live = torch.full_like(expected, -1)
            streamckpt.load(folder, {"a": live}, layouts={"a": layout}, group="local")
            assert_same(live, expected)

    @settings(derandomize=True, deadline=None, database=None, max_examples=40, phases=["generate"])
    @given(st.data(), st.lists(st.integers(1, 7), min_size=1, max_size=3))
    def lead(data, shape):
        with tempfile.TemporaryDirectory() as folder:
            example = [folder, shape, data.draw(partitions(shape)), data.draw(partitions(shape))]
            dist.broadcast_object_list([example])
            round_trip(*example)
            dist.barrier()

    if dist.get_rank() == 0:
        lead()
        dist.broadcast_object_list([None])  # There are no more examples.
        return
    while True:
        received = [None]
        dist.broadcast_object_list(received)
        if received[0] is None:
            return
        round_trip(*received[0])
        dist.barrier()


@pytest.mark.slow
def test_any_layout_loads_into_any_other():
    passes_on_ranks(9, _pairs_of_layouts)


def test_a_flat_range_is_a_few_boxes():
    assert len(cuts(Layout((1000, 1000, 1000)).split(1, 1, 2).flat(12_345, 400_000_123))) == 4


def test_column_shards_across_many_chunks(run):
    whole = counting(3, 700, 900)
    streamckpt.save(run, {"a": whole})
    for calls in ([("split", 2, 1, 2, 3)], [("split", 1, 0, 3, 1), ("flat", 1234, 500_000)]):
        layout, expected = apply(whole, calls)
        live = torch.full_like(expected, -1)
        streamckpt.load(run, {"a": live}, layouts={"a": layout})
        assert_same(live, expected)


def linear_with_adam():
    torch.manual_seed(0)
    model = nn.Linear(20, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25, betas=(0.5, 0.75))
    model.weight.grad, model.bias.grad = counting(1, 20, start=1), counting(1, start=3)
    optimizer.step()
    return model, optimizer


def _tensor_parallel_and_zero(run, zero):
    dp_rank, tp_rank = divmod(dist.get_rank(), 2)
    whole, _ = linear_with_adam()
    torch.manual_seed(0)
    model = nn.Linear(20, 1)

    def shard(name, tensor):
        tensor = tensor.detach().chunk(2, 1)[tp_rank] if name == "weight" else tensor.detach()
        return (tensor.flatten().split([3, 7] if name == "weight" else [1, 0])[dp_rank] if zero else tensor).clone()

    layouts = {}
    for name, parameter in list(model.named_parameters()):
        local = nn.Parameter(shard(name, parameter))
        setattr(model, name, local)
        local.grad = shard(name, getattr(whole, name).grad)
        meta = SimpleNamespace(dp_rank=dp_rank, dp_world_size=2, tp_rank=tp_rank, tp_world_size=2)
        if name == "weight":
            meta.tp_shard_dims, meta.tp_num_parts = [1], [2]
        if zero:
            meta.zero_numel, meta.zero_orig_shape = (10, [1, 10]) if name == "weight" else (1, [1])
        layouts[f"model.{name}"] = Layout.from_param_dist_meta(meta, local.shape)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25, betas=(0.5, 0.75))
    live = copy.deepcopy({"model": model, "optim": optimizer})
    optimizer.step()
    streamckpt.save(run, {"model": model, "optim": optimizer}, layouts=layouts)
    streamckpt.load(run, live, layouts=layouts)
    assert_same([each.state_dict() for each in live.values()], [model.state_dict(), optimizer.state_dict()])
    assert_same(streamckpt.full_state_dict(model, layouts=layouts), whole.state_dict())
    assert_same(streamckpt.static_model(model, layouts=layouts, only_rank_0=False).state_dict(), whole.state_dict())
    model.weight.data.zero_()
    streamckpt.load_full_state_dict(model, whole.state_dict(), layouts=layouts)
    assert_same(model.state_dict(), live["model"].state_dict())


@pytest.mark.parametrize("zero", [False, True])
def test_a_linear_layer_under_tensor_parallelism_and_zero(run, tmp_path, zero):
    passes_on_ranks(4, _tensor_parallel_and_zero, run, zero)
    streamckpt.merge(run, tmp_path / "whole.pt", format="torch")
    model, optimizer = linear_with_adam()
    assert_same(torch.load(tmp_path / "whole.pt"), {"model": model.state_dict(), "optim": optimizer.state_dict()})


def selected(run, layout, count):
    live = torch.full((count,) if isinstance(count, int) else count, -1.0)
    streamckpt.load(run, {"a": live}, layouts={"a": layout})
    return live.flatten().tolist()


def test_layouts_from_other_systems_records(run):
    streamckpt.save(run, {"a": counting(8, 2)})
    weight = torch.zeros(4, 2)
    assert Layout.from_megatron(weight, 0, 2) is None
    weight.tensor_model_parallel, weight.partition_dim, weight.partition_stride = True, 0, 2
    assert selected(run, Layout.from_megatron(weight, 0, 2), (4, 2)) == [0, 1, 2, 3, 8, 9, 10, 11]

    info = {"in_shard": True, "numel_in_shard": 3, "intra_param_start_idx": 2, "intra_param_end_idx": 4}
    with_tp = info | {"shape": (4, 2), "tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 2}
    without = info | {"shape": (8, 2), "tensor_model_parallel": False, "partition_dim": (-1,), "partition_stride": (1,)}
    outside = without | dict.fromkeys(info) | {"in_shard": False}
    assert selected(run, Layout.from_shard_flatten_info(SimpleNamespace(**with_tp), 1, 2), 3) == [6, 7, 12]
    assert selected(run, Layout.from_shard_flatten_info(without), 4) == [2, 3, 4, -1]
    assert selected(run, Layout.from_shard_flatten_info(outside), 0) == []
    assert Layout.from_shard_flatten_info(None) is None

    meta = {
        "dp_rank": 1,
        "dp_world_size": 3,
        "tp_rank": 5,
        "tp_world_size": 8,
        "tp_shard_dims": [1, 0],
        "tp_num_parts": [2, 4],
    }
    assert selected(run, Layout.from_param_dist_meta(meta, (2, 1)), (2, 1)) == [9, 11]
    meta |= {"zero_numel": 2, "zero_orig_shape": [2, 1]}
    assert selected(run, Layout.from_param_dist_meta(meta, (1,), zero_sizes=[1, 1, 0]), 1) == [11]
    with pytest.raises(LayoutError, match="zero_sizes"):
        Layout.from_param_dist_meta(meta, (1,))
    assert Layout.from_param_dist_meta({"dp_rank": 0, "tp_rank": 0}, (2, 2)) is None


# What the first release wrote for pickle.dumps(Layout((8, 2)).split(0, 0, 2, stride=2).flat(1, 7), protocol=2).
PICKLED_BY_FIRST_RELEASE = (
    b"\x80\x02cstreamckpt.state.layout\nLayout\nq\x00)\x81q\x01}q\x02("
    b"X\n\x00\x00\x00full_shapeq\x03K\x08K\x02\x86q\x04"
    b"X\x05\x00\x00\x00_runsq\x05K\x00K\x02\x86q\x06K\x04K\x02\x86q\x07\x86q\x08K\x00K\x02\x86q\t\x85q\n\x86q\x0b"
    b"X\x05\x00\x00\x00_flatq\x0cK\x01K\x06\x86q\r\x85q\x0eub."
)


def test_a_layout_pickled_by_the_first_release_still_loads(run):
    layout = pickle.loads(PICKLED_BY_FIRST_RELEASE)
    assert layout == Layout((8, 2)).split(0, 0, 2, stride=2).flat(1, 7)
    assert pickle.loads(pickle.dumps(layout)) == layout
    streamckpt.save(run, {"a": counting(8, 2)})
    assert selected(run, layout, 6) == [1, 2, 3, 8, 9, 10]


def _padded_chunks(run):
    rank, size = dist.get_rank(), math.ceil(5 / 4)
    local = torch.cat([counting(5), torch.full((3,), -1.0)]).split(size)[rank]
    stats = streamckpt.save(run, {"a": local}, layouts={"a": Layout((5, 1)).flat(rank * size, (rank + 1) * size)})
    assert stats.raw_bytes == 5 * 4


def test_padding_is_not_stored(run):
    passes_on_ranks(4, _padded_chunks, run)
    assert_same(streamckpt.load(run).state["a"], counting(5, 1))


def _bad_layouts(run):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    freed = counting(4)
    if rank:
        freed.untyped_storage().resize_(0)
    cases = [
        (
            counting(3),
            Layout((8,)).narrow(0, 4 * rank, 3),
            r"w: the shards of ranks 0, 1 leave a gap at element \(3,\)",
        ),
        (counting(5), Layout((8,)).narrow(0, 3 * rank, 5), r"w: the shards of ranks 0, 1 overlap at element \(3,\)"),
        (counting(4 + rank), Layout((8,)).split(0, rank, 2), r"rank 1: w: its local shape is \(5,\), but .* \(4,\)"),
        (counting(4 - rank), Layout((8,)).flat(4 * rank, 4 * rank + 4), "rank 1: w: it has 3 local elements"),
        (freed, Layout((8,)).split(0, rank, 2), "rank 1: w: its storage has been freed"),
        (DTensor.from_local(counting(4), mesh, [Partial()]), None, "w: its placement Partial"),
        (DTensor.from_local(counting(4), mesh, [Shard(0)]), Layout((4,)), "w: it has a layout in layouts=, but"),
    ]
    for tensor, layout, message in cases:
        with pytest.raises(LayoutError, match=message):
            streamckpt.save(run, {"w": tensor}, layouts={"w": layout})
    with pytest.raises(streamckpt.UsageError, match="layouts names typo"):
        streamckpt.save(run, {"w": counting(4)}, layouts={"typo": Layout((4,))})
    with pytest.raises(LayoutError, match="leave a gap"):
        streamckpt.save(run, {"w": DTensor.from_local(counting(4), mesh, [Shard(0)])}, group="local")


def test_a_bad_layout_names_the_entry_and_the_ranks(run):
    passes_on_ranks(2, _bad_layouts, run)
    assert streamckpt.checkpoints(run) == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: Layout((2, -1)),
        lambda: Layout((2.5,)),
        lambda: Layout((4,)).split(1, 0, 2),
        lambda: Layout((4,)).split(0, 2, 2),
        lambda: Layout((4,)).narrow(0, 3, 2),
        lambda: Layout((4,)).flat(3, 2),
    ],
)
def test_a_layout_that_makes_no_sense_is_refused_at_once(make):
    with pytest.raises(LayoutError):
        make()


def _nested_on_one_axis(run, shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    model = nn.ParameterDict(
        {
            f"rows{n}": distribute_tensor(counting(n, 2), mesh["tp"], [Shard(0)], src_data_rank=None)
            for n in (1, 2, 5, 7, 10)
        }
    )
    strided = distribute_tensor(counting(11), mesh["dp"], [_StridedShard(0, split_factor=2)], src_data_rank=None)
    module = nn.Module()
    module.rows = model
    streamckpt.save(run, {"model": fully_shard(module, mesh=mesh["dp"]), "strided": strided})


@pytest.mark.parametrize("shape", [(2, 2), (3, 2)])
def test_rows_split_by_tensor_parallelism_and_then_by_fsdp2(run, shape):
    passes_on_ranks(math.prod(shape), _nested_on_one_axis, run, shape)
    state = streamckpt.load(run).state
    assert_same_items(state["model"], {f"rows.rows{n}": counting(n, 2) for n in (1, 2, 5, 7, 10)})
    assert_same(state["strided"], counting(11))


def _a_mesh_that_leaves_ranks_out(run):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
    shard = distribute_tensor(counting(4), mesh, [Shard(0)], src_data_rank=None)
    streamckpt.save(run, {"a": shard}, 1)
    with pytest.raises(
        streamckpt.ReplicaMismatchError, match="a differs between ranks . and ., which hold the same shard"
    ):
        streamckpt.save(run, {"a": shard + dist.get_rank() // 2}, 2)


def test_equal_shards_outside_one_mesh_are_compared(run):
    passes_on_ranks(4, _a_mesh_that_leaves_ranks_out, run)


def _sharded_tensor(run, dim):
    saving, size = not streamckpt.checkpoints(run), dist.get_world_size()
    weight = sharded_tensor.zeros(ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in range(size)]), 5, 4)
    model = nn.Module()
    model.weight = nn.Parameter(weight)
    optimizer = ShardedOptimizer(dict(model.named_parameters()), torch.optim.SGD, lr=1.0, momentum=0.5)
    own = chunk(counting(5, 4), size, dim, dist.get_rank())
    if saving:
        for shard in model.weight.local_shards():
            shard.tensor.grad = -own
        optimizer.step()
        streamckpt.save(run, {"model": model, "optim": optimizer})
    else:
        streamckpt.load(run, {"model": model, "optim": optimizer})
    for shard in model.weight.local_shards():
        assert_same([shard.tensor.data, optimizer._optim.state[shard.tensor]["momentum_buffer"]], [own, -own])


def test_sharded_tensors_and_their_optimizer(run):
    for size, dim in [(2, 0), (3, 1), (4, 1), (3, 0)]:
        passes_on_ranks(size, _sharded_tensor, run, dim)
    assert_same(streamckpt.load(run).state["model"]["weight"], counting(5, 4))


def stage(layers, trained, groups=True):
    """Layer n has its own weights, gradients and learning rate."""
    model = nn.ModuleDict({"layers": nn.ModuleDict({str(n): nn.Linear(2, 2, bias=False) for n in layers})})
    each = [
        {"params": layer.parameters(), "lr": (int(n) + 1) / 8 if trained else 9} for n, layer in model.layers.items()
    ]
    optimizer = torch.optim.Adam(each if groups else model.parameters())
    for n, layer in model.layers.items() if trained else ():
        layer.weight.data, layer.weight.grad = counting(2, 2, start=int(n)), counting(2, 2, start=2 * int(n))
    optimizer.step()
    return {"model": model, "optim": optimizer}


def _pipeline(run, split, groups):
    saving = not streamckpt.checkpoints(run)
    dist.barrier()
    stages = [stage(layers, saving, groups) for layers in split[dist.get_rank()]]
    state = stages[0] if len(stages) == 1 else {name: Parts(each[name] for each in stages) for name in stages[0]}
    streamckpt.save(run, state) if saving else streamckpt.load(run, state)
    for found, layers in zip(stages, split[dist.get_rank()], strict=True):
        assert_same(*([each.state_dict() for each in both.values()] for both in (found, stage(layers, True, groups))))


@pytest.mark.parametrize("groups", [False, True], ids=["one lr", "an lr for each layer"])
@pytest.mark.parametrize("first", [[[[0], [2]], [[1], [3]]], [[[0, 1]], [[2, 3]]]], ids=["interleaved", "contiguous"])
def test_pipeline_stages_reload_with_the_layers_split_differently(run, tmp_path, first, groups):
    for split in (first, [[[0]], [[1, 2, 3]]], [[[0, 1]], [[2]], [[3]]], [[[3], [0, 1, 2]]]):
        passes_on_ranks(len(split), _pipeline, run, split, groups)
    with pytest.warns(streamckpt.CheckpointWarning, match="order of parameters across stages"):
        streamckpt.merge(run, tmp_path / "whole.pt", format="torch")
    streamckpt.merge(run, tmp_path / "one rank", format="streamckpt")
    expected, exported = stage(range(4), True, groups), torch.load(tmp_path / "whole.pt")
    names = [name for group in exported["optim"]["param_groups"] for name in group.pop("param_names")]
    assert names == [f"model.layers.{n}.weight" for n in range(4)]
    for whole in (exported, streamckpt.load(tmp_path / "one rank").state):
        assert_same_items(whole["model"], expected["model"].state_dict())
        assert_same(whole["optim"], expected["optim"].state_dict())


def _a_layer_that_no_stage_takes(run):
    with pytest.raises(streamckpt.StateMismatchError, match="Not in the state: model.layers.2.weight"):
        streamckpt.load(run, {"model": stage([dist.get_rank()], False)["model"]})


def test_a_layer_that_no_stage_takes_is_unexpected(run):
    streamckpt.save(run, stage(range(3), True))
    passes_on_ranks(2, _a_layer_that_no_stage_takes, run)


def test_a_plain_list_stays_a_list_and_parts_may_not_clash(run):
    layers = [nn.Linear(1, 1), nn.Linear(1, 1)]
    streamckpt.save(run, {"layers": layers})
    assert_same(streamckpt.load(run).state["layers"], [layer.state_dict() for layer in layers])
    with pytest.raises(streamckpt.UnsupportedValueError, match="two of its parts both have weight"):
        streamckpt.save(run, {"model": Parts(layers)}, 1)
    with pytest.raises(streamckpt.UnsupportedValueError, match="only modules, or only optimizers"):
        streamckpt.save(run, {"model": Parts([layers[0], 5])}, 1)


def _a_scheduler_after_a_new_split(run):
    def make(layers):
        state = stage(layers, True)
        return state | {"sched": torch.optim.lr_scheduler.LambdaLR(state["optim"], lambda step: 1)}

    streamckpt.save(run, make([[0, 1], [2, 3]][dist.get_rank()]))
    with pytest.raises(streamckpt.ResizeError, match="(?s)sched.base_lrs.*split of layers"):
        streamckpt.load(run, make([[0, 3], [1, 2]][dist.get_rank()]))


def test_a_rank_with_other_layers_does_not_get_its_old_schedulers_rates(run):
    passes_on_ranks(2, _a_scheduler_after_a_new_split, run)


def _tied_across_stages(run, expected):
    name = ["embed", "head"][dist.get_rank()]
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False)})
    optimizer = torch.optim.Adam(model.parameters())
    streamckpt.load(run, {"model": model, "optim": optimizer})
    assert_same(optimizer.state[model[name].weight], expected)
    streamckpt.save(run, {"model": model, "optim": optimizer}, 1)


def test_a_tied_parameter_goes_to_two_stages_and_back(run):
    def make():
        model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("embed", "head")})
        model.head.weight = model.embed.weight
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    state, live = make(), make()
    state["model"].head.weight.grad = counting(2, 2)
    state["optim"].step()
    streamckpt.save(run, state)
    passes_on_ranks(2, _tied_across_stages, run, state["optim"].state[state["model"].head.weight])
    with pytest.warns(streamckpt.CheckpointWarning, match="tied"):
        streamckpt.load(run, live, exclude="*.head")
    assert_same(*([each.state_dict() for each in both.values()] for both in (live, state)))
