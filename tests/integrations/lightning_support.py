"""A small Lightning task, for the tests that compare `CheckpointCallback` with `ModelCheckpoint`."""

import contextlib
import os
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader

import streamckpt

DATA = torch.arange(84.0).view(12, 7).sin()
QUIET = pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec|set_vital|exists and is not empty)")


class Task(pl.LightningModule):
    """Nothing in its training is random, so Lightning's own resume at an epoch's end is exact.

    Its `val_loss` is least at `best_step`. It raises `InterruptedError` in the step `dies_at`.
    """

    dies_at = None
    best_step = 6

    def __init__(self, seed=0, lr=0.01):
        super().__init__()
        torch.manual_seed(seed)
        self.lr = lr
        self.backbone = nn.Linear(7, 5)
        self.head = nn.Linear(5, 2)

    def forward(self, batch):
        return self.head(self.backbone(batch).tanh())

    def training_step(self, batch, index):
        if self.global_step == self.dies_at:
            raise InterruptedError
        loss = self(batch).square().sum()
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", abs(self.global_step - self.best_step) + 0.5)
        self.log("output", self(batch).sum())

    def test_step(self, batch, index):
        self.log("output", self(batch).sum())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


def batches():
    return DataLoader(DATA, 4)


def make_trainer(*callbacks, strategy="ddp", **options):
    """A quiet trainer. On ranks, it has the `strategy`."""
    usual = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual["enable_checkpointing"] = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    if not dist.is_initialized():
        usual["plugins"] = [LightningEnvironment()]  # Lightning would otherwise look for a cluster.
        return pl.Trainer(callbacks=list(callbacks), **usual | options)
    size = dist.get_world_size()
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), MASTER_ADDR="127.0.0.1")
    chosen = DDPStrategy(cluster_environment=LightningEnvironment())
    if strategy == "model parallel":
        chosen = ModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1)
    return pl.Trainer(callbacks=list(callbacks), devices=size, strategy=chosen, **usual | options)


def fit(module, *callbacks, epochs=4, dies_at=None, ckpt_path=None, data=None, **options):
    """Returns the trainer, also if the module has died."""
    module.dies_at = dies_at
    trainer = make_trainer(*callbacks, max_epochs=epochs, **options)
    with contextlib.suppress(InterruptedError):
        trainer.fit(module, batches() if data is None else data, batches(), ckpt_path=ckpt_path, weights_only=False)
    return trainer


def weights(holder):
    """Copies of those of a module, or of a trainer's."""
    module = getattr(holder, "lightning_module", holder)
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def in_ckpt_file(path):
    return torch.load(path, weights_only=False)


def saved_weights(url, step=None):
    return streamckpt.load(url, step=step, only="model").state["model"]


@contextlib.contextmanager
def notices():
    """A list that has the texts of the block's `CheckpointWarning`s, once that has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", streamckpt.CheckpointWarning)
        warnings.filterwarnings("ignore", "Storage is slower")
        yield texts
    texts += [str(each.message) for each in caught if each.category is streamckpt.CheckpointWarning]
