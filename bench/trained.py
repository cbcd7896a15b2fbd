"""The real models that the benchmarks save. Each maker returns the state, and its last gradients if it was trained."""

import itertools
import os
from pydoc_data.topics import topics

import peft
import torch
import transformers

# If this variable is not empty, the same architectures start from random weights, and nothing is downloaded.
OFFLINE = "BENCH_OFFLINE"

_GPT2 = "distilbert/distilgpt2"
_SMOLLM = "HuggingFaceTB/SmolLM2-135M"
_BATCH_SIZE = 2
_SEQUENCE_LENGTH = 64


def _gpt2_and_batches(device):
    torch.manual_seed(0)
    text = "".join(topics[topic] for topic in sorted(topics))[:60_000]
    if os.environ.get(OFFLINE):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        tokens = torch.tensor(list(text.encode()))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(_GPT2, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(_GPT2)
        tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    usable = len(tokens) - len(tokens) % (_BATCH_SIZE * _SEQUENCE_LENGTH)
    batches = tokens[:usable].view(-1, _BATCH_SIZE, _SEQUENCE_LENGTH)
    return model.to(device).train(), batches.to(device)


def _train(model, batches, steps):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=5e-5, fused=True)
    for batch in itertools.islice(itertools.cycle(batches), steps):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    gradients = [parameter.grad for parameter in model.parameters()]
    return {"model": model, "optim": optimizer}, gradients


def _make_gpt2(device):
    model, batches = _gpt2_and_batches(device)
    return _train(model, batches, steps=20)


def _make_lora(device):
    model, batches = _gpt2_and_batches(device)
    config = peft.LoraConfig(r=16, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return _train(peft.get_peft_model(model, config), batches, steps=5)


def _make_smollm(device):
    if os.environ.get(OFFLINE):
        config = transformers.LlamaConfig(
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            vocab_size=49152,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        )
        model = transformers.LlamaForCausalLM(config)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(_SMOLLM)
    return {"model": model.to(device, torch.bfloat16)}, None


MAKERS = {"gpt2": _make_gpt2, "lora": _make_lora, "smollm": _make_smollm}
