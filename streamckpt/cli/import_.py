"""`streamckpt import` turns another tool's checkpoint into one of streamckpt."""

from __future__ import annotations

from typing import Annotated

import typer

from streamckpt.base.checks import check_count
from streamckpt.base.text import list_some, name_size
from streamckpt.cli.arguments import JsonFlag, StoragePairs, parse_storage_options
from streamckpt.cli.output import print_result
from streamckpt.cli.progress_bar import progress_bar
from streamckpt.engine.host.runtime import Runtime
from streamckpt.format.entries import Catalog, Module, Optimizer
from streamckpt.format.names import INTERNAL_KEYS, dotted

_MOST_NAMES_SHOWN = 32


def import_(
    source: Annotated[str, typer.Argument(help="The path or URL of another tool's folder or file.")],
    url: Annotated[str, typer.Argument(help="The run to make.")],
    step: Annotated[
        int | None,
        typer.Option(help="The steps that it had completed. resume() returns this. Default: 0, or DeepSpeed's count."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Even if the run has checkpoints.")] = False,
    keep_keys: Annotated[
        bool, typer.Option("--keep-keys", help="Store a Hugging Face model as in its files, with nothing fused.")
    ] = False,
    storage_pairs: StoragePairs = None,
    source_pairs: Annotated[
        list[str] | None,
        typer.Option("--source-option", metavar="KEY=VALUE", help="For SOURCE, instead of --storage-option."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Turn another tool's checkpoint into one that load and resume take.

    It reads torch.save and safetensors files, and the folders of DCP, Hugging Face, Accelerate and DeepSpeed.
    """
    if step is not None:
        step = check_count(step, "--step")
    options = parse_storage_options(storage_pairs)
    source_options = parse_storage_options(source_pairs) if source_pairs else options
    from streamckpt.convert.importers.convert import import_checkpoint  # This imports torch.

    with Runtime(url, options) as runtime, progress_bar("Importing") as progress:
        imported = import_checkpoint(
            source, source_options, runtime, step=step, overwrite=overwrite, keep_keys=keep_keys, progress=progress
        )

    kind = imported.source.kind
    step = imported.head.attempt.step
    step_url = runtime.storage.show(imported.head.attempt.step_folder)
    raw_bytes = imported.head.raw_bytes
    contents = _name_contents(imported.catalog)
    contents["attached"] = list(imported.source.attached)
    contents["left_behind"] = imported.source.left_behind
    notes = imported.source.notes

    result = {"kind": kind, "step": step, "url": step_url, "raw_bytes": raw_bytes, **contents, "notes": notes}
    lines = [f"Imported {name_size(raw_bytes)} from {kind} as step {step}: {step_url}"]
    for title, names in contents.items():
        if names:
            lines.append(f"{title.replace('_', ' ').capitalize()}: {list_some(names, _MOST_NAMES_SHOWN)}")
    print_result(result, [*lines, *notes], as_json=as_json)


def _name_contents(catalog: Catalog) -> dict[str, list[str]]:
    """The names of the top-level entries, and of what was recognized as a module or an optimizer."""
    top_level = dict.fromkeys(dotted(entry.path[:1]) for entry in catalog.entries if entry.path[0] not in INTERNAL_KEYS)
    return {
        "entries": list(top_level),
        "modules": [dotted(entry.path) for entry in catalog.entries if isinstance(entry, Module)],
        "optimizers": [dotted(entry.path) for entry in catalog.entries if isinstance(entry, Optimizer)],
    }
