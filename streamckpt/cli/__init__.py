"""The `streamckpt` command. Each subcommand has a file, and imports torch only if it needs it."""

from __future__ import annotations


def main() -> None:
    from . import copy, demo, diff, doctor, import_, inspect, ls, merge, prune, verify
    from .app import new_app, run_app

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
    run_app(app, "streamckpt")
