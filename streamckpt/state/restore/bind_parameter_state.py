"""Binding the optimizer state of one live parameter, such as Adam's moments and step count."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from streamckpt.base.errors import CorruptCheckpointError, StateMismatchError
from streamckpt.format.entries import Container, Entry, Slot, Tensor
from streamckpt.format.names import EntryPath, decode_key, encode_key, show_path
from streamckpt.format.typed import TENSOR
from streamckpt.state.adapters.module import ParameterMember
from streamckpt.state.adapters.parameter_state import is_shaped_like_parameter, member_part, state_part
from streamckpt.state.restore.bind_optimizer_dict import ItemBuilders, build_items
from streamckpt.state.restore.binding import BindContext, BindEntry, Binding, Builder
from streamckpt.state.restore.saved_optimizer import SavedSlot
from streamckpt.state.restore.targets import ReadyValue
from streamckpt.state.tensors.bits import DTYPES
from streamckpt.state.tensors.shards import is_dense, is_dtensor, unplaced
from streamckpt.state.tensors.subclasses import local_tensor_of
from streamckpt.state.values.containers import ABSENT, LOCAL_SHARD
from streamckpt.state.values.value_types import VALUE_CODEC


class PairedMember(NamedTuple):
    """A named parameter and its saved slot. A flat parameter, as of FSDP1 or ZeRO, holds several."""

    member: ParameterMember
    saved: SavedSlot


class _StateBuilder(Struct, frozen=True):
    """The builder of one parameter's state. A closure would give the garbage collector four objects to go through."""

    builders: ItemBuilders
    kept: dict[Any, Any]  # The live items that stay.

    def __call__(self) -> dict[Any, Any]:
        return build_items(self.builders) | self.kept


def bind_parameter_state(
    binding: Binding,
    bind_entry: BindEntry,
    parameter: torch.Tensor,
    pairs: list[PairedMember],
    live_state: dict[Any, Any] | None,
) -> Builder | None:
    """Binds the state of `parameter`. The builder returns its dict, or None if it is to have no state."""
    first = pairs[0].saved
    path = first.node.path
    if path in binding.options.afresh:
        for pair in pairs:
            binding.ledger.take_subtree(pair.saved.node)
        binding.ledger.refuse_resizing(path)
        return None
    is_never_stepped = not pairs[0].member.steps_when_empty and not local_tensor_of(parameter).numel()
    if is_never_stepped or (not parameter.numel() and _has_only_others_state(binding, first)):
        binding.ledger.take_subtree(first.node)
        return lambda: None
    keys = first.state_keys()
    if any(pair.saved.state_keys() != keys for pair in pairs):
        binding.ledger.mismatch(path, "shares a flat parameter with others that were saved with other state.")
        return None

    live_items = {encode_key(key, VALUE_CODEC): value for key, value in (live_state or {}).items()}
    skipped_before = len(binding.ledger.findings.skipped)
    builders = {}
    for key in keys:
        builders[key] = _bind_item(binding, bind_entry, key, parameter, pairs, live_items.get(key, ABSENT))
    if len(binding.ledger.findings.skipped) > skipped_before and not live_items.keys() >= builders.keys():
        # An optimizer cannot step with a part of a parameter's state, so that parameter begins afresh.
        binding.ledger.findings.afresh.append(path)
        return None
    if not any(builders.values()) and not binding.options.selects(path):
        return None

    # A live item stays if it was saved but is not restored, or if it is not selected. Any other is dropped.
    kept = {}
    for key, value in live_items.items():
        stays = builders[key] is None if key in builders else not binding.options.selects((*path, key))
        if stays:
            kept[decode_key(key, VALUE_CODEC)] = value
    if first.slot.keys is None and not kept:  # It had not been stepped when it was saved.
        return lambda: None
    return _StateBuilder(builders, kept)


def _has_only_others_state(binding: Binding, saved: SavedSlot) -> bool:
    """Whether this rank saved no state for a parameter, and some of the other ranks' is each one's own."""
    if saved.is_own:
        return False
    copies = [binding.saved.choose_copy(node) for node in saved.node.walk()]
    return any(copy and (copy.differs or getattr(copy.entry, "scope", "") == "rank_bound") for copy in copies)


def _bind_item(
    binding: Binding, bind_entry: BindEntry, key: str, parameter: torch.Tensor, pairs: list[PairedMember], live: Any
) -> Builder | None:
    """Binds one item of a parameter's state, such as `exp_avg`."""
    slot = pairs[0].saved.slot
    nodes = [pair.saved.node.children[key] for pair in pairs]
    path = nodes[0].path
    copy = binding.saved.choose_copy(nodes[0])
    if copy is None:
        raise CorruptCheckpointError(f"The checkpoint has entries below {show_path(path)}, but none for it.")
    if not binding.options.selects(path) and not nodes[0].children:
        return None
    device_for = functools.partial(_device_for, key, parameter, slot)

    entry = copy.entry
    if isinstance(entry, Tensor) and key != "step" and entry.shape == slot.shape:
        # It is shaped like its parameter, so it is sharded like it, and each member fills its own part.
        dtype = _dtype_for(parameter, slot, entry)
        target = live
        if not is_shaped_like_parameter(key, live, parameter) or live.dtype != dtype or not is_dense(live):
            device = None if is_dtensor(parameter) else device_for(entry)
            target = torch.zeros_like(parameter, dtype=dtype, device=device)
        context = BindContext(device_for=device_for)
        parts = [
            bind_entry(node.path, node, state_part(pair.member, parameter, target), context)
            for pair, node in zip(pairs, nodes, strict=True)
        ]
        return ReadyValue(target) if any(parts) else None

    if isinstance(entry, Container) and entry.type in (TENSOR, LOCAL_SHARD):
        like = member_part(pairs[0].member, parameter)
        if is_shaped_like_parameter(key, live, parameter):
            live = member_part(pairs[0].member, live)
        build = bind_entry(path, nodes[0], live, BindContext(in_state_dict=True, device_for=device_for, like=like))
        return build and (lambda: unplaced(build()))

    # The live item need not be like the saved one, so it is ignored. But a DTensor shows how to shard the result.
    if not is_dtensor(live):
        live = _factor_like(parameter, slot, entry)
    context = BindContext(in_state_dict=True, device_for=device_for)
    # It may be about this rank's part of a flat parameter. The members that it had no part of then do not count.
    own_nodes = [node for pair, node in zip(pairs, nodes, strict=True) if pair.saved.is_own]
    builders = [bind_entry(node.path, node, live, context) for node in own_nodes or nodes]
    if builders[0] is None or len(builders) == 1:
        return builders[0]
    return lambda: _common_value(path, [builder() for builder in builders if builder])


def _device_for(key: str, parameter: torch.Tensor, slot: Slot, entry: Tensor) -> torch.device:
    """State that was on its parameter's kind of device goes to the live parameter's. Any other goes to the host.

    A step count that was on the host stays there, even if its parameter has moved to a GPU.
    """
    is_step_on_host = key == "step" and entry.device == "cpu"
    if entry.device == slot.device and not is_step_on_host:
        return parameter.device
    return torch.device("cpu")


def _dtype_for(parameter: torch.Tensor, slot: Slot, entry: Tensor) -> torch.dtype:
    """State that was saved in its parameter's dtype takes the live parameter's. Any other keeps its own."""
    return parameter.dtype if entry.dtype == slot.dtype else DTYPES[entry.dtype]


def _factor_like(parameter: Any, slot: Slot, entry: Entry) -> Any:
    """A tensor for state that is its parameter reduced along some dimensions, as Adafactor's is. Otherwise ABSENT."""
    if not isinstance(entry, Tensor) or not entry.shape or len(entry.shape) != parameter.ndim:
        return ABSENT
    if is_dtensor(parameter) and not entry.shared:  # It was each rank's own plain tensor, or one was saved unsharded.
        return ABSENT
    if any(extent not in (1, full) for extent, full in zip(entry.shape, parameter.shape, strict=True)):
        return ABSENT
    dtype = _dtype_for(parameter, slot, entry)
    if not is_dtensor(parameter):
        return parameter.new_zeros(entry.shape, dtype=dtype) if entry.device == slot.device else ABSENT

    from torch.distributed.tensor import Replicate, zeros

    reduced_dims = {dim for dim, extent in enumerate(entry.shape) if extent != parameter.shape[dim]}
    placements = []
    for placement in parameter.placements:
        is_reduced = getattr(placement, "dim", None) in reduced_dims
        placements.append(Replicate() if is_reduced else placement)
    return zeros(entry.shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)


def _common_value(path: EntryPath, values: list[Any]) -> Any:
    """The one value, such as a step count, that all members of a flat parameter must have been saved with."""
    first = values[0]
    for value in values[1:]:
        is_equal = torch.equal(value, first) if isinstance(value, torch.Tensor) else value == first
        if not is_equal:
            name = show_path(path)
            raise StateMismatchError(
                f"{name} differs from that of another parameter in the same flat parameter.",
                path=name,
                remedy="Wrap the model with use_orig_params=True.",
            )
    return first
