"""Lightning's Trainer with a CheckpointCallback."""

import contextlib
import os
import signal
import warnings

import lightning.pytorch as pl
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import streamckpt
from streamckpt.integrations.lightning import CheckpointCallback
from streamckpt.job import backlog
from streamckpt.job.uploads import Uploads
from tests.support import models
from tests.support.compare import assert_same, assert_same_items, full
from tests.support.faults import disk_full, stalled_writer
from tests.support.ranks import on_ranks, passes_on_ranks
from tests.support.runs import steps
from tests.support.sidecars import until

DATA = torch.arange(96).remainder(7).view(24, 4) * torch.arange(24).view(24, 1) % 7


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA[dist.get_rank() :: dist.get_world_size()])


def loader(kind):
    if kind == "unsized":
        return StatefulDataLoader(Stream(), 2)
    if kind == "stateful":
        return StatefulDataLoader(DATA, 2, sampler=DistributedSampler(DATA))
    workers = {"num_workers": 1, "multiprocessing_context": "fork"} if kind == "workers" else {}
    return DataLoader(DATA, 2, shuffle=True, **workers)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.hooked = models.Net(), 0

    def configure_model(self):
        if self.device_mesh is not None:
            for part in (*self.net.blocks, self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        self.hooked += 1
        return self.net(batch).square().mean()

    def validation_step(self, batch, index):
        self.log("val_loss", self.net(batch).square().mean() + torch.rand(()) / 9, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, foreach=False)
        by_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0, threshold=9)
        return [optimizer], [by_step, {"scheduler": plateau, "monitor": "val_loss"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["hooked"], checkpoint["state_dict"]["added"] = self.hooked, torch.tensor(self.hooked)

    def on_load_checkpoint(self, checkpoint):
        self.hooked = checkpoint["hooked"]
        assert checkpoint["state_dict"]["added"] == self.hooked and "net.shift" in checkpoint["state_dict"]


class Diary(pl.Callback):
    """Notes each event, so that one that is repeated or left out shows."""

    def __init__(self, act):
        self.events, self.act = [], act

    def on_train_epoch_start(self, trainer, _):
        self.events.append(("epoch", trainer.current_epoch))

    def on_train_batch_start(self, trainer, _, batch, index):
        self.act(trainer)
        self.events.append(("batch", index, trainer.global_step))

    def on_validation_end(self, trainer, _):
        self.events += [] if trainer.sanity_checking else [("validation", trainer.global_step)]

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state):
        self.events = state["events"]


def fit(url, strategy, kind, init, limits, act=lambda trainer: None, **options):
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    models.seed(init)
    module, diary = Module(), Diary(act)
    models.seed(100 + init + rank)
    chosen = DDPStrategy(cluster_environment=LightningEnvironment())
    if strategy == "model parallel":
        chosen = ModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1)
    limits = {"accumulate_grad_batches": 2} | limits
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=size,
        strategy=chosen,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        val_check_interval=2,
        callbacks=[
            diary,
            *limits.pop("callbacks", ()),
            *([CheckpointCallback(url, **{"every": 1} | options)] if url else []),
        ],
        enable_checkpointing=url is not None,
        **limits,
    )
    trainer.fit(module, loader(kind), DataLoader(DATA[:4], 2))
    found = models.contents({"model": module, "optim": trainer.optimizers[0]})
    return found, diary.events, module.hooked, trainer.global_step, trainer.current_epoch


def _killed_in(step, url, strategy, kind):
    def act(trainer):
        if trainer.global_step == step:
            until(lambda: step in steps(url))
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    fit(url, strategy, kind, 0, {"max_epochs": 3}, act)


@pytest.mark.parametrize(
    ("strategy", "kind", "step"),
    [
        *(("ddp", "plain", step) for step in (1, 3, 5)),
        *(("ddp", kind, step) for kind in ("stateful", "unsized") for step in (2, 4)),
        ("model parallel", "plain", 4),
    ],
)
def test_a_killed_run_resumes_exactly(run, strategy, kind, step):
    assert on_ranks(2, _killed_in, step, run, strategy, kind) == [-signal.SIGKILL] * 2
    resumed, unbroken = (
        passes_on_ranks(2, fit, url, strategy, kind, init, {"max_epochs": 3}) for url, init in ((run, 1), (None, 0))
    )
    assert_same(resumed, unbroken)


@pytest.mark.parametrize("first", [{"max_steps": 4}, {"max_steps": 3}, {"max_epochs": 2}], ids=str)
def test_a_run_that_has_ended_goes_on_exactly_with_a_higher_limit(run, first):
    for _ in range(2):  # The second has nothing to do.
        passes_on_ranks(2, fit, run, "ddp", "workers", 0, first)
    resumed, unbroken = (
        passes_on_ranks(2, fit, url, "ddp", "workers", init, {"max_steps": 8}) for url, init in ((run, 1), (None, 0))
    )
    assert_same(resumed, unbroken)


def test_a_schedule_of_accumulation_goes_on_and_an_early_stop_is_final(run, tmp_path):
    schedule = {"accumulate_grad_batches": 1, "callbacks": [pl.callbacks.GradientAccumulationScheduler({0: 2})]}
    passes_on_ranks(2, fit, run, "ddp", "plain", 0, schedule | {"max_steps": 1})
    resumed, unbroken = (
        passes_on_ranks(2, fit, url, "ddp", "plain", 0, schedule | {"max_steps": 5}) for url in (run, None)
    )
    assert_same(resumed, unbroken)
    stopping = {"max_epochs": 9, "callbacks": [pl.callbacks.EarlyStopping("val_loss", 99, patience=1)]}
    ends = [passes_on_ranks(2, fit, tmp_path / "early", "ddp", "plain", 0, stopping)[0][3] for _ in range(2)]
    assert ends == [2, 2]


def _trains_on_while_storage_stalls(url, strategy):
    with stalled_writer() as go:

        def act(trainer):
            if trainer.global_step == 3 and not go.is_set():
                assert steps(url) == []
                dist.barrier()
                go.set()

        return fit(url, strategy, "plain", 0, {"max_epochs": 2}, act, every=2, keep_best=("val_loss", "min"))[0]


def _resized(url):
    with pytest.warns(streamckpt.CheckpointWarning, match="random|data.position"):
        return fit(url, "model parallel", "plain", 1, {"max_epochs": 2}, on_resize="skip")[0]


@pytest.mark.parametrize("strategy", ["ddp", "model parallel"])
def test_every_rank_saves_in_the_background_and_it_reshards_and_merges(run, tmp_path, strategy):
    expected = passes_on_ranks(2, _trains_on_while_storage_stalls, run, strategy)[0]
    assert len(list(run.glob("step-00000006/*/rank-*.json"))) == 2 and len(steps(run)) <= 2
    assert_same(passes_on_ranks(3, _resized, run)[0], expected)
    streamckpt.merge(run, tmp_path / "model.safetensors")
    merged = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert merged.pop("added") == 12  # The module's hook has put the count of batches into state_dict.
    assert_same_items(merged, {name: full(expected[name]) for name in Module().state_dict() if "head" not in name})


def _preempted(url):
    def act(trainer):
        if trainer.global_step == 1 and trainer.global_rank == 1 and trainer.fit_loop.epoch_loop.batch_idx == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit):
        fit(url, "ddp", "plain", 0, {"max_epochs": 3}, act, every=100)


def test_sigterm_saves_before_lightning_stops(run):
    passes_on_ranks(2, _preempted, run)
    assert steps(run) == [2]


def _takes_snapshots(url, strategy, init, socket, killed_in=None):
    def act(trainer):
        if trainer.global_step == killed_in:
            with contextlib.suppress(RuntimeError):
                dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"every": None, "snapshot_every": 1, "max_unsaved": "1h", "daemon": socket}
    return fit(url, strategy, "stateful", init, {"max_epochs": 3}, act, **options)


@pytest.mark.parametrize(("strategy", "step"), [("ddp", 3), ("model parallel", 5)])
def test_a_killed_fit_goes_on_from_a_snapshot(run, new_sidecar, strategy, step):
    socket = new_sidecar().start("--rescue-after", "1h").socket
    assert on_ranks(2, _takes_snapshots, run, strategy, 0, socket, step) == [-signal.SIGKILL] * 2
    assert steps(run) == []
    resumed = passes_on_ranks(2, _takes_snapshots, run, strategy, 1, socket)
    assert_same(resumed, passes_on_ranks(2, fit, None, strategy, "stateful", 0, {"max_epochs": 3}))
    assert steps(run) == [step, 9]


class Scored(pl.LightningModule):
    """Its `val_loss` is the step at which it was validated. `same` is logged at each step, and `once` at the first."""

    def __init__(self, crash_at):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.crash_at = crash_at

    def training_step(self, batch, index):
        if self.global_step == self.crash_at:
            raise ZeroDivisionError
        self.log("same", 1.0)
        if self.global_step == 0:
            self.log("once", 1.0)
        return self.layer(batch).square().mean()

    def validation_step(self, batch, index):
        self.log("val_loss", float(self.global_step))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def _fits_scored(url, options, crash_at=None, failing_step=None, accumulate=1):
    """Ten steps, with a validation after each third batch. Each upload ends within a step, and a retry follows."""
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=10,
        val_check_interval=3,
        accumulate_grad_batches=accumulate,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[CheckpointCallback(url, **options)],
    )
    poll = Uploads.poll

    def poll_once_it_has_ended(uploads):
        if uploads.pending is not None:
            uploads.pending.settle()
        return poll(uploads)

    with (
        pytest.MonkeyPatch.context() as patch,
        disk_full(lambda key: key.startswith(f"step-{failing_step or 0:08d}")),
        contextlib.suppress(ZeroDivisionError),
        warnings.catch_warnings(action="ignore"),
    ):
        patch.setattr(Uploads, "poll", poll_once_it_has_ended)
        patch.setattr(backlog, "_FIRST_PAUSE_SECONDS", 0.0)
        trainer.fit(Scored(crash_at), DataLoader(torch.ones(50, 4)), DataLoader(torch.ones(1, 4)))


def _stored(url, metric):
    return {each.step: each.metrics.get(metric) for each in streamckpt.checkpoints(url)}


def test_a_save_that_is_made_up_for_takes_no_metric_of_the_step_that_failed(run):
    passes_on_ranks(1, _fits_scored, run, {"every": 3, "max_unsaved": 99}, None, 6)
    assert _stored(run, "val_loss") == {3: 3, 8: None, 9: 9, 10: None}
    assert set(_stored(run, "same").values()) == {1}


@pytest.mark.parametrize(("accumulate", "crash_at"), [(1, 4), (2, 2)])
def test_a_rescued_snapshot_takes_no_metric_of_an_earlier_step(run, new_sidecar, accumulate, crash_at):
    node = new_sidecar().start("--rescue-after", "10ms")
    options = {"snapshot_every": crash_at, "daemon": node.socket}
    passes_on_ranks(1, _fits_scored, run, options, crash_at, None, accumulate)
    until(lambda: steps(run))
    assert {each.step: each.metrics for each in streamckpt.checkpoints(run)} == {crash_at: {"same": 1}}


def test_a_scheduled_save_takes_the_metrics_since_the_one_before(run):
    passes_on_ranks(1, _fits_scored, run, {"every": 2})
    assert _stored(run, "val_loss") == {2: None, 4: 3, 6: 6, 8: None, 10: 9}
    assert _stored(run, "once") == {2: 1, 4: None, 6: None, 8: None, 10: None}
