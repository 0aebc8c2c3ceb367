"""Write a recursion once, for one sequence, and run it for a batch on NumPy, the CPU or CUDA.

A recursion is an indexed loop (see ``kernels._indexed``) over float64 and int64 arrays, whose items
are the sequences.

NumPy runs all the sequences at once, with an array for ``s``. So an ``if`` may test only what they
have in common, or :func:`rarely`; any other choice is a :func:`where`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import chainer
import numpy as np

from chainprob.kernels import _buffers
from chainprob.kernels._fork import cached_attribute, imported
from chainprob.kernels._indexed import _cuda, _source
from chainprob.kernels._layout import FLOAT64, Shape
from chainprob.kernels._run import cast, run_indexed, use_compiled

exp: Any = np.exp
log: Any = np.log
sqrt: Any = np.sqrt
where: Any = np.where
INF = math.inf

_FEW_SEQUENCES = 8  # up to here, scalars beat arrays
_WORTH_SPECIALISING = 1 << 15
_WORTH_A_THREAD = 1 << 19
_LONG = 1 << 24
_BLOCK = 32


def grid(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """Two nested loops."""
    return itertools.product(range(rows), range(columns))


def rarely(condition: Any) -> bool:
    """Guards a block that changes nothing for the sequences where ``condition`` is false."""
    return bool(np.any(condition))


class recursion:
    """Decorate a recursion. Call it with the number of sequences, and the multiply-adds in each."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.__doc__ = function.__doc__
        self._sources: dict[Any, str] = {}

    def __call__(self, count: int, cost: int, *arrays: Any, **sizes: int) -> None:
        if not count:
            return
        if not isinstance(arrays[0], np.ndarray):
            self._on_cuda(count, arrays, sizes)
        elif use_compiled():
            self._compiled(count, count * cost, arrays, sizes)
        else:
            with np.errstate(all="ignore"):
                if count <= _FEW_SEQUENCES:
                    self._interpreted(count, *arrays, **sizes)
                else:
                    self.function(np.arange(count), *arrays, **sizes)

    @cached_attribute
    def _interpreted(self) -> Any:
        return _source.to_python(self.function)

    def _compiled(self, count: int, work: int, arrays: Any, sizes: dict[str, int]) -> None:
        parts = max(1, min(count, work // _WORTH_A_THREAD, 32))
        # Loops over a handful of states run several times faster when their length is a constant.
        options = {"specialise": work >= _WORTH_SPECIALISING, "is_long": work >= _LONG}
        run_indexed(self.function, count, parts, arrays, sizes, **options)

    def _on_cuda(self, count: int, arrays: Sequence[Any], sizes: dict[str, int]) -> None:
        kinds = tuple((array.dtype.kind, array.ndim) for array in arrays)
        if kinds not in self._sources:
            self._sources[kinds] = _cuda.to_cuda(self.function, kinds)
        numbers = [size for array in arrays for size in array.shape]
        numbers += [*(sizes[name] for name in _source.sizes_of(self.function)), count]
        imported("chainprob.kernels._cuda.machine_code").launch(
            self._sources[kinds], _cuda.KERNEL_NAME, -(-count // _BLOCK), _BLOCK, arrays, numbers
        )


def scratch(xp: Any, *shape: int) -> Any:
    """An array for a recursion to fill."""
    return (_buffers.empty if xp is np else xp.empty)(shape, FLOAT64)


def table(array: Any, ndim: int, dtype: np.dtype = FLOAT64) -> Any:
    """``array`` as a recursion takes it: one axis for the batch, then its last ``ndim`` axes."""
    split = array.ndim - ndim
    array = cast(array, dtype).reshape(math.prod(array.shape[:split]), *array.shape[split:])
    if type(array) is np.ndarray and array.flags.carray:
        return array
    if isinstance(array, np.ndarray):
        return np.require(array, requirements=["C", "A", "W"])
    return chainer.backends.cuda.cupy.ascontiguousarray(array)


def rows_of(xp: Any, batch: Shape, *shapes: Shape) -> Any:
    """For each sequence of ``batch``, its row in each of the tables that broadcast to it."""
    rows = xp.zeros((*batch, len(shapes)), np.int64)
    for column, shape in enumerate(shapes):
        if math.prod(shape) > 1:
            rows[..., column] = xp.arange(math.prod(shape)).reshape(shape)
    return rows.reshape(math.prod(batch), len(shapes))
