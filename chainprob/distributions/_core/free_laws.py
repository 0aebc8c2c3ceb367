"""The laws of free coordinates: of the logit of a draw, say, or of its logarithm.

A scalar family states its own as one of a few standard laws, moved by monotone maps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from chainprob.kernels import (
    INF,
    LOG_SQRT_2PI,
    NAN,
    Expr,
    digamma_excess,
    formula,
    in_float64,
    log_beta_cdf,
    log_beta_kernel,
    log_gamma_cdf,
    log_gamma_kernel,
    log_gamma_quantile_at_logit,
    log_gamma_sf,
    log_softplus,
    log_softplus_inverse,
    log_softplus_log_slope,
    logit_beta_quantile_at_logit,
    ndtri_of_logit,
    number,
    ops,
)
from chainprob.transforms import intervals, strictly_within

Function = Callable[[Expr], Expr]


class Law(NamedTuple):
    """A distribution on the whole line, as formulas."""

    log_density: Function
    logit_cdf: Function
    quantile: Function
    """The inverse of ``logit_cdf``."""

    def pulled_back(self, forward: Function, inverse: Function, log_slope: Any) -> Law:
        """The law of the ``u`` for which the rising ``forward(u)`` has this one."""
        return Law(
            lambda u: self.log_density(forward(u)) + log_slope(u),
            lambda u: self.logit_cdf(forward(u)),
            lambda t: inverse(self.quantile(t)),
        )

    def shifted(self, loc: Any) -> Law:
        return self.pulled_back(lambda u: u - loc, lambda z: z + loc, lambda u: 0)

    def scaled(self, scale: Any) -> Law:
        return self.pulled_back(lambda u: u / scale, lambda z: z * scale, lambda u: -ops.log(scale))

    def mirrored(self) -> Law:
        return Law(
            lambda u: self.log_density(-u),
            lambda u: -self.logit_cdf(-u),
            lambda t: -self.quantile(-t),
        )

    def as_log_hazard(self) -> Law:
        """The law of ``logit(x)``, if this is that of ``log(-log(1 - x))``."""
        return self.pulled_back(log_softplus, log_softplus_inverse, log_softplus_log_slope)

    def as_logit(self) -> Law:
        """The reverse of :meth:`as_log_hazard`."""
        return self.pulled_back(
            log_softplus_inverse,
            log_softplus,
            lambda u: -log_softplus_log_slope(log_softplus_inverse(u)),
        )


def either(test: Expr, if_true: Law, if_false: Law) -> Law:
    def choice(a: Any, b: Any) -> Function:
        return lambda x: ops.where(test, a(x), b(x))

    return Law(*map(choice, if_true, if_false))


LOGISTIC = Law(intervals.log_sigmoid_slope, lambda z: z, lambda t: t)
NORMAL = Law(
    lambda z: -0.5 * z * z - LOG_SQRT_2PI,
    lambda z: ops.log_ndtr(z) - ops.log_ndtr(-z),
    ndtri_of_logit,
)
LOG_EXPONENTIAL = Law(lambda z: z - ops.exp(z), log_softplus_inverse, log_softplus)


@formula
def log_gamma_log_density(k: Expr, t: Expr) -> Expr:
    return log_gamma_kernel(k, ops.exp(t), t)


log_gamma_log_density.partials(lambda k, t: ((t - ops.log(k)) - digamma_excess(k), k - ops.exp(t)))


@formula
def _logit_beta_log_density(a: Expr, b: Expr, t: Expr) -> Expr:
    return log_beta_kernel(a, b, t)


@_logit_beta_log_density.partials
def _(a: Expr, b: Expr, t: Expr) -> tuple[Expr, ...]:
    by_a = ops.digamma_difference(a, b) - ops.softplus(-t)
    by_b = ops.digamma_difference(b, a) - ops.softplus(t)
    return by_a, by_b, a * ops.sigmoid(-t) - b * ops.sigmoid(t)


def log_gamma(k: Expr) -> Law:
    """The logarithm of a Gamma(k, 1) draw."""
    return Law(
        lambda t: log_gamma_log_density(k, t),
        lambda t: log_gamma_cdf(k, t) - log_gamma_sf(k, t),
        lambda logit: log_gamma_quantile_at_logit(k, logit),
    )


def logit_beta(a: Expr, b: Expr) -> Law:
    """The logit of a Beta(a, b) draw."""
    return Law(
        lambda t: _logit_beta_log_density(a, b, t),
        lambda t: log_beta_cdf(a, b, t) - log_beta_cdf(b, a, -t),
        lambda logit: logit_beta_quantile_at_logit(a, b, logit),
    )


def logit_beta_one(b: Expr) -> Law:
    """The logit of a Beta(1, b) draw, in closed form."""
    return LOG_EXPONENTIAL.shifted(-ops.log(b)).as_log_hazard()


def symmetric(d: Any) -> Law:
    """That of a family on the whole line which is symmetric about ``d.loc``."""

    def quantile(t: Expr) -> Expr:
        sign = ops.where(t < 0, 1, -1)
        tail = ops.sigmoid(in_float64(sign * t))
        x = d.loc + sign * (d.icdf(tail) - d.loc)
        return x * ops.where((tail < 1e-307) & (abs(t) < INF), NAN, 1)

    return Law(d.log_prob, lambda x: d.log_cdf(x) - d.log_survival_function(x), quantile)


def smooth(d: Any) -> Law:
    """That of a family whose density is positive and smooth right up to any finite bound.

    Its quantile cannot follow an upper tail that has no end.
    """
    low, high = number(d.domain.low), number(d.domain.high)

    def logit_cdf(u: Expr) -> Expr:
        # Near a bound the tail is proportional to the distance, which mends the rounding of x.
        x = intervals.into_interval(u, low, high)
        drift = u - intervals.into_interval_inverse(x, low, high)
        return d.log_cdf(x) - d.log_survival_function(x) + drift

    def log_density(u: Expr) -> Expr:
        x = intervals.into_interval(u, low, high)
        return d.log_prob(x) + intervals.into_interval_log_det(u, low, high)

    def quantile(t: Expr) -> Expr:
        x = d.icdf(ops.sigmoid(in_float64(t)))
        # One Newton step is enough beside a bound, where the logit is linear in u.
        u = intervals.into_interval_inverse(strictly_within(x, low, high), low, high)
        found = logit_cdf(u)
        u += (t - found) * ops.exp(intervals.log_sigmoid_slope(found) - log_density(u))
        careful = u * ops.where((t < -700) & (low == -INF), NAN, 1)
        return ops.rarely(abs(t) > 7, careful, intervals.into_interval_inverse(x, low, high))

    return Law(log_density, logit_cdf, quantile)
