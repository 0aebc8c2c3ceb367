"""How scalar families score, invert and draw Points, given the law of their free coordinate."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob import constraints
from chainprob._random import Noise
from chainprob.distributions._core.fused import ElementwiseDistribution, Traced, fused, symbols_of
from chainprob.kernels import INF, NAN, Expr, Shape, in_float64, ops
from chainprob.transforms import Between, Point, intervals


class AtPoints(ElementwiseDistribution):
    """A subclass defines ``_free_law``, the law of ``transform_to(domain).inverse(x)``."""

    _free_law: Any = None

    def _is_smooth(self: Traced, u: Expr) -> Expr | bool:
        """Whether ``log_prob`` is smooth up to the bound nearer ``u``, and so needs no law there.

        Its gradient by a bound is then no difference of two huge terms.
        """
        return self.domain is constraints.real

    def _plain_log_prob(self: Traced, x: intervals.Offset) -> Expr:
        return self.log_prob(x.minus(0))

    def _has_law(self) -> bool:
        return type(self)._free_law is not None

    def _shares_bounds(self, point: Between) -> bool:
        return point.maker is self._parameters or point.is_fixed_at(*_fixed_bounds(self))

    @fused
    def _free_log_prob(self: Traced, u: Expr) -> Expr:
        return _or_impossible(self._free_law.log_density(u), u)

    @fused
    def _log_prob_between(self: Traced, u: Expr, start: Expr, end: Expr) -> Expr:
        """The density of a free coordinate in any interval."""
        move = u, start, end, self.domain.low, self.domain.high
        own, x = intervals.moved(*move), intervals.Offset.of(u, start, end)
        plain = self._plain_log_prob(x) + intervals.into_interval_log_det(u, start, end)
        by_law = self._free_log_prob(own) + intervals.moved_log_det(*move)
        smooth, overflows = self._is_smooth(own), abs(x.minus(0)) > ops.limit("max")
        if self.domain is constraints.real:  # its law cannot take such a number either
            farthest = self.log_prob(ops.finite(x.minus(0)))
            by_law = ops.where(farthest == -INF, -INF, NAN)
        if smooth is False:
            return _or_impossible(by_law, u)
        value = ops.rarely(overflows if smooth is True else overflows | ~smooth, by_law, plain)
        return _or_impossible(value, u)

    def _log_prob_at(self, point: Point) -> Variable | None:
        if not (isinstance(point, Between) and self._has_law()):
            return None
        if self._shares_bounds(point):
            return self._free_log_prob(point.free)
        return self._log_prob_between(point.free, *point.bounds)

    @fused
    def _logit_cdf(self: Traced, x: Expr) -> Expr:
        return self.log_cdf(x) - self.log_survival_function(x)

    @fused
    def _free_logit_cdf(self: Traced, u: Expr) -> Expr:
        return ops.rarely(ops.isinf(u), ops.where(u < 0, -INF, INF), self._free_law.logit_cdf(u))

    @fused
    def _logit_cdf_between(self: Traced, u: Expr, start: Expr, end: Expr) -> Expr:
        return self._free_logit_cdf(
            intervals.moved(u, start, end, self.domain.low, self.domain.high)
        )

    def _logit_cdf_at(self, x: Variable | Point) -> Variable | None:
        if not (self._has_law() and isinstance(x, Variable | Between)):
            return None
        if isinstance(x, Variable):
            return self._logit_cdf(x)
        if self._shares_bounds(x):
            return self._free_logit_cdf(x.free)
        return self._logit_cdf_between(x.free, *x.bounds)

    @fused
    def _free_quantile(self: Traced, t: Expr) -> Expr:
        u = self._free_law.quantile(t)
        return ops.rarely(ops.isinf(t), ops.where(t < 0, -INF, INF), u)

    @fused
    def _bound(self: Traced, side: Expr) -> Expr:
        return ops.where(side < 0, self.domain.low, self.domain.high)

    def _as_point(self, free: Variable) -> Between:
        bounds = zip(_fixed_bounds(self), (-1, 1), strict=True)
        point = Between(free, *(self._bound(side) if b is None else b for b, side in bounds))
        point.maker = self._parameters
        return point

    def _quantile_at(self, logit: Variable) -> Variable | Point | None:
        if not self._has_law():
            return None
        u = self._free_quantile(logit)
        return u if _fixed_bounds(self) == (-INF, INF) else self._as_point(u)

    @fused
    def _free_from_uniform(self: Traced, uniform: Expr) -> Expr:
        return ops.finite(self._free_law.quantile(ops.logit(in_float64(uniform))))

    def _draw_free(self, shape: Shape, noise: Noise) -> Variable:
        return self._free_from_uniform(noise.uniform(shape))

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point | None:
        if not self._has_law():
            return None
        return self._as_point(self._draw_free(*self._noise_for(sample_shape, rng)))


def _or_impossible(value: Expr, u: Expr) -> Expr:
    """Replacing -inf by the constant -inf is what makes its gradient 0."""
    return ops.rarely(ops.isinf(u) | (value < -ops.limit("max")), -INF, value)


_BOUNDS: dict[Any, tuple[Any, ...]] = {}


def _fixed_bounds(d: ElementwiseDistribution) -> tuple[Any, ...]:
    """The bounds of the domain, with None for one that the parameters decide."""
    key = type(d), tuple(d._parameters.given)
    if key not in _BOUNDS:
        domain = symbols_of(d).domain
        _BOUNDS[key] = tuple(None if isinstance(b, Expr) else b for b in (domain.low, domain.high))
    return _BOUNDS[key]
