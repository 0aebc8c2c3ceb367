"""The mean and covariance that a stable process settles to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._arithmetic import plus
from chainprob.functions._node import Node
from chainprob.functions._sequences._steps import flipped, product, shrink
from chainprob.kernels.recursions import grid, rarely, recursion, rows_of, sqrt, table, where

_FORGOTTEN = 1e-200


@recursion
def _series(
    s: Any, rows: Any, A: Any, term: Any, y: Any, power: Any, half: Any, *, two_sided: int
) -> None:
    """Each round doubles the terms. Fifty suffice for eigenvalues up to 1 - 1e-12 in size."""
    n = y.shape[1]
    columns = y.shape[2]
    for i, j in grid(n, n):
        power[s, i, j] = A[rows[s, 0], i, j]
    for i, j in grid(n, columns):
        y[s, i, j] = term[rows[s, 1], i, j]
    size = 1.0
    for _doubling in range(50):
        if rarely(size > _FORGOTTEN):
            for i, j in grid(n, columns):
                half[s, i, j] = sum(power[s, i, h] * y[s, h, j] for h in range(n))
            for i, j in grid(n, columns):
                if two_sided == 0:
                    y[s, i, j] += half[s, i, j]
                if two_sided == 1:
                    y[s, i, j] += sum(half[s, i, h] * power[s, j, h] for h in range(n))
            for i, j in grid(n, n):
                half[s, i, j] = sum(power[s, i, h] * power[s, h, j] for h in range(n))
            size = 0.0
            for i, j in grid(n, n):
                power[s, i, j] = half[s, i, j]
                size += half[s, i, j] * half[s, i, j]
    for i, j in grid(n, columns):
        y[s, i, j] += sqrt(where(size <= _FORGOTTEN, 0.0, -1.0))


class _Settled(Node):
    input_names = ("transition_matrix", "term")

    def __init__(self, two_sided: bool) -> None:
        self.two_sided = two_sided

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        self.retain_outputs((0,))
        A, term = inputs
        batch, n = np.broadcast_shapes(A.shape[:-2], term.shape[:-2]), A.shape[-1]
        count = math.prod(batch)
        with quietly_on(A) as xp:
            y = xp.empty((count, *term.shape[-2:]))
            given = rows_of(xp, batch, A.shape[:-2], term.shape[:-2]), table(A, 2), table(term, 2)
            scratch = xp.empty((count, n, n)), xp.empty((count, n, n))
            _series(count, 30 * n**3, *given, y, *scratch, two_sided=int(self.two_sided))
        return (y.reshape(batch + y.shape[1:]),)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Variable]:
        (A, term), (y,) = self.kept_inputs(), self.get_retained_outputs()
        pull = settled(flipped(A), upstream[0], two_sided=self.two_sided)
        found = {1: shrink(pull, term.shape)}
        if 0 in indexes and self.two_sided:
            by_A = plus(product(pull, A, flipped(y)), product(flipped(pull), A, y))
            found[0] = shrink(by_A, A.shape)
        elif 0 in indexes:
            found[0] = shrink(product(pull, flipped(y)), A.shape)
        return [found[index] for index in indexes]


def settled(A: Variable, term: Variable, *, two_sided: bool = False) -> Variable:
    """The ``y`` that equals ``A y + term``, or ``A y A' + term``; NaN unless A is stable."""
    return _Settled(two_sided).apply((A, term))[0]
