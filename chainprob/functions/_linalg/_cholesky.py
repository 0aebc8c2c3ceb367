"""Factors and determinants of positive definite matrices."""

from __future__ import annotations

from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.constraints import unit_tolerance
from chainprob.functions._linalg import _algebra as la
from chainprob.functions._linalg import _checks, _stacks
from chainprob.functions._linalg._fold import as_stack, packed
from chainprob.functions._linalg._node import MatrixNode, working_dtype
from chainprob.kernels import FLOAT64, NAN, Expr, cast, formula, ops


def factorise(matrices: Any, reverse: bool = False, dtype: np.dtype | None = None) -> Any:
    """Lower ``L`` with ``A = L L'``, or with ``reverse`` ``A = L' L``; NaN where there is none.

    The result is at least float32. ``dtype`` is the precision that the matrices have been through.
    """
    tolerance = _stacks.asymmetry_allowed(dtype or matrices.dtype)
    with np.errstate(all="ignore"), _arrays.cuda.get_device_from_array(matrices):
        stack = as_stack(cast(matrices, working_dtype(matrices.dtype)))
        if reverse:
            flipped = _stacks.cholesky(stack[:, ::-1, ::-1], tolerance)
            return packed(_stacks.transposed(flipped[:, ::-1, ::-1])).reshape(matrices.shape)
        return _stacks.cholesky(stack, tolerance).reshape(matrices.shape)


def succeeded(factor: Any) -> Any:
    """Which members of the result of :func:`factorise` are factors."""
    with _arrays.cuda.get_device_from_array(factor):
        return (factor[..., :1, :1] > 0).all(axis=(-2, -1))


def _unless_unused(gradient: Any, upstream: Any) -> Any:
    """A member that failed unchecked still passes a zero gradient on as zero."""

    def flat(x: Any) -> Any:
        return la.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))

    return la.reshape(la.unless_unused(flat(gradient), flat(upstream)), gradient.shape)


class _Factorising(MatrixNode):
    input_names = ("a",)

    def __init__(self, validate_args: bool | None = None) -> None:
        self.validate_args = validate_args

    def factor_of(self, a: Any, owner: str) -> Any:
        _checks.check_square(f"{owner}: a", a.shape)
        factor = factorise(a, dtype=self.dtype)
        if _checks.is_checked(a, self.validate_args):
            given = cast(a, self.dtype)
            _checks.require(succeeded(factor), f"{owner}: a", given, "positive definite")
        return factor


class Cholesky(_Factorising):
    keeps_outputs = True
    reverse = False

    def compute(self, *inputs: Any) -> tuple[Any]:
        return (self.factor_of(inputs[0], "cholesky"),)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any]:
        gradient = la.factor_pullback(outputs[0], upstream[0], self.reverse)
        return (_unless_unused(gradient, upstream[0]),)


class KnownCholesky(Cholesky):
    """Puts a factor that has already been computed on the graph."""

    def __init__(self, factor: Any, reverse: bool = False) -> None:
        self.factor, self.reverse = factor, reverse

    def compute(self, *inputs: Any) -> tuple[Any]:
        return (self.factor,)


class Logdet(_Factorising):
    def compute(self, *inputs: Any) -> tuple[Any]:
        self.factor = self.factor_of(inputs[0], "logdet")
        return (2 * _stacks.log_diagonal(as_stack(self.factor)).reshape(self.factor.shape[:-2]),)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any]:
        (a,), weight = inputs, la.reshape(upstream[0], (*upstream[0].shape, 1, 1))
        if isinstance(a, Variable):
            (factor,) = KnownCholesky(self.factor).apply((a,))
            inverse = la.sandwich(factor, la.identity_like(a), True)
        else:
            inverse = _stacks.inverse(as_stack(self.factor)).reshape(a.shape)
        return (_unless_unused(inverse * weight, weight),)


@formula
def _square_off_diagonal(entry: Expr, identity: Expr) -> Expr:
    return ops.where(identity != 0, 0, entry * entry)


@formula
def _log_unexplained(explained: Expr, pivot: Expr, diagonal: Expr, allowed: Expr) -> Expr:
    value = ops.where(explained < 0.5, ops.log1p(-explained), 2 * ops.log(pivot))
    return ops.where(abs(diagonal - 1) <= allowed, value, NAN)


class CorrelationLogdet(Logdet):
    """In float64, with its digits near the identity. It is NaN for any other kind of matrix.

    The matrices may carry the rounding of their own dtype, or of ``coarse``.
    """

    input_names = ("x",)

    def __init__(self, coarse: np.dtype) -> None:
        self.coarse = coarse

    def result_dtype(self, inputs: Any) -> np.dtype:
        if inputs[0].dtype.kind == "f":
            self.coarse = min(self.coarse, inputs[0].dtype)
        return FLOAT64

    def compute(self, *inputs: Any) -> tuple[Any]:
        (x,) = inputs
        self.factor = factor = factorise(x, dtype=self.coarse)
        explained = la.each(_square_off_diagonal, factor, _stacks.identity_like(x), summed=1)
        allowed = _arrays.module_of(x).full((), unit_tolerance(self.coarse, x.shape[-1]))
        diagonals = _stacks.diagonal_of(factor), _stacks.diagonal_of(x)
        return (la.each(_log_unexplained, explained, *diagonals, allowed, summed=1),)


def cholesky(a: ArrayLike, *, validate_args: bool | None = None) -> Variable:
    """The lower triangular ``L``, with a positive diagonal, for which ``a = L @ L.T``.

    The gradient is symmetric. No jitter is added: see :func:`add_diagonal`.

    Args:
        a: Symmetric positive definite matrices, of shape ``(..., n, n)``.
        validate_args: Whether any other matrix raises ``ValueError`` or gives NaN. By default it
            raises, except on a GPU outside debug mode, where that would wait for the device.

    >>> chainprob.functions.cholesky([[4, 2], [2, 10]]).array
    array([[2., 0.],
           [1., 3.]], dtype=float32)
    """
    return Cholesky(validate_args).apply(_arrays.as_floats("cholesky", {"a": a}))[0]


def logdet(a: ArrayLike, *, validate_args: bool | None = None) -> Variable:
    """The log-determinant of symmetric positive definite matrices.

    The arguments are those of :func:`cholesky`.

    >>> print(f"{chainprob.functions.logdet(1e-5 * np.eye(100)).item():.2f}")
    -1151.29
    """
    return Logdet(validate_args).apply(_arrays.as_floats("logdet", {"a": a}))[0]
