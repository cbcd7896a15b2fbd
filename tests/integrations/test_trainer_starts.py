"""Where the Trainer starts: afresh, at an earlier step, in another run, or in a folder of transformers' own."""

import os
import shutil
import signal

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import streamckpt
from streamckpt.integrations.transformers import Trainer
from tests.integrations.trainers import (
    EARLY_BEST,
    Crash,
    CrashesAt,
    Stock,
    notices,
    tiny,
    train,
    weights,
)
from tests.support.compare import assert_same, assert_same_items
from tests.support.ranks import on_ranks, passes_on_ranks
from tests.support.runs import steps

LOADS_BEST = EARLY_BEST | {"load_best_model_at_end": True}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The weights with which transformers' own Trainer ends."""
    return weights(train(Stock, tmp_path_factory.mktemp("unbroken"), save_strategy="no"))


def stored_weights(run, step=None):
    return dict(streamckpt.load(run, step=step).state["model"])


def test_a_fresh_start_trains_the_new_model_and_names_what_it_abandons(run, tmp_path):
    with notices() as told:
        train(Trainer, run, resume=False)
    assert told == []
    with notices() as told:
        fresh = train(Trainer, run, tiny(seed=7), resume=False, max_steps=4)
    assert_same(weights(fresh), weights(train(Stock, tmp_path / "stock", tiny(seed=7), max_steps=4)))
    assert len(told) == 1 and "abandons steps 2, 4, 6, 8" in told[0]
    assert steps(run) == [6, 8, 2, 4]
    goes_on = train(Trainer, run, tiny(seed=1), max_steps=6)
    assert_same(weights(goes_on), weights(train(Stock, tmp_path / "stock", tiny(seed=7), max_steps=6)))


def test_a_fresh_start_that_ends_before_its_first_save_has_cost_nothing(run, unbroken):
    train(Trainer, run, save_total_limit=1)
    with notices(), pytest.raises(Crash):
        train(Trainer, run, tiny(seed=7), resume=False, given={"callbacks": [CrashesAt(1)]}, save_total_limit=1)
    assert_same_items(stored_weights(run), unbroken)


@pytest.mark.parametrize("how", ["number", "best", "path", "text", "copy"])
def test_a_roll_back_equals_that_of_transformers_own(run, tmp_path, how):
    for kind, folder in ((Trainer, run), (Stock, tmp_path / "stock")):
        train(kind, folder, **EARLY_BEST)
    step_folder = run / "step-00000002"
    shutil.copytree(step_folder, tmp_path / "copy")
    wish = {
        "number": 2,
        "best": "best",
        "path": step_folder,
        "text": f"file://{step_folder}/",
        "copy": tmp_path / "copy",
    }
    later = EARLY_BEST | {"max_steps": 5, "max_grad_norm": 0.01}
    with notices() as told:
        ours = train(Trainer, run, tiny(seed=1), wish[how], **later)
    stock = train(Stock, tmp_path / "stock", tiny(seed=1), str(tmp_path / "stock/checkpoint-2"), **later)
    assert_same(weights(ours), weights(stock))
    assert len(told) == 1 and "roll-back to step 2 abandons steps 4, 6, 8" in told[0]
    assert steps(run) == [2, 6, 8, 4, 5]


@pytest.mark.parametrize("wish", [3, "step-00000003", "checkpoint-2"])
def test_a_start_that_does_not_exist_is_refused(run, wish):
    train(Trainer, run, max_steps=2)
    with pytest.raises(streamckpt.CheckpointNotFoundError, match="It has: 2|Pass a step's number"):
        train(Trainer, run, resume=wish if wish == 3 else run / wish)
    assert steps(run) == [2]


def test_a_step_of_another_run_goes_on_exactly_and_brings_its_best_along(run, tmp_path):
    other = tmp_path / "other"
    train(Trainer, other, **EARLY_BEST)
    ours = train(Trainer, run, tiny(seed=1), other / "step-00000004", **LOADS_BEST)
    assert steps(other) == [2, 4, 6, 8] and steps(run) == [2, 6, 8]
    assert_same(stored_weights(run), stored_weights(other))
    assert_same_items(weights(ours), stored_weights(other, 2))
    assert_same(stored_weights(run, "best"), stored_weights(other, 2))
    with notices() as told:
        again = train(Trainer, run, tiny(seed=1), other / "step-00000004", **EARLY_BEST)
    assert "another run, which abandons steps 6, 8" in told[0]
    assert_same_items(weights(again), stored_weights(other))


def test_a_resume_says_that_nothing_is_left_and_what_it_overrides(run, tmp_path):
    for seed, name in enumerate(["first", "second"]):
        tiny(seed=seed).save_pretrained(tmp_path / name)

    def cell(name, **settings):
        with notices() as told:
            train(Trainer, run, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name), **settings)
        return told

    assert cell("first", max_steps=2) == cell("first", max_steps=4) == []
    nothing, overrides = cell("second", max_steps=4, learning_rate=0.5, weight_decay=0.1)
    assert "No step is trained" in nothing and "step 4" in nothing
    assert "learning_rate is 0.01, not 0.5" in overrides and "weight_decay is 0.0, not 0.1" in overrides
    assert f"model is '{tmp_path}/first', not '{tmp_path}/second'" in overrides
    for total in (6, 8):  # The saves in between do not make the overridden settings the run's.
        [overrides] = cell("second", max_steps=total, learning_rate=0.5)
        assert "not 0.5" in overrides and "/second" in overrides


def test_save_only_model_stores_no_optimizer_and_resumes_as_transformers_does(run, tmp_path):
    results = []
    for kind, folder in ((Trainer, run), (Stock, tmp_path / "stock")):
        train(kind, folder, tiny(attention_dropout=0.0), max_steps=4, save_only_model=True)
        with notices() as told:
            results.append(weights(train(kind, folder, tiny(seed=1, attention_dropout=0.0), True)))
        assert kind is Stock or "the optimizer and the scheduler start anew" in told[0]
    assert_same(*results)
    assert list(streamckpt.load(run, step=4).state) == ["model", "trainer"]
    assert "optim" in streamckpt.load(run).state


def test_a_stored_optimizer_is_never_dropped(run, unbroken):
    train(Trainer, run, max_steps=4)
    model = tiny()
    head_only = torch.optim.AdamW(model.lm_head.parameters())
    with pytest.raises(streamckpt.StateMismatchError, match="optim"):
        train(Trainer, run, model, given={"optimizers": (head_only, None)})
    assert_same(weights(train(Trainer, run, tiny(seed=1), save_only_model=True)), unbroken)


# Taking over from transformers' own folders.


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(32, 32)

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.table(input_ids).flatten(0, 1), labels.flatten())}


def seeded(make, seed):
    torch.manual_seed(seed)
    return make()


def legacy_bert(seed, folder):
    """A model that is loaded from a file with `gamma` and `beta`, and so saves itself with those keys."""
    config = transformers.BertConfig(
        vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    seeded(lambda: transformers.BertForMaskedLM(config), seed).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    old = {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): saved[key] for key in saved}
    save_file({key: value.clone() for key, value in old.items()}, folder / "model.safetensors", {"format": "pt"})
    return transformers.BertForMaskedLM.from_pretrained(folder)


def sharded(model):
    save = model.save_pretrained
    model.save_pretrained = lambda *args, **kwargs: save(*args, **kwargs, max_shard_size="2KB")
    return model


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj"], **options)


def with_added_adapter(seed):
    model = tiny()
    seeded(lambda: model.add_adapter(lora(modules_to_save=["norm"]), "mine"), seed)
    return model


def wrapped(config, seed, name="default", family="Llama"):
    base = tiny(family)
    return seeded(lambda: peft.get_peft_model(base, config, name), seed)


EXPERTS = {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "qwen3 experts": lambda seed, _: tiny("Qwen3Moe", seed, **EXPERTS),
    "sharded mixtral": lambda seed, _: sharded(tiny("Mixtral", seed, num_local_experts=4)),
    "tied": lambda seed, _: tiny("Llama", seed, tie_word_embeddings=True),
    "renamed head": lambda seed, _: tiny("GPTNeoX", seed),
    "legacy keys": legacy_bert,
    "plain module": lambda seed, _: seeded(Plain, seed),
    "lora": lambda seed, _: wrapped(lora(modules_to_save=["norm"]), seed),
    "named lora with tokens": lambda seed, _: wrapped(lora(trainable_token_indices=[4, 5]), seed, "mine"),
    "lora on experts": lambda seed, _: wrapped(lora(target_parameters=["experts.down_proj"]), seed, family="Mixtral"),
    "prompt": lambda seed, _: wrapped(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), seed),
    "add_adapter": lambda seed, _: with_added_adapter(seed),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_take_over_equals_an_unbroken_run_whatever_keys_the_folder_has(run, tmp_path, name):
    expected = weights(train(Stock, run, MODELS[name](0, tmp_path / "a"), max_steps=4))
    shutil.rmtree(run / "checkpoint-4")
    model = MODELS[name](1, tmp_path / "b")
    parameters = list(model.parameters())
    with notices() as told:
        trainer = train(Trainer, run, model, True, max_steps=4)
    assert_same(weights(trainer), expected)
    assert told == [] and steps(run) == [4]
    assert all(before is after for before, after in zip(parameters, model.parameters(), strict=True))


def test_a_take_over_says_that_peft_has_not_saved_a_prompts_encoder(run):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    train(Stock, run, wrapped(config, 0), max_steps=2)
    with notices() as told:
        train(Trainer, run, wrapped(config, 1), True, max_steps=3)
    assert len(told) == 1 and "not its encoder" in told[0]


@pytest.mark.parametrize("other", [{"num_hidden_layers": 2}, {"intermediate_size": 8}], ids=str)
def test_a_folder_of_another_model_is_refused(run, other):
    train(Stock, run, max_steps=2)
    with pytest.raises(streamckpt.StateMismatchError, match="checkpoint-2 has no weights of the right shape for model"):
        train(Trainer, run, tiny(**other), True)


def test_a_folder_counts_only_while_the_run_is_empty(run, unbroken):
    train(Stock, run, max_steps=2)
    with notices() as told:
        assert train(Trainer, run, tiny(seed=1), True, max_steps=2, learning_rate=0.5).state.global_step == 2
    assert "No step is trained" in told[0] and "learning_rate is 0.01, not 0.5" in told[1]
    train(Trainer, run, tiny(seed=1), run / "checkpoint-2", max_steps=4)
    with notices() as told:
        trainer = train(Trainer, run, tiny(seed=2), run / "checkpoint-2")
    assert len(told) == 1 and "checkpoint-2 is not used" in told[0]
    assert_same(weights(trainer), unbroken)


def _switches(folder, crashes_at):
    """Returns what transformers' own Trainer ends with, and what ours does after taking over from it."""
    settings = LOADS_BEST | {"save_total_limit": 1, "per_device_train_batch_size": 1}
    expected = train(
        Stock, folder / "stock", tiny("Qwen3Moe", **EXPERTS), **EARLY_BEST | {"per_device_train_batch_size": 1}
    )
    run = folder / "run"
    with pytest.raises(Crash):
        train(Stock, run, tiny("Qwen3Moe", **EXPERTS), given={"callbacks": [CrashesAt(4)]}, **settings)
    expected.accelerator.wait_for_everyone()
    for step in crashes_at:
        with pytest.raises(Crash):
            train(Trainer, run, tiny("Qwen3Moe", 1, **EXPERTS), True, {"callbacks": [CrashesAt(step)]}, **settings)
    trainer = train(Trainer, run, tiny("Qwen3Moe", 2, **EXPERTS), True, **settings)
    return weights(expected), weights(trainer), trainer.state.best_model_checkpoint


@pytest.mark.parametrize(("size", "crashes_at"), [(0, []), (2, [5, 7])])
def test_the_best_step_from_before_the_switch_is_loaded_and_exported(tmp_path, run, size, crashes_at):
    last, loaded, named = passes_on_ranks(size, _switches, tmp_path, crashes_at)[0]
    best = weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stock/checkpoint-2"))
    assert_same(loaded, best)
    assert_same_items(stored_weights(run), last)
    assert_same_items(stored_weights(named), best)
    streamckpt.merge(run, tmp_path / "out", step="best")
    assert_same(weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), best)
    assert steps(run) == [2, 8] and (run / "checkpoint-4").is_dir()


def test_adopted_weights_are_never_resumed(run):
    train(Stock, run, max_steps=4, **EARLY_BEST)
    with pytest.raises(Crash):
        train(Trainer, run, resume=True, given={"callbacks": [CrashesAt(5)]}, **EARLY_BEST)
    for wish in (None, "best"):
        with pytest.raises(streamckpt.UsageError, match="Step 2 of the run holds only weights"):
            train(Trainer, run, resume=wish, **EARLY_BEST)


def test_a_best_folder_that_the_run_lacks_is_still_loaded(run):
    train(Stock, run, max_steps=4, **EARLY_BEST)
    train(Trainer, run, resume=True, max_steps=6, **EARLY_BEST)
    shutil.rmtree(run / "step-00000002")  # As in a run that the first release took over.
    trainer = train(Trainer, run, **LOADS_BEST)
    assert trainer.state.best_model_checkpoint == str(run / "checkpoint-2")
    assert_same(weights(trainer), weights(transformers.AutoModelForCausalLM.from_pretrained(run / "checkpoint-2")))


def _trains_with_deepspeed(kind, folder, resume, settings):
    os.environ["LOCAL_SIZE"] = "1"
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 2}}
    with notices() as told:
        trainer = train(
            kind, folder, resume=resume, deepspeed=config | {"zero_allow_untested_optimizer": True}, **settings
        )
    return weights(trainer), told


def test_a_take_over_under_deepspeed_goes_on_and_loads_the_earlier_best(run):
    [(last, _)] = passes_on_ranks(1, _trains_with_deepspeed, Stock, run, None, EARLY_BEST | {"max_steps": 6})
    shutil.rmtree(run / "checkpoint-6")
    [(loaded, told)] = passes_on_ranks(1, _trains_with_deepspeed, Trainer, run, True, LOADS_BEST | {"max_steps": 6})
    assert_same(loaded, weights(transformers.AutoModelForCausalLM.from_pretrained(run / "checkpoint-2")))
    assert_same_items(stored_weights(run), last)
    assert told == []


def _is_killed_after_a_take_over(run, socket, step):
    class Kills(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == step:
                os.kill(os.getpid(), signal.SIGKILL)

    given = {"checkpoint_options": {"snapshot_every": 1, "daemon": socket}, "callbacks": [Kills()]}
    trainer = train(Trainer, run, tiny(seed=1), True, given, **EARLY_BEST | {"save_strategy": "no", "eval_steps": 4})
    return weights(trainer), trainer._initial_global_step


def test_a_snapshot_goes_before_the_folder_that_was_taken_over(run, new_sidecar):
    node = new_sidecar().start("--rescue-after", "1h")
    expected = weights(train(Stock, run, save_steps=4, **EARLY_BEST | {"eval_steps": 4}))
    shutil.rmtree(run / "checkpoint-8")
    assert on_ranks(0, _is_killed_after_a_take_over, run, node.socket, 7) == [-signal.SIGKILL]
    [(resumed, first_step)] = passes_on_ranks(0, _is_killed_after_a_take_over, run, node.socket, None)
    assert_same(resumed, expected)
    assert first_step > 4


def _is_killed_before_a_save(run, socket):
    class Kills(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 7:
                os.kill(os.getpid(), signal.SIGKILL)

    given = {"checkpoint_options": {"snapshot_every": 1, "daemon": socket}, "callbacks": [Kills()]}
    train(Trainer, run, given=given, save_strategy="no")


def _starts_twice(run, socket, wish):
    given = {"checkpoint_options": {"snapshot_every": 1, "daemon": socket}}
    with notices() as first:
        train(Trainer, run, resume=wish, given=given, max_steps=3)
    with notices() as second:
        train(Trainer, run, resume=wish, given=given, max_steps=3)
    return [[text for text in told if "snapshot" in text] for told in (first, second)]


@pytest.mark.parametrize("wish", [False, 2])
def test_a_start_that_drops_a_killed_jobs_snapshot_says_so(run, new_sidecar, wish):
    node = new_sidecar().start("--rescue-after", "1h")
    train(Trainer, run, max_steps=2)
    assert on_ranks(0, _is_killed_before_a_save, run, node.socket) == [-signal.SIGKILL]
    [(first, second)] = passes_on_ranks(0, _starts_twice, run, node.socket, wish)
    assert len(first) == 1 and "has left a snapshot of step" in first[0]
    assert second == []


# What a start must not mistake for something else.


def test_a_start_from_another_run_deletes_nothing_before_its_first_save(run, tmp_path):
    train(Trainer, tmp_path / "other", max_steps=4, **EARLY_BEST)
    before = train(Trainer, run, tiny(seed=3), save_total_limit=1)
    crashes = {"callbacks": [CrashesAt(4)]}
    with notices(), pytest.raises(Crash):
        train(Trainer, run, resume=tmp_path / "other", given=crashes, save_total_limit=1, **LOADS_BEST)
    assert_same_items(stored_weights(run, 8), weights(before))
    with notices():
        resumed = train(Trainer, run, max_steps=10)
    assert_same(weights(resumed), weights(train(Stock, tmp_path / "stock", tiny(seed=3), max_steps=10)))


def test_a_run_with_the_files_of_save_model_and_save_state_is_still_a_run(run, tmp_path):
    other = train(Trainer, tmp_path / "other", max_steps=4, **LOADS_BEST)
    other.save_model()
    other.save_state()
    expected = weights(train(Stock, tmp_path / "stock", **EARLY_BEST))
    for folder in (run, tmp_path / "other"):
        assert_same(weights(train(Trainer, folder, resume=tmp_path / "other", **EARLY_BEST)), expected)


def test_an_earlier_copy_of_the_run_is_a_roll_back_and_a_link_to_it_is_not(run, tmp_path):
    train(Trainer, run, max_steps=2)
    shutil.copytree(run, tmp_path / "backup")
    (tmp_path / "link").symlink_to(run)
    train(Trainer, run, max_steps=4)
    assert train(Trainer, run, resume=tmp_path / "link", max_steps=6)._initial_global_step == 4
    with pytest.warns(streamckpt.CheckpointWarning, match="roll-back to step 2 abandons steps 4, 6"):
        assert train(Trainer, run, resume=tmp_path / "backup", max_steps=3)._initial_global_step == 2


def test_a_step_may_be_given_as_text(run):
    train(Trainer, run, max_steps=4)
    with pytest.warns(streamckpt.CheckpointWarning, match="roll-back to step 2"):
        assert train(Trainer, run, resume="2", max_steps=3)._initial_global_step == 2


def test_a_script_goes_on_after_the_folder_that_it_took_over_is_deleted(run, unbroken):
    train(Stock, run, max_steps=2)
    train(Trainer, run, resume=run / "checkpoint-2", max_steps=4)
    shutil.rmtree(run / "checkpoint-2")
    with pytest.warns(streamckpt.CheckpointWarning, match="checkpoint-2 holds no checkpoint, so the latest"):
        assert_same(weights(train(Trainer, run, tiny(seed=1), run / "checkpoint-2")), unbroken)


def test_a_folder_that_is_ahead_of_the_run_is_not_passed_over_in_silence(run, tmp_path):
    train(Trainer, run, max_steps=2)
    train(Stock, run, max_steps=4)
    with pytest.warns(streamckpt.CheckpointWarning, match="checkpoint-4 is not used.*\\. To go back to that folder"):
        assert train(Trainer, run, resume=True, max_steps=3)._initial_global_step == 2
    assert train(Trainer, run, resume=True, given={"run": tmp_path / "new"}, max_steps=5)._initial_global_step == 4


def test_only_the_last_folder_that_a_callback_has_left_stands_for_the_latest(run):
    train(Trainer, run, max_steps=4)
    for step in (2, 4):
        (run / f"checkpoint-{step}").mkdir()
    with pytest.raises(streamckpt.CheckpointNotFoundError, match="such as .*step-00000002"):
        train(Trainer, run, resume=run / "checkpoint-2")
    assert train(Trainer, run, resume=run / "checkpoint-4", max_steps=5)._initial_global_step == 4


def test_an_abandoned_step_with_the_same_score_is_not_the_best(run):
    given = {"compute_metrics": lambda predictions: {"accuracy": 0.5}}
    settings = EARLY_BEST | {"metric_for_best_model": "accuracy", "max_steps": 4}
    train(Trainer, run, given=given, **settings)
    with notices():
        fresh = train(Trainer, run, tiny(seed=7), False, given, save_steps=4, **settings)
    assert_same_items(stored_weights(fresh.state.best_model_checkpoint), weights(fresh))


def test_only_a_pattern_that_matches_no_entry_at_all_is_called_unused(run):
    train(Stock, run, max_steps=4, **EARLY_BEST)
    given = {"checkpoint_options": {"exclude": ["sched", "*.exp_avg_sq", "typo"]}}
    with notices() as told:
        train(Trainer, run, resume=True, given=given, **LOADS_BEST)
    assert told == ["These patterns match no entry of the state: typo."]


def test_the_remedy_for_a_run_of_another_model_works(run):
    train(Trainer, run, max_steps=2)
    with pytest.raises(streamckpt.StateMismatchError, match="pass resume_from_checkpoint=False") as raised:
        train(Trainer, run, tiny(num_hidden_layers=2))
    assert "strict=False" not in str(raised.value)
    with notices():
        assert train(Trainer, run, tiny(num_hidden_layers=2), False, max_steps=2).state.global_step == 2


# What callbacks see of a resume.


@pytest.mark.parametrize("step", [6, 8])
def test_a_resume_begins_only_the_epochs_that_transformers_own_does(run, tmp_path, step):
    class Notes(transformers.TrainerCallback):
        def __init__(self):
            self.begun_at = []

        def on_epoch_begin(self, args, state, control, **_):
            self.begun_at.append(state.global_step)

    ours, stock = Notes(), Notes()
    for kind, folder, callback in ((Trainer, run, ours), (Stock, tmp_path / "stock", stock)):
        train(kind, folder, max_steps=step)
        train(kind, folder, resume=True, given={"callbacks": [callback]}, max_steps=13)
    assert ours.begun_at == stock.begun_at == [step, 12]


def test_early_stopping_keeps_its_count_when_a_restart_has_another_callback(run, tmp_path):
    class Added(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
        def state(self):
            return {"args": {}, "attributes": {}}

    def stops_at(kind, folder, *callbacks):
        given = {"callbacks": [*callbacks, transformers.EarlyStoppingCallback(3)]}
        return train(kind, folder, given=given, max_steps=20, **LOADS_BEST).state.global_step

    with pytest.raises(Crash):
        stops_at(Trainer, run, CrashesAt(7))
    assert stops_at(Trainer, run, Added()) == stops_at(Stock, tmp_path / "stock") == 8
