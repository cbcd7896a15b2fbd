"""Hyper-parameters in a checkpoint, and `load_from_checkpoint`. Lightning's own, of a `.ckpt` file, is the oracle."""

import argparse
import dataclasses
import enum
import pathlib
import sys

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import DictConfig, OmegaConf
from torch import nn

import streamckpt
from streamckpt.integrations.lightning import CheckpointCallback, load_from_checkpoint
from tests.integrations.lightning_support import QUIET, Task, batches, fit, make_trainer, notices, weights
from tests.support.compare import assert_same

pytestmark = QUIET


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 5
    size: Size = Size.SMALL
    hub_token: str | None = None


class Configured(Task):
    def __init__(self, width, config: Config | None = None, extra=None, activation=nn.Tanh, api_key="unset"):
        super().__init__()
        self.save_hyperparameters()
        self.backbone, self.head = nn.Linear(7, width), nn.Linear(width, 2)


class Gathered(Task):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters(settings)
        self.given = settings


class Data(pl.LightningDataModule):
    def __init__(self, folder, size=4):
        super().__init__()
        self.save_hyperparameters()
        self.epochs = 0

    def train_dataloader(self):
        self.epochs += 1
        return batches()

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


def train_with_both(module, run):
    own = ModelCheckpoint(run.parent / "own", monitor="val_loss")
    ours = CheckpointCallback(run, keep_best=("val_loss", "min"))
    fit(module, own, ours)
    return ours.best_model_path, own.best_model_path


def test_a_module_is_built_and_loaded_as_from_a_ckpt_file(run):
    extra = {"dtype": torch.bfloat16, "path": pathlib.Path("a"), "shape": (1, 2), "more": argparse.Namespace(a=1)}
    folder, file = train_with_both(Configured(3, Config(3, Size.LARGE), extra, api_key=None), run)
    expected = Configured.load_from_checkpoint(file, weights_only=False)
    for module in (
        Configured.load_from_checkpoint(folder, map_location=lambda storage, _: storage),
        load_from_checkpoint(Configured, run, step="best", map_location="cpu"),
        load_from_checkpoint(Configured, run, step=6),
    ):
        assert module.hparams == expected.hparams
        assert_same(weights(module), weights(expected))
    assert load_from_checkpoint(Configured, run, extra=1).hparams.extra == 1
    assert load_from_checkpoint(Configured, run, map_location="meta").head.weight.is_meta
    assert streamckpt.load(run, only="trainer").state["trainer"]["hyper_parameters"]["width"] == 3


@pytest.mark.parametrize("kind", [dict, OmegaConf.create, lambda values: argparse.Namespace(**values)])
def test_one_argument_that_holds_them_all_comes_back(run, kind):
    values = {"depth": 2, "nested": {"rate": 0.5}, "copy": "${depth}"}
    folder, file = train_with_both(Gathered(kind(values)), run)
    found = Gathered.load_from_checkpoint(folder, depth=2).given
    expected = Gathered.load_from_checkpoint(file, weights_only=False, depth=2).given
    assert type(found) is type(expected)
    assert {name: found[name] for name in found} == {name: expected[name] for name in expected}
    assert Gathered.load_from_checkpoint(folder, depth=7).hparams.depth == 7


def test_a_config_runs_no_resolver_when_it_is_loaded(run, monkeypatch):
    monkeypatch.setenv("PLACE", "at the save")
    config = OmegaConf.create({"place": "${oc.env:PLACE}", "text": r"\${oc.env:PLACE}"})
    fit(Gathered(config), CheckpointCallback(run), epochs=1)
    monkeypatch.setenv("PLACE", "at the load")
    given = load_from_checkpoint(Gathered, run).given
    assert isinstance(given, DictConfig) and (given.place, given.text) == ("at the save", "${oc.env:PLACE}")


def test_a_data_module_is_built_and_loaded_too(run, tmp_path):
    own = ModelCheckpoint(tmp_path / "own")
    make_trainer(own, CheckpointCallback(run), max_epochs=1).fit(Task(), Data("here", size=3))
    expected = Data.load_from_checkpoint(own.best_model_path)
    for data in (Data.load_from_checkpoint(run), load_from_checkpoint(Data, run)):
        assert (data.hparams, data.epochs) == (expected.hparams, expected.epochs)


def test_strict_and_a_file_of_hyper_parameters(run, tmp_path):
    class Larger(Task):
        def __init__(self, seed=0):
            super().__init__(seed)
            self.seed = seed
            self.more = nn.Linear(1, 1)

    trained = weights(fit(Task(), CheckpointCallback(run), epochs=1))
    with pytest.raises(streamckpt.StateMismatchError, match="more.weight"):
        load_from_checkpoint(Larger, run)
    (tmp_path / "hparams.yaml").write_text("seed: 4")
    with pytest.warns(streamckpt.CheckpointWarning, match="lacks more.weight"):
        module = Larger.load_from_checkpoint(run, hparams_file=tmp_path / "hparams.yaml", strict=False)
    assert_same(weights(module), weights(Larger(4)) | trained)


@dataclasses.dataclass
class Unannotated:
    depth: int


@pytest.mark.parametrize(
    "extra",
    [nn.ReLU, nn.Linear(1, 1), {"loss": torch.sin, "rate": 1}, torch.zeros(1 << 19), Unannotated(1), object()],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_had_back_fails_no_run_and_is_asked_for(run, extra):
    fit(Configured(5, extra=extra), CheckpointCallback(run), epochs=1)
    with notices() as told:
        trained = weights(fit(Configured(5, extra=extra), CheckpointCallback(run), epochs=2))
    assert told == []
    with pytest.raises(streamckpt.UsageError, match="built with extra, which"):
        load_from_checkpoint(Configured, run)
    with notices():
        assert_same(weights(load_from_checkpoint(Configured, run, extra=extra)), trained)
        if isinstance(extra, Unannotated):
            with torch.serialization.safe_globals([Unannotated]):
                assert load_from_checkpoint(Configured, run).hparams.extra == extra


def test_secrets_are_not_stored(run):
    extra = {"url": "https://me:hunter2@example.com/a", "credentials": {"user": "hunter2"}, "size": Size.LARGE}
    module = Configured(5, Config(hub_token="hunter2"), extra, api_key="hunter2")
    fit(module, CheckpointCallback(run, compression="none"), epochs=1)
    assert "hunter2" not in repr(streamckpt.load(run, only="trainer").state)
    assert not any(b"hunter2" in path.read_bytes() for path in run.rglob("*") if path.is_file())
    with pytest.warns(streamckpt.CheckpointWarning, match="secrets in config, extra, api_key"):
        found = load_from_checkpoint(Configured, run).hparams
    assert (found.config, found.api_key, found.extra["size"]) == (Config(hub_token="***"), "unset", Size.LARGE)


def test_nothing_that_lightning_cli_has_named_is_imported(run):
    module = Configured(5, extra={"class_path": "this.Module"}, api_key=None)
    module.hparams.update(_instantiator="this.main", _class_path="this.Module")
    fit(module, CheckpointCallback(run), epochs=1)
    with pytest.raises(streamckpt.UsageError, match="built with extra, which"):
        Configured.load_from_checkpoint(run)
    assert Configured.load_from_checkpoint(run, extra=None).hparams.width == 5
    assert "this" not in sys.modules


def test_a_resume_with_other_hyper_parameters_says_so(run):
    fit(Configured(5, Config(1)), CheckpointCallback(run), epochs=1)
    with notices() as told:
        module = fit(Configured(5, Config(2), api_key="new"), CheckpointCallback(run), epochs=2).lightning_module
    assert len(told) == 1 and "other hyper-parameters: config.width (saved 1, now 2)." in told[0]
    assert module.hparams.config == Config(2)
