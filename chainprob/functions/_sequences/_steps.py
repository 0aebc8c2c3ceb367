"""Small differentiable pieces for arrays of matrices shaped (..., time, rows, columns)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob._arrays import broadcast, module_of, on_device_of, quietly_on
from chainprob._chainer_internals import new_variable
from chainprob.functions._arithmetic import plus
from chainprob.functions._categorical import Labels, Pick
from chainprob.functions._node import Node
from chainprob.kernels import Shape, sum_to


def shrink(x: Variable, shape: Shape) -> Variable:
    """Sum a gradient over the axes along which its input was broadcast."""
    with np.errstate(all="ignore"):
        return F.sum_to(x, shape)


def reduced(array: Any, shape: Shape) -> Any:
    """The same for an array."""
    return array.reshape(shape) if array.size == math.prod(shape) else sum_to(array, shape)


def product_to(xp: Any, a: Any, b: Any, shape: Shape) -> Any:
    """``reduced(a @ b, shape)``, with no temporary that is larger than the arrays at hand.

    Summed axes join the product's own sum, so the gradient of a shared matrix needs no matrix for
    each sequence or step.
    """
    full, own = broadcast((a.shape[:-2], b.shape[:-2], shape[:-2])), shape[-2:]
    target = (1,) * (len(full) + 2 - len(shape)) + shape[:-2]
    batch, most = list(full), max(a.size, b.size)
    inner: list[int] = []
    for axis in reversed(range(len(full))):
        if full[axis] != target[axis] and (not inner or math.prod([*batch, *own]) > most):
            batch[axis] = 1
            inner.append(axis)
    kept = [axis for axis in range(len(full)) if axis not in inner]
    depth = math.prod(full[axis] for axis in inner) * a.shape[-1]

    def stacked(x: Any) -> Any:
        x = x if x.shape[:-2] == full else xp.broadcast_to(x, full + x.shape[-2:])
        return x.transpose(*kept, *inner[::-1], -2, -1).reshape(*batch, depth, x.shape[-1])

    a, b = stacked(a.swapaxes(-1, -2)).swapaxes(-1, -2), stacked(b)
    return reduced(a * b if depth == 1 else xp.matmul(a, b), shape)


def flipped(x: Variable) -> Variable:
    return F.swapaxes(x, -1, -2)


class _Product(Node):
    input_names = ("left factor", "right factor")

    def __init__(self, shape: Shape | None = None) -> None:
        self.shape = shape

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        a, b = inputs
        with quietly_on(a) as xp:
            return (xp.matmul(a, b) if self.shape is None else product_to(xp, a, b, self.shape),)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Variable]:
        a, b = self.kept_inputs()
        return [
            shrunk_product(flipped(a), upstream[0], b.shape)
            if index
            else shrunk_product(upstream[0], flipped(b), a.shape)
            for index in indexes
        ]


def product(first: Variable, *others: Variable) -> Variable:
    """A product of matrices whose other axes broadcast."""
    for other in others:
        (first,) = _Product().apply((first, other))
    return first


def shrunk_product(a: Variable, b: Variable, shape: Shape) -> Variable:
    return _Product(shape).apply((a, b))[0]


def sandwich(outer: Variable, inner: Variable) -> Variable:
    return product(outer, inner, flipped(outer))


def but_first(x: Variable) -> Variable:
    return x[..., 1:, :, :]


def but_last(x: Variable) -> Variable:
    return x[..., :-1, :, :]


class _Join(Node):
    """Concatenation whose gradients are views, where Chainer's splits by a host array."""

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.cut = inputs[0].shape[self.axis]
        with quietly_on(inputs[0]) as xp:
            return (xp.concatenate(inputs, self.axis),)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Variable]:
        spans = slice(self.cut), slice(self.cut, None)
        return [upstream[0][(*[slice(None)] * self.axis, spans[index])] for index in indexes]


def concatenated(first: Variable, second: Variable, axis: int) -> Variable:
    return _Join(axis).apply((first, second))[0]


def joined(*spans: tuple[Variable, int]) -> Variable:
    """Concatenate two spans in time, after broadcasting each to its number of steps."""
    batch = np.broadcast_shapes(*(x.shape[:-3] for x, _ in spans))
    first, second = [F.broadcast_to(x, (*batch, steps, *x.shape[-2:])) for x, steps in spans]
    return concatenated(first, second, len(batch))


def side_by_side(left: Variable, right: Variable) -> Variable:
    """The columns of two stacks of matrices, whose other axes broadcast."""
    shape = np.broadcast_shapes(left.shape[:-1], right.shape[:-1])
    left, right = (F.broadcast_to(x, (*shape, x.shape[-1])) for x in (left, right))
    return concatenated(left, right, len(shape))


def zeros_beside(like: Variable, *shape: int) -> Variable:
    with on_device_of(array := like.array):
        return new_variable(module_of(array).zeros(shape, array.dtype), False)


def with_value(x: Variable, array: Any) -> Variable:
    """The derivatives of ``x``, at a value that was found more exactly."""
    with quietly_on(array):
        return plus(x, array - x.array)


def picked(table: Variable, labels: Any) -> Variable:
    """Each row's entry at its label. A label out of range reads the first entry."""
    return Pick(Labels(labels, table.shape, "a sequence model")).apply((table,))[0]


def at_step(x: Variable, step: Any, ndim: int) -> Variable:
    """Each sequence's value at its own ``step``. The time axis has ``ndim`` axes after it."""
    return picked(F.moveaxis(x, x.ndim - ndim - 1, x.ndim - 1), step[(..., *[None] * ndim)])
