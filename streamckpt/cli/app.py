"""What `streamckpt` and `streamckpt-daemon` share: plain help, and errors without a traceback."""

from __future__ import annotations

import sys
import warnings

import typer

from ..format.errors import CheckpointError


def new_app(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run_app(app: typer.Typer, name: str) -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name=name)
    except CheckpointError as error:
        sys.exit(f"{type(error).__name__}: {error}")
