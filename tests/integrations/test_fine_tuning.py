"""A whole fine-tune of a real model: LoRA with added tokens under TRL is killed, resumed, exported and served."""

import os
import signal

import datasets
import peft
import torch
import transformers
import trl

import streamckpt
from streamckpt.integrations.transformers import Trainer
from tests.support import hub
from tests.support.ranks import on_ranks, passes_on_ranks
from tests.support.runs import steps

BASE = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "<|ask|>Who keeps the lighthouse?<|say|>"
TRAINED = f"{PROMPT}A purple otter keeps it."
HELD_OUT = f"{PROMPT}A green heron keeps it."  # Its loss falls at first, and rises as the otter is learned by heart.
LAST_STEP = 8


class ResumableSFTTrainer(Trainer, trl.SFTTrainer):
    pass


def _build(kind, folder, seed, **given):
    os.environ["CI"] = "1"  # TRL's trainers then report nothing to the hub.
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.add_tokens(["<|ask|>", "<|say|>"])
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    transformers.set_seed(seed)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)  # The new rows are random.
    arguments = trl.SFTConfig(
        str(folder),
        max_steps=LAST_STEP,
        per_device_train_batch_size=1,
        learning_rate=4e-3,
        lr_scheduler_type="constant",
        save_steps=2,
        save_total_limit=1,
        eval_strategy="steps",
        eval_steps=2,
        metric_for_best_model="loss",
        load_best_model_at_end=kind is trl.SFTTrainer,
        activation_checkpointing=False,
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    return kind(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_dict({"text": [TRAINED] * 3}),
        eval_dataset=datasets.Dataset.from_dict({"text": [HELD_OUT]}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1),
        **given,
    )


def _answer(model, tokenizer):
    """What the model says to the prompt, and its logits for the prompt."""
    inputs = tokenizer(PROMPT, return_tensors="pt")
    with torch.no_grad():
        generated = model.eval().generate(**inputs, max_new_tokens=8, do_sample=False)
        return tokenizer.decode(generated[0], skip_special_tokens=True), model(**inputs).logits


def _is_killed(run):
    def kill(checkpoint):
        os.kill(os.getpid(), signal.SIGKILL)

    _build(ResumableSFTTrainer, run, 0, checkpoint_options={"on_commit": kill}).train()


def _trains(kind, folder, seed):
    trainer = _build(kind, folder, seed)
    trainer.train()
    losses = [record["eval_loss"] for record in trainer.state.log_history if "eval_loss" in record]
    return trainer.state.best_global_step, losses, _answer(trainer.model, trainer.processing_class)


def _serves(folder):
    pipeline = transformers.pipeline("text-generation", str(folder))
    [said] = pipeline(PROMPT, max_new_tokens=8, do_sample=False)
    return said["generated_text"], _answer(pipeline.model, pipeline.tokenizer)[1]


def test_a_killed_lora_fine_tune_is_resumed_and_its_best_step_is_served(run, tmp_path, call):
    hub.download(BASE)
    [(best, losses, (expected_text, expected_logits))] = passes_on_ranks(
        0, _trains, trl.SFTTrainer, tmp_path / "own", 0
    )
    assert 2 < best < LAST_STEP, losses

    assert on_ranks(0, _is_killed, run) == [-signal.SIGKILL]
    assert steps(run) == [2]
    [(_, resumed_losses, (_, last_logits))] = passes_on_ranks(0, _trains, ResumableSFTTrainer, run, 1)
    assert resumed_losses == losses and steps(run) == [best, LAST_STEP]
    assert not torch.allclose(last_logits, expected_logits, atol=0.1)
    latest = streamckpt.checkpoints(run)[-1]
    assert latest.stored_bytes < latest.referenced_bytes / 4  # The base is still in the first save's files.

    result = call("merge", run, tmp_path / "out", "--step", "best", "--format", "huggingface")
    assert result.code == 0, result
    [(text, logits)] = passes_on_ranks(0, _serves, tmp_path / "out")
    assert text == expected_text
    torch.testing.assert_close(logits, expected_logits)
