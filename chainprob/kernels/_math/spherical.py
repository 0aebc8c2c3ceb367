"""The von Mises-Fisher distribution's normaliser and angle, on a sphere of any dimension.

``nu`` is the order of its Bessel function: half the number of coordinates, less 1.
"""

import functools
import math

from chainprob.kernels._math.elementary import exp, expm1, horner, log, log1p, maximum, sqrt
from chainprob.kernels._math.gamma import log_factorial_excess
from chainprob.kernels._math.gaussian import LOG_SQRT_2PI
from chainprob.kernels._math.iteration import implicit, integrate, sum_series
from chainprob.kernels._math.near_zero import exp_excess
from chainprob.kernels._math.samplers import Stream, _by_rejection, _coarse, _fine
from chainprob.kernels._math.trigonometric import atan, cos, sin
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import Formula, formula, frozen, where

_TERMS, _FAR = 8, 50  # from this radius on, Debye's next term is below 2e-14


@formula(float64=True)
def _radius(nu: Expr, x: Expr) -> Expr:
    return where(x > 1e100, x, sqrt(nu * nu + x * x))


@formula
def _rate(nu: Expr, x: Expr) -> Expr:
    return x / _radius(nu, x)


@formula
def _growth(nu: Expr, x: Expr) -> Expr:
    """The radius less ``nu``."""
    return x * (x / (_radius(nu, x) + nu))


@formula
def _lag(nu: Expr, x: Expr) -> Expr:
    """The radius less ``nu + x``."""
    return -2 * nu / ((_radius(nu, x) + nu) / x + 1)


# Written out, no derivative of any order is a difference of large terms.
_radius.partials(lambda nu, x: (NotImplemented, _rate(nu, x)))
_growth.partials(lambda nu, x: (NotImplemented, _rate(nu, x)))
_rate.partials(lambda nu, x: (NotImplemented, (nu / _radius(nu, x)) ** 2 / _radius(nu, x)))
_lag.partials(lambda nu, x: (NotImplemented, -(nu / _radius(nu, x)) * nu / (_radius(nu, x) + x)))


@functools.cache
def _debye_coefficients(k: int) -> list[float]:
    """Those of the powers ``k``, ``k + 2``, ..., ``3 k`` in Debye's polynomial ``u_k``."""
    if not k:
        return [1.0]
    found = [0.0] * (k + 1)
    for j, c in enumerate(_debye_coefficients(k - 1)):
        n = k - 1 + 2 * j
        found[j] += c * (n / 2 + 1 / (8 * (n + 1)))
        found[j + 1] -= c * (n / 2 + 5 / (8 * (n + 3)))
    return found


@functools.cache
def _debye(order: int) -> Formula:
    """A derivative, by the radius, of Debye's series less its leading 1."""

    def body(nu: Expr, radius: Expr) -> Expr:
        y, terms = 1 / radius, []
        for k in range(_TERMS, 0, -1):
            own = enumerate(_debye_coefficients(k))
            scaled = [c * math.perm(k + 2 * j + order - 1, order) for j, c in own]
            terms.append(horner((nu * y) ** 2, scaled[::-1]))
        return horner(y, terms) * y * (-y) ** order

    series = Formula(body, name=f"debye_{order}")
    series.partials(lambda nu, radius: (NotImplemented, _debye(order + 1)(nu, radius)))
    return series


def _parts(nu: Expr, x: Expr) -> tuple[Expr, Expr, Expr]:
    """Where the power series serves, what it gives, and Debye's value less the growth."""

    def step(term: Expr, k: Expr, nu: Expr, q: Expr) -> list[Expr]:
        return [term * q / (k * (nu + k)), k + 1]

    radius = _radius(nu, x)
    is_near = (radius < _FAR) | (x * x < 4 * (nu + 1))
    q = where(is_near, 0.25 * x * x, 0)
    near = log1p(q / (nu + 1) * sum_series(step, 1, [2], [nu, q], 200))
    bend = where(nu > 0, nu * log1p(_growth(nu, x) / (2 * nu)), 0)
    spread = log_factorial_excess(nu) - LOG_SQRT_2PI - 0.5 * log(radius)
    return is_near, near, spread - bend + log1p(_debye(0)(nu, radius))


@formula
def log_sphere_average(nu: Expr, kappa: Expr) -> Expr:
    """The logarithm of the mean of ``exp(kappa * cos(angle))`` over the sphere."""
    is_near, near, far = _parts(nu, kappa)
    return where(is_near, near, far + _growth(nu, kappa))


@formula
def scaled_log_sphere_average(nu: Expr, kappa: Expr) -> Expr:
    """The same less ``kappa``."""
    is_near, near, far = _parts(nu, kappa)
    return where(is_near, near - kappa, far + _lag(nu, kappa))


@formula
def mean_cosine(nu: Expr, kappa: Expr) -> Expr:
    """``I(nu + 1, kappa) / I(nu, kappa)``."""
    return log_sphere_average.slope(1, (nu, kappa))


@formula
def mean_versine(nu: Expr, kappa: Expr) -> Expr:
    """1 less that."""
    return -scaled_log_sphere_average.slope(1, (nu, kappa))


def cosine_variance(nu: Expr, kappa: Expr) -> Expr:
    return mean_cosine.slope(1, (nu, kappa))


mean_versine.partials(lambda nu, kappa: (NotImplemented, -cosine_variance(nu, kappa)))


def polar_angle_variate(nu: Expr, kappa: Expr, stream: Stream) -> Expr:
    """The angle from the mean direction, by Wood's method in half angles, where nothing cancels.

    His symmetric Beta proposal is a function of a Student t, which Bailey's polar formula draws.
    """

    def propose(words: list[Expr], df: Expr, b: Expr) -> tuple[Expr, Expr]:
        t = sqrt(expm1(-2 * log(_fine(*words[:2])) / df)) * cos(math.pi * _coarse(words[2]))
        larger = abs(t) + sqrt(1 + t * t)
        root = where(t < 0, 1 / larger, larger)
        ratio = 0.5 * (1 + b) * (1 + root * root) / (1 + b * root * root)
        return root, log(_coarse(words[3])) > -df * exp_excess(log(ratio))

    half = nu + 0.5
    b = 0.5 * half / (0.5 * kappa + 0.5 * _radius(half, kappa))
    return frozen(2 * atan(sqrt(b) * _by_rejection(propose, stream, [2 * half, b])))


def _drift(nu: Expr, kappa: Expr, angle: Expr) -> Expr:
    """How the angle moves with ``kappa`` at a fixed cdf: an integral away from the mean."""

    def pull(s: Expr, side: Expr, nu: Expr, kappa: Expr, angle: Expr, mean: Expr) -> Expr:
        half = 0.5 * side * s
        width = where(nu > 0, 2 * nu * log(maximum(sin(angle + 2 * half) / sin(angle), 1e-300)), 0)
        density = exp(width - kappa * sin(angle + half) * 2 * sin(half))
        return side * (2 * sin(0.5 * angle + half) ** 2 - mean) * density

    mean = mean_versine(nu, kappa)
    side = where(2 * sin(0.5 * angle) ** 2 > mean, 1, -1)
    room = where(side > 0, math.pi - angle, angle)
    faded = frozen(12 / sqrt(_radius(2 * nu, kappa)))  # the density has fallen by exp(-40)
    return -integrate(pull, where(faded < room, faded, room), [side, nu, kappa, angle, mean])


polar_angle_draw = implicit(
    "polar_angle_draw", ("nu", "kappa", "angle"), lambda *args: [NotImplemented, _drift(*args)]
)
