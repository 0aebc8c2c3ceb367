"""The cdf of a Gamma(k, 1) draw, its inverse, and the draw's gradient.

Everything takes ``t``, the logarithm of the draw, which does not underflow at tiny ``k``. The
tail on the far side of ``t`` from the mode is found as a multiple of the density of ``t``: by a
series or Legendre's continued fraction, or for large ``k``, where those are slow, by quadrature.
"""

from chainprob.kernels._math.elementary import INF, exp, log, log1p, maximum, sqrt
from chainprob.kernels._math.gamma import lgamma, lgamma1p, log_gamma_kernel
from chainprob.kernels._math.iteration import (
    exponential_average,
    implicit,
    integrate,
    newton,
    sum_series,
)
from chainprob.kernels._math.logistic import log1mexp, sigmoid, softplus
from chainprob.kernels._math.near_zero import exp_excess
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import formula, frozen, rarely, where

LARGE_SHAPE = 100
TINY_SHAPE = 0.01
"""Below this the lower tail is so close to 1 that its logarithm needs a series of its own."""


def reach(slope: Expr, curvature: Expr) -> Expr:
    """How far a large-shape log-density takes to fall by 40, though its curvature may ease."""
    return frozen(80 / (slope + sqrt(slope * slope + 52 * curvature)))


@formula
def scaled_exp_integral(c: Expr) -> Expr:
    """``exp(c) * E1(c)``, which is the mean of ``log1p(E / c)`` over a standard exponential."""
    return exponential_average(lambda t, log_c: softplus(t - log_c), [log(c)])


def _is_upper(k: Expr, t: Expr) -> Expr:
    # The series is the cheaper method, so it reaches two deviations past the mean.
    return exp(t) >= k + 1 + where(k < LARGE_SHAPE, 2 * sqrt(k), 0)


@formula
def _tail_over_density(k: Expr, t: Expr) -> Expr:
    x, upper, large = exp(t), _is_upper(k, t), k >= LARGE_SHAPE

    def series_step(term: Expr, last: Expr, x: Expr) -> list[Expr]:
        return [term * (x * (1 / (last + 1))), last + 1]

    def fraction_step(term: Expr, d: Expr, n: Expr, k: Expr, x: Expr) -> list[Expr]:
        # Steed's method turns the continued fraction into a series.
        shrunk = n * (k - n) * d
        d = 1 / (x - k + (2 * n + 1) + shrunk)
        return [-(shrunk * d) * term, d, n + 1]

    def relative_density(s: Expr, sign: Expr, k: Expr, x: Expr) -> Expr:
        return exp((k - x) * sign * s - x * exp_excess(sign * s))

    series = sum_series(series_step, where(upper | large, 0, 1 / k), [k], [x], 1000)
    d = 1 / (x - k + 1)
    fraction = sum_series(fraction_step, where(upper & ~large, d, 0), [d, 1], [k, x], 1000)
    area = integrate(relative_density, reach(abs(x - k), x), [where(upper, 1, -1), k, x])
    return rarely(large, area, where(upper, fraction, series))


@formula
def _log_far_tail(k: Expr, t: Expr) -> Expr:
    value = log_gamma_kernel(k, exp(t), t) + log(_tail_over_density(k, t))
    tiny = (k < TINY_SHAPE) & ~_is_upper(k, t)

    def step(term: Expr, n: Expr, k: Expr, x: Expr) -> list[Expr]:
        return [-term * x * (k + n) / ((n + 1) * (k + n + 1)), n + 1]

    rest = sum_series(step, where(tiny, -exp(t) / (k + 1), 0), [1], [k, exp(t)], 1000)
    value = rarely(tiny, k * t - lgamma1p(k) + log1p(k * rest), value)
    return where((t == -INF) | (exp(t) == INF), -INF, value)


def _log_tail(k: Expr, t: Expr, *, upper: bool) -> Expr:
    far = _log_far_tail(k, t)
    return where(_is_upper(k, t) if upper else ~_is_upper(k, t), far, log1mexp(far))


def _density_over_tail(k: Expr, t: Expr, *, upper: bool) -> Expr:
    near = exp(log_gamma_kernel(k, exp(t), t) - log1mexp(_log_far_tail(k, t)))
    is_far = _is_upper(k, t) if upper else ~_is_upper(k, t)
    return where(is_far, 1 / _tail_over_density(k, t), near)


@formula
def log_gamma_cdf(k: Expr, t: Expr) -> Expr:
    """``log P(k, exp(t))``."""
    return _log_tail(k, t, upper=False)


@formula
def log_gamma_sf(k: Expr, t: Expr) -> Expr:
    """``log Q(k, exp(t))``."""
    return _log_tail(k, t, upper=True)


log_gamma_cdf.partials(lambda k, t: (None, _density_over_tail(k, t, upper=False)))
log_gamma_sf.partials(lambda k, t: (None, -_density_over_tail(k, t, upper=True)))


def _drift(k: Expr, t: Expr) -> Expr:
    """How ``t`` moves with ``k`` at a fixed cdf."""
    push = _tail_over_density(k, t) * _log_far_tail.slope(0, (k, t))
    return where(_is_upper(k, t), push, -push)


log_gamma_draw = implicit("log_gamma_draw", ("k", "t"), lambda k, t: [_drift(k, t)])


def _solve(k: Expr, upper: Expr, target: Expr) -> Expr:
    """The ``t`` at which the logarithm of the smaller tail is ``target``."""
    # Each log-tail is concave in t, so from outside the root Newton's steps never overshoot.
    spread = sqrt(-2 * k * target)
    outside_below = maximum((target + lgamma(k + 1)) / k, log(maximum(k - spread, 0)))
    start = where(upper, log(k + spread - target), outside_below)

    def correction(t: Expr, k: Expr, target: Expr, upper: Expr) -> Expr:
        down = (log_gamma_sf(k, t) - target) / _density_over_tail(k, t, upper=True)
        up = (target - log_gamma_cdf(k, t)) / _density_over_tail(k, t, upper=False)
        return where(upper > 0, down, up)

    root = newton(correction, start, [k, target, upper])
    return where(target == -INF, where(upper, INF, -INF), root)


_quantile = implicit(
    "log_gamma_quantile",
    ("k", "below", "t"),
    lambda k, below, t: [
        where(abs(t) == INF, 0, _drift(k, t)),
        exp(-log_gamma_kernel(k, exp(t), t)),
    ],
)


def log_gamma_quantile(k: Expr, below: Expr, above: Expr) -> Expr:
    """The ``t`` with these tail probabilities. Passing both lets either be tiny."""
    upper = above < below
    target = where(upper, where(above < 0.25, log(above), log1p(-below)), log(below))
    return _quantile(k, below, _solve(k, upper, target))


def _slopes_at_logit(k: Expr, logit: Expr, t: Expr) -> list[Expr]:
    below = sigmoid(-logit) / _density_over_tail(k, t, upper=False)
    above = sigmoid(logit) / _density_over_tail(k, t, upper=True)
    return [where(abs(t) == INF, 0, _drift(k, t)), where(logit > 0, above, below)]


_quantile_at_logit = implicit("log_gamma_quantile_at_logit", ("k", "logit", "t"), _slopes_at_logit)


def log_gamma_quantile_at_logit(k: Expr, logit: Expr) -> Expr:
    """The ``t`` whose cdf has this logit."""
    return _quantile_at_logit(k, logit, _solve(k, logit > 0, -softplus(abs(logit))))
