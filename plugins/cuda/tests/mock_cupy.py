"""A MOCK of CuPy, whose arrays are in the emulator's memory. Its streams are only numbers."""

import contextlib
import ctypes
import functools
import math
from types import SimpleNamespace

import numpy as np

from cuda_harness import ARCH, kernel
from metasched_cuda import emulator
from metasched_cuda.host import render

allocations = []
"""The bytes of each."""
_streams, _devices = [SimpleNamespace(ptr=0, is_capturing=bool)], [0]


class ndarray:
    def __init__(self, view, device):
        self.view, self.shape, self.dtype = view, view.shape, view.dtype
        self.strides, self.flags = view.strides, view.flags
        self.data = SimpleNamespace(ptr=view.ctypes.data, device_id=device)

    def __getitem__(self, index):
        return ndarray(self.view[index], self.data.device_id)

    def __setitem__(self, index, source):
        self.view[index] = source.view

    def transpose(self, order):
        return ndarray(self.view.transpose(order), self.data.device_id)

    def get(self):
        return self.view.copy()


@functools.cache
def _allocator():
    return emulator.load(render(kernel("")), ARCH)


def empty(shape, dtype):
    buffer = _allocator().allocate(math.prod(shape) * np.dtype(dtype).itemsize)
    allocations.append(buffer.nbytes)
    memory = (ctypes.c_char * buffer.nbytes).from_address(buffer.address)
    return ndarray(np.ndarray(shape, dtype, memory), _devices[-1])


def asarray(values):
    array = empty(values.shape, values.dtype)
    array.view[...] = values
    return array


@contextlib.contextmanager
def _current(stack, value):
    stack.append(value)
    try:
        yield
    finally:
        stack.pop()


def _stream(non_blocking=False, ptr=0x1000, is_capturing=False):
    stream = SimpleNamespace(ptr=ptr, is_capturing=lambda: is_capturing, synchronize=lambda: None)
    return _current(_streams, stream)


cuda = SimpleNamespace(
    Stream=_stream,
    Device=functools.partial(_current, _devices),
    get_current_stream=lambda device: _streams[-1],
)
