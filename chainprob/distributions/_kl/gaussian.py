"""KL divergences between dense, low-rank, diagonal and structured Gaussians."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._kl import MissingKLError, register_kl
from chainprob.distributions._bases.multivariate import (
    CheckedParameters,
    check_comparable,
    divergence,
)
from chainprob.distributions.car import CAR, kl_on_one_graph
from chainprob.distributions.gaussian_random_walk import GaussianRandomWalk
from chainprob.distributions.independent import Independent, _unwrap
from chainprob.distributions.low_rank_multivariate_normal import LowRankMultivariateNormal
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.distributions.normal import Normal
from chainprob.functions import (
    Root,
    Woodbury,
    as_dtype,
    gate_from,
    in_float64,
    replaced,
    subtract,
    sum_last,
    times,
)
from chainprob.functions import algebra as la
from chainprob.kernels import FLOAT64, Expr, formula, ops


@formula
def _standard_square(x: Expr, log_scale: Expr) -> Expr:
    return (x * ops.exp(-log_scale)) ** 2


@formula
def _gaussian_kl(distance: Expr, trace: Expr, size: Expr, p_logdet: Expr, q_logdet: Expr) -> Expr:
    return 0.5 * (distance + (trace - size) + (q_logdet - p_logdet))


class _Diagonal(NamedTuple):
    log_scale: Variable

    def quadratic(self, vectors: Variable) -> Variable:
        return la.each(_standard_square, vectors, self.log_scale, summed=1)

    def precision_diagonal(self) -> Variable:
        return la.each(ops.exp, self.log_scale * -2)

    def logdet(self) -> Variable:
        return sum_last(self.log_scale, 1) * 2


class _Gaussian(NamedTuple):
    """In float64, because the terms of a small divergence are large and cancel."""

    loc: Variable
    covariance: Root | Woodbury | _Diagonal
    diagonal: Variable | None
    gate: Any

    def factor(self) -> Variable | None:
        """The covariance is this times its transpose, plus ``diagonal``."""
        if isinstance(self.covariance, Root):
            return self.covariance.scale_tril()
        return self.covariance.factor if isinstance(self.covariance, Woodbury) else None


def _read(d: Any) -> _Gaussian:
    if isinstance(d, Independent):
        return _read_diagonal(_unwrap(d)[0])
    d = d._dense() if isinstance(d, CAR | GaussianRandomWalk) else d
    checked = CheckedParameters(d)
    loc = as_dtype(checked["loc"], FLOAT64)
    if isinstance(d, MultivariateNormal):
        return _Gaussian(loc, checked.root(d._form).astype(FLOAT64), None, checked.gate())
    factor, diagonal = in_float64(checked["cov_factor"], checked["cov_diag"])
    return _Gaussian(loc, Woodbury(factor, diagonal), diagonal, checked.gate())


def _read_diagonal(parts: Normal) -> _Gaussian:
    loc = parts.mean  # over the whole batch, and NaN wherever a parameter is bad
    with _arrays.cuda.get_device_from_array(loc.array):
        ok = loc.array == loc.array
        gate = gate_from(ok.all(axis=-1), ok.all(axis=-1), FLOAT64)
    name = "scale" if "scale" in parts._parameters.given else "log_scale"
    spread = F.broadcast_to(as_dtype(getattr(parts, name), FLOAT64), loc.shape)
    spread = replaced(spread, ok, 1, 0)
    log_scale = la.each(ops.log, spread) if name == "scale" else spread
    loc = replaced(as_dtype(loc, FLOAT64), ok, 0, 0)
    return _Gaussian(loc, _Diagonal(log_scale), la.each(ops.exp, log_scale * 2), gate)


def _trace(p: _Gaussian, q: _Gaussian, batch_ndim: int) -> Variable:
    """The trace of q's precision times p's covariance."""
    if isinstance(p.covariance, Root) and isinstance(q.covariance, Root):
        return q.covariance.relative_trace(p.covariance)
    terms, factor = [], p.factor()
    if factor is not None:  # its columns become the leading axis of a batch of points
        columns = F.moveaxis(
            la.reshape(factor, (1,) * (batch_ndim + 2 - factor.ndim) + factor.shape), -1, 0
        )
        terms.append(F.sum(q.covariance.quadratic(columns), axis=0))
    if p.diagonal is not None:
        terms.append(times(p.diagonal, q.covariance.precision_diagonal(), summed_axes=1))
    return sum(terms[1:], terms[0])


def _kl_gaussians(p: Any, q: Any) -> Variable:
    for d in (p, q):
        if isinstance(d, Independent) and not isinstance(_unwrap(d)[0], Normal):
            raise MissingKLError(
                f"no KL divergence is registered from {type(p).__name__} to {type(q).__name__} "
                f"unless the Independent holds a chainprob Normal, not {_unwrap(d)[0]!r}"
            )
    if isinstance(p, CAR) and isinstance(q, CAR) and p._graph and p._graph == q._graph:
        return kl_on_one_graph(p, q)
    shape = check_comparable(p, q)
    first, second = _read(p), _read(q)
    distance = second.covariance.quadratic(la.each(subtract, first.loc, second.loc))
    size = _arrays.constant(np.array(float(p.event_shape[0])), _arrays.device_of(first.gate))
    logdets = first.covariance.logdet(), second.covariance.logdet()
    value = la.each(_gaussian_kl, distance, _trace(first, second, len(shape)), size, *logdets)
    return divergence(value, first.gate, second.gate, shape, p._parameters.dtype)


for _pair in itertools.product(
    (MultivariateNormal, LowRankMultivariateNormal, Independent, CAR, GaussianRandomWalk), repeat=2
):
    if _pair not in ((Independent, Independent), (GaussianRandomWalk, GaussianRandomWalk)):
        register_kl(*_pair)(_kl_gaussians)
