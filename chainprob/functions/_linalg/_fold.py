"""Regroup broadcast vectors so that each matrix meets all of its own in one BLAS call."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from chainer.backends import cuda

from chainprob._arrays import module_of
from chainprob.kernels import Shape, buffers


def packed(array: Any) -> Any:
    """The array in C order and aligned, as BLAS and the compiled loops need it."""
    if not isinstance(array, np.ndarray):
        return cuda.cupy.ascontiguousarray(array)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def as_stack(matrices: Any) -> Any:
    """A view, where one exists, with exactly one batch axis."""
    return matrices.reshape(math.prod(matrices.shape[:-2]), *matrices.shape[-2:])


class Fold:
    """Maps vectors of batch ``shape`` to and from a stack of (matrices, vectors to each, size)."""

    def __init__(self, matrix_batch: Shape, vector_batches: tuple[Shape, ...]) -> None:
        self.shape: Shape = np.broadcast_shapes(matrix_batch, *vector_batches)
        ndim = len(self.shape)
        padded = (1,) * (ndim - len(matrix_batch)) + matrix_batch
        own = [axis for axis in range(ndim) if padded[axis] != 1]
        shared = [axis for axis in range(ndim) if padded[axis] == 1]
        self.count = math.prod(matrix_batch)
        self.width = math.prod(self.shape[axis] for axis in shared)
        self._order = (*own, *shared, ndim)
        self._sorted_shape = tuple(self.shape[axis] for axis in own + shared)
        self._restore = tuple(map(self._order.index, range(ndim + 1)))

    def fold(self, vectors: Any) -> Any:
        """A stack that may share memory with ``vectors``."""
        size = vectors.shape[-1]
        if vectors.shape[:-1] != self.shape:
            vectors = module_of(vectors).broadcast_to(vectors, (*self.shape, size))
        return vectors.transpose(self._order).reshape(self.count, self.width, size)

    def unfold(self, stack: Any) -> Any:
        """A view, if ``stack`` is contiguous."""
        return stack.reshape(*self._sorted_shape, stack.shape[-1]).transpose(self._restore)

    def gather(self, vectors: Any, less: Any = None) -> Any:
        """A new contiguous stack of ``vectors - less``, made in one pass."""
        xp = module_of(vectors)
        empty = buffers.empty if xp is np else xp.empty
        stack = empty((self.count, self.width, vectors.shape[-1]), vectors.dtype)
        if less is None:
            xp.copyto(self.unfold(stack), vectors)
        else:
            xp.subtract(vectors, less, out=self.unfold(stack))
        return stack


@functools.lru_cache(maxsize=1024)
def fold_for(matrix_batch: Shape, *vector_batches: Shape) -> Fold:
    return Fold(matrix_batch, vector_batches)
