"""When `CheckpointCallback` saves, and what `ckpt_path` does with that. `ModelCheckpoint` is the oracle."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import streamckpt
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
from tests.support.faults import stalled_writer
from tests.support.ranks import passes_on_ranks, run_script
from tests.support.runs import steps

pytestmark = QUIET
BEST = {"keep_best": ("val_loss", "min")}


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("val_loss", {}),
        ("val_loss", {"val_check_interval": 2}),
        ("val_loss", {"check_val_every_n_epoch": 2}),
        ("val_loss", {"val_check_interval": 1, "accumulate_grad_batches": 2, "epochs": 5}),
        ("train_loss", {"limit_val_batches": 0}),
    ],
    ids=str,
)
def test_keep_best_alone_finds_the_best_that_model_checkpoint_does(run, metric, options):
    own = ModelCheckpoint(run.parent / "own", monitor=metric)
    fit(Task(), own, **options)
    ours = CheckpointCallback(run, keep_best=(metric, "min"))
    trainer = fit(Task(), ours, **options)

    expected = in_ckpt_file(own.best_model_path)
    assert_same_items(saved_weights(ours.best_model_path), expected["state_dict"])
    assert torch.equal(ours.best_model_score, own.best_model_score)
    assert set(steps(run)) == {expected["global_step"], trainer.global_step}
    assert ours.last_model_path == streamckpt.checkpoints(run)[-1].url
    assert trainer.checkpoint_callback is ours and trainer.checkpoint_callbacks == [ours]


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2}], ids=str)
def test_it_saves_in_the_epochs_that_model_checkpoint_does(run, tmp_path, options):
    fit(Task(), ModelCheckpoint(run.parent / "own", every_n_epochs=2, save_top_k=-1), **options)
    ours = CheckpointCallback(run, every_n_epochs=2)
    fit(Task(), ours, **options)
    expected = {each["global_step"]: each["epoch"] for each in map(in_ckpt_file, tmp_path.glob("own/*.ckpt"))}
    epochs = {step: streamckpt.load(run, step=step, only="trainer").state["trainer"]["epoch"] for step in steps(run)}
    assert epochs == expected | {6: 1, 12: 3}  # We also save at an epoch's end if no validation is there.
    assert ours.best_model_path == ours.last_model_path and ours.best_model_score is None


def test_a_misspelt_metric_is_named_and_each_epoch_is_saved(run):
    with notices() as told:
        fit(Task(), CheckpointCallback(run, keep_best=("val_los", "min")), epochs=2)
    assert "keep_best names val_los, which has not been logged" in told[0] and "val_loss" in told[0]
    assert steps(run) == [3, 6]


def test_the_paths_are_current_during_training(run):
    def scores(callback):
        seen = []
        note = pl.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: seen.append(callback.best_model_score))
        fit(Task(), note, callback)
        return seen

    assert scores(CheckpointCallback(run, **BEST)) == scores(ModelCheckpoint(run.parent / "own", monitor="val_loss"))


def test_a_save_at_an_epochs_end_does_not_hold_training_up(run):
    with stalled_writer() as go:

        def release(trainer, *_):
            if trainer.global_step == 5:
                assert steps(run) == []
                go.set()

        fit(Task(), pl.callbacks.LambdaCallback(on_train_batch_start=release), CheckpointCallback(run, **BEST))
    assert steps(run) == [6, 12]


class Shuffled(IterableDataset):
    """It has no length, and its order depends on all earlier epochs."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __iter__(self):
        for index in torch.randperm(12, generator=self.generator):
            yield DATA[index]


LOADERS = {
    "shuffled": lambda: DataLoader(DATA, 4, shuffle=True),
    "own generator": lambda: DataLoader(DATA, 4, shuffle=True, generator=torch.Generator().manual_seed(0)),
    "stateful": lambda: StatefulDataLoader(DATA, 4, shuffle=True),
    "unsized": lambda: DataLoader(Shuffled(), 4),
    "stateful and unsized": lambda: StatefulDataLoader(Shuffled(), 4),
}


@pytest.mark.parametrize(("kind", "reload"), [*((kind, 0) for kind in LOADERS), ("shuffled", 1), ("stateful", 1)])
def test_a_resume_from_an_epochs_end_is_exact(run, kind, reload):
    class Loading(Task):
        def train_dataloader(self):
            return LOADERS[kind]()

    def train(seed, *callbacks, dies_at=None):
        module = Loading(seed)
        module.dies_at = dies_at
        make_trainer(*callbacks, max_epochs=4, reload_dataloaders_every_n_epochs=reload).fit(module)
        return weights(module)

    with pytest.raises(InterruptedError):
        train(0, CheckpointCallback(run, every_n_epochs=1), dies_at=7)
    assert steps(run) == [3, 6]
    assert_same(train(1, CheckpointCallback(run, every_n_epochs=1)), train(0))


def test_a_resume_from_within_an_accumulation_says_so(run):
    options = {"val_check_interval": 1, "accumulate_grad_batches": 2}
    fit(Task(), CheckpointCallback(run, **BEST), epochs=1, **options)

    def die(trainer, module, batch, index):
        if index == 1:
            raise InterruptedError

    fit(Task(), pl.callbacks.LambdaCallback(on_train_batch_start=die), CheckpointCallback(run, **BEST), **options)
    with pytest.warns(streamckpt.CheckpointWarning, match="while gradients were being accumulated"):
        fit(Task(1), CheckpointCallback(run, **BEST), **options)


def _dies_on_two_ranks(run, options):
    fit(Task(), CheckpointCallback(run, **options), dies_at=3, data=DataLoader(DATA, 3, shuffle=True))


@pytest.mark.parametrize(
    ("options", "last_step"), [({"every": 3}, 3 + 3 * 3), ({"every_n_epochs": 1}, 2 + 3 * 3)], ids=str
)
def test_another_world_size_goes_on_from_an_epochs_start(run, options, last_step):
    passes_on_ranks(2, _dies_on_two_ranks, run, options)
    with notices():
        assert fit(Task(1), CheckpointCallback(run, on_resize="skip")).global_step == last_step


def evaluations(trainer, module, path):
    return [
        trainer.test(module, batches(), ckpt_path=path, verbose=False),
        trainer.validate(module, batches(), ckpt_path=path, verbose=False)[0]["output"],
        trainer.predict(module, batches(), ckpt_path=path),
    ]


@pytest.fixture
def oracle(run):
    """The results of an evaluation by `ckpt_path`, after a run with `ModelCheckpoint`."""
    own = ModelCheckpoint(run.parent / "own", monitor="val_loss")
    trainer = fit(Task(), own, ModelCheckpoint(run.parent / "latest", save_last=True))
    results = {path: evaluations(trainer, Task(1), path) for path in ("best", "last")}
    assert results["best"][0] != results["last"][0]
    return results


def test_evaluations_take_best_last_and_a_folder(run, oracle):
    ours = CheckpointCallback(run, **BEST)
    trainer = fit(Task(), ours)
    assert trainer.test(dataloaders=batches(), verbose=False) == oracle["best"][0]
    assert trainer.ckpt_path == ours.best_model_path
    for each in (trainer, make_trainer(CheckpointCallback(run, **BEST)), make_trainer(CheckpointCallback(run))):
        for path, expected in oracle.items():
            assert_same(evaluations(each, Task(1), path), expected)
    assert_same(evaluations(make_trainer(), Task(1), ours.best_model_path), oracle["best"])
    assert_same(evaluations(make_trainer(), Task(1), run), oracle["last"])
    assert_same(evaluations(trainer, Task(1), None), evaluations(make_trainer(), Task(1), None))
    assert steps(run) == [6, 12]


def test_evaluations_take_them_from_s3(s3_run, oracle):
    fit(Task(), CheckpointCallback(s3_run, **BEST))
    for path, expected in oracle.items():
        assert_same(evaluations(make_trainer(CheckpointCallback(s3_run, **BEST)), Task(1), path), expected)


def test_an_empty_run_has_no_best_and_no_last(run):
    ours = CheckpointCallback(run, **BEST)
    assert (ours.best_model_path, ours.best_model_score, ours.last_model_path) == ("", None, "")
    with pytest.raises(ValueError, match="best"):
        make_trainer(ours).test(Task(), batches(), ckpt_path="best")
    with pytest.warns(UserWarning, match="no last checkpoint"):
        assert fit(Task(), ours, ckpt_path="last").global_step == 12
    with pytest.raises(streamckpt.CheckpointNotFoundError):
        make_trainer(ours).test(Task(), batches(), ckpt_path=run / "step-00000005")


class Sharded(Task):
    def configure_model(self):
        if self.device_mesh is not None and not hasattr(self.head, "unshard"):
            for part in (self.backbone, self.head):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


def _outputs_by_path(run, strategy, trains):
    trainer = make_trainer(CheckpointCallback(run, **BEST), strategy=strategy)
    if trains:
        trainer = fit(Sharded(), CheckpointCallback(run, **BEST), strategy=strategy, use_distributed_sampler=False)
        dist.barrier()
    outputs = {}
    for path in ("best", "last"):
        module = Sharded(1)
        trainer.test(module, batches(), ckpt_path=path, verbose=False)
        with torch.no_grad():
            outputs[path] = module(DATA)
    return outputs


@pytest.mark.parametrize("strategy", ["ddp", "model parallel"])
def test_evaluations_take_them_on_two_ranks_and_in_new_processes(run, strategy):
    trained = passes_on_ranks(2, _outputs_by_path, run, strategy, True)
    later = passes_on_ranks(2, _outputs_by_path, run, strategy, False)
    for path, step in (("best", 6), ("last", 12)):
        expected = Task(2)
        expected.load_state_dict(saved_weights(run, step))
        for outputs in (*trained, *later):
            assert torch.equal(outputs[path], expected(DATA))


def _fits_in_forks(run):
    ours = CheckpointCallback(run, **BEST)
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=4, logger=False, callbacks=[ours]
    )
    module = Task()
    module.best_step = 4
    trainer.fit(module, batches(), batches())
    return ours.best_model_path, trainer.test(dataloaders=batches(), verbose=False)


def test_the_best_is_known_after_forked_ranks_have_ended(run):
    script = f"from {__name__} import _fits_in_forks; print(_fits_in_forks({str(run)!r}))"
    result = run_script(script)
    assert f"{run}/step-00000004" in result.stdout and "output" in result.stdout, result.stderr


@pytest.mark.parametrize("path", ["best", "folder"])
def test_fit_rolls_back(run, path):
    own = ModelCheckpoint(run.parent / "own", monitor="val_loss")
    fit(Task(), own)
    expected = weights(fit(Task(1), epochs=3, ckpt_path=own.best_model_path))
    ours = CheckpointCallback(run, **BEST)
    fit(Task(), ours)
    assert_same(
        weights(fit(Task(1), ours, epochs=3, ckpt_path="best" if path == "best" else ours.best_model_path)), expected
    )
    assert ours.last_model_path.endswith("step-00000009")
    assert_same(weights(fit(Task(2), CheckpointCallback(run, **BEST), ckpt_path="last")), weights(fit(Task())))


def test_fit_starts_afresh(run):
    fit(Task(), CheckpointCallback(run, **BEST))
    second = Task(7, lr=0.1)
    second.best_step = 2  # It never gets as good as the first.
    ours = CheckpointCallback(run, resume=False, **BEST)
    before = []
    note = pl.callbacks.LambdaCallback(on_train_start=lambda *_: before.append(ours.best_model_path))
    assert_same(weights(fit(second, note, ours, epochs=1)), weights(fit(Task(7, lr=0.1), epochs=1)))
    assert before == [""] and ours.best_model_path.endswith("step-00000003") and ours.best_model_score == 1.5
    assert_same(weights(fit(Task(8, lr=0.1), CheckpointCallback(run, **BEST))), weights(fit(Task(7, lr=0.1))))


@pytest.mark.parametrize("kind", ["file", "other run"])
def test_a_path_from_elsewhere_counts_while_the_run_is_empty(run, kind):
    first = ModelCheckpoint(run.parent / "own") if kind == "file" else CheckpointCallback(run.parent / "other")
    fit(Task(), first, epochs=1)
    path = first.best_model_path
    fit(Task(1), CheckpointCallback(run), epochs=2, ckpt_path=path)
    with pytest.warns(streamckpt.CheckpointWarning, match="step 6 of the run was resumed instead"):
        assert_same(weights(fit(Task(2), CheckpointCallback(run), ckpt_path=path)), weights(fit(Task())))
    anew = fit(Task(3), CheckpointCallback(run, resume=False), epochs=2, ckpt_path=path)
    assert_same(weights(anew), weights(fit(Task(), epochs=2)))


def test_fit_without_the_callback_refuses_our_folder(run):
    fit(Task(), CheckpointCallback(run), epochs=1)
    with pytest.raises(streamckpt.UsageError, match="CheckpointCallback"):
        fit(Task(), ckpt_path=run / "step-00000003")


def test_a_resume_that_leaves_nothing_to_do_or_overrides_a_setting_says_so(run, caplog):
    fit(Task(), CheckpointCallback(run), epochs=1)
    with notices() as told:
        fit(Task(1), CheckpointCallback(run), epochs=2)  # The scheduler has changed the rate, and the user has not.
    assert told == [] and "Nothing was left" not in caplog.text
    with notices() as told:
        again = fit(Task(2, lr=0.5), CheckpointCallback(run), epochs=2)
    (overridden,) = told
    assert "lr (saved 0.01, now 0.5)" in overridden and "resume=False" in overridden
    assert "Nothing was left to train: the run had ended at step 6" in caplog.text
    assert_same(weights(again), weights(fit(Task(), epochs=2)))


@pytest.mark.parametrize(
    ("options", "text"),
    [({"monitor": "loss"}, "keep_best"), ({"every_n_epochs": 0}, "every_n_epochs"), ({"resume": "last"}, "True or")],
)
def test_bad_arguments_are_refused(run, options, text):
    with pytest.raises(streamckpt.UsageError, match=text):
        CheckpointCallback(run, **options)
