"""What a checkpoint records of a torchtitan model, so that `merge` can write it for Hugging Face."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from streamckpt.base.text import first_line, list_some
from streamckpt.format.pretrained import CONFIG_FILE, GENERATION_CONFIG_FILE, SMALL_FILE, HubLayout
from streamckpt.state.adapters import torchtitan
from streamckpt.state.adapters.huggingface.hub_layout import trace_layout
from streamckpt.state.adapters.module import PretrainedConfigs

_MODEL_CARD = "README.md"  # It is about the model that the assets came with.


def describe_model(parts: list[nn.Module], key_mapping: Any) -> None:
    """Has each save record what `key_mapping`, the model's state dict adapter, does to the weights of `parts`."""
    try:
        description = _describe(parts, key_mapping)
    except Exception as error:  # That is no reason to go without checkpoints.
        description = PretrainedConfigs(
            hub_layout=HubLayout(is_required=True),
            export_problem=f"torchtitan's key mapping raised {type(error).__name__}: {first_line(error):.200}",
        )
    for part in parts:
        torchtitan.descriptions[part] = description


def _describe(parts: list[nn.Module], key_mapping: Any) -> PretrainedConfigs:
    weights = {key: item for part in parts for key, item in part.state_dict(keep_vars=True).items()}
    shapes = {key: tuple(item.shape) for key, item in weights.items() if isinstance(item, torch.Tensor)}
    layout = trace_layout(key_mapping.to_hf, shapes)
    lost = _lost_parameters(weights, set(layout.dropped))
    return PretrainedConfigs(
        config=_read_config(key_mapping.hf_assets_path, CONFIG_FILE),
        generation_config=_read_config(key_mapping.hf_assets_path, GENERATION_CONFIG_FILE),
        hub_layout=replace(layout, is_required=True),
        export_problem=f"torchtitan's key mapping has no place for {list_some(lost)}" if lost else None,
    )


def _lost_parameters(weights: dict[str, Any], dropped: set[str]) -> list[str]:
    """The parameters that an export would have under none of their names, as those of an added adapter."""
    exported = {id(item) for key, item in weights.items() if key not in dropped}
    return [key for key, item in weights.items() if isinstance(item, nn.Parameter) and id(item) not in exported]


def _read_config(assets: str | None, name: str) -> str | None:
    if not assets or not Path(assets, name).is_file():
        return None
    config = json.loads(Path(assets, name).read_bytes())
    config.pop("quantization_config", None)  # That is about the weights that the assets came with.
    return json.dumps(config)


class TokenizerFiles:
    """The tokenizer among torchtitan's Hugging Face assets, in the form that `attach=` takes.

    Attributes:
        paths: Its files.
    """

    def __init__(self, assets: str | None) -> None:
        files = sorted(filter(Path.is_file, Path(assets).glob("*"))) if assets else []
        self.paths = [path for path in files if SMALL_FILE.fullmatch(path.name) and path.name != _MODEL_CARD]

    def save_pretrained(self, folder: str) -> None:
        for path in self.paths:
            shutil.copyfile(path, Path(folder, path.name))
