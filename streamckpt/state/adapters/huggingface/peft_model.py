"""Describing the adapters of a PEFT model, or of a transformers model after `add_adapter`."""

from __future__ import annotations

import copy
import json
import sys
import warnings
from typing import Any

import torch

from streamckpt.format.pretrained import PROMPT_ENCODER, KeyPairs, PeftAdapter
from streamckpt.state.adapters.huggingface.probing import Disguised, attempt
from streamckpt.state.compat import huggingface_private

_PEFT_PREFIX = "base_model.model."  # What a PeftModel puts before the keys of the model in it.
_SHIRA_INDICES = "shira_indices"


def settings(model: Any) -> object:
    """All that `describe` depends on, beside the keys and shapes. It is only to be compared by its `repr`."""
    return attempt(lambda: _active_adapter(model)), getattr(model, "peft_config", None)


def describe(model: Any, keys: list[str], *, is_peft_model: bool) -> list[PeftAdapter]:
    """The model's adapters. The active one comes first."""
    active = _active_adapter(model)
    names = [active]
    if is_peft_model:  # transformers saves the active one alone.
        names += [name for name in model.peft_config if name != active and _is_in_state_dict(model, name)]

    adapters = []
    for name in names:
        config = model.peft_config[name].to_dict()
        file_keys = _keys_in_adapter_file(model, name, keys)
        if is_peft_model:
            config |= _fields_set_on_saving(model, model.peft_config[name])
        else:
            file_keys = tuple((key, _PEFT_PREFIX + file_key) for key, file_key in file_keys)
        text = json.dumps(config, default=sorted, sort_keys=True)  # Its sets become sorted lists.
        adapters.append(PeftAdapter(name, text, file_keys))
    return adapters


def resized_base_keys(model: Any, keys: list[str], *, is_peft_model: bool) -> KeyPairs:
    """The keys of the base model as (key, key without the adapters), if its vocabulary may have been resized."""
    config = model.peft_config[_active_adapter(model)]
    if config.is_prompt_learning or not _may_be_resized(model, config.base_model_name_or_path):
        return ()
    prefix = _PEFT_PREFIX if is_peft_model else ""
    # PEFT only passes the values on, so each can be its own key.
    state_dict = {key.removeprefix(prefix): key for key in keys if key.startswith(prefix)}
    base = Disguised(model.get_base_model() if is_peft_model else model, state_dict=lambda: state_dict)
    disguised = Disguised(model, base_model=Disguised(base, model=base), **huggingface_private.WITHOUT_PROMPT_LEARNING)
    return tuple((key, base_key) for base_key, key in sys.modules["peft"].get_base_model_state_dict(disguised).items())


def unlisted_tensors(model: Any) -> dict[str, torch.Tensor]:
    """The positions that SHiRA trains. They are in its file, but in no state dict."""
    configs = getattr(model, "peft_config", {})
    if not any(config.peft_type == "SHIRA" for config in configs.values()):
        return {}
    return {
        f"{name}.{_SHIRA_INDICES}.{adapter}": indices
        for name, module in model.named_modules()
        for adapter, indices in vars(module).get(_SHIRA_INDICES, {}).items()
    }


def _active_adapter(model: Any) -> str:
    active = model.active_adapters
    names = active() if callable(active) else active  # transformers has a method, and PEFT a property.
    preferred = getattr(model, "active_adapter", None)
    return str(preferred if isinstance(preferred, str) else names[0])


def _is_in_state_dict(model: Any, inactive_adapter: str) -> bool:
    """Adaption prompts take an inactive adapter's layers out of the model."""
    return bool(model.peft_config[inactive_adapter].peft_type != "ADAPTION_PROMPT")


def _fields_set_on_saving(model: Any, config: Any) -> dict[str, Any]:
    """What `PeftModel.save_pretrained` changes in a config."""
    base = model.get_base_model()
    fields: dict[str, Any] = {"inference_mode": True}
    if config.base_model_name_or_path is None:
        fields["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if config.task_type is None:
        fields["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return fields


def _keys_in_adapter_file(model: Any, adapter: str, keys: list[str]) -> KeyPairs:
    """The keys that PEFT would save for an adapter, as (key, key in the adapter's file).

    PEFT itself is asked. It gets a state dict of empty stand-ins, which are then recognized in its answer. Whatever it
    would compute from the weights is turned off, and left to the export.
    """
    config = copy.copy(model.peft_config[adapter])
    is_resized = _may_be_resized(model, config.base_model_name_or_path)
    config.base_model_name_or_path = None  # PEFT would ask the hub about it.
    config.save_only_topk_weights = False
    if config.peft_type == "ADALORA":
        config.rank_pattern = None

    prompt = torch.empty(0)
    disguised = Disguised(
        model,
        peft_config={**model.peft_config, adapter: config},
        prompt_encoder={adapter: _BlankPromptEncoder(prompt)},
        get_prompt_embedding_to_save=lambda name: prompt,
        **huggingface_private.WITHOUT_TENSOR_PARALLELISM,
    )
    stand_ins = {key: torch.empty(0) for key in keys}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # They are about a save that is not made.
        saved = sys.modules["peft"].get_peft_model_state_dict(
            disguised, dict(stand_ins), adapter, save_embedding_layers=is_resized or "auto"
        )

    key_by_id = {id(tensor): key for key, tensor in (stand_ins | unlisted_tensors(model)).items()}
    pairs = [(key_by_id[id(tensor)], file_key) for file_key, tensor in saved.items() if id(tensor) in key_by_id]
    encoder = f"{PROMPT_ENCODER}{adapter}."
    if config.is_prompt_learning:
        pairs += [(key, PROMPT_ENCODER + key.removeprefix(encoder)) for key in keys if key.startswith(encoder)]
    return tuple(pairs)


class _BlankPromptEncoder:
    """Gives the same tensor for each of the weights that PEFT takes straight from a prompt encoder."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.embedding = self
        self.weight = tensor
        self.prefix_task_cols = tensor
        self.prefix_task_rows = tensor


def _may_be_resized(model: Any, base_name: str | None) -> bool:
    """Whether the vocabulary differs from the base model's, so that the adapter must carry the embeddings.

    The network is never asked. If the base's config is not on this machine, it counts as resized, which loses nothing.
    """
    size = attempt(lambda: model.config.get_text_config().vocab_size)
    if not size or not base_name:
        return False
    base_config = attempt(lambda: type(model.config).from_pretrained(base_name, local_files_only=True))
    return base_config is None or bool(base_config.get_text_config().vocab_size != size)
