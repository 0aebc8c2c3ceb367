"""Scoring and drawing vectors of counts that sum to a number of trials."""

from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._random import Noise
from chainprob.constraints import CountVectors, count, is_total
from chainprob.distributions._bases.class_weights import ClassWeights
from chainprob.distributions._bases.vectors import (
    OverClasses,
    penalty_unless,
    sum_of_others,
    total_if,
)
from chainprob.functions import node_for
from chainprob.kernels import FLOAT64, NAN, Expr, Program, Shape, formula, ops, run

_COUNT_TOTAL = Program.trace(lambda x: total_if(count.holds(x), x), 1)
_COUNT_PENALTY = Program.trace(lambda total, n: penalty_unless(is_total(total, n), total), 2)


def count_penalty(x: Variable, n: Any) -> Any:
    """The penalty, as a column, for vectors of counts that must sum to ``n``."""
    dtype = x.dtype if x.dtype == np.float32 else FLOAT64
    (total,) = run(_COUNT_TOTAL, [x.array], dtype, x.shape)
    shape = np.broadcast_shapes(total.shape, (*n.shape, 1))
    return run(_COUNT_PENALTY, [total, n[..., None]], dtype, shape)[0]


def split_trials(n: Any, p: Any, shape: Shape, noise: Noise) -> Any:
    """Multinomial counts in float64, by halving the classes: log2(classes) binomial draws."""
    xp, classes = noise.xp, p.shape[-1]
    with noise.context, np.errstate(all="ignore"):
        padded = xp.zeros((*p.shape[:-1], 1 << (classes - 1).bit_length()), np.float64)
        padded[..., :classes] = p
        levels = [padded]
        while levels[-1].shape[-1] > 1:
            levels.append(levels[-1][..., ::2] + levels[-1][..., 1::2])
        counts = xp.broadcast_to(n.astype(np.float64), shape)[..., None]
        for whole, parts in zip(levels[:0:-1], levels[-2::-1], strict=True):
            left, right = parts[..., ::2], parts[..., 1::2]
            share = xp.minimum(left, right) / xp.where(whole == 0, 1, whole)
            rarer = noise.binomial(counts, share, counts.shape)
            rest, ordered = counts - rarer, left <= right
            pairs = xp.stack([xp.where(ordered, rarer, rest), xp.where(ordered, rest, rarer)], -1)
            counts = pairs.reshape(*shape, 2 * counts.shape[-1])
        return counts[..., :classes]


@formula(n=count)
def _count_draws(counts: Expr, n: Expr, p: Expr) -> Expr:
    return ops.where(p == p, counts, NAN)


def as_count_draws(counts: Any, n: Any, p: Any, dtype: np.dtype) -> Variable:
    draws = node_for(_count_draws).over((counts, n[..., None], p), dtype=dtype)
    return Variable(draws.array, requires_grad=False)


@formula(n=count)
def _multinomial_mean(p: Expr, n: Expr) -> Expr:
    return n * p


@formula(n=count)
def _multinomial_covariance(row: Expr, other: Expr, same: Expr, rest: Expr, n: Expr) -> Expr:
    return n * row * ops.where(same != 0, rest, -other)


@formula
def _multinomial_variance(p: Expr, rest: Expr, n: Expr) -> Expr:
    return _multinomial_covariance(p, p, 1, rest, n)


class ClassCounts(ClassWeights, OverClasses):
    """A subclass gives the number of draws as an array, from ``_trials()``."""

    has_rsample = False

    def _trials(self) -> Any:
        raise NotImplementedError

    @property
    def event_shape(self) -> Shape:
        return (self._classes,)

    @property
    def domain(self) -> constraints.Constraint:
        return CountVectors(self._trials())

    @property
    def mean(self) -> Variable:
        return self._each(_multinomial_mean, self._checked_p(), self._trials()[..., None])

    def _p_and_rest(self) -> tuple[Variable, Variable]:
        p = self._checked_p()
        if self._given_name == "p":
            return p, 1 - p
        return p, sum_of_others(p, _arrays.constant(np.ones(()), self._parameters.device))

    @property
    def variance(self) -> Variable:
        return self._each(_multinomial_variance, *self._p_and_rest(), self._trials()[..., None])

    @property
    def covariance(self) -> Variable:
        return self._each_pair(
            _multinomial_covariance, *self._p_and_rest(), self._trials()[..., None]
        )
