"""Shapes and strides: how a kernel walks broadcast arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Shape = tuple[int, ...]
FLOAT64 = np.dtype(np.float64)

# Compiled kernels read these directly. Anything else is converted first.
LOADABLE = frozenset(map(np.dtype, ("bool", "uint8", "int32", "int64", "float32", "float64")))


def sum_to(array: Any, shape: Shape) -> Any:
    """Undo broadcasting by summing in float64."""
    lead = array.ndim - len(shape)
    axes = (*range(lead), *(lead + axis for axis, size in enumerate(shape) if size == 1))
    return array.sum(axis=axes, dtype=np.float64, keepdims=True).reshape(shape)


def broadcast_strides(shape: Shape, strides: Sequence[int], ndim: int) -> list[int]:
    """The strides of an array as seen from a broadcast shape of ``ndim`` axes."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return [0] * (ndim - len(shape)) + own


def contiguous_strides(shape: Shape, itemsize: int) -> list[int]:
    return [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def collapse(
    shape: Shape, strides: Sequence[Sequence[int]], *, keep_last: bool
) -> list[tuple[int, list[int]]]:
    """Merge axes that every operand walks as one. Returns (size, stride of each operand) pairs."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        steps = [operand[axis] for operand in strides]
        if keep_last and axis == len(shape) - 1:
            axes.append((size, steps))
        elif size == 1:
            continue
        elif axes and axes[-1][1] == [step * size for step in steps]:
            axes[-1] = (axes[-1][0] * size, steps)
        else:
            axes.append((size, steps))
    return axes or [(1, [0] * len(strides))]


def without_repeats(array: Any) -> Any:
    """A view with each stride-0 axis cut to length 1, so that a conversion copies it only once."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
