"""Tiny models, data and runs for the tests that compare our Trainer with transformers' own."""

import contextlib
import os
import warnings

import torch
import torch.distributed as dist
import transformers

import streamckpt

Stock = transformers.Trainer
TOKENS = torch.randint(3, 32, (16, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
USUAL = {
    "max_steps": 8,
    "save_steps": 2,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": [],
}
# The training loss falls, so by these arguments the best evaluation is an early one.
EARLY_BEST = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}


def tiny(family="Llama", seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_dropout": 0.1}
    return transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**sizes | options))


def word_tokenizer():
    import tokenizers

    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, 32))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def build(kind, folder, model=None, given=None, **settings):
    """A trainer. `given` goes to its constructor, and `settings` to its arguments."""
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
        settings["ddp_backend"] = "gloo"
    arguments = transformers.TrainingArguments(str(folder), **USUAL | settings)
    given = {"train_dataset": ROWS[:12], "eval_dataset": ROWS[:4]} | (given or {})
    return kind(tiny() if model is None else model, arguments, **given)


def train(kind, folder, model=None, resume=None, given=None, **settings):
    trainer = build(kind, folder, model, given, **settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def weights(owner):
    """Of a model or a trainer."""
    model = owner.model if isinstance(owner, Stock) else owner
    return {key: value.clone() for key, value in model.state_dict().items()}


class Crash(Exception):
    pass


class CrashesAt(transformers.TrainerCallback):
    """Ends the training in the middle of the step after `step`."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Crash


@contextlib.contextmanager
def notices():
    """Yields a list that afterwards has the text of each `CheckpointWarning`, but for that of slow storage."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", streamckpt.CheckpointWarning)
        yield texts
    ours = [str(each.message) for each in caught if each.category is streamckpt.CheckpointWarning]
    texts += [text for text in ours if not text.startswith("Storage is slower")]
