"""The `streamckpt` command. Each subcommand has a file, and imports torch only if it needs it."""

from __future__ import annotations


def main() -> None:
    from . import demo, merge
    from .app import new_app, run_app

    app = new_app("Compressed background checkpoints for PyTorch.")
    for command in (merge.merge, demo.demo):
        app.command()(command)
    run_app(app, "streamckpt")
