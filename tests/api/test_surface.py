"""The public surface. A released line of surface.txt stays for ever; a new name or option adds a line."""

import dataclasses
import inspect
from pathlib import Path

import typer.main

import streamckpt
from streamckpt import cli
from streamckpt.integrations import lightning, transformers
from streamckpt_daemon import cli as daemon_cli


def _call(name, function):
    """One line for the positional parameters, and one for each keyword."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    shown = [p for p in parameters if p.name != "self"]
    yield f"{name}({', '.join(str(p) for p in shown if p.kind is not p.KEYWORD_ONLY)})"
    yield from (f"{name}(*, {p})" for p in shown if p.kind is p.KEYWORD_ONLY)


def _class(name, kind):
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
        return
    if issubclass(kind, tuple):
        yield f"{name} is the tuple ({', '.join(kind._fields)})"
        yield from (f"{name}.{extra}" for extra in inspect.get_annotations(kind) if extra not in kind._fields)
    elif dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if field.name[0] != "_")
    if name in ("Checkpointer", "Layout", "Parts"):  # The others are only ever returned.
        yield from _call(name, kind.__init__)
    for member, value in vars(kind).items():
        if isinstance(value, property) and member[0] != "_":
            yield f"{name}.{member}"
        elif inspect.isroutine(value) and (member[0] != "_" or member in ("__enter__", "__exit__")):
            yield from _call(f"{name}.{member}", getattr(kind, member))


def _commands(program, app):
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        yield " ".join([program, name, *(p.name.upper() if p.required else f"[{p.name.upper()}]" for p in arguments)])
        for option in (p for p in command.params if p.param_type_name == "option"):
            yield from (f"{program} {name} {flag}{'' if option.is_flag else ' VALUE'}" for flag in option.opts)


def surface():
    for name in streamckpt.__all__:
        value = getattr(streamckpt, name)
        yield from (_class if inspect.isclass(value) else _call)(name, value)
    for module in (lightning, transformers):
        for name in module.__all__:
            value = getattr(module, name)
            function = value.__init__ if inspect.isclass(value) else value
            yield from _call(f"{module.__name__.removeprefix('streamckpt.')}.{name}", function)
    yield from _commands("streamckpt", cli.commands())
    yield from _commands("streamckpt-daemon", daemon_cli.app)


def test_the_public_names_and_signatures_are_as_pinned():
    assert sorted(surface()) == (Path(__file__).parents[1] / "surface.txt").read_text().splitlines()
