"""Our Trainer combined with `Seq2SeqTrainer` and with TRL's trainers. Each must equal the other class on its own."""

import os

import datasets
import peft
import pytest
import torch
import transformers
import trl

import streamckpt
from streamckpt.integrations.transformers import Trainer
from tests.integrations.trainers import (
    EARLY_BEST,
    ROWS,
    TOKENS,
    USUAL,
    Crash,
    CrashesAt,
    Stock,
    notices,
    tiny,
    train,
    weights,
    word_tokenizer,
)
from tests.support.compare import assert_same
from tests.support.runs import steps

TEXTS = [" ".join(f"w{token}" for token in row) for row in TOKENS.tolist()]
PROMPTS = {"prompt": [text[: text.index(" ")] + " " for text in TEXTS]}
PAIRS = {"chosen": TEXTS, "rejected": TEXTS[::-1]}
GENERATES = {"num_generations": 2, "max_completion_length": 4}


def length_reward(completions, **_):
    return [float(len(completion)) for completion in completions]


# By name: the columns of the data, further settings, and further arguments of the constructor.
TRL = {
    "SFT": ({"text": TEXTS}, {}, {}),
    "SFT with LoRA": ({"text": TEXTS}, {}, {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])}),
    "DPO": (PROMPTS | PAIRS, {}, {}),
    "KTO": (PROMPTS | {"completion": TEXTS, "label": [True, False] * 8}, {}, {}),
    "Reward": (PAIRS, {}, {}),
    "RLOO": (PROMPTS, GENERATES, {"reward_funcs": length_reward}),
    "GRPO": (
        PROMPTS,
        GENERATES | {"use_adaptive_entropy": True, "entropy_target": 9.0},
        {"reward_funcs": length_reward},
    ),
}


@pytest.fixture(scope="module", autouse=True)
def _no_telemetry():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CI", "1")  # TRL's trainers then report nothing to the hub.
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny(pad_token_id=0).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return str(folder)


def train_with_trl(name, kind, base, folder, **given):
    columns, settings, more = TRL[name]
    config = getattr(trl, f"{name.split()[0]}Config")(str(folder), bf16=False, **USUAL | settings | {"max_steps": 4})
    transformers.set_seed(0)
    trainer = kind(base, args=config, train_dataset=datasets.Dataset.from_dict(columns), **more, **given)
    trainer.train()
    return trainer


@pytest.mark.parametrize("name", TRL)
def test_a_trainer_of_trl_resumes_and_equals_its_own_unbroken_run(run, tmp_path, base, name):
    theirs = getattr(trl, f"{name.split()[0]}Trainer")

    class Combined(Trainer, theirs):
        pass

    with pytest.raises(Crash):
        train_with_trl(name, Combined, base, tmp_path / "out", run=run, callbacks=[CrashesAt(3)])
    assert steps(run) == [2]
    resumed = train_with_trl(name, Combined, base, tmp_path / "out", run=run)
    unbroken = train_with_trl(name, theirs, base, tmp_path / "theirs")
    assert_same(weights(resumed), weights(unbroken))
    assert getattr(resumed, "entropy_coef", None) == getattr(unbroken, "entropy_coef", None)
    assert os.listdir(tmp_path / "out") == ["README.md"] and (tmp_path / "theirs/README.md").is_file()
    assert "tokenizer.json" in streamckpt.load(run).attached["tokenizer"]
    assert (streamckpt.checkpoints(run)[-1].referenced_bytes > 0) == ("LoRA" in name)


def test_positional_arguments_are_the_other_classs_and_either_order_works(run, tmp_path, base, monkeypatch):
    class OursFirst(Trainer, trl.DPOTrainer):
        pass

    class OursLast(trl.DPOTrainer, Trainer):
        pass

    monkeypatch.chdir(tmp_path)
    data = datasets.Dataset.from_dict(PROMPTS | PAIRS)
    results = []
    for kind, folder in ((OursFirst, f"file://{run}"), (OursLast, "last"), (trl.DPOTrainer, "theirs")):
        trainer = kind(base, None, trl.DPOConfig(folder, bf16=False, **USUAL | {"max_steps": 2}), None, data)
        trainer.train()
        results.append(weights(trainer))
    assert_same(results[:2], [results[2]] * 2)
    assert steps(run) == steps("last") == [2] and sorted(os.listdir()) == ["last", "run", "theirs"]


def test_a_resume_says_that_a_moving_reference_model_starts_over(run, base):
    class Combined(Trainer, trl.DPOTrainer):
        pass

    for total in (2, 4):
        config = trl.DPOConfig(str(run), bf16=False, sync_ref_model=True, **USUAL | {"max_steps": total})
        with notices() as told:
            Combined(base, args=config, train_dataset=datasets.Dataset.from_dict(PROMPTS | PAIRS)).train()
        assert ["reference model is not resumed" in text for text in told] == ([] if total == 2 else [True])


def test_seq2seq_resumes_and_loads_its_best_by_what_it_generates(run, tmp_path):
    class Combined(Trainer, transformers.Seq2SeqTrainer):
        pass

    def fit(kind, folder, seed, callbacks=()):
        torch.manual_seed(seed)
        sizes = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
        settings = EARLY_BEST | {"load_best_model_at_end": True, "metric_for_best_model": "total"}
        settings |= {"predict_with_generate": True, "generation_max_length": 4}
        trainer = kind(
            model,
            transformers.Seq2SeqTrainingArguments(str(folder), **USUAL | settings),
            train_dataset=ROWS,
            eval_dataset=ROWS[:4],
            compute_metrics=lambda result: {"total": int(result.predictions.sum())},
            callbacks=list(callbacks),
        )
        trainer.train()
        return weights(trainer), [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each]

    with pytest.raises(Crash):
        fit(Combined, run, 0, [CrashesAt(5)])
    assert_same(fit(Combined, run, 1), fit(transformers.Seq2SeqTrainer, tmp_path / "theirs", 0))


def test_a_base_class_whose_save_is_passed_over_is_named(run):
    class WithExtras(Stock):
        def _save_checkpoint(self, model, trial):
            raise AssertionError

    class Combined(Trainer, WithExtras):
        pass

    with notices() as told:
        train(Combined, run, max_steps=2)
    assert len(told) == 1 and "WithExtras._save_checkpoint is not called" in told[0]
