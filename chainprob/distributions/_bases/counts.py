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
    ops,
    repeat,
)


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
            # The slack lets a level that was rounded from an exact cdf value count as reached.
            slack = 0.5 * ops.limit("eps") + 2e-15
            log_cdf = inner.log_cdf(at)
            return (log_cdf > -INF) & (ops.exp(log_cdf) >= q * (1 - slack))

        # Cantelli's inequality brackets the answer.
        bound = ops.floor(self.mean + self.stddev * ops.sqrt(x / (1 - x))) + 1
        top = ops.where(self.stddev == 0, self.mean, self.domain.high)
        found = first_integer(
            reached, 0, ops.where(x < 1, ops.minimum(bound, top), 0), [x, *self._values]
        )
        return ops.where(x == 1, top, found)

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        return self._inside(self._count_from(key, element))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        with chainer.no_backprop_mode():
            return new_variable(self._from_noise(*noise.stream(shape)).array, False)


class Trials(Counts):
    """A count of successes in ``n`` trials."""

    n = parameter(count, "The number of trials.")

    support = "{0, ..., n}"

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(0, self.n, integer=True)

    def enumerate_support(self, expand: bool = True) -> Variable:
        """0 to the largest ``n`` along a new first axis.

        Without ``expand`` the batch axes have length 1. On a GPU this waits for the device.
        """
        most = int(np.max(chainer.backends.cuda.to_cpu(self.n.array), initial=0))
        return self._enumerated(np.arange(most + 1).astype(self._parameters.dtype), expand)
