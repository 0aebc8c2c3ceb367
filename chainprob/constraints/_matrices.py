"""Sets of matrices."""

from __future__ import annotations

import math
from typing import Any

import chainer
import numpy as np

from chainprob.constraints._base import Constraint
from chainprob.kernels import cast


def _functions() -> Any:
    from chainprob import functions  # late, because the functions themselves use constraints

    return functions


def unit_tolerance(dtype: np.dtype, size: int) -> float:
    """How far from 1 rounding can leave the diagonal of a correlation matrix."""
    return {2: 4e-3, 4: 1e-5 + 5e-7 * math.sqrt(size)}.get(dtype.itemsize, 2e-6)


def _all_near_one(rows: Any, given: np.dtype) -> Any:
    return (abs(rows - 1) <= unit_tolerance(given, rows.shape[-1])).all(axis=1)


class _Square(Constraint):
    event_ndim = 2

    def holds(self, x: Any) -> Any:
        xp, batch = chainer.backend.get_array_module(x), x.shape[:-2]
        if x.shape[-1] != x.shape[-2]:
            return xp.zeros(batch, bool)
        stack = x.reshape(math.prod(batch), *x.shape[-2:])
        given = x.dtype if x.dtype.kind == "f" else np.dtype(np.float64)
        with np.errstate(all="ignore"):
            return self._test(cast(stack, np.promote_types(given, "f")), given).reshape(batch)

    def _test(self, stack: Any, given: np.dtype) -> Any:
        raise NotImplementedError


class _PositiveDefinite(_Square):
    def _test(self, stack: Any, given: np.dtype) -> Any:
        return _functions().succeeded(_functions().factorise(stack, dtype=given))

    def retract(self, value: chainer.Variable) -> chainer.Variable:
        return _functions().algebra.symmetric_part(value)

    def __repr__(self) -> str:
        return "symmetric positive definite matrices"


class _Correlation(_PositiveDefinite):
    def _test(self, stack: Any, given: np.dtype) -> Any:
        return super()._test(stack, given) & _all_near_one(stack.diagonal(0, 1, 2), given)

    def retract(self, value: chainer.Variable) -> chainer.Variable:
        scale = _functions().algebra.diagonal(value) ** -0.5
        return super().retract(value) * scale[..., None] * scale[..., None, :]

    def __repr__(self) -> str:
        return "positive definite correlation matrices"


class _LowerCholesky(_Square):
    def _test(self, stack: Any, given: np.dtype) -> Any:
        return _functions().is_triangular(stack, positive=True)

    def retract(self, value: chainer.Variable) -> chainer.Variable:
        return _functions().algebra.tril(value)

    def __repr__(self) -> str:
        return "lower triangular matrices with a positive diagonal"


class _CorrelationCholesky(_LowerCholesky):
    def _test(self, stack: Any, given: np.dtype) -> Any:
        squares = (stack * stack).sum(axis=2, dtype=np.float64)
        return super()._test(stack, given) & _all_near_one(squares, given)

    def retract(self, value: chainer.Variable) -> chainer.Variable:
        lower = super().retract(value)
        return lower / chainer.functions.sum(lower * lower, axis=-1, keepdims=True) ** 0.5

    def __repr__(self) -> str:
        return "Cholesky factors of correlation matrices"


positive_definite: Constraint = _PositiveDefinite()
"""Matrices that are symmetric, to within rounding, and have a Cholesky factor."""
correlation: Constraint = _Correlation()
"""Those of ``positive_definite`` whose diagonal is 1, to within rounding."""
lower_cholesky: Constraint = _LowerCholesky()
"""Finite lower triangular matrices with a positive diagonal."""
corr_cholesky: Constraint = _CorrelationCholesky()
"""Those of ``lower_cholesky`` whose rows have length 1, to within rounding."""
