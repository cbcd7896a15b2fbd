"""How a loader deals its data out to ranks and batches. That decides what its position means on another setup."""

from __future__ import annotations

from typing import Any

from torch.utils import data

from streamckpt.base.errors import ResizeError
from streamckpt.state.adapters import registry
from streamckpt.state.compat import loader_private
from streamckpt.state.compat.class_names import is_exactly
from streamckpt.state.compat.torch_private import is_torchdata_loader
from streamckpt.state.live.data_position import components_of
from streamckpt.state.live.position_parts import Dealing, LoaderKind
from streamckpt.state.values.containers import is_stateful

# The samplers whose order is known to depend on neither the rank nor the batch size.
_PLAIN_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def cannot_carry(why: str) -> ResizeError:
    """The error for a position that has no exact counterpart in the live loader. `why` is a clause."""
    return ResizeError(
        f"The position in the data does not carry over: {why}.",
        remedy="Use the ranks and the loader that saved it, or pass on_resize='skip' to start the data anew.",
    )


def keeps_position(loader: object) -> bool:
    """Whether the loader's own state brings it back to its position.

    Accelerate's loaders have `state_dict` and `load_state_dict`, but these fail or lose the order of a shuffled epoch.
    """
    return is_stateful(loader) and not registry.is_unresumable_loader(loader)


def describe(loader: Any, state: Any = None) -> Dealing:
    """How `loader` deals its data. Only its own `state` can tell whether a dataset's iterator keeps a cursor."""
    components = components_of(loader)
    inner = next((each for each in components if isinstance(each, data.DataLoader)), None)
    distributed = next((each for each in components if isinstance(each, data.DistributedSampler)), None)
    kind = _kind_of(loader, state)

    replicas = None
    order = None
    if distributed is not None:
        replicas = _whole_number(distributed, "num_replicas")
        shuffles = bool(getattr(distributed, "shuffle", False))
        order = [length_of(getattr(distributed, "dataset", None)), shuffles, _whole_number(distributed, "seed")]
    elif kind == "ordered":
        order = _describe_plain_order(loader)
    return Dealing(
        kind=kind,
        batch_size=None if inner is None else _batch_size_of(inner),
        replicas=replicas,
        order=order,
        interleaved=inner is not None and reads_a_stream(inner) and inner.num_workers > 1,
    )


def counts_rows(dealt: Dealing) -> bool:
    """Whether the position of such a loader may have to be found again from its batches."""
    return dealt["kind"] in ("ordered", "stream")


def has_other_batches(saved: Dealing, live: Dealing) -> bool:
    """Whether the batch size, or the number of a DistributedSampler's replicas, is not the saved one."""
    return saved["batch_size"] != live["batch_size"] or has_other_replicas(saved, live)


def has_other_replicas(saved: Dealing, live: Dealing) -> bool:
    """Whether a DistributedSampler deals to another number of replicas. A loader without one counts as one replica."""
    return (saved["replicas"] or 1) != (live["replicas"] or 1)


def has_same_order(saved: Dealing, live: Dealing) -> bool:
    """Whether both loaders can be dealt anew, and draw the same indices in an epoch from the same random state."""
    return saved["kind"] == live["kind"] and saved["order"] is not None and saved["order"] == live["order"]


def sampler_of(loader: Any) -> Any:
    """The sampler that a DataLoader draws single indices from, or None if it has a batch sampler of an unknown kind."""
    batch_sampler = loader.batch_sampler
    if batch_sampler is None:
        return loader.sampler
    if type(batch_sampler) is data.BatchSampler or is_exactly(batch_sampler, "torchdata", "BatchSampler"):
        return batch_sampler.sampler
    return None


def reads_a_stream(loader: object) -> bool:
    """Whether this is a DataLoader over an iterable dataset."""
    return isinstance(getattr(loader, "dataset", None), data.IterableDataset)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _kind_of(loader: Any, state: Any) -> LoaderKind:
    if not keeps_position(loader):
        return _kind_by_sampler(loader)
    if not _has_torchdata_method(loader, "state_dict"):
        return "cursor"

    has_dataset_state = is_stateful(loader.dataset) or (bool(state) and loader_private.has_dataset_state(state))
    if not has_dataset_state:
        return _kind_by_sampler(loader)
    if state and loader_private.batches_since_snapshot(state):
        return "opaque"
    if not reads_a_stream(loader) and _kind_by_sampler(loader) == "stream":
        return "opaque"  # Beside the dataset's state there is a count, of a sampler that may go by the rank.
    return "cursor"


def _kind_by_sampler(loader: Any) -> LoaderKind:
    """The kind of a loader whose position is no more than a count."""
    if not isinstance(loader, data.DataLoader) or reads_a_stream(loader):
        return "stream"
    iterates_as_usual = type(loader).__iter__ is data.DataLoader.__iter__ or _has_torchdata_method(loader, "__iter__")
    if not iterates_as_usual or not getattr(loader, "in_order", True):
        return "stream"

    sampler = sampler_of(loader)
    if getattr(type(sampler), "__iter__", None) is data.DistributedSampler.__iter__:
        return "distributed"
    if is_exactly(sampler, "torchdata", "StatefulDistributedSampler"):
        return "distributed"
    if loader.batch_sampler is None:  # The dataset's items may be batches.
        return "stream"
    if type(sampler) in _PLAIN_SAMPLERS:
        return "ordered"
    if is_exactly(sampler, "torchdata", "RandomSampler") and type(loader.batch_sampler) is not data.BatchSampler:
        return "ordered"
    return "stream"


def _has_torchdata_method(loader: object, name: str) -> bool:
    """Whether this is torchdata's loader, and no subclass has replaced that method."""
    return is_torchdata_loader(loader) and getattr(type(loader), name).__module__.startswith("torchdata.")


def _describe_plain_order(loader: Any) -> list[Any]:
    """All that a plain sampler's order depends on, besides the random state.

    How many numbers a loader draws before its sampler does depends on its class and on its workers.
    """
    sampler = sampler_of(loader)
    is_torchdata = is_torchdata_loader(loader)
    return [
        length_of(loader.dataset),
        len(sampler),
        type(sampler).__name__,
        is_torchdata,
        is_torchdata and loader.num_workers > 0,
        bool(loader.persistent_workers),
    ]


def _batch_size_of(loader: Any) -> int | None:
    return _whole_number(getattr(loader, "batch_sampler", None), "batch_size")


def _whole_number(owner: object, name: str) -> int | None:
    """An attribute as a plain int, or None if it is missing or something else, as it may be in a subclass."""
    value: Any = getattr(owner, name, None)
    return int(value) if hasattr(value, "__index__") else None
