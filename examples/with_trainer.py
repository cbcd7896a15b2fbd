"""LoRA with transformers' Trainer. Only the adapter is saved, and it is merged to a folder that PEFT opens.

python examples/with_trainer.py runs/trainer
"""

import sys

import peft
import torch
import transformers

import streamckpt
from streamckpt.integrations.transformers import Trainer

transformers.set_seed(0)  # This stands in for from_pretrained, which gives the same base at each start.
config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), peft.LoraConfig(fan_in_fan_out=True))
data = [{"input_ids": row, "labels": row} for row in torch.randint(256, (64, 16))]

arguments = transformers.TrainingArguments(sys.argv[1], max_steps=30, save_steps=10, save_total_limit=2, use_cpu=True)
Trainer(model, arguments, train_dataset=data, checkpoint_options={"trainable_only": True}).train()

if arguments.process_index == 0:
    streamckpt.merge(sys.argv[1], f"{sys.argv[1]}-adapter", overwrite=True)
    print(streamckpt.checkpoints(sys.argv[1])[-1])
