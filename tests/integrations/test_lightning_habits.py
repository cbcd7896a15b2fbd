"""Habits of Lightning's users: a second `fit`, metrics that steer training, hooks for rank 0, a pickled trainer."""

import contextlib
import pickle

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import prune

import streamckpt
from streamckpt.integrations.lightning import CheckpointCallback, load_from_checkpoint
from tests.integrations.lightning_support import (
    QUIET,
    Task,
    batches,
    fit,
    in_ckpt_file,
    notices,
    saved_weights,
    weights,
)
from tests.support.compare import assert_same_items
from tests.support.ranks import passes_on_ranks
from tests.support.runs import steps

pytestmark = QUIET
BEST = {"keep_best": ("val_loss", "min")}


def fit_again(trainer, epochs=4, dies_at=None):
    trainer.lightning_module.dies_at = dies_at
    trainer.fit_loop.max_epochs = epochs
    with contextlib.suppress(InterruptedError):
        trainer.fit(trainer.lightning_module, batches(), batches())
    return trainer


CHANGES = {
    "one weight": lambda trainer: trainer.lightning_module.head.weight.data[1, 3].neg_(),
    "swapped": lambda trainer: (bias := trainer.lightning_module.head.bias.data).copy_(bias.flip(0)),
    "rate": lambda trainer: setattr(trainer.lightning_module, "lr", 0.1),
    "frozen": lambda trainer: trainer.lightning_module.backbone.requires_grad_(False),
    "pruned": lambda trainer: prune.l1_unstructured(trainer.lightning_module.head, "weight", 0.5),
    "best": lambda trainer: trainer.test(trainer.lightning_module, batches(), ckpt_path="best", verbose=False),
}


@pytest.mark.parametrize("options", [{}, {"trainable_only": True}], ids=str)
@pytest.mark.parametrize("change", CHANGES)
def test_a_second_fit_keeps_what_the_program_has_changed(run, change, options):
    def two_stages(callback):
        trainer = fit(Task(), callback, epochs=3)
        CHANGES[change](trainer)
        return weights(fit_again(trainer))

    expected = two_stages(ModelCheckpoint(run.parent / "own", monitor="val_loss"))
    assert_same_items(two_stages(CheckpointCallback(run, **BEST, **options)), expected)
    assert_same_items(saved_weights(run), expected)
    assert steps(run) == [6, 12]


def test_a_second_fit_without_changes_equals_an_unbroken_one(run):
    trainer = fit_again(fit(Task(), CheckpointCallback(run), epochs=2))
    assert_same_items(weights(trainer), weights(fit(Task())))


@pytest.mark.parametrize("dies_at", [6, 10], ids=["before its first save", "after it"])
def test_a_restart_makes_the_change_between_two_fits_once(run, dies_at):
    def program(callback, dies_at=None):
        trainer = fit(Task(), callback, epochs=2)
        CHANGES["one weight"](trainer)
        return weights(fit_again(trainer, dies_at=dies_at))

    program(CheckpointCallback(run, every=1), dies_at)
    with notices() as told:
        restarted = program(CheckpointCallback(run, every=1))
    assert_same_items(restarted, program(ModelCheckpoint(run.parent / "own")))
    assert ["in place of those changes" in text for text in told] == [True] * (dies_at == 10)


def test_a_change_counts_once_the_first_fit_has_gone_past_an_earlier_jobs_second(run):
    def two_stages(*callbacks):
        trainer = fit(Task(), *callbacks, epochs=3)
        CHANGES["one weight"](trainer)
        return weights(fit_again(trainer))

    fit_again(fit(Task(), CheckpointCallback(run), epochs=1), epochs=2)
    assert_same_items(two_stages(CheckpointCallback(run)), two_stages())


def test_unusual_tensors_count_as_unchanged(run):
    module = Task()
    module.register_buffer("sparse", torch.eye(2).to_sparse(), persistent=False)
    module.register_buffer("empty", torch.empty(0, 2))
    module.register_buffer("flag", torch.tensor(True))
    module.register_buffer("strided", torch.eye(3, dtype=torch.bfloat16)[:, 0])
    module.register_buffer("invalid", torch.tensor([complex("nan")], dtype=torch.complex128))
    fit_again(fit(module, CheckpointCallback(run), epochs=2))
    assert torch.equal(module.head.weight, weights(fit(Task()))["head.weight"])


def test_a_change_after_a_roll_back_goes_on_from_that_step(run):
    def two_stages(trainer):
        CHANGES["one weight"](trainer)
        return weights(fit_again(trainer, epochs=3))

    fit(Task(), CheckpointCallback(run, every_n_epochs=1))
    trained = two_stages(fit(Task(), CheckpointCallback(run), epochs=1, ckpt_path=run / "step-00000003"))
    assert_same_items(trained, two_stages(fit(Task(), epochs=1)))
    assert_same_items(saved_weights(run), trained)


@pytest.mark.parametrize("dies_at", [2, None], ids=["first is unsaved", "first has ended"])
def test_with_resume_false_a_second_fit_takes_nothing_from_the_run(run, dies_at):
    def two_stages(callback):
        return weights(fit_again(fit(Task(1), callback, epochs=2, dies_at=dies_at)))

    fit(Task(), CheckpointCallback(run), epochs=5)
    ours = CheckpointCallback(run, resume=False, **BEST)
    own = ModelCheckpoint(run.parent / "own", monitor="val_loss")
    with notices():
        assert_same_items(two_stages(ours), two_stages(own))
    assert_same_items(saved_weights(ours.best_model_path), in_ckpt_file(own.best_model_path)["state_dict"])


class Normed(Task):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.norm = nn.BatchNorm1d(7)

    def forward(self, batch):
        return super().forward(self.norm(batch))


class Sharded(Task):
    def configure_model(self):
        if not hasattr(self.backbone, "unshard"):
            for layer in (self.backbone, self.head):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def _fits_twice(url):
    again = fit_again(fit(Normed(), CheckpointCallback(url / "same"), epochs=2))
    assert_same_items(weights(again), weights(fit(Normed())))

    def two_stages(*callbacks, is_edited):
        trainer = fit(Sharded(), *callbacks, epochs=2, strategy="model parallel")
        trainer.lightning_module.backbone.reshard()
        if is_edited and dist.get_rank() == 1:
            trainer.lightning_module.backbone.weight.to_local().data.zero_()
        return weights(fit_again(trainer))["backbone.weight"].full_tensor()

    assert torch.equal(two_stages(CheckpointCallback(url / "edited"), is_edited=True), two_stages(is_edited=True))
    unbroken = weights(fit(Sharded(), strategy="model parallel"))["backbone.weight"].full_tensor()
    assert torch.equal(two_stages(CheckpointCallback(url / "sharded"), is_edited=False), unbroken)


def test_ranks_agree_on_whether_anything_has_changed(run):
    passes_on_ranks(2, _fits_twice, run)


class Plateau(Task):
    best_step = 3

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


@pytest.mark.parametrize("options", [BEST, {"every": 1}], ids=str)
@pytest.mark.parametrize("cls", [Plateau, Task])
def test_a_resume_after_an_epochs_last_validation_has_its_metric(run, cls, options):
    def train(seed, *callbacks, dies_at=None):
        if cls is Task:
            callbacks += (EarlyStopping("val_loss", patience=1, check_on_train_epoch_end=True),)
        return weights(fit(cls(seed), *callbacks, val_check_interval=2, dies_at=dies_at))

    train(0, CheckpointCallback(run, **options), dies_at=5)
    assert_same_items(train(1, CheckpointCallback(run, **options)), train(0))


def test_a_restored_metric_is_not_taken_for_a_later_steps(run):
    fit(Task(), CheckpointCallback(run, every=1), val_check_interval=3, dies_at=4)
    fit(Task(), CheckpointCallback(run, every=1), val_check_interval=3, epochs=2)
    assert [each.step for each in streamckpt.checkpoints(run) if "val_loss" in each.metrics] == [3, 6]


class EditsOnRankZero(Normed):
    edit = None

    def on_save_checkpoint(self, checkpoint):
        if not self.trainer.is_global_zero:
            return
        state = checkpoint["state_dict"]
        if self.edit == "add":
            state["average"] = torch.ones(2)
        elif self.edit == "change":
            state["head.bias"] = state["head.bias"].double()
        elif self.edit == "remove":
            del state["head.bias"]
        else:
            checkpoint["state_dict"] = {f"renamed.{key}": item for key, item in state.items()}


def _edits_on_rank_zero(url):
    def train(edit, seed, callback, **options):
        module = EditsOnRankZero(seed)
        module.edit = edit
        return weights(fit(module, callback, epochs=3, **options))

    for edit in ("add", "change", "remove", "rename"):
        own = ModelCheckpoint(url / f"own-{edit}")
        expected = train(edit, 0, own)
        train(edit, 0, CheckpointCallback(url / edit, every=1), dies_at=3)
        assert_same_items(train(edit, 1, CheckpointCallback(url / edit, every=1)), expected)
        if dist.get_rank() == 0:
            saved = streamckpt.load(url / edit, only="model", group="local").state["model"]
            assert_same_items(saved, in_ckpt_file(own.best_model_path)["state_dict"])


def test_what_a_hook_does_on_rank_zero_alone_counts(run):
    passes_on_ranks(2, _edits_on_rank_zero, run)


class PicklesTrainer(pl.Callback):
    """As a loader with spawned workers does, if its `collate_fn` is a method of the data module."""

    def on_validation_start(self, trainer, module):
        copy = pickle.loads(pickle.dumps(trainer))
        assert copy.global_step == trainer.global_step
        assert copy.fit_loop.run.__self__ is copy.fit_loop


def test_the_trainer_can_be_pickled_during_fit(run):
    trainer = fit(Task(), PicklesTrainer(), CheckpointCallback(run, **BEST))
    assert_same_items(saved_weights(run), weights(trainer))


def test_a_run_that_does_not_fit_names_a_remedy_that_works(run):
    module = Task()
    module.backbone.requires_grad_(False)
    fit(module, CheckpointCallback(run), epochs=2)
    with pytest.raises(streamckpt.StateMismatchError, match="load_from_checkpoint.*another URL"):
        fit(Task(), CheckpointCallback(run))
    trainer = fit(load_from_checkpoint(Task, run, strict=False), CheckpointCallback(run.parent / "next"))
    assert_same_items(weights(trainer), weights(fit(module.requires_grad_(True))))
