"""The cdf of a Beta(a, b) draw, its inverse, and the draw's gradient.

Everything takes ``t``, the logit of the draw, which keeps its digits at both ends. The method
mirrors the incomplete gamma function's, with DiDonato and Morris's continued fraction.
"""

from chainprob.kernels._math.elementary import INF, exp, expm1, log, log1p, minimum
from chainprob.kernels._math.gamma import digamma, lgamma1p, log_binomial_kernel
from chainprob.kernels._math.incomplete_gamma import LARGE_SHAPE, TINY_SHAPE, reach
from chainprob.kernels._math.iteration import implicit, integrate, newton, sum_series
from chainprob.kernels._math.logistic import log1mexp, sigmoid, softplus
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import formula, rarely, where


def log_beta_kernel(a: Expr, b: Expr, t: Expr) -> Expr:
    """The log-density of ``t``."""
    shares = sigmoid(t), sigmoid(-t), -softplus(-t), -softplus(t)
    return log_binomial_kernel(a, b, *shares) + log(a / (a + b) * b)


def _is_upper(a: Expr, b: Expr, t: Expr) -> Expr:
    return t > log((a + 1) / (b + 1))


def _lower_over_density(a: Expr, b: Expr, t: Expr) -> Expr:
    x, y, large = sigmoid(t), sigmoid(-t), minimum(a, b) >= LARGE_SHAPE
    slope = a * y - b * x

    def step(term: Expr, d: Expr, n: Expr, a: Expr, b: Expr, x: Expr, y: Expr) -> list[Expr]:
        r = 1 / (a + (2 * n - 1))
        w = n * (b - n) * x * r
        shrunk = (a + (n - 1)) * r * (a + b + (n - 1)) * x * w * d
        lean = (a + n) / (a + (2 * n + 1)) * (a * y - b * x + 1 + n * (1 + y))
        d = 1 / (n + w + lean + shrunk)
        return [-(shrunk * d) * term, d, n + 1]

    def relative_density(s: Expr, a: Expr, b: Expr, x: Expr, y: Expr) -> Expr:
        z = where(x < 0.5, -s, s)  # expand about the smaller of x and y
        return exp(where(x < 0.5, a, b) * z - (a + b) * log1p(where(x < 0.5, x, y) * expm1(z)))

    d = (a + 1) / (a * (slope + 1))
    fraction = sum_series(step, where(large, 0, d), [d, 1], [a, b, x, y], 1000)
    area = integrate(relative_density, reach(abs(slope), (a + b) * x * y), [a, b, x, y])
    return rarely(large, area, fraction)


@formula
def _tail_over_density(a: Expr, b: Expr, t: Expr) -> Expr:
    return _lower_over_density(*_far_side(a, b, t))


def _log_lower_at_tiny_shape(a: Expr, b: Expr, t: Expr) -> Expr:
    """Every term here is proportional to ``a``, so the other tail keeps its digits."""

    def step(term: Expr, n: Expr, a: Expr, b: Expr, x: Expr) -> list[Expr]:
        return [term * x * (n + 1 - b) * (a + n) / ((n + 1) * (a + n + 1)), n + 1]

    x = sigmoid(t)
    first = where(a < TINY_SHAPE, (1 - b) * x / (a + 1), 0)
    rest = sum_series(step, first, [1], [a, b, x], 1000)
    # lgamma(b + 1 + a) - lgamma(b + 1), by three-point Gauss-Legendre.
    left, middle, right = (digamma(b + 1 + a * (0.5 + i * 0.15**0.5)) for i in (-1, 0, 1))
    rise = a * (5 * (left + right) + 8 * middle) / 18
    return rise - log1p(a / b) - lgamma1p(a) - a * softplus(-t) + log1p(a * rest)


def _far_side(a: Expr, b: Expr, t: Expr) -> tuple[Expr, Expr, Expr]:
    """The arguments for which the far tail is the lower one."""
    upper = _is_upper(a, b, t)
    return where(upper, b, a), where(upper, a, b), where(upper, -t, t)


@formula
def _log_far_tail(a: Expr, b: Expr, t: Expr) -> Expr:
    value = log_beta_kernel(a, b, t) + log(_tail_over_density(a, b, t))
    far = _far_side(a, b, t)
    value = rarely(far[0] < TINY_SHAPE, _log_lower_at_tiny_shape(*far), value)
    return where(abs(t) == INF, -INF, value)


def _density_over_cdf(a: Expr, b: Expr, t: Expr) -> Expr:
    near = where(t == INF, 0, exp(log_beta_kernel(a, b, t) - log1mexp(_log_far_tail(a, b, t))))
    return where(_is_upper(a, b, t), near, 1 / _tail_over_density(a, b, t))


@formula
def log_beta_cdf(a: Expr, b: Expr, t: Expr) -> Expr:
    """``log I(a, b, sigmoid(t))``. The other tail is this at ``(b, a, -t)``."""
    far = _log_far_tail(a, b, t)
    return where(_is_upper(a, b, t), log1mexp(far), far)


log_beta_cdf.partials(lambda a, b, t: (None, None, _density_over_cdf(a, b, t)))


def _drifts(a: Expr, b: Expr, t: Expr) -> list[Expr]:
    """How ``t`` moves with ``a`` and ``b`` at a fixed cdf."""
    ratio = where(_is_upper(a, b, t), 1, -1) * _tail_over_density(a, b, t)
    return [where(abs(t) == INF, 0, ratio * _log_far_tail.slope(i, (a, b, t))) for i in (0, 1)]


logit_beta_draw = implicit("logit_beta_draw", ("a", "b", "t"), _drifts)
_quantile = implicit(
    "logit_beta_quantile",
    ("a", "b", "below", "t"),
    lambda a, b, below, t: [*_drifts(a, b, t), exp(-log_beta_kernel(a, b, t))],
)


def _solve(a: Expr, b: Expr, upper: Expr, target: Expr) -> Expr:
    """The ``t`` at which the logarithm of the smaller tail is ``target``."""
    first, second = where(upper, b, a), where(upper, a, b)

    def correction(t: Expr, a: Expr, b: Expr, target: Expr) -> Expr:
        # The log-cdf is concave in t, so after one step Newton's method closes in from below.
        return (target - log_beta_cdf(a, b, t)) / _density_over_cdf(a, b, t)

    root = newton(correction, log(first / second), [first, second, target])
    root = where(target == -INF, -INF, root)
    return where(upper, -root, root)


def logit_beta_quantile(a: Expr, b: Expr, below: Expr, above: Expr) -> Expr:
    """The ``t`` with these tail probabilities. Passing both lets either be tiny."""
    upper = above < below
    target = where(upper, where(above < 0.25, log(above), log1p(-below)), log(below))
    return _quantile(a, b, below, _solve(a, b, upper, target))


def _slopes_at_logit(a: Expr, b: Expr, logit: Expr, t: Expr) -> list[Expr]:
    sign = where(logit > 0, -1, 1)
    smaller = where(logit > 0, b, a), where(logit > 0, a, b), sign * t
    return [*_drifts(a, b, t), sigmoid(-sign * logit) / _density_over_cdf(*smaller)]


_quantile_at_logit = implicit(
    "logit_beta_quantile_at_logit", ("a", "b", "logit", "t"), _slopes_at_logit
)


def logit_beta_quantile_at_logit(a: Expr, b: Expr, logit: Expr) -> Expr:
    """The ``t`` whose cdf has this logit."""
    return _quantile_at_logit(a, b, logit, _solve(a, b, logit > 0, -softplus(abs(logit))))
