"""The LKJ distribution, over Cholesky factors of correlation matrices.

The rows are independent unit vectors. The square of the diagonal entry of row ``i`` follows
Beta(b, i / 2), with ``b = concentration + (dim - 1 - i) / 2``.
"""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, as_int
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.bartlett import LOG_PI, chi_draws
from chainprob.distributions._bases.multivariate import (
    CheckedParameters,
    Multivariate,
    check_comparable,
    divergence,
)
from chainprob.distributions._core.parametric import parameter
from chainprob.functions import algebra as la
from chainprob.functions import as_dtype, log_standard_gamma, node_for, replaced
from chainprob.kernels import NAN, Expr, Formula, Shape, formula, log_sech_squared, ops
from chainprob.transforms import CorrCholesky, Point, is_made_by


def _log_peak(b: Expr, row: Expr) -> Expr:
    return ops.lgamma_difference(b, 0.5 * row) - 0.5 * LOG_PI * row


@formula(float64=True)
def _row_log_peak(b: Expr, row: Expr) -> Expr:
    return _log_peak(b, row)


@formula
def _row_log_prob(diagonal: Expr, b: Expr, row: Expr) -> Expr:
    return ops.where(row == 0, 0, 2 * (b - 1) * ops.log(diagonal))


@formula
def _free_log_prob(free: Expr, c: Expr) -> Expr:
    return c * log_sech_squared(free)


@formula(float64=True)
def _row_entropy(b: Expr, row: Expr) -> Expr:
    return (b - 1) * ops.digamma_difference(b, 0.5 * row) - _log_peak(b, row)


@formula
def _row_divergence(p: Expr, q: Expr, row: Expr) -> Expr:
    return _log_peak(p, row) - _log_peak(q, row) - (p - q) * ops.digamma_difference(p, 0.5 * row)


def _log_diagonal_mean(b: Expr, row: Expr) -> Expr:
    half = ops.where(b > 0, 0.5, NAN)
    return ops.lgamma_difference(b, half) - ops.lgamma_difference(b + 0.5 * row, half)


def _spread(b: Expr, row: Expr, column: Expr) -> Expr:
    """The variance of an entry that has one: on or below the diagonal, after the first row."""
    log_second_moment = -ops.log1p(0.5 * row / b)
    excess = 2 * _log_diagonal_mean(b, row) - log_second_moment
    on_diagonal = -ops.exp(log_second_moment) * ops.expm1(excess)
    return ops.where(column == row, ops.maximum(on_diagonal, 0), 1 / (2 * b + row))


@formula(float64=True)
def _lkj_mean(b: Expr, row: Expr, column: Expr) -> Expr:
    return ops.where(column == row, ops.where(row == 0, 1, ops.exp(_log_diagonal_mean(b, row))), 0)


@formula(float64=True)
def _lkj_variance(b: Expr, row: Expr, column: Expr) -> Expr:
    return ops.where((column > row) | (row == 0), 0, _spread(b, row, column))


@formula(float64=True)
def _lkj_stddev(b: Expr, row: Expr, column: Expr) -> Expr:
    return ops.where((column > row) | (row == 0), 0, ops.sqrt(_spread(b, row, column)))


@formula
def _lkj_mode(concentration: Expr, identity: Expr) -> Expr:
    return ops.where(concentration > 1, identity, NAN)


@formula
def _unit_rows(entry: Expr, squared_length: Expr, identity: Expr, gate: Expr) -> Expr:
    share = entry / ops.sqrt(squared_length)
    return ops.where(identity != 0, ops.maximum(share, ops.limit("tiny")), share) * gate


class OverCorrelations(Multivariate):
    """What does not depend on whether a draw is the matrix or its factor."""

    concentration = parameter(constraints.positive, r"The concentration, :math:`\eta`.")

    _event_axes = "nn"
    _onto: ClassVar[type[CorrCholesky]]

    def __init__(
        self, dim: int, concentration: ArrayLike = 1.0, *, validate_args: bool | None = None
    ) -> None:
        self._dim = as_int(dim, f"{type(self).__name__}: dim", least=2)
        super().__init__({"concentration": concentration}, validate_args)

    @property
    def dim(self) -> int:
        """The size of the matrix."""
        return self._dim

    def _sizes(self) -> dict[str, int]:
        return {"n": self._dim}

    def _by_row(
        self, checked: CheckedParameters, dtype: type | None = None
    ) -> tuple[Variable, Variable]:
        """Each row's ``b``, and its number."""
        row = as_dtype(checked.constant(lambda xp: xp.arange(self._dim)), dtype or checked.working)
        concentration = la.with_axis(as_dtype(checked["concentration"], row.dtype), 0)
        return concentration + (self._dim - 1 - row) * 0.5, row

    def _log_peak(self, checked: CheckedParameters, dtype: type | None = np.float64) -> Variable:
        """The log-density at the identity."""
        return la.each(_row_log_peak, *self._by_row(checked, dtype), summed=1)

    def _draw_factor(
        self, checked: CheckedParameters, shape: Shape, noise: Noise, dtype: np.dtype
    ) -> Variable:
        white = noise.normal(shape + self.event_shape, checked.dtype)
        diagonal = chi_draws(self._by_row(checked)[0], (*shape, self._dim), noise)
        rows = la.diagonal_matrix(diagonal) + checked.constant(lambda xp: xp.tril(white, -1))
        lengths = la.with_axis(la.each(la.square, rows, summed=1), 0)
        operands = rows, lengths, la.identity_like(rows), checked.gate(2)
        return node_for(_unit_rows).over(operands, dtype=dtype)

    def _by_entry(self, checked: CheckedParameters) -> Variable:
        """For each free coordinate, the ``c`` with which its ``tanh`` is ``2 Beta(c, c) - 1``."""
        column = checked.constant(lambda xp: xp.asarray(np.tril_indices(self._dim, -1)[1]))
        return la.with_axis(checked["concentration"], 0) + (self._dim - 2 - column) * 0.5

    def _log_prob_at(self, point: Point) -> Variable | None:
        if not is_made_by(point, self._onto):
            return None
        checked = CheckedParameters(self)
        free = as_dtype(point.free, checked.working)
        value = la.each(_free_log_prob, free, self._by_entry(checked), summed=1)
        return checked.log_prob(value + self._log_peak(checked, None), True, None)

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point:
        checked, (shape, noise) = CheckedParameters(self), self._noise_for(sample_shape, rng)
        c = self._by_entry(checked)
        first, second = (log_standard_gamma(c, shape + c.shape[-1:], noise) for _ in range(2))
        return Point(self._onto(), checked.result((first - second) * 0.5, 1))

    @property
    def mode(self) -> Variable:
        checked = CheckedParameters(self)
        concentration = la.with_axis(la.with_axis(checked["concentration"], 0), 0)
        identity = checked.constant(lambda xp: xp.eye(self._dim))
        return checked.result(la.each(_lkj_mode, concentration, identity), 2)

    def __repr__(self) -> str:
        return super().__repr__().replace("(", f"(dim={self._dim}, ", 1)


class LKJCholesky(OverCorrelations):
    r"""The Cholesky factor of a correlation matrix :math:`C` with density :math:`\det(C)^{\eta-1}`.

    .. math:: p(L) \propto \prod_{i=2}^n L_{ii}^{n - i + 2\eta - 2}

    The density is over the entries below the diagonal. The mode is NaN for :math:`\eta \le 1`.

    Args:
        dim: The size :math:`n` of the matrix.
        concentration: At 1, every correlation matrix is as likely. Above, they near the identity.

    >>> D.LKJCholesky(2).prob([[1, 0], [0.6, 0.8]]).array.round(4).item()
    0.5
    """

    domain = constraints.corr_cholesky
    support = "correlation Cholesky factor"
    _onto = CorrCholesky

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        checked, inside = CheckedParameters(d), self.domain.check(x)
        (x, known, _), by_row = checked.real_points(x), d._by_row(checked)
        diagonal = replaced(la.diagonal(x), inside, 1, 1)
        value = la.each(_row_log_prob, diagonal, *by_row, summed=1)
        return checked.log_prob(value + d._log_peak(checked, None), known, inside)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._draw_factor(CheckedParameters(self), shape, noise, self._dtype)

    def _moment(self, rule: Formula) -> Variable:
        checked = CheckedParameters(self)
        b, row = self._by_row(checked)
        return checked.result(la.each(rule, la.with_axis(b, 0), la.with_axis(row, 0), row), 2)

    @property
    def mean(self) -> Variable:
        return self._moment(_lkj_mean)

    @property
    def variance(self) -> Variable:
        return self._moment(_lkj_variance)

    @property
    def stddev(self) -> Variable:
        return self._moment(_lkj_stddev)

    @property
    def entropy(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(la.each(_row_entropy, *self._by_row(checked), summed=1))


def kl_between_concentrations(p: OverCorrelations, q: OverCorrelations) -> Variable:
    shape, first, second = check_comparable(p, q), CheckedParameters(p), CheckedParameters(q)
    mine, (theirs, row) = p._by_row(first, np.float64)[0], q._by_row(second, np.float64)
    value = la.each(_row_divergence, mine, theirs, row, summed=1)
    return divergence(value, first.gate(), second.gate(), shape, first.dtype)


register_kl(LKJCholesky, LKJCholesky)(kl_between_concentrations)
