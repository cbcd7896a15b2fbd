"""`streamckpt merge` is the command-line form of `streamckpt.merge`."""

from __future__ import annotations

from typing import Annotated, cast

import typer

from streamckpt.base.errors import UsageError
from streamckpt.base.text import name_size, printable
from streamckpt.cli.arguments import (
    JsonFlag,
    OnlyOption,
    StepOption,
    StoragePairs,
    UrlArgument,
    parse_step,
    parse_storage_options,
)
from streamckpt.cli.output import print_result
from streamckpt.cli.progress_bar import progress_bar
from streamckpt.storage.masking import redact


def merge(
    url: UrlArgument,
    out: Annotated[str, typer.Argument(help="The folder or file to write.")],
    step: StepOption = None,
    only: OnlyOption = None,
    rename: Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="A prefix to change. Repeatable.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Cast floating tensors, as to bfloat16.")] = None,
    format: Annotated[str, typer.Option(help="safetensors, huggingface, torch, dcp or streamckpt.")] = "safetensors",
    max_shard_size: Annotated[str, typer.Option(help="The largest file of weights.")] = "5GB",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output.")] = False,
    storage_pairs: StoragePairs = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a whole model from a sharded checkpoint."""
    new_prefixes = _parse_renames(rename or [])
    from streamckpt.api.merging import Format, name_code, run_merge  # This imports torch.

    with progress_bar("Merging") as progress:
        code_files = run_merge(
            url,
            out,
            parse_step(step),
            only=only,
            rename=new_prefixes,
            dtype=dtype,
            format=cast(Format, format),  # run_merge checks it.
            max_shard_size=max_shard_size,
            overwrite=overwrite,
            storage_options=parse_storage_options(storage_pairs),
            progress=progress,
        )

    shown_out = redact(out)
    result: dict[str, object] = {"url": shown_out, "bytes": progress.total_bytes}
    lines = [f"Merged {name_size(progress.total_bytes)} into {shown_out}"]
    if code_files:
        result["code"] = code_files
        lines.append(name_code(code_files))
    print_result(result, lines, as_json=as_json)


def _parse_renames(pairs: list[str]) -> dict[str, str]:
    new_prefixes = {}
    for pair in pairs:
        old, equals_sign, new = pair.partition("=")
        if not equals_sign:
            raise UsageError(f"--rename must be OLD=NEW, got {printable(pair)}.")
        new_prefixes[old] = new
    return new_prefixes
