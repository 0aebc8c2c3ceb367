"""Small differentiable pieces for arrays of matrices shaped (..., time, rows, columns)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._categorical import Labels, Pick
from chainprob.functions._node import Node
from chainprob.kernels import Shape


def shrink(x: Variable, shape: Shape) -> Variable:
    """Sum a gradient over the axes along which its input was broadcast."""
    with np.errstate(all="ignore"):
        return F.sum_to(x, shape)


def flipped(x: Variable) -> Variable:
    return F.swapaxes(x, -1, -2)


class _Product(Node):
    input_names = ("left factor", "right factor")

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        with quietly_on(inputs[0]) as xp:
            return (xp.matmul(*inputs),)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Variable]:
        a, b = self.kept_inputs()
        return [
            shrink(product(flipped(a), upstream[0]), b.shape)
            if index
            else shrink(product(upstream[0], flipped(b)), a.shape)
            for index in indexes
        ]


def product(first: Variable, *others: Variable) -> Variable:
    """A product of matrices whose other axes broadcast."""
    for other in others:
        (first,) = _Product().apply((first, other))
    return first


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


def picked(table: Variable, labels: Any) -> Variable:
    """Each row's entry at its label. A label out of range reads the first entry."""
    return Pick(Labels(labels, table.shape, "a sequence model")).apply((table,))[0]


def at_step(x: Variable, step: Any, ndim: int) -> Variable:
    """Each sequence's value at its own ``step``. The time axis has ``ndim`` axes after it."""
    return picked(F.moveaxis(x, x.ndim - ndim - 1, x.ndim - 1), step[(..., *[None] * ndim)])
