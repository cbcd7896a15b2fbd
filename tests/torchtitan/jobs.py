"""Jobs of torchtitan's own trainer, on gloo ranks."""

import logging
import os
import signal
import time
import warnings
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torchtitan import trainer as trainer_module
from torchtitan.components import checkpointer as stock

import streamckpt
from streamckpt.integrations.torchtitan import CheckpointManager
from tests.support.ranks import Died, on_ranks
from tests.torchtitan import recipes


class Outcome(NamedTuple):
    """What a job has seen, joined from all its ranks. Each state is as `whole_state` gives it."""

    loaded: dict
    final: dict
    batches: dict  # The tokens of each microbatch, by data-parallel rank.
    warnings: list
    seeds: list  # Of torch's generator on each rank, at the end.


def ours(**settings):
    return CheckpointManager, settings


def theirs(**settings):
    return stock.CheckpointManager, settings


def whole_state(trainer):
    """This rank's stages and the loader's position, unsharded and read in torchtitan's own way."""
    engine = trainer.engine
    states = {
        "model": stock.ModelWrapper(engine.model_parts),
        "optimizer": engine.optim.optimizers,
        "lr_scheduler": engine.optim.lr_schedulers,
        "train_state": engine,
        "dataloader": trainer.dataloader,
    }
    if engine.optim.ema is not None:
        states["ema"] = engine.optim.ema
    if not any(optimizer.state for optimizer in engine.optim.optimizers):
        del states["optimizer"]  # Reading it would create its state.
    return {f"{name}.{key}": _whole(item) for name, each in states.items() for key, item in each.state_dict().items()}


def _whole(item):
    if isinstance(item, DTensor):
        item = item.full_tensor()
    return item.detach().clone() if isinstance(item, torch.Tensor) else item


def build(assets, folder, manager, change=None, **layout):
    """`change` is a function that edits the recipe. `layout` goes to `recipes.recipe`."""
    logging.getLogger("torchtitan").setLevel(logging.ERROR)
    trainer_module.time = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda seconds: None)
    config = recipes.recipe(assets, **layout)
    if change is not None:
        change(config)
    config.dump_folder = str(folder)
    if manager is not None:
        kind, settings = manager
        config.checkpointer = kind.Config(**settings)
    return config.build()


def _train(assets, folder, manager, end, layout):
    trainer = build(assets, folder, manager, **layout)
    engine = trainer.engine
    seen = {"batches": []}
    load_checkpoint = engine.load_checkpoint
    save_checkpoint = engine.save_checkpoint
    microbatches = trainer.microbatch_generator

    def load_and_look():
        load_checkpoint()
        seen["loaded"] = whole_state(trainer)

    def save_and_end(**options):
        if end is not None and engine.num_completed_steps == end[1]:
            end[0](engine)
        return save_checkpoint(**options)

    def note_batches(loader):
        for batch in microbatches(loader):
            seen["batches"].append(batch.input.tolist())
            yield batch

    engine.load_checkpoint = load_and_look
    engine.save_checkpoint = save_and_end
    trainer.microbatch_generator = note_batches
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", streamckpt.CheckpointWarning)
        try:  # As torchtitan's `main` does.
            trainer.train()
        except Exception:
            trainer.close()
            raise
        final = whole_state(trainer)
        trainer.close()
    (data_rank,) = (key for key in final if key.startswith("dataloader.dp_rank"))
    messages = [str(each.message) for each in caught if each.category is streamckpt.CheckpointWarning]
    return Outcome(seen["loaded"], final, {data_rank: seen["batches"]}, messages, [torch.initial_seed()])


def train(size, assets, folder, manager, end=None, **layout):
    """Runs a job. `end` is a function and the step after whose update it is called. If all ranks die, gives None."""
    results = on_ranks(size, _train, assets, folder, manager, end, layout)
    if all(isinstance(result, Died) for result in results):
        return None
    return Outcome(
        loaded={key: item for result in results for key, item in result.loaded.items()},
        final={key: item for result in results for key, item in result.final.items()},
        batches={key: item for result in results for key, item in result.batches.items()},
        warnings=[message for result in results for message in result.warnings],
        seeds=[seed for result in results for seed in result.seeds],
    )


def kill(engine):
    """Once the earlier saves are in storage."""
    engine.checkpointer.maybe_wait_for_saving()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def fail(engine):
    raise FloatingPointError("the loss has blown up")


def preempt(engine):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)


def assert_equal_states(actual, expected, but=()):
    keys = {key for key in actual.keys() | expected.keys() if not key.startswith(but)}
    assert keys and keys <= actual.keys() and keys <= expected.keys(), keys - (actual.keys() & expected.keys())
    for key in sorted(keys):
        if isinstance(expected[key], torch.Tensor):
            assert actual[key].dtype == expected[key].dtype and torch.equal(actual[key], expected[key]), key
        else:
            assert actual[key] == expected[key], key
