"""The output format "torch": the whole state as one file that `torch.load(weights_only=True)` opens."""

from __future__ import annotations

import argparse
import array
import asyncio
import datetime
import functools
import io
import os
import random
import types
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import numpy as np
import torch

from streamckpt.convert.exporters.output_files import write_file
from streamckpt.convert.exporters.source import ExportSource
from streamckpt.engine.write.single_process import refuse_if_any
from streamckpt.state.restore.restorer import restore_without_state
from streamckpt.state.tensors.shards import is_dense, local_shards
from streamckpt.storage import Storage
from streamckpt.storage.base import Block

_BLOCK_SIZE = 8 << 20
_LOADABLE_TYPES = (type(None), bool, float, complex, str, torch.Tensor, torch.dtype, torch.device, torch.Size)
_INT_BITS_LIMIT = 2040  # From here on, pickle writes an int with an opcode that the restricted unpickler lacks.


def write(source: ExportSource, out: Storage, file: str, overwrite: bool) -> None:
    """Writes `file` into the folder `out`. The whole state is in memory meanwhile. Reading it is the progress."""
    if not overwrite and file in source.runtime.run(out.list()):
        refuse_if_any(out, [file])  # Before the long read.
    state = _loadable(restore_without_state(source.checkpoint, source.options, source.dtype_of, is_plain=True).state)
    blocks = functools.partial(_torch_save_blocks, state)
    source.runtime.run(write_file(out, file, blocks, overwrite=overwrite))


def _loadable(value: Any) -> Any:
    """The nearest form of `value` that torch's restricted unpickler takes. docs/merge.md has the table."""
    if isinstance(value, np.ndarray | np.generic):
        return _loadable_numpy(value)
    if isinstance(value, _LOADABLE_TYPES):
        return value
    if isinstance(value, int):
        return value if value.bit_length() < _INT_BITS_LIMIT else hex(value)
    if isinstance(value, bytes | bytearray):
        return value or ""  # Pickle writes empty bytes as a call that the unpickler refuses.

    if isinstance(value, io.BytesIO):
        return _loadable(value.getvalue())

    if isinstance(value, Mapping):
        mapping_type: Any = type(value) if type(value) in (OrderedDict, Counter) else dict
        return mapping_type({_loadable_key(key): _loadable(item) for key, item in value.items()})
    if isinstance(value, list | deque | range | array.array):
        return list(map(_loadable, value))
    if isinstance(value, tuple):
        return tuple(map(_loadable, value))
    if isinstance(value, set | frozenset):
        return set(map(_loadable_key, value))
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return _loadable(vars(value))
    if isinstance(value, slice):
        return _loadable((value.start, value.stop, value.step))

    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return _loadable(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _loadable(value.get_state(legacy=False))

    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return str(value)


def _loadable_numpy(value: np.ndarray[Any, Any] | np.generic) -> Any:
    """A tensor for an array of a dtype that torch has, and Python's own values for any other."""
    if isinstance(value, np.ndarray):
        native = value.astype(value.dtype.newbyteorder("="), copy=False)
        if is_dense(native):  # torch has its dtype.
            return local_shards(native).local  # The same memory, as a tensor.
    plain = value.tolist()
    # Python has no type for a long double, so tolist() leaves those as they are.
    if isinstance(plain, np.floating):
        return float(plain)
    if isinstance(plain, np.generic):
        return str(plain)
    return _loadable(plain)


def _loadable_key(key: Any) -> Any:
    """As `_loadable`, but the result stays hashable."""
    if isinstance(key, tuple | frozenset | range):
        return tuple(map(_loadable_key, key))
    return _loadable(key)


async def _torch_save_blocks(state: Any) -> AsyncGenerator[Block, None]:
    """What `torch.save` writes. It wants a file to write to and storage asks for blocks, so a pipe joins them."""
    read_end, write_end = os.pipe()

    def save() -> None:
        with open(write_end, "wb") as pipe:
            torch.save(state, pipe)

    saving = asyncio.get_running_loop().run_in_executor(None, save)
    try:
        with open(read_end, "rb") as pipe:
            while block := await asyncio.to_thread(pipe.read, _BLOCK_SIZE):
                yield block
        await saving
    finally:
        # If the consumer stops early, the closed pipe ends the thread. This waits for that, and drops its error.
        await asyncio.gather(saving, return_exceptions=True)
