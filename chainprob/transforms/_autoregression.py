"""The map onto the coefficients of a stationary autoregression."""

from __future__ import annotations

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.functions import as_dtype, concatenated, node_for
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Shape, formula, ops
from chainprob.transforms._base import Saturating
from chainprob.transforms._registry import transform_to
from chainprob.transforms._supports import real_vector
from chainprob.transforms._vectors import counting


def _length(x: Expr) -> Expr:
    return ops.where(abs(x) > 1e150, abs(x), ops.sqrt(1 + x * x))


@formula
def _correlation(x: Expr) -> Expr:
    return ops.where(abs(x) == INF, ops.where(x > 0, 1, -1), x / _length(x))


@formula
def _free(r: Expr) -> Expr:
    return ops.where(abs(r) <= 1, r / ops.sqrt((1 - r) * (1 + r)), NAN)


@formula
def _step_up(coefficient: Expr, mirrored: Expr, r: Expr) -> Expr:
    return coefficient - r * mirrored


@formula
def _step_down(coefficient: Expr, mirrored: Expr, r: Expr) -> Expr:
    return ops.where(abs(r) < 1, (coefficient + r * mirrored) / ((1 - r) * (1 + r)), NAN)


@formula
def _log_volume(x: Expr, before: Expr) -> Expr:
    """A step on k coefficients has k eigenvalues, which are 1 - r and 1 + r in turn."""
    log_length = ops.log(_length(x))
    asinh = ops.where(x > 0, ops.log(_length(x) + x), -ops.log(_length(x) - x))
    return -(before + 3) * log_length - ops.where(ops.floor(before / 2) * 2 == before, 0, asinh)


class StationaryAR(Saturating):
    """Vectors of any numbers become the coefficients of a stationary autoregression.

    Entry k gives the partial autocorrelation ``x / sqrt(1 + x**2)`` at lag k + 1, and the
    Durbin-Levinson recursion gives the coefficients. Negated, they are those of an invertible
    moving average.

    >>> chainprob.transforms.StationaryAR()([0.75, -0.75]).array
    array([ 0.96, -0.6 ], dtype=float32)
    """

    domain = real_vector
    codomain = constraints.stationary

    def forward_shape(self, shape: Shape) -> Shape:
        self._split_shape(shape, 1)
        return tuple(shape)

    inverse_shape = forward_shape

    def forward(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        partial = node_for(_correlation).over([x], dtype=FLOAT64)
        y = partial[..., :1]
        for k in range(1, x.shape[-1]):
            r = partial[..., k : k + 1]
            y = concatenated(node_for(_step_up).over([y, y[..., ::-1], r]), r, x.ndim - 1)
        return as_dtype(y, x.dtype)

    def inverse(self, y: ArrayLike) -> Variable:
        y = self._read(y, "y")
        rest = as_dtype(y, FLOAT64)
        partial = rest[..., :0]
        for _ in range(y.shape[-1]):
            r, rest = rest[..., -1:], rest[..., :-1]
            partial = concatenated(r, partial, y.ndim - 1)
            rest = node_for(_step_down).over([rest, rest[..., ::-1], r])
        return as_dtype(node_for(_free).over([partial]), y.dtype)

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        operands = as_dtype(x, FLOAT64), counting(x, 0, x.shape[-1])
        return as_dtype(node_for(_log_volume).over(operands, summed_axes=1), x.dtype)


transform_to.register(type(constraints.stationary), lambda _: StationaryAR())
