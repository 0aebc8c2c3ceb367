"""What the families of counts share: sums over the support, quantiles and splitting trials."""

from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._chainer_internals import new_variable
from chainprob._random import Noise
from chainprob.constraints import count
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core.fused import Traced, fused
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import (
    INF,
    Expr,
    Operand,
    Shape,
    first_integer,
    frozen,
    log_binomial_kernel,
    log_peaked_sum,
    number,
    ops,
    repeat,
)

INTEGERS = constraints.Interval(-INF, INF, "neither", integer=True)


def average(
    term: Callable[..., Expr], mean: Expr, stddev: Expr, most: Operand, constants: Sequence[Expr]
) -> Expr:
    """Sum ``term(x, *constants)`` over the bulk of a Poisson or binomial distribution.

    A wide one is so smooth that every few counts, weighted up, give the same sum.
    """
    first = ops.maximum(ops.floor(mean - 10 * stddev - 25), 0)
    last = ops.minimum(ops.floor(mean + 10 * stddev + 25), most)
    stride = frozen(ops.where(stddev < 12, 1, ops.floor(stddev / 3)))

    def step(total: Expr, x: Expr, stride: Expr, *rest: Expr) -> list[Expr]:
        return [total + term(x, *rest), x + stride]

    steps = ops.floor((last - first) / stride) + 1
    total = stride * repeat(step, steps, [0, frozen(first)], [stride, *constants])[0]
    return ops.where(stddev == 0, frozen(total), total)  # the slope of 0 log 0 counts as 0


def binomial_average(
    value: Callable[..., Expr], n: Expr, log_p: Expr, log_q: Expr, extra: Sequence[Expr] = ()
) -> Expr:
    """The mean of ``value(x, log_mass, n, *extra)`` over a binomial ``x``."""

    def term(x: Expr, n: Expr, log_p: Expr, log_q: Expr, *rest: Expr) -> Expr:
        log_mass = log_binomial_kernel(x, n - x, ops.exp(log_p), ops.exp(log_q), log_p, log_q)
        return ops.where(log_mass == -INF, 0, ops.exp(log_mass) * value(x, log_mass, n, *rest))

    mean = n * ops.exp(log_p)
    return average(term, mean, ops.sqrt(mean * ops.exp(log_q)), n, [n, log_p, log_q, *extra])


def summed_entropy(log_mass: Callable[..., Expr], d: Traced, constants: Sequence[Expr]) -> Expr:
    """The entropy of the counts ``d``, whose masses have one smooth peak."""

    def log_term(x: Expr, *rest: Expr) -> Expr:
        value = log_mass(x, *rest)
        return value + ops.log(ops.maximum(-value, 1e-300))

    bounds = d.domain.low, d.domain.high
    return ops.exp(log_peaked_sum(log_term, d.mean, d.stddev, bounds, constants))


def lenient(q: Expr) -> Expr:
    """A little less than ``q``, so that a level rounded from an exact cdf counts as reached."""
    return q * (1 - (0.5 * ops.limit("eps") + 2e-15))


class Counts(Scalar):
    """A distribution over whole numbers, whose ``icdf`` searches its log tails.

    A subclass draws in ``_count_from(key, element)``, a formula.
    """

    domain: Any = count
    support = "non negative integer"
    has_rsample = False

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        def reached(at: Expr, q: Expr, *values: Expr) -> Expr:
            inner = self._rebound(values)
            log_cdf = inner.log_cdf(at)
            return (log_cdf > -INF) & (ops.exp(log_cdf) >= lenient(q))

        # Cantelli's inequality brackets the answer.
        bound = ops.floor(self.mean + self.stddev * ops.sqrt(x / (1 - x))) + 1
        top = ops.where(self.stddev == 0, self.mean, self.domain.high)
        least = self._below_quantile(x)
        most = ops.where((x < 1) & (least > -INF), ops.minimum(bound, top), least)
        return ops.where(x == 1, top, first_integer(reached, least, most, [x, *self._values]))

    def _below_quantile(self: Traced, q: Expr) -> Expr:
        """Where the search for a quantile starts."""
        return number(self.domain.low)

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        return self._inside(self._count_from(key, element))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        with chainer.no_backprop_mode():
            return new_variable(self._from_noise(*noise.stream(shape)).array, False)


class FiniteCounts(Counts):
    """A distribution whose ``domain`` has two ends."""

    def enumerate_support(self, expand: bool = True) -> Variable:
        """The least to the greatest value of any member, along a new first axis.

        Without ``expand`` the batch axes have length 1. On a GPU this waits for the device.
        """
        domain = self._widened().domain
        low, high = (np.asarray(chainer.backends.cuda.to_cpu(b)) for b in (domain.low, domain.high))
        values = np.arange(int(low.min()), int(high.max()) + 1) if low.size * high.size else [0]
        return self._enumerated(np.asarray(values, self._parameters.dtype), expand)


class Trials(FiniteCounts):
    """A count of successes in ``n`` trials."""

    n = parameter(count, "The number of trials.")

    support = "{0, ..., n}"

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(0, self.n, integer=True)
