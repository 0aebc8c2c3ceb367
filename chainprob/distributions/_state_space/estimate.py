"""What is known of a state when the model has a singular noise, or a start of its own kind."""

from __future__ import annotations

from typing import Any

import numpy as np
from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.distributions._bases.multivariate import real_matrix
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.distributions.gaussian_noise import GaussianNoise
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.functions import algebra as la
from chainprob.functions import (
    as_dtype,
    flipped,
    kalman,
    kept_where,
    node_for,
    plus,
    side_by_side,
    zeros_beside,
)
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Shape, formula, ops

UNDETERMINED = "the data{place} have not yet determined every diffuse state"


@formula
def _at_least_zero(variance: Expr) -> Expr:
    return ops.where(variance < 0, 0, variance)


class StateEstimate(GaussianNoise):
    """``loc + factor @ normal + N(0, spread) + diffuse @ flat``.

    A singular covariance has no differentiable root, so ``spread`` is kept as it is.
    """

    spread = parameter(real_matrix, "A covariance that is added to that of the factor.")
    diffuse = parameter(real_matrix, "The directions of infinite variance.")

    _loc_ndim = 1

    def __init__(self, moments: kalman.Moments, dtype: np.dtype, validate_args: bool | None):
        given = {"loc": moments.mean[..., 0], "spread": moments.spread, "factor": moments.factor}
        if moments.factor is None:
            given["factor"] = zeros_beside(moments.mean, *moments.mean.shape[-2:])
        if moments.diffuse is not None:
            given["diffuse"] = moments.diffuse
        self._validate_args = validate_args
        Parametric.__init__(self, {k: as_dtype(v, dtype) for k, v in given.items()}, False)

    def _infinite(self) -> Any:
        """Which entries have an infinite variance; None if surely none."""
        if "diffuse" not in self._parameters.given:
            return None
        with quietly_on(self.diffuse.array):
            return (abs(self.diffuse.array) > 0).any(axis=-1)

    def _root(self) -> Variable:
        spread = as_dtype(self.spread, FLOAT64)
        root = side_by_side(super()._root(), kalman.semidefinite_root(spread))
        if (is_infinite := self._infinite()) is None:
            return root
        with quietly_on(is_infinite) as xp:
            self._refuse(xp.asarray(is_infinite.any(axis=-1)), UNDETERMINED)
            return plus(root, xp.where(is_infinite, NAN, 0.0)[..., None])

    def _variance(self) -> Variable:
        variance = plus(super()._variance(), la.diagonal(self.spread))
        variance = node_for(_at_least_zero).over([variance])
        if (is_infinite := self._infinite()) is None:
            return variance
        with quietly_on(is_infinite) as xp:
            return kept_where(variance, ~is_infinite, xp.full((), INF))

    def _covariance(self) -> Variable:
        covariance = la.symmetric_part(plus(super()._covariance(), self.spread))
        if (is_infinite := self._infinite()) is None:
            return covariance
        with quietly_on(is_infinite) as xp:
            flat = as_dtype(self.diffuse.array, FLOAT64)
            overlap, size = (xp.matmul(x, x.swapaxes(-1, -2)) for x in (flat, abs(flat)))
            # Between independent entries of infinite variance a covariance is undefined.
            limit = xp.where(abs(overlap) > kalman.CANCELLED * size, overlap, 0.0) * INF
            both = is_infinite[..., None] & is_infinite[..., None, :]
            return kept_where(covariance, ~both, limit)


def regular_normal(moments: kalman.Moments, dtype: np.dtype) -> MultivariateNormal:
    """For a covariance that is surely positive definite."""
    root = kalman.root_of(moments.spread)
    if moments.factor is not None:
        root = la.gram_factor(flipped(side_by_side(moments.factor, root)))
    # Rounding the factor, rather than the covariance, cannot lose positive definiteness.
    loc, root = (as_dtype(x, dtype) for x in (moments.mean[..., 0], root))
    return MultivariateNormal(loc, scale_tril=root, validate_args=False)


def estimate_of(
    moments: kalman.Moments, shape: Shape, dtype: np.dtype, is_regular: bool, validate_args: Any
) -> Any:
    if is_regular:
        return regular_normal(moments, dtype).expand(shape)
    return StateEstimate(moments, dtype, validate_args).expand(shape)
