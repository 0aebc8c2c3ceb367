"""What a recording holds: values that are written once, views of them, and operations."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from chainprob.kernels import Expr, Shape, contiguous_strides

OBJECT = np.dtype(object)


@dataclasses.dataclass(eq=False)
class Value:
    """A flat array, or a Python object."""

    size: int
    dtype: np.dtype
    constant: Any = None
    prior: Value | None = None
    """What it holds wherever its operation does not write."""
    is_zeroed: bool = False
    """Whether it holds 0 there instead."""
    is_sum: bool = False
    is_bounded: bool = False
    """Whether it is known to hold no integer that float64 would round."""


class View(NamedTuple):
    """Strides and the offset count elements."""

    value: Value
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, value: Value, shape: Shape) -> View:
        return cls(value, shape, tuple(contiguous_strides(shape, 1)))

    @classmethod
    def new(cls, shape: Shape, dtype: np.dtype, **options: Any) -> View:
        return cls.of(Value(math.prod(shape), dtype, **options), shape)

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def walk(self) -> tuple[tuple[int, int], ...]:
        """Each count of elements at which the stride changes, with that stride.

        Views of any shapes that visit the same elements in the same order have the same walk.
        """
        found: list[tuple[int, int]] = []
        count = 1
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if length > 1 and not (found and stride == found[-1][1] * (count // found[-1][0])):
                found.append((count, stride))
            count *= length
        return tuple(found)

    @property
    def is_contiguous(self) -> bool:
        return not self.size or self.walk in ((), ((1, 1),))

    @property
    def is_whole(self) -> bool:
        return self.size == self.value.size and not self.offset and self.is_contiguous

    def reshaped(self, shape: Shape) -> View | None:
        """None where that would take a copy."""
        counts, walk = contiguous_strides(shape, 1), self.walk
        if any(count not in counts for count, _ in walk):
            return None
        strides = [
            next((stride * (count // at) for at, stride in walk[::-1] if at <= count), 0)
            for count in counts
        ]
        return self._replace(shape=shape, strides=tuple(strides))

    def broadcast(self, shape: Shape) -> View:
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        strides = ([0] * len(shape) + own)[len(own) :]
        return self._replace(shape=shape, strides=tuple(strides))

    def permuted(self, axes: Sequence[int | None]) -> View:
        """None adds an axis. One that is left out stays at its first element."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        return self._replace(shape=shape, strides=strides)

    def without_repeats(self) -> View:
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(length if stride else 1 for length, stride in pairs))

    def on(self, memory: np.ndarray, start: int = 0) -> np.ndarray:
        """The same view in NumPy, of a value that begins ``start`` bytes into ``memory``."""
        width = self.dtype.itemsize
        strides = [stride * width for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, start + self.offset * width, strides)


@dataclasses.dataclass(eq=False)
class Op:
    label: str
    phase: int
    """0 for the function itself. Each later one is a backward pass, which may never run."""
    reads: list[View]
    writes: list[View]

    @property
    def needs(self) -> list[Value]:
        priors = [view.value.prior for view in self.writes]
        return [view.value for view in self.reads] + [prior for prior in priors if prior]


@dataclasses.dataclass(eq=False)
class Map(Op):
    """Formulas over ``shape``, to which every view is broadcast. A repeated write is a sum."""

    shape: Shape
    working: np.dtype
    outputs: list[Expr]
    guard: Expr | None = None
    """The recording does not apply to data for which this is ever true."""
    by_rows: bool = False


@dataclasses.dataclass(eq=False)
class Routine(Op):
    """An indexed loop or a BLAS call. ``prepare`` makes it a step, given its operands' places."""

    operands: list[View]
    prepare: Callable[..., Any]
    trusts_data: bool = False
    """Whether data that fail an earlier guard could lead it out of bounds."""


@dataclasses.dataclass(eq=False)
class Python(Op):
    """``function(*reads)`` returns a list like ``writes``, or None if the recording is unfit."""

    function: Callable[..., list[Any] | None]
    has_effect: bool = False
