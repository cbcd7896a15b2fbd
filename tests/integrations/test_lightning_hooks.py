"""What `on_save_checkpoint` and `on_load_checkpoint` see and do, against the same run with `ModelCheckpoint`."""

import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard

import streamckpt
from streamckpt.integrations.lightning import CheckpointCallback
from tests.integrations.lightning_release import make as release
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
from tests.support.compare import assert_same, assert_same_items, full
from tests.support.ranks import passes_on_ranks

pytestmark = QUIET


class Frozen(Task):
    """Its backbone is the same whatever the seed, as if it were pretrained, and is not saved."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.backbone = Task(99).backbone.requires_grad_(False)
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        for key in [key for key in checkpoint["state_dict"] if key.startswith("backbone.")]:
            del checkpoint["state_dict"][key]


class Refilling(Frozen):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.strict_loading = True

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = self.state_dict() | checkpoint["state_dict"]


class Halving(Task):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: tensor.half() for key, tensor in checkpoint["state_dict"].items()}


class Renaming(Task):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"net.{key}": tensor for key, tensor in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key[4:]: tensor for key, tensor in checkpoint["state_dict"].items()}


class NewHead(Task):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["head.weight"] = self.head.weight


class Growing(Task):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.register_buffer("seen", torch.zeros(1))

    def on_train_epoch_start(self):
        self.seen = torch.cat([self.seen, self.head.bias.detach()])

    def on_load_checkpoint(self, checkpoint):
        self.seen = torch.zeros_like(checkpoint["state_dict"]["seen"])


class NewRate(Task):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.3


class NewOptimizer(Task):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"] = []
        checkpoint["lr_schedulers"] = []


class RoundedMoments(Task):
    def on_save_checkpoint(self, checkpoint):
        saved = checkpoint["optimizer_states"][0]
        saved["state"] = {key: each | {"exp_avg": each["exp_avg"].bfloat16()} for key, each in saved["state"].items()}


class Compiled(Renaming):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.head = torch.compile(self.head, backend="eager")

    def forward(self, batch):
        return self.head._orig_mod(self.backbone(batch).tanh())


HOOKED = [Frozen, Refilling, Halving, Renaming, NewHead, Growing, NewRate, NewOptimizer, RoundedMoments, Compiled]


@pytest.mark.parametrize("task", HOOKED)
def test_what_hooks_do_counts_for_export_resume_and_every_load(run, tmp_path, task):
    own = ModelCheckpoint(tmp_path / "own")
    fit(task(), own, epochs=2)
    ours = CheckpointCallback(run)
    fit(task(), ours, epochs=2)
    paths = (ours.best_model_path, own.best_model_path)

    streamckpt.merge(run, tmp_path / "model.safetensors")
    expected = in_ckpt_file(own.best_model_path)["state_dict"]
    expected = {key.replace("_orig_mod.", ""): tensor for key, tensor in expected.items()}
    assert_same_items(safetensors.torch.load_file(tmp_path / "model.safetensors"), expected)

    with notices():  # Both warn of the keys that Frozen lacks.
        assert_same(*(weights(task.load_from_checkpoint(path, seed=1)) for path in paths))
    assert_same(*(make_trainer().predict(task(1), batches(), ckpt_path=path) for path in paths))
    with notices() as told:
        resumed = fit(task(1), CheckpointCallback(run))
    assert_same(weights(resumed), weights(fit(task(1), ckpt_path=own.best_model_path)))
    assert told == []


class Data(pl.LightningDataModule):
    def __init__(self, size=4):
        super().__init__()
        self.save_hyperparameters()
        self.note = "new"

    def train_dataloader(self):
        return batches()

    def state_dict(self):
        return {"note": self.note}

    def load_state_dict(self, state):
        self.note = state["note"]


class Watching(Task):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.save_hyperparameters(ignore="seed")
        self.save_hyperparameters({"depth": 2})
        self.seen = {}

    def _note(self, hook, checkpoint):
        names = ("epoch", "global_step", "hyper_parameters", "datamodule_hyper_parameters", "Data", "lr_schedulers")
        self.seen[hook] = {name: checkpoint[name] for name in names}
        self.seen[hook] |= {"loops": sorted(checkpoint["loops"]), "weights": list(checkpoint["state_dict"])}
        self.seen[hook] |= {"groups": checkpoint["optimizer_states"][0]["param_groups"]}
        self.seen[f"keys in {hook}"] = set(checkpoint)

    def on_save_checkpoint(self, checkpoint):
        self._note("save", checkpoint)
        self.seen["current_epoch"] = self.current_epoch
        checkpoint["Data"] = {"note": "edited"}

    def on_load_checkpoint(self, checkpoint):
        self._note("load", checkpoint)


def test_hooks_see_what_they_do_under_lightning(run, tmp_path):
    def seen(saver):
        make_trainer(saver, max_epochs=1).fit(Watching(), Data())
        module, data = Watching(1), Data()
        make_trainer(saver, max_epochs=2).fit(module, data, ckpt_path=saver.best_model_path)
        assert data.note == "edited"
        return module.seen

    found = seen(CheckpointCallback(run))
    expected = seen(ModelCheckpoint(tmp_path / "own"))
    assert found.pop("keys in load") >= expected.pop("keys in load")
    assert found == expected


class Stripping(Frozen):
    """Lightning cannot resume it: nothing brings back what it removes. The first release could."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.strict_loading = True

    def on_save_checkpoint(self, checkpoint):
        saved = checkpoint["state_dict"]
        checkpoint["state_dict"] = {key[5:]: tensor for key, tensor in saved.items() if key.startswith("head.")}
        checkpoint.pop("optimizer_states")


def test_a_hook_that_only_serves_the_export_costs_no_trained_state(run):
    fit(Stripping(), CheckpointCallback(run), epochs=2)
    assert set(saved_weights(run)) == {"weight", "bias"}
    with pytest.warns(streamckpt.CheckpointWarning, match="frozen backbone.weight, backbone.bias"):
        resumed = fit(Stripping(1), CheckpointCallback(run))
    assert_same(weights(resumed), weights(fit(Stripping())))


class Moved(pl.LightningModule):
    """`Task`, after its layers have been given other names."""

    def __init__(self):
        super().__init__()
        task = Task(1)
        self.first, self.second = task.backbone, task.head
        self.lr = 0.01

    def training_step(self, batch):
        return self.second(self.first(batch).tanh()).square().sum()

    configure_optimizers = Task.configure_optimizers

    def on_load_checkpoint(self, checkpoint):
        saved = checkpoint["state_dict"].items()
        checkpoint["state_dict"] = {key.replace("backbone", "first").replace("head", "second"): t for key, t in saved}


def test_a_load_hook_takes_a_checkpoint_from_before_a_renaming(run):
    fit(Task(), CheckpointCallback(run), epochs=2)
    module = Moved()
    make_trainer(CheckpointCallback(run), max_epochs=4).fit(module, batches())
    assert_same(list(weights(module).values()), list(weights(fit(Task())).values()))


def test_weights_that_do_not_fit_and_a_replaced_parameter_are_refused(run):
    class Dropping(Task):
        def on_load_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["head.bias"]

    class Replacing(Task):
        def on_load_checkpoint(self, checkpoint):
            self.head = nn.Linear(5, 2)

    fit(Task(), CheckpointCallback(run), epochs=1)
    with pytest.raises(streamckpt.StateMismatchError, match="head.bias"):
        fit(Dropping(), CheckpointCallback(run))
    with pytest.raises(streamckpt.UsageError, match="replaced head.weight"):
        fit(Replacing(), CheckpointCallback(run))


@pytest.mark.parametrize("options", [{"trainable_only": True}, {"exclude": "model.backbone"}], ids=str)
def test_what_the_options_leave_out_keeps_its_value_beside_a_hook(run, options):
    class Hooked(Refilling):
        def on_save_checkpoint(self, checkpoint):
            pass

        def on_load_checkpoint(self, checkpoint):
            pass

    fit(Hooked(), CheckpointCallback(run, **options), epochs=2)
    with notices():
        assert set(saved_weights(run)) == {"head.weight", "head.bias"}
    assert_same(weights(fit(Hooked(1), CheckpointCallback(run, **options))), weights(fit(Hooked())))


class ShardedFrozen(Frozen):
    def configure_model(self):
        if self.device_mesh is not None:
            for part in (self.backbone, self.head):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["state_dict"]["head.bias"] = checkpoint["state_dict"]["head.bias"].double()


def _resumes_frozen(url, strategy):
    fit(ShardedFrozen(), CheckpointCallback(url, every=4), dies_at=5, strategy=strategy)
    resumed = fit(ShardedFrozen(1), CheckpointCallback(url), strategy=strategy)
    unbroken = fit(ShardedFrozen(), strategy=strategy)
    found, expected = ({key: full(each) for key, each in weights(trainer).items()} for trainer in (resumed, unbroken))
    assert_same(found, expected)
    return found


@pytest.mark.parametrize("strategy", ["ddp", "model parallel"])
def test_hooks_count_on_two_ranks(run, strategy):
    trained = passes_on_ranks(2, _resumes_frozen, run, strategy)[0]
    expected = {"head.weight": trained["head.weight"], "head.bias": trained["head.bias"].double()}
    assert_same_items(saved_weights(run), expected)


class ShardedRounded(ShardedFrozen, RoundedMoments):
    def on_save_checkpoint(self, checkpoint):
        RoundedMoments.on_save_checkpoint(self, checkpoint)


def _saves_a_sharded_optimizer(url):
    with pytest.warns(streamckpt.CheckpointWarning, match="A sharded optimizer is saved as it is"):
        fit(ShardedRounded(), CheckpointCallback(url), epochs=1, strategy="model parallel")


def test_an_edit_of_a_sharded_optimizer_is_named_and_fails_no_save(run):
    passes_on_ranks(2, _saves_a_sharded_optimizer, run)
    moments = streamckpt.load(run, only="optim").state["optim"]["state"]
    assert {each["exp_avg"].dtype for each in moments.values()} == {torch.float32}


def test_a_hugging_face_model_inside_is_exported_with_its_average(run, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    class Language(pl.LightningModule):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
            self.inner = LlamaForCausalLM(LlamaConfig(vocab_size=16, tie_word_embeddings=True, **sizes))

        def training_step(self, batch):
            return self.inner(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    tokens = (DATA.abs() * 15).long()
    module = Language()  # It has the average once training has ended.
    make_trainer(EMAWeightAveraging(decay=0.5), CheckpointCallback(run), max_epochs=1).fit(
        module, torch.utils.data.DataLoader(tokens, 4)
    )
    streamckpt.merge(run, tmp_path / "out", only="model.inner")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(exported(tokens).logits, module.inner.eval()(tokens).logits)


@pytest.mark.parametrize("name", ["averaged", "halved"])
def test_a_checkpoint_of_the_first_release_resumes_as_it_did(run, name):
    def train(seed, *savers):
        if name == "halved":
            return weights(fit(release.Halving(seed), *savers))
        return weights(fit(Task(seed), EMAWeightAveraging(decay=0.9), *savers))

    shutil.copytree(Path(release.__file__).with_name(name), run)
    assert set(Task.load_from_checkpoint(run).state_dict()) == set(saved_weights(run))
    # Another processor may have rounded the saved steps differently.
    torch.testing.assert_close(train(1, CheckpointCallback(run)), train(0), rtol=0, atol=1e-6)
