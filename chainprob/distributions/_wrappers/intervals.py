"""The probability of a point or an interval, for any distribution of scalars."""

from __future__ import annotations

import functools
import math
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import quietly_on
from chainprob.distributions._domains import INTEGERS, lattice_of
from chainprob.distributions.delta import Delta
from chainprob.functions import choose, node_for
from chainprob.kernels import FLOAT64, INF, NAN, Expr, formula, ops

_GAUSS_NODES = (0.5 - math.sqrt(0.15), 0.5, 0.5 + math.sqrt(0.15))


def number_beside(value: float, like: Any) -> Variable:
    """A float64 constant on the device of an array or a Variable."""
    array = like.array if isinstance(like, Variable) else like
    return _arrays.constant(np.array(value, FLOAT64), _arrays.device_of(array))


def run_wide(rule: Any, *operands: Any) -> Variable:
    """Apply a formula, for a float64 result."""
    return node_for(rule).over(operands, dtype=FLOAT64)


def is_atomic(part: Any) -> bool:
    """Whether ``log_prob`` is a mass everywhere."""
    return isinstance(part, Delta) or part.domain.discrete


def has_atoms(part: Any) -> bool:
    """Whether some single value can have a positive probability."""
    return is_atomic(part) or getattr(part, "_has_atoms", False)


def log_atom(part: Any, x: Variable) -> Variable:
    """``log P(X = x)``, which is ``-inf`` wherever ``log_prob`` is a density."""
    never = number_beside(-INF, x)
    if is_atomic(part):
        with quietly_on(x.array) as xp:  # Bernoulli scores fractions too
            inside = xp.asarray(part.domain.holds(x.array) | (x.array != x.array))
        return choose(inside, part.log_prob(x.array), never, FLOAT64)
    return part._log_atom(x) if has_atoms(part) else never


@formula
def log_add(a: Expr, b: Expr) -> Expr:
    """``log(exp(a) + exp(b))``."""
    return ops.where(a == -INF, b, ops.where(b == -INF, a, _larger_first(a, b)))


def _larger_first(a: Expr, b: Expr) -> Expr:
    return ops.where(a > b, a + ops.log1p(ops.exp(b - a)), b + ops.log1p(ops.exp(a - b)))


class Cut:
    """A point, with a distribution's log-probability on each side of it."""

    def __init__(self, part: Any, x: Variable) -> None:
        self.part, self.x = part, x

    @functools.cached_property
    def tails(self) -> tuple[Variable, Variable]:
        return self.part.log_cdf(self.x), self.part.log_survival_function(self.x)


def _smaller_tails(below_a: Expr, above_a: Expr, below_b: Expr, above_b: Expr) -> tuple[Expr, Expr]:
    """The smaller tail that covers the interval, and what is left of it without the interval."""
    lower = below_b < above_a
    return ops.where(lower, below_b, above_a), ops.where(lower, below_a, above_b)


@formula
def _log_difference(
    a: Expr, b: Expr, below_a: Expr, above_a: Expr, below_b: Expr, above_b: Expr
) -> Expr:
    whole, rest = _smaller_tails(below_a, above_a, below_b, above_b)
    value = ops.where(rest == -INF, whole, whole + ops.log1mexp(rest - whole))
    value = ops.where((a >= b) | (rest >= whole), -INF, value)
    return ops.where(ops.isnan(below_a + below_b), NAN, value)


@formula
def _rounding_error(
    a: Expr, b: Expr, below_a: Expr, above_a: Expr, below_b: Expr, above_b: Expr, eps: Expr
) -> Expr:
    """A generous bound on the difference's relative error, or 0 where it hardly cancels."""
    whole, rest = _smaller_tails(below_a, above_a, below_b, above_b)
    gap = ops.maximum(whole - rest, 0)
    cancels = (gap < ops.power(eps, 0.2)) & (a < b) & (b - a < INF)
    return ops.where(cancels, 100 * eps * (1 - whole) / gap, 0)


@formula
def _part_way(a: Expr, b: Expr, share: Expr) -> Expr:
    return ops.where(abs(b - a) < INF, a + share * (b - a), 0)


@formula
def _log_by_quadrature(
    a: Expr, b: Expr, left: Expr, middle: Expr, right: Expr, difference: Expr, error: Expr
) -> Expr:
    """The three-point Gauss rule, from the log density at its nodes."""
    average = 8 / 18 + 5 / 18 * (ops.exp(left - middle) + ops.exp(right - middle))
    value = middle + ops.log(average) + ops.log(b - a)
    # Where the two disagree by more than rounding explains, the density is not smooth.
    agrees = (error > 0) & ((abs(value - difference) <= error) | (error >= 1)) & (abs(value) < INF)
    return ops.where(agrees, value, difference)


@formula
def _log_of_one_count(a: Expr, b: Expr, log_mass: Expr, difference: Expr) -> Expr:
    return ops.where(ops.floor(b) - ops.floor(a) == 1, log_mass, difference)


def log_between(a: Cut, b: Cut) -> Variable:
    """``log P(a < X <= b)`` in float64, from whichever tails cancel least."""
    part = a.part
    if hasattr(part, "_log_between"):
        return part._log_between(a.x, b.x)
    operands = a.x, b.x, *a.tails, *b.tails
    difference = run_wide(_log_difference, *operands)
    with chainer.no_backprop_mode():
        eps = number_beside(np.finfo(a.tails[0].dtype).eps, a.x)
        error = run_wide(_rounding_error, *operands, eps).array
    if isinstance(error, np.ndarray) and not error.any():
        return difference
    if lattice_of(part.domain) is INTEGERS:
        with quietly_on(error) as xp:
            count = xp.asarray(xp.floor(b.x.array))
        return run_wide(_log_of_one_count, a.x, b.x, part.log_prob(count), difference)
    if has_atoms(part):
        return difference
    nodes = (run_wide(_part_way, a.x, b.x, number_beside(t, a.x)) for t in _GAUSS_NODES)
    return run_wide(_log_by_quadrature, a.x, b.x, *map(part.log_prob, nodes), difference, error)
