"""Sine, cosine and arctangent. As with exp and log, the bodies serve the CPU loops."""

import math

from chainprob.kernels._math import coefficients
from chainprob.kernels._math.elementary import fitted, floor, fma
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr, node
from chainprob.kernels._trace.formula import by_precision, formula, rarely, where

# pi / 2 in three parts, the first two so short that their product with a quadrant is exact.
_HALF_PI = (
    by_precision(1.5703125, 1.5707963267341256),
    by_precision(4.837512969970703e-4, 6.077100506303966e-11),
    by_precision(7.549789954891882e-8, 2.0222662487959506e-21),
)


def _turned(x: Expr, quarters: int, fallback: e.Op) -> Expr:
    """``sin(x + quarters * pi / 2)``."""
    n, r = floor(fma(x, 2 / math.pi, 0.5)), x
    for part in _HALF_PI:
        r = fma(n, -part, r)
    sine = fma(r * r * r, fitted(r * r, coefficients.SIN), r)
    cosine = fma(r * r, fitted(r * r, coefficients.COS), 1)
    quadrant = (n + quarters) - 4 * floor(0.25 * (n + quarters))
    size = where((quadrant == 1) | (quadrant == 3), cosine, sine)
    return rarely(
        abs(x) > by_precision(1e3, 1e5), node(fallback, x), where(quadrant > 1, -size, size)
    )


@formula
def sin(x: Expr) -> Expr:
    """The sine."""
    return _turned(x, 0, e.LIBM_SIN)


@formula
def cos(x: Expr) -> Expr:
    """The cosine."""
    return _turned(x, 1, e.LIBM_COS)


@formula
def atan(x: Expr) -> Expr:
    """The arctangent."""
    r = where(abs(x) > 1, 1 / x, x)
    angle = fma(r * r * r, fitted(r * r, coefficients.ATAN), r)
    return where(abs(x) > 1, where(x > 0, math.pi / 2, -math.pi / 2) - angle, angle)


sin.partials(cos)
cos.partials(lambda x: -sin(x))
atan.partials(lambda x: 1 / (1 + x * x))
