"""The view of a model that has Megatron's modules in it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.format.names import EntryPath
from streamckpt.state.adapters.megatron import fsdp, offload
from streamckpt.state.adapters.megatron.buffers import Buffers
from streamckpt.state.adapters.megatron.placement import Placement, own_tensors
from streamckpt.state.adapters.module import ModuleView, key_name
from streamckpt.state.adapters.module_tree import ModuleTree
from streamckpt.state.compat.class_names import classes_of, is_a, is_any_of
from streamckpt.state.tensors.layout import Layout
from streamckpt.state.tensors.shards import PlacedTensor
from streamckpt.state.tensors.subclasses import local_tensor_of

# A layout here says nothing of the other ranks, so a save compares equal shards before it takes them for replicas.
_DECLARED_RANKS = 1
# The wrappers whose `state_dict()` is that of the module inside.
SILENT_WRAPPERS = classes_of("megatron", "_BaseDataParallel", "Float16Module")


class _Survey(NamedTuple):
    """What Megatron has told of a model. It holds while `signs`, which are about each tensor, stay the same."""

    signs: list[tuple[int, torch.Size, int]]
    placement: Placement
    buffers: Buffers


# Asking Megatron again would cost each save milliseconds for each layer.
_surveys: weakref.WeakKeyDictionary[nn.Module, _Survey] = weakref.WeakKeyDictionary()


class MegatronView(ModuleView):
    """The view of one rank's part of a model. Its state dict has the shards, and this adds global names and layouts."""

    has_outline = True

    @classmethod
    def outline_facts(cls, tree: ModuleTree) -> Any:
        return _survey_of(tree, _tensors_of(tree))

    def read(self) -> None:
        self._read_ahead = self.read_state_dict()  # This comes first, as in `ModuleView.read`.
        tensors = _tensors_of(self.tree)
        _, placement, self._buffers = _survey_of(self.tree, tensors)
        self.tree = self.tree.renamed(placement.global_path, placement.item_paths)
        super().read()

        for path, name, tensor in tensors:
            if id(tensor) in placement.layouts:
                placed = PlacedTensor(tensor, placement.layouts[id(tensor)], _DECLARED_RANKS)
                self.place(self.tree.path_of_item(placement.global_path(path), name), placed, tensor)
        for number, (tensor, member) in enumerate(self.parameters):
            member = member._replace(
                layout=placement.layouts.get(id(tensor)),
                declared_ranks=_DECLARED_RANKS,
                padding_multiple=placement.padding_multiples.get(id(tensor), 0),
            )
            self.parameters[number] = (tensor, member)

    def items_to_save(self) -> Mapping[EntryPath, Any]:
        """With `overlap_param_gather`, only the elements that a rank steps itself are up to date after a step."""
        items = dict(self.items)
        parts: dict[int, PlacedTensor] = {}  # The names of a tied parameter get the same one.
        for parameter, member in self.parameters:
            if id(parameter) in self._buffers.gathered_late and member.path in items:
                start, stop = self._buffers.own_elements[id(parameter)]
                layout = (member.layout or Layout(parameter.shape)).flat(start, stop)
                part = PlacedTensor(parameter.detach().view(-1)[start:stop], layout, _DECLARED_RANKS)
                items[member.path] = parts.setdefault(id(parameter), part)
        return items

    def state_dict_to_load(self, restored: Mapping[EntryPath, Any], without: Container[EntryPath] = ()) -> Any:
        """torch's load passes over the `load_state_dict` of a wrapper inside another module, and so needs its name."""
        state_dict = super().state_dict_to_load(restored, without)
        for module, prefix, _ in reversed(self.tree.nodes):
            if prefix and is_any_of(module, SILENT_WRAPPERS):
                items = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
                state_dict.update({f"{prefix}module.{key.removeprefix(prefix)}": item for key, item in items.items()})
        return state_dict

    def before_restore(self) -> None:
        self._buffers.wait_for_gathers()

    @torch.no_grad()
    def after_restore(self, restored: Container[EntryPath], is_restored: Callable[[torch.Tensor], bool]) -> None:
        """Copies the weights into what an optimizer steps in their place, or the next step would undo the restore."""
        masters = []
        for parameter, member in self.parameters:
            master = getattr(parameter, "main_param", None)
            if master is None or is_restored(master):
                continue
            weight = local_tensor_of(parameter)
            if id(parameter) in self._buffers.own_elements:
                weight = weight.view(-1)[slice(*self._buffers.own_elements[id(parameter)])]
            masters.append(_Follower(local_tensor_of(master), weight, member.path in restored))
        _update(masters)

        if self._buffers.own_elements:  # Only a distributed optimizer is offloaded.
            _update(self._offloaded_copies(is_restored))

    def _offloaded_copies(self, is_restored: Callable[[torch.Tensor], bool]) -> list[_Follower]:
        """The copies on the host of this model's parameters and masters, except those that the restore has filled."""
        parameters = [parameter for parameter, _ in self.parameters]
        masters = [getattr(parameter, "main_param", None) for parameter in parameters]
        held = [tensor for tensor in parameters + masters if tensor is not None]
        storages = {id(local_tensor_of(tensor).untyped_storage()) for tensor in held}
        return [
            _Follower(copy, original, is_restored=False)
            for copy, original in offload.copies()
            if id(original.untyped_storage()) in storages and not is_restored(copy)
        ]


class _Follower(NamedTuple):
    """A copy that the restore has left out, the weight that it stands for, and whether that is known to be restored."""

    copy: torch.Tensor
    weight: torch.Tensor
    is_restored: bool


def _update(followers: list[_Follower]) -> None:
    """Sets copies to their weights. If all round to those already they are the more precise, as after another load."""
    are_equal = [torch.equal(copy.to(weight), weight) for copy, weight, _ in followers]
    if all(are_equal):
        return
    for (copy, weight, is_restored), is_equal in zip(followers, are_equal, strict=True):
        if is_restored or not is_equal:  # The module's own load may have set it from another name.
            copy.copy_(weight)


class FsdpView(MegatronView):
    """The view of a model in one of Megatron's wrappers for FSDP. Under Megatron-FSDP, its items are the masters."""

    has_outline = False

    def read(self) -> None:
        super().read()
        self.parameters = [
            (parameter, member._replace(steps_when_empty=fsdp.wrapper_of(parameter) is None))
            for parameter, member in self.parameters
        ]

    def load(self, restored: dict[EntryPath, Any]) -> None:
        """Sets the extra state. The shards hold their values already, and the wrappers' own loads would skip it."""
        self.set_extra_states(restored)

    def before_restore(self) -> None:
        for wrapper in self._megatron_fsdp():
            wrapper.synchronize_param_gather()  # This drops the parameters that are gathered.

    def after_restore(self, restored: Container[EntryPath], is_restored: Callable[[torch.Tensor], bool]) -> None:
        super().after_restore(restored, is_restored)
        for wrapper in self._megatron_fsdp():
            wrapper.install_optimized_model_weights()

    def _megatron_fsdp(self) -> set[Any]:
        return {fsdp.wrapper_of(parameter) for parameter, _ in self.parameters} - {None}


def _tensors_of(tree: ModuleTree) -> list[tuple[EntryPath, str, torch.Tensor]]:
    """Each parameter and buffer, after the path of its module and its name there."""
    return [(path, name, tensor) for module, _, path in tree.nodes for name, tensor in own_tensors(module)]


def _survey_of(tree: ModuleTree, tensors: list[tuple[EntryPath, str, torch.Tensor]]) -> _Survey:
    # A wrapper for data parallelism gives each parameter a `main_grad`, even if it is not in the tree.
    signs = [(id(tensor), tensor.shape, id(getattr(tensor, "main_grad", None))) for _, _, tensor in tensors]
    survey = _surveys.get(tree.root)
    if survey is None or survey.signs != signs:
        for path, name, tensor in tensors:
            _refuse_quantized((*path, name), tensor)
        survey = _Survey(signs, Placement(tree), Buffers(tree))
        _surveys[tree.root] = survey
    return survey


def _refuse_quantized(path: EntryPath, tensor: torch.Tensor) -> None:
    if is_a(tensor, "transformer_engine", "QuantizedTensor") or is_a(tensor, "transformer_engine", "Float8Tensor"):
        raise UnsupportedValueError(
            f"{key_name(path)} is one of Transformer Engine's quantized parameters, which streamckpt cannot store",
            remedy="Turn off fp8_param and fp4_param. Computing in those formats needs neither.",
        )
