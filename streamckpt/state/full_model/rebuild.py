"""Building a plain copy of a wrapped model around given tensors, with nothing of its wrappers left."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from streamckpt.base.errors import warn
from streamckpt.format.names import EntryPath
from streamckpt.state.adapters import registry
from streamckpt.state.adapters.module import ModuleView, key_name
from streamckpt.state.compat import torch_private
from streamckpt.state.tensors.bits import ORDINARY_TYPES


def rebuild(view: ModuleView, full: Mapping[str, Any], convert: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """An independent, unwrapped copy of a model.

    It runs no constructor, so it needs no constructor's arguments and draws no random numbers.

    Args:
        view: The view of the live model.
        full: Its full state dict, by the keys of the unwrapped model.
        convert: Gives each parameter and buffer the device and dtype that it is to have in the copy.
    """
    return _ModelCopier(view, full, convert).build()


class _ModuleCopy(NamedTuple):
    """A submodule that is no wrapper, its first path, and its copy, which starts out with no attributes at all."""

    original: nn.Module
    path: EntryPath
    shell: nn.Module


class _ModelCopier:
    """Copies one model. It first makes every module and tensor of the copy, and then fills in the modules' attributes.

    The attributes are deep copies, with a memo that maps the original's modules and tensors to the copy's. So whatever
    refers to one of those, such as a hook, refers to its counterpart in the copy.
    """

    def __init__(
        self, view: ModuleView, full: Mapping[str, Any], convert: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self._view = view
        self._full = full
        self._convert = convert
        self._memo: dict[int, Any] = {}
        self._unlisted: dict[int, torch.Tensor] = {}  # By the id of a live parameter, so that tied ones stay tied.

    def build(self) -> nn.Module:
        modules = self._make_shells()
        parameters = self._make_parameters()
        buffers = []
        for module in modules:
            self._redirect_parameters(module.original, parameters.get(module.path, {}))
            buffers.append(self._make_buffers(module))
        for module, own_buffers in zip(modules, buffers, strict=True):
            self._fill(module, parameters.get(module.path, {}), own_buffers)
        root: nn.Module = self._memo[id(self._view.module)]
        return root

    def _make_shells(self) -> list[_ModuleCopy]:
        """Makes an empty module for each one that is no wrapper. A wrapper's counterpart is that of what it wraps."""
        tree = self._view.tree
        # The walk is reversed so that a shared module ends up with its first path.
        originals = {id(each): (each, path) for each, _, path in reversed(tree.nodes) if tree.unwrap(each) is each}
        copies = {}
        for key, (original, path) in originals.items():
            shell = object.__new__(registry.own_class(original))
            copies[key] = _ModuleCopy(original, path, shell)
        for module in tree.modules:
            self._memo[id(module)] = copies[id(tree.unwrap(module))].shell
        return list(copies.values())

    def _make_parameters(self) -> dict[EntryPath, dict[str, nn.Parameter]]:
        """The copy's parameters, by the path of their module and then by name. Tied ones stay tied."""
        parameters: dict[EntryPath, dict[str, nn.Parameter]] = {}
        for live, member in self._view.parameters:
            tensor = self._full.get(key_name(member.path), self._view.items.get(member.path))
            if tensor is None:
                tensor = self._copy_of_unlisted(live, member.path)
            if tensor is None:
                continue
            if id(tensor) not in self._memo:
                self._memo[id(tensor)] = nn.Parameter(self._convert(tensor), requires_grad=member.trainable)
            path = self._view.tree.path_in_module(member.path)
            parameters.setdefault(path[:-1], {})[key_name(path[-1:])] = self._memo[id(tensor)]
        return parameters

    def _copy_of_unlisted(self, live: torch.Tensor, path: EntryPath) -> torch.Tensor | None:
        """The values of a parameter that a hook renames or leaves out of the state dict. None if it is sharded."""
        if type(self._view) is not ModuleView or type(live) not in ORDINARY_TYPES:
            warn(f"The static model lacks {key_name(path)}, which is sharded and not in the model's state_dict().")
            return None
        if id(live) not in self._unlisted:
            self._unlisted[id(live)] = live.detach().clone()
        return self._unlisted[id(live)]

    def _redirect_parameters(self, original: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
        """Has references to a module's live parameters, which may be shards, lead to the copy's."""
        for name, live in torch_private.own_parameters(original).items():
            if live is not None and name in parameters:
                self._memo[id(live)] = parameters[name]

    def _make_buffers(self, module: _ModuleCopy) -> dict[str, Any]:
        """The copy's buffers for one module. A non-persistent one is in no state dict, so the live one is cloned."""
        buffers: dict[str, Any] = {}
        for name, live in torch_private.own_buffers(module.original).items():
            if live is None:
                buffers[name] = None
                continue
            if id(live) not in self._memo:
                tensor = self._full.get(key_name((*module.path, name)))
                if tensor is None:
                    tensor = live.detach().clone()
                self._memo[id(live)] = self._convert(tensor)
            buffers[name] = self._memo[id(live)]
        return buffers

    def _fill(self, module: _ModuleCopy, parameters: dict[str, nn.Parameter], buffers: dict[str, Any]) -> None:
        """Gives a shell the attributes of its original, except those that a framework has added."""
        original = module.original
        live_parameters = torch_private.own_parameters(original)
        unset_parameters = {name: None for name, value in live_parameters.items() if value is None}
        # With these in the memo, the deep copies below give the shell its new tables of parameters and buffers.
        self._memo[id(live_parameters)] = parameters | unset_parameters
        self._memo[id(torch_private.own_buffers(original))] = buffers
        self._copy_hooks(original)
        for name, value in vars(original).items():
            if not registry.is_framework_attribute(name) and name not in parameters:
                vars(module.shell)[name] = self._copy(value)

    def _copy_hooks(self, original: nn.Module) -> None:
        """Puts copies of a module's tables of hooks into the memo, with only the user's hooks in them."""
        tables = torch_private.hook_tables(original)
        framework_ids = set()  # Some tables hold only flags about a hook, under the same id. Those go with it.
        for table in tables:
            framework_ids |= {key for key, hook in table.items() if registry.is_framework_hook(hook)}
        for table in tables:
            kept = [(key, self._copy(hook)) for key, hook in table.items() if key not in framework_ids]
            self._memo[id(table)] = OrderedDict(kept)

    def _copy(self, value: Any) -> Any:
        value = torch_private.uncompiled(value)
        if isinstance(value, torch.Tensor) and id(value) not in self._memo and not value.is_leaf:
            return value.detach().clone()  # deepcopy refuses a tensor that was computed with gradients.
        try:
            return copy.deepcopy(value, self._memo)
        except (TypeError, RuntimeError, copy.Error):  # A process group, a lock or a file can only be shared.
            return value
