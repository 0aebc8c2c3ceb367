"""The Kalman filter's likelihood and its gradient, on arrays, in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from chainprob.functions._sequences import _kalman_recursions as recursions
from chainprob.functions._sequences._steps import product_to, reduced
from chainprob.kernels import FLOAT64, cast
from chainprob.kernels.recursions import INF, rows_of, table


def with_time(x: Any, ndim: int) -> Any:
    """Give a constant, which has only its own ``ndim`` axes, a time axis of one entry."""
    return x[None] if x.ndim == ndim else x


def nan_if_invalid(xp: Any, lower: Any) -> Any:
    """NaN for each lower triangle that is not a Cholesky factor, else 0, shaped (..., 1, 1)."""
    positive = (lower.diagonal(0, -2, -1) > 0).all(axis=-1)
    return xp.where(positive, 0 * lower.sum(axis=(-2, -1)), math.nan)[..., None, None]


class Covariances:
    """Runs the covariance recursion. All but ``first`` have a time axis."""

    def __init__(self, xp: Any, matrices: Sequence[Any], seen: Any, steps: int) -> None:
        first, *timed = matrices
        shapes = [first.shape[:-2], *(x.shape[:-3] for x in timed), seen.shape[:-1]]
        self.batch = np.broadcast_shapes(*shapes)
        self.rows, count = rows_of(xp, self.batch, *shapes), math.prod(self.batch)
        self.A, self.Q, self.C, self.R = timed = [table(x, 3) for x in timed]
        self.seen, (m, n) = table(seen, 1), self.C.shape[-2:]
        self.sizes, self.cost = {"n": n, "m": m}, steps * (n + m) ** 3
        self.ahead, self.filtered, self.carry = (xp.empty((count, steps, n, n)) for _ in range(3))
        self.whitener, self.gain = xp.zeros((count, steps, m, m)), xp.empty((count, steps, n, m))
        self.normaliser = xp.zeros(count)
        given = self.rows, table(first, 2), *timed, self.seen
        results = self.ahead, self.filtered, self.whitener, self.gain, self.carry, self.normaliser
        recursions.covariances(count, self.cost, *given, *results, *self._scratch(xp), **self.sizes)

    def _scratch(self, xp: Any) -> list[Any]:
        side = max(self.sizes.values())
        return [xp.empty((len(self.rows), side, side)) for _ in range(2)]

    def curvatures(self, xp: Any, weight: Any) -> list[Any]:
        """The terms of the gradient that no data enter, for the five matrices."""
        count, n = len(self.rows), self.sizes["n"]
        shapes = [(n, n), *(x.shape[1:] for x in (self.A, self.Q, self.C, self.R))]
        found = [xp.zeros((count, *shape)) for shape in shapes]
        given = self.rows, self.A, self.C, self.filtered, self.whitener, self.gain, self.carry
        scratch = xp.zeros((count, n, n)), *self._scratch(xp)
        recursions.curvatures(count, self.cost, *given, *found, *scratch, **self.sizes)
        weight = reduced(weight, self.batch)
        for index, shape in enumerate(shapes):
            scale = weight[(..., *[None] * len(shape))]
            found[index] = xp.where(scale == 0, 0, scale * found[index].reshape(self.batch + shape))
        return found


class Likelihood:
    """Takes the fields of a ``System``, then the data. ``seen`` (..., T or 1) marks the steps."""

    def __init__(self, xp: Any, inputs: Sequence[Any], seen: Any) -> None:
        loc, root, A, drift, root_Q, C, offset, root_R, x = inputs
        A, root_Q, C, root_R = (with_time(matrix, 2) for matrix in (A, root_Q, C, root_R))
        drift, offset = with_time(drift, 1), with_time(offset, 1)
        self.shapes = [v.shape for v in (loc, root, A, drift, root_Q, C, offset, root_R, x)]
        self.roots = [xp.tril(cast(factor, FLOAT64)) for factor in (root, root_Q, root_R)]
        first, Q, R = (xp.matmul(L, L.swapaxes(-1, -2)) + nan_if_invalid(xp, L) for L in self.roots)
        steps, (m, n) = x.shape[-2], C.shape[-2:]
        self.shared = shared = Covariances(xp, (first, A, Q, C, R), seen, steps)

        shapes = [loc.shape[:-1], A.shape[:-3], drift.shape[:-2], C.shape[:-3]]
        shapes += [offset.shape[:-2], x.shape[:-2], seen.shape[:-1], shared.batch]
        self.batch = np.broadcast_shapes(*shapes)
        self.rows, count = rows_of(xp, self.batch, *shapes), math.prod(self.batch)
        self.cost = steps * (n + m) ** 2
        self.filtered, self.white = xp.empty((count, steps, n)), xp.empty((count, steps, m))
        self.total = total = shared.normaliser[self.rows[:, 7]]
        given = table(loc, 1), shared.A, table(drift, 2), shared.C, table(offset, 2), table(x, 2)
        gains = shared.seen, shared.whitener, shared.gain
        results = self.filtered, self.white, total, xp.empty((count, n)), xp.empty((count, m))
        recursions.means(count, self.cost, self.rows, *given, *gains, *results, **shared.sizes)

    def gradients(self, xp: Any, weight: Any) -> list[Any]:
        """The gradient of ``sum(weight * total)`` by each input, with the time axes added.

        By Fisher's identity each is a posterior expectation: a product of means, less a covariance.
        """
        shared, (count, steps, n), m = self.shared, self.filtered.shape, self.white.shape[-1]
        found = [xp.empty((count, steps, size)) for size in (n, m, n)]
        gains = shared.filtered, shared.whitener, shared.gain, shared.carry
        given = self.rows, shared.A, shared.C, *gains, self.filtered, self.white
        scratch = xp.zeros((count, n)), xp.empty((count, m))
        recursions.scores(count, self.cost, *given, *found, *scratch, **shared.sizes)

        weight = xp.where(self.total.reshape(self.batch) == -INF, 0, weight)
        scale = weight[..., None, None]
        r, e, z = (xp.where(scale == 0, 0, v.reshape(self.batch + v.shape[1:])) for v in found)
        by_state, by_output = scale * r, scale * e
        by_drift, shapes = by_state[..., 1:, :], self.shapes
        result = {0: by_state[..., 0, :], 3: by_drift, 6: by_output, 8: -by_output}
        result = {index: reduced(value, shapes[index]) for index, value in result.items()}
        factors = {
            1: (by_state[..., :1, :], r[..., :1, :]),
            2: (by_drift, z[..., :-1, :]),
            4: (by_drift, r[..., 1:, :]),
            5: (by_output, z),
            7: (by_output, e),
        }
        for index, curvature in zip(factors, shared.curvatures(xp, weight), strict=True):
            (left, right), shape = factors[index], shapes[index]
            timed = (*shape[:-2], 1, *shape[-2:]) if index == 1 else shape
            outer = product_to(xp, left[..., :, None], right[..., None, :], timed)
            result[index] = outer.reshape(shape) - reduced(curvature, shape)
        for index, root in zip((1, 4, 7), self.roots, strict=True):
            result[index] = xp.tril(xp.matmul(result[index], xp.where(xp.isfinite(root), root, 0)))
        return [result[index] for index in range(len(shapes))]
