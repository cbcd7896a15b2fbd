"""Reading the live objects of a state, so that a quick look and a full one together call each `state_dict()` once."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from streamckpt.state.adapters import registry
from streamckpt.state.adapters.module import ModuleView, plain_state_dict
from streamckpt.state.adapters.optimizer import OptimizerView
from streamckpt.state.adapters.registry import ModuleSurvey

# The state dict of an object that is no module, and its view if it is an optimizer.
StatefulReading = tuple[Any, OptimizerView | None]


class ModuleReading(NamedTuple):
    """A model, read only as far as its state dict. That is None if a framework reads it in its own way."""

    survey: ModuleSurvey
    state_dict: dict[str, Any] | None


class StateReader:
    """Reads objects for one save or restore. What was read ahead is not read again when it is next asked for.

    That matters because a `state_dict()` may run a collective, and only some ranks may need the full look.
    """

    def __init__(self) -> None:
        # All are by the object's id. They keep the object too, so that no other can get that id.
        self.views: dict[int, ModuleView] = {}
        self._modules: dict[int, ModuleReading] = {}
        self._others: dict[int, tuple[Any, list[StatefulReading]]] = {}

    def read_module_ahead(self, module: nn.Module) -> ModuleReading:
        if id(module) not in self._modules:
            survey = registry.survey_module(module)
            has_outline = survey.view_class is ModuleView or survey.view_class.has_outline
            state_dict = plain_state_dict(module) if has_outline else None
            self._modules[id(module)] = ModuleReading(survey, state_dict)
        return self._modules[id(module)]

    def read_module(self, module: nn.Module) -> ModuleView:
        """The view of a module. Each module is read only once."""
        if id(module) not in self.views:
            reading = self._modules.get(id(module)) or ModuleReading(registry.survey_module(module), None)
            self.views[id(module)] = reading.survey.read(reading.state_dict)
        return self.views[id(module)]

    def read_stateful_ahead(self, value: Any) -> StatefulReading:
        reading = registry.read_stateful(value)
        _, readings = self._others.setdefault(id(value), (value, []))
        readings.append(reading)
        return reading

    def read_stateful(self, value: Any) -> StatefulReading:
        _, readings = self._others.get(id(value), (value, []))
        return readings.pop(0) if readings else registry.read_stateful(value)
