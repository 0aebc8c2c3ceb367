"""The arrays of a state-space model."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._arithmetic import as_dtype, kept_where, plus
from chainprob.functions._linalg import cholesky
from chainprob.functions._linalg._algebra import symmetric_part
from chainprob.functions._sequences._steps import flipped, product
from chainprob.kernels import FLOAT64


class Form(NamedTuple):
    """How to read the roots of a ``System``."""

    diffuse: int
    """How many columns of the first state's root, from the left, have a flat coefficient."""
    triangular: tuple[bool, ...]
    """Whether each root is a Cholesky factor, which is invalid without a positive diagonal."""


class System(NamedTuple):
    """``z[t] ~ N(A z + drift, root_Q)`` and ``x ~ N(C z + offset, root_R)``.

    A root is any matrix whose square is the covariance. The first state has the mean ``loc``, and
    the covariance ``spread`` plus the square of ``root``.
    """

    loc: Variable
    root: Variable
    spread: Variable
    A: Variable
    drift: Variable
    root_Q: Variable
    C: Variable
    offset: Variable
    root_R: Variable

    def prepared(self, form: Form) -> System:
        """In float64, as matrices with a time axis, and with each factor cut to its triangle."""
        loc, root, spread, A, drift, root_Q, C, offset, root_R = (
            as_dtype(x, FLOAT64) for x in self
        )
        drift, offset = (with_time(vector, 1)[..., None] for vector in (drift, offset))
        A, root_Q, C, root_R = (with_time(matrix, 2) for matrix in (A, root_Q, C, root_R))
        roots = zip((root[..., None, :, :], root_Q, root_R), form.triangular, strict=True)
        root, root_Q, root_R = (triangle(x) if is_factor else x for x, is_factor in roots)
        first = loc[..., None, :, None], root, spread[..., None, :, :]
        return System(*first, A, drift, root_Q, C, offset, root_R)

    def nan_if_invalid(self) -> Any:
        """For a prepared system, NaN where any parameter is bad and else 0: (..., 1, 1, 1)."""
        with quietly_on(self.A.array):
            return sum((0 * x.array).sum(axis=(-3, -2, -1), keepdims=True) for x in self)


def with_time(x: Any, ndim: int) -> Any:
    """Give a constant, which has only its own ``ndim`` axes, a time axis of one entry."""
    return x[None] if x.ndim == ndim else x


def nan_unless_factor(xp: Any, lower: Any) -> Any:
    """NaN for each lower triangle that is not a Cholesky factor, else 0, shaped (..., 1, 1)."""
    positive = (lower.diagonal(0, -2, -1) > 0).all(axis=-1)
    return xp.where(positive, 0 * lower.sum(axis=(-2, -1)), math.nan)[..., None, None]


def triangle(root: Variable) -> Variable:
    """The lower triangle, or NaN if that is no Cholesky factor."""
    with quietly_on(root.array) as xp:
        lower = xp.tril(xp.ones(root.shape[-2:], bool))
        return plus(kept_where(root, lower), nan_unless_factor(xp, xp.tril(root.array)))


def square(root: Variable) -> Variable:
    return product(root, flipped(root))


def root_of(covariance: Variable) -> Variable:
    """The Cholesky factor, or NaN: the model has checked its own parameters, if asked to."""
    return cholesky(symmetric_part(covariance), validate_args=False)
