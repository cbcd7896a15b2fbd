"""A plain tensor as raw memory: which dtypes can be stored, whether its memory is there, and views of its bits."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from streamckpt.base.errors import LayoutError, UnsupportedValueError
from streamckpt.format.dtypes import ITEM_SIZE
from streamckpt.format.value_types import cannot_store, unsupported
from streamckpt.state.compat import torch_private
from streamckpt.state.tensors.subclasses import wrapped_weight

# The dtypes that both the format and this version of torch have, by their stored names, and the other way round.
DTYPES = {name: dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype) and name in ITEM_SIZE}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# By item size, the dtype that elements are viewed as for copying. torch has no integer of 16 bytes.
CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
# Nearly every tensor has exactly one of these types. Testing that first skips the slow tests for subclasses.
ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)

_SUBCLASS_REMEDY = (
    "Give its class __tensor_flatten__ and __tensor_unflatten__, or have the state_dict() that it is in return plain "
    "tensors."
)


def checked_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor`, detached, if its values can be read from its memory and stored. Raises otherwise.

    For a subclass that only wraps a weight, it returns that weight.

    This runs for each tensor while training waits.
    """
    if type(tensor) not in ORDINARY_TYPES:
        if torch_private.hides_values(tensor):
            weight = wrapped_weight(tensor)
            if weight is None:
                raise unsupported(tensor, _SUBCLASS_REMEDY)
            return checked_tensor(weight)
        if torch.nn.parameter.is_lazy(tensor):
            raise UnsupportedValueError("it is a lazy parameter with no shape yet. Run one forward pass first")
    if tensor.is_meta:
        raise UnsupportedValueError("it is on the meta device, so it has no memory. Allocate it, as with to_empty()")
    if tensor.is_nested:
        raise cannot_store(f"a nested tensor of {tensor.dtype}", "Store the list that its unbind() gives.")
    if tensor.dtype not in DTYPE_NAMES:
        raise cannot_store(f"a tensor of {tensor.dtype}")
    require_memory(tensor)
    return tensor.detach() if tensor.requires_grad else tensor


def require_memory(tensor: torch.Tensor) -> None:
    """Raises unless the storage of a strided tensor holds all its elements."""
    span = tensor.numel()  # How many elements of its storage it reaches across.
    if span:
        if not tensor.is_contiguous():
            span = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * tensor.itemsize:
            raise LayoutError("its storage has been freed. Use the shard that its wrapper keeps, with a layout")


def integer_view(view: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every copy kernel moves unchanged."""
    return view.view(CARRIERS[view.element_size()])


def value_bits(view: torch.Tensor) -> torch.Tensor:
    """The bits of a tensor's values as integers, for reading only: a lazily conjugated or negated view gives a copy."""
    if view.is_conj() or view.is_neg():
        view = view.resolve_conj().resolve_neg()
    return integer_view(view)


def can_share(array: np.ndarray[Any, Any]) -> bool:
    """Whether torch can wrap this array's own memory."""
    flags = array.flags
    if not (flags.writeable and flags.aligned):
        return False
    return all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)


def as_array(view: torch.Tensor) -> np.ndarray[Any, Any]:
    """A NumPy array over the memory of a CPU tensor that `integer_view` or `value_bits` returned.

    The tensor's own `numpy()` would forbid resizing its storage ever again.
    """
    if not view.numel():
        return torch.empty_like(view).numpy()
    return np.asarray(_ArrayInterface(view))


class _ArrayInterface:
    """Describes a tensor's memory to NumPy, and keeps the tensor alive for as long as the array is."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = checked_tensor(tensor)
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
            "typestr": np.dtype(DTYPE_NAMES[tensor.dtype]).str,
            "data": (tensor.data_ptr(), False),  # False: it is not read-only.
        }
