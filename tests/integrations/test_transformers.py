"""The Trainer, a loop of Accelerate's, and PEFT."""

import contextlib
import os
import signal

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import streamckpt
from streamckpt.integrations.transformers import Trainer
from tests.support import models
from tests.support.compare import assert_same, assert_same_items
from tests.support.faults import disk_full
from tests.support.ranks import on_ranks, passes_on_ranks
from tests.support.runs import steps

TOKENS = torch.randint(32, (24, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def gpt(seed=0):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def lora(model):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=["ln_f"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config)


def join():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Signals(transformers.TrainerCallback):
    def __init__(self, step, number):
        self.step, self.number = step, number

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step and (args.process_index == 1 or args.run_name == "all"):
            if self.number == signal.SIGKILL:
                with contextlib.suppress(RuntimeError):
                    dist.barrier()
            os.kill(os.getpid(), self.number)


def _trains(folder, ours, seed, signal_at=None, more=None, adapter=False, kind=None):
    join()
    settings = {"num_train_epochs": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {
        "save_strategy": "steps" if ours else "no",
        "save_steps": 5,
        "eval_strategy": "epoch",
        "logging_steps": 1,
    }
    settings |= {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(folder, **settings | (more or {}))
    model, options = (lora(gpt()), {"checkpoint_options": {"trainable_only": True}}) if adapter else (gpt(seed), {})
    if kind and kind.startswith("/"):  # A sidecar's socket.
        options = {"checkpoint_options": {"snapshot_every": 1, "max_unsaved": 100, "daemon": kind}}
    callbacks = [
        Signals(signal_at, signal.SIGKILL if options and not adapter else signal.SIGTERM),
        *([transformers.EarlyStoppingCallback(1)] if kind == "stops early" else []),
    ]
    trainer = (Trainer if ours else transformers.Trainer)(
        model,
        arguments,
        train_dataset=Stream() if kind == "stream" else DATA,
        eval_dataset=DATA[:4],
        callbacks=callbacks,
        **options,
    )
    trainer.train(True if kind == "from theirs" else None)
    losses = [(each["step"], each.get("loss"), each.get("eval_loss")) for each in trainer.state.log_history[:-1]]
    return dict(model.state_dict()), trainer.optimizer.state_dict(), losses, trainer.state.best_global_step


@pytest.mark.parametrize("step", [2, 3, 7], ids=["first epoch", "its end", "a later one"])
def test_a_preempted_trainer_resumes_and_equals_transformers_own(run, tmp_path, step):
    assert on_ranks(2, _trains, run, True, 0, step) == [-signal.SIGTERM] * 2
    assert steps(run)[-1] == step and not list(run.glob("checkpoint-*"))
    resumed = passes_on_ranks(2, _trains, run, True, 1)
    assert_same(resumed, passes_on_ranks(2, _trains, tmp_path / "theirs", False, 0))
    assert steps(run)[-1] == 9


@pytest.mark.parametrize(
    ("more", "kind"), [({"train_sampling_strategy": "group_by_length"}, None), ({"max_steps": 8}, "stream")], ids=str
)
def test_the_position_holds_in_a_later_pass_over_other_kinds_of_data(run, tmp_path, more, kind):
    assert on_ranks(2, _trains, run, True, 0, 4, more, False, kind) == [-signal.SIGTERM] * 2
    resumed = passes_on_ranks(2, _trains, run, True, 1, None, more, False, kind)
    assert_same(resumed, passes_on_ranks(2, _trains, tmp_path / "theirs", False, 0, None, more, False, kind))


@pytest.mark.parametrize("step", [4, 8], ids=["after an epoch's end", "in a later one"])
def test_a_killed_trainer_goes_on_from_a_snapshot(run, tmp_path, new_sidecar, step):
    node = new_sidecar().start("--rescue-after", "1h")
    node.hold()  # The saves of every other step are put off.
    more = {"run_name": "all", "save_steps": 2}
    assert on_ranks(2, _trains, run, True, 0, step, more, False, node.socket) == [-signal.SIGKILL] * 2
    assert steps(run) == [] and node.status()["snapshots"][0]["step"] == step - 1
    node.let_go()
    node.idle()
    resumed = passes_on_ranks(2, _trains, run, True, 1, None, more, False, node.socket)
    assert_same(resumed, passes_on_ranks(2, _trains, tmp_path / "theirs", False, 0))
    assert steps(run)[:2] == [2, step - 1] and steps(run)[-1] == 9


def test_a_run_of_transformers_own_goes_on_from_its_last_folder(run, tmp_path):
    assert (
        on_ranks(2, _trains, run, False, 0, 7, {"save_strategy": "steps", "run_name": "all"}) == [-signal.SIGTERM] * 2
    )
    resumed = passes_on_ranks(2, _trains, run, True, 1, None, None, False, "from theirs")[0]
    assert steps(run) == [9]
    assert_same(resumed[0], passes_on_ranks(2, _trains, tmp_path / "theirs", False, 0)[0][0])


def test_the_best_step_is_saved_unasked_and_an_early_stop_is_final(run):
    more = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 2,
        "load_best_model_at_end": True,
        "greater_is_better": True,
    }
    for _ in range(2):
        assert passes_on_ranks(2, _trains, run, True, 0, None, more, False, "stops early")[0][3] == 1
        assert steps(run) == [1, 2]


def test_a_finished_run_does_nothing_more_on_another_world_size_and_merges(run, tmp_path):
    weights, moments, *_ = passes_on_ranks(2, _trains, run, True, 0)[0]
    assert_same(
        passes_on_ranks(1, _trains, run, True, 1, None, {"per_device_train_batch_size": 4})[0][:2], (weights, moments)
    )
    streamckpt.merge(run, tmp_path / "out")
    assert_same(dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()), weights)


def test_the_limit_and_the_best_model_follow_the_arguments(run, tmp_path):
    best = {"save_strategy": "epoch", "save_total_limit": 1, "load_best_model_at_end": True, "greater_is_better": True}
    weights, _, _, step = passes_on_ranks(2, _trains, run, True, 0, None, best)[0]
    assert (step, steps(run)) == (3, [3, 9])
    assert_same_items(weights, dict(streamckpt.load(run, step=3).state["model"]))


def _keeps_multiples(folder):
    join()
    best = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, greater_is_better=True, learning_rate=0.01, **best)
    options = {"keep_every": 1000, "exclude": "model.transformer.ln_f"}
    trainer = Trainer(gpt(), arguments, train_dataset=DATA, eval_dataset=DATA[:4], checkpoint_options=options)
    trainer.train()
    return trainer.state.best_global_step, trainer.state.global_step


def test_the_best_model_survives_any_retention_and_loads_with_the_runs_options(run):
    best, last = passes_on_ranks(1, _keeps_multiples, run)[0]
    assert best < last and steps(run) == [best, last]


def test_lora_resumes_and_merges_to_an_adapter_that_peft_opens(run, tmp_path):
    assert on_ranks(2, _trains, run, True, 0, 4, None, True) == [-signal.SIGTERM] * 2
    weights = passes_on_ranks(2, _trains, run, True, 0, None, None, True)[0][0]
    assert_same(weights, passes_on_ranks(2, _trains, tmp_path / "unbroken", True, 0, None, None, True)[0][0])
    assert_same(
        passes_on_ranks(1, _trains, run, True, 0, None, {"per_device_train_batch_size": 4}, True)[0][0], weights
    )
    streamckpt.merge(run, tmp_path / "adapter")
    assert sorted(os.listdir(tmp_path / "adapter")) == ["adapter_config.json", "adapter_model.safetensors"]
    assert_same(dict(peft.PeftModel.from_pretrained(gpt(), tmp_path / "adapter").state_dict()), weights)
    with pytest.warns(streamckpt.CheckpointWarning, match="wte"):
        streamckpt.load(run)


def _accelerated(url, seed, total, stateful=False, **options):
    join()
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=stateful))
    model = gpt(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, optimizer, scheduler, DataLoader(DATA, 4, shuffle=True)
    )
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    models.seed(seed + dist.get_rank())

    def train(batches):
        for _, batch in batches:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    if url is None:
        train(zip(range(total), (batch for _ in range(total) for batch in loader), strict=False))
    else:
        with streamckpt.Checkpointer(url, {"model": model, "optim": optimizer, "sched": scheduler}, **options) as ckpt:
            train(ckpt.batches(loader, total))
    return dict(model.module.state_dict()), optimizer.state_dict(), scheduler.get_last_lr()


def _accelerated_elsewhere(url):
    with pytest.warns(streamckpt.CheckpointWarning):
        return _accelerated(url, 2, 8, on_resize="skip")


@pytest.mark.parametrize(("first", "stateful"), [(3, False), (4, False), (4, True)])
def test_a_loop_of_accelerates_resumes_in_its_data_and_reshards_and_merges(run, tmp_path, first, stateful):
    passes_on_ranks(2, _accelerated, run, 0, first, stateful)
    resumed = passes_on_ranks(2, _accelerated, run, 1, 8, stateful)
    assert_same(resumed, passes_on_ranks(2, _accelerated, None, 0, 8, stateful))
    assert_same(passes_on_ranks(3, _accelerated_elsewhere, run)[0], resumed[0])
    streamckpt.merge(run, tmp_path / "out")
    assert_same(dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()), resumed[0][0])


def _loses_saves(folder, scores, lost_steps, max_unsaved=99):
    """Trains a step for each score, which is its evaluation, and one more. Returns what the trainer ends with."""
    join()
    settings = {"max_steps": len(scores) + 1, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "score"}
    settings |= {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "load_best_model_at_end": True}
    remaining = iter(scores)
    model = gpt()
    trainer = Trainer(
        model,
        transformers.TrainingArguments(folder, **settings),
        train_dataset=DATA,
        eval_dataset=DATA[:4],
        compute_metrics=lambda _: {"score": next(remaining, float("nan"))},
        checkpoint_options={"max_unsaved": max_unsaved},
    )
    lost_folders = tuple(f"step-{step:08d}" for step in lost_steps)
    with disk_full(lambda key: key.startswith(lost_folders)), pytest.warns(streamckpt.CheckpointWarning) as caught:
        trainer.train()
    messages = " ".join(str(each.message) for each in caught)
    return dict(model.state_dict()), trainer.state.best_global_step, trainer.state.best_metric, messages


def test_if_the_best_step_was_not_stored_the_best_that_was_is_loaded(run):
    for weights, step, score, messages in passes_on_ranks(2, _loses_saves, run, [1, 3, 5, 2], [3]):
        assert (step, score) == (2, 3)
        assert "Step 3 was the best, but it is not stored" in messages and "Step 2 is loaded instead" in messages
        assert_same_items(weights, dict(streamckpt.load(run, step=2).state["model"]))


def test_if_no_evaluated_step_was_stored_the_last_weights_stay(run):
    weights, step, _, messages = passes_on_ranks(1, _loses_saves, run, [1], [1])[0]
    assert step is None and "keeps its last weights" in messages
    assert_same_items(weights, dict(streamckpt.load(run, step=2).state["model"]))


def test_a_limit_that_save_steps_uses_up_gets_a_warning(run):
    *_, messages = passes_on_ranks(1, _loses_saves, run, [1], [], 1)[0]
    assert "max_unsaved is no longer than save_steps" in messages


def _fails_before_the_end(folder):
    settings = {"max_steps": 3, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True}
    model = gpt()
    trainer = Trainer(model, transformers.TrainingArguments(folder, **settings), train_dataset=DATA)
    with disk_full(lambda key: key.startswith("step-00000002")), pytest.raises(streamckpt.StorageError):
        trainer.train()
    return dict(model.state_dict()), trainer.state.global_step


def test_the_last_step_is_saved_although_the_save_before_it_has_failed(run):
    weights, step = passes_on_ranks(1, _fails_before_the_end, run)[0]
    restored = streamckpt.load(run)
    assert restored.step == step == 3
    assert_same_items(weights, dict(restored.state["model"]))
