"""Integrals of ``exp(-c s - s**2 / 2)``: a normal density beyond ``c >= 0``, relative to its start.

A truncated normal is one or two such pieces, however far out or narrow it is.
"""

import functools
import math

import numpy as np

from chainprob.kernels._elementary import INF, exp, log, log1p, sqrt
from chainprob.kernels._expr import Expr
from chainprob.kernels._formula import Formula, frozen, rarely, times, where
from chainprob.kernels._gaussian import erfcx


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
