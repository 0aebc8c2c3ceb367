"""Batch axes regarded as part of the event."""

from __future__ import annotations

import math
import numbers
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._batch_view import indexable, scores_its_draws
from chainprob._distribution import (
    Distribution,
    assignable,
    crps_of,
    draw,
    entry_levels,
    icdf_of,
    median_of,
)
from chainprob._kl import kl_divergence, register_kl
from chainprob.distributions._core.digits import widened
from chainprob.functions import joint_log, node_for, safe_exp, safe_log, sum_last
from chainprob.kernels import Expr, Shape, formula, ops
from chainprob.transforms import Point, draw_point, exact_log_prob_at


def _forwarded(name: str) -> Any:
    doc = getattr(Distribution, name).__doc__
    return property(lambda self: getattr(self.distribution, name), doc=doc)


@formula
def _block_diagonal(block: Expr, on_diagonal: Expr) -> Expr:
    return ops.where(on_diagonal != 0, block, 0)


class Independent(Distribution):
    """Joins the last batch axes of a distribution into one event of independent parts.

    Args:
        distribution: Any Chainer or chainprob distribution.
        reinterpreted_batch_ndims: How many axes to join; by default, all but the first.

    >>> d = D.Independent(D.Normal(np.zeros((5, 3)), 1))
    >>> d.batch_shape, d.event_shape
    ((5,), (3,))
    """

    def __init__(
        self, distribution: chainer.Distribution, reinterpreted_batch_ndims: int | None = None
    ) -> None:
        if not isinstance(distribution, chainer.Distribution):
            raise TypeError(
                f"Independent takes a distribution, not {_arrays.type_name(type(distribution))}"
            )
        shape, ndims = distribution.batch_shape, reinterpreted_batch_ndims
        if ndims is None:
            ndims = max(0, len(shape) - 1)
        if not isinstance(ndims, numbers.Integral):
            raise TypeError(f"Independent: reinterpreted_batch_ndims must be an int, not {ndims!r}")
        if not 0 <= ndims <= len(shape):
            raise ValueError(
                f"Independent: reinterpreted_batch_ndims is {ndims}, "
                f"but batch shape {shape} has {len(shape)} axes"
            )
        self._distribution: Any = distribution
        self._ndims: int = int(ndims)

    @property
    def distribution(self) -> Any:
        """The distribution of the parts."""
        return self._distribution

    @property
    def reinterpreted_batch_ndims(self) -> int:
        """The number of joined axes."""
        return self._ndims

    @property
    def batch_shape(self) -> Shape:
        shape = self.distribution.batch_shape
        return shape[: len(shape) - self._ndims]

    @property
    def _joined_shape(self) -> Shape:
        return self.distribution.batch_shape[len(self.batch_shape) :]

    @property
    def event_shape(self) -> Shape:
        return self._joined_shape + self.distribution.event_shape

    params = _forwarded("params")
    support = _forwarded("support")
    xp = _forwarded("xp")
    mean = _forwarded("mean")
    mode = _forwarded("mode")
    stddev = _forwarded("stddev")
    variance = _forwarded("variance")
    has_rsample: Any = property(lambda self: getattr(self.distribution, "has_rsample", None))

    @property
    def domain(self) -> constraints.Constraint:
        if not isinstance(self.distribution, Distribution):
            return super().domain
        inner = self.distribution.domain
        return constraints.Independent(inner, self._ndims) if self._ndims else inner

    @property
    def covariance(self) -> Variable:
        """The block-diagonal covariance of the flattened event."""
        inner = self.distribution
        if not self._ndims:
            return inner.covariance
        parts, size = math.prod(self._joined_shape), math.prod(inner.event_shape)
        blocks = inner.covariance if inner.event_shape else inner.variance
        blocks = F.reshape(blocks, (*self.batch_shape, parts, size, 1, size))
        eye = np.eye(parts, dtype=bool).reshape(parts, 1, parts, 1)
        mask = _arrays.constant(eye, _arrays.device_of(blocks.array))
        matrix = node_for(_block_diagonal).over((blocks, mask))
        return F.reshape(matrix, (*self.batch_shape, parts * size, parts * size))

    @property
    def entropy(self) -> Variable:
        return sum_last(self.distribution.entropy, self._ndims)

    def log_prob(self, x: ArrayLike) -> Variable:
        return self._joint_log_prob(x, self._ndims)

    def _joint_log_prob(self, x: ArrayLike, ndim: int) -> Variable:
        if ndim and isinstance(self.distribution, Distribution):
            return self.distribution._summed_log_prob(x, ndim)
        return joint_log(self.distribution.log_prob(x), ndim)

    def _summed_log_prob(self, x: ArrayLike, ndim: int) -> Variable:
        if type(self).log_prob is not Independent.log_prob:
            return super()._summed_log_prob(x, ndim)
        return self._joint_log_prob(x, self._ndims + ndim)

    def _log_prob_at(self, point: Point) -> Variable | None:
        parts = exact_log_prob_at(self.distribution, point)
        return None if parts is None else joint_log(parts, self._ndims)

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point | None:
        return draw_point(self.distribution, sample_shape, rng)

    def prob(self, x: ArrayLike) -> Variable:
        """The product of the parts' ``prob``."""
        return safe_exp(sum_last(safe_log(self.distribution.prob(x)), self._ndims))

    def log_cdf(self, x: ArrayLike) -> Variable:
        return joint_log(self.distribution.log_cdf(x), self._ndims)

    def cdf(self, x: ArrayLike) -> Variable:
        """The probability that every part is at most its entry of ``x``."""
        return safe_exp(self.log_cdf(x))

    def log_survival_function(self, x: ArrayLike) -> Variable:
        return joint_log(self.distribution.log_survival_function(x), self._ndims)

    def survival_function(self, x: ArrayLike) -> Variable:
        """The probability that every part is above its entry of ``x``."""
        return safe_exp(self.log_survival_function(x))

    def log_interval_prob(self, low: ArrayLike, high: ArrayLike) -> Variable:
        """The log-probability that every part lies in its own interval."""
        return joint_log(indexable(self.distribution).log_interval_prob(low, high), self._ndims)

    def _strict(self) -> Any:
        inner = self.distribution
        strict = inner._strict() if isinstance(inner, Distribution) else inner
        return self if strict is inner else Independent(strict, self._ndims)

    def icdf(self, x: ArrayLike) -> Variable:
        """The quantile of each entry. Many points share one joint cdf, so it does not undo that."""
        return icdf_of(self.distribution, entry_levels(x, self.event_shape))

    @assignable
    def median(self) -> Variable:
        """That of each entry."""
        return median_of(self.distribution)

    def crps(self, x: ArrayLike) -> Variable:
        """The sum of the entries' scores, which ``distribution.crps`` gives one by one."""
        return sum_last(crps_of(self.distribution, x), self._ndims)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        return draw(self.distribution, (n,), rng)

    def sample_and_log_prob(
        self, sample_shape: int | Shape = (), rng: Any = None
    ) -> tuple[Variable, Variable]:
        inner = self.distribution
        if not scores_its_draws(inner) or type(self).log_prob is not Independent.log_prob:
            return super().sample_and_log_prob(sample_shape, rng)  # keeps the fused sum
        x, log_prob = inner.sample_and_log_prob(sample_shape, rng)
        return x, joint_log(log_prob, self._ndims)

    def _matched_to(self, other: Any) -> Independent:
        inner = self.distribution
        if not hasattr(inner, "_matched_to"):
            return self
        adopted = inner._matched_to(other)
        return self if adopted is inner else Independent(adopted, self._ndims)

    _is_plain = property(lambda self: getattr(self.distribution, "_is_plain", False))

    def _widened(self) -> Independent:
        inner = widened(self.distribution)
        return self if inner is None else Independent(inner, self._ndims)

    @property
    def _parameters(self) -> Any:
        return getattr(self.distribution, "_parameters", None)

    def _expanded(self, shape: Shape) -> Distribution:
        inner = indexable(self.distribution).expand(shape + self._joined_shape)
        return Independent(inner, self._ndims)

    def _indexed(self, index: tuple[Any, ...], shape: Shape) -> Distribution:
        inner = indexable(self.distribution)[(*index, *[slice(None)] * self._ndims)]
        return Independent(inner, self._ndims)

    def __repr__(self) -> str:
        return f"Independent({self.distribution!r}, {self._ndims})"


def _unwrap(distribution: Any) -> tuple[Any, int]:
    ndims = 0
    while isinstance(distribution, Independent):
        distribution, ndims = distribution.distribution, ndims + distribution._ndims
    return distribution, ndims


@register_kl(Independent, Independent)
def _kl_independent_independent(p: Independent, q: Independent) -> Variable:
    if p.event_shape != q.event_shape:
        raise ValueError(
            f"kl_divergence: p has event shape {p.event_shape} but q has {q.event_shape}"
        )
    (p_part, p_ndims), (q_part, q_ndims) = _unwrap(p), _unwrap(q)
    if p_ndims < q_ndims:
        q_part = Independent(q_part, q_ndims - p_ndims)
    elif q_ndims < p_ndims:
        p_part = Independent(p_part, p_ndims - q_ndims)
    return sum_last(kl_divergence(p_part, q_part), min(p_ndims, q_ndims))
