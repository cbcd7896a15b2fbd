"""The view of a GeminiDDP. A trained parameter is stored as its master weights, if it has any."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from streamckpt.base.errors import LayoutError
from streamckpt.format.names import EntryPath, encode_key, show_path
from streamckpt.state.adapters.gemini import chunks, dropout, hooks
from streamckpt.state.adapters.gemini.tensor_parallel import is_reshaped, tensor_parallel_part
from streamckpt.state.adapters.module import ModuleView, ParameterMember, has_extra_state
from streamckpt.state.compat import torch_private
from streamckpt.state.compat.class_names import is_a
from streamckpt.state.compat.torch_private import EXTRA_STATE
from streamckpt.state.tensors.bits import DTYPE_NAMES
from streamckpt.state.tensors.layout import Layout, is_flat, local_shape
from streamckpt.state.tensors.shards import EVERYWHERE, PlacedTensor


def has_chunked_parameters(module: nn.Module) -> bool:
    """Whether a GeminiDDP has put any of the module's own parameters into a chunk."""
    return any(map(chunks.is_chunked, torch_private.own_parameters(module).values()))


class GeminiView(ModuleView):
    """The view of a model that has chunked parameters, read from this rank's chunks. `state_dict()` would gather them.

    As in Gemini's own `state_dict()`, the submodules' hooks do not run. Their parameters may have no memory.
    """

    def read(self) -> None:
        hooks.warn_of_skipped_hooks(self.tree)
        self._geminis: list[Any] = []
        self._segments: dict[int, tuple[chunks.Segment, torch.dtype]] = {}  # With its dtype in Gemini's state dict.
        self._plain: dict[int, torch.Tensor] = {}  # By the id of one of ColossalAI's tensors.
        self._chunked: dict[EntryPath, nn.Parameter] = {}
        for module in self.submodules:
            if is_a(module, *chunks.GEMINI):
                self._add_chunks(module)

        for module, _, prefix in self.tree.nodes:
            for name, parameter in torch_private.own_parameters(module).items():
                if parameter is not None:
                    self._add_parameter((*prefix, encode_key(name)), module, parameter)
            for name, buffer in torch_private.own_buffers(module).items():
                if buffer is not None and name not in torch_private.unsaved_buffer_names(module):
                    self.items[(*prefix, encode_key(name))] = self._as_plain(buffer)
            if has_extra_state(module):
                self.items[(*prefix, EXTRA_STATE)] = module.get_extra_state()
                self.optional.add((*prefix, EXTRA_STATE))

    def load(self, restored: dict[EntryPath, Any]) -> None:
        """Sets the extra state, and refreshes Gemini's copies of the weights. The segments are filled already."""
        for gemini in self._geminis:
            chunks.refresh_copies(gemini)
        self.set_extra_states(restored)

    def random_states(self) -> dict[str, Any]:
        return dropout.states_of(self.tree)

    def set_random_states(self, states: dict[str, Any]) -> None:
        dropout.set_states(self.tree, states)

    def take_layouts(self, take: Callable[[EntryPath], Layout | None]) -> None:
        """A declared layout describes the parameter as its layer has it, and the segment is a range of that."""
        placed: dict[int, PlacedTensor] = {}  # By the id of a parameter, since either name of a tied one may have it.
        for path, parameter in self._chunked.items():
            declared = None if is_reshaped(parameter) else take(path)
            if declared is not None:
                _check_fit(path, parameter, declared)
                segment, _ = self._segments[id(parameter)]
                placed[id(parameter)] = PlacedTensor(self.items[path].tensor, declared.flat(*segment.elements))
        for number, (piece, member) in enumerate(self.parameters):
            item = placed.get(id(self._chunked.get(member.path)))
            if item is not None:
                self.items[member.path] = item
                self.parameters[number] = (piece, member._replace(layout=item.layout, declared_ranks=EVERYWHERE))

    def _add_chunks(self, gemini: Any) -> None:
        self._geminis.append(gemini)
        chunks.wait_for_prefetches(gemini)
        for parameter_id, segment in chunks.segments_of(gemini).items():
            # Gemini's own state dict has the master weights in full precision only where it need not gather them.
            is_exact = segment.chunk.keep_gathered and gemini.chunk_manager.reuse_fp16_chunk
            self._segments[parameter_id] = (segment, torch.float32 if is_exact else gemini.mixed_precision)
        if gemini.master_weights:
            # Low-precision weights fit the masters. Buffers and frozen weights are rounded, as when they were wrapped.
            low_precision = DTYPE_NAMES[gemini.mixed_precision]
            self.implied_casts |= {(low_precision, "float32"), ("float32", low_precision)}
            self.working_dtype = low_precision

    def _add_parameter(self, path: EntryPath, owner: nn.Module, parameter: nn.Parameter) -> None:
        if id(parameter) not in self._segments and chunks.is_chunked(parameter):  # Its GeminiDDP lies outside.
            self._add_chunks(chunks.gemini_of(parameter))
        if id(parameter) not in self._segments:
            self._add_unchunked_parameter(path, owner, parameter)
            return
        segment, state_dict_dtype = self._segments[id(parameter)]
        piece = chunks.piece_of(segment)
        self._chunked[path] = parameter
        self.items[path] = piece
        self.place(path, PlacedTensor(piece, segment.layout, segment.declared_ranks), parameter)
        if state_dict_dtype != piece.dtype:
            self.state_dict_dtypes[path] = state_dict_dtype
        member = ParameterMember(
            path, trainable=True, layout=segment.layout, declared_ranks=segment.declared_ranks, steps_when_empty=False
        )
        self.parameters.append((piece, member))

    def _add_unchunked_parameter(self, path: EntryPath, owner: nn.Module, parameter: nn.Parameter) -> None:
        """Adds a parameter that is frozen, that Gemini was told to ignore, or that lies outside the GeminiDDP."""
        plain = self._as_plain(parameter)
        self.items[path] = plain
        member = ParameterMember(path, parameter.requires_grad)
        if is_reshaped(parameter):
            part = tensor_parallel_part(owner, parameter)
            layout = part.layout.flat(0, plain.numel())  # Only a flat layout may be followed by padding.
            member = member._replace(layout=layout, declared_ranks=part.ranks)
            self.place(path, PlacedTensor(plain, layout, part.ranks), parameter)
        self.parameters.append((parameter, member))

    def _as_plain(self, tensor: torch.Tensor) -> torch.Tensor:
        """The memory of a tensor, without ColossalAI's subclass, which makes some in-place operations return a copy."""
        if not is_a(tensor, "colossalai", "ColoTensor"):
            return tensor
        return self._plain.setdefault(id(tensor), tensor.data)


def _check_fit(path: EntryPath, parameter: nn.Parameter, layout: Layout) -> None:
    selected = local_shape(layout)
    fits = parameter.numel() >= selected[0] if is_flat(layout) else parameter.shape == selected
    if not fits:
        raise LayoutError(
            f"its {show_path(path)} has shape {tuple(parameter.shape)}, but its layout selects {selected}"
        )
