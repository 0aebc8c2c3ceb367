"""Logarithms of probabilities and odds, in forms that neither overflow nor cancel."""

import math

from chainprob.kernels._math.elementary import (
    INF,
    exp,
    expm1,
    log,
    log1p,
    log1p_of_fraction,
    maximum,
)
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import formula, rarely, where


@formula
def sigmoid(x: Expr) -> Expr:
    """``1 / (1 + exp(-x))``."""
    small = exp(-abs(x))
    larger = 1 / (1 + small)
    return where(x < 0, small * larger, larger)


@formula
def softplus(x: Expr) -> Expr:
    """``log(1 + exp(x))``."""
    return maximum(x, 0) + log1p_of_fraction(exp(-abs(x)))


@formula
def logit(p: Expr) -> Expr:
    """``log(p / (1 - p))``."""
    # Near 1/2 the two logarithms cancel, while 2 p - 1 is exact.
    return where(p < 0.25, log(p / (1 - p)), log1p((2 * p - 1) / (1 - p)))


@formula
def xlogy(x: Expr, y: Expr) -> Expr:
    """``x * log(y)``, and 0 where ``x`` is 0."""
    return where((x == 0) & (y == y), 0, x * log(y))


@formula
def xlog1py(x: Expr, y: Expr) -> Expr:
    """``x * log1p(y)``, and 0 where ``x`` is 0."""
    return where((x == 0) & (y == y), 0, x * log1p(y))


@formula
def quotient(a: Expr, b: Expr) -> Expr:
    """``a / b``, and 0 where ``a`` is 0."""
    return where(a == 0, 0, a / b)


@formula
def log1mexp(x: Expr) -> Expr:
    """``log(1 - exp(x))`` for ``x <= 0``."""
    return where(x > -math.log(2), log(-expm1(x)), log1p(-exp(x)))


@formula
def log_ratio(a: Expr, b: Expr) -> Expr:
    """``log(a / b)``, also where the ratio overflows or underflows."""
    ratio = a / b
    return rarely(~((ratio > 1e-37) & (ratio < INF)), log(a) - log(b), log(ratio))


@formula
def relative_entropy(log_p: Expr, log_q: Expr) -> Expr:
    """``p log(p / q) - p + q``. Over all outcomes it sums to the KL, and no term is negative."""
    p, q, gap = exp(log_p), exp(log_q), log_q - log_p
    value = where(abs(gap) < 1, p * maximum(expm1(gap) - gap, 0), (q - p) - p * gap)
    return where(log_p == -INF, q, where(gap == -INF, INF, value))


@relative_entropy.partials
def _(log_p: Expr, log_q: Expr) -> tuple[Expr, Expr]:
    gap = log_q - log_p
    by_log_p = where((log_p == -INF) | (gap == -INF), 0, -exp(log_p) * gap)
    return by_log_p, where(gap == -INF, 0, exp(log_q) - exp(log_p))


sigmoid.partials(lambda x: sigmoid(x) * sigmoid(-x))
softplus.partials(sigmoid)
logit.partials(lambda p: 1 / (p * (1 - p)))
xlogy.partials(lambda x, y: (log(y), quotient(x, y)))
xlog1py.partials(lambda x, y: (log1p(y), quotient(x, 1 + y)))
quotient.partials(lambda a, b: (1 / b, -quotient(quotient(a, b), b)))
log1mexp.partials(lambda x: -1 / abs(expm1(-x)))
log_ratio.partials(lambda a, b: (1 / a, -1 / b))


def precise_log_ratio(a: Expr, b: Expr) -> Expr:
    """``log_ratio``, which also keeps its relative accuracy when ``a`` is close to ``b``."""
    return where(abs(a - b) < 0.5 * b, log1p((a - b) / b), log_ratio(a, b))


@formula
def log1p_square(x: Expr, scale: Expr) -> Expr:
    """``log(1 + (x / scale)**2)``, where neither the ratio nor its square need be finite."""
    far = abs(x) > scale
    r = where(far, scale, x) / where(far, x, scale)
    return log1p_of_fraction(r * r) + 2 * log_ratio(maximum(abs(x), scale), scale)


@log1p_square.partials
def _(x: Expr, scale: Expr) -> tuple[Expr, Expr]:
    far = abs(x) > scale
    r = where(far, scale, x) / where(far, x, scale)
    share = 2 / (1 + r * r)
    return share * where(far, 1 / x, r / scale), -share * where(far, 1, r * r) / scale
