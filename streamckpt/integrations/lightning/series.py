"""Several calls of one trainer's `fit`: whether a later one resumes the run, or goes on from what is in memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from streamckpt.base.errors import CheckpointError
from streamckpt.format.codec.chunk_codec import checksum
from streamckpt.integrations.lightning import hooks
from streamckpt.integrations.lightning.notices import Settings
from streamckpt.state.tensors.bits import as_array, value_bits
from streamckpt.state.tensors.shards import local_shards

_PIECE = 1 << 22  # How many elements are on the host at a time.


class Setup(NamedTuple):
    """What a program may change between two fits.

    Attributes:
        tensors: By name, each tensor's shape, dtype, `requires_grad`, and checksums.
        settings: Those of the optimizers, as the program has made them.
    """

    tensors: dict[str, tuple[Any, ...]]
    settings: Settings


class Series:
    """What one trainer's fits so far mean for its next.

    Attributes:
        count: How many have begun.
        is_in_run: Whether the run's latest branch is theirs, as it is once they have resumed or saved.
        resumed_number: The number, from 1, of the fit whose checkpoint was resumed. It is 0 once they have saved,
            and None if the checkpoint does not say.
        left: What the last one has left. None if that has raised, or the weights cannot be read under its strategy.
    """

    def __init__(self) -> None:
        self.count = 0
        self.is_in_run = False
        self.resumed_number: int | None = 0
        self.left: Setup | None = None

    @property
    def is_replay(self) -> bool:
        """Whether an earlier job may have saved in the fit that now begins, so that the run has the changes."""
        return self.resumed_number is None or self.resumed_number >= self.count

    def note_save(self) -> None:
        self.is_in_run = True
        self.resumed_number = 0


def read_setup(trainer: Any, settings: Settings) -> Setup | None:
    """This rank's part of the module, and the `settings`. It waits for the device."""
    if not hooks.has_plain_state_dict(trainer):
        return None
    module = trainer.lightning_module
    module.state_dict()  # This makes FSDP2 put its shards back, where a validation has left whole parameters.
    tensors = dict(module.named_parameters())
    if trainer.is_global_zero:  # As a fit begins, DDP replaces the buffers of the other ranks.
        tensors |= dict(module.named_buffers())
    return Setup({name: _describe(tensor) for name, tensor in tensors.items()}, settings)


def _describe(tensor: torch.Tensor) -> tuple[Any, ...]:
    try:
        bits = value_bits(local_shards(tensor).local).reshape(-1)
    except (CheckpointError, RuntimeError):  # It is lazy, sparse or quantized, or has no memory.
        return (tensor.dtype, tensor.requires_grad)
    checksums = [checksum(as_array(piece.cpu()).tobytes()) for piece in bits.split(_PIECE)]
    return (tuple(tensor.shape), tensor.dtype, tensor.requires_grad, checksums)
