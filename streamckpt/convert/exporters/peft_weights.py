"""The tensors of a PEFT adapter's file."""

from __future__ import annotations

from typing import Any

from streamckpt.base.errors import UnsupportedValueError, UsageError, warn
from streamckpt.base.text import first_line, list_some, printable
from streamckpt.convert.exporters import peft_formulas
from streamckpt.convert.exporters.safetensors_file import FileWeights
from streamckpt.convert.exporters.source import ExportSource, TensorInMemory
from streamckpt.convert.exporters.weights import Weights, find_ties, key_within, stored_as
from streamckpt.format.entries import Module, Role, Tensor
from streamckpt.format.names import UNLISTED_KEY, decode_key
from streamckpt.format.pretrained import DEFAULT_ADAPTER, PeftAdapter
from streamckpt.state.restore.saved_tree import SavedNode


def adapters_of(module: Module) -> list[PeftAdapter]:
    """A module's adapters. The active one comes first."""
    if not module.adapter_config:
        return []
    active = PeftAdapter(module.adapter_name or DEFAULT_ADAPTER, module.adapter_config, module.adapter_keys)
    return [active, *module.other_adapters]


def lacking_keys(source: ExportSource, module: Module, stored: Weights, adapter: PeftAdapter) -> list[str]:
    """The keys that the adapter's file needs, and that are not saved or not selected."""
    available = stored | _unlisted(source, module)
    return [key for key, _ in adapter.keys if key not in available]


def adapter_weights(
    source: ExportSource, module: Module, stored: Weights, adapter: PeftAdapter, config: dict[str, Any]
) -> FileWeights:
    """What PEFT would write for one adapter, given the module's `stored` weights."""
    available = stored | _unlisted(source, module)
    lacking = [printable(key) for key in lacking_keys(source, module, stored, adapter)]
    if lacking:
        raise UsageError(
            f"The adapter needs {list_some(lacking)}, which the checkpoint or only= leaves out.",
            remedy="Save without trainable_only, or with those parameters trainable.",
        )
    # transformers leaves out the tensors that it ties again. PEFT writes them under each name.
    ties = find_ties({key: available[key] for key, _ in adapter.keys}, module) if module.config else {}
    weights = {file_key: available[key] for key, file_key in adapter.keys if key not in ties}
    formula = peft_formulas.formula_for(config, list(weights))
    if formula is None:
        return weights

    tensors = {key: source.runtime.run(source.read(tensor)) for key, tensor in weights.items()}
    try:
        computed = formula(tensors, config)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UnsupportedValueError(
            f"The file of this {printable(str(config.get('peft_type')))} adapter cannot be made: {first_line(error)}",
            remedy="Restore the model with streamckpt.load, and call its save_pretrained.",
        ) from error
    return {key: TensorInMemory(tensor) for key, tensor in computed.items()}


def _unlisted(source: ExportSource, module: Module) -> Weights:
    """The tensors that were stored for the export alone."""
    node = source.saved.root.find((UNLISTED_KEY, *module.path))
    weights = {}
    for key, child in (node.children if node else {}).items():
        copy = source.saved.choose_copy(child)
        if copy is not None and isinstance(copy.entry, Tensor):
            weights[str(decode_key(key))] = source.whole_tensor(copy)
    return weights


def warn_of_what_is_lacking(source: ExportSource, node: SavedNode, module: Module, stored: Weights) -> None:
    """Warns of parameters that are in no adapter's file, though they were trained or may have been resized."""
    in_files = {stored_as(stored[key]) for adapter in adapters_of(module) for key, _ in adapter.keys if key in stored}
    left_out: dict[Role, list[str]] = {"trainable": [], "frozen": []}
    for below in node.walk():
        entry = source.saved.first_entry(below)
        key = key_within(node, below)
        is_left_out = key in stored and stored_as(stored[key]) not in in_files
        if is_left_out and isinstance(entry, Tensor) and entry.role in left_out:
            left_out[entry.role].append(printable(key))
    if left_out["trainable"]:
        warn(f"The adapter's file lacks what was trained outside the adapter: {list_some(left_out['trainable'])}.")
    if left_out["frozen"] and module.adapter_name is None:
        warn(
            "A checkpoint of format 1 does not record whether tokens were added, so the adapter's file has no frozen "
            "embeddings. If any were added, restore the model with streamckpt.load, and save it again."
        )
