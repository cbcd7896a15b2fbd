"""The tensors of an adapter's file that PEFT computes when it saves. They are small, and are computed in memory.

Asking PEFT for them at each save would run the prompt encoder, which may change weights, draw random numbers, or wait
for other ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from streamckpt.format.pretrained import PEFT_PREFIX, PROMPT_ENCODER

Tensors = dict[str, torch.Tensor]  # By their keys in the adapter's file.
Config = dict[str, Any]

_CPT_REFERENCE_WIDTH = 2048  # The width of embeddings for which CPT's limits are given.
_CPT_FIXED_LIMIT = 1e-10


def formula_for(config: Config, keys: list[str]) -> Callable[[Tensors, Config], Tensors] | None:
    """What makes the file's tensors from the stored ones, which have these keys. None if they are the same."""
    if any(key.startswith(PROMPT_ENCODER) for key in keys):
        return _with_prompt
    if config.get("peft_type") == "ADALORA" and config.get("rank_pattern"):
        return _with_pruned_ranks
    if config.get("peft_type") == "VBLORA" and config.get("save_only_topk_weights"):
        return _with_top_logits
    return None


def config_as_saved(config: Config, adapter_name: str) -> Config:
    """The config as it is in the file. AdaLoRA's names of layers have the adapter's name only during training."""
    if config.get("peft_type") != "ADALORA" or not config.get("rank_pattern"):
        return config
    pattern = {name.removesuffix(f".{adapter_name}"): kept for name, kept in config["rank_pattern"].items()}
    return config | {"rank_pattern": pattern}


def _with_pruned_ranks(tensors: Tensors, config: Config) -> Tensors:
    """AdaLoRA keeps only the ranks that it has not masked."""
    pruned = dict(tensors)
    for name, is_kept in config["rank_pattern"].items():
        layer = PEFT_PREFIX + name.rpartition(".")[0]
        for matrix, dim in (("lora_E", 0), ("lora_A", 0), ("lora_B", 1)):
            key = f"{layer}.{matrix}"
            if key in tensors and tensors[key].shape[dim] == len(is_kept):
                pruned[key] = tensors[key].index_select(dim, torch.tensor(is_kept).nonzero().flatten())
    return pruned


def _with_top_logits(tensors: Tensors, config: Config) -> Tensors:
    """VB-LoRA can keep only which vectors each place mixes, and all their shares but the last."""
    index_types = (torch.uint8, torch.int16, torch.int32, torch.int64)
    index_type = next(dtype for dtype in index_types if config["num_vectors"] <= torch.iinfo(dtype).max)
    reduced = {}
    for key, tensor in tensors.items():
        if key.endswith(("vblora_logits_A", "vblora_logits_B")):
            top = tensor.topk(config["topk"])
            reduced[f"{key}_topk_indices"] = top.indices.to(index_type)
            reduced[f"{key}_topk_weights"] = top.values.softmax(-1)[..., :-1]
        else:
            reduced[key] = tensor
    return reduced


def _with_prompt(tensors: Tensors, config: Config) -> Tensors:
    """The prompt-learning methods keep the output of their encoder, in place of its weights."""
    encoder = _below(PROMPT_ENCODER, tensors)
    saved = {key: tensor for key, tensor in tensors.items() if not key.startswith(PROMPT_ENCODER)}
    saved["prompt_embeddings"] = _encode_prompt(encoder, config)
    return saved | {key: tensor for key, tensor in encoder.items() if key.startswith("prefix_task_")}


def _encode_prompt(encoder: Tensors, config: Config) -> torch.Tensor:
    method = config["peft_type"]
    if method == "CARTRIDGE":
        return torch.cat([encoder[key] for key in ("frozen_embedding", "trainable_embedding") if key in encoder])
    prompt = encoder["embedding.weight"]
    if method == "CPT":
        return prompt + _within_limits(encoder["delta_embedding.weight"], config)
    if method == "PREFIX_TUNING":
        return _perceptron(prompt[: config["num_virtual_tokens"]], _below("transform.", encoder), torch.tanh)
    if method == "P_TUNING":
        prompt = _lstm(prompt, _below("lstm_head.", encoder))
        return _perceptron(prompt, _below("mlp_head.", encoder), torch.relu)
    if method in ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING"):
        return prompt
    raise KeyError(method)


def _below(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _perceptron(rows: torch.Tensor, weights: Tensors, activation: Callable[..., torch.Tensor]) -> torch.Tensor:
    """Applies a Sequential of linear layers, if there are any, with an activation between each two."""
    layers = sorted({int(key.partition(".")[0]) for key in weights})
    for layer in layers:
        if layer != layers[0]:
            rows = activation(rows)
        rows = nn.functional.linear(rows, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
    return rows


def _lstm(rows: torch.Tensor, weights: Tensors) -> torch.Tensor:
    """Applies a bidirectional LSTM, if there is one, as in evaluation."""
    if not weights:
        return rows
    layers = sum(key.startswith("weight_hh_l") and not key.endswith("_reverse") for key in weights)
    hidden_size = weights["weight_hh_l0"].shape[1]
    lstm = nn.LSTM(rows.shape[1], hidden_size, layers, bidirectional=True, batch_first=True, device="meta")
    lstm.load_state_dict(weights, assign=True)
    output: torch.Tensor = lstm(rows.unsqueeze(0))[0]
    return output[0].detach()


def _within_limits(changes: torch.Tensor, config: Config) -> torch.Tensor:
    """CPT shortens each token's change to a limit that depends on the token's kind."""
    scale = torch.tensor(config["token_dim"] / _CPT_REFERENCE_WIDTH).sqrt()
    format_limit = config["opt_projection_format_epsilon"] * scale
    input_limit = config["opt_projection_epsilon"] * scale
    limits_by_kind = torch.tensor([_CPT_FIXED_LIMIT, format_limit, input_limit, format_limit])
    limits = limits_by_kind[torch.tensor(config["cpt_tokens_type_mask"]).clamp(min=0) % len(limits_by_kind)]
    lengths = changes.norm(dim=1)
    return (changes * (limits / torch.maximum(lengths, limits)).unsqueeze(1)).to(changes.dtype)
