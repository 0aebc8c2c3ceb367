"""Special functions of Variables, arrays, lists and numbers, differentiable in every argument."""

import math

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints, kernels
from chainprob._arrays import ArrayLike
from chainprob.functions._elementwise import elementwise
from chainprob.functions._softmax import logsumexp_last
from chainprob.kernels import Expr, formula, log_beta_cdf, log_gamma_cdf, log_gamma_sf, ops

_from_zero = constraints.Interval(0, math.inf)

xlogy = elementwise(ops.xlogy)
xlog1py = elementwise(ops.xlog1py)
log1mexp = elementwise(ops.log1mexp)
log_ndtr = elementwise(ops.log_ndtr)
log_i0 = elementwise(kernels.log_i0)


@elementwise
@formula(x=_from_zero)
def log_i1(x: Expr) -> Expr:
    """The logarithm of the modified Bessel function of order 1, for ``x >= 0``."""
    return kernels.log_i0(x) + ops.log(kernels.bessel_ratio(x))


@elementwise
@formula(a=constraints.positive, b=constraints.positive)
def lbeta(a: Expr, b: Expr) -> Expr:
    """The logarithm of the beta function."""
    return ops.lbeta(a, b)


@elementwise
@formula(a=constraints.positive, x=_from_zero)
def gammainc(a: Expr, x: Expr) -> Expr:
    """The regularised lower incomplete gamma function."""
    # In log space the slope at the end of the range would be lost.
    return ops.where((a == 1) & (x == 0), x, ops.exp(log_gamma_cdf(a, ops.log(x))))


@elementwise
@formula(a=constraints.positive, x=_from_zero)
def gammaincc(a: Expr, x: Expr) -> Expr:
    """The regularised upper incomplete gamma function."""
    return ops.where((a == 1) & (x == 0), 1 - x, ops.exp(log_gamma_sf(a, ops.log(x))))


@elementwise
@formula(a=constraints.positive, b=constraints.positive, x=constraints.unit_interval)
def betainc(a: Expr, b: Expr, x: Expr) -> Expr:
    """The regularised incomplete beta function."""
    inside = ops.where(
        (b == 1) & (x == 1), 1 + a * (x - 1), ops.exp(log_beta_cdf(a, b, ops.logit(x)))
    )
    return ops.where((a == 1) & (x == 0), b * x, inside)


def logsumexp(
    x: ArrayLike, axis: int | tuple[int, ...] | None = None, keepdims: bool = False
) -> Variable:
    """``log(sum(exp(x)))`` over ``axis``, or over everything.

    Entries of ``-inf`` get a gradient of 0, even when there is nothing else.
    """
    (x,) = _arrays.as_floats("logsumexp", {"x": x})
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis).tolist()
    summed = sorted({a % x.ndim for a in axes if -x.ndim <= a < x.ndim})
    if len(summed) != len(axes):
        raise ValueError(f"logsumexp: axis {axis} does not fit shape {x.shape}")
    kept = [a for a in range(x.ndim) if a not in summed]
    shape = tuple(1 if a in summed else size for a, size in enumerate(x.shape))
    if summed != [x.ndim - 1]:
        rows = (*(x.shape[a] for a in kept), math.prod(x.shape[a] for a in summed))
        x = F.reshape(F.transpose(x, (*kept, *summed)), rows)
    total = logsumexp_last(x)
    return F.reshape(total, shape) if keepdims else total
