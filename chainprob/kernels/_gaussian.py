"""The standard normal distribution's functions, accurate far into the tails."""

import math

from chainprob.kernels import _coefficients
from chainprob.kernels._elementary import INF, exp, fitted, horner, log, log1p, minimum, sqrt
from chainprob.kernels._expr import Expr
from chainprob.kernels._formula import by_precision, formula, rarely, where

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


@formula
def erfcx(x: Expr) -> Expr:
    """``exp(x**2) * erfc(x)`` for ``x >= 0``."""
    return fitted(1 - 6 / (x + 3), _coefficients.ERFCX) * (0.5 / (0.5 + x))


erfcx.partials(lambda x: 2 * x * erfcx(x) - 2 / math.sqrt(math.pi))


def _mills_ratio(x: Expr) -> Expr:
    """The upper tail divided by the density, for ``x >= 0``."""
    return math.sqrt(math.pi / 2) * erfcx(x * math.sqrt(0.5))


def _upper_tail(x: Expr) -> Expr:
    return 0.5 * erfcx(x * math.sqrt(0.5)) * exp(-0.5 * x * x)


def normal_density(x: Expr) -> Expr:
    """The standard normal density."""
    return exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


@formula
def ndtr(x: Expr) -> Expr:
    """The standard normal cdf."""
    tail = _upper_tail(abs(x))
    return where(x < 0, tail, 1 - tail)


@formula
def log_ndtr(x: Expr) -> Expr:
    """The logarithm of the standard normal cdf."""
    lower = log(0.5 * erfcx(abs(x) * math.sqrt(0.5))) - 0.5 * x * x
    return where(x < 0, lower, log1p(-_upper_tail(abs(x))))


@formula
def normal_hazard(x: Expr) -> Expr:
    """The standard normal density divided by the upper tail."""
    return where(x > 0, 1 / _mills_ratio(abs(x)), normal_density(x) / ndtr(-x))


def hazard_excess(x: Expr) -> Expr:
    """``normal_hazard(x) - x``; Laplace's continued fraction replaces it where it would cancel."""
    fraction = x
    for k in range(24, 1, -1):
        fraction = x + k / fraction
    return rarely(x > by_precision(3, 7), 1 / fraction, normal_hazard(x) - x)


@formula
def ndtri(p: Expr) -> Expr:
    """The inverse of the standard normal cdf."""
    log_tail = log(minimum(p, 1 - p))
    # Start from Abramowitz and Stegun 26.2.23, then solve log(upper tail) by Halley's method.
    t = sqrt(-2 * log_tail)
    w = t - horner(t, (0.010328, 0.802853, 2.515517)) / horner(t, (0.001308, 0.189269, 1.432788, 1))
    steps = []
    for _ in range(2):
        mills = _mills_ratio(w)
        newton = (log(mills) - 0.5 * w * w - LOG_SQRT_2PI - log_tail) * mills
        w = w + newton / (1 + 0.5 * newton * (1 / mills - w))
        steps.append(w)
    w = where(log_tail == -INF, INF, by_precision(*steps))
    u = p - 0.5
    return where(abs(u) <= 0.25, u * fitted(u * u, _coefficients.NDTRI), where(u < 0, -w, w))


ndtr.partials(normal_density)
log_ndtr.partials(lambda x: normal_hazard(-x))
normal_hazard.partials(
    lambda x: where(abs(x) == INF, x > 0, normal_hazard(x) * hazard_excess(x)),
)
ndtri.partials(lambda p: 1 / normal_density(ndtri(p)))


@formula
def erf(x: Expr) -> Expr:
    """The error function."""
    taylor = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(12, -1, -1)]
    near = 2 / math.sqrt(math.pi) * x * by_precision(*(horner(x * x, taylor[i:]) for i in (6, 0)))
    far = 1 - erfcx(abs(x)) * exp(-x * x)
    return where(abs(x) < 0.5, near, where(x < 0, -far, far))


erf.partials(lambda x: 2 / math.sqrt(math.pi) * exp(-x * x))
