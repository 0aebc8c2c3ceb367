"""Functions whose plain formula is 0/0 or cancels at 0, made smooth through it."""

from chainprob.kernels._math import coefficients
from chainprob.kernels._math.elementary import INF, exp, expm1, fitted, log, log1p
from chainprob.kernels._math.logistic import log1mexp, sigmoid, softplus
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import formula, rarely, where


@formula
def exp_excess(x: Expr) -> Expr:
    """``exp(x) - 1 - x``."""
    far = where(x == INF, x, exp(x) - 1 - x)
    return where(abs(x) < 0.3466, x * x * fitted(x, coefficients.EXP), far)


exp_excess.partials(expm1)


@formula
def log1p_over_x(x: Expr) -> Expr:
    """``log1p(x) / x``."""
    r = 1 / (2 + x)
    s = x * r
    return where(abs(s) < 0.1, r * (2 + s * s * fitted(s * s, coefficients.LOG)), log1p(x) / x)


@formula
def log_exprel(x: Expr) -> Expr:
    """``log(expm1(x) / x)``."""
    h = 0.5 * x
    far = where(x > 0, x, 0) + log(-expm1(-abs(x)) / abs(x))
    return where(abs(h) < 1, h + h * h * fitted(h * h, coefficients.LOG_SINHC), far)


@formula
def log_exprel_slope(x: Expr) -> Expr:
    return log_exprel.slope(0, (x,))


@formula
def log_cdf_from_hazard(log_hazard: Expr) -> Expr:
    """``log(1 - exp(-H))`` from ``log(H)``, also where the cumulative hazard ``H`` underflows."""
    hazard = exp(log_hazard)
    return where(log_hazard < -1, log_hazard + log_exprel(-hazard), log1mexp(-hazard))


@formula
def log_softplus(x: Expr) -> Expr:
    """``log(log(1 + exp(x)))``, which turns the logit of a cdf into the log cumulative hazard."""
    return rarely(x < -40, x, log(softplus(x)))


@formula
def log_softplus_log_slope(x: Expr) -> Expr:
    return rarely(x < -40, -0.5 * exp(x), log(sigmoid(x) / softplus(x)))


@formula
def log_softplus_inverse(y: Expr) -> Expr:
    size = exp(y)
    return rarely(y < -40, y, size + log(-expm1(-size)))


log_softplus.partials(lambda x: exp(log_softplus_log_slope(x)))
log_softplus_log_slope.partials(lambda x: sigmoid(-x) - exp(log_softplus_log_slope(x)))
log_softplus_inverse.partials(lambda y: exp(-log_softplus_log_slope(log_softplus_inverse(y))))
