"""Filtering and smoothing on float64 Variables, differentiable to any order.

Only the predicted covariances need a non-linear recursion. Given them, everything else is a linear
recursion or a formula applied to all steps at once. Vectors are columns here: (..., T, n, 1).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._arithmetic import as_dtype, kept_where, minus, plus
from chainprob.functions._elementwise import node_for
from chainprob.functions._linalg import cholesky, solve_triangular
from chainprob.functions._node import Node
from chainprob.functions._sequences._kalman_arrays import Covariances, nan_if_invalid, with_time
from chainprob.functions._sequences._kalman_recursions import LOG_SQRT_2PI
from chainprob.functions._sequences._linear import scan
from chainprob.functions._sequences._steps import (
    but_first,
    but_last,
    flipped,
    joined,
    product,
    sandwich,
    shrink,
)
from chainprob.kernels import FLOAT64, Expr, formula, ops


class System(NamedTuple):
    """``z[0] ~ N(loc, root)``, ``z[t] ~ N(A z + drift, root_Q)``, ``x ~ N(C z + offset, root_R)``.

    Each root is the Cholesky factor of a covariance.
    """

    loc: Variable
    root: Variable
    A: Variable
    drift: Variable
    root_Q: Variable
    C: Variable
    offset: Variable
    root_R: Variable

    def prepared(self) -> System:
        """In float64, as matrices with a time axis, and with each root cut to its triangle."""
        loc, root, A, drift, root_Q, C, offset, root_R = (as_dtype(x, FLOAT64) for x in self)
        drift, offset = (with_time(vector, 1)[..., None] for vector in (drift, offset))
        A, root_Q, C, root_R = (with_time(matrix, 2) for matrix in (A, root_Q, C, root_R))
        root, root_Q, root_R = map(_triangle, (root[..., None, :, :], root_Q, root_R))
        return System(loc[..., None, :, None], root, A, drift, root_Q, C, offset, root_R)

    def nan_if_invalid(self) -> Any:
        """For a prepared system, NaN where any parameter is bad and else 0: (..., 1, 1, 1)."""
        with quietly_on(self.A.array):
            return sum((0 * x.array).sum(axis=(-3, -2, -1), keepdims=True) for x in self)


def _identity(like: Variable) -> Variable:
    with quietly_on(like.array) as xp:
        return Variable(xp.eye(like.shape[-1]), requires_grad=False)


def _triangle(root: Variable) -> Variable:
    with quietly_on(root.array) as xp:
        lower = xp.tril(xp.ones(root.shape[-2:], bool))
        return plus(kept_where(root, lower), nan_if_invalid(xp, xp.tril(root.array)))


def square(root: Variable) -> Variable:
    return product(root, flipped(root))


def root_of(covariance: Variable) -> Variable:
    """The Cholesky factor, or NaN: the model has checked its own parameters, if asked to."""
    return cholesky(covariance, validate_args=False)


def _inverse(root: Variable) -> Variable:
    return solve_triangular(root, _identity(root), validate_args=False)


class Update(NamedTuple):
    """What observing each step does to its covariance, as in ``_kalman_recursions``."""

    root_S: Variable
    whitener: Variable
    gain: Variable
    carry: Variable
    filtered: Variable

    @classmethod
    def of(cls, ahead: Variable, C: Variable, R: Variable, seen: Any) -> Update:
        root_S = root_of(plus(sandwich(C, ahead), R))
        whitener = kept_where(_inverse(root_S), None if seen is None else seen[..., None, None])
        gain = product(flipped(product(whitener, C, ahead)), whitener)
        carry = minus(_identity(ahead), product(gain, C))
        return cls(root_S, whitener, gain, carry, plus(sandwich(carry, ahead), sandwich(gain, R)))


class Riccati(Node):
    """The covariance of each state, given the steps before it that were ``seen``."""

    input_names = ("first covariance", "transition_matrix", "Q", "observation_matrix", "R")

    def __init__(self, steps: int, seen: Any) -> None:
        self.steps, self.seen = steps, seen

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        self.retain_outputs((0,))
        with quietly_on(inputs[0]) as xp:
            seen = xp.ones(1) if self.seen is None else self.seen
            found = Covariances(xp, (inputs[0][..., 0, :, :], *inputs[1:]), seen, self.steps)
        return (found.ahead.reshape(found.batch + found.ahead.shape[1:]),)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Variable]:
        inputs = _, A, _, C, R = self.kept_inputs()
        step = Update.of(self.get_retained_outputs()[0], C, R, self.seen)
        # The gain is optimal, so to first order it stays put: dP[t + 1] = A J dP[t] J' A' + ...
        maps = flipped(product(A, but_last(step.carry)))
        half = scan(maps, upstream[0], reverse=True, two_sided=True)
        twice = plus(half, flipped(half))
        by_A = product(but_first(twice), A, but_last(step.filtered))
        by_filtered = sandwich(flipped(A), but_first(twice))
        gain, filtered = flipped(but_last(step.gain)), but_last(step.filtered)
        before_last = -product(gain, by_filtered, filtered), sandwich(gain, by_filtered) / 2
        # The last observation changes no prediction.
        by_C, by_R = (joined((g, self.steps - 1), (_zero_step(g), 1)) for g in before_last)
        found = twice[..., :1, :, :] / 2, by_A, but_first(twice) / 2, by_C, by_R
        return [shrink(found[index], inputs[index].shape) for index in indexes]


def _zero_step(like: Variable) -> Variable:
    with quietly_on(like.array) as xp:
        return Variable(xp.zeros(like.shape[-2:]), requires_grad=False)


def predict_covariances(system: System, steps: int, seen: Any) -> tuple[Variable, Update]:
    R = square(system.root_R)
    inputs = square(system.root), system.A, square(system.root_Q), system.C, R
    (ahead,) = Riccati(steps, seen).apply(inputs)
    return ahead, Update.of(ahead, system.C, R, seen)


@formula
def _log_normaliser(root: Expr, on_diagonal: Expr) -> Expr:
    return ops.where(on_diagonal != 0, ops.log(root) + LOG_SQRT_2PI, 0)


@formula
def _half_square(x: Expr) -> Expr:
    return 0.5 * x * x


def log_normaliser(step: Update, seen: Any) -> Variable:
    """Half the log-determinant of 2 pi times the covariance of all the observations."""
    counted = _identity(step.root_S).array
    if seen is not None:
        with quietly_on(counted):
            counted = counted * seen[..., None, None]
    return node_for(_log_normaliser).over([step.root_S, counted], summed_axes=3)


class Filter:
    """The forward pass of a prepared system over ``x`` (..., T, m).

    Data that are not finite count as 0, so that no gradient of another sequence meets them.
    ``nan_from_fault`` is NaN from such a step on, and 0 before it.
    """

    def __init__(self, system: System, x: Variable, seen: Any) -> None:
        self.system, self.seen, self.steps = system, seen, x.shape[-2]
        x = x if x.dtype.kind == "f" else as_dtype(x, FLOAT64)
        x = as_dtype(kept_where(x, None if seen is None else seen[..., None]), FLOAT64)[..., None]
        with quietly_on(x.array) as xp:
            finite = xp.isfinite(x.array)
            self.impossible = xp.asarray(xp.isinf(x.array).any(axis=(-3, -2, -1)))
            faults = xp.where(finite.all(axis=-2, keepdims=True), 0.0, math.nan)
            self.nan_from_fault = xp.cumsum(faults, axis=-3) + system.nan_if_invalid()
        x = minus(kept_where(x, finite), system.offset)
        self.ahead, self.step = _, step = predict_covariances(system, self.steps, seen)
        pushes = plus(product(system.A, but_last(product(step.gain, x))), system.drift)
        terms = joined((system.loc, 1), (pushes, self.steps - 1))
        self.ahead_mean = scan(product(system.A, but_last(step.carry)), terms)
        self.error = minus(x, product(system.C, self.ahead_mean))
        self.mean = plus(self.ahead_mean, product(step.gain, self.error))

    def log_prob(self) -> Variable:
        white = product(self.step.whitener, self.error)
        distance = node_for(_half_square).over([white], summed_axes=3)
        return -plus(distance, log_normaliser(self.step, self.seen))

    def backwards(self) -> tuple[Variable, Variable, Variable]:
        """The posterior as a chain in reverse: ``z[t] ~ N(G z[t + 1] + shift, spread)``."""
        A, filtered, moves = self.system.A, but_last(self.step.filtered), self.steps - 1
        whitener = _inverse(root_of(but_first(self.ahead)))
        G = product(flipped(product(whitener, A, filtered)), whitener)
        shift = minus(but_last(self.mean), product(G, but_first(self.ahead_mean)))
        carry = minus(_identity(A), product(G, A))
        spread = plus(sandwich(carry, filtered), square(product(G, self.system.root_Q)))
        shift = joined((shift, moves), (self.mean[..., moves:, :, :], 1))
        return G, shift, joined((spread, moves), (self.step.filtered[..., moves:, :, :], 1))
