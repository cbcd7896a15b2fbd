"""Where a writer gets the bytes of a rank's stream from."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from streamckpt.base.errors import CheckpointError
from streamckpt.engine.host.arena import Arena
from streamckpt.format.codec.buffers import Bytes
from streamckpt.format.records import Attempt


class StreamSource(Protocol):
    """The source of a stream's bytes: an arena in a training job, or the checkpoint that is being converted."""

    async def fetch(self, start: int, size: int) -> Bytes:
        """Returns `size` bytes of the stream, from byte `start` on."""

    def is_current(self) -> bool:
        """Whether all that was fetched so far still belongs to the snapshot that is being written."""

    def threads(self) -> int:
        """How many threads may encode its bytes now. The answer may change during a save."""


class StagedArena(NamedTuple):
    """The `StreamSource` for one snapshot in an arena.

    Attributes:
        arena: The memory that the snapshot is staged in.
        generation: The arena's generation for as long as it holds this snapshot.
        threads: Tells how many threads may encode it now.
        lent: Whether this is the sidecar's view of the arena, which the trainer can recall: see `Arena.recall`.
    """

    arena: Arena
    generation: int
    threads: Callable[[], int]
    lent: bool = False

    async def fetch(self, start: int, size: int) -> Bytes:
        """Returns a view of the arena and not a copy, so ask `is_current` after the bytes have been used."""
        return self.arena.data[start : start + size]

    def is_current(self) -> bool:
        """Whether the snapshot has been neither overwritten by the next one nor recalled from the sidecar."""
        if self.arena.generation != self.generation:
            return False
        is_recalled = self.lent and self.arena.recalled == self.generation
        return not is_recalled


def require_current(is_current: bool, attempt: Attempt) -> None:
    """Stops the save of `attempt` with an error if its snapshot is no longer current."""
    if not is_current:
        raise CheckpointError(f"The snapshot of step {attempt.step} was replaced before it was written out.")
