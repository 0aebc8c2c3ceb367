"""Linear recursions. Each one's gradient is another, so they carry derivatives of any order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._arithmetic import plus
from chainprob.functions._node import Node
from chainprob.functions._sequences._steps import (
    but_first,
    but_last,
    flipped,
    product,
    shrink,
    shrunk_product,
)
from chainprob.kernels.recursions import grid, recursion, rows_of, table


@recursion
def _scan(
    s: Any, rows: Any, maps: Any, terms: Any, y: Any, half: Any, *, reverse: int, two_sided: int
) -> None:
    a = rows[s, 0]
    steps = y.shape[1]
    n = y.shape[2]
    columns = y.shape[3]
    for done in range(steps):
        t = done + reverse * (steps - 1 - 2 * done)
        for i, j in grid(n, columns):
            y[s, t, i, j] = terms[rows[s, 1], t, i, j]
        if done > 0:
            before = t - 1 + 2 * reverse
            move = min(t - 1 + reverse, maps.shape[1] - 1)
            for i, j in grid(n, columns):
                half[s, i, j] = sum(maps[a, move, i, h] * y[s, before, h, j] for h in range(n))
            for i, j in grid(n, columns):
                if two_sided == 0:
                    y[s, t, i, j] += half[s, i, j]
                if two_sided == 1:
                    y[s, t, i, j] += sum(half[s, i, h] * maps[a, move, j, h] for h in range(n))


def scan_arrays(maps: Any, terms: Any, *, reverse: bool = False, two_sided: bool = False) -> Any:
    batch, own = np.broadcast_shapes(maps.shape[:-3], terms.shape[:-3]), terms.shape[-3:]
    count = math.prod(batch)
    with quietly_on(terms) as xp:
        y = xp.empty((count, *own))
        rows = rows_of(xp, batch, maps.shape[:-3], terms.shape[:-3])
        arrays = rows, table(maps, 3), table(terms, 3), y, xp.empty((count, *own[1:]))
        modes = {"reverse": int(reverse), "two_sided": int(two_sided)}
        _scan(count, math.prod(own) * (own[1] + 1), *arrays, **modes)
    return y.reshape(batch + own)


class LinearScan(Node):
    """``y[t] = M @ y[t - 1] + terms[t]``, in float64, with one ``M`` for each move or for all.

    Args:
        reverse: Start at the last step, and read ``y[t + 1]``.
        two_sided: Use ``M @ y @ M.T``, as a covariance does.
    """

    input_names = ("maps", "terms")

    def __init__(self, reverse: bool, two_sided: bool) -> None:
        self.reverse, self.two_sided = reverse, two_sided

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        self.retain_outputs((0,))
        return (scan_arrays(*inputs, reverse=self.reverse, two_sided=self.two_sided),)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Variable]:
        maps, terms = self.kept_inputs()
        pull = scan(flipped(maps), upstream[0], reverse=not self.reverse, two_sided=self.two_sided)
        found = {1: shrink(pull, terms.shape)}
        if 0 in indexes:
            (y,) = self.get_retained_outputs()
            target, source = (but_last, but_first) if self.reverse else (but_first, but_last)
            pull, y = target(pull), source(y)
            if self.two_sided:
                by_maps = plus(product(pull, maps, flipped(y)), product(flipped(pull), maps, y))
                found[0] = shrink(by_maps, maps.shape)
            else:
                found[0] = shrunk_product(pull, flipped(y), maps.shape)
        return [found[index] for index in indexes]


def scan(
    maps: Variable, terms: Variable, *, reverse: bool = False, two_sided: bool = False
) -> Variable:
    return LinearScan(reverse, two_sided).apply((maps, terms))[0]
