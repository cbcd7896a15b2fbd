"""Writes docs/api.md from the docstrings of the public names. Run it with `make docs`."""

import inspect
from pathlib import Path

import docstring_parser

import streamckpt
from streamckpt.integrations.lightning import CheckpointCallback, load_from_checkpoint
from streamckpt.integrations.transformers import Trainer

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "In a training loop": ["Checkpointer", "SaveHandle", "SaveStats"],
    "One call at a time": ["save", "load", "Restored", "merge", "checkpoints", "Checkpoint", "verify", "copy"],
    "Beside a live job": ["follow", "pin", "unpin"],
    "Sharded models": ["Layout", "Parts", "full_state_dict", "load_full_state_dict", "static_model"],
    "Integrations": ["CheckpointCallback", "load_from_checkpoint", "Trainer"],
}
INTEGRATIONS = {
    "CheckpointCallback": CheckpointCallback,
    "load_from_checkpoint": load_from_checkpoint,
    "Trainer": Trainer,
}
NOT_CONSTRUCTED_BY_USERS = {"SaveHandle", "SaveStats", "Restored", "Checkpoint", "CheckpointError"}
INTRODUCTION = """# API

<!-- Written by `make docs` from the docstrings. Change those, and not this file. -->

`help()` shows the same text. All names are in `streamckpt`, but for `CheckpointCallback` and `load_from_checkpoint` in
`streamckpt.integrations.lightning` and `Trainer` in `streamckpt.integrations.transformers`.
`streamckpt.integrations.torchtitan` has a `CheckpointManager`, with [a page of its own](frameworks/torchtitan.md).
Any other module is internal, and so are the constructors of the classes that are only ever returned or raised. A
program written against a release keeps working in every later one. Three
[environment variables](training.md#threads-requests-and-memory) set the threads and the requests in flight."""


def documented(name):
    """Yields the title and the object of a public name, and of its public methods."""
    value = INTEGRATIONS.get(name) or getattr(streamckpt, name)
    yield name, value
    if not inspect.isclass(value) or name in INTEGRATIONS:  # An integration's methods are its framework's hooks.
        return
    for member, raw in vars(value).items():
        if not member.startswith("_") and (inspect.isroutine(raw)):
            yield f"{name}.{member}", getattr(value, member)


def parse(value):
    return docstring_parser.parse(inspect.getdoc(value), docstring_parser.Style.GOOGLE)


def described(docstring, section):
    """The texts by name in a docstring's section, which is "param" or "attribute"."""
    return {each.arg_name: each.description for each in docstring.params if each.args[0] == section}


def signature_of(title, value):
    """The signature without annotations and `self`, or None if users do not call it."""
    if title in NOT_CONSTRUCTED_BY_USERS:
        return None
    parameters = inspect.signature(value).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def _one_line(text):
    return " ".join(text.split()).replace("|", r"\|")


def _table(heading, rows):
    lines = [f"| `{name}` | {_one_line(text)} |" for name, text in rows]
    return "\n".join([f"| {heading} |", "|---|---|", *lines])


def _code(text):
    return f"```python\n{text}\n```"


def _entry(title, value):
    """Yields the paragraphs about one name."""
    docstring = parse(value)
    level = "####" if "." in title else "###"
    yield f"{level} {title}"
    signature = signature_of(title, value)
    if signature is not None:
        yield _code(f"{title}{signature}".replace("'", '"'))
    yield docstring.description.strip()
    arguments = described(docstring, "param")
    if arguments and signature is not None:
        yield _table("Argument | Meaning", arguments.items())
    attributes = described(docstring, "attribute")
    if attributes:
        yield _table("Attribute | Meaning", attributes.items())
    if docstring.returns:
        yield f"**Returns:** {_one_line(docstring.returns.description)}"
    if docstring.raises:
        yield _table("Raises | When", [(each.type_name, each.description) for each in docstring.raises])
    for example in docstring.examples:
        yield _code(example.description)


def _errors():
    classes = [getattr(streamckpt, name) for name in streamckpt.__all__ if name.endswith(("Error", "Warning"))]
    yield "## Errors"
    yield from _entry("CheckpointError", streamckpt.CheckpointError)
    yield "### The other errors, and the warning"
    rows = []
    for error in classes:
        if error is not streamckpt.CheckpointError:
            bases = ", ".join(
                f"`{base.__name__}`" for base in error.__bases__ if base is not streamckpt.CheckpointError
            )
            rows.append(f"| `{error.__name__}` | {bases} | {_one_line(parse(error).description)} |")
    yield "\n".join(["| Name | Also a | Meaning |", "|---|---|---|", *rows])


def render():
    paragraphs = [INTRODUCTION]
    for section, names in SECTIONS.items():
        paragraphs.append(f"## {section}")
        for name in names:
            for title, value in documented(name):
                paragraphs += _entry(title, value)
    paragraphs += _errors()
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
