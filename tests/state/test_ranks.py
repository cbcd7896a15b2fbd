"""Who holds what: replicated, per-rank and rank-specific entries."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import streamckpt
from streamckpt import Checkpointer, CheckpointWarning
from tests.support import models
from tests.support.compare import assert_same, counting
from tests.support.faults import data_reads, flip
from tests.support.formats import read_json
from tests.support.ranks import passes_on_ranks

pytestmark = pytest.mark.usefixtures("mode")


def own_state(rank):
    """A state whose values, keys, order and types differ between ranks, except under "same"."""
    order = dict.fromkeys(sorted("abc", reverse=bool(rank % 2)), rank)
    ragged = {"rows": counting(rank + 1), "kind": counting(2) if rank else None, f"only{rank}": rank}
    return {"cursor": 10 * rank, "small": counting(3, start=rank), "order": order, "ragged": ragged, "same": [1, 2]}


def blank():
    """A state to load `own_state` into."""
    return {"cursor": None, "small": torch.zeros(3), "order": {}, "ragged": {"only0": "stale"}, "same": None}


def draws():
    """The next number from each global generator."""
    return random.random(), np.random.rand(), torch.rand(()).item()


def _each_gets_its_own(run):
    rank = dist.get_rank()
    models.seed(rank)
    streamckpt.save(run, own_state(rank))
    expected = draws()
    state = blank()
    with Checkpointer(run, state) as ckpt:
        ckpt.resume()
    assert draws() == expected
    assert_same(state, own_state(rank))
    return expected


def _on_another_size(run):
    for name in ("cursor", "small", "order", "ragged"):
        state = {"same": None, name: blank()[name]}
        with pytest.raises(streamckpt.ResizeError, match=f"(?s)^{name}.*on_resize='skip'"):
            streamckpt.load(run, state)
        assert state["same"] is None
    state = blank()
    with pytest.warns(CheckpointWarning, match="left them as they are: cursor, small, order, ragged"):
        assert streamckpt.load(run, state, on_resize="skip").missing == ["cursor", "small", "order", "ragged"]
    assert_same(state, blank() | {"same": [1, 2]})


def test_per_rank_values_on_the_same_and_on_other_world_sizes(run):
    assert len(set(passes_on_ranks(4, _each_gets_its_own, run))) == 4
    for size in (2, 6):
        passes_on_ranks(size, _on_another_size, run)
    with pytest.warns(CheckpointWarning, match="lowest rank's copy was taken: cursor, small, order, ragged"):
        assert_same(streamckpt.load(run).state, own_state(0))


def _saves_buffers_and_positions(run):
    torch.manual_seed(0)
    model = nn.BatchNorm1d(2)
    model.running_mean += dist.get_rank() + 1
    with Checkpointer(run, {"model": model, "shard": 0, "equal": counting(2)}, per_rank="shard") as ckpt:
        list(ckpt.batches("abc", 2, accumulate=1 + dist.get_rank()))  # The ranks are at different places.


def test_the_table_for_another_world_size(run):
    passes_on_ranks(2, _saves_buffers_and_positions, run)
    state = {"model": nn.BatchNorm1d(2), "shard": 5, "equal": torch.zeros(2)}
    with (
        Checkpointer(run, state) as ckpt,
        pytest.raises(streamckpt.ResizeError, match="^shard, the position in the data"),
    ):
        ckpt.resume()
    with Checkpointer(run, state, on_resize="skip") as ckpt, pytest.warns(CheckpointWarning) as caught:
        assert list(ckpt.batches("abc", 3)) == [(2, "a")]
    assert "model.running_mean" in str(caught[1].message) and "no position" in str(caught[-1].message)
    assert_same([state["model"].running_mean, state["shard"], state["equal"]], [torch.ones(2), 5, counting(2)])


def _replicas_part(run):
    torch.manual_seed(0)
    model = nn.ModuleDict({"fc": nn.Linear(600, 600).to(memory_format=torch.contiguous_format)})
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    momentum = optimizer.state[model.fc.weight]["momentum_buffer"] = counting(600, 600).t()
    with Checkpointer(run, {"model": model, "optim": optimizer}) as ckpt:
        ckpt.save(1).wait()
        for name, tensor in (("model.fc.weight", model.fc.weight.data), ("momentum_buffer", momentum)):
            before = tensor.clone()
            tensor += dist.get_rank()
            message = f"{name} differs between ranks 0 and 1 but has no layout.\nDeclare .* layouts=.* per_rank="
            with pytest.raises(streamckpt.ReplicaMismatchError, match=message):
                ckpt.save(2).wait()
            tensor.copy_(before)
    assert [each.step for each in streamckpt.checkpoints(run)] == [1]
    with pytest.raises(
        streamckpt.ReplicaMismatchError, match=r"model.weight is .*\(1, 2\) on rank 0 but .*\(2, 2\) on rank 1"
    ):
        streamckpt.save(run, {"model": nn.Linear(2, 1 + dist.get_rank())}, 3)


def test_replicas_that_start_equal_and_then_part_fail_the_save(run):
    passes_on_ranks(2, _replicas_part, run)


def _experts(run):
    def make(init):
        torch.manual_seed(init)
        model = nn.ModuleDict({"expert": nn.Linear(3, 3)})
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    state = make(dist.get_rank())
    live = make(9)
    if dist.get_rank():  # Rank 0's expert has had no token yet.
        state["model"].expert(torch.rand(3)).sum().backward()
        state["optim"].step()
    streamckpt.save(run, state, per_rank=["model.expert"])
    streamckpt.load(run, live)
    assert_same([each.state_dict() for each in live.values()], [each.state_dict() for each in state.values()])


def test_per_rank_parameters_take_their_optimizer_state_along(run):
    passes_on_ranks(2, _experts, run)


def _replicas(run):
    return streamckpt.save(run, {f"t{n}": counting(n + 1, 1 << 18) for n in range(8)}, compression="none").raw_bytes


def test_replicas_are_written_once_and_evenly(run):
    assert passes_on_ranks(3, _replicas, run) == [36 << 20] * 3
    sizes = [file.stat().st_size >> 20 for file in run.rglob("*.data")]
    assert len(sizes) == 3 and max(sizes) - min(sizes) <= 2


def _counting_shards(run, placements):
    """Saves sharded tensors if the run is empty, and otherwise loads them over zeros."""
    size = dist.get_world_size()
    mesh = init_device_mesh("cpu", (2, 2) if size == 4 else (size,))
    fulls = {"two": counting(2), "seven": counting(7), "none": counting(0, 3), "matrix": counting(5, 3)}
    saving = not streamckpt.checkpoints(run)

    def initial(tensor):
        return tensor.clone() if saving else torch.zeros_like(tensor)

    state = {}
    for name, full in fulls.items():
        state[name] = distribute_tensor(initial(full), mesh, placements, src_data_rank=None)
    state |= {"scalar": initial(counting(start=4)), "empty": counting(0)}
    dist.barrier()
    if saving:
        streamckpt.save(run, state)
    else:
        streamckpt.load(run, state)
    assert_same({name: state[name].full_tensor() for name in fulls}, fulls)
    assert_same([state["scalar"], state["empty"]], [counting(start=4), counting(0)])


@pytest.mark.parametrize("placements", [[Shard(0), Shard(0)], [Replicate(), Shard(0)], [Shard(0), Shard(-1)]], ids=str)
def test_uneven_and_empty_shards(run, placements):
    passes_on_ranks(4, _counting_shards, run, placements)
    for size in (1, 3):
        passes_on_ranks(size, _counting_shards, run, [Shard(0)])


def _reads_its_own_rows(run):
    whole = counting(16, 1 << 18)
    shard = distribute_tensor(torch.zeros_like(whole), init_device_mesh("cpu", (4,)), [Shard(0)], src_data_rank=None)
    with data_reads() as sizes:
        streamckpt.load(run, {"a": shard})
    assert_same(shard.to_local(), whole.chunk(4)[dist.get_rank()])
    return sum(sizes) >> 20


def test_a_rank_reads_only_the_chunks_that_it_needs(run):
    streamckpt.save(run, {"a": counting(16, 1 << 18)}, compression="none")
    assert passes_on_ranks(4, _reads_its_own_rows, run) == [4] * 4


def _many_shards(run):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {f"t{n}": distribute_tensor(counting(8, 2), mesh, [Shard(0)], src_data_rank=None) for n in range(200)}
    streamckpt.save(run, state | {"step": 3})
    return (run / "step-00000000/meta.json").stat().st_size


def test_the_meta_file_grows_with_entries_plus_ranks(tmp_path):
    small, large = (passes_on_ranks(size, _many_shards, tmp_path / str(size))[0] for size in (2, 4))
    assert large - small < 200
    assert list(read_json(tmp_path / "4/step-00000000/meta.json")["body"]["values"].values()) == [3]


def _damaged_random_state(run):
    models.seed(dist.get_rank())
    streamckpt.save(run, {"a": 1})
    if dist.get_rank() == 1:
        flip(next(run.rglob("rank-00001.json")), -500)
    state = {"a": 0}
    with (
        Checkpointer(run, state) as ckpt,
        pytest.raises(streamckpt.CorruptCheckpointError, match="rank-00001.json"),
    ):
        ckpt.resume()
    assert state == {"a": 0}


def test_one_ranks_damaged_record_is_an_error_on_all(run):
    passes_on_ranks(2, _damaged_random_state, run)


def _requests(run):
    rank = dist.get_rank()
    with Checkpointer(run, {}) as ckpt:
        for step in ckpt.steps(9):
            ckpt.report({"loss": rank, f"from {rank}": step})
            if (step, rank) == (1, 1):
                ckpt.request_save()
            if (step, rank) == (3, 2):
                ckpt.request_stop()
    return step


def test_a_request_from_one_rank_counts_for_all(run):
    assert passes_on_ranks(3, _requests, run) == [3] * 3
    found = streamckpt.checkpoints(run)
    assert [each.step for each in found] == [2, 4]
    assert found[0].metrics == {"loss": 0, "from 0": 1, "from 1": 1, "from 2": 1}


def _groups(folder):
    rank = dist.get_rank()
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]  # Every rank must make every group.
    pair = pairs[rank // 2]
    streamckpt.save(folder / f"pair{rank // 2}", {"rank": rank}, group=pair)
    assert streamckpt.load(folder / f"pair{rank // 2}", {"rank": None}, group=pair).state == {"rank": rank}
    if rank == 3:
        streamckpt.save(folder / "alone", {"rank": rank}, group="local")


def test_subgroups_and_a_rank_alone(tmp_path):
    passes_on_ranks(4, _groups, tmp_path)
    assert [streamckpt.verify(tmp_path / name).world_size for name in ("pair0", "pair1", "alone")] == [2, 2, 1]


def _takes_anothers_value(run):
    rank = dist.get_rank()
    streamckpt.save(run, {} if rank else {"cursor": 5})
    with pytest.warns(CheckpointWarning, match="took another rank's: cursor"):
        streamckpt.load(run, {"cursor": 0})


def test_a_rank_does_not_silently_get_anothers_data(run):
    passes_on_ranks(2, _takes_anothers_value, run)
