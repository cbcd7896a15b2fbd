"""The position of a stateful loader in the user's state, which the user's own loop drives."""

from __future__ import annotations

from typing import Any

import torch

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.state.compat import torch_private
from streamckpt.state.live import data_position, dealing
from streamckpt.state.live.data_position import LoaderPosition
from streamckpt.state.values.containers import is_stateful
from streamckpt.state.values.value_types import LOADER_REMEDY


def is_stateful_loader(value: object) -> bool:
    """Whether this value of a state is saved by `read_loader`."""
    return isinstance(value, torch.utils.data.DataLoader) and is_stateful(value)


def is_running(loader: object) -> bool:
    """Whether this is torchdata's loader in the middle of an epoch, whose iterator would not see a restored state."""
    return torch_private.is_torchdata_loader(loader) and torch_private.loader_is_running(loader)


def read_loader(loader: Any) -> LoaderPosition:
    """The position of a stateful loader in the user's state. Reading it draws no random number."""
    if not dealing.keeps_position(loader):
        raise UnsupportedValueError(
            "a DataLoader that Accelerate has prepared does not keep its own position", remedy=LOADER_REMEDY
        )
    epoch = data_position.epoch_of(loader)
    if torch_private.is_torchdata_loader(loader) and not torch_private.loader_has_iterator(loader):
        # Asking a loader that has not started would start it, and so draw a random number.
        state = torch_private.loader_pending_state(loader)
    else:
        state = loader.state_dict()
    return LoaderPosition(
        state=state,
        epoch=epoch,
        generators=data_position.generators_of(loader),
        dealing=dealing.describe(loader, state),
    )


def fits_loader(position: LoaderPosition, loader: Any) -> bool:
    """Whether the saved state counts in units that the live loader still has."""
    saved = position.get("dealing")
    if saved is None or not position["state"]:
        return True
    live = dealing.describe(loader)
    if dealing.has_other_replicas(saved, live):
        return False
    # Of a sampler, torchdata counts the samples. Of an iterable dataset with no state, it counts the batches.
    counts_batches = saved["kind"] == "opaque" or (saved["kind"] == "stream" and dealing.reads_a_stream(loader))
    return not counts_batches or saved["batch_size"] == live["batch_size"]


def fits_any_rank(position: LoaderPosition, loader: Any) -> bool:
    """Whether a position that all ranks saved alike is right for a rank that did not save it."""
    saved = position.get("dealing")
    if saved is None:
        return False
    if saved["kind"] == "distributed" and dealing.has_same_order(saved, dealing.describe(loader)):
        return True
    return saved["kind"] == "cursor" or not position["state"]


def restore_loader(loader: Any, position: LoaderPosition) -> None:
    """Brings a stateful loader in the user's state to the position that `read_loader` returned."""
    if position["epoch"] is not None:
        data_position.set_epoch(loader, position["epoch"])
    data_position.load_own_state(loader, position["state"], make_iterator=True)
    data_position.set_generators(data_position.generators_of(loader), position["generators"])
