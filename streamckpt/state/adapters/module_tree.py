"""A model's submodules, each with the name that it would have if nothing were wrapped."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from streamckpt.format.names import EntryPath, decode_key, encode_key
from streamckpt.state.compat import torch_private
from streamckpt.state.compat.class_names import ClassName, ancestry


class Wrapper(NamedTuple):
    """A kind of module that stands in for another, which it has as a child.

    Attributes:
        attribute: The name of that child.
        owner: The wrapper's class. None matches any class, and is for an attribute that no user would choose.
        in_keys: Whether the keys of the wrapper's `state_dict()` have the attribute in them.
    """

    attribute: str
    owner: ClassName | None = None
    in_keys: bool = True


class ModuleTree:
    """One walk over a model. Training waits for it at every save, so it looks up wrappers only once for each class.

    Attributes:
        root: The model, with its wrappers.
        nodes: For each submodule, the root first: the submodule, the prefix of its keys in the root's `state_dict()`,
            and its path without wrappers. A wrapper has the same path as the module in it. A shared submodule comes
            once for each of its names.
        modules: The submodules of `nodes`.
        examples: One submodule of each class.
        class_names: The names of the submodules' classes, and of all their bases.
    """

    def __init__(self, root: nn.Module, wrappers: Sequence[Wrapper]) -> None:
        self._wrappers = wrappers
        self._wrappers_by_class: dict[type, dict[str, Wrapper]] = {}
        # No user would choose these names, so they are dropped from a key wherever they appear.
        self._reserved_names = {wrapper.attribute for wrapper in wrappers if wrapper.owner is None}

        self.root = root
        self.nodes: list[tuple[nn.Module, str, EntryPath]] = []
        self._visit(root, "", ())
        self.modules = [module for module, _, _ in self.nodes]
        self.examples = list({type(module): module for module in self.modules}.values())
        self.class_names: set[ClassName] = set()
        for example in self.examples:
            self.class_names |= ancestry(example)
        self._paths_by_prefix = {prefix: path for _, prefix, path in self.nodes}
        self._item_paths: Mapping[EntryPath, EntryPath] = {}

    def renamed(
        self, rename: Callable[[EntryPath], EntryPath], item_paths: Mapping[EntryPath, EntryPath]
    ) -> ModuleTree:
        """The same tree under other names, for a model that is one rank's part of a larger one.

        `rename` gives each submodule its new path. `item_paths` then moves single items of the state dict.
        """
        tree = copy.copy(self)
        tree.nodes = [(module, prefix, rename(path)) for module, prefix, path in self.nodes]
        tree._paths_by_prefix = {prefix: path for _, prefix, path in tree.nodes}
        tree._item_paths = item_paths
        return tree

    def path_of_item(self, module_path: EntryPath, name: str) -> EntryPath:
        """The path of a submodule's own parameter or buffer."""
        path = (*module_path, encode_key(name))
        return self._item_paths.get(path, path) if self._item_paths else path

    def path_in_module(self, path: EntryPath) -> EntryPath:
        """The reverse of `path_of_item`: where an item lies that `renamed` may have moved."""
        return next((own for own, moved in self._item_paths.items() if moved == path), path)

    def path_of_key(self, key: str) -> EntryPath:
        """The path, without wrappers, of a key of the root's `state_dict()`.

        A hook or a module's own `state_dict()` may invent keys. So only the longest prefix that is a submodule's is
        translated, and the rest is split at its dots.
        """
        parent, dot, last = key.rpartition(".")
        path = self._paths_by_prefix.get(parent + dot)
        if path is not None and last and last not in self._reserved_names:  # The usual key, of a submodule's own item.
            return self.path_of_item(path, last)

        end = len(key)
        while True:
            end = key.rfind(".", 0, max(end - 1, 0)) + 1
            path = self._paths_by_prefix.get(key[:end])
            if path is not None:  # The root's prefix is empty, so this is always reached.
                break
        for name in key[end:].split("."):
            if name not in self._reserved_names:
                path = (*path, encode_key(name))
        return path

    def key_of_path(self, path: EntryPath) -> str:
        """The key that the root's `state_dict()` would have for a path, even if there is nothing there."""
        prefixes = {own_path: prefix for _, prefix, own_path in self.nodes}  # That of a wrapped module comes last.
        length = max(length for length in range(len(path)) if path[:length] in prefixes)
        return prefixes[path[:length]] + ".".join(str(decode_key(part)) for part in path[length:])

    def unwrap(self, module: nn.Module) -> nn.Module:
        """The module inside all of a submodule's wrappers. That is the submodule itself if it is no wrapper."""
        wrappers = self._wrappers_of(module)
        for name, child in torch_private.children(module).items():
            if child is not None and name in wrappers:
                return self.unwrap(child)
        return module

    def _visit(self, module: nn.Module, prefix: str, path: EntryPath) -> None:
        self.nodes.append((module, prefix, path))
        children = torch_private.children(module).items()
        if not children:
            return
        wrappers = self._wrappers_of(module)
        for name, child in children:
            if child is None:
                continue
            if name not in wrappers:
                self._visit(child, f"{prefix}{name}.", (*path, encode_key(name)))
            elif wrappers[name].in_keys:
                self._visit(child, f"{prefix}{name}.", path)
            else:
                self._visit(child, prefix, path)

    def _wrappers_of(self, module: nn.Module) -> dict[str, Wrapper]:
        """The kinds of wrapper that a module of this class may be, by the name of the child that it would wrap."""
        found = self._wrappers_by_class.get(type(module))
        if found is None:
            classes = ancestry(module)
            found = {each.attribute: each for each in self._wrappers if each.owner is None or each.owner in classes}
            self._wrappers_by_class[type(module)] = found
        return found
