"""Making Lightning's `ckpt_path` and `load_from_checkpoint` take our checkpoints.

Lightning settles `ckpt_path` before it calls any hook, and `load_from_checkpoint` has no trainer at all. So these few
functions of Lightning's are wrapped once for the process. Each passes on whatever is not ours.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch.core import datamodule, module, saving
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from streamckpt.base.errors import UsageError
from streamckpt.integrations.lightning.callback import CheckpointCallback, callback_of
from streamckpt.integrations.lightning.loading import LoadArguments, build_and_load, load_for_evaluation
from streamckpt.integrations.lightning.run import is_ours


def extend_lightning() -> None:
    _wrap(_CheckpointConnector, "_parse_ckpt_path", _parse_path)
    _wrap(_CheckpointConnector, "_restore_modules_and_callbacks", _restore)
    for python_module in (module, datamodule):
        _wrap(python_module, "_load_from_checkpoint", _load_from_checkpoint)


def _wrap(holder: object, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, a call of this function of `holder` goes to `wrapper(original, ...)`."""
    original = getattr(holder, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(holder, name, wrapped)


def _parse_path(original: Callable[..., Any], connector: Any, state_fn: Any, ckpt_path: Any, **options: Any) -> Any:
    """Settles "last". Lightning does "best" itself, by the callback's `best_model_path`."""
    callback = callback_of(connector.trainer)
    if callback is not None and ckpt_path == "last" and callback.last_model_path:
        # For `fit` it is the run, so that a newer snapshot counts, and a damaged checkpoint is passed over.
        return callback._run.url if state_fn == "fit" else callback.last_model_path
    return original(connector, state_fn, ckpt_path, **options)


def _restore(
    original: Callable[..., None], connector: Any, checkpoint_path: Any = None, *arguments: Any, **options: Any
) -> None:
    """Loads one of our checkpoints for an evaluation, or leaves it to the callback for a `fit`."""
    trainer = connector.trainer
    callback: CheckpointCallback | None = callback_of(trainer)
    run = None if callback is None else callback._run
    own_path = os.fspath(checkpoint_path) if is_ours(checkpoint_path, run) else None
    is_fitting = trainer.state.fn == "fit"
    if callback is not None and is_fitting:
        callback._note_ckpt_path(own_path, is_lightnings=bool(checkpoint_path) and own_path is None)
    if own_path is None:
        original(connector, checkpoint_path, *arguments, **options)
        return

    connector._ckpt_path = checkpoint_path
    if not is_fitting or trainer.fast_dev_run:
        load_for_evaluation(trainer, own_path, run)
    elif callback is None:
        raise UsageError(
            "ckpt_path names a streamckpt checkpoint, from which only a trainer with a CheckpointCallback can fit.",
            remedy="Add one to its callbacks. To take only the weights, use load_from_checkpoint.",
        )


def _load_from_checkpoint(
    original: Callable[..., Any],
    cls: Any,
    checkpoint_path: Any,
    /,
    map_location: Any = None,
    hparams_file: Any = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    **overrides: Any,
) -> Any:
    if not is_ours(checkpoint_path):
        return original(cls, checkpoint_path, map_location, hparams_file, strict, weights_only, **overrides)
    replacement = None
    if hparams_file is not None:
        is_csv = str(hparams_file).lower().endswith(".csv")
        read = saving.load_hparams_from_tags_csv if is_csv else saving.load_hparams_from_yaml
        replacement = read(hparams_file)
    arguments = LoadArguments(
        step=None,
        map_location=map_location,
        strict=strict,
        storage_options=None,
        overrides=overrides,
        replacement=replacement,
    )
    return build_and_load(cls, checkpoint_path, arguments)
