"""Random generators: the global ones, which every checkpoint has, and the ones that users put in their state."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from streamckpt.base.errors import UnsupportedValueError
from streamckpt.format.value_types import ValueType

# The states of the global generators as they are stored: under "python", "numpy" and "torch", and for devices under
# the names that `_name_devices` gives.
GlobalStates = dict[str, Any]

# A checkpoint names its NumPy bit generator, and no such name is ever imported. So only these can be stored.
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


# The global generators.


def get_global(devices: Sequence[torch.device] | None = None) -> GlobalStates:
    """The states of the host's global generators and of those of `devices`. None stands for all devices.

    The devices are left out if this process has not started its accelerator.
    """
    states = pack_global(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state())
    module = _started_accelerator()
    if module is not None:
        for name, device in _name_devices(devices).items():
            states[name] = pack_torch_state(module.get_rng_state(device))
    return states


def pack_global(
    python: tuple[Any, ...], numpy: Any, cpu: torch.Tensor, devices: Sequence[tuple[str, torch.Tensor]] = ()
) -> GlobalStates:
    """The stored form of the states that the generators themselves gave. `devices` has each one's type and state."""
    states = {"python": _pack_python_state(python), "numpy": numpy, "torch": pack_torch_state(cpu)}
    names = _name_devices([torch.device(device_type) for device_type, _ in devices])
    for name, (_, state) in zip(names, devices, strict=True):
        states[name] = pack_torch_state(state)
    return states


def set_global(states: GlobalStates, devices: Sequence[torch.device] | None = None) -> None:
    """Sets each global generator that `states` has a state for.

    Devices are matched by their order, so they need not have the numbers that they had in `get_global`.
    """
    if "python" in states:
        random.setstate(_unpack_python_state(states["python"]))
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "torch" in states:
        torch.set_rng_state(unpack_torch_state(states["torch"]))
    for name, device in _name_devices(devices).items():
        if name in states and torch.accelerator.is_available():
            torch.get_device_module(device).set_rng_state(unpack_torch_state(states[name]), device)


def devices_without_state(states: GlobalStates, devices: Sequence[torch.device]) -> list[torch.device]:
    """The devices that `states` has no state for, though it has one for another device of their type."""
    named = _name_devices(devices)  # The first device's name is its type.
    return [device for name, device in named.items() if name not in states and device.type in states]


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Puts all global generators back to their present states when the block ends."""
    states = get_global()
    try:
        yield
    finally:
        set_global(states)


def _started_accelerator() -> Any:
    """The accelerator's module, such as `torch.cuda`, if this process uses it and it has generators. Otherwise None.

    Asking an unused accelerator for its random state would start it.
    """
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    module = torch.get_device_module(accelerator)
    is_started = getattr(module, "is_initialized", getattr(module, "is_available", None))
    if is_started is not None and is_started() and hasattr(module, "get_rng_state"):
        return module
    return None


def _all_devices() -> list[torch.device]:
    """Every device of the accelerator, if this process uses it.

    A generator's state lives on the host, so reading and setting it opens no context on its device.
    """
    module = _started_accelerator()
    if module is None:
        return []
    device_type = module.__name__.rpartition(".")[2]  # Such as "cuda", from "torch.cuda".
    return [torch.device(device_type, index) for index in range(module.device_count())]


def _name_devices(devices: Sequence[torch.device] | None) -> dict[str, torch.device]:
    """Names each device by its place in the list: cuda, cuda+1, cuda+2. None stands for all devices."""
    if devices is None:
        devices = _all_devices()
    named = {}
    for place, device in enumerate(devices):
        name = f"{device.type}+{place}" if place else device.type
        named[name] = device
    return named


# The stored forms of their states.


def _pack_python_state(state: tuple[Any, ...]) -> list[Any]:
    version, words, next_gaussian = state
    return [version, np.array(words, np.uint32), next_gaussian]


def _unpack_python_state(state: list[Any]) -> tuple[Any, ...]:
    version, words, next_gaussian = state
    return version, tuple(words.tolist()), next_gaussian


def pack_torch_state(state: torch.Tensor) -> bytes:
    """The stored form of a torch generator's state."""
    return state.cpu().numpy().tobytes()


def unpack_torch_state(state: bytes) -> torch.Tensor:
    """The reverse of `pack_torch_state`."""
    # memoryview refuses a number from a malformed checkpoint, which bytearray would take as a size to allocate.
    return torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8)


def _checked_numpy_state(state: Any) -> Any:
    """Returns `state` if a generator can be built from it again."""
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise UnsupportedValueError(
            f"a NumPy generator can only be stored if its bit generator is one of {', '.join(_BIT_GENERATORS)}"
        )
    return state


# Generators as values.


def _split_torch(generator: torch.Generator) -> list[Any]:
    return [generator.device.type, pack_torch_state(generator.get_state())]


def _join_torch(parts: list[Any]) -> torch.Generator:
    device_type = parts[0]
    try:
        generator = torch.Generator(device_type)
    except RuntimeError:
        raise UnsupportedValueError(f"a generator for {device_type!r} needs that device. Exclude it") from None
    return generator.set_state(unpack_torch_state(parts[1]))


def _split_python(generator: random.Random) -> list[Any]:
    return _pack_python_state(generator.getstate())


def _join_python(state: list[Any]) -> random.Random:
    generator = random.Random(0)
    generator.setstate(_unpack_python_state(state))
    return generator


def _split_numpy(generator: np.random.Generator) -> Any:
    return _checked_numpy_state(generator.bit_generator.state)


def _join_numpy(state: Any) -> np.random.Generator:
    bit_generator = _BIT_GENERATORS[state["bit_generator"]](0)
    bit_generator.state = state
    return np.random.Generator(bit_generator)


def _split_numpy_legacy(generator: np.random.RandomState) -> Any:
    return _checked_numpy_state(generator.get_state(legacy=False))


def _join_numpy_legacy(state: Any) -> np.random.RandomState:
    bit_generator = _BIT_GENERATORS[state["bit_generator"]](0)
    generator = np.random.RandomState(bit_generator)
    generator.set_state(state)
    return generator


GENERATOR_VALUE_TYPES = [
    ValueType("torch.Generator", torch.Generator, split=_split_torch, join=_join_torch),
    ValueType("Random", random.Random, split=_split_python, join=_join_python),
    ValueType("numpy.Generator", np.random.Generator, split=_split_numpy, join=_join_numpy),
    ValueType("numpy.RandomState", np.random.RandomState, split=_split_numpy_legacy, join=_join_numpy_legacy),
]
GENERATOR_TYPES = frozenset(value_type.type for value_type in GENERATOR_VALUE_TYPES)


def copy_generator(target: Any, source: Any) -> None:
    """Gives `target` the state of `source`, which is a generator of the same type."""
    if isinstance(target, random.Random):
        target.setstate(source.getstate())
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = source.bit_generator.state
    elif isinstance(target, np.random.RandomState):
        target.set_state(source.get_state(legacy=False))
    else:
        target.set_state(source.get_state())
