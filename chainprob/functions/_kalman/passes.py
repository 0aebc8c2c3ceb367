"""Runs the Kalman recursions on arrays, in float64."""

from __future__ import annotations

import copy
import math
from collections.abc import Container, Sequence
from typing import Any

from chainprob._arrays import broadcast, surely
from chainprob.functions._kalman import recursions
from chainprob.functions._sequences._linear import scan_arrays
from chainprob.kernels import Shape
from chainprob.kernels.recursions import rows_of, scratch, table

_EPSILON = 2.0**-52


def _diagonal(matrices: Any) -> Any:
    return matrices.diagonal(0, -2, -1)


class Covariances:
    """Runs the covariance recursion.

    Args:
        matrices: The first covariance, and then A, Q, C and R, each with a time axis.
        seen: Which entries count, (..., T or 1, m or 1).
        is_definite: Whether R is known to be positive definite.
    """

    def __init__(
        self, xp: Any, matrices: Sequence[Any], seen: Any, steps: int, is_definite: bool
    ) -> None:
        first, *timed = matrices
        self.shapes = [first.shape[:-2], *(x.shape[:-3] for x in timed), seen.shape[:-2]]
        self.batch = broadcast(tuple(self.shapes))
        self.rows, count = rows_of(xp, self.batch, *self.shapes), math.prod(self.batch)
        self.A, self.Q, self.C, self.R = timed = [table(x, 3) for x in timed]
        self.seen, (m, n) = table(seen, 2), self.C.shape[-2:]
        self.sizes, self.cost = {"n": n, "m": m}, steps * (n + m) ** 3
        self.ahead, self.filtered = (scratch(xp, count, steps, n, n) for _ in range(2))
        self.whitener, self.gain = xp.zeros((count, steps, m, m)), xp.empty((count, steps, m, n))
        self.normaliser = xp.zeros(count)
        given = self.rows, table(first, 2), *timed, self.seen
        results = self.ahead, self.filtered, self.whitener, self.gain, self.normaliser
        recursions.covariances(count, self.cost, *given, *results, *self._scratch(xp), **self.sizes)
        self.singular = self._singular_steps(xp, is_definite)
        """Where what is observed has no variance, (..., T); None if surely nowhere."""

    def _scratch(self, xp: Any) -> list[Any]:
        side = max(self.sizes.values())
        return [xp.empty((len(self.rows), side, side)) for _ in range(2)]

    def _singular_steps(self, xp: Any, is_definite: bool) -> Any:
        is_definite = is_definite or surely(1.999 * _diagonal(self.R) > abs(self.R).sum(axis=-1))
        if is_definite and surely(self.normaliser == self.normaliser):
            return None
        R = self.R[self.rows[:, 4]]
        is_valid = xp.isfinite(_diagonal(self.ahead).sum(axis=-1) + R.sum(axis=(-2, -1)))
        doubt = 0 * self.whitener.sum(axis=-1) if is_definite else self._doubt(xp, R)
        singular = is_valid & ~(recursions.NEGLIGIBLE * doubt < 1).all(axis=-1)
        self.normaliser = xp.where(singular.any(axis=-1), math.nan, self.normaliser)
        return singular.reshape(*self.batch, singular.shape[-1])

    def _doubt(self, xp: Any, R: Any) -> Any:
        """The size of the terms that each innovation's variance came from, over that variance.

        What exact observations leave of a variance is rounding error, which can stay hidden for
        many steps. So a bound on it is carried through the filter.
        """
        A, C, n = self.A[self.rows[:, 1]], self.C[self.rows[:, 3]], self.sizes["n"]
        sizes = abs(_diagonal(self.ahead))
        left = (abs(_diagonal(self.filtered)) + _EPSILON * sizes)[:, :-1, :, None]
        sizes[:, 1:] += xp.matmul(A * A, left)[..., 0]
        carry = xp.eye(n) - xp.matmul(self.gain.swapaxes(-1, -2), C)
        maps = xp.matmul(A, carry[:, :-1])
        bound = scan_arrays(maps, sizes[..., None] * xp.eye(n), two_sided=True)
        seen_through = xp.matmul(self.whitener, C)
        own = self.whitener * self.whitener * _diagonal(R)[..., None, :]
        return (xp.matmul(seen_through, bound) * seen_through).sum(axis=-1) + own.sum(axis=-1)

    def curvatures(self, xp: Any, weight: Any, wanted: Container[str]) -> dict[str, Any]:
        """The terms of the gradient that no data enter, by the name of each matrix."""
        count, n = len(self.rows), self.sizes["n"]
        shapes = {"first": (n, n)} | {name: getattr(self, name).shape[1:] for name in "AQCR"}
        shapes |= {name: (0, *shapes[name][1:]) for name in "AC" if name not in wanted}
        found = {name: xp.zeros((count, *shape)) for name, shape in shapes.items()}
        given = self.rows, self.A, self.C, self.filtered, self.whitener, self.gain
        rest = xp.zeros((count, n, n)), *self._scratch(xp)
        recursions.curvatures(count, self.cost, *given, *found.values(), *rest, **self.sizes)
        result = {}
        for name, shape in shapes.items():
            if name in wanted:
                scale = weight[(..., *[None] * len(shape))]
                found[name] = scale * found[name].reshape(self.batch + shape)
                result[name] = xp.where(scale == 0, 0, found[name])
        return result


class Means:
    """Runs the recursion of the means, from ``loc``. The other three have a time axis."""

    def __init__(self, xp: Any, shared: Covariances, loc: Any, drift: Any, offset: Any, x: Any):
        shapes = [loc.shape[:-1], shared.shapes[1], drift.shape[:-2], shared.shapes[3]]
        shapes += [offset.shape[:-2], x.shape[:-2], shared.shapes[5], shared.batch]
        self.shared, self.batch = shared, broadcast(tuple(shapes))
        self.rows, count = rows_of(xp, self.batch, *shapes), math.prod(self.batch)
        steps, m, n = shared.gain.shape[1:]
        self.cost = steps * (n + m) ** 2
        self.filtered, self.white = scratch(xp, count, steps, n), xp.empty((count, steps, m))
        total = xp.empty(count)
        given = table(loc, 1), table(shared.A.swapaxes(-1, -2), 3), table(drift, 2), shared.C
        rest = table(offset, 2), table(x, 2), shared.seen, shared.whitener, shared.gain
        results = self.filtered, self.white, total, xp.empty((count, n)), xp.empty((count, m))
        recursions.means(count, self.cost, self.rows, *given, *rest, *results, **shared.sizes)
        self.total = total.reshape(self.batch)

    @classmethod
    def of_columns(cls, xp: Any, shared: Covariances, columns: Any) -> Means:
        """What each column of a first state's root adds, along a new first batch axis."""
        columns = xp.broadcast_to(columns, shared.batch + columns.shape[-2:])
        drift, nothing = (xp.zeros((1, shared.sizes[size])) for size in "nm")
        return cls(xp, shared, _last_axis_first(columns), drift, nothing, nothing)

    def mixed(self, xp: Any, weights: Any, smooth: bool) -> Means:
        """For those of some columns, the same of the columns times ``weights``."""

        def mix(found: Any) -> Any:
            rows = found.reshape(*self.batch, math.prod(found.shape[1:]))
            axes = range(1, len(self.batch))
            rows = xp.matmul(weights.swapaxes(-1, -2), rows.transpose(*axes, 0, rows.ndim - 1))
            rows = rows.transpose(rows.ndim - 2, *(axis - 1 for axis in axes), rows.ndim - 1)
            return table(rows, 1).reshape(found.shape)

        other = copy.copy(self)
        other.white, other.filtered = (
            mix(self.white),
            mix(self.filtered) if smooth else self.filtered,
        )
        return other

    @property
    def errors(self) -> Any:
        return self.white.reshape(self.batch + self.white.shape[1:])

    def scores(self, xp: Any, weight: Any, smooth: bool) -> list[Any]:
        """The gradients by the states and outputs, and the smoothed states; 0 at a weight of 0."""
        shared, (count, steps, n), m = self.shared, self.filtered.shape, self.white.shape[-1]
        shapes: list[Shape] = [(steps, n), (steps, m), (steps * smooth, n)]
        found = [scratch(xp, count, *shape) for shape in shapes]
        gains = shared.filtered, shared.whitener, shared.gain
        given = self.rows, shared.A, shared.C, *gains, self.filtered, self.white
        recursions.scores(count, self.cost, *given, *found, xp.zeros((count, n)), **shared.sizes)
        found = [x.reshape(self.batch + x.shape[1:]) for x in found]
        if surely(weight != 0):
            return found
        return [xp.where(weight[..., None, None] == 0, 0, x) for x in found]


def _last_axis_first(x: Any) -> Any:
    return x.transpose(x.ndim - 1, *range(x.ndim - 1))


def first_axis_last(x: Any) -> Any:
    return x.transpose(*range(1, x.ndim), 0)
