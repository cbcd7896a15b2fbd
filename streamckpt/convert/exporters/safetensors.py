"""The output format "safetensors": one module's weights under the keys of its state dict, as a folder or one file."""

from __future__ import annotations

import functools

from streamckpt.base.errors import warn
from streamckpt.convert.exporters import peft_weights, pretrained
from streamckpt.convert.exporters.hub_weights import in_hub_layout
from streamckpt.convert.exporters.joined_module import joined_module
from streamckpt.convert.exporters.model_folder import BASE_MODEL, ModelFolder
from streamckpt.convert.exporters.output_files import write_file
from streamckpt.convert.exporters.safetensors_file import FileWeights, file_blocks
from streamckpt.convert.exporters.source import ExportSource
from streamckpt.convert.exporters.weights import Ties, Weights, choose_module, find_ties, weights_of, without
from streamckpt.engine.read.whole_tensors import nbytes_of
from streamckpt.format.entries import Module, Omitted, Tensor
from streamckpt.state.restore.saved_tree import SavedNode
from streamckpt.storage import Storage


def write_one_file(source: ExportSource, out: Storage, file: str, overwrite: bool) -> None:
    """Writes the weights alone, into `file` in the folder `out`."""
    node = choose_module(source)
    weights, ties = _as_written(source, _description_of(source, node), weights_of(source, node))
    source.progress.begin(sum(map(nbytes_of, weights.values())))
    blocks = functools.partial(file_blocks, source, weights, ties)
    source.runtime.run(write_file(out, file, blocks, overwrite=overwrite))


def fill(folder: ModelFolder, source: ExportSource) -> None:
    """Adds the weights and what is attached. A Hugging Face model also gets what `from_pretrained` needs."""
    node = choose_module(source)
    module = _description_of(source, node)
    if module is not None and module.adapter_config:
        _add_peft_model(folder, source, node, module)
        return

    if module is not None and module.export_problem:
        warn(pretrained.name_problem(node, module))
    weights = weights_of(source, node)
    folder.add_weights(*_as_written(source, module, weights))
    if module is not None and module.config:
        pretrained.add_configs(folder, source, module, weights)
    pretrained.add_side_files(folder, source, module)


def _description_of(source: ExportSource, node: SavedNode) -> Module | None:
    """The module's entry, unless its configs go only with the hub's keys, which this format does not write."""
    module = joined_module(source.saved, node)
    if module is not None and module.hub_layout is not None and module.hub_layout.is_required:
        return None
    return module


def _as_written(source: ExportSource, module: Module | None, weights: Weights) -> tuple[FileWeights, Ties]:
    """The tensors of the files, and the ties that they leave out. An imported model gets its files' keys back."""
    ties = find_ties(weights, module)
    weights = without(ties, weights)
    entries = [source.reader.catalog.entries[tensor.entry] for tensor in weights.values()]
    is_imported = not any(isinstance(entry, Tensor) and entry.role for entry in entries)  # A save gives each a role.
    if is_imported and module is not None and module.hub_layout is not None:
        return in_hub_layout(weights, module.hub_layout), ties
    return weights, ties


def _add_peft_model(folder: ModelFolder, source: ExportSource, node: SavedNode, module: Module) -> None:
    """Adds the active adapter. A model that was saved with its base also gets all its weights, under PEFT's keys."""
    weights = weights_of(source, node, warn_of_omitted=False)
    active = peft_weights.adapters_of(module)[0]
    omits_its_base = any(isinstance(source.saved.first_entry(below), Omitted) for below in node.walk())
    is_bare_adapter = weights.keys() == dict(active.keys).keys()  # As one is that was imported.
    if not omits_its_base and not is_bare_adapter:
        folder.add_weights(*_as_written(source, module, weights))
        if peft_weights.lacking_keys(source, module, weights, active):  # `only` or `rename` asks for something else.
            return
    pretrained.add_adapters(folder, source, node, module, weights, by_subfolder={None: active}, base_stem=BASE_MODEL)
