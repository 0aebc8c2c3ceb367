"""The multivariate Student t distribution."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import CheckedParameters, Multivariate, real_vector
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.functions import Root, log_standard_gamma, subtract
from chainprob.functions import algebra as la
from chainprob.kernels import INF, NAN, Expr, Shape, formula, ops


@formula(float64=True)
def _log_peak(df: Expr, size: Expr, logdet: Expr) -> Expr:
    normaliser = ops.lgamma_difference(0.5 * df, 0.5 * size) - 0.5 * size * ops.log(math.pi * df)
    return normaliser - 0.5 * logdet


@formula
def _square_in_units(z: Expr, unit: Expr) -> Expr:
    return (z / unit) ** 2


@formula(float64=True)
def _student_log_prob(distance: Expr, unit: Expr, df: Expr, size: Expr, log_peak: Expr) -> Expr:
    far = ops.softplus(ops.log(distance / df) + 2 * ops.log(unit))
    return log_peak - 0.5 * (df + size) * ops.rarely(unit > 1, far, ops.log1p(distance / df))


@formula(float64=True)
def _student_entropy(df: Expr, size: Expr, log_peak: Expr) -> Expr:
    return 0.5 * (df + size) * ops.digamma_difference(0.5 * df, 0.5 * size) - log_peak


@formula
def _stretch(df: Expr, log_gamma: Expr) -> Expr:
    # Held back, so that a draw and its whitened form are both finite.
    most = 0.8 * ops.log(ops.limit("max"))
    return ops.exp(ops.minimum(0.5 * (ops.log(0.5 * df) - log_gamma), most))


@formula
def _student_mean(loc: Expr, df: Expr) -> Expr:
    return loc * ops.where(df > 1, 1, NAN)


@formula
def _student_covariance(scale: Expr, df: Expr, on_diagonal: Expr) -> Expr:
    unbounded = ops.where((df > 1) & (on_diagonal != 0), INF, NAN)
    return ops.where(df > 2, scale * df / (df - 2), unbounded)


class MultivariateStudentT(Multivariate):
    r"""The multivariate Student t distribution in :math:`n` dimensions.

    .. math:: p(x) = \frac{\Gamma((\nu + n) / 2)}{\Gamma(\nu / 2) \sqrt{\det(\nu\pi\Sigma)}}
        \left(1 + \frac{(x - \mu)^\top \Sigma^{-1} (x - \mu)}{\nu}\right)^{-(\nu + n) / 2}

    Give exactly one of ``scale_matrix`` and ``scale_tril``. A moment that diverges is infinite,
    and one that is undefined is NaN.

    >>> D.MultivariateStudentT(4, [0, 0], [[2, 1], [1, 3]]).variance.array.round(3)
    array([4., 6.], dtype=float32)
    """

    df = parameter(constraints.positive, r"The degrees of freedom, :math:`\nu`.")
    loc = parameter(real_vector, r"The centre, :math:`\mu`.")
    scale_matrix = parameter(
        constraints.positive_definite,
        r"The shape, :math:`\Sigma`. The covariance is :math:`\nu / (\nu - 2)` times this.",
        otherwise=lambda d: d._other_form("scale_tril", "scale_matrix"),
    )
    scale_tril = parameter(
        constraints.lower_cholesky,
        r"The Cholesky factor of :math:`\Sigma`.",
        otherwise=lambda d: d._other_form("scale_matrix", "scale_tril"),
    )

    _axes: ClassVar = {"loc": "n", "scale_matrix": "nn", "scale_tril": "nn"}
    _event_axes = "n"
    domain = real_vector
    support = "real"

    def __init__(
        self,
        df: ArrayLike,
        loc: ArrayLike,
        scale_matrix: ArrayLike = None,
        *,
        scale_tril: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        matrix = one_of(self, scale_matrix=scale_matrix, scale_tril=scale_tril)
        super().__init__({"df": df, "loc": loc, **matrix}, validate_args)

    def _root(self, checked: CheckedParameters) -> Root:
        return checked.root(self._given("scale_matrix", "scale_tril"))

    def _constants(
        self, checked: CheckedParameters, root: Root
    ) -> tuple[Variable, Variable, Variable]:
        df, size = checked["df"], checked.constant(lambda xp: xp.full((), self.event_shape[0]))
        return df, size, la.each(_log_peak, df, size, root.logdet())

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        checked = CheckedParameters(d)
        root, (x, known, inside) = d._root(checked), checked.real_points(x)
        z = root.whiten(la.each(subtract, x, checked["loc"]))

        def units(xp: Any) -> Any:  # the tails are heavy enough for a square to overflow
            reach = abs(z.array).sum(axis=-1, dtype=np.float64)
            return xp.where(reach > 1e9, xp.minimum(reach, float(np.finfo(z.dtype).max)), 1.0)

        unit = checked.constant(units)
        distance = la.each(_square_in_units, z, la.with_axis(unit, 0), summed=1)
        value = la.each(_student_log_prob, distance, unit, *d._constants(checked, root))
        return checked.log_prob(value, known, inside)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        checked = CheckedParameters(self)
        df, white = (
            la.with_axis(checked["df"], 0),
            noise.normal(shape + self.event_shape, checked.dtype),
        )
        stretch = la.each(_stretch, df, log_standard_gamma(df * 0.5, (*shape, 1), noise))
        return checked.shifted(self._root(checked).colour(stretch * white))

    @property
    def mean(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(
            la.each(_student_mean, checked["loc"], la.with_axis(checked["df"], 0)), 1
        )

    @property
    def mode(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(checked["loc"], 1)

    @property
    def variance(self) -> Variable:
        checked = CheckedParameters(self)
        scale, df = self._root(checked).variance(), la.with_axis(checked["df"], 0)
        return checked.result(la.each(_student_covariance, scale, df, df), 1)

    @property
    def covariance(self) -> Variable:
        checked = CheckedParameters(self)
        scale, df = (
            self._root(checked).covariance(),
            la.with_axis(la.with_axis(checked["df"], 0), 0),
        )
        return checked.result(la.each(_student_covariance, scale, df, la.identity_like(scale)), 2)

    @property
    def entropy(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(
            la.each(_student_entropy, *self._constants(checked, self._root(checked)))
        )
