"""The states that the benchmarks save. The models come from the Hugging Face hub."""

import itertools
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def smollm():
    return {"model": AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.bfloat16)}


def distilgpt2(steps=20, device="cpu"):
    """fp32 weights and AdamW's moments, after real steps on Python's language reference, and one more step to call."""
    torch.manual_seed(0)
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).train()
    text = "".join(topics[topic] for topic in sorted(topics))[:60_000]
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    batches = itertools.cycle(tokens[: len(tokens) // 128 * 128].view(-1, 2, 64).to(device))

    def train():
        batch = next(batches)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(steps):
        train()
    return {"model": model, "optim": optimizer}, train


def random_bytes(size=256 << 20):
    generator = torch.Generator().manual_seed(0)
    return {"noise": torch.randint(256, (size,), dtype=torch.uint8, generator=generator).view(torch.float32)}
