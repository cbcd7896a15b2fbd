"""torchtitan's state objects in a plain `save` or `load`, with no manager of ours."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torchtitan.components.checkpointer import ModelWrapper
from torchtitan.components.optim import AdamW, OptimizersContainer

import streamckpt
from bench import earlier
from tests.support.compare import assert_same
from tests.support.ranks import on_ranks
from tests.support.sidecars import ROOT
from tests.torchtitan.jobs import assert_equal_states, build, ours, theirs, train, whole_state

INTERLEAVED = {"pp": 2, "schedule": "Interleaved1F1B"}


def _train_and_save(assets, folder, layout):
    trainer = build(assets, folder, theirs(load_only=True), steps=2, ema=True, **layout)
    trainer.train()
    streamckpt.save(folder / "run", trainer.engine.checkpointer.states)
    return whole_state(trainer)


def _load(assets, folder, layout):
    trainer = build(assets, folder, theirs(load_only=True), ema=True, **layout)
    streamckpt.load(folder / "run", trainer.engine.checkpointer.states)
    return whole_state(trainer)


def joined(states):
    return {key: item for state in states for key, item in state.items()}


def test_they_are_stored_once_and_load_on_another_layout(assets, tmp_path):
    saved = joined(on_ranks(2, _train_and_save, assets, tmp_path, INTERLEAVED))

    assert_equal_states(joined(on_ranks(2, _load, assets, tmp_path, {"tp": 2})), saved)
    tensors = [item for item in saved.values() if isinstance(item, torch.Tensor)]
    assert streamckpt.checkpoints(tmp_path / "run")[-1].raw_bytes == sum(tensor.nbytes for tensor in tensors)


def test_an_imported_checkpoint_resumes_into_them_and_under_the_manager(assets, tmp_path, call):
    stock = theirs(last_save_model_only=False)
    saved = train(2, assets, tmp_path / "stock", stock, steps=2, ema=True)
    assert call("import", tmp_path / "stock/checkpoint/step-2", tmp_path / "run", "--step", 2).code == 0

    assert_equal_states(joined(on_ranks(4, _load, assets, tmp_path, INTERLEAVED)), saved.final)
    resumed = train(2, assets, tmp_path, ours(folder="run"), steps=4, ema=True)
    assert_equal_states(resumed.final, train(2, assets, tmp_path / "stock", stock, steps=4, ema=True).final)


SAVE_WITH_THE_RELEASE = """
import sys
sys.path.insert(0, sys.argv[1])
import tests.torchtitan, torch, torch.distributed as dist, streamckpt
from torchtitan.components.checkpointer import CheckpointManager
from tests.torchtitan import recipes

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
config = recipes.recipe(sys.argv[2], steps=2, ema=True)
config.checkpointer = CheckpointManager.Config(load_only=True)
trainer = config.build()
trainer.train()
streamckpt.save("run", trainer.engine.checkpointer.states)
trainer.close()
"""


def test_what_the_first_release_stored_of_them_loads(assets, tmp_path):
    (tmp_path / "release").mkdir()
    earlier.check_out(earlier.FIRST_RELEASE, tmp_path / "release")
    (tmp_path / "support").mkdir()
    (tmp_path / "support/tests").symlink_to(ROOT / "tests")
    command = [sys.executable, "-c", SAVE_WITH_THE_RELEASE, tmp_path / "support", assets]
    subprocess.run(command, cwd=tmp_path, env=earlier.environment_of(tmp_path / "release"), check=True)

    expected = train(1, assets, tmp_path, None, steps=2, ema=True).final
    assert_equal_states(joined(on_ranks(1, _load, assets, tmp_path, {})), expected)


def state_with(*, enable_cuda_graph=False, **settings):
    model = nn.Linear(4, 4)
    config = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", **settings)])
    optimizers = config.build(model_parts=[model], enable_cuda_graph=enable_cuda_graph)
    return {"model": ModelWrapper(model), "optimizer": optimizers}


@pytest.mark.parametrize("was_graphed", [False, True])
@pytest.mark.parametrize("is_graphed", [False, True])
def test_an_optimizer_stays_as_it_was_prepared_for_a_cuda_graph(run, was_graphed, is_graphed):
    streamckpt.save(run, state_with(enable_cuda_graph=was_graphed, lr=0.25))
    state = state_with(enable_cuda_graph=is_graphed, lr=0.5)
    (optimizer,) = state["optimizer"]
    rate = optimizer.param_groups[0]["lr"]

    streamckpt.load(run, state)

    (group,) = optimizer.param_groups
    assert_same(group["lr"], torch.tensor(0.25) if is_graphed else 0.25)
    assert (group["lr"] is rate) == is_graphed == group["capturable"]


MOMENT_DTYPES = {"parameter": torch.float32, "bfloat16": torch.bfloat16}


@pytest.mark.parametrize("was", MOMENT_DTYPES)
@pytest.mark.parametrize("wanted", MOMENT_DTYPES)
def test_the_moments_get_the_dtype_of_the_config(run, was, wanted):
    saved = state_with(moment_dtype=was)
    (optimizer,) = saved["optimizer"]
    moment = torch.randn(4, 4, dtype=MOMENT_DTYPES[was])
    weight = saved["model"].model[0].weight
    optimizer.state[weight] = {"step": torch.tensor(1.0), "exp_avg": moment, "exp_avg_sq": moment.square()}
    streamckpt.save(run, saved)
    state = state_with(moment_dtype=wanted)

    streamckpt.load(run, state)

    (optimizer,) = state["optimizer"]
    assert_same(optimizer.state[state["model"].model[0].weight]["exp_avg"], moment.to(MOMENT_DTYPES[wanted]))
