"""Hyperbolic functions for formulas, accurate near 0 and where they saturate."""

import math

from chainprob.kernels._math.elementary import expm1, log1p
from chainprob.kernels._math.logistic import sigmoid, softplus
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import formula, where


@formula
def tanh(x: Expr) -> Expr:
    shortfall = expm1(-2 * abs(x))
    size = shortfall / (-2 - shortfall)
    return where(x < 0, -size, abs(size))


@formula
def log_sech_squared(x: Expr) -> Expr:
    """``log(1 - tanh(x)**2)``."""
    return 2 * (math.log(2) - abs(x) - softplus(-2 * abs(x)))


@formula
def atanh(y: Expr) -> Expr:
    size = 0.5 * log1p(2 * abs(y) / (1 - abs(y)))
    return where(y < 0, -size, size)


tanh.partials(lambda x: 4 * sigmoid(2 * x) * sigmoid(-2 * x))
log_sech_squared.partials(lambda x: -2 * tanh(x))
atanh.partials(lambda y: 1 / ((1 - y) * (1 + y)))
