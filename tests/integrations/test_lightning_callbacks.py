"""Each callback that Lightning ships, in a run that is killed or has ended, against the same with `ModelCheckpoint`."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from streamckpt.integrations.lightning import CheckpointCallback
from tests.integrations.lightning_support import (
    DATA,
    QUIET,
    Task,
    batches,
    fit,
    in_ckpt_file,
    make_trainer,
    notices,
    saved_weights,
    weights,
)
from tests.support.compare import assert_same, assert_same_items
from tests.support.ranks import passes_on_ranks
from tests.support.runs import steps

pytestmark = QUIET


class Normed(Task):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.backbone = nn.Sequential(self.backbone, nn.BatchNorm1d(5))


class Tunable(Task):
    batch_size = 4

    def train_dataloader(self):
        return DataLoader(DATA, self.batch_size)


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)

    def on_train_start(self, trainer, module):
        if len(trainer.optimizers[0].param_groups) > 1:  # This is what the warning after a resume advises.
            self.make_trainable(module.backbone)


def spike_detection():
    detection = callbacks.SpikeDetection(atol=99)
    detection.running = detection.running_mean  # Without this, Lightning's own resume raises AttributeError.
    return detection


def counting():
    def save(trainer, module, checkpoint):
        checkpoint["steps"] = trainer.global_step

    def load(trainer, module, checkpoint):
        module.head.bias.data += checkpoint["steps"]

    return callbacks.LambdaCallback(on_save_checkpoint=save, on_load_checkpoint=load)


CASES = {
    "BackboneFinetuning": lambda: callbacks.BackboneFinetuning(1),
    "BaseFinetuning": Unfreezing,
    "DeviceStatsMonitor": callbacks.DeviceStatsMonitor,
    "EMAWeightAveraging": lambda: callbacks.EMAWeightAveraging(decay=0.9),
    "EarlyStopping": lambda: callbacks.EarlyStopping("val_loss", patience=1),
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({2: 2}),
    "LambdaCallback": counting,
    "LearningRateMonitor": callbacks.LearningRateMonitor,
    "ModelPruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False),
    "ModelSummary": callbacks.ModelSummary,
    "RichModelSummary": callbacks.RichModelSummary,
    "RichProgressBar": callbacks.RichProgressBar,
    "SpikeDetection": spike_detection,
    "StochasticWeightAveraging": lambda: callbacks.StochasticWeightAveraging(0.05, 2, annealing_epochs=3),
    "TQDMProgressBar": callbacks.TQDMProgressBar,
    "ThroughputMonitor": lambda: callbacks.ThroughputMonitor(batch_size_fn=len),
    "Timer": lambda: callbacks.Timer("00:01:00:00"),
    "WeightAveraging": callbacks.WeightAveraging,
}
# With these, a run that Lightning has resumed differs from an unbroken one.
INEXACT_IN_LIGHTNING = {"BackboneFinetuning", "LambdaCallback", "ModelPruning"}
TESTED_BELOW = {"BasePredictionWriter", "BatchSizeFinder", "LearningRateFinder", "ModelCheckpoint"}
TESTED_BELOW |= {"OnExceptionCheckpoint"}
NOT_TESTED = {
    "Callback": "It is the base class, and does nothing.",
    "Checkpoint": "It is the base class of CheckpointCallback, and does nothing.",
    "ProgressBar": "It is the base class of the two progress bars.",
}


def test_every_callback_that_lightning_ships_is_accounted_for():
    assert set(callbacks.__all__) == {*CASES, *TESTED_BELOW, *NOT_TESTED}


def fit_with(name, folder, seed, *savers, task=Task, **options):
    callback = CASES[name]()
    if "Monitor" in name:
        options |= {"logger": CSVLogger(folder / "logs"), "log_every_n_steps": 1}
    return fit(task(seed), callback, *savers, enable_progress_bar="ProgressBar" in name, **options)


def outcome(trainer):
    return weights(trainer), trainer.optimizers[0].state_dict(), trainer.global_step, trainer.current_epoch


@pytest.mark.parametrize("ending", [{"dies_at": 7}, {"epochs": 2}], ids=["killed", "ended"])
@pytest.mark.parametrize("name", CASES)
def test_a_resume_gives_what_it_does_with_model_checkpoint(run, tmp_path, name, ending):
    own = callbacks.ModelCheckpoint(tmp_path / "own")
    fit_with(name, tmp_path, 0, own, **ending)
    fit_with(name, tmp_path, 0, CheckpointCallback(run, every_n_epochs=1), **ending)
    assert_same_items(saved_weights(run), in_ckpt_file(own.best_model_path)["state_dict"])

    expected = fit_with(name, tmp_path, 1, ckpt_path=own.best_model_path)
    with notices() as told:
        resumed = fit_with(name, tmp_path, 1, CheckpointCallback(run, every_n_epochs=1))
    assert_same(outcome(resumed), outcome(expected))
    assert ["are frozen again" in text for text in told] == [True] * (name == "BackboneFinetuning"), told


@pytest.mark.parametrize("name", sorted(CASES.keys() - INEXACT_IN_LIGHTNING))
def test_a_resume_from_within_an_epoch_equals_an_unbroken_run(run, tmp_path, name):
    fit_with(name, tmp_path, 0, CheckpointCallback(run, every=4), dies_at=5)
    assert steps(run) == [4]
    resumed = fit_with(name, tmp_path, 1, CheckpointCallback(run))
    assert_same(outcome(resumed), outcome(fit_with(name, tmp_path, 0)))


@pytest.mark.parametrize("step", [3, 7, 12])  # As it begins, later on, and as its epoch for batch norms begins.
def test_stochastic_weight_averaging_with_batch_norms_resumes_from_any_step(run, tmp_path, step):
    def die(trainer, *_):
        if trainer.global_step == step:
            raise InterruptedError

    name = "StochasticWeightAveraging"
    dying = callbacks.LambdaCallback(on_train_batch_start=die)
    fit_with(name, tmp_path, 0, dying, CheckpointCallback(run, every=step), task=Normed)
    assert steps(run) == [step]
    resumed = fit_with(name, tmp_path, 1, CheckpointCallback(run), task=Normed)
    assert_same(weights(resumed), weights(fit_with(name, tmp_path, 0, task=Normed)))


def _averages(url, seed, **options):
    # The ranks' modules differ at first, and so do their averages until those are first updated.
    average = callbacks.EMAWeightAveraging(decay=0.9, update_starting_at_step=2)
    savers = [CheckpointCallback(url, every=1)] if url else []
    return weights(fit(Task(seed + torch.distributed.get_rank()), average, *savers, **options))


def _resumes_averages(url):
    for dies_at in (1, 5):
        _averages(url, 0 if dies_at == 1 else 5, dies_at=dies_at)
    assert_same(_averages(url, 9), _averages(None, 0))


def test_an_average_resumes_on_two_ranks(run):
    passes_on_ranks(2, _resumes_averages, run)


def test_spike_detection_resumes_as_it_is(run, tmp_path):
    fit(Task(), callbacks.SpikeDetection(atol=99), CheckpointCallback(run), epochs=1)
    resumed = fit(Task(1), callbacks.SpikeDetection(atol=99), CheckpointCallback(run))
    assert_same(weights(resumed), weights(fit(Task())))


def test_a_run_whose_time_is_up_stays_ended(run, tmp_path):
    own = callbacks.ModelCheckpoint(tmp_path / "own")
    fit(Task(), callbacks.Timer(), own, CheckpointCallback(run), epochs=1)
    limit = {"max_time": {"microseconds": 1}}
    resumed = fit(Task(1), CheckpointCallback(run), **limit)
    assert resumed.global_step == fit(Task(1), ckpt_path=own.best_model_path, **limit).global_step == 3


@pytest.mark.parametrize("ending", [{"dies_at": 7}, {"max_epochs": 2}], ids=["killed", "ended"])
@pytest.mark.parametrize("name", ["BatchSizeFinder", "LearningRateFinder"])
def test_a_run_with_a_finder_resumes_to_an_unbroken_one(run, tmp_path, name, ending):
    """Lightning's own resume is no oracle here: the finder's restore drops the checkpoint's progress."""

    def train(seed, saver, dies_at=None, max_epochs=4):
        module = Tunable(seed)
        finder = callbacks.LearningRateFinder(num_training_steps=20, max_lr=0.01)
        if name == "BatchSizeFinder":
            finder = callbacks.BatchSizeFinder(steps_per_trial=1, max_trials=1)
        dying = callbacks.LambdaCallback(on_train_start=lambda *_: setattr(module, "dies_at", dies_at))
        trainer = make_trainer(finder, dying, saver, max_epochs=max_epochs, default_root_dir=tmp_path)
        with notices():
            trainer.fit(module, val_dataloaders=batches())
        return weights(module), trainer.global_step

    if "dies_at" in ending:
        with pytest.raises(InterruptedError):
            train(0, CheckpointCallback(run, every=1), **ending)
    else:
        train(0, CheckpointCallback(run), **ending)
    assert_same(train(1, CheckpointCallback(run)), train(0, callbacks.ModelCheckpoint(tmp_path / "own")))


def test_the_tuner_neither_resumes_nor_saves(run, tmp_path):
    fit(Task(), CheckpointCallback(run), epochs=1)
    module = Tunable(1)
    trainer = make_trainer(CheckpointCallback(run, every=1), max_epochs=4, default_root_dir=tmp_path)
    pl.tuner.Tuner(trainer).lr_find(module, num_training=5, update_attr=False)
    assert steps(run) == [3]
    assert_same(weights(module), weights(Task(1)))


@pytest.mark.parametrize("ending", [{"dies_at": 7}, {"epochs": 2}], ids=["killed", "ended"])
@pytest.mark.parametrize("other", [callbacks.ModelCheckpoint, callbacks.OnExceptionCheckpoint])
def test_it_works_beside_lightnings_own_savers(run, tmp_path, other, ending):
    fit(Task(), other(tmp_path / "own"), CheckpointCallback(run, every=5), **ending)
    with notices():
        resumed = fit(Task(1), other(tmp_path / "own"), CheckpointCallback(run))
    assert_same(outcome(resumed), outcome(fit(Task())))


def test_a_prediction_writer_gets_the_best_models_predictions(run, tmp_path):
    def written(saver):
        found = []

        class Writer(callbacks.BasePredictionWriter):
            def write_on_epoch_end(self, trainer, module, predictions, indices):
                found.extend(predictions)

        fit(Task(), Writer("epoch"), saver).predict(dataloaders=batches(), ckpt_path="best")
        return found

    expected = written(callbacks.ModelCheckpoint(tmp_path / "own", monitor="val_loss"))
    assert len(expected) == 3
    assert_same(written(CheckpointCallback(run, keep_best=("val_loss", "min"))), expected)
