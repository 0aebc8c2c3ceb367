"""The multinomial distribution."""

from typing import Any

import chainer
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.constraints import count
from chainprob.distributions._bases.class_weights import kl_between_classes
from chainprob.distributions._bases.count_vectors import (
    ClassCounts,
    as_count_draws,
    count_penalty,
    split_trials,
)
from chainprob.distributions._bases.counts import binomial_average
from chainprob.distributions._bases.vectors import penalised
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.functions import node_for, without_slope_at_zero
from chainprob.kernels import (
    INF,
    Expr,
    Formula,
    Shape,
    deviance,
    formula,
    log_factorial_excess,
    ops,
)


def _surprise(x: Expr, n: Expr, p: Expr, log_p: Expr) -> Expr:
    """One class's part of the negative log-mass."""
    return log_factorial_excess(x) + deviance(x, n * p, ops.log(n) + log_p)


@formula
def _term(p: Expr, x: Expr, n: Expr, part: Expr) -> Expr:
    return part * log_factorial_excess(n) - _surprise(x, n, p, ops.log(p))


_term.partials(lambda p, x, n, part: (ops.quotient(x, p) - n, 0, 0, 0))


def _from_p(p: Expr, x: Expr, n: Expr, part: Expr, penalty: Expr) -> Expr:
    return penalised(_term(p, x, n, part), penalty, p)


def _from_log_p(log_p: Expr, x: Expr, n: Expr, part: Expr, penalty: Expr) -> Expr:
    value = part * log_factorial_excess(n) - _surprise(x, n, ops.exp(log_p), log_p)
    return penalised(value, penalty, log_p)


_LOG_PROB = {
    given: Formula(body, name="multinomial_log_prob", domain={"n": count})
    for given, body in (("p", _from_p), ("logit", _from_log_p))
}


@formula(n=count, log_p=constraints.extended_real)
def _multinomial_entropy(log_p: Expr, n: Expr, part: Expr) -> Expr:
    def surprise(x: Expr, log_mass: Expr, n: Expr, log_p: Expr) -> Expr:
        return _surprise(x, n, ops.exp(log_p), log_p)

    own = binomial_average(surprise, n, log_p, ops.log1mexp(log_p), [log_p])
    return own - part * log_factorial_excess(n)


@formula(p_trials=count, q_trials=count)
def _multinomial_kl(one_draw: Expr, p_trials: Expr, q_trials: Expr) -> Expr:
    return ops.where(
        (p_trials == q_trials) | (one_draw != one_draw), ops.weighted(p_trials, one_draw), INF
    )


class Multinomial(ClassCounts):
    r"""How often each class comes up in ``n`` trials.

    .. math:: P(x) = n! \prod_i \frac{p_i^{x_i}}{x_i!}

    Give ``n`` and exactly one of ``p`` and ``logit``, with the classes along the last axis.

    >>> print(f"{D.Multinomial(2, [0.5, 0.5, 0]).prob([1, 1, 0]).item():.4f}")
    0.5000
    """

    n = parameter(count, "The number of trials.")

    support = "counts that sum to n"

    def __init__(
        self,
        n: ArrayLike,
        p: ArrayLike = None,
        logit: ArrayLike = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__({"n": n, **one_of(self, p=p, logit=logit)}, validate_args)

    def _trials(self) -> Any:
        return self.n.array

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        weight = d._checked_p() if d._given_name == "p" else d._fresh_log_p()
        rest = x.array, d._trials()[..., None], d._class_share(), count_penalty(x, d._trials())
        return without_slope_at_zero(d._each(_LOG_PROB[d._given_name], weight, *rest, summed=1))

    @property
    def entropy(self) -> Variable:
        operands = self._fresh_log_p(), self._trials()[..., None], self._class_share()
        return self._each(_multinomial_entropy, *operands, summed=1)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        with chainer.no_backprop_mode():
            p, n = self._checked_p().array, self._trials()
        return as_count_draws(split_trials(n, p, shape, noise), n, p, self._parameters.dtype)


@register_kl(Multinomial, Multinomial)
def _kl(p: Multinomial, q: Multinomial) -> Variable:
    return node_for(_multinomial_kl).over((kl_between_classes(p, q), p._trials(), q._trials()))
