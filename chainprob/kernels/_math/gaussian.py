"""The standard normal distribution's functions, accurate far into the tails."""

import functools
import math

import numpy as np

from chainprob.kernels._math import coefficients
from chainprob.kernels._math.elementary import INF, exp, fitted, horner, log, log1p, minimum, sqrt
from chainprob.kernels._math.logistic import sigmoid
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import (
    Formula,
    by_precision,
    formula,
    frozen,
    rarely,
    times,
    where,
)

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


@formula
def erfcx(x: Expr) -> Expr:
    """``exp(x**2) * erfc(x)`` for ``x >= 0``."""
    return fitted(1 - 6 / (x + 3), coefficients.ERFCX) * (0.5 / (0.5 + x))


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
    return where(abs(u) <= 0.25, u * fitted(u * u, coefficients.NDTRI), where(u < 0, -w, w))


@formula
def ndtri_of_logit(t: Expr) -> Expr:
    """``ndtri(sigmoid(t))``, however small either tail is."""
    fall = abs(t)
    far = sqrt(2) * sqrt(fall - 0.5 * log(fall) - 0.5 * math.log(4 * math.pi))
    for _ in range(2):  # Newton's method on the logarithm of the tail
        mills = _mills_ratio(far)
        far += (log(mills) - 0.5 * far * far - LOG_SQRT_2PI + fall) * mills
    size = rarely(
        fall > by_precision(80, 700), where(fall == INF, INF, far), -ndtri(sigmoid(-fall))
    )
    return where(t < 0, -size, size)


@ndtri_of_logit.partials
def _(t: Expr) -> Expr:
    sign = where(t < 0, -1, 1)
    return sigmoid(sign * t) / normal_hazard(sign * ndtri_of_logit(t))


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


def _mills(c: Expr) -> Expr:
    return math.sqrt(math.pi / 2) * erfcx(c * math.sqrt(0.5))


def _fall(c: Expr, s: Expr) -> Expr:
    return s * (c + 0.5 * s)


def _whole_moments(c: Expr, order: int) -> list[Expr]:
    """The moments over [0, inf). Their recurrence is stable upward only for small ``c``."""
    downward, moments = {41: 0 * c}, [_mills(c)]
    for n in range(40, 0, -1):
        downward[n] = n / (c + downward[n + 1])
    upward = 1 / moments[0] - c
    for n in range(1, order + 1):
        moments.append(moments[-1] * rarely(c > 4, downward[n], upward))
        upward = n / upward - c
    return moments


@functools.cache
def tail_moment(order: int) -> Formula:
    """The formula for the integral of ``s**order`` times the density, over [0, width]."""

    def moment(c: Expr, width: Expr) -> Expr:
        beyond = _whole_moments(c + width, order)
        shifted = sum(
            math.comb(order, j) * width ** (order - j) * beyond[j] for j in range(order + 1)
        )
        cut = where(width == INF, 0, times(exp(-_fall(c, width)), shifted))
        # The difference cancels on a narrow piece, where Gauss-Legendre is exact to rounding.
        nodes, weights = np.polynomial.legendre.leggauss(12)
        points = [width * (0.5 * (node + 1)) for node in nodes]
        terms = (
            0.5 * w * s**order * exp(-_fall(c, s)) for s, w in zip(points, weights, strict=True)
        )
        narrow = (_fall(c, width) < 1) & (width > 0)
        wide = where(width == 0, 0, _whole_moments(c, order)[order] - cut)
        return rarely(narrow, width * sum(terms), wide)

    formula = Formula(moment, name=f"tail_moment_{order}", float64=True)
    formula.partials(
        lambda c, width: (
            -tail_moment(order + 1)(c, width),
            where(width == INF, 0, times(width**order, exp(-_fall(c, width)))),
        )
    )
    return formula


def tail_quantile(c: Expr, width: Expr, inner: Expr, outer: Expr) -> Expr:
    """The ``s`` that splits the mass on [0, width] into ``inner`` and ``outer``. No gradient."""
    whole = _mills(c)
    beyond = where(width == INF, 0, exp(-_fall(c, width)) * _mills(c + width))
    decay = where(inner < 0.5 * whole, -log1p(-inner / whole), log(whole / (outer + beyond)))
    # The cumulative hazard is convex, so Newton's method descends from this upper bound.
    s = 2 * decay / (1 / whole + sqrt(1 / (whole * whole) + 4 / math.pi * decay))
    for _ in range(5):
        s = s - (_fall(c, s) + log(whole / _mills(c + s)) - decay) * _mills(c + s)
    polished = s + (inner - tail_moment(0)(c, s)) * exp(_fall(c, s))
    return frozen(where(decay == INF, INF, where(decay < 0.5, where(s > 0, polished, inner), s)))
