"""An export of a PEFT model, against the folder that its own `save_pretrained` writes."""

import socket

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import streamckpt
from streamckpt import CheckpointWarning
from tests.support.compare import assert_same, assert_same_items, files_of
from tests.support.pretrained import (
    TOKENS,
    assert_same_folder,
    disturbed,
    json_in,
    names_in,
    output_of,
    tensors_in,
    tiny,
)
from tests.support.ranks import passes_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LAYERS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
ADDED_TOKENS = {"input_ids": TOKENS + 21}

# What a method needs beside `LAYERS` to fit a tiny model.
SMALL = {
    "ADALORA": {"total_step": 10, "init_r": 4, "target_r": 2},
    "ADAMSS": {"r": 4, "num_subspaces": 2, "subspace_rank": 1},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 4},
    "FOURIERFT": {"n_frequency": 10},
    "GRALORA": {"r": 4},
    "IA3": {"feedforward_modules": []},
    "LILY": {"r": 2},
    "MISS": {"r": 4},
    "OFT": {"oft_block_size": 4},
    "PACA": {"r": 4},
    "PSOFT": {"r": 4},
    "RANDLORA": {"r": 4},
    "ROAD": {"group_size": 4},
    "SHIRA": {"r": 2},
    "VBLORA": {"vector_length": 4, "num_vectors": 5},
    "WAVEFT": {"n_frequency": 10},
}
# The whole settings of the methods that adapt no linear layers.
OTHER = {
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "task_type": "CAUSAL_LM"},
    "CARTRIDGE": PROMPT,
    "CPT": {
        "task_type": "CAUSAL_LM",
        "cpt_token_ids": [3, 4, 5, 6, 7, 8],
        "cpt_mask": [1] * 6,
        "cpt_tokens_type_mask": [0, 1, 2, 3, 4, 5],
        "opt_projection_epsilon": 9.0,
    },
    "LN_TUNING": {},
    "MULTITASK_PROMPT_TUNING": PROMPT | {"num_tasks": 2},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "P_TUNING": PROMPT | {"encoder_hidden_size": 8},
    "SHADOW": {},
    "TRAINABLE_TOKENS": {"token_indices": [3, 4]},
}
VARIANTS = {
    "DoRA": ("LORA", LAYERS | {"use_dora": True}),
    "biases": ("LORA", LAYERS | {"bias": "all"}),
    "PiSSA": ("LORA", LAYERS | {"init_lora_weights": "pissa", "r": 2}),
    "replicated layers": ("LORA", LAYERS | {"layer_replication": [[0, 1], [0, 2]]}),
    "embeddings": ("LORA", {"target_modules": ["embed_tokens", "lm_head"]}),
    "modules to save": ("LORA", LAYERS | {"modules_to_save": ["lm_head", "norm"]}),
    "trainable tokens": ("LORA", LAYERS | {"trainable_token_indices": [3, 4]}),
    "VeRA without projections": ("VERA", LAYERS | {"save_projection": False}),
    "VB-LoRA's top logits": ("VBLORA", LAYERS | SMALL["VBLORA"] | {"save_only_topk_weights": True}),
    "projected prefix": ("PREFIX_TUNING", PROMPT | {"prefix_projection": True, "encoder_hidden_size": 8}),
    "LSTM": ("P_TUNING", OTHER["P_TUNING"] | {"encoder_reparameterization_type": "LSTM"}),
}
METHODS = VARIANTS | {
    kind.value: (kind.value, OTHER.get(kind.value, LAYERS | SMALL.get(kind.value, {})))
    for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING
    if kind != "XLORA"  # It is made of other adapters, and has a test of its own.
}


@pytest.fixture(scope="module")
def base_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny("llama", attention_bias=True).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def own(tmp_path):
    return tmp_path / "own"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def base(folder, vocabulary=None, seed=0):
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(seed)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def config_of(method):
    kind, settings = METHODS[method]
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](**settings)


def adapted(model, method="LORA"):
    return disturbed(peft.get_peft_model(model, config_of(method)))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_exports_what_save_pretrained_writes(method, base_folder, own, tmp_path):
    model = adapted(base(base_folder), method)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    streamckpt.save(tmp_path / "whole", {"model": model})
    streamckpt.save(tmp_path / "trainable", {"model": model}, trainable_only=True)
    assert_same_items(model.state_dict(), before)
    model.save_pretrained(own)

    for run, format in [("whole", "huggingface"), ("trainable", "huggingface"), ("trainable", "safetensors")]:
        streamckpt.merge(tmp_path / run, tmp_path / f"{run}-{format}", format=format)
        assert_same_folder(tmp_path / f"{run}-{format}", own)


def test_adalora_after_pruning(base_folder, run, own, out):
    model = adapted(base(base_folder), "ADALORA")
    for step in range(10):
        model(TOKENS, labels=TOKENS).loss.backward()
        model.base_model.update_and_allocate(step)
    model.base_model.update_and_allocate(10)
    streamckpt.save(run, {"model": model}, trainable_only=True)
    model.save_pretrained(own)
    assert sum(tensor.shape[0] for key, tensor in tensors_in(own).items() if key.endswith("lora_E")) == 8
    streamckpt.merge(run, out)
    assert_same_folder(out, own)


def test_xlora(base_folder, run, own, out, tmp_path):
    experts = {str(number): str(tmp_path / str(number)) for number in range(2)}
    for seed, folder in enumerate(experts.values()):
        adapted(base(base_folder, seed=seed)).save_pretrained(folder)
    model = base(base_folder)
    model.config.use_cache = False
    model = disturbed(
        peft.get_peft_model(model, peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=16, adapters=experts))
    )
    streamckpt.save(run, {"model": model}, trainable_only=True)
    model.save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)


@pytest.mark.parametrize("family", ["bert", "t5", "qwen3_moe"])
@pytest.mark.parametrize("method", ["LORA", "P_TUNING"])
def test_other_kinds_of_model(family, method, run, own, out):
    model = tiny(family)
    if family == "bert":
        model = transformers.BertForSequenceClassification(model.config)
    task = {"bert": "SEQ_CLS", "t5": "SEQ_2_SEQ_LM", "qwen3_moe": "CAUSAL_LM"}[family]
    settings = OTHER.get(method, {"target_modules": "all-linear"}) | {"task_type": task}
    model = disturbed(peft.get_peft_model(model, peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](**settings)))
    streamckpt.save(run, {"model": model}, trainable_only=True)
    model.save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)


def test_several_adapters_get_their_folders_and_safetensors_takes_the_active_one(base_folder, run, own, out, tmp_path):
    model = adapted(base(base_folder))
    model.add_adapter("second", config_of("DoRA"))
    model.set_adapter("second")
    streamckpt.save(run, {"model": disturbed(model)}, trainable_only=True)
    model.save_pretrained(own)
    for overwrite in (False, True):
        streamckpt.merge(run, out, format="huggingface", overwrite=overwrite)
        assert_same_folder(out, own)
    streamckpt.merge(run, tmp_path / "active")
    assert_same_folder(tmp_path / "active", own / "second")


def test_a_model_saved_whole_keeps_all_its_weights_in_safetensors_and_opens(base_folder, run, out):
    model = adapted(base(base_folder))
    streamckpt.save(run, {"model": model})
    streamckpt.merge(run, out)
    assert_same_items(tensors_in(out, "model.safetensors"), model.state_dict())
    assert_same(output_of(peft.PeftModel.from_pretrained(base(base_folder), out)), output_of(model))
    assert_same(output_of(AutoModelForCausalLM.from_pretrained(out)), output_of(model))


def with_own_adapter(model, method="LORA"):
    model.add_adapter(config_of(method))
    return disturbed(model)


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("method", ["LORA", "modules to save", "IA3"])
def test_an_adapter_that_transformers_has_added(method, trainable_only, base_folder, run, own, out, tmp_path):
    model = with_own_adapter(base(base_folder), method)
    streamckpt.save(run, {"model": model}, trainable_only=trainable_only)
    model.save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)
    streamckpt.merge(run, tmp_path / "default")
    assert_same(output_of(AutoModelForCausalLM.from_pretrained(tmp_path / "default")), output_of(model))


@pytest.mark.parametrize("make", [adapted, with_own_adapter])
@pytest.mark.parametrize("is_tied", [False, True])
def test_added_tokens_are_resumed_and_exported_without_the_base(make, is_tied, run, own, out, tmp_path):
    folder = str(tmp_path / "base")
    tiny("llama", tie_word_embeddings=is_tied).save_pretrained(folder)
    model = make(base(folder, 36))
    streamckpt.save(run, {"model": model}, trainable_only=True)
    model.save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)
    loaded = peft.PeftModel.from_pretrained(base(folder, 36, seed=1), out)
    assert_same(output_of(loaded, ADDED_TOKENS), output_of(model, ADDED_TOKENS))

    resumed = make(base(folder, 36, seed=2))
    streamckpt.load(run, {"model": resumed})
    assert_same(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("make", [adapted, with_own_adapter])
@pytest.mark.parametrize("method", ["LORA", "modules to save", "trainable tokens", "embeddings"])
@pytest.mark.parametrize("format", ["safetensors", "huggingface"])
def test_added_tokens_come_with_the_base_that_fits_them(make, method, format, base_folder, run, out):
    """transformers refuses PEFT's own folder here, since its base has the old vocabulary."""
    model = make(base(base_folder, 36), method)
    expected = output_of(model, ADDED_TOKENS)
    streamckpt.save(run, {"model": model})
    streamckpt.merge(run, out, format=format, max_shard_size="10kB")
    assert_same(output_of(AutoModelForCausalLM.from_pretrained(out), ADDED_TOKENS), expected)
    loaded = peft.PeftModel.from_pretrained(base(base_folder, 36, seed=1), out)
    assert_same(output_of(loaded, ADDED_TOKENS), expected)


@pytest.mark.parametrize("method", [*METHODS, "merged"])
def test_a_resized_base_is_written_as_it_was_before_the_adapter_or_not_at_all(method, base_folder, run, own, out):
    model = adapted(base(base_folder, 36), method.replace("merged", "LORA"))
    if method == "merged":
        streamckpt.save(run, {"model": model}, 0)
        model.merge_adapter()
    streamckpt.save(run, {"model": model}, 1)
    streamckpt.merge(run, out, format="huggingface")
    changes_its_base = method in ("merged", "PiSSA", "replicated layers", "ADAPTION_PROMPT")
    if changes_its_base or model.active_peft_config.is_prompt_learning:
        model.save_pretrained(own)
        assert_same_folder(out, own)
    else:
        expected = base(base_folder, 36).state_dict()
        if method == "biases":  # These are trained, and are in the adapter too.
            expected |= {key: each for key, each in peft.get_base_model_state_dict(model).items() if "bias" in key}
        assert_same_items(tensors_in(out, "model.safetensors"), expected)


def test_a_resized_base_has_the_hubs_keys(run, own, out, tmp_path):
    folder = str(tmp_path / "base")
    tiny("mixtral").save_pretrained(folder)
    base(folder, 36).save_pretrained(own)
    streamckpt.save(run, {"model": adapted(base(folder, 36))})
    streamckpt.merge(run, out, format="huggingface")
    assert_same_items(tensors_in(out, "model.safetensors"), tensors_in(own))


@pytest.mark.parametrize(
    ("make", "method"), [(adapted, "modules to save"), (adapted, "SHIRA"), (with_own_adapter, "LORA")]
)
@pytest.mark.parametrize("part", ["layers", "backbone"])
def test_compiled_parts_leave_no_trace(make, method, part, base_folder, run, own, out):
    make(base(base_folder, 36), method).save_pretrained(own)
    model = make(base(base_folder, 36), method)
    inner = model.get_base_model() if make is adapted else model
    if part == "layers":
        inner.model.layers = torch.nn.ModuleList(map(torch.compile, inner.model.layers))
    else:
        inner.model = torch.compile(inner.model)
    streamckpt.save(run, {"model": model}, trainable_only=True)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)


@pytest.mark.parametrize("case", ["mixed", "inner model", "two active"])
def test_what_from_pretrained_would_load_wrongly_is_refused_or_warned_of(case, base_folder, run, out):
    if case == "two active":
        model = with_own_adapter(base(base_folder))
        model.add_adapter(config_of("LORA"), "second")
        model.set_adapter(["default", "second"])
    else:
        model = peft.get_peft_model(base(base_folder), config_of("LORA"), mixed=case == "mixed")
    only = "model" if case == "two active" else "model.base_model.model"
    streamckpt.save(run, {"model": model})
    with pytest.raises(streamckpt.UnsupportedValueError, match="cannot be exported for from_pretrained"):
        streamckpt.merge(run, out, format="huggingface", only=None if case == "mixed" else only)
    with pytest.warns(CheckpointWarning, match="cannot be exported for from_pretrained"):
        streamckpt.merge(run, out, only=only)


def test_settings_from_a_sweep_may_be_numpys(base_folder, run, out):
    model = peft.get_peft_model(base(base_folder), peft.LoraConfig(**LAYERS, lora_alpha=np.int64(16)))
    streamckpt.save(run, {"model": disturbed(model)})
    streamckpt.merge(run, out, format="huggingface")
    assert_same(output_of(AutoModelForCausalLM.from_pretrained(out)), output_of(model))


def test_the_folder_of_the_base_is_no_output(run, out):
    tiny("llama").save_pretrained(out)
    before = files_of(out)
    streamckpt.save(run, {"model": adapted(base(str(out)))})
    with pytest.raises(streamckpt.UsageError, match="has the base model"):
        streamckpt.merge(run, out, overwrite=True)
    assert files_of(out) == before


def test_an_adapter_replaces_a_model_in_the_output(base_folder, run, own, out):
    streamckpt.save(run, {"model": base(base_folder)}, 1)
    streamckpt.merge(run, out)
    model = with_own_adapter(base(base_folder))
    streamckpt.save(run, {"model": model}, 2)
    model.save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface", overwrite=True)
    assert_same_folder(out, own)


def test_what_was_trained_outside_the_adapter_is_named(base_folder, run, out):
    model = adapted(base(base_folder))
    model.lm_head.requires_grad_(True)
    streamckpt.save(run, {"model": model})
    with pytest.warns(CheckpointWarning, match="outside the adapter: base_model.model.lm_head.weight"):
        streamckpt.merge(run, out, format="huggingface")


def test_a_save_asks_no_hub_and_keeps_the_embeddings_of_a_base_that_it_cannot_see(base_folder, run, out, monkeypatch):
    model = adapted(base(base_folder))
    model.peft_config["default"].base_model_name_or_path = "nobody/nothing"
    lookups = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: lookups.append(arguments))
    streamckpt.save(run, {"model": model}, trainable_only=True)
    streamckpt.merge(run, out)
    assert not lookups
    assert "base_model.model.model.embed_tokens.weight" in tensors_in(out)
    assert json_in(out / "adapter_config.json")["base_model_name_or_path"] == "nobody/nothing"
    assert names_in(out) == ["adapter_config.json", "adapter_model.safetensors"]


def _saves_sharded(run, base_folder, method):
    model = adapted(base(base_folder, 36), method)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.get_base_model().model.layers:
        fully_shard(layer, mesh=mesh)
    with streamckpt.Checkpointer(run, {"model": fully_shard(model, mesh=mesh)}, trainable_only=True) as ckpt:
        for step in range(3):
            ckpt.save(step)


@pytest.mark.parametrize("method", ["modules to save", "LSTM", "SHIRA"])
def test_a_sharded_model(method, base_folder, run, own, out):
    passes_on_ranks(2, _saves_sharded, run, base_folder, method)
    adapted(base(base_folder, 36), method).save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)
