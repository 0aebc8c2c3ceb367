"""Values that a saturating map has made, kept as the map's input so that rounding loses nothing.

A density at such a point is that of the input, its ``free`` coordinate. So a map that only makes a
point has no log-determinant, and large terms never have to cancel.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob._arrays import quietly_on, surely
from chainprob.functions import algebra, as_dtype, node_for, plus, sum_last
from chainprob.kernels import INF, NAN, Expr, Shape, cached_attribute, formula, ops
from chainprob.transforms import _intervals
from chainprob.transforms._placement import Place
from chainprob.transforms._supports import strictly_within

Function = Callable[[Variable], Variable]
Join = Callable[[list[Variable]], Variable]


def is_own(cls: type) -> bool:
    """Whether the library wrote this class."""
    return cls.__module__.startswith(("chainprob.transforms.", "chainprob.distributions."))


@formula
def _unless_changed(value: Expr, first: Expr, second: Expr, drift: Expr, unit: Expr) -> Expr:
    """NaN where the change over one step of the free coordinate, times ``drift``, matters."""
    eps, size = ops.limit("eps"), ops.maximum(abs(value), unit)

    def change(probe: Expr) -> Expr:  # a probe may have left the support
        return ops.where(probe == -INF, 0, abs(probe - value) - 8 * eps * size)

    harmless = ops.maximum(change(first), change(second)) * drift <= ops.sqrt(eps) * size
    impossible = (value == -INF) & (first == -INF) & (second == -INF)
    return value * ops.where((drift == 0) | (harmless & (size < INF)) | impossible, 1, NAN)


class Point:
    """``onto.forward(free)``, before it is rounded."""

    def __init__(self, onto: Any, free: Variable) -> None:
        self.onto, self.free = onto, free

    @property
    def shape(self) -> Shape:
        return self.onto.forward_shape(self.free.shape)

    @property
    def _ranks(self) -> tuple[int, int]:
        return self.onto._ranks

    def _forward(self, free: Variable) -> Variable:
        return self.onto.forward(free)

    def _inverse(self, x: Variable) -> Variable:
        return self.onto.inverse(x)

    def _log_det(self) -> Variable:
        return self.onto.log_det_jacobian(self.free)

    def value(self) -> Variable:
        """The nearest number, or array, inside the set."""
        return self._forward(self.free)

    def log_det(self, ndim: int) -> Variable:
        """``log|det d value / d free|``, for events of rank ``ndim``."""
        return sum_last(self._log_det(), ndim - self._ranks[1])

    def rearranged(self, function: Function) -> Any:
        """With ``function`` applied to each array. It may move batch axes about, or select."""
        other = copy.copy(self)
        other.free = function(self.free)
        return other

    def with_batch_axis(self, ndim: int) -> Any:
        """With an axis of length 1 before events of rank ``ndim``."""
        before = ndim + self._ranks[0] - self._ranks[1]
        return self.rearranged(lambda x: algebra.with_axis(x, before))

    def joined(self, others: Sequence[Any], join: Join) -> Any:
        """It and ``others`` as one Point, unless they are of different kinds."""
        kinds = {(type(p), type(getattr(p, "onto", None))) for p in (self, *others)}
        if len(kinds) > 1:
            return None
        return self.rearranged(lambda free: join([free, *(point.free for point in others)]))

    def _drift(self, rounded: Any) -> Any:
        """How far the free coordinate of :meth:`value` is from the true one."""
        return self.free.xp.where(rounded == self.free.array, 0, rounded - self.free.array)

    def drift(self, x: Variable, least: float = 0) -> tuple[Any, Any] | None:
        """The free coordinate of the rounded ``x`` and its error, unless no error is of note."""
        with chainer.no_backprop_mode(), quietly_on(x.array) as xp:
            rounded = self._inverse(x).array
            drift = abs(self._drift(rounded))
            small = drift <= max(least, math.sqrt(np.finfo(x.dtype).eps))
            return None if surely(small) else (rounded, xp.where(small, 0, drift))

    def checked(
        self,
        function: Function,
        ndim: int,
        result: Variable | None = None,
        *,
        least: float = 0,
        unit: float = 1,
        trailing: int = 0,
    ) -> Variable:
        """``function`` of :meth:`value`, and NaN wherever the rounding would show in it.

        Args:
            function: Gives ``trailing`` axes for each event of rank ``ndim``.
            result: What it gives for :meth:`value`, if that is known.
            least: A drift of the free coordinate that is let pass.
            unit: The size of result below which errors count as absolute.
        """
        x = self.value()
        result = function(x) if result is None else result
        if (found := self.drift(x, least)) is None:
            return result
        rounded, drift = found
        with chainer.no_backprop_mode(), quietly_on(x.array) as xp:
            split = drift.ndim - (ndim + self._ranks[0] - self._ranks[1])
            event = drift.shape[split:]
            # Unequal steps, so that the changes in two entries do not cancel.
            step = (drift != 0) * (1 + xp.arange(math.prod(event)).reshape(event) * 0.618 % 1)
            probes = [
                function(self._forward(Variable(xp.asarray(rounded + side, rounded.dtype)))).array
                for side in (step, -step)
            ]
            drift = xp.asarray(drift.max(axis=tuple(range(split, drift.ndim))))
        drift = drift.reshape(drift.shape + (1,) * trailing)
        return node_for(_unless_changed).over([result, *probes, drift, Place.of(x).put(unit)])

    def log_prob_by(self, log_prob: Function, ndim: int) -> Variable:
        """The density of ``free``, from one that takes only rounded values."""
        return plus(self.checked(log_prob, ndim), self.log_det(ndim))


def _plain(bound: Any) -> Any:
    """A bound as a Python number if it is one constant on the host, else as a Variable."""
    if isinstance(bound, Variable) and bound.requires_grad:
        return bound
    array = bound.array if isinstance(bound, Variable) else bound
    if isinstance(array, int | float) or (
        isinstance(array, np.ndarray | np.generic) and not array.ndim
    ):
        return float(array)
    return bound


@formula
def _confined(free: Expr, low: Expr, high: Expr) -> Expr:
    """The free coordinate of a number that rounding alone may have put outside its interval."""
    edge = strictly_within(ops.where(free < 0, low, high), low, high)
    return ops.rarely(ops.isinf(free), _intervals.into_interval_inverse(edge, low, high), free)


class Between(Point):
    """A number in an interval, whose bounds are Python numbers or arrays."""

    _ranks = (0, 0)
    maker: Any = None
    """The parameters of the distribution that it has its bounds from, if any."""

    def __init__(self, free: Variable, low: Any, high: Any) -> None:
        self.free, self.low, self.high = free, _plain(low), _plain(high)

    @cached_attribute
    def bounds(self) -> list[Variable]:
        return [Place.of(self.free).put(bound) for bound in (self.low, self.high)]

    @property
    def shape(self) -> Shape:
        shapes = (getattr(part, "shape", ()) for part in (self.free, self.low, self.high))
        return np.broadcast_shapes(*shapes)

    def _forward(self, free: Variable) -> Variable:
        return node_for(_intervals.into_interval).over([free, *self.bounds])

    def _inverse(self, x: Variable) -> Variable:
        return node_for(_intervals.into_interval_inverse).over([x, *self.bounds])

    def _log_det(self) -> Variable:
        return node_for(_intervals.into_interval_log_det).over([self.free, *self.bounds])

    def is_fixed_at(self, low: Any, high: Any) -> bool:
        """Whether both pairs of bounds are the same Python numbers."""
        numbers = all(isinstance(b, int | float) for b in (self.low, self.high, low, high))
        return numbers and (self.low, self.high) == (low, high)

    def spans(self, interval: Any) -> bool:
        """Whether it has the bounds of ``interval``, as far as is known without asking a GPU."""
        if self.is_fixed_at(interval.low, interval.high):
            return True
        theirs = Between(self.free, interval.low, interval.high).bounds
        pairs = [(a.array, b.array) for a, b in zip(self.bounds, theirs, strict=True)]
        return all(a is b or (isinstance(a, np.ndarray) and surely(a == b)) for a, b in pairs)

    def within(self, interval: Any, scored: bool) -> tuple[Between, Variable | None]:
        """The same number in an interval that holds it, and if asked the log-determinant."""
        new = Between(self.free, interval.low, interval.high)
        if self.is_fixed_at(new.low, new.high):
            return self, None
        operands = [self.free, *self.bounds, *new.bounds]
        new.free = node_for(_moved_inside).over(operands)
        return new, node_for(_moved_inside_log_det).over(operands) if scored else None

    def pinned(self, interval: Any) -> Between:
        """With the bounds of ``interval`` for its own, which differ from them by rounding alone."""
        bounds = [
            node_for(_intervals.pinned).over([Place.of(self.free).put(exact), computed])
            if getattr(computed, "requires_grad", False)
            else exact
            for exact, computed in ((interval.low, self.low), (interval.high, self.high))
        ]
        return Between(self.free, *bounds)

    def rearranged(self, function: Function) -> Between:
        shape = self.shape
        bounds = (
            given if isinstance(given, float) else function(F.broadcast_to(bound, shape))
            for given, bound in zip((self.low, self.high), self.bounds, strict=True)
        )
        return Between(function(as_dtype(self.free, self.free.dtype, shape)), *bounds)

    def joined(self, others: Sequence[Any], join: Join) -> Between | None:
        points = [self, *others]
        if not all(isinstance(point, Between) for point in others):
            return None

        def joined(parts: list[Variable]) -> Variable:
            pairs = zip(parts, points, strict=True)
            return join([as_dtype(part, part.dtype, point.shape) for part, point in pairs])

        free, first = joined([point.free for point in points]), points[0]
        if all(point.is_fixed_at(first.low, first.high) for point in points):
            return Between(free, first.low, first.high)
        return Between(free, *(joined([point.bounds[i] for point in points]) for i in (0, 1)))


def enter(x: Any, domain: Any, scored: bool) -> tuple[Between, Variable | None] | None:
    """``x`` by its free coordinate in ``domain``; None for a Point that is near other bounds."""
    if isinstance(x, Point):
        return x.within(domain, scored) if isinstance(x, Between) and x.spans(domain) else None
    point = Between(x, domain.low, domain.high)
    point.free = point._inverse(x)
    return point, node_for(_entering_log_det).over([point.free, *point.bounds]) if scored else None


def summed(first: Variable | None, second: Variable | None) -> Variable | None:
    if first is None or second is None:
        return second if first is None else first
    return plus(first, second)


@formula
def _entering_log_det(u: Expr, low: Expr, high: Expr) -> Expr:
    return -_intervals.into_interval_log_det(u, low, high)


@formula
def _moved_inside(u: Expr, low: Expr, high: Expr, new_low: Expr, new_high: Expr) -> Expr:
    new = _intervals.moved(u, low, high, new_low, new_high)
    return ops.rarely(ops.isinf(u), new, _confined(new, new_low, new_high))


@formula
def _moved_inside_log_det(u: Expr, low: Expr, high: Expr, new_low: Expr, new_high: Expr) -> Expr:
    args, log_det = (u, low, high, new_low, new_high), _intervals.into_interval_log_det
    confined = log_det(u, low, high) - log_det(_moved_inside(*args), new_low, new_high)
    strayed = ops.isinf(_intervals.moved(*args)) & ~ops.isinf(u)
    return ops.rarely(strayed, confined, _intervals.moved_log_det(*args))


@formula
def _rounding_drift(x: Expr, low: Expr, high: Expr, error: Expr) -> Expr:
    eps, gap = ops.limit("eps"), ops.minimum(x - low, high - x)
    # A value that has reached its bound may stand for any number beyond, however far.
    least = ops.maximum(2 * eps * abs(x), 2 * ops.where(eps > 1e-4, eps, 1) * ops.limit("tiny"))
    saturated = (gap <= least) | (abs(x) >= ops.limit("max"))
    drift = ops.where(error < INF, error, 0.25 * eps * abs(x)) / gap
    return ops.where((gap >= 0) & (error != 0), ops.where(saturated, 0.1 / ops.sqrt(eps), drift), 0)


class Rounded(Between):
    """What a map that knows nothing of points has made. ``free`` is the value itself."""

    error: Any = NAN
    """How far each entry is from the truth, or NaN if all that is known is that it was rounded."""

    def value(self) -> Variable:
        return self.free

    def _inverse(self, x: Variable) -> Variable:
        return super()._inverse(node_for(strictly_within).over([x, *self.bounds]))

    def _drift(self, rounded: Any) -> Any:
        error = Place.of(self.free).put(self.error)
        return node_for(_rounding_drift).over([self.free, *self.bounds, error]).array


@formula(float64=True)
def precise_exp(x: Expr) -> Expr:
    return _intervals.positive_exp(x)


class Shares(Point):
    """A point of the simplex. ``free`` is its logarithm in float64, measured as the log-simplex."""

    _ranks = (1, 1)

    def __init__(self, free: Variable, dtype: np.dtype) -> None:
        self.free, self.dtype = free, dtype

    shape: Any = property(lambda self: self.free.shape)

    def _forward(self, free: Variable) -> Variable:
        return node_for(precise_exp).over([free], dtype=self.dtype)

    def _inverse(self, x: Variable) -> Variable:
        return node_for(ops.log).over([x], dtype=self.free.dtype)

    def _log_det(self) -> Variable:
        return as_dtype(sum_last(self.free, 1), self.dtype)
