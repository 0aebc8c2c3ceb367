"""Functions of a real vector whose logarithm is quadratic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.contraction import _quadratic
from chainprob.contraction._quadratic import place, take
from chainprob.functions import (
    as_dtype,
    cholesky_solve,
    identity_like,
    plus,
    solve_triangular,
    symmetrize,
    times,
    without_slope_at_zero,
)
from chainprob.kernels import FLOAT64, Shape

_OWNER = "GaussianFactor"


def _scaled(x: Variable, factor: float) -> Variable:
    return times(x, _arrays.constant(np.array(factor, FLOAT64), x.device))


def _widened(owner: str, values: Mapping[str, ArrayLike]) -> tuple[np.dtype, list[Variable]]:
    variables = _arrays.as_floats(owner, values)
    return variables[0].dtype, [as_dtype(x, FLOAT64) for x in variables]


class GaussianFactor:
    """A batch of functions ``log f(x) = log_scale + information @ x - x @ precision @ x / 2``.

    The precision may be singular, as it is for a transition or an observation. ``+`` multiplies
    two factors, as it does log tables, and indexing selects from the batch.

    A factor is a computed value, like a Variable: build it again after an optimizer's update. It
    computes in float64, because its terms cancel, and its results have the arguments' dtype.

    Args:
        precision: Shape (..., n, n). Only its symmetric part matters.
        information: Shape (..., n).
        log_scale: Shape (...). The batch axes of all three broadcast.

    >>> from chainprob.contraction import GaussianFactor
    >>> prior = GaussianFactor(np.array([[1.0]]), [0])
    >>> seen = GaussianFactor.linear(np.array([[1.0]]), value=[3], covariance=[[1]])
    >>> (prior + seen).mean, (prior + seen).covariance
    (variable([1.5]), variable([[0.5]]))
    """

    _packed: Variable
    dtype: np.dtype
    __array_ufunc__ = None

    def __init__(
        self, precision: ArrayLike, information: ArrayLike, log_scale: ArrayLike = 0
    ) -> None:
        given = {"precision": precision, "information": information, "log_scale": log_scale}
        self.dtype, (matrix, vector, scale) = _widened(_OWNER, given)
        n = vector.shape[-1] if vector.ndim else 0
        if not n or matrix.shape[-2:] != (n, n):
            raise ValueError(
                f"{_OWNER}: precision and information must have shapes (..., n, n) and (..., n) "
                f"with n > 0, not {matrix.shape} and {vector.shape}"
            )
        batches = (matrix.shape[:-2], vector.shape[:-1], scale.shape)
        _arrays.broadcast_shape(
            _OWNER, {f"{k}'s batch": s for k, s in zip(given, batches, strict=True)}
        )
        x, one, whole = [range(n)], [range(n, n + 1)], (n + 1, n + 1)
        linear = place(F.expand_dims(_scaled(vector, -2), -1), x, one, whole)
        packed = symmetrize(plus(place(matrix, x, x, whole), linear))
        corner = F.reshape(_scaled(scale, -2), (*scale.shape, 1, 1))
        self._packed = _quadratic.add_to_corner(packed, corner)

    @classmethod
    def _from_packed(cls, packed: Variable, dtype: np.dtype) -> GaussianFactor:
        factor = object.__new__(cls)
        factor._packed, factor.dtype = packed, dtype
        return factor

    @classmethod
    def linear(cls, matrix: ArrayLike, value: ArrayLike, covariance: ArrayLike) -> GaussianFactor:
        """The normal density of ``matrix @ x - value``, as a function of ``x``.

        Where ``x`` is a state followed by the next one, the matrix ``[-A, I]`` makes a transition,
        ``[0, C]`` an observation of the second state, and ``[I, 0]`` a prior on the first.

        Args:
            matrix: Shape (..., m, n).
            value: Shape (..., m).
            covariance: Shape (..., m, m). Its symmetric part must be positive definite.
        """
        owner = f"{_OWNER}.linear"
        given = {"matrix": matrix, "value": value, "covariance": covariance}
        dtype, (a, b, noise) = _widened(owner, given)
        m, n = a.shape[-2:] if a.ndim >= 2 else (0, 0)
        if not m * n or b.shape[-1:] != (m,) or noise.shape[-2:] != (m, m):
            raise ValueError(
                f"{owner}: matrix, value and covariance must have shapes (..., m, n), (..., m) and "
                f"(..., m, m) with m, n > 0, not {a.shape}, {b.shape} and {noise.shape}"
            )
        batches = (a.shape[:-2], b.shape[:-1], noise.shape[:-2])
        _arrays.broadcast_shape(
            owner, {f"{k}'s batch": s for k, s in zip(given, batches, strict=True)}
        )
        rows, whole = [range(m)], (m, n + 1)
        shift = place(F.expand_dims(-b, -1), rows, [range(n, n + 1)], whole)
        residual = plus(place(a, rows, [range(n)], whole), shift)
        complaint = f"{owner}: covariance must be positive definite"
        root = _quadratic.checked_cholesky(noise, complaint)
        packed = _quadratic.gram(solve_triangular(root, residual))
        return cls._from_packed(
            _quadratic.add_to_corner(packed, _quadratic.log_volume(root, 1)), dtype
        )

    @classmethod
    def concatenate(cls, factors: Sequence[GaussianFactor]) -> GaussianFactor:
        """Join factors along their last batch axis, which is time. The other axes broadcast."""
        owner = f"{_OWNER}.concatenate"
        if not isinstance(factors, list | tuple) or not all(isinstance(f, cls) for f in factors):
            raise TypeError(f"{owner}: factors must be a list of GaussianFactors")
        if not factors or not all(factor.batch_shape for factor in factors):
            raise ValueError(f"{owner}: there must be factors, each with at least one batch axis")
        for factor in factors:
            factors[0]._check_matches(owner, factor)
        shapes = {f"factor {i}'s other axes": f.batch_shape[:-1] for i, f in enumerate(factors)}
        outer = _arrays.broadcast_shape(owner, shapes)
        parts = [F.broadcast_to(f._packed, (*outer, *f._packed.shape[-3:])) for f in factors]
        return cls._from_packed(F.concat(parts, len(outer)), factors[0].dtype)

    def _check_matches(self, owner: str, other: GaussianFactor) -> None:
        if other.size != self.size:
            raise ValueError(f"{owner}: the factors are over {self.size} and {other.size} numbers")
        if other.dtype != self.dtype:
            raise TypeError(
                f"{owner}: the factors are {self.dtype} and {other.dtype}; give them one dtype"
            )
        _arrays.common_device(owner, {"one factor": self._packed, "another": other._packed})

    def __add__(self, other: GaussianFactor) -> GaussianFactor:
        if not isinstance(other, GaussianFactor):
            return NotImplemented
        self._check_matches(_OWNER, other)
        batches = {"one factor's batch": self.batch_shape, "the other's": other.batch_shape}
        _arrays.broadcast_shape(_OWNER, batches)
        return self._from_packed(plus(self._packed, other._packed), self.dtype)

    def __getitem__(self, index: Any) -> GaussianFactor:
        items = index if isinstance(index, tuple) else (index,)
        if not any(item is Ellipsis for item in items):
            items += (Ellipsis,)
        used = sum(item is not None and item is not Ellipsis for item in items)
        if used > len(self.batch_shape):
            raise IndexError(f"{_OWNER}: too many indices for batch shape {self.batch_shape}")
        return self._from_packed(self._packed[(*items, slice(None), slice(None))], self.dtype)

    def __repr__(self) -> str:
        return f"{_OWNER}(batch_shape={self.batch_shape}, size={self.size}, dtype={self.dtype})"

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of functions."""
        return self._packed.shape[:-2]

    @property
    def size(self) -> int:
        """The length of ``x``."""
        return self._packed.shape[-1] - 1

    def _block(self, rows_of_x: bool, columns_of_x: bool) -> Variable:
        spans = {True: [range(self.size)], False: [range(self.size, self.size + 1)]}
        return take(self._packed, spans[rows_of_x], spans[columns_of_x])

    def _log_value(self, corner: Variable) -> Variable:
        value = F.reshape(_scaled(corner, -0.5), self.batch_shape)
        return as_dtype(without_slope_at_zero(value), self.dtype)

    @property
    def precision(self) -> Variable:
        """Shape (..., n, n)."""
        return as_dtype(self._block(True, True), self.dtype)

    @property
    def information(self) -> Variable:
        """Shape (..., n)."""
        return as_dtype(F.squeeze(-self._block(True, False), -1), self.dtype)

    @property
    def log_scale(self) -> Variable:
        """``log f(0)``, with shape (...)."""
        return self._log_value(self._block(False, False))

    def _improper(self, name: str) -> str:
        return f"{_OWNER}.{name}: the integral diverges, because precision is not positive definite"

    @property
    def log_integral(self) -> Variable:
        """The log of the integral of ``f`` over all of ``x``, with shape (...)."""
        complaint = self._improper("log_integral")
        return self._log_value(_quadratic.eliminate_first(self._packed, self.size, True, complaint))

    @property
    def mean(self) -> Variable:
        """The mean of the density in proportion to ``f``, with shape (..., n)."""
        root = _quadratic.checked_cholesky(self._block(True, True), self._improper("mean"))
        return as_dtype(F.squeeze(cholesky_solve(root, -self._block(True, False)), -1), self.dtype)

    @property
    def covariance(self) -> Variable:
        """The covariance of the density in proportion to ``f``, with shape (..., n, n)."""
        root = _quadratic.checked_cholesky(self._block(True, True), self._improper("covariance"))
        inverse = solve_triangular(root, identity_like(root))
        return as_dtype(_quadratic.gram(inverse), self.dtype)
