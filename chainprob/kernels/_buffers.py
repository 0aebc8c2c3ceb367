"""Reuse the memory of large arrays that nobody holds any more.

The C library gives such memory back to the system, and faulting it in again on the next training
step takes longer than the kernel that fills it.
"""

import math
import os
import sys
import tracemalloc
from collections.abc import Callable

import numpy as np

from chainprob.kernels._fork import new_lock
from chainprob.kernels._layout import Shape


def megabytes(variable: str, default: int) -> int:
    """A limit from the environment, in bytes."""
    text = os.environ.get(variable) or default
    try:
        return int(float(text) * 2**20)
    except (ValueError, OverflowError):
        raise ValueError(f"{variable} must be a number of megabytes, not {text!r}") from None


_SMALLEST = 1 << 17  # below this the C library does the same
_MAX_BYTES = megabytes("CHAINPROB_POOL_MB", 256)
_MAX_BLOCKS = 32
_LINE = 64

_blocks: list[tuple[int, int, np.ndarray]] = []  # size, aligned offset and memory; newest last
_lock = new_lock()


def _holders(block: tuple[int, int, np.ndarray]) -> int:
    return sys.getrefcount(block[2])


_UNUSED = _holders((0, 0, np.empty(0)))


def aligned(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A new array that starts on a cache line, so that no vector load straddles two."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _LINE)


def allocator(shape: Shape, dtype: np.dtype) -> Callable[..., np.ndarray]:
    """The quicker of :func:`empty` and NumPy's, for a caller that will need many such arrays."""
    return empty if math.prod(shape) * dtype.itemsize >= _SMALLEST else np.empty


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """``numpy.empty``, aligned to a cache line if it is large."""
    size = math.prod(shape) * dtype.itemsize
    # A memory profile should count every array, so it gets no second-hand ones.
    if not _SMALLEST <= size <= _MAX_BYTES or tracemalloc.is_tracing():
        return np.empty(shape, dtype)
    size += -size % (1 << size.bit_length() - 5)  # near sizes share blocks
    with _lock:
        for index in range(len(_blocks) - 1, -1, -1):
            # Every view of an array refers to the owner of its memory.
            if _blocks[index][0] == size and _holders(_blocks[index]) == _UNUSED:
                block = _blocks.pop(index)
                break
        else:
            memory = np.empty(size + _LINE, np.uint8)
            block = size, -memory.ctypes.data % _LINE, memory
            while len(_blocks) >= _MAX_BLOCKS or size + sum(b[0] for b in _blocks) > _MAX_BYTES:
                del _blocks[0]
        _blocks.append(block)
        return np.ndarray(shape, dtype, block[2], block[1])
