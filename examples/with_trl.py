"""LoRA with TRL's SFTTrainer. The frozen base is stored once, and the best step is exported with the tokenizer.

python examples/with_trl.py runs/trl
"""

import sys

import datasets
import peft
import transformers
import trl

import streamckpt
from streamckpt.integrations.transformers import Trainer


class SFTTrainer(Trainer, trl.SFTTrainer):
    """TRL's trainer with streamckpt's checkpoints. Any other of TRL's, or Seq2SeqTrainer, is combined the same way."""


tokenizer = transformers.ByT5Tokenizer()  # This and the model stand in for from_pretrained.
config = transformers.LlamaConfig(
    vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
data = datasets.Dataset.from_dict({"text": [f"{number} and one is {number + 1}." for number in range(64)]})

arguments = trl.SFTConfig(
    sys.argv[1],
    max_steps=30,
    save_steps=10,
    save_total_limit=2,
    eval_strategy="steps",
    eval_steps=10,
    metric_for_best_model="loss",
    learning_rate=1e-3,
    use_cpu=True,
    bf16=False,
)
trainer = SFTTrainer(
    transformers.LlamaForCausalLM(config),
    arguments,
    train_dataset=data.select(range(56)),
    eval_dataset=data.select(range(56, 64)),
    processing_class=tokenizer,
    peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
)
trainer.train()

if arguments.process_index == 0:
    streamckpt.merge(sys.argv[1], f"{sys.argv[1]}-best", step="best", overwrite=True)
    print(streamckpt.checkpoints(sys.argv[1])[-1])
