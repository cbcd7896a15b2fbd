"""`streamckpt import` of the folders that Accelerate and the Trainer wrote, against runs that went on unbroken."""

import fractions
import os
import shutil

import accelerate
import fsspec
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import streamckpt
from tests.support import models
from tests.support.compare import assert_same, assert_same_items, files_of
from tests.support.pretrained import TOKENS, output_of, tiny
from tests.support.ranks import passes_on_ranks

# With DeepSpeed on a CPU, Accelerate takes each process for the first, so these tests have one rank.
ZERO = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def _join_as_a_launcher_would():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, ACCELERATE_USE_CPU="true")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # The ranks are connected already.


def _two_of_each(init):
    first, second = models.build(init=init), models.build(init=init + 10)
    state = first | {f"{name}_1": value for name, value in second.items()}
    return state | {"scaler": torch.amp.GradScaler("cpu", init_scale=8.0 + init), "custom_checkpoint_0": Counter()}


def _train_both(state, steps):
    for suffix in ("", "_1"):
        models.train({name: state[name + suffix] for name in ("model", "optim", "sched")}, steps)
    state["custom_checkpoint_0"].count += steps
    return {name: value.state_dict() for name, value in state.items()}


def _save_state(folder, safe_serialization):
    accelerator = accelerate.Accelerator(cpu=True)
    state = _two_of_each(init=0)
    accelerator.prepare(*(value for name, value in state.items() if name.startswith(("model", "optim", "sched"))))
    accelerator.scaler = state["scaler"]  # Accelerate makes one only on a GPU.
    accelerator.register_for_checkpointing(state["custom_checkpoint_0"])
    accelerator.register_save_state_pre_hook(lambda *_: torch.save({"decay": 0.9}, folder / "ema.pt"))
    _train_both(state, 3)
    accelerator.save_state(folder, safe_serialization=safe_serialization)
    return _train_both(state, 2)


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_accelerates_state_resumes_as_an_unbroken_run(tmp_path, run, call, safe_serialization):
    folder = tmp_path / "state"
    (expected,) = passes_on_ranks(0, _save_state, folder, safe_serialization)
    imported = call("import", folder, run, "--step", 3, "--json").json
    assert (imported["kind"], imported["left_behind"], imported["notes"]) == ("Accelerate", [], [])

    state = _two_of_each(init=1)
    ema = {}
    with streamckpt.Checkpointer(run, state | {"ema": ema}) as ckpt:
        assert ckpt.resume() == 3
    assert ema == {"decay": 0.9}
    assert_same(_train_both(state, 2), expected)

    alone = call("import", folder / "optimizer.bin", tmp_path / "alone", "--json").json
    assert set(alone["left_behind"]) == files_of(folder).keys() - {"optimizer.bin"}

    torch.save({"a": fractions.Fraction(1, 3)}, folder / "custom_checkpoint_0.pkl")
    rest = call("import", folder, tmp_path / "rest", "--json").json
    assert rest["left_behind"] == ["custom_checkpoint_0.pkl"]
    assert "needs fractions.Fraction" in rest["notes"][0]


def _stateful_loader():
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True, data_seed=5)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    return accelerator, accelerator.prepare(torch.utils.data.DataLoader(range(20), 2, shuffle=True))


def _save_in_an_epoch(folder):
    """Returns the batches that follow after Accelerate's own `load_state`."""
    accelerator, loader = _stateful_loader()
    for _ in zip(range(3), loader, strict=False):
        accelerator.save_state(folder)
    accelerator, loader = _stateful_loader()
    accelerator.load_state(folder)
    return list(loader)


def _go_on_in_the_epoch(run):
    _, loader = _stateful_loader()
    loader.load_state_dict(streamckpt.load(run, {"dl_state_dict": {}}).state["dl_state_dict"])
    return list(loader)


def test_accelerates_loader_and_sampler(tmp_path, run, call):
    folder = tmp_path / "state"
    (expected,) = passes_on_ranks(0, _save_in_an_epoch, folder)
    # Accelerate pickles the sampler so, but only beside an iterable data set.
    sampler = accelerate.data_loader.SeedableRandomSampler(torch.utils.data.TensorDataset(TOKENS), data_seed=5)
    sampler.set_epoch(3)
    torch.save(sampler, folder / "sampler.bin")
    assert call("import", folder, run, "--json").json["left_behind"] == []

    assert streamckpt.load(run).state["sampler"] == {"epoch": 3, "initial_seed": 5}
    assert len(expected) == 7
    assert_same(passes_on_ranks(0, _go_on_in_the_epoch, run)[0], expected)


def _save_state_of_fsdp(folder, state_dict_type):
    """Accelerate turns FSDP off on a CPU, so this calls what its `save_state` would."""
    _join_as_a_launcher_would()
    accelerator = accelerate.Accelerator(cpu=True)
    state = models.build("fsdp2")
    models.train(state, 2)
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=state_dict_type)
    save_fsdp_model(plugin, accelerator, state["model"], folder)
    save_fsdp_optimizer(plugin, accelerator, state["optim"], state["model"], folder)
    accelerator.save_state(folder)
    return models.contents(state)


@pytest.mark.parametrize("state_dict_type", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_accelerates_state_of_fsdp_on_two_ranks(tmp_path, run, call, state_dict_type):
    expected = passes_on_ranks(2, _save_state_of_fsdp, tmp_path / "state", state_dict_type)[0]
    imported = call("import", tmp_path / "state", run, "--json").json
    assert imported["left_behind"] == []
    assert "random states of several processes" in imported["notes"][0]

    state = models.build(init=1)
    restored = streamckpt.load(run, {"model": state["model"], "optim": state["optim"]})
    assert_same(models.contents(state), expected)
    assert list(restored.attached["random_states"]) == [0, 1]


def _trainer(folder, model, **options):
    rows = [{"input_ids": ids, "labels": ids} for ids in TOKENS.repeat(8, 1)]
    usual = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "max_grad_norm": 0.0}
    arguments = transformers.TrainingArguments(folder, **usual | quiet | options)
    return transformers.Trainer(model, arguments, train_dataset=rows)


def _model(kind, seed):
    if kind == "lora":
        base = tiny("llama")
        torch.manual_seed(seed)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return tiny(kind, seed)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "lora"])
def test_a_trainers_checkpoint_gives_what_its_own_resume_does(tmp_path, run, call, kind):
    _trainer(tmp_path / "stock", _model(kind, 0), hub_token="hf_hunter22").train()
    folder = tmp_path / "stock/checkpoint-2"
    imported = call("import", folder, run, "--json").json
    assert (imported["kind"], imported["step"], imported["left_behind"]) == ("Trainer", 0, [])
    assert "pass --step 2" in imported["notes"][-1]

    class Stop(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            raise InterruptedError

    theirs = _trainer(tmp_path / "again", _model(kind, 1))
    theirs.add_callback(Stop)
    with pytest.raises(InterruptedError):
        theirs.train(resume_from_checkpoint=str(folder))
    ours = _trainer(tmp_path / "ours", _model(kind, 2))
    ours.create_optimizer_and_scheduler(4)
    restored = streamckpt.load(run, {"model": ours.model, "optim": ours.optimizer, "sched": ours.lr_scheduler})
    if kind == "mixtral":  # The Trainer's own resume passes over experts that its files have apart.
        theirs.model = type(theirs.model).from_pretrained(folder)
    for name in ("model", "optimizer", "lr_scheduler"):
        assert_same(getattr(ours, name).state_dict(), getattr(theirs, name).state_dict())

    assert restored.attached["trainer_state"]["global_step"] == 2
    assert restored.attached["training_args"]["lr_scheduler_type"] == "linear"
    assert not any(b"hunter22" in data for data in files_of(run).values())
    assert "checkpoint-2, checkpoint-4" in call("import", tmp_path / "stock", tmp_path / "none").err


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trainer")
    _trainer(root, tiny("llama"), max_steps=2).train()
    return root / "checkpoint-2"


def test_a_resume_of_only_the_weights_goes_without_the_rest(trained, run, call):
    assert call("import", trained, run).code == 0
    expected = transformers.LlamaForCausalLM.from_pretrained(trained).state_dict()
    for has_optimizer in (False, True):
        state = {"model": tiny("llama", seed=1)}
        if has_optimizer:
            state["optim"] = torch.optim.SGD(state["model"].parameters())
        random_state = torch.get_rng_state()
        with streamckpt.Checkpointer(run, state) as ckpt, pytest.warns(match="Only the weights.*sched"):
            ckpt.resume(exclude=["optim"] if has_optimizer else None)
        assert_same(state["model"].state_dict(), expected)
        assert_same(torch.get_rng_state(), random_state)

    trainer = _trainer(run.parent / "ours", tiny("llama"))
    without_scheduler = {"model": trainer.model, "optim": trainer.create_optimizer()}
    is_refused = pytest.raises(streamckpt.StateMismatchError, match="Not in the state: sched")
    with streamckpt.Checkpointer(run, without_scheduler) as ckpt, is_refused:
        ckpt.resume()


@pytest.mark.parametrize(
    "file", ["optimizer.pt", "rng_state.pth", "optimizer_0_rank0.bin", "pytorch_model_fsdp.bin", "latest"]
)
def test_the_weights_are_imported_beside_state_that_cannot_be(trained, tmp_path, run, call, file):
    folder = shutil.copytree(trained, tmp_path / "copy")
    shutil.copytree(trained, folder / "checkpoint-1")
    (folder / file).write_bytes(b"\xff is not what it should be")
    imported = call("import", folder, run, "--json").json
    assert imported["left_behind"] == ["checkpoint-1", file]
    assert f"{file} is NOT imported" in imported["notes"][0]

    model = tiny("llama", seed=1)
    streamckpt.load(run, {"model": model})
    assert_same(model.state_dict(), type(model).from_pretrained(trained).state_dict())

    (folder / "model.safetensors").unlink()
    assert call("import", folder, tmp_path / "none").code != 0


def test_a_trainers_checkpoint_on_s3(trained, tmp_path, s3_run, run, call):
    fsspec.filesystem("s3", skip_instance_cache=True).put(str(trained), s3_run, recursive=True)
    assert call("import", s3_run, run, "--json").json["left_behind"] == []
    assert call("import", trained, tmp_path / "local").code == 0
    remote, local = streamckpt.load(run), streamckpt.load(tmp_path / "local")
    assert_same((remote.state, remote.attached), (local.state, local.attached))


def test_a_trainers_bfloat16_model_with_zero(tmp_path, run, call):
    passes_on_ranks(1, _train_with_zero, tmp_path, "llama", ZERO | {"zero_optimization": {"stage": 1}}, True)
    folder = tmp_path / "checkpoint-2"
    expected = transformers.LlamaForCausalLM.from_pretrained(folder)
    assert expected.dtype == torch.bfloat16

    for has_optimizer in (True, False):
        if not has_optimizer:
            next(folder.glob("global_step2/*optim_states.pt")).unlink()
        imported = call("import", folder, run, "--overwrite", "--json").json
        assert ("global_step2" not in imported["left_behind"]) == bool(imported["optimizers"]) == has_optimizer
        model = tiny("llama", seed=1).bfloat16()
        streamckpt.load(run, {"model": model})
        assert_same(model.state_dict(), expected.state_dict())


def _train_with_zero(folder, kind, config=ZERO, bf16=False):
    _join_as_a_launcher_would()
    os.environ.pop("ACCELERATE_USE_CPU")
    model = _model(kind, 0).to(torch.bfloat16 if bf16 else torch.float32)
    trainer = _trainer(folder, model, deepspeed=config, ddp_backend="gloo", use_cpu=False, max_steps=2)
    trainer.train()
    assert trainer.is_deepspeed_enabled


@pytest.mark.parametrize("kind", ["qwen3", "lora"])
def test_a_trainers_checkpoint_with_zero(tmp_path, run, call, kind):
    passes_on_ranks(1, _train_with_zero, tmp_path, kind)
    folder = tmp_path / "checkpoint-2"
    imported = call("import", folder, run, "--step", 2, "--json").json
    assert (imported["kind"], imported["optimizers"]) == ("Trainer", ["model_optim"])

    expected = _model(kind, 1).eval()
    assert not expected.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(folder), strict=False).unexpected_keys
    ours = _trainer(tmp_path / "ours", _model(kind, 2).eval())
    ours.create_optimizer_and_scheduler(2)
    streamckpt.load(run, {"model": ours.model, "model_optim": ours.optimizer})
    assert_same_items(ours.model.state_dict(), expected.state_dict())

    streamckpt.merge(run, tmp_path / "out", format="huggingface")
    if kind == "lora":
        merged = peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "out")
    else:
        merged = type(expected).from_pretrained(tmp_path / "out")
    assert_same(output_of(merged), output_of(expected))

    alone = call("import", folder / "global_step2", tmp_path / "alone", "--json").json
    assert "../trainer_state.json" in alone["left_behind"]

    if kind == "lora":  # Its file has the whole adapter, as a model's has the weights if ZeRO gathers them.
        shutil.rmtree(folder / "global_step2")
        assert "global_step2, with the optimizer, is not in the source" in call("import", folder, tmp_path / "rest").out


def _save_state_of_deepspeed(folder):
    _join_as_a_launcher_would()
    os.environ.pop("ACCELERATE_USE_CPU")
    config = ZERO | {"zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
    state = models.build()
    engine, _, scheduler = accelerator.prepare(state["model"], state["optim"], state["sched"])
    for _ in range(2):
        accelerator.backward(engine(torch.arange(7)).square().mean())
        scheduler.step()
    accelerator.save_state(folder)
    return dict(engine.module.state_dict()), scheduler.state_dict()


def test_accelerates_state_of_deepspeed(tmp_path, run, call):
    weights, schedule = passes_on_ranks(1, _save_state_of_deepspeed, tmp_path / "state")[0]
    imported = call("import", tmp_path / "state", run, "--json").json
    assert (imported["kind"], imported["step"], imported["left_behind"]) == ("Accelerate", 2, [])

    state = models.build(init=1)
    streamckpt.load(run, {"model": state["model"], "model_optim": state["optim"], "sched": state["sched"]})
    assert_same(dict(state["model"].state_dict()), weights)
    assert_same(state["sched"].state_dict(), schedule)
