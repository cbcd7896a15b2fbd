"""What the readers make of a source."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.convert.importers.paths import SourcePath
from streamckpt.state.adapters.module import PretrainedConfigs
from streamckpt.state.values.attachments import Attachment, prepare_attachments
from streamckpt.state.values.randomness import GlobalStates


class Folder:
    """A folder of a source, which keeps track of what no reader has taken.

    Attributes:
        path: Where it is.
        names: Those of the files and folders in it.
    """

    def __init__(self, path: SourcePath, names: list[str] | None = None) -> None:
        self.path = path
        self.names = path.names() if names is None else names
        self._taken: set[str] = set()
        self._subfolders: dict[str, Folder] = {}

    def take(self, name: str) -> SourcePath:
        """The path of a file that is imported."""
        self._taken.add(name)
        return self.path / name

    def take_folder(self, name: str) -> Folder:
        """A folder of which some is imported."""
        self._subfolders[name] = Folder(self.take(name))
        return self._subfolders[name]

    def put_back(self, name: str) -> None:
        """Undoes the taking of a file or folder."""
        self._taken.discard(name)
        self._subfolders.pop(name, None)

    def untaken(self) -> list[str]:
        """The names that are left in this folder itself. Hidden files, such as git's, do not count."""
        return [name for name in self.names if name not in self._taken and not name.startswith(".")]

    def left_behind(self) -> list[str]:
        """The relative names of all that is left, also in the folders that were taken."""
        names = self.untaken()
        for name, subfolder in self._subfolders.items():
            names += [f"{name}/{below}" for below in subfolder.left_behind()]
        return sorted(names)


@dataclass
class ImportSource:
    """An opened checkpoint of another tool.

    Attributes:
        kind: The name of its format, as the command prints it.
        state: Its state dicts and values, by their top-level names. The tensors are lazy or mapped where possible.
        modules: The top-level names that are known to be modules, with their configs, which may be empty.
        hub_models: The names of the modules that `save_pretrained` wrote, whose keys may not be those of their class.
        module_of_optimizer: For the top-level optimizers of which it is known, the name of the module that they train.
        attached: What is stored for the record, by name.
        random_state: The global generators, if a single process saved them.
        step: The steps that it had completed, if it says so.
        gives_default_step: Whether `step` is the default of `--step`, in place of 0.
        left_behind: The relative names of the files and folders that are not imported.
        notes: Sentences about anything else that the user must know.
    """

    kind: str
    state: dict[Any, Any] = field(default_factory=dict)
    modules: dict[str, PretrainedConfigs] = field(default_factory=dict)
    hub_models: list[str] = field(default_factory=list)
    module_of_optimizer: dict[str, str] = field(default_factory=dict)
    attached: dict[str, Attachment] = field(default_factory=dict)
    random_state: GlobalStates = field(default_factory=dict)
    step: int | None = None
    gives_default_step: bool = False
    left_behind: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_module(self, name: str, weights: dict[str, Any], configs: PretrainedConfigs | None = None) -> None:
        self.state[name] = weights
        self.modules[name] = configs or PretrainedConfigs()

    def attach_record(self, name: str, value: Any) -> None:
        """Attaches plain values, with their secrets masked."""
        try:
            self.attached |= prepare_attachments({name: value})
        except UnsupportedValueError as error:
            self.notes.append(f"{name} is left behind. {error.reason}")
