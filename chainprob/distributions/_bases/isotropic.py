"""The base of Gaussians that are white noise of one scale, under a map that keeps volumes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import check_comparable, gated_log_prob
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.functions import algebra as la
from chainprob.functions import as_dtype, gate_from, node_for, working_dtype
from chainprob.kernels import (
    FLOAT64,
    INF,
    LOG_SQRT_2PI,
    Expr,
    Formula,
    Shape,
    exp_excess,
    formula,
    frozen,
    ops,
    precise_log_ratio,
)

_of_scale = formula(scale=constraints.nonnegative)  # 0 gives its limit


def exponent(x: Expr, scale: Expr) -> Expr:
    z = ops.quotient(x, scale)
    return -0.5 * z * z


@_of_scale
def _isotropic_log_prob(total: Expr, scale: Expr, rank: Expr, gate: Expr) -> Expr:
    # The total was found at a constant scale, whose gradient so needs no pass over the data.
    value = total * (frozen(scale) / scale) ** 2 - rank * (ops.log(scale) + LOG_SQRT_2PI)
    return gated_log_prob(ops.rarely(scale == 0, ops.where(total == 0, INF, -INF), value), gate)


@_of_scale
def _isotropic_draw(scale: Expr, unit: Expr, peak: Expr) -> Expr:
    # A row whose entries or steps would overflow shrinks as a whole, and so stays in its support.
    room = ops.where(ops.limit("eps") > 1e-4, 1, 0.49) * ops.limit("max")
    return ops.finite(ops.minimum(scale, room / peak) * unit)


@_of_scale
def _isotropic_stddev(scale: Expr, unit: Expr) -> Expr:
    return scale * ops.sqrt(unit)


@_of_scale
def _isotropic_variance(scale: Expr, unit: Expr) -> Expr:
    return scale * unit * scale


@_of_scale
def _isotropic_entropy(scale: Expr, rank: Expr) -> Expr:
    return rank * (ops.log(scale) + (LOG_SQRT_2PI + 0.5))


@formula(float64=True, p=constraints.nonnegative, q=constraints.nonnegative)
def _isotropic_kl(p: Expr, q: Expr, rank: Expr) -> Expr:
    value = 0.5 * rank * exp_excess(2 * precise_log_ratio(p, q))
    return ops.rarely(value == INF, INF, value)


class Isotropic(Parametric):
    """A vector of ``_size`` entries, made of ``_rank`` normals."""

    scale = parameter(constraints.positive, r"The standard deviation of the noise, :math:`\sigma`.")

    has_rsample = True
    _size: int
    _rank: int

    def _exponent(self, x: Variable, scale: Any) -> tuple[Variable, Any, Any]:
        """The sum of :func:`exponent` over the noise behind ``x``; and ``known`` and ``inside``."""
        raise NotImplementedError

    def _from_white(self, white: Any) -> Any:
        raise NotImplementedError

    def _unit_covariance(self, row: Any, column: Any) -> Any:
        """Between the entries at two arrays of positions, at a scale of 1."""
        raise NotImplementedError

    @property
    def event_shape(self) -> Shape:
        return (self._size,)

    def _number(self, value: float) -> Variable:
        return _arrays.constant(np.array(float(value)), self._parameters.device)

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        with _arrays.quietly_on(x.array):
            total, known, inside = d._exponent(x, d.scale.array[..., None])
            gate = gate_from(known, inside, working_dtype(d._dtype))
        operands = total, d.scale, d._number(d._rank), gate
        return node_for(_isotropic_log_prob).over(operands, d._batch_shape, dtype=d._dtype)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        white = as_dtype(noise.normal((*shape, self._rank), self._dtype), FLOAT64)
        with noise.context:
            unit = self._from_white(white)
            operands = la.with_axis(self.scale, 0), unit, abs(unit).max(axis=-1, keepdims=True)
        return node_for(_isotropic_draw).over(operands)

    def _moment(self, rule: Formula, unit: Callable[[Any], Any], ndim: int = 1) -> Variable:
        scale = la.reshape(self.scale, self.scale.shape + (1,) * ndim)
        with _arrays.quietly_on(scale.array) as xp:
            operands = scale, unit(xp.arange(self._size, dtype=FLOAT64))
        return node_for(rule).over(operands, self._batch_shape + self.event_shape * ndim)

    @property
    def mean(self) -> Variable:
        return self._moment(_isotropic_variance, lambda i: 0 * i)

    @property
    def mode(self) -> Variable:
        return self.mean

    @property
    def variance(self) -> Variable:
        return self._moment(_isotropic_variance, lambda i: self._unit_covariance(i, i))

    @property
    def stddev(self) -> Variable:
        return self._moment(_isotropic_stddev, lambda i: self._unit_covariance(i, i))

    @property
    def covariance(self) -> Variable:
        return self._moment(_isotropic_variance, lambda i: self._unit_covariance(i[:, None], i), 2)

    @property
    def entropy(self) -> Variable:
        operands = self.scale, self._number(self._rank)
        return node_for(_isotropic_entropy).over(operands, self._batch_shape)


def kl_between_scales(p: Isotropic, q: Isotropic) -> Variable:
    shape = check_comparable(p, q)
    return node_for(_isotropic_kl).over((p.scale, q.scale, p._number(p._rank)), shape)
