"""Tiny transformers models of many families, and the comparison of an export with `save_pretrained`'s folder."""

import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file

from tests.support.compare import assert_same_items

TOKENS = torch.arange(3, 15).view(2, 6)
PIXELS = torch.arange(2 * 3 * 16 * 16.0).view(2, 3, 16, 16).sin()
_IMAGE_TOKEN = 2

_LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_IDS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_ENCODER = _LAYERS | _IDS
_DECODER = _ENCODER | {"num_key_value_heads": 2}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2}
_VISION = _LAYERS | {"image_size": 16, "patch_size": 8}
_T5 = _IDS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_BART = (
    _IDS
    | {"d_model": 16, "decoder_start_token_id": 1}
    | {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
)

_TEXT = {"input_ids": TOKENS}
_TEXT_TO_TEXT = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
_IMAGE = {"pixel_values": PIXELS}
_TEXT_WITH_IMAGE = {"input_ids": torch.cat([torch.full((2, 4), _IMAGE_TOKEN), TOKENS], 1), "pixel_values": PIXELS}


class Family(NamedTuple):
    class_name: str
    config: dict
    inputs: dict


FAMILIES = {
    # Dense
    "llama": Family("LlamaForCausalLM", _DECODER, _TEXT),
    "qwen3": Family("Qwen3ForCausalLM", _DECODER | {"tie_word_embeddings": True, "head_dim": 8}, _TEXT),
    "gemma2": Family("Gemma2ForCausalLM", _DECODER | {"head_dim": 8}, _TEXT),
    "phi3": Family("Phi3ForCausalLM", _DECODER, _TEXT),
    "gpt2": Family("GPT2LMHeadModel", _IDS | {"n_embd": 16, "n_layer": 2, "n_head": 2}, _TEXT),
    "gpt_neox": Family("GPTNeoXForCausalLM", _ENCODER, _TEXT),
    "mamba": Family("MambaForCausalLM", _IDS | {"hidden_size": 16, "num_hidden_layers": 2}, _TEXT),
    "bert": Family("BertForMaskedLM", _ENCODER, _TEXT),
    "nomic_bert": Family("NomicBertForMaskedLM", _ENCODER, _TEXT),
    # Mixtures of experts
    "mixtral": Family("MixtralForCausalLM", _EXPERTS | {"num_local_experts": 11}, _TEXT),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
        _TEXT,
    ),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8}, _TEXT),
    "olmoe": Family("OlmoeForCausalLM", _EXPERTS | {"num_experts": 4}, _TEXT),
    "phimoe": Family("PhimoeForCausalLM", _EXPERTS | {"num_local_experts": 4}, _TEXT),
    "granitemoe": Family("GraniteMoeForCausalLM", _EXPERTS | {"num_local_experts": 4}, _TEXT),
    "gpt_oss": Family("GptOssForCausalLM", _EXPERTS | {"num_local_experts": 4, "head_dim": 8}, _TEXT),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        _EXPERTS
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 8}
        | {"first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8},
        _TEXT,
    ),
    # Encoders with decoders
    "t5": Family("T5ForConditionalGeneration", _T5, _TEXT_TO_TEXT),
    "bart": Family("BartForConditionalGeneration", _BART, _TEXT_TO_TEXT),
    "marian": Family("MarianMTModel", _BART, _TEXT_TO_TEXT),
    "whisper": Family(
        "WhisperForConditionalGeneration",
        _BART | {"num_mel_bins": 16, "max_source_positions": 8},
        {"input_features": PIXELS[:, 0], "decoder_input_ids": TOKENS},
    ),
    # Vision
    "vit": Family("ViTForImageClassification", _VISION, _IMAGE),
    "dinov2": Family("Dinov2ForImageClassification", _VISION | {"use_swiglu_ffn": True}, _IMAGE),
    "resnet": Family(
        "ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, _IMAGE
    ),
    # Multimodal
    "clip": Family("CLIPModel", {"text_config": _ENCODER, "vision_config": _VISION}, _TEXT | _IMAGE),
    "llava": Family(
        "LlavaForConditionalGeneration",
        {"text_config": _DECODER, "vision_config": _VISION, "image_token_index": _IMAGE_TOKEN},
        _TEXT_WITH_IMAGE,
    ),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration",
        {"text_config": _DECODER | {"head_dim": 8}, "vision_config": _VISION}
        | {"image_token_index": _IMAGE_TOKEN, "mm_tokens_per_image": 4},
        _TEXT_WITH_IMAGE,
    ),
    "qwen3_vl_moe": Family(
        "Qwen3VLMoeForConditionalGeneration",
        {
            "text_config": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 12, "head_dim": 128},
            "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
            | {"out_hidden_size": 16, "deepstack_visual_indexes": []},
        },
        _TEXT,
    ),
}


def tiny(family, seed=0, **settings):
    """A model in which no two weights are alike, as a fresh one's biases and norms would be."""
    torch.manual_seed(seed)
    cls = getattr(transformers, FAMILIES[family].class_name)
    config = json.loads(json.dumps(FAMILIES[family].config | settings))  # A config may change the dicts it is given.
    return disturbed(cls(cls.config_class(**config)))


def disturbed(model):
    """The model, as if its trainable parameters had been trained."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def output_of(model, inputs=_TEXT):
    dtype = next(model.parameters()).dtype
    with torch.no_grad():
        return model(**{name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()})[0]


def tensors_in(folder, pattern="*.safetensors"):
    return {key: tensor for file in sorted(folder.glob(pattern)) for key, tensor in load_file(file).items()}


def json_in(path):
    """With lists of names sorted, since PEFT writes sets in any order."""

    def sort_names(fields):
        return {name: sorted(each, key=repr) if isinstance(each, list) else each for name, each in fields.items()}

    return json.loads(path.read_text(), object_hook=sort_names)


def names_in(folder):
    """The files of a folder, without the model card that PEFT writes."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "README.md"]
    return sorted(str(path.relative_to(folder)) for path in files)


def assert_same_folder(found, expected):
    """The same files, with the same tensors and settings."""
    assert names_in(found) == names_in(expected)
    for name in names_in(expected):
        if name.endswith(".safetensors"):
            assert_same_items(load_file(found / name), load_file(expected / name))
        elif name.endswith(".json"):
            assert json_in(found / name) == json_in(expected / name), name
        else:
            assert (found / name).read_bytes() == (expected / name).read_bytes(), name
