"""The adapter for MindSpeed's LayerZeRO. It only sees through the wrapper, and the user gives the layouts."""

from __future__ import annotations

from streamckpt.format.names import ONCE_STORED_WRAPPER
from streamckpt.state.adapters.base import Adapter
from streamckpt.state.adapters.module_tree import Wrapper


class LayerZeroAdapter(Adapter):
    """Keeps LayerZeRO's wrappers out of the names of entries. Unlike FSDP1's, they stay in a state dict's keys."""

    name = "LayerZeRO"
    wrappers = (Wrapper(ONCE_STORED_WRAPPER),)
