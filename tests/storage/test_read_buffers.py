"""A read's memory is used again, but only once nothing can see it any more."""

import weakref

import numpy as np
import pytest

from streamckpt.storage.read_buffers import ReadBuffers

SIZE = 3 << 20

VIEWS = {
    "the buffer": lambda buffer: buffer,
    "a slice of a slice": lambda buffer: buffer[1:][1:],
    "a memoryview": lambda buffer: buffer[1:].data[1:],
    "an array over a memoryview": lambda buffer: np.frombuffer(buffer[4:].data, np.float32)[1:],
}


@pytest.mark.parametrize("kind", VIEWS)
def test_memory_is_lent_again_only_once_its_last_view_has_gone(kind):
    buffers = ReadBuffers()
    first = buffers.lend(SIZE)
    address = first.ctypes.data
    view = VIEWS[kind](first)
    del first

    second = buffers.lend(SIZE)
    assert second.ctypes.data != address

    del view
    assert buffers.lend(SIZE - 1).ctypes.data == address


def test_a_larger_read_does_not_get_a_smaller_ones_memory():
    buffers = ReadBuffers()
    held = [buffers.lend(SIZE), buffers.lend(SIZE)]
    held.pop()

    assert len(buffers.lend(4 * SIZE)) > 4 * SIZE


def test_all_memory_is_freed_when_the_last_buffer_comes_back():
    buffers = ReadBuffers()
    held = [buffers.lend(SIZE), buffers.lend(SIZE)]
    memories = [weakref.ref(buffer.base.obj) for buffer in held]

    held.pop()
    assert all(memory() is not None for memory in memories)
    held.pop()
    assert all(memory() is None for memory in memories)
