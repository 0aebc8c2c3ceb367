"""Least squares on rows that arrive step by step, by Givens rotations.

The information M, a diagonal prior plus the rows' Gram matrix, is kept as a triangle with
``R' R = M``. A column with a flat prior is *free* until the rows tell it apart from the columns
before it. Its row of R is then 0, and is given the diagonal entry ``unit``: the size that the
column is expected to have. That makes ``V V'``, for V the inverse of R, a generalised inverse of M.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob._arrays import quietly_on, surely
from chainprob.functions._arithmetic import kept_where, minus, plus, times
from chainprob.functions._elementwise import node_for
from chainprob.functions._linalg import _algebra as la
from chainprob.functions._linalg import solve_triangular
from chainprob.functions._node import Node
from chainprob.functions._sequences._linear import scan
from chainprob.functions._sequences._steps import but_first, but_last, flipped, product, with_value
from chainprob.kernels import ops
from chainprob.kernels.recursions import grid, rarely, recursion, rows_of, sqrt, table, where

# What elimination leaves of a dependent column, squared: beside its own size, and beside its unit.
_DEPENDENT = 1e-20
_ABSENT = 1e-24


@recursion
def _rotate(
    s: Any,
    rows: Any,
    design: Any,
    prior: Any,
    unit: Any,
    inverse: Any,
    free: Any,
    mix: Any,
    R: Any,
    x: Any,
    size: Any,
    source: Any,
) -> None:
    """``inverse`` and ``free`` are for every step, or for the last.

    If ``mix`` has steps, it gets the rotations: V' times the last R and the new rows, transposed.
    """
    steps = design.shape[1]
    m = design.shape[2]
    p = design.shape[3]
    u = rows[s, 2]
    tracked = mix.shape[3]
    for j in range(p):
        R[s, j, j] = prior[rows[s, 1], j]
    for t in range(steps):
        if tracked > 0:
            for j in range(p):
                mix[s, t, j, j] = where(R[s, j, j] == 0, 0.0, 1.0)
        for i in range(m):
            for j in range(p):
                x[s, j] = design[rows[s, 0], t, i, j]
                size[s, j] += x[s, j] * x[s, j]
            for k in range(tracked):
                source[s, k] = where(k == p + i, 1.0, 0.0)
            for j in range(p):
                if rarely(x[s, j] != 0):
                    a = R[s, j, j]
                    least = _DEPENDENT * size[s, j] + _ABSENT * unit[u, j] * unit[u, j]
                    b = where((a == 0) & (x[s, j] * x[s, j] <= least), 0.0, x[s, j])
                    length = sqrt(a * a + b * b)
                    cos = where(length == 0, 1.0, a / length)
                    sin = where(length == 0, 0.0, b / length)
                    R[s, j, j] = length
                    for k in range(j + 1, p):
                        old = R[s, j, k]
                        R[s, j, k] = cos * old + sin * x[s, k]
                        x[s, k] = cos * x[s, k] - sin * old
                    for k in range(tracked):
                        old = mix[s, t, j, k]
                        mix[s, t, j, k] = cos * old + sin * source[s, k]
                        source[s, k] = cos * source[s, k] - sin * old
        if (inverse.shape[1] == steps) | (t == steps - 1):
            out = min(t, inverse.shape[1] - 1)
            for i in range(p - 1, -1, -1):
                free[s, out, i] = where(R[s, i, i] == 0, 1.0, 0.0)
                scale = 1.0 / where(R[s, i, i] == 0, unit[u, i], R[s, i, i])
                inverse[s, out, i, i] = scale
                for j in range(i + 1, p):
                    rest = sum(R[s, i, h] * inverse[s, out, h, j] for h in range(i + 1, j + 1))
                    inverse[s, out, i, j] = -rest * scale
            if (tracked > 0) & (t > 0):
                for j, k in grid(p, p):
                    padding = unit[u, j] * inverse[s, t, j, k]
                    mix[s, t, k, j] = where(free[s, t - 1, j] > 0, padding, mix[s, t, k, j])


def rotated(
    xp: Any, design: Any, prior: Any, unit: Any, *, every_step: bool, track: bool = False
) -> tuple[Any, Any, Any]:
    """V, the free columns and the rotations, for rows (..., T, m, p) and the others (..., p)."""
    shapes = design.shape[:-3], prior.shape[:-1], unit.shape[:-1]
    batch, (steps, m, p) = np.broadcast_shapes(*shapes), design.shape[-3:]
    count, kept, tracked = math.prod(batch), steps if every_step else 1, (p + m) * track
    found = [xp.zeros((count, kept, *own)) for own in [(p, p), (p,), (p, tracked)]]
    given = rows_of(xp, batch, *shapes), table(design, 3), table(prior, 1), table(unit, 1)
    scratch = [xp.zeros((count, *own)) for own in [(p, p), (p,), (p,), (tracked,)]]
    _rotate(count, (steps * m + kept * p) * p * p, *given, *found, *scratch)
    inverse, free, mix = (x.reshape(batch + x.shape[1:]) for x in found)
    return inverse, free > 0, mix


class Rotations(Node):
    """V after each step. ``free`` then says which columns are."""

    input_names = ("factor",)

    def __init__(self, prior: Any, unit: Any) -> None:
        self.prior, self.unit, self.track = prior, unit, chainer.config.enable_backprop

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        self.retain_outputs((0,))
        with quietly_on(inputs[0]) as xp:
            inverse, self.free, self.mix = rotated(
                xp, inputs[0], self.prior, self.unit, every_step=True, track=self.track
            )
        return (inverse,)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Variable]:
        (design,), (V,) = self.kept_inputs(), self.get_retained_outputs()
        p = V.shape[-1]
        # As products with V these would cancel, wherever the prior is all that is known.
        found = self.mix[..., 1:, :, :p], self.mix[..., p:]
        carried, entered = (Variable(x, requires_grad=False) for x in found)
        if chainer.config.enable_backprop:
            before = solve_triangular(
                flipped(but_last(V)), la.identity_like(V), validate_args=False
            )
            carried = with_value(product(flipped(but_first(V)), before), carried.array)
            entered = with_value(flipped(product(design, V)), entered.array)
        half = la.tril(product(flipped(upstream[0]), V), 0.5)
        pull = scan(flipped(carried), -plus(half, flipped(half)), reverse=True, two_sided=True)
        return [F.sum_to(product(flipped(entered), pull, flipped(V)), design.shape)]


def inverse_root(rows: Variable, prior: Any) -> Variable:
    """V for each matrix of rows by itself. The columns with a flat prior must be independent."""
    with quietly_on(rows.array) as xp:
        node = Rotations(prior, xp.zeros(rows.shape[-1]))
    return node.apply((rows[..., None, :, :],))[0][..., 0, :, :]


class Coefficients(NamedTuple):
    """The posterior of the coefficients, at each of some steps."""

    mean: Variable
    root: Variable
    null: Variable | None
    """Orthonormal columns that span what is still flat, and columns of zeros."""
    log_volume: Variable
    """Minus half the log of the product of the information's nonzero eigenvalues."""

    @classmethod
    def of(cls, mean: Variable, V: Variable, free: Any, unit: Any) -> Coefficients:
        """Where some are free, take the limit of a prior that is equally wide in each."""
        volume = _log_determinant(V)
        with quietly_on(V.array):
            if surely(~free):
                return cls(mean, V, None, volume)
            scale, fixed = (free * unit[..., None, :])[..., None, :], 1.0 - free
        null = times(product(V, flipped(V)), scale)
        correction = inverse_root(null, fixed)
        null = kept_where(product(null, correction), free[..., None, :])
        mean, root = (minus(x, product(null, product(flipped(null), x))) for x in (mean, V))
        return cls(mean, root, null, plus(volume, _log_determinant(correction)))


def _log_determinant(V: Variable) -> Variable:
    return node_for(ops.log).over([la.diagonal(V)], summed_axes=1)


def solution(V: Variable) -> Variable:
    """The fit of the last column by the others, from the V of all of them."""
    return -V[..., :-1, -1:] / V[..., -1:, -1:]


def with_data(xp: Any, prior: Any, unit: Any) -> tuple[Any, Any]:
    """The prior and units with one more column, for the data."""
    return tuple(xp.concatenate([x, xp.ones((*x.shape[:-1], 1))], axis=-1) for x in (prior, unit))
