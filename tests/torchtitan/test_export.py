"""`merge` writes what torchtitan's own key mapping makes of the whole model."""

import importlib
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import LoRATransform, apply_transforms

import streamckpt
from streamckpt.integrations.torchtitan.export import describe_model
from tests.support.compare import assert_same_items
from tests.torchtitan import recipes
from tests.torchtitan.jobs import ours, train


def weights_of(outcome):
    return {key.removeprefix("model."): item for key, item in outcome.final.items() if key.startswith("model.")}


def key_mapping_of(config):
    return config._owner.state_dict_adapter_cls(config, None)


def hub_config(model):
    sizes = {
        "vocab_size": recipes.VOCABULARY,
        "hidden_size": recipes.DIM,
        "num_hidden_layers": recipes.LAYERS,
        "num_attention_heads": recipes.HEADS,
        "num_key_value_heads": recipes.KV_HEADS,
        "intermediate_size": recipes.HIDDEN,
    }
    if model == "mixture":
        experts = {"num_experts": recipes.EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": recipes.HIDDEN}
        return transformers.Qwen3MoeConfig(**sizes, **experts)
    return transformers.LlamaConfig(**sizes, tie_word_embeddings=model == "tied")


@pytest.mark.parametrize(
    ("model", "size", "layout"),
    [
        ("llama", 4, {"tp": 2, "pp": 2, "schedule": "Interleaved1F1B"}),
        ("tied", 3, {}),
        ("mixture", 4, {"ep": 2, "pp": 2}),
    ],
)
def test_any_step_of_a_job_opens_in_transformers(assets, tmp_path, model, size, layout):
    assets = shutil.copytree(assets, tmp_path / "assets")
    config = hub_config(model).to_dict() | {"quantization_config": {"quant_method": "fp8"}}
    (assets / "config.json").write_text(json.dumps(config))
    weights = weights_of(train(size, assets, tmp_path, ours(), model=model, steps=2, ema=True, **layout))

    streamckpt.merge(tmp_path / "checkpoint", tmp_path / "export", format="huggingface")

    expected = key_mapping_of(recipes.MODELS[model](ParallelismConfig())).to_hf(weights)
    assert_same_items(load_file(tmp_path / "export/model.safetensors"), expected)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values()), report
    assert transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "export").encode("w1 w2") == [3, 4]

    streamckpt.merge(tmp_path / "checkpoint", tmp_path / "own")
    assert not (tmp_path / "own/config.json").exists()  # With it, transformers would leave all weights random.
    own = load_file(tmp_path / "own/model.safetensors")
    assert_same_items(own, {key: weights[key] for key in weights if (key, model) != ("lm_head.weight", "tied")})


def save_described(config, run):
    with torch.device("meta"):
        model = config.build()
    model.to_empty(device="cpu")
    if getattr(config, "enable_weight_tying", False):  # `to_empty` has undone it.
        model.tok_embeddings.weight = model.lm_head.weight
    for tensor in model.state_dict().values():
        tensor.random_(1 << 20)
    describe_model([model], key_mapping_of(config))
    streamckpt.save(run, {"model": model}, compression="none")
    return model


@pytest.mark.parametrize(
    ("family", "flavor"),
    [
        ("deepseek_v3", "debugmodel"),
        ("deepseek_v4", "debugmodel"),
        ("flux", "flux-debug"),
        ("gpt_oss", "debugmodel"),
        ("kimi_k2_7", "debugmodel"),
        ("kimi_k3", "debugmodel"),
        ("muse_glimmer", "debugmodel_mm"),
        ("muse_spark", "debugmodel_mm"),
        ("qwen3", "debugmodel"),
        ("qwen3_5", "debugmodel_moe"),
    ],
)
def test_each_family_gets_its_own_mappings_tensors(run, tmp_path, family, flavor):
    flavors = importlib.import_module(f"torchtitan.models.{family}.flavors")
    length = {} if family == "flux" else {"seq_len": 128}
    config = flavors.build_model_config(flavor, parallelism=ParallelismConfig(), **length)
    model = save_described(config, run)

    with pytest.warns(streamckpt.CheckpointWarning, match="no config.json"):
        streamckpt.merge(run, tmp_path / "export", format="huggingface")

    exported = load_file(tmp_path / "export/model.safetensors")
    expected = key_mapping_of(config).to_hf(model.state_dict())
    assert exported.keys() == expected.keys()
    for key, tensor in exported.items():
        is_routing_table = key.endswith("tid2eid")  # torchtitan makes floats of it. It stays as it is.
        assert torch.equal(tensor, expected[key].long() if is_routing_table else expected[key]), key
    shutil.rmtree(tmp_path)  # Each is some hundred megabytes.


def test_weights_that_the_mapping_would_lose_are_named(assets, run, tmp_path):
    recipe = apply_transforms(recipes.recipe(assets), [LoRATransform(rank=2, alpha=4.0, target_modules=["wo"])])
    model = save_described(recipe.model, run)

    with pytest.raises(streamckpt.UnsupportedValueError, match="no place for layers.0.attention.wo.lora"):
        streamckpt.merge(run, tmp_path / "export", format="huggingface")
    streamckpt.merge(run, tmp_path / "export")
    assert_same_items(load_file(tmp_path / "export/model.safetensors"), model.state_dict())
