"""Scaled Bessel functions, and the von Mises distribution's cdf."""

import math

from chainprob.kernels._math import coefficients
from chainprob.kernels._math.elementary import clip, exp, fitted, floor, log, log1p, minimum, sqrt
from chainprob.kernels._math.iteration import implicit, integrate, newton
from chainprob.kernels._math.logistic import log1mexp
from chainprob.kernels._math.trigonometric import atan, sin
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import formula, frozen, where

_TURN = 2 * math.pi


def _scaled_i0(x: Expr) -> Expr:
    return fitted(1 - 12 / (x + 6), coefficients.BESSEL)


def _small_ratio(x: Expr) -> Expr:
    """``I1(x) / I0(x)`` on [0, 2], by its continued fraction."""
    fraction: Expr | float = 26.0
    for n in range(12, 0, -1):
        fraction = 2 * n + x * x / fraction
    return x / fraction


@formula
def bessel_gap(x: Expr) -> Expr:
    """``1 - I1(x) / I0(x)``, for ``x >= 0``."""
    large = fitted(1 - 12 / (x + 6), coefficients.BESSEL_GAP) / (_scaled_i0(x) * (1 + x))
    return where(x < 2, 1 - _small_ratio(x), large)


def bessel_ratio(x: Expr) -> Expr:
    """``I1(x) / I0(x)``, for ``x >= 0``."""
    return where(x < 2, _small_ratio(x), 1 - bessel_gap(x))


@formula
def log_i0e(x: Expr) -> Expr:
    """``log(I0(x)) - x``, for ``x >= 0``."""
    return log(_scaled_i0(x)) - 0.5 * log1p(x)


log_i0e.partials(lambda x: -bessel_gap(x))


@formula
def log_i0(x: Expr) -> Expr:
    """The logarithm of the modified Bessel function of order 0."""
    series: Expr | float = 0.0
    for n in range(12, 0, -1):
        series = x * x * (1 + series) / (4 * n * n)
    far = where(abs(x) == math.inf, 0, log_i0e(abs(x))) + abs(x)
    return where(abs(x) < 2, log1p(series), far)


log_i0.partials(lambda x: where(x < 0, -bessel_ratio(-x), bessel_ratio(x)))


def wrap(angle: Expr) -> Expr:
    """The same direction, within [-pi, pi]."""
    return where(abs(angle) <= math.pi, angle, angle - _TURN * floor(angle / _TURN + 0.5))


def log_von_mises_density(kappa: Expr, angle: Expr) -> Expr:
    return -2 * kappa * sin(0.5 * angle) ** 2 - (log_i0e(kappa) + math.log(_TURN))


@formula
def _tail_over_density(kappa: Expr, angle: Expr) -> Expr:
    """The mass from an angle in [0, pi] up to pi, over the density there."""
    # Integrate only until the density has fallen by exp(-40).
    height = minimum(sin(0.5 * angle) ** 2 + 20 / kappa, 1)
    faded = frozen(2 * atan(sqrt(height / (1 - height))) - angle)

    def relative_density(s: Expr, kappa: Expr, angle: Expr) -> Expr:
        return exp(-2 * kappa * sin(angle + 0.5 * s) * sin(0.5 * s))

    return integrate(relative_density, where(height < 1, faded, math.pi - angle), [kappa, angle])


@formula
def _log_tail(kappa: Expr, angle: Expr) -> Expr:
    return log_von_mises_density(kappa, angle) + log(_tail_over_density(kappa, angle))


def _size(angle: Expr) -> Expr:
    return minimum(where(angle < 0, -angle, angle), math.pi)  # unlike abs, it has a slope at 0


def log_von_mises_cdf(kappa: Expr, angle: Expr) -> Expr:
    """The log-probability of [-pi, angle], about a mean of 0."""
    tail = _log_tail(kappa, _size(angle))
    return where(angle < 0, tail, log1mexp(tail))


def _drift(kappa: Expr, angle: Expr) -> Expr:
    size = _size(angle)
    push = _tail_over_density(kappa, size) * _log_tail.slope(0, (kappa, size))
    return where(size == math.pi, 0, where(angle < 0, -push, push))


von_mises_draw = implicit("von_mises_draw", ("kappa", "angle"), lambda *args: [_drift(*args)])
_quantile = implicit(
    "von_mises_quantile",
    ("kappa", "q", "angle"),
    lambda kappa, q, angle: [_drift(kappa, angle), exp(-log_von_mises_density(kappa, angle))],
)


def von_mises_quantile(kappa: Expr, q: Expr) -> Expr:
    def correction(angle: Expr, kappa: Expr, target: Expr) -> Expr:
        ratio, excess = _tail_over_density(kappa, angle), _log_tail(kappa, angle) - target
        return clip(excess * ratio, -0.5 * angle, 0.5 * (math.pi - angle))  # stay inside

    size = newton(correction, 0 * kappa, [kappa, log(minimum(q, 1 - q))])
    size = where(q * (1 - q) == 0, math.pi, size)
    return _quantile(kappa, q, where(q < 0.5, -size, size))
