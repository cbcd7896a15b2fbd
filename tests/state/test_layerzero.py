"""LayerZeRO's names and ColossalAI's order of shards, in new checkpoints and in those of the first release."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import streamckpt
from streamckpt import Layout
from tests.support import layerzero
from tests.support.compare import assert_same, assert_same_items, counting
from tests.support.layerzero import FULL, METAS
from tests.support.ranks import passes_on_ranks

RELEASE = Path(__file__).with_name("layerzero_release")
WRAPPED = "_zero3_wrapped_module"
OLD_BIAS = f"model.{WRAPPED}.0.{WRAPPED}.bias"


def _local(state):
    return [dict(state["model"].state_dict()), state["optim"].state_dict()["state"]]


def _wrapped(folder):
    state, layouts = layerzero.build(1)
    assert OLD_BIAS in layouts
    clean = {name.replace(f"{WRAPPED}.", ""): layout for name, layout in layouts.items()}
    streamckpt.save(folder / "new", state, layouts=layouts)
    for run in (folder / "new", folder / "old"):
        for names in (layouts, clean):
            other, _ = layerzero.build(0)
            streamckpt.load(run, other, layouts=names)
            assert_same(_local(other), _local(state))

        other, _ = layerzero.build(0)
        renamed = {name.replace("model.", "net."): layout for name, layout in layouts.items()}
        options = {"rename": {f"model.{WRAPPED}": f"net.{WRAPPED}"}, "exclude": OLD_BIAS.replace("model", "net")}
        streamckpt.load(run, {"net": other["model"]}, layouts=renamed, **options)
        assert [bool(parameter.any()) for parameter in other["model"].parameters()] == [True, False, True]

    assert_same(dict(streamckpt.full_state_dict(state["model"], layouts=layouts)), FULL)
    static = streamckpt.static_model(state["model"], layouts=layouts, only_rank_0=False)
    assert str(static) == str(layerzero.plain())
    other, _ = layerzero.build(0)
    under_own_keys = dict(zip(state["model"].state_dict(), FULL.values(), strict=True))
    streamckpt.load_full_state_dict(other["model"], under_own_keys, layouts=layouts)
    assert_same(_local(other)[0], _local(state)[0])


@pytest.mark.slow
def test_layerzero_gives_clean_names_and_takes_the_old_ones(tmp_path):
    shutil.copytree(RELEASE / "wrapped", tmp_path / "old")
    passes_on_ranks(2, _wrapped, tmp_path)
    assert WRAPPED not in (tmp_path / "new/step-00000000/meta.json").read_text()
    assert WRAPPED in (tmp_path / "old/step-00000000/meta.json").read_text()
    for run in (tmp_path / "new", tmp_path / "old"):
        model = layerzero.plain()
        optimizer = torch.optim.SGD(model.parameters())
        streamckpt.load(run, {"model": model, "optim": optimizer})
        assert_same(dict(model.state_dict()), FULL)
        assert_same(optimizer.state[model[1].weight]["momentum_buffer"], -FULL["1.weight"])
        streamckpt.merge(run, run.with_suffix(".pt"), format="torch")
        assert_same_items(torch.load(run.with_suffix(".pt"))["model"], FULL)


def test_a_dict_of_the_users_own_keeps_the_wrappers_name(run):
    state = {"notes": {WRAPPED: {"a": 1}, f"b.{WRAPPED}.c": counting(2)}}
    streamckpt.save(run, state)
    assert_same(streamckpt.load(run).state, state)


@pytest.mark.parametrize(
    ("dims", "parts", "order"),
    [
        ([0, -1], [2, 3], [(-1, 3), (0, 2)]),
        ([1, 0], [3, 2], [(0, 2), (1, 3)]),
        ([-1, -2], [3, 2], [(-2, 2), (-1, 3)]),
        ([1, -1], [3, 2], [(-1, 2), (1, 3)]),
    ],
)
def test_the_ranks_of_a_param_dist_meta_count_through_its_dims_in_ascending_order(run, dims, parts, order):
    full = counting(4, 6)
    streamckpt.save(run, {"w": full})
    (outer_dim, outer_parts), (inner_dim, inner_parts) = order
    shards = [inner for outer in full.chunk(outer_parts, outer_dim) for inner in outer.chunk(inner_parts, inner_dim)]
    for rank, shard in enumerate(shards):
        meta = {"tp_shard_dims": dims, "tp_num_parts": parts, "tp_rank": rank}
        live = {"w": torch.zeros_like(shard)}
        streamckpt.load(run, live, layouts={"w": Layout.from_param_dist_meta(meta, shard.shape)})
        assert torch.equal(live["w"], shard)


def _shard_of(run, rank, narrowed=False):
    layout = Layout.from_param_dist_meta(METAS[rank], (2, 3))
    live = {"w": torch.full((2,) if narrowed else (2, 3), -1)}
    streamckpt.load(run, live, layouts={"w": layout.narrow(1, 1, 2).flat(1, 3) if narrowed else layout})
    return live["w"]


def test_each_rank_gets_back_the_shard_that_the_release_stored_in_its_own_order(tmp_path, caplog):
    streamckpt.copy(RELEASE / "meta", tmp_path / "copy")
    streamckpt.copy(tmp_path / "copy", tmp_path / "copy of copy")
    for run in (RELEASE / "meta", tmp_path / "copy", tmp_path / "copy of copy"):
        for rank in range(4):
            assert (_shard_of(run, rank) == rank).all()
            assert (_shard_of(run, rank, narrowed=True) == rank).all()
    assert "in the first release's order" in caplog.text

    # A record that cuts it into other blocks cannot have saved it.
    full = streamckpt.load(RELEASE / "meta").state["w"]
    meta = {"tp_shard_dims": [0, -1], "tp_num_parts": [2, 3], "tp_rank": 1}
    live = {"w": torch.full((2, 2), -1)}
    streamckpt.load(RELEASE / "meta", live, layouts={"w": Layout.from_param_dist_meta(meta, (2, 2))})
    assert torch.equal(live["w"], full[2:, :2])


def _resume_the_release(run):
    rank = dist.get_rank()
    layouts = {"w": Layout.from_param_dist_meta(METAS[rank], (2, 3))}
    for step in range(2):
        live = {"w": torch.full((2, 3), -1)}
        with streamckpt.Checkpointer(run, live, layouts=layouts) as ckpt:
            assert ckpt.resume() == step and (live["w"] == rank).all()
            ckpt.save(step + 1)


@pytest.mark.slow
def test_a_run_of_the_release_goes_on_in_the_order_of_colossalai(run):
    shutil.copytree(RELEASE / "meta", run)
    passes_on_ranks(4, _resume_the_release, run)
    assert streamckpt.load(run).state["w"][::2, ::3].tolist() == [[0, 2], [1, 3]]
