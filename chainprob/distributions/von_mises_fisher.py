"""The von Mises-Fisher distribution."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import (
    CheckedParameters,
    Multivariate,
    check_comparable,
    divergence,
)
from chainprob.distributions._bases.vectors import column, rounding_allowed, sum_of_others
from chainprob.distributions._core.parametric import parameter
from chainprob.functions import algebra as la
from chainprob.functions import as_dtype, node_for, row_totals
from chainprob.kernels import (
    FLOAT64,
    Expr,
    Formula,
    Shape,
    Stream,
    cosine_variance,
    formula,
    log_sphere_average,
    mean_cosine,
    mean_versine,
    ops,
    polar_angle_draw,
    polar_angle_variate,
    scaled_log_sphere_average,
)


def _squares(x: Expr, loc: Expr) -> tuple[Expr, ...]:
    return (x - loc) ** 2, x * x, loc * loc


def _versine(chord: Expr, first: Expr, second: Expr) -> Expr:
    """``1 - cos`` between two vectors, from the sums of ``_squares``. Their lengths drop out."""
    a, b = ops.sqrt(first), ops.sqrt(second)
    return 0.5 * (chord - (a - b) ** 2) / (a * b)


def _log_area(nu: Expr) -> Expr:
    return math.log(2) + (nu + 1) * math.log(math.pi) - ops.lgamma(nu + 1)


@formula
def _log_peak(nu: Expr, concentration: Expr) -> Expr:
    return -scaled_log_sphere_average(nu, concentration) - _log_area(nu)


@formula
def _fall(log_peak: Expr, concentration: Expr, chord: Expr, first: Expr, second: Expr) -> Expr:
    return log_peak - concentration * _versine(chord, first, second)


@formula
def _sphere_entropy(nu: Expr, concentration: Expr) -> Expr:
    return concentration * mean_versine(nu, concentration) - _log_peak(nu, concentration)


@formula
def _direction(loc: Expr, square: Expr) -> Expr:
    return loc / ops.sqrt(square)


@formula
def _variance_along(nu: Expr, concentration: Expr) -> Expr:
    return cosine_variance(nu, concentration)


@formula
def _variance_across(nu: Expr, concentration: Expr) -> Expr:
    size, square = 2 * nu + 2, concentration * concentration
    near = (1 - square / (size * (size + 2)) * (1 - 2 * square / (size * (size + 4)))) / size
    return ops.where(concentration < 0.01, near, mean_cosine(nu, concentration) / concentration)


@formula
def _coordinate_variance(along: Expr, across: Expr, share: Expr, rest: Expr) -> Expr:
    return along * share + across * rest


@formula
def _coordinate_covariance(
    along: Expr, across: Expr, row: Expr, other: Expr, variance: Expr, same: Expr
) -> Expr:
    return ops.where(same != 0, variance, (along - across) * (row * other))


@formula
def _polar_angle(nu: Expr, concentration: Expr, key: Expr, element: Expr) -> Expr:
    angle = polar_angle_variate(nu, concentration, Stream(key, element))
    return polar_angle_draw(nu, concentration, angle)


def _overlaps(white: Expr, loc: Expr, is_first: Expr) -> tuple[Expr, ...]:
    kept = ops.where(is_first != 0, 0, white)
    return kept * kept, kept * loc, loc * is_first


@formula
def _turned(
    loc: Expr,
    white: Expr,
    is_first: Expr,
    square: Expr,
    overlap: Expr,
    first: Expr,
    cosine: Expr,
    sine: Expr,
) -> Expr:
    """A reflection takes noise at right angles to the first axis to right angles with ``loc``."""
    # Either mirror is singular at one pole. The switch is where no round number lies.
    side = ops.where(first > -0.7391, 1, -1)
    mirror = (loc + side * is_first) / (1 + side * first)
    across = (ops.where(is_first != 0, 0, white) - mirror * overlap) / ops.sqrt(square)
    return cosine * loc + sine * across


@formula
def _sphere_kl(nu: Expr, p: Expr, q: Expr, chord: Expr, first: Expr, second: Expr) -> Expr:
    cosine = mean_cosine(nu, p)
    diffuse = log_sphere_average(nu, q) - log_sphere_average(nu, p) - (q - p) * cosine
    scaled = scaled_log_sphere_average(nu, q) - scaled_log_sphere_average(nu, p)
    tight = scaled + (q - p) * mean_versine(nu, p)
    return ops.where(p < nu + 1, diffuse, tight) + q * cosine * _versine(chord, first, second)


class VonMisesFisher(Multivariate):
    r"""The distribution of a direction: a unit vector of :math:`n \ge 2` coordinates.

    .. math:: p(x) = \frac{\kappa^{n/2 - 1}}{(2\pi)^{n/2} I_{n/2 - 1}(\kappa)}
        \exp(\kappa \mu^\top x)

    The density is by area on the sphere, and uniform at a concentration of 0. The mean and the
    variance are those of the coordinates, so the mean lies inside the sphere; the mode is ``loc``.
    Draws have the gradient of the inverse cdf of their angle from ``loc``, which is unbiased.

    >>> d = D.VonMisesFisher([0, 0, 1], 1e6)
    >>> print(f"{d.log_prob([0, 0, 1]).item():.4f}")
    11.9776
    """

    loc = parameter(constraints.unit_vector, r"The mean direction, :math:`\mu`.")
    concentration = parameter(constraints.nonnegative, r"The concentration, :math:`\kappa`.")

    _axes: ClassVar = {"loc": "n"}
    _event_axes = "n"
    domain = constraints.unit_vector
    support = "unit sphere"

    def __init__(
        self, loc: ArrayLike, concentration: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"loc": loc, "concentration": concentration}, validate_args)

    def _check_event_shapes(self) -> None:
        super()._check_event_shapes()
        if self.event_shape[0] < 2:
            raise ValueError(
                f"{type(self).__name__}: loc needs at least 2 coordinates, but has shape "
                f"{self._parameters.given['loc'].shape}"
            )

    def _by_order(self, rule: Formula, *operands: Any) -> Variable:
        """A formula of the Bessel function's order, in float64."""
        nu = _arrays.constant(np.array(0.5 * self.event_shape[0] - 1), self._parameters.device)
        return node_for(rule).over((nu, *operands), dtype=FLOAT64)

    def _direction(self, checked: CheckedParameters) -> Variable:
        loc = as_dtype(checked["loc"], FLOAT64)
        return la.each(_direction, loc, row_totals(la.square, [loc], FLOAT64))

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        checked = CheckedParameters(d)
        kappa, sums = checked["concentration"], la.sums(_squares, FLOAT64, x, checked["loc"])
        value = la.each(_fall, d._by_order(_log_peak, kappa), kappa, *sums)
        with _arrays.quietly_on(x.array):
            square = sums[1].array
            known, inside = square == square, abs(square - 1) <= rounding_allowed(x, d._dtype)
        return checked.log_prob(value, known, inside)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        checked = CheckedParameters(self)
        angle = self._by_order(_polar_angle, checked["concentration"], *noise.stream(shape))
        loc, white = self._direction(checked), noise.normal(shape + self.event_shape, checked.dtype)
        is_first = checked.constant(lambda xp: xp.arange(self.event_shape[0]) == 0)
        by_row = la.sums(_overlaps, FLOAT64, white, loc, is_first)
        by_row += [la.each(ops.cos, angle), la.each(ops.sin, angle)]
        return checked.result(la.each(_turned, loc, white, is_first, *map(column, by_row)), 1)

    @property
    def mean(self) -> Variable:
        checked = CheckedParameters(self)
        length = self._by_order(mean_cosine, checked["concentration"])
        return checked.result(la.each(ops.times, self._direction(checked), column(length)), 1)

    @property
    def mode(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(self._direction(checked), 1)

    def _spreads(self, checked: CheckedParameters) -> tuple[Variable, ...]:
        """The variances along ``loc``, across it, and of each coordinate."""
        kappa, share = (
            column(checked["concentration"]),
            la.each(la.square, self._direction(checked)),
        )
        both = self._by_order(_variance_along, kappa), self._by_order(_variance_across, kappa)
        rest = sum_of_others(share, row_totals(la.square, [self._direction(checked)], FLOAT64))
        return *both, la.each(_coordinate_variance, *both, share, rest)

    @property
    def variance(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(self._spreads(checked)[2], 1)

    @property
    def stddev(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(la.each(la.square_root, self._spreads(checked)[2]), 1)

    @property
    def covariance(self) -> Variable:
        checked = CheckedParameters(self)
        loc, (along, across, variance) = self._direction(checked), self._spreads(checked)
        operands = column(along), column(across), column(loc), la.with_axis(loc, 1)
        same = la.identity_like(loc)
        return checked.result(la.each(_coordinate_covariance, *operands, column(variance), same), 2)

    @property
    def entropy(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(self._by_order(_sphere_entropy, checked["concentration"]))


@register_kl(VonMisesFisher, VonMisesFisher)
def _kl(p: VonMisesFisher, q: VonMisesFisher) -> Variable:
    shape, first, second = check_comparable(p, q), CheckedParameters(p), CheckedParameters(q)
    sums = la.sums(_squares, FLOAT64, first["loc"], second["loc"])
    value = p._by_order(_sphere_kl, first["concentration"], second["concentration"], *sums)
    return divergence(value, first.gate(), second.gate(), shape, first.dtype)
