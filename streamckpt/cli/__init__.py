"""The `streamckpt` command. Each subcommand has a file, and imports torch only if it needs it."""

from __future__ import annotations

import sys
import warnings

import typer

from ..format.errors import CheckpointError
from . import demo, merge

app = typer.Typer(
    help="Compressed background checkpoints for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(merge.merge)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="streamckpt")
    except CheckpointError as error:
        sys.exit(f"{type(error).__name__}: {error}")
