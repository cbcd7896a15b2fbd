"""Parameters that turn NaN or infinite: the record, the warnings, and the last good checkpoint."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import streamckpt
from streamckpt import Checkpointer, CheckpointWarning
from tests.support.ranks import passes_on_ranks
from tests.support.runs import steps


def finite_of(url):
    return [each.finite for each in streamckpt.checkpoints(url)]


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_the_last_good_checkpoint_stays_and_is_named(run, call, mode, value):
    model = torch.nn.Linear(4, 4)
    warned = pytest.warns(CheckpointWarning, match="step 6 have NaN or infinite values. Step 4 is the last")
    with warned as caught, Checkpointer(run, {"model": model}, every=2, keep=2) as ckpt:
        for step in ckpt.steps(12):
            if step == 4:
                model.bias.data[3] = value
    assert len([each for each in caught if "NaN" in str(each.message)]) == 1
    assert steps(run) == [4, 10, 12]
    assert finite_of(run) == [True, False, False]
    assert ["diverged" in line for line in call("ls", run).out.splitlines()[1:]] == [False, True, True]
    assert call("prune", run, "--keep", 1, "--json").json["kept"] == [4, 12]

    with Checkpointer(run, {"model": model}) as ckpt:
        with pytest.warns(CheckpointWarning, match=r"Step 12 was resumed.*resume\(step=4\)"):
            ckpt.resume()
        ckpt.resume(step=4)
    assert model.bias.isfinite().all()


def test_only_trainable_parameters_count(run):
    model = torch.nn.Linear(4, 4)
    model.register_buffer("mask", torch.full((3,), -math.inf))
    model.bias.requires_grad_(False).fill_(math.nan)
    streamckpt.save(run, {"model": model, "best_loss": torch.tensor(math.inf)})
    assert finite_of(run) == [True]


def test_an_unchanged_chunk_and_a_copy_keep_the_record(run, tmp_path):
    model = torch.nn.Linear(1000, 1000)
    model.weight.data[-1, -1] = math.nan
    with pytest.warns(CheckpointWarning, match="NaN"), Checkpointer(run, {"model": model}, incremental=True) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
    assert streamckpt.checkpoints(run)[-1].referenced_bytes
    assert finite_of(run) == [False, False]
    assert streamckpt.copy(run, tmp_path / "copy").finite is False


def _last_rank_diverges(url):
    warnings.filterwarnings("ignore", "The parameters of step")
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(distribute_tensor(torch.ones(8), init_device_mesh("cpu", (2,)), [Shard(0)]))
    streamckpt.save(url, {"model": model}, 1)
    if dist.get_rank() == 1:
        model.weight.data.to_local()[0] = math.inf
    streamckpt.save(url, {"model": model}, 2)


def test_one_ranks_shard_is_enough(run):
    passes_on_ranks(2, _last_rank_diverges, str(run))
    assert finite_of(run) == [True, False]


def test_a_diverged_checkpoint_is_never_the_best_and_replaces_no_good_one(run):
    model = torch.nn.Linear(4, 4)
    with pytest.warns(CheckpointWarning) as caught, Checkpointer(run, {"m": model}, keep_best=("loss", "min")) as ckpt:
        ckpt.save(1, {"loss": 0.2})
        ckpt.save(2, {"loss": 0.3}).wait()
        model.bias.data[0] = math.nan
        ckpt.save(2, {"loss": 0.1})
    assert streamckpt.verify(run, "best").step == 1
    assert any("saved over a checkpoint that had not diverged" in str(each.message) for each in caught)
