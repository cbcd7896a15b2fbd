"""`load`: reading a checkpoint outside a training loop."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from streamckpt.api.listing import open_checkpoint
from streamckpt.base.checks import DEFAULT_TIMEOUT, ChosenStep, check_chosen_step
from streamckpt.base.errors import UsageError
from streamckpt.format.names import Names, Patterns
from streamckpt.state.collective.ranks import Group, Ranks
from streamckpt.state.live.index import Layouts, check_state
from streamckpt.state.restore import restorer
from streamckpt.state.restore.attached import read_attached
from streamckpt.state.restore.options import OnResize, RestoreOptions
from streamckpt.state.restore.saved_tree import Rename
from streamckpt.state.restore.source import CheckpointSource
from streamckpt.storage import StorageOptions, Url


class _RestoredFields(NamedTuple):
    step: int
    state: Any
    missing: list[str]
    unexpected: list[str]


class Restored(_RestoredFields):
    """What `load` returns. It unpacks to its first four attributes.

    Attributes:
        step: The step of the checkpoint that was read.
        state: The state that was passed, now restored. If none was, the whole saved state.
        missing: The names of the live entries that kept their values. Non-persistent buffers come last.
        unexpected: The names of the saved entries that had nowhere to go.
        attached: What the save was given as `attach`, by name. A config is plain values. What has `save_pretrained`,
            such as a tokenizer, is a dict from the names of its files to their bytes.
    """

    attached: Mapping[str, Any] = MappingProxyType({})

    def __repr__(self) -> str:
        return f"Restored(step={self.step}, state=..., missing={self.missing}, unexpected={self.unexpected})"


def load(
    url: Url,
    state: Mapping[Any, Any] | None = None,
    step: ChosenStep = None,
    *,
    strict: bool = True,
    only: Names = None,
    exclude: Names = None,
    rename: Rename = None,
    cast: bool = False,
    layouts: Layouts = None,
    on_resize: OnResize = "raise",
    timeout: float = DEFAULT_TIMEOUT,
    group: Group = None,
    storage_options: StorageOptions = None,
) -> Restored:
    """Reads a checkpoint into a live state, on any world size and sharding, or into new CPU tensors.

    It never touches random state, and never falls back to an earlier checkpoint. To go on training, use a
    `Checkpointer`.

    Args:
        url: The run, or one step's folder, which may have been copied anywhere.
        state: The live state. The top-level entries that it names are restored in place, and all ranks must make the
            call. Without it, this process alone reads the whole state as full CPU tensors, with each module and
            optimizer in the form that its `load_state_dict` takes.
        step: The step to read: a number, `"best"` by the run's `keep_best`, or `"latest"`, which is the default.
        strict: Whether a missing or unexpected entry is an error.
        only: The entries to restore: names, prefixes or globs, such as `["model", "*.bias"]`. By default, all.
        exclude: The entries to leave as they are, in the same form.
        rename: Saved prefixes mapped to live ones, such as `{"model.fc": "model.head"}`. `only` and `exclude` then
            choose among the new names.
        cast: Whether to convert to the live tensors' dtypes. If false, another dtype is an error.
        layouts: A `Layout` for each live tensor that is sharded by hand, by entry name.
        on_resize: What to do on another world size with state that each rank saved for itself: `"raise"`, or `"skip"`
            to leave it as it is.
        timeout: How many seconds to wait for another rank, or for storage to move any data.
        group: The process group that restores together, `"local"` to act alone, or `None` for the world.
        storage_options: Arguments for the fsspec backend, such as an endpoint.

    Returns:
        A `Restored`, with the step, the state, and the names that were left out.

    Raises:
        CheckpointNotFoundError: There is no such run or step.
        StateMismatchError: Names, shapes or dtypes do not fit. Nothing has been changed.
        ResizeError: State that each rank saved for itself has no place on this world size.
        CorruptCheckpointError: A file is missing or damaged. The message says if the state is now half restored.

    Example:
        import torch
        import streamckpt

        streamckpt.save("runs/load", {"model": torch.nn.Linear(8, 1), "epoch": 3})

        model = torch.nn.Linear(8, 1)
        streamckpt.load("runs/load", {"model": model})
        weights = streamckpt.load("runs/load", only="model").state["model"]
    """
    options = RestoreOptions(
        only=Patterns(only, "only"),
        exclude=Patterns(exclude, "exclude"),
        rename=rename,
        layouts=layouts,
        strict=strict,
        cast=cast,
        on_resize=on_resize,
    )
    step = check_chosen_step(step)

    if state is None:
        if layouts or cast:
            raise UsageError("layouts and cast describe live tensors.", remedy="Pass the state that they belong to.")
        with Ranks("local", timeout).open("load", url, storage_options) as runtime:
            source = CheckpointSource(runtime, open_checkpoint(runtime, step))
            attached = read_attached(source)
            outcome = restorer.restore_without_state(source, options)._replace(attached=attached)
    else:
        check_state(state)
        ranks = Ranks(group, timeout)
        with ranks.open("load", url, storage_options) as runtime:
            call = f"load(step={step})"
            location = restorer.locate(runtime, ranks, call, step)
            # `arenas` are those that a sidecar has kept for a restart. A load reads only from storage.
            outcome = restorer.Restorer(runtime, ranks, call, state, options, resuming=False).run(location, arenas={})
    missing = [*outcome.missing, *outcome.unsaved_buffers]
    restored = Restored(outcome.head.attempt.step, outcome.state, missing, outcome.unexpected)
    restored.attached = dict(outcome.attached)
    return restored
