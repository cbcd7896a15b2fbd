"""The `streamckpt` command. Each subcommand has a file, and imports torch only if it needs it."""

from __future__ import annotations

import typer


def main() -> None:
    from .app import run_app

    run_app(commands(), "streamckpt")


def commands() -> typer.Typer:
    from . import copy, demo, diff, doctor, import_, inspect, ls, merge, prune, verify
    from .app import new_app

    app = new_app("Compressed background checkpoints for PyTorch.")
    for command in (
        ls.ls,
        inspect.inspect,
        verify.verify,
        diff.diff,
        copy.copy,
        prune.prune,
        merge.merge,
        doctor.doctor,
        demo.demo,
    ):
        app.command()(command)
    app.command("import")(import_.import_)
    return app
