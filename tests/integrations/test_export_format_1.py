"""Exports of the Hugging Face models that the first release has saved, which recorded less about them."""

import subprocess
import sys

import peft
import pytest
from transformers import AutoModelForCausalLM

import streamckpt
from bench import earlier
from streamckpt import CheckpointWarning
from tests.support.compare import assert_same, assert_same_items, files_of
from tests.support.pretrained import output_of, tensors_in, tiny

SAVE = """
import peft, streamckpt, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("base")
streamckpt.save("experts", {"model": model})
streamckpt.merge("experts", "experts by the release")
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
model.save_pretrained("own adapter")
streamckpt.save("whole", {"model": model})
streamckpt.merge("whole", "whole by the release")
streamckpt.save("adapter", {"model": model}, trainable_only=True)
streamckpt.merge("adapter", "adapter by the release")
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tree = tmp_path_factory.mktemp("release")
    folder = tmp_path_factory.mktemp("saved")
    earlier.check_out(earlier.FIRST_RELEASE, tree)
    tiny("mixtral").save_pretrained(folder / "base")
    subprocess.run([sys.executable, "-c", SAVE], cwd=folder, env=earlier.environment_of(tree), check=True)
    return folder


@pytest.mark.parametrize("run", ["experts", "adapter"])
def test_the_default_export_is_the_releases_own(run, saved, tmp_path):
    streamckpt.merge(saved / run, tmp_path)
    assert files_of(tmp_path) == files_of(saved / f"{run} by the release")


def test_the_hubs_keys_are_not_known_and_the_folder_opens(saved, tmp_path):
    with pytest.warns(CheckpointWarning, match="does not record the hub's keys"):
        streamckpt.merge(saved / "experts", tmp_path, format="huggingface")
    assert_same(output_of(AutoModelForCausalLM.from_pretrained(tmp_path)), output_of(tiny("mixtral")))


def test_a_whole_peft_model_keeps_its_file_and_gains_its_adapter(saved, tmp_path):
    with pytest.warns(CheckpointWarning, match="whether tokens were added"):
        streamckpt.merge(saved / "whole", tmp_path)
    assert files_of(tmp_path).items() > files_of(saved / "whole by the release").items()
    assert_same_items(tensors_in(tmp_path, "adapter_model.safetensors"), tensors_in(saved / "own adapter"))
    found, expected = (peft.PeftModel.from_pretrained(tiny("mixtral"), at) for at in (tmp_path, saved / "own adapter"))
    assert_same(output_of(found), output_of(expected))
