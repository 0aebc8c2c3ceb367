"""The gamma function with its large terms taken out, so that densities need not cancel them.

Following Loader's saddle-point method, a log-density is a sum of ``log_factorial_excess`` terms,
which grow only logarithmically, and ``deviance`` terms, which vanish at the mode.
"""

from chainprob.kernels._math import coefficients
from chainprob.kernels._math.elementary import INF, fitted, horner, log, log1p
from chainprob.kernels._math.gaussian import LOG_SQRT_2PI
from chainprob.kernels._math.logistic import log_ratio, quotient
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import formula, rarely, where

EULER = 0.5772156649015329
_BERNOULLI_NUMBERS = (7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6)  # B14 to B2


def lgamma1p(x: Expr) -> Expr:
    """``lgamma(1 + x)`` on [0, 1]."""
    return x * (x - 1) * fitted(x - 0.5, coefficients.LGAMMA)


@formula
def log_factorial_excess(x: Expr) -> Expr:
    """``lgamma(x + 1) - x log(x) + x``, for ``x >= 0``."""
    log_x = log(where(x == 0, 1, x))
    large = fitted(1 - 8 / (x + 3), coefficients.STIRLING) / x + (0.5 * log_x + LOG_SQRT_2PI)
    return where(x < 1, lgamma1p(x) + x * (1 - log_x), large)


@formula
def _excess_slope(x: Expr) -> Expr:
    """``digamma(x + 1) - log(x)``."""
    t = 1 / x
    large = t * (0.5 + t * fitted(1 - 8 / (x + 3), coefficients.STIRLING_SLOPE))
    return where(x < 1, fitted(x - 0.5, coefficients.DIGAMMA) - log(x), large)


@_excess_slope.partials
def _(x: Expr) -> Expr:
    # Stirling's error has second derivative sum(1 / (2 (x + j)^2 (x + j + 1)^2)), all positive.
    t = 1 / (x + 14)
    curvature = t**3 * horner(t * t, _BERNOULLI_NUMBERS)
    for j in range(13, 0, -1):
        curvature += 0.5 * (1 / ((x + j) * (x + (j + 1)))) ** 2
    return curvature + (0.5 / (x + 1) - 1 / x) / (x + 1)


log_factorial_excess.partials(_excess_slope)


def digamma_excess(x: Expr) -> Expr:
    """``digamma(x) - log(x)``."""
    return _excess_slope(x) - 1 / x


@formula
def digamma(x: Expr) -> Expr:
    """The derivative of :func:`lgamma`, for ``x > 0``."""
    return (_excess_slope(x + 1) + log1p(x)) - (1 / x + 1 / (x + 1))


@formula
def lgamma(x: Expr) -> Expr:
    """The logarithm of the gamma function, for ``x >= 0``."""
    small = lgamma1p(where(x < 1, x, x - 1)) - where(x < 1, log(x), 0)
    large = log_factorial_excess(x) + ((x - 1) * (log(x) - 1) - 1)
    return where(x <= 2, small, large)


@formula
def digamma_difference(a: Expr, b: Expr) -> Expr:
    """``digamma(a + b) - digamma(a)``, which keeps its digits when ``a`` is large."""
    excess = digamma_excess(a + 1 + b) - digamma_excess(a + 1)
    return b / (a + b) / a + log1p(b / (a + 1)) + excess


def lgamma_difference_excess(a: Expr, b: Expr | float) -> Expr:
    """``lgamma(a + b) - lgamma(a) - b log(a)``, which tends to 0 as ``a`` grows."""
    excess = log_factorial_excess(a + b) - log_factorial_excess(a)
    return excess + ((a + b - 1) * log1p(b / a) - b)


@formula
def lgamma_difference(a: Expr, b: Expr) -> Expr:
    """``lgamma(a + b) - lgamma(a)``, which keeps its digits when ``a`` is large."""
    excess = log_factorial_excess(a + b) - log_factorial_excess(a)
    return excess + (a - 1) * log1p(b / a) + b * (log(a + b) - 1)


@formula
def lbeta(a: Expr, b: Expr) -> Expr:
    """The logarithm of the beta function."""
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    return lgamma(smaller) - lgamma_difference(larger, smaller)


lgamma.partials(digamma)
lgamma_difference.partials(lambda a, b: (digamma_difference(a, b), digamma(a + b)))
lbeta.partials(lambda a, b: (-digamma_difference(a, b), -digamma_difference(b, a)))


def _log_of_ratio(x: Expr, mean: Expr, log_mean: Expr) -> Expr:
    ratio = where(x == 0, 1, x / mean)
    usual = (ratio > 1e-37) & (ratio < INF) & (mean > 1e-37)
    return rarely(~usual, where(x == 0, 0, log(x) - log_mean), log(ratio))


@formula
def deviance(x: Expr, mean: Expr, log_mean: Expr) -> Expr:
    """``x log(x / mean) + mean - x``.

    ``log_mean`` stands in where the mean underflows, and the mean's gradient goes through it.
    """
    gap = x - mean
    v = gap / (x + mean)
    near = v * (gap + x * v * v * fitted(v * v, coefficients.LOG_WIDE))
    far = where(mean == INF, INF, x * _log_of_ratio(x, mean, log_mean) - gap)
    return where(abs(v) < 1 / 3, near, far)


deviance.partials(lambda x, mean, log_mean: (_log_of_ratio(x, mean, log_mean), 0, mean - x))


def log_gamma_kernel(k: Expr, y: Expr, log_y: Expr) -> Expr:
    """``log(y**k exp(-y) / gamma(k))``: the density of the logarithm of a Gamma(k, 1) draw."""
    return (log(k) - log_factorial_excess(k)) - deviance(k, y, log_y)


def log_gamma_density(k: Expr, y: Expr, log_y: Expr) -> Expr:
    """The Gamma(k, 1) log-density at ``y``."""
    at_zero = where(k < 1, INF, where(k == 1, 0, -INF))
    return rarely(log_y == -INF, at_zero, log_gamma_kernel(k, y, log_y) - log_y)


def log_binomial_kernel(s: Expr, f: Expr, p: Expr, q: Expr, log_p: Expr, log_q: Expr) -> Expr:
    """``log(choose(s + f, s) p**s q**f)``, for real ``s`` and ``f``."""
    n = s + f
    excess = log_factorial_excess(n) - log_factorial_excess(s) - log_factorial_excess(f)
    return excess - deviance(s, n * p, log(n) + log_p) - deviance(f, n * q, log(n) + log_q)


def log_hypergeometric_mass(x: Expr, total: Expr, successes: Expr, draws: Expr) -> Expr:
    """Two binomial masses over a third. Any probability would do, and this one cancels least."""
    p, q = quotient(draws, total), quotient(total - draws, total)

    def binomial(s: Expr, n: Expr) -> Expr:
        return log_binomial_kernel(s, n - s, p, q, log(p), log(q))

    return binomial(x, successes) + binomial(draws - x, total - successes) - binomial(draws, total)


def log_poisson_mass(x: Expr, mean: Expr, log_mean: Expr) -> Expr:
    return -log_factorial_excess(x) - deviance(x, mean, log_mean)


def log_polya_part(x: Expr, a: Expr, n: Expr, total: Expr) -> Expr:
    """One class's share of the Dirichlet-multinomial log-mass; ``total`` sums every ``a``."""
    p = (x + a) / (n + total)
    excess = log_factorial_excess(a + x) - log_factorial_excess(a) - log_factorial_excess(x)
    spread = deviance(x, n * p, log(n) + log(p)) + deviance(a, total * p, log(total) + log(p))
    return excess - spread - log1p(x / a)


def log_polya_whole(n: Expr, total: Expr) -> Expr:
    """The rest of that log-mass."""
    excess = log_factorial_excess(n) + log_factorial_excess(total) - log_factorial_excess(n + total)
    return excess + log1p(n / total)


def gamma_entropy(k: Expr) -> Expr:
    """The entropy of Gamma(k, 1)."""
    return log_factorial_excess(k) + (1 - k) * digamma_excess(k)


def gamma_divergence(k1: Expr, k2: Expr, ratio: Expr, log_of_ratio: Expr) -> Expr:
    """The KL from Gamma(k1, ratio) to Gamma(k2, 1)."""
    excess = log_factorial_excess(k2) - log_factorial_excess(k1) + log_ratio(k1, k2)
    return (
        (k1 - k2) * digamma_excess(k1) + excess + deviance(k2, k1 * ratio, log(k1) + log_of_ratio)
    )
