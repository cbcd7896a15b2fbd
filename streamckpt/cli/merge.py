"""`streamckpt merge`."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from rich import progress
from rich.console import Console

from ..format.errors import UsageError
from ..format.names import Patterns
from ..format.text import name_size, printable
from ..storage.base import redact


class _Bar:
    def __init__(self, display: progress.Progress) -> None:
        self._display, self._task = display, display.add_task("Merging", total=None)
        self.total = 0

    def begin(self, total_bytes: int) -> None:
        self.total = total_bytes
        self._display.update(self._task, total=total_bytes)

    def advance(self, count: int) -> None:
        self._display.advance(self._task, count)


def merge(
    url: Annotated[str, typer.Argument(help="A run, or one step's folder.")],
    out: Annotated[str, typer.Argument(help="The folder or file to write.")],
    step: Annotated[int | None, typer.Option(help="The step to merge. The latest by default.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Entries to take. Repeatable.")] = None,
    rename: Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="A prefix to change. Repeatable.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Cast floating tensors, as to bfloat16.")] = None,
    format: Annotated[str, typer.Option(help="safetensors, torch or streamckpt.")] = "safetensors",
    max_shard_size: Annotated[str, typer.Option(help="The largest safetensors file.")] = "5GB",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output.")] = False,
) -> None:
    """Make a whole model from a sharded checkpoint."""
    if malformed := [pair for pair in rename or () if "=" not in pair]:
        raise UsageError(f"--rename takes OLD=NEW, not {printable(malformed[0])}.")
    from ..merging import run_merge
    from ..state.choice import Choice

    choice = Choice(Patterns(only, "only"), Patterns(None, "exclude"), dict(p.split("=", 1) for p in rename or ()))
    console = Console(stderr=True)
    columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    kind: Any = format
    with progress.Progress(*columns, console=console, disable=not console.is_terminal) as display:
        bar = _Bar(display)
        run_merge(url, out, step, choice, dtype, kind, max_shard_size, overwrite, None, bar)
    print(f"Merged {name_size(bar.total)} into {redact(out)}")
