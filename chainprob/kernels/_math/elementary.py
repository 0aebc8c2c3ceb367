"""Elementary functions for formulas.

NumPy and CUDA have their own exp and log. The bodies here serve the CPU loops, where a call to
the C library would stop vectorisation: they are branch-free polynomials.
"""

import math
from collections.abc import Sequence

from chainprob.kernels._math import coefficients
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr, Operand, node, number
from chainprob.kernels._trace.formula import by_precision, formula, rarely, times, where

INF, NAN = math.inf, math.nan

# log(2) in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH = by_precision(0.693359375, 0.6931471803691238)
_LN2_LOW = by_precision(-2.1219444005469057e-4, 1.9082149292705877e-10)


def limit(name: str) -> Expr:
    """The ``"max"``, ``"tiny"``, ``"eps"`` or ``"epsneg"`` of the result's dtype."""
    if name not in ("max", "tiny", "eps", "epsneg"):
        raise ValueError(f"limit must be 'max', 'tiny', 'eps' or 'epsneg', not {name!r}")
    return node(e.LIMIT, payload=name)


def sqrt(x: Operand) -> Expr:
    """The square root."""
    return node(e.SQRT, number(x))


def floor(x: Operand) -> Expr:
    """Round down."""
    return node(e.FLOOR, number(x))


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return node(e.FMA, number(a), number(b), number(c))


def isnan(x: Expr) -> Expr:
    """Whether ``x`` is NaN."""
    return x != x


def isinf(x: Expr) -> Expr:
    """Whether ``x`` is infinite."""
    return abs(x) == INF


def horner(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """A polynomial, highest power first."""
    total = number(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def fitted(x: Expr, pair: Sequence[Sequence[float]]) -> Expr:
    """A polynomial from ``coefficients``. Taking terms in pairs halves the chain of waits."""

    def in_pairs(c: Sequence[float]) -> Expr:
        odd = len(c) % 2
        return horner(x * x, [*c[:odd], *(fma(x, *c[i : i + 2]) for i in range(odd, len(c), 2))])

    return by_precision(in_pairs(pair[0]), in_pairs(pair[1]))


@formula
def maximum(a: Expr, b: Expr) -> Expr:
    """The larger of two numbers. At a tie the gradient goes to the first."""
    return where((a < b) | isnan(b), b, a)


@formula
def minimum(a: Expr, b: Expr) -> Expr:
    """The smaller of two numbers. At a tie the gradient goes to the first."""
    return where((a > b) | isnan(b), b, a)


def clip(x: Operand, low: Operand, high: Operand) -> Expr:
    """``x`` held within ``[low, high]``."""
    return minimum(maximum(x, low), high)


@formula
def finite(x: Expr) -> Expr:
    """``x``, held short of overflow in the result's dtype. The gradient passes unchanged."""
    return clip(x, -limit("max"), limit("max"))


finite.partials(lambda x: 1)


def strains_exp(x: Expr) -> Expr:
    """Where exp takes its rare branch. A formula that branches on the same test does so free."""
    return abs(x) > by_precision(87, 708)


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """Return a small ``m`` and a whole ``n`` with ``exp(x) = (1 + m) * 2**n``."""
    n = floor(fma(x, 1 / math.log(2), 0.5))
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return fma(r * r, fitted(r, coefficients.EXP), r), n


@formula
def exp(x: Expr) -> Expr:
    """The exponential."""
    reduced, n = _split_exp(x)
    ordinary = fma(reduced, node(e.POWER_OF_TWO, n), node(e.POWER_OF_TWO, n))
    # Lanes that vanish are moved to 0, because arithmetic that underflows is slow on x86.
    vanishes = x < by_precision(-103.98, -745.14)
    reduced, n = _split_exp(minimum(where(vanishes, 0, x), by_precision(89, 710)))
    half = floor(0.5 * n)
    in_two_steps = (1 + reduced) * node(e.POWER_OF_TWO, half) * node(e.POWER_OF_TWO, n - half)
    return rarely(strains_exp(x), where(vanishes, 0, in_two_steps), ordinary)


@formula
def expm1(x: Expr) -> Expr:
    """``exp(x) - 1``, accurate near 0."""
    return where(abs(x) < 0.3466, fma(x * x, fitted(x, coefficients.EXP), x), exp(x) - 1)


def _log_of_normal(x: Expr, shift: Operand) -> Expr:
    f = node(e.MANTISSA, x) - 1
    n = node(e.EXPONENT, x) - shift
    s = f / (2 + f)
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f keeps the leading term exact.
    correction = s * fma(s * s, fitted(s * s, coefficients.LOG), -f)
    return fma(n, _LN2_HIGH, f + fma(n, _LN2_LOW, correction))


@formula
def log(x: Expr) -> Expr:
    """The natural logarithm."""
    rescaled = _log_of_normal(where(x < 1, x * 2.0**60, x), where(x < 1, 60, 0))
    special = where(x > 0, where(x == INF, x, rescaled), where(x == 0, -INF, NAN))
    # Zero, subnormals, negatives, infinity and NaN all show an extreme exponent.
    unusual = abs(node(e.EXPONENT, x)) > by_precision(125, 1021)
    return rarely(unusual, special, _log_of_normal(x, 0))


@formula
def log1p(x: Expr) -> Expr:
    """``log(1 + x)``, accurate near 0."""
    u = 1 + x
    rounded_off = x - (u - 1)
    # For small x, the only place it matters, 2 - u is 1 / u to first order.
    return log(u) + where(abs(x) < 1, rounded_off * (2 - u), 0)


@formula
def log1p_of_fraction(x: Expr) -> Expr:
    """A cheaper ``log1p`` for ``0 <= x <= 1``."""
    s = x / (2 + x)
    return fma(s, fma(s * s, fitted(s * s, coefficients.LOG_WIDE), -x), x)


log1p_of_fraction.partials(lambda x: 1 / (1 + x))
exp.partials(exp)
expm1.partials(exp)
log.partials(lambda x: 1 / x)
log1p.partials(lambda x: 1 / (1 + x))


def power(base: Operand, exponent: Operand) -> Expr:
    """``base ** exponent`` for a base that is not negative."""
    return exp(times(exponent, log(base)))


def row_sum(x: Expr) -> Expr:
    """The sum along the last axis. It has no derivative: nodes that use it supply their own."""
    return node(e.ROW_SUM, number(x))


def row_max(x: Expr) -> Expr:
    """The maximum along the last axis. It has no derivative."""
    return node(e.ROW_MAX, number(x))
