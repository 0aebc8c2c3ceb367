"""Maps from packed lower triangles onto Cholesky factors and positive definite matrices."""

from __future__ import annotations

import math

import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.functions import cholesky, gram, node_for, pack_tril, transposed, unpack_tril
from chainprob.kernels import FLOAT64, Expr, Shape, formula, log_sech_squared, ops, tanh
from chainprob.transforms._base import Saturating
from chainprob.transforms._intervals import positive_exp
from chainprob.transforms._placement import Place
from chainprob.transforms._scalars import asinh
from chainprob.transforms._supports import real_vector
from chainprob.transforms._vectors import running_sum


class _FromTriangle(Saturating):
    domain = real_vector
    _has_diagonal = True

    def forward_shape(self, shape: Shape) -> Shape:
        batch, (entries,) = self._split_shape(shape, 1)
        rows = (math.isqrt(8 * entries + 1) - 1) // 2
        if rows * (rows + 1) // 2 != entries:
            raise ValueError(
                f"{type(self).__name__}: the last axis must fill a triangle, with a length such "
                f"as 1, 3, 6 or 10, but the shape is {tuple(shape)}"
            )
        size = rows + (not self._has_diagonal)
        return (*batch, size, size)

    def inverse_shape(self, shape: Shape) -> Shape:
        batch, (size, columns) = self._split_shape(shape, 2)
        if size != columns:
            raise ValueError(f"{type(self).__name__}: shape {tuple(shape)} is not square")
        rows = size - (not self._has_diagonal)
        return (*batch, rows * (rows + 1) // 2)

    def _on_diagonal(self, x: Variable) -> Variable:
        """For each packed entry, 0 off the diagonal, and on it the number of rows from there on."""
        size = self.forward_shape(x.shape)[-1]
        rows, columns = np.tril_indices(size)
        return Place.of(x).put(np.where(rows == columns, size - rows, 0))


@formula
def _exp_of_diagonal(x: Expr, diagonal: Expr) -> Expr:
    return ops.where(diagonal > 0, positive_exp(x), x)


@formula
def _log_of_diagonal(y: Expr, diagonal: Expr) -> Expr:
    return ops.where(diagonal > 0, ops.log(y), y)


@formula
def _lower_cholesky_log_det(x: Expr, diagonal: Expr) -> Expr:
    return ops.where(diagonal > 0, x, 0)


@formula
def _positive_definite_log_det(x: Expr, diagonal: Expr) -> Expr:
    return ops.where(diagonal > 0, math.log(2) + (diagonal + 1) * x, 0)


class LowerCholesky(_FromTriangle):
    """Fills a lower triangle row by row from ``n (n + 1) / 2`` numbers, with an ``exp`` diagonal.

    >>> chainprob.transforms.LowerCholesky()([0, 2, 0]).array
    array([[1., 0.],
           [2., 1.]], dtype=float32)
    """

    codomain = constraints.lower_cholesky

    def forward(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        return unpack_tril(node_for(_exp_of_diagonal).over([x, self._on_diagonal(x)]))

    def inverse(self, y: ArrayLike) -> Variable:
        packed = pack_tril(self._read(y, "y"))
        return node_for(_log_of_diagonal).over([packed, self._on_diagonal(packed)])

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        return node_for(_lower_cholesky_log_det).over([x, self._on_diagonal(x)], summed_axes=1)


class PositiveDefinite(_FromTriangle):
    """``y = L @ L.T``, where :class:`LowerCholesky` makes ``L`` of ``n (n + 1) / 2`` numbers.

    The log-determinant is that of the map to the lower triangle of ``y``.

    >>> chainprob.transforms.PositiveDefinite()([0, 2, 0]).array
    array([[1., 2.],
           [2., 5.]], dtype=float32)
    """

    codomain = constraints.positive_definite

    def forward(self, x: ArrayLike) -> Variable:
        return gram(transposed(LowerCholesky().forward(self._read(x))))

    def inverse(self, y: ArrayLike) -> Variable:
        return LowerCholesky().inverse(cholesky(self._read(y, "y"), validate_args=False))

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        return node_for(_positive_definite_log_det).over([x, self._on_diagonal(x)], summed_axes=1)


@formula
def _log_length_kept(x: Expr) -> Expr:
    return 0.5 * log_sech_squared(x)


@formula(float64=True)
def _corr_cholesky(x: Expr, log_length: Expr, depth: Expr) -> Expr:
    return ops.where(depth == 0, positive_exp(log_length), tanh(x) * ops.exp(log_length))


@formula(float64=True)
def _corr_cholesky_log_det(x: Expr, log_length: Expr, depth: Expr) -> Expr:
    return ops.where(depth > 0, log_sech_squared(x) + log_length, 0)


@formula
def _squared(y: Expr) -> Expr:
    return y * y


@formula(float64=True)
def _corr_cholesky_inverse(y: Expr, rest: Expr) -> Expr:
    ratio = y / ops.sqrt(ops.maximum(rest, 1e-300))
    return asinh(ratio)


class CorrCholesky(_FromTriangle):
    """Maps ``n (n - 1) / 2`` numbers onto the Cholesky factors of correlation matrices.

    Each entry below the diagonal, row by row, takes ``tanh(x)`` of the length that its row has
    left. The log-determinant is that of the map to those entries.

    >>> chainprob.transforms.CorrCholesky()([np.log(2)]).array
    array([[1. , 0. ],
           [0.6, 0.8]], dtype=float32)
    """

    codomain = constraints.corr_cholesky
    _has_diagonal = False

    def _operands(self, x: ArrayLike) -> list[Variable]:
        """The square of ``x``, the log length left in each row, and depths below the diagonal."""
        square = unpack_tril(self._read(x), diagonal=False)
        log_length = running_sum(node_for(_log_length_kept).over([square], dtype=FLOAT64))
        index = np.arange(square.shape[-1])
        return [square, log_length, Place.of(square).put(index[:, None] - index)]

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Variable, Variable]:
        operands = self._operands(x)
        return (
            node_for(_corr_cholesky).over(operands),
            node_for(_corr_cholesky_log_det).over(operands, summed_axes=2),
        )

    def inverse(self, y: ArrayLike) -> Variable:
        y = self._read(y, "y")
        rest = running_sum(node_for(_squared).over([y], dtype=FLOAT64), backwards=True)
        below = [pack_tril(matrix, diagonal=False) for matrix in (y, rest)]
        return node_for(_corr_cholesky_inverse).over(below)


@formula
def _unit_diagonal(y: Expr, depth: Expr) -> Expr:
    return ops.where(depth == 0, 1, y)


@formula(float64=True)
def _correlation_log_det(x: Expr, log_length: Expr, depth: Expr, rows_below: Expr) -> Expr:
    squaring = rows_below * log_length
    return ops.where(depth == 0, squaring, _corr_cholesky_log_det(x, log_length, depth))


class Correlation(CorrCholesky):
    """``L @ L.T`` of that factor. The log-determinant is that of the map to the lower triangle."""

    codomain = constraints.correlation

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Variable, Variable]:
        square, _, depth = operands = self._operands(x)
        product = gram(transposed(node_for(_corr_cholesky).over(operands)))
        rows_below = Place.of(square).put(np.arange(square.shape[-1] - 1, -1, -1))
        return (
            node_for(_unit_diagonal).over([product, depth]),
            node_for(_correlation_log_det).over([*operands, rows_below], summed_axes=2),
        )

    def inverse(self, y: ArrayLike) -> Variable:
        return super().inverse(cholesky(self._read(y, "y"), validate_args=False))
