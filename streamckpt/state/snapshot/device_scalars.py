"""Numbers that are stored as plain values but lie on a device, such as a loss.

Reading one would make the host wait for the device. So they are copied along with the tensors, and read in the
background.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec import Raw

from streamckpt.engine.write.writer import LateValues
from streamckpt.format.values import PLAIN_CODEC
from streamckpt.state.compat import torch_private
from streamckpt.state.tensors import device as device_module  # Tests replace its `device_of`.
from streamckpt.state.tensors.device import Device


class DeviceScalar:
    """A placeholder in a state dict, for the number that a tensor of one element holds.

    It is no dataclass, since a walk would take one apart.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def item(self) -> DeviceScalar:
        """Returns itself, so that it can also stand in for the tensor in code that calls `tensor.item()`."""
        return self


def state_without_waiting(value: object) -> dict[str, Any] | None:
    """Returns the state dict of a `GradScaler`, with a `DeviceScalar` for each number that is on a device.

    The scaler's own `state_dict()` would wait for the device. For any other object, this returns None.
    """
    return torch_private.scaler_state(value, _stand_in_if_on_device)


def _stand_in_if_on_device(tensor: torch.Tensor) -> DeviceScalar | torch.Tensor:
    return DeviceScalar(tensor) if device_module.device_of(tensor) else tensor


@dataclass
class DeviceScalars:
    """The numbers of one save that are still on a device.

    Attributes:
        values: Those that are entries of the state, by their index in the catalog.
        metrics: Those that are metrics, by name.
    """

    values: dict[int, torch.Tensor]
    metrics: dict[str, torch.Tensor]
    _host_bytes: dict[int, torch.Tensor] = field(default_factory=dict)  # By the id of each downloaded tensor.

    def by_device(self) -> dict[Device, list[torch.Tensor]]:
        """All the tensors, grouped by the device that they lie on."""
        groups = defaultdict(list)
        for tensor in [*self.values.values(), *self.metrics.values()]:
            device = device_module.device_of(tensor)
            assert device is not None
            groups[device].append(tensor)
        return groups

    def download(self, device: Device, tensors: list[torch.Tensor]) -> None:
        """Queues one copy of all the numbers of `device` on its side stream."""
        # Only a tensor with a dimension, and with a stride of 1 in it, can be viewed as bytes.
        device_bytes = [tensor.as_strided((1,), (1,)).view(torch.uint8) for tensor in tensors]
        sizes = [tensor.itemsize for tensor in tensors]
        downloaded = device.download(device_bytes).split(sizes)
        for tensor, host_bytes in zip(tensors, downloaded, strict=True):
            self._host_bytes[id(tensor)] = host_bytes

    def read(self) -> LateValues:
        """Encodes the downloaded numbers. Their copies must have ended."""
        return LateValues(
            values={index: self._encode(tensor) for index, tensor in self.values.items()},
            metrics={name: self._encode(tensor) for name, tensor in self.metrics.items()},
        )

    def _encode(self, tensor: torch.Tensor) -> Raw:
        # The numbers arrive end to end, so only a copy of one is sure to be aligned for its dtype.
        aligned = self._host_bytes[id(tensor)].clone()
        number = aligned.view(tensor.dtype).item()
        return Raw(PLAIN_CODEC.dumps(number))
