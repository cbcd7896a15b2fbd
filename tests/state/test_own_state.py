"""State that differs between ranks with nothing declared, and containers whose items move between pipeline stages."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import streamckpt
from streamckpt import Checkpointer, CheckpointWarning
from streamckpt.state.tensors.checksums import weighted_sums
from tests.support import low_precision, models
from tests.support.compare import assert_same, counting, local_parts
from tests.support.ranks import passes_on_ranks

LARGE = 1 << 18  # Elements of a tensor that is stored once, if it is equal on all ranks.


class Held:
    def __init__(self, items):
        self.items = items

    def state_dict(self):
        return dict(self.items)

    def load_state_dict(self, state):
        self.items = state


def large_state(rank):
    """One element tells the ranks' tables apart."""
    table = torch.zeros(LARGE)
    table[12345] = rank
    model = nn.Module()
    model.register_buffer("queue", table.clone())
    ragged = Held({"rows": counting(LARGE if rank else 2), "maybe": counting(LARGE) if rank else None})
    return {"table": table, "array": table.clone().numpy(), "model": model, "ragged": ragged, "same": counting(LARGE)}


def plain_form(state):
    return {name: each.state_dict() if hasattr(each, "state_dict") else each for name, each in state.items()}


def _tables_part(run):
    rank = dist.get_rank()
    state = large_state(0)
    with Checkpointer(run, state) as ckpt:
        ckpt.save(1).wait()
        assert streamckpt.checkpoints(run)[0].raw_bytes < 4.1 * 4 * LARGE  # Each is stored once.
        state["table"][12345] = rank  # No more than this changes, so the state's outline stays.
        ckpt.save(2).wait()
        assert streamckpt.load(run, {"table": torch.ones(LARGE)}).state["table"][12345] == rank
        state.update(large_state(rank))
        ckpt.save(3)
    live = large_state(7)
    streamckpt.load(run, live)
    assert_same(plain_form(live), plain_form(large_state(rank)))


@pytest.mark.usefixtures("mode")
def test_large_tensors_that_differ_are_each_ranks_own(run):
    passes_on_ranks(2, _tables_part, run)
    for name in ("table", "array", "ragged"):
        with pytest.raises(streamckpt.ResizeError, match=f"^{name}"):
            streamckpt.load(run, {name: large_state(7)[name]})
    with pytest.warns(CheckpointWarning, match="lowest rank's copy was taken: model.queue"):
        state = streamckpt.load(run, {"model": large_state(7)["model"], "same": torch.zeros(LARGE)}).state
    assert_same([state["model"].queue, state["same"]], [torch.zeros(LARGE), counting(LARGE)])


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.complex128])
def test_a_devices_sums_show_any_one_change_and_any_swap(dtype):
    torch.manual_seed(0)
    tensor = (torch.rand(3, 1 << 20) > 0.5).to(dtype).t()
    tensor[0, 0], tensor[-1, -1] = 0, 1
    sums = weighted_sums(tensor)
    assert_same(weighted_sums(tensor.contiguous()), sums)
    tensor[-1, -1] = 0
    assert not torch.equal(weighted_sums(tensor), sums)
    tensor[0, 0] = 1
    assert not torch.equal(weighted_sums(tensor), sums)


def _adafactor_under_fsdp1(run):
    from transformers import Adafactor

    def build(init):
        model = models.build("fsdp1", init)["model"]
        return {"model": model, "optim": Adafactor(model.parameters(), lr=0.01, relative_step=False)}

    saved = build(0)
    saved["model"](torch.arange(7)).square().sum().backward()
    saved["optim"].step()
    streamckpt.save(run, saved)
    live = build(1)
    streamckpt.load(run, live)
    found, expected = (
        [state["RMS"] for state in each["optim"].state_dict()["state"].values()] for each in (live, saved)
    )
    assert_same(sorted(found), sorted(expected))
    return sorted(map(float, found))


@pytest.mark.slow
def test_an_optimizers_norm_of_its_own_shard_is_each_ranks_own(run):
    first, second = passes_on_ranks(2, _adafactor_under_fsdp1, run)
    assert first != second


def with_local_average(wrapper, init):
    model = models.build(wrapper, init)["model"]
    average = Held(
        {"up": model.blocks[0].up.weight.detach().to_local().clone(), "norms": torch.rand(7) + dist.get_rank()}
    )
    return {"model": model, "average": average, "tokens": dist.get_rank() + 10 * init}


def _average_of_local_shards(run):
    rank = dist.get_rank()
    saved = with_local_average("fsdp2", 0)
    streamckpt.save(run, saved)
    live = with_local_average("fsdp2", 1)
    streamckpt.load(run, live)
    assert_same(live["average"].items, saved["average"].items)

    live = with_local_average("tp", 1)
    with pytest.raises(streamckpt.ResizeError, match="^average.up: "):
        streamckpt.load(run, live)
    with pytest.warns(CheckpointWarning, match="as they are: average.up"):
        assert streamckpt.load(run, live, on_resize="skip").state["tokens"] == rank


def test_an_average_of_local_shards_is_refused_on_another_sharding(run):
    passes_on_ranks(2, _average_of_local_shards, run)


def dtensors(names, mesh, value):
    return Held({name: distribute_tensor(counting(8, 4) * value + len(name), mesh, [Shard(0)]) for name in names})


def _dtensors_move(run):
    names = ["first", "second"]
    own_name = [names[dist.get_rank()]]
    both = init_device_mesh("cpu", (2,))
    stage = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"]
    layouts = [(names, both), (own_name, stage), ([names[1 - dist.get_rank()]], stage), (names, both)]
    for step, layout in enumerate(layouts):
        held = dtensors(*layout, 0 if step else 1)
        if step:
            assert streamckpt.load(run, {"held": held})[2:] == ([], [])
        assert_same(local_parts(held.items), local_parts(dtensors(*layout, 1).items))
        streamckpt.save(run, {"held": held}, step)


def test_each_stage_is_handed_its_own_dtensors_alone(run):
    passes_on_ranks(2, _dtensors_move, run)


class Optimizers:
    """One optimizer for each chunk, with one state dict that is keyed by parameter name."""

    def __init__(self, chunks):
        self.chunks = chunks
        self.optimizers = [torch.optim.Adam(chunk.parameters(), lr=0.1) for chunk in chunks]
        self.handed = None

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def state_dict(self):
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        state = {}
        for chunk, optimizer in zip(self.chunks, self.optimizers, strict=True):
            state |= get_optimizer_state_dict(chunk, optimizer, options=options)
        return state

    def load_state_dict(self, state):
        self.handed = set(state)
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        for chunk, optimizer in zip(self.chunks, self.optimizers, strict=True):
            set_optimizer_state_dict(chunk, optimizer, state, options=options)


class NestedOptimizers(Optimizers):
    """The same, but its state dict has nothing of a parameter that has not been stepped."""

    def _states(self):
        pairs = zip(self.chunks, self.optimizers, strict=True)
        return {name: (optimizer.state, p) for chunk, optimizer in pairs for name, p in chunk.named_parameters()}

    def state_dict(self):
        return {name: state[p] for name, (state, p) in self._states().items() if p in state}

    def load_state_dict(self, saved):
        self.handed = set(saved)
        for name, (state, parameter) in self._states().items():
            state[parameter] = saved[name]


def pipeline(cls, layers_by_chunk, steps):
    chunks = []
    for layers in layers_by_chunk:
        chunks.append(nn.ModuleDict({f"layer{layer}": nn.Linear(2, 2) for layer in layers}))
        for layer, module in zip(layers, chunks[-1].values(), strict=True):
            for parameter in module.parameters():
                parameter.data.fill_(layer * steps)
    optimizers = cls(chunks)
    for _ in range(steps):
        for chunk, optimizer in zip(chunks, optimizers.optimizers, strict=True):
            sum(parameter.square().sum() for parameter in chunk.parameters()).backward()
            optimizer.step()
        optimizers.zero_grad()
    average = {name: p.detach() * 2 for chunk in chunks for name, p in chunk.named_parameters()}
    return {"model": streamckpt.Parts(chunks), "optim": optimizers, "average": Held(average)}


# For each layout, each rank's chunks.
SPLITS = [[[[0, 1, 2, 3]]] * 2, [[[0], [2]], [[1], [3]]], [[[0, 1]], [[2, 3]]], [[[0], [1], [2]], [[3]]]]


def _optimizers_move(folder):
    for cls in (Optimizers, NestedOptimizers):
        run = folder / cls.__name__
        for step, split in enumerate([*SPLITS, SPLITS[0]]):
            layers = split[dist.get_rank()]
            expected = pipeline(cls, layers, steps=2)
            state = pipeline(cls, layers, steps=0) if step else expected
            if step:
                assert streamckpt.load(run, state)[2:] == ([], [])
                assert state["optim"].handed == set(expected["optim"].state_dict())
            for name in ("optim", "average"):
                assert_same(local_parts(state[name].state_dict()), local_parts(expected[name].state_dict()))
            streamckpt.save(run, state, step)


def test_an_object_with_an_optimizer_for_each_chunk_is_split_anew(tmp_path):
    passes_on_ranks(2, _optimizers_move, tmp_path)


class Training:
    """One object around a model and its optimizer, whose state dict has no moments until the first step."""

    def __init__(self, model, optimizer):
        self.parts = {"model": model, "optim": optimizer}

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def square_tensor_parallel(init):
    torch.manual_seed(init)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return Training(model, torch.optim.Adam(model.parameters(), foreach=False))


def _moments_inside_an_object(folder):
    saved = square_tensor_parallel(0)
    saved.parts["model"](torch.ones(1, 4)).sum().backward()
    saved.parts["optim"].step()
    pairs = {"square": (saved, square_tensor_parallel(1))}
    for rows in (128, 129):  # With 129, only one rank's shard is quantized.
        states = [low_precision.build(init, "AdamW4bit", None, [(rows, 64)], is_sharded=True) for init in (0, 1)]
        low_precision.train(states[0], 0)
        pairs[f"low bit {rows}"] = [Training(*state.values()) for state in states]
    for name, (saved, live) in pairs.items():
        streamckpt.save(folder / name, {"training": saved})
        streamckpt.load(folder / name, {"training": live})
        assert_same(local_parts(live.state_dict()), local_parts(saved.state_dict()), name)


@pytest.mark.slow
def test_the_new_moments_of_an_optimizer_inside_an_object_are_sharded_as_they_were(tmp_path):
    passes_on_ranks(2, _moments_inside_an_object, tmp_path)
