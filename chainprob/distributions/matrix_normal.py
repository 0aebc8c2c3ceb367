"""The matrix normal distribution."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import (
    Centred,
    CheckedParameters,
    check_comparable,
    divergence,
    real_matrix,
)
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.functions import LOG_2PI, Root, as_dtype, subtract
from chainprob.functions import algebra as la
from chainprob.kernels import Shape


def _distance(rows: Root, columns: Root, offset: Variable) -> Variable:
    white = rows.for_rows().whiten(la.transposed(columns.for_rows().whiten(offset)))
    return la.each(la.square, white, summed=2)


def _logdet(rows: Root, columns: Root) -> Variable:
    return rows.logdet() * columns.triangle.shape[-1] + columns.logdet() * rows.triangle.shape[-1]


class MatrixNormal(Centred):
    r"""A normal :math:`n \times m` matrix, whose entries have covariance :math:`U \otimes V`.

    .. math:: p(X) = \frac{\exp\left(-\frac{1}{2} \mathrm{tr}
        [V^{-1} (X - M)^\top U^{-1} (X - M)]\right)}
        {(2\pi)^{nm/2} \det(U)^{m/2} \det(V)^{n/2}}

    Give each of :math:`U` and :math:`V` either whole or by its Cholesky factor.

    >>> D.MatrixNormal(np.zeros((2, 3)), np.diag([1, 2]), np.diag([1, 10, 100])).variance.array
    array([[  1.,  10., 100.],
           [  2.,  20., 200.]])
    """

    loc = parameter(real_matrix, "The mean, :math:`M`.")
    row_covariance = parameter(
        constraints.positive_definite,
        "The covariance :math:`U` between rows.",
        otherwise=lambda d: d._other_form("row_scale_tril", "row_covariance"),
    )
    column_covariance = parameter(
        constraints.positive_definite,
        "The covariance :math:`V` between columns.",
        otherwise=lambda d: d._other_form("column_scale_tril", "column_covariance"),
    )
    row_scale_tril = parameter(
        constraints.lower_cholesky,
        "The Cholesky factor of :math:`U`.",
        otherwise=lambda d: d._other_form("row_covariance", "row_scale_tril"),
    )
    column_scale_tril = parameter(
        constraints.lower_cholesky,
        "The Cholesky factor of :math:`V`.",
        otherwise=lambda d: d._other_form("column_covariance", "column_scale_tril"),
    )

    _axes: ClassVar = {
        "loc": "nm",
        "row_covariance": "nn",
        "row_scale_tril": "nn",
        "column_covariance": "mm",
        "column_scale_tril": "mm",
    }
    _event_axes = "nm"
    domain = real_matrix
    support = "real"

    def __init__(
        self,
        loc: ArrayLike,
        row_covariance: ArrayLike = None,
        column_covariance: ArrayLike = None,
        *,
        row_scale_tril: ArrayLike = None,
        column_scale_tril: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        rows = one_of(self, row_covariance=row_covariance, row_scale_tril=row_scale_tril)
        columns = one_of(
            self, column_covariance=column_covariance, column_scale_tril=column_scale_tril
        )
        super().__init__({"loc": loc, **rows, **columns}, validate_args)

    def _roots(self, checked: CheckedParameters) -> tuple[Root, Root]:
        return (
            checked.root(self._given("row_covariance", "row_scale_tril")),
            checked.root(self._given("column_covariance", "column_scale_tril")),
        )

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        checked = CheckedParameters(d)
        (rows, columns), (x, known, inside) = d._roots(checked), checked.real_points(x)
        distance = _distance(rows, columns, la.each(subtract, x, checked["loc"]))
        constant = _logdet(rows, columns) + math.prod(self.event_shape) * LOG_2PI
        return checked.log_prob((distance + constant) * -0.5, known, inside)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        checked = CheckedParameters(self)
        rows, columns = self._roots(checked)
        white = noise.normal(shape + self.event_shape[::-1], checked.dtype)
        return checked.shifted(
            columns.for_rows().colour(la.transposed(rows.for_rows().colour(white)))
        )

    @property
    def variance(self) -> Variable:
        checked = CheckedParameters(self)
        rows, columns = self._roots(checked)
        return checked.result(
            la.with_axis(rows.variance(), 0) * la.with_axis(columns.variance(), 1), 2
        )

    @property
    def covariance(self) -> Variable:
        """The covariance of the entries, taken row by row."""
        checked, size = CheckedParameters(self), math.prod(self.event_shape)
        rows, columns = (root.covariance() for root in self._roots(checked))
        rows = la.with_axis(la.with_axis(rows, 1), 0)
        blocks = rows * la.with_axis(la.with_axis(columns, 1), 3)
        return checked.result(la.reshape(blocks, (*blocks.shape[:-4], size, size)), 2)

    @property
    def entropy(self) -> Variable:
        checked, size = CheckedParameters(self), math.prod(self.event_shape)
        return checked.result((_logdet(*self._roots(checked)) + size * (1 + LOG_2PI)) * 0.5)


@register_kl(MatrixNormal, MatrixNormal)
def _kl_matrix_normal(p: MatrixNormal, q: MatrixNormal) -> Variable:
    shape, first, second = check_comparable(p, q), CheckedParameters(p), CheckedParameters(q)
    mine = [root.astype(np.float64) for root in p._roots(first)]
    theirs = [root.astype(np.float64) for root in q._roots(second)]
    by_rows, by_columns = (b.relative_trace(a) for a, b in zip(mine, theirs, strict=True))
    offset = as_dtype(first["loc"], np.float64) - as_dtype(second["loc"], np.float64)
    spread = by_rows * by_columns - math.prod(p.event_shape) + _logdet(*theirs) - _logdet(*mine)
    twice = _distance(theirs[0], theirs[1], offset) + spread
    return divergence(twice * 0.5, first.gate(), second.gate(), shape, first.dtype)
