"""An export of a transformers model, against the folder that the model's own `save_pretrained` writes."""

import json
import logging
import os
import sys
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from schedulefree import AdamWScheduleFree
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers.core_model_loading import ConversionOps, WeightConverter

import streamckpt
from streamckpt import CheckpointWarning, UsageError
from tests.support.compare import assert_same, assert_same_items, files_of
from tests.support.pretrained import (
    FAMILIES,
    TOKENS,
    assert_same_folder,
    disturbed,
    names_in,
    output_of,
    tensors_in,
    tiny,
)
from tests.support.ranks import passes_on_ranks, run_script

FORMATS = ["safetensors", "huggingface"]


@pytest.fixture
def own(tmp_path):
    return tmp_path / "own"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_exports_what_save_pretrained_writes(family, run, own, out, tmp_path):
    model = tiny(family)
    inputs = FAMILIES[family].inputs
    streamckpt.save(run, {"model": model})
    model.save_pretrained(own)

    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)

    streamckpt.merge(run, tmp_path / "own keys")
    assert tensors_in(tmp_path / "own keys").keys() <= model.state_dict().keys()
    loaded = type(model).from_pretrained(tmp_path / "own keys")
    assert_same(output_of(loaded, inputs), output_of(type(model).from_pretrained(own), inputs))


@pytest.mark.parametrize("family", ["t5", "gpt_oss", "deepseek_v3", "llava"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_a_cast_keeps_in_float32_what_from_pretrained_does(family, dtype, format, run, own, out):
    model = tiny(family)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_()
    model.save_pretrained(own)
    streamckpt.save(run, {"model": model})
    streamckpt.merge(run, out, dtype=dtype, format=format, max_shard_size="20kB")

    expected = type(model).from_pretrained(own, dtype=dtype)
    assert_same_items(type(model).from_pretrained(out).state_dict(), expected.state_dict())
    assert {tensor.dtype for tensor in tensors_in(out).values()} == {
        tensor.dtype for tensor in expected.state_dict().values()
    }


def test_what_stays_float32_does_so_with_its_optimizer_state(run, out):
    model = tiny("t5")
    optimizer = torch.optim.AdamW(model.parameters())
    model(**FAMILIES["t5"].inputs).logits.sum().backward()
    optimizer.step()
    streamckpt.save(run, {"model": model, "optim": optimizer})
    streamckpt.merge(run, out, dtype="float16", format="streamckpt")

    for name, parameter in model.named_parameters():
        if ".wo." not in name:
            parameter.data = parameter.data.half()
    resumed = torch.optim.AdamW(model.parameters())
    streamckpt.load(out, {"model": model, "optim": resumed})
    for parameter in model.parameters():
        assert_same(resumed.state[parameter]["exp_avg"], optimizer.state[parameter]["exp_avg"].to(parameter.dtype))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_vl_moe", "llava"])
def test_a_model_that_was_loaded_keeps_the_layout_that_it_was_loaded_from(family, run, own, out, tmp_path):
    first = tiny(family)
    first.save_pretrained(tmp_path / "base")
    model = type(first).from_pretrained(tmp_path / "base")
    streamckpt.save(run, {"model": model})
    model.save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)


def _saves_with_wrapped_parts(run):
    model = tiny("llava")
    mesh = init_device_mesh("cpu", (2,))
    model.model.vision_tower = torch.compile(fully_shard(model.model.vision_tower, mesh=mesh))
    model.model.language_model = checkpoint_wrapper(fully_shard(model.model.language_model, mesh=mesh))
    streamckpt.save(run, {"model": fully_shard(model, mesh=mesh)})


def test_a_multimodal_model_whose_parts_are_sharded_and_wrapped(run, own, out):
    passes_on_ranks(2, _saves_with_wrapped_parts, run)
    tiny("llava").save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)


def _saves_sharded(run, sharding):
    model = tiny("mixtral")
    layers = model.model.layers
    if sharding == "pipeline":
        layers[1 - dist.get_rank()] = nn.Identity()
    elif sharding == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    elif sharding == "zero3":
        import deepspeed

        os.environ.update(LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()), WORLD_SIZE="2")
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        model = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    else:
        mesh = init_device_mesh("cpu", (2,))
        for number, layer in enumerate(layers):
            layers[number] = fully_shard(checkpoint_wrapper(layer), mesh=mesh)
        model = torch.compile(fully_shard(model, mesh=mesh))
    streamckpt.save(run, {"model": model})


@pytest.mark.parametrize("sharding", ["fsdp2", "fsdp1", "zero3", "pipeline"])
def test_sharding_and_wrappers_leave_no_trace(sharding, run, own, out, tmp_path):
    passes_on_ranks(2, _saves_sharded, run, sharding)
    tiny("mixtral").save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)

    streamckpt.merge(run, tmp_path / "one rank", format="streamckpt", only="model")
    streamckpt.merge(tmp_path / "one rank", out, format="huggingface", overwrite=True)
    assert_same_folder(out, own)


def test_the_export_follows_a_model_that_changes_between_saves(mode, run, own, out):
    model = tiny("mixtral")
    with streamckpt.Checkpointer(run, {"model": model}) as ckpt:
        ckpt.save(1)
        model.model.layers.append(type(model.model.layers[0])(model.config, 1))
        for parameter in model.model.layers[2].parameters():
            nn.init.normal_(parameter)
        ckpt.save(2)
        model.config.num_hidden_layers = 3
        ckpt.save(3)
    model.save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)


def test_the_configs_dtype_follows_the_model(run, own, out):
    model = tiny("llama").bfloat16()
    streamckpt.save(run, {"model": model}, 1)
    model.model.float()
    streamckpt.save(run, {"model": model}, 2)
    model.save_pretrained(own)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)


def test_a_config_that_is_no_json_costs_no_checkpoint_and_is_named(run, out):
    model = tiny("llama")
    model.config.data = Path("data")
    streamckpt.save(run, {"model": model})
    with pytest.raises(streamckpt.UnsupportedValueError, match="PosixPath"):
        streamckpt.merge(run, out, format="huggingface")
    with pytest.warns(CheckpointWarning, match="PosixPath"):
        streamckpt.merge(run, out)
    assert_same_items(tensors_in(out), model.state_dict())


def test_the_record_of_the_experts_does_not_grow_with_their_number(tmp_path):
    sizes = []
    for experts in (10, 90):
        streamckpt.save(tmp_path / str(experts), {"model": tiny("mixtral", num_local_experts=experts)})
        sizes += [file.stat().st_size for file in (tmp_path / str(experts)).rglob("meta.json")]
    assert sizes[1] < sizes[0] + 100


def test_a_merge_imports_neither_transformers_nor_peft(run, own, out):
    model = tiny("qwen3_moe")
    streamckpt.save(run, {"model": model}, attach={"tokenizer": tokenizer()})
    model.save_pretrained(own)
    tokenizer().save_pretrained(own)
    script = """
        import sys
        sys.modules.update(transformers=None, peft=None, safetensors=None)
        import streamckpt
        streamckpt.merge(sys.argv[1], sys.argv[2], format="huggingface")
    """
    result = run_script(script, run, out)
    assert result.returncode == 0, result.stderr
    assert_same_folder(out, own)


class Computing(ConversionOps):
    def convert(self, input_dict, source_patterns, target_patterns, **kwargs):
        (tensor,) = next(iter(input_dict.values()))
        return {target_patterns[0]: self.apply(tensor)}

    @property
    def reverse_op(self):
        return self


@pytest.mark.parametrize("apply", [lambda tensor: tensor * 2, lambda tensor: tensor.mul_(2), torch.Tensor.half])
def test_a_conversion_that_computes_values_leaves_the_models_own_keys_and_says_so(apply, run, out):
    model = tiny("llama")
    operation = type("Operation", (Computing,), {"apply": staticmethod(apply)})
    model._weight_conversions = [WeightConverter("head.weight", "lm_head.weight", [operation()])]
    streamckpt.save(run, {"model": model})
    with pytest.warns(CheckpointWarning, match="does not record the hub's keys"):
        streamckpt.merge(run, out, format="huggingface")
    assert_same_items(tensors_in(out), model.state_dict())


def test_the_one_model_inside_a_module_is_found(run, own, out):
    model = tiny("mixtral")
    model.save_pretrained(own)
    streamckpt.save(run, {"task": nn.ModuleDict({"net": model})}, 1)
    streamckpt.merge(run, out, format="huggingface")
    assert_same_folder(out, own)

    streamckpt.save(run, {"task": nn.ModuleDict({"net": model, "probe": nn.Linear(1, 1)})}, 2)
    with pytest.warns(CheckpointWarning, match="lacks: task.probe.weight"):
        streamckpt.merge(run, out, format="huggingface", overwrite=True)

    streamckpt.save(run, {"task": nn.ModuleDict({"teacher": tiny("llama"), "net": model})}, 3)
    with pytest.raises(UsageError, match="(?s)several.*only='task.teacher'"):
        streamckpt.merge(run, out, format="huggingface", overwrite=True)
    streamckpt.merge(run, out, format="huggingface", overwrite=True, only="task.net")
    assert_same_folder(out, own)


def test_a_schedule_free_optimizer_in_training_mode_gets_a_warning(run, out):
    model = tiny("llama")
    optimizer = AdamWScheduleFree(model.parameters())
    optimizer.train()
    for _ in range(3):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    streamckpt.save(run, {"model": model, "optim": optimizer}, 1)
    with pytest.warns(CheckpointWarning, match="schedule-free"):
        streamckpt.merge(run, out)

    restored = {"model": tiny("llama", seed=1)}
    restored["optim"] = AdamWScheduleFree(restored["model"].parameters())
    streamckpt.load(run, restored)
    restored["optim"].eval()
    streamckpt.save(run, restored, 2)
    streamckpt.merge(run, out, overwrite=True)
    optimizer.eval()
    assert_same_items(tensors_in(out), model.state_dict())


def test_a_plain_module_and_a_quantized_model_are_refused(run, out):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    streamckpt.save(run, {"model": nn.Linear(1, 1)}, 1)
    with pytest.raises(UsageError, match="no model of transformers"):
        streamckpt.merge(run, out, format="huggingface")

    model = tiny("llama")
    quantize_(model, Int8WeightOnlyConfig())
    streamckpt.save(run, {"model": model}, 2)
    with pytest.raises(streamckpt.UnsupportedValueError, match="(?s)quantized.*save_pretrained"):
        streamckpt.merge(run, out, format="huggingface")
    assert not out.exists()


# Tokenizers and code


def tokenizer(words="a b c", template=None):
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["?", *words.split()])}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="?", chat_template=template)


@pytest.mark.parametrize("format", FORMATS)
def test_a_processor_is_written_with_its_subfolders(format, disk_or_s3, own, out):
    model = tiny("gpt2")
    templates = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer(template=templates))
    model.save_pretrained(own)
    processor.save_pretrained(own)
    assert any("/" in name for name in names_in(own))

    streamckpt.save(disk_or_s3, {"model": model}, attach={"processor": processor, "config": {"vocab.json": b"no file"}})
    streamckpt.merge(disk_or_s3, out, format=format, dtype="float16")
    for name in names_in(own):
        (out / name).write_text("earlier")
    streamckpt.merge(disk_or_s3, out, format=format, overwrite=True)
    assert_same_folder(out, own)


def test_a_folder_with_subfolders_is_replaced_on_s3(run, s3_run, own, out):
    model = tiny("mixtral")
    templates = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    for step, last in enumerate((templates | {"gone": "{{ 1 }}"}, templates)):
        streamckpt.save(run, {"model": disturbed(model)}, step, attach={"tokenizer": tokenizer(template=last)})
        streamckpt.merge(run, s3_run, format="huggingface", overwrite=True)
    model.save_pretrained(own)
    tokenizer(template=templates).save_pretrained(own)
    filesystem, path = fsspec.url_to_fs(s3_run, skip_instance_cache=True)
    filesystem.get(f"{path}/", f"{out}/", recursive=True)
    assert_same_folder(out, own)


def test_a_second_tokenizer_gets_a_folder(run, out):
    attached = {"target": tokenizer("x y"), "tokenizer": tokenizer("a b")}
    streamckpt.save(run, {"model": tiny("t5")}, attach=attached)
    streamckpt.merge(run, out)
    assert transformers.PreTrainedTokenizerFast.from_pretrained(out)("b y").input_ids == [2, 0]
    assert transformers.PreTrainedTokenizerFast.from_pretrained(out / "target")("b y").input_ids == [0, 2]


def test_a_tokenizer_that_is_in_the_output_is_replaced_only_on_request_and_then_wholly(run, own, out, tmp_path):
    model = tiny("gpt2")
    model.save_pretrained(own)
    tokenizer().save_pretrained(own)
    streamckpt.save(run, {"model": model}, attach={"tokenizer": tokenizer()})

    tokenizer().save_pretrained(tmp_path / "same")
    streamckpt.merge(run, tmp_path / "same")
    assert_same_folder(tmp_path / "same", own)

    tokenizer("other", template={"default": "{{ messages }}", "tools": "{{ tools }}"}).save_pretrained(out)
    users = files_of(out)
    with pytest.warns(CheckpointWarning, match="another tokenizer.json"):
        streamckpt.merge(run, out)
    assert files_of(out).items() > users.items()
    streamckpt.merge(run, out, overwrite=True)
    assert_same_folder(out, own)


def test_an_earlier_processor_does_not_outlast_its_replacement(run, out):
    for step, rate in enumerate((8000, 16000)):
        extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=rate)
        attached = extractor if step else transformers.Wav2Vec2Processor(extractor, tokenizer())
        streamckpt.save(run, {"model": tiny("gpt2")}, step, attach={"processor": attached})
        streamckpt.merge(run, out, overwrite=True)
        assert transformers.Wav2Vec2FeatureExtractor.from_pretrained(out).sampling_rate == rate


OWN_CODE = {
    "pebble_config.py": """
import transformers
class PebbleConfig(transformers.PretrainedConfig):
    model_type = "pebble"
""",
    "pebble_layers.py": "import torch\ndef layer():  # Größe 3\n    return torch.nn.Linear(3, 3)\n",
    "pebble.py": """
import transformers
from .pebble_config import PebbleConfig
from .pebble_layers import layer
class Pebble(transformers.PreTrainedModel):
    config_class = PebbleConfig
    def __init__(self, config):
        super().__init__(config)
        self.layer = layer()
        self.post_init()
""",
}


@pytest.fixture
def pebble(tmp_path, monkeypatch):
    """A model from a folder that has its code."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    base = tmp_path / "base"
    base.mkdir()
    classes = {"AutoConfig": "pebble_config.PebbleConfig", "AutoModel": "pebble.Pebble"}
    for name, text in (OWN_CODE | {"config.json": json.dumps({"model_type": "pebble", "auto_map": classes})}).items():
        (base / name).write_text(text)
    save_file({"layer.weight": torch.randn(3, 3), "layer.bias": torch.randn(3)}, base / "model.safetensors")
    yield transformers.AutoModel.from_pretrained(base, trust_remote_code=True)
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.mark.parametrize("format", FORMATS)
def test_a_models_own_code_is_written_and_listed(format, pebble, run, own, out, call, caplog):
    streamckpt.save(run, {"model": pebble})
    pebble.save_pretrained(own)
    with caplog.at_level(logging.WARNING, "streamckpt"):
        streamckpt.merge(run, out, format=format)
    assert "would run: pebble.py, pebble_config.py, pebble_layers.py" in caplog.text
    assert_same_folder(out, own)
    loaded = transformers.AutoModel.from_pretrained(out, trust_remote_code=True)
    assert_same_items(loaded.state_dict(), pebble.state_dict())
    assert call("merge", run, out, "--format", format, "--overwrite", "--json").json["code"] == sorted(OWN_CODE)


class Files:
    def __init__(self, files):
        self.files = files

    def save_pretrained(self, folder):
        for name, text in self.files.items():
            Path(folder, name).write_text(text)


def test_attached_code_is_written_only_where_an_auto_map_needs_it_and_no_attachment_replaces_the_model(run, own, out):
    model = tiny("gpt2")
    model.save_pretrained(own)
    needed = {
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["org/name--words.Words", None]}}),
        "words.py": "from .letters import split",
        "letters.py": "from .words import Words",
    }
    attached = {"tokenizer": Files(needed | {"conftest.py": ""}), "other": Files({"config.json": "{}"})}
    streamckpt.save(run, {"model": model}, attach=attached)
    streamckpt.merge(run, out)
    assert names_in(out) == sorted([*names_in(own), *needed, "other/config.json"])
    assert_same(output_of(type(model).from_pretrained(out)), output_of(model))
