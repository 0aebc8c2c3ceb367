"""A root of a covariance that may be singular."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._arithmetic import plus
from chainprob.functions._kalman.recursions import NEGLIGIBLE
from chainprob.functions._kalman.system import root_of
from chainprob.functions._linalg import solve_triangular
from chainprob.functions._sequences._steps import flipped, product
from chainprob.kernels.recursions import grid, recursion, table, where


@recursion
def _pivots(s: Any, covariance: Any, choice: Any, rest: Any, row: Any) -> None:
    """Cholesky's elimination, largest variance first. Row k of ``choice`` marks pivot k, if any."""
    n = covariance.shape[1]
    largest = 0.0
    for i in range(n):
        largest = where(covariance[s, i, i] > largest, covariance[s, i, i], largest)
    for i, j in grid(n, n):
        rest[s, i, j] = covariance[s, i, j]
    for k in range(n):
        best = 0.0
        pivot = 0
        for i in range(n):
            left = rest[s, i, i]
            usable = left > NEGLIGIBLE * (covariance[s, i, i] + NEGLIGIBLE * largest)
            # Lags have equal variances. Rounding must not choose among them, or draws would jump.
            merit = where(usable, left / (1.0 + 0.0137 * i), 0.0)
            pivot = where(merit > best, i, pivot)
            best = where(merit > best, merit, best)
        choice[s, k, pivot] = where(best > 0, 1.0, 0.0)
        scale = where(best > 0, 1.0 / rest[s, pivot, pivot], 0.0)
        for i in range(n):
            row[s, i] = rest[s, pivot, i]
        for i, j in grid(n, n):
            rest[s, i, j] -= row[s, i] * scale * row[s, j]


def semidefinite_root(covariance: Variable) -> Variable:
    """A square root in float64, with a column of zeros for each rank that is missing."""
    with quietly_on(covariance.array) as xp:
        stack = table(covariance.array, 2)
        count, n = stack.shape[:2]
        choice = xp.zeros(stack.shape)
        _pivots(count, n**3, stack, choice, xp.empty(stack.shape), xp.empty((count, n)))
        choice = choice.reshape(covariance.shape)
        padding = xp.eye(n) * (1 - choice.sum(axis=-1, keepdims=True))
    chosen = Variable(choice, requires_grad=False)
    rows = product(chosen, covariance)
    lower = root_of(plus(product(rows, flipped(chosen)), padding))
    return flipped(solve_triangular(lower, rows, validate_args=False))
