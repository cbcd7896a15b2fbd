"""What other subclasses of transformers' Trainer, such as TRL's, add to a save when they are combined with ours.

Ours comes first among the bases and writes no folder, so their own `_save_checkpoint` never runs.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers

from streamckpt.integrations._shared import tell
from streamckpt.integrations._trainer.output_dir import is_remote

# The methods by which a subclass may add files to a `checkpoint-N` folder.
_SAVING_METHODS = ("_save_checkpoint", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
# What TRL's GRPOTrainer stores in a file of its own, if it has `use_adaptive_entropy`.
_ENTROPY_ATTRIBUTES = ("entropy_coef", "_last_world_entropy")


def later_bases(trainer: transformers.Trainer, ours: type) -> list[type]:
    """The classes between `ours` and transformers' own in the order of the trainer's bases."""
    order = type(trainer).__mro__
    return list(order[order.index(ours) + 1 : order.index(transformers.Trainer)])


def warn_of_skipped_methods(trainer: transformers.Trainer, bases: list[type]) -> None:
    """Names the overrides in `bases` that may store something for which this file does not stand in."""
    has_rollouts = hasattr(trainer, "rollout_worker")  # TRL's asynchronous trainers store how far that has come.
    for base in bases:
        if _is_of_trl(base) and not has_rollouts:
            continue
        for name in _SAVING_METHODS:
            if name in vars(base):
                tell(
                    f"{base.__name__}.{name} is not called, so what it would store is in no checkpoint. "
                    "To store such values, give them to a callback that is an ExportableState."
                )


def has_own_format(bases: list[type]) -> bool:
    """Whether one of `bases` reads the weights of a `checkpoint-N` folder in a way of its own."""
    return any("_load_from_checkpoint" in vars(base) for base in bases)


def write_model_card(trainer: transformers.Trainer, bases: list[type]) -> None:
    """Writes the README.md that TRL's trainers write to `output_dir` at a save."""
    args = trainer.args
    if args.save_strategy == "no" or is_remote(args.output_dir):
        return
    if any(_is_of_trl(base) and "_save_checkpoint" in vars(base) for base in bases):
        trainer.create_model_card(model_name=Path(args.hub_model_id or args.output_dir or "").name)


def read_attributes(trainer: transformers.Trainer) -> dict[str, Any]:
    if not getattr(trainer, "use_adaptive_entropy", False):
        return {}
    return {name: getattr(trainer, name) for name in _ENTROPY_ATTRIBUTES}


def restore_attributes(trainer: transformers.Trainer, saved: dict[str, Any]) -> None:
    for name in read_attributes(trainer).keys() & saved.keys():
        setattr(trainer, name, saved[name])
    if getattr(trainer.args, "sync_ref_model", False):
        tell("As with TRL's own checkpoints, the reference model is not resumed, although sync_ref_model has moved it.")


def _is_of_trl(base: type) -> bool:
    return base.__module__.startswith("trl.")
