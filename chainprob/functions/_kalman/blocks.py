"""A matrix put together from blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
from chainer import Variable

from chainprob._arrays import broadcast, quietly_on
from chainprob._chainer_internals import new_variable
from chainprob.functions._node import Node
from chainprob.functions._sequences._steps import reduced, shrink
from chainprob.kernels import Shape


class _Placed(Node):
    def __init__(self, shape: Shape, corners: Sequence[Shape]) -> None:
        self.shape, self.corners = shape, corners

    def _index(self, corner: Shape, block: Shape) -> tuple[Any, ...]:
        sizes = block[-len(corner) :] or (1,) * len(corner)
        return (..., *(slice(at, at + size) for at, size in zip(corner, sizes, strict=True)))

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.shapes = [x.shape for x in inputs]
        batch = broadcast(tuple(shape[: -len(self.shape)] for shape in self.shapes))
        with quietly_on(inputs[0]) as xp:
            whole = xp.zeros(batch + self.shape, inputs[0].dtype)
            for corner, x in zip(self.corners, inputs, strict=True):
                whole[self._index(corner, x.shape)] += x
        return (whole,)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Variable]:
        pairs = [(self.corners[index], self.shapes[index]) for index in indexes]
        if chainer.config.enable_backprop:
            return [shrink(upstream[0][self._index(at, shape)], shape) for at, shape in pairs]
        with quietly_on(whole := upstream[0].array):
            found = (reduced(whole[self._index(at, shape)].copy(), shape) for at, shape in pairs)
            return [new_variable(array, False) for array in found]


def placed(shape: Shape, blocks: Sequence[tuple[Shape, Variable]]) -> Variable:
    """Zeros of ``shape``, plus each block with its first entry at its corner.

    A block may be a scalar. Axes before a block's own are a batch, and broadcast.
    """
    corners, values = zip(*blocks, strict=True)
    node = _Placed(shape, corners)
    if any(x.requires_grad for x in values):
        return node.apply(values)[0]
    return new_variable(node.forward(tuple(x.array for x in values))[0], False)
