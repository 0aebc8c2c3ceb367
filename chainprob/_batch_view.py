"""Expanding and indexing for a distribution whose parameters are not known to the library."""

from __future__ import annotations

import math
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob._distribution import (
    Distribution,
    crps_of,
    draw,
    entry_levels,
    icdf_of,
    median_of,
    on_own_device,
)
from chainprob.constraints import Constraint, Interval
from chainprob.kernels import Shape


def _moment(name: str) -> Any:
    return property(lambda self: self._select(getattr(self.base, name)))


def _pointwise(name: str) -> Any:
    return lambda self, x: self._evaluate(name, x)


def indexable(part: chainer.Distribution) -> Distribution:
    """``part``, or for one of Chainer's a view that can be expanded and indexed."""
    return part if isinstance(part, Distribution) else BatchView(part, BatchView.whole(part))


def scores_its_draws(part: chainer.Distribution) -> bool:
    """Whether it has a ``sample_and_log_prob`` of its own, which a wrapper must not bypass."""
    default = Distribution.sample_and_log_prob
    return getattr(type(part), "sample_and_log_prob", default) is not default


class BatchView(Distribution):
    """The members of ``base`` at ``positions``, which index its flattened batch."""

    def __init__(self, base: chainer.Distribution, positions: ArrayLike) -> None:
        self.base, self.positions = base, np.array(positions)
        self.has_rsample = getattr(base, "has_rsample", None)

    @staticmethod
    def whole(base: chainer.Distribution) -> np.ndarray:
        return np.arange(math.prod(base.batch_shape)).reshape(base.batch_shape)

    batch_shape: Any = property(lambda self: self.positions.shape)
    event_shape: Any = property(lambda self: self.base.event_shape)
    params: Any = property(lambda self: self.base.params)
    support = property(lambda self: self.base.support)

    mean = _moment("mean")
    variance = _moment("variance")
    stddev = _moment("stddev")
    covariance = _moment("covariance")
    mode = _moment("mode")
    entropy = _moment("entropy")

    log_prob = _pointwise("log_prob")
    prob = _pointwise("prob")
    cdf = _pointwise("cdf")
    log_cdf = _pointwise("log_cdf")
    survival_function = _pointwise("survival_function")
    log_survival_function = _pointwise("log_survival_function")

    median: Any = property(lambda self: self._select(median_of(self.base)))

    def icdf(self, x: ArrayLike) -> Variable:
        event = self.event_shape
        q = self._read(entry_levels(x, event), "icdf")
        shape = _arrays.broadcast_shape("icdf", {"x": q.shape, "event shape": event})
        return self._evaluate("icdf", F.broadcast_to(q, shape), icdf_of, event)

    def crps(self, x: ArrayLike) -> Variable:
        return self._evaluate("crps", x, crps_of)

    @property
    def domain(self) -> Constraint:
        """The bounds of the support are selected along with the members."""
        domain = self.base.domain if isinstance(self.base, Distribution) else super().domain
        if type(domain) is not Interval:
            return domain
        low, high = (
            self._select(F.broadcast_to(bound, self.base.batch_shape))
            if getattr(bound, "ndim", 0)
            else bound
            for bound in (domain.low, domain.high)
        )
        return Interval(low, high, domain.closed, integer=domain.discrete)

    @property
    def _members(self) -> int:
        return math.prod(self.base.batch_shape)

    def _select(self, value: Variable) -> Variable:
        rest = value.shape[len(self.base.batch_shape) :]
        picked = F.reshape(value, (self._members, *rest))[self.positions.ravel()]
        return F.reshape(picked, self.batch_shape + rest)

    def _slots(self, positions: np.ndarray) -> tuple[np.ndarray, int]:
        """Give each use of a member a row of its own, in a table of (rows, members)."""
        flat = positions.ravel()
        order = np.argsort(flat, kind="stable")
        row = np.empty_like(flat)
        row[order] = np.arange(flat.size) - np.searchsorted(flat[order], flat[order])
        return row * self._members + flat, int(row.max(initial=0)) + 1

    def _pick(self, table: Variable, slots: np.ndarray, event: Shape) -> Variable:
        """Each member's own entries, from a table of (draws, rows, *base batch, *event)."""
        count, rows = table.shape[:2]
        picked = F.reshape(table, (count, rows * self._members, *event))[:, slots]
        return F.reshape(picked, (count, *self.batch_shape, *event))

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        slots, rows = self._slots(self.positions)
        return self._pick(draw(self.base, (n, rows), rng), slots, self.event_shape)

    def sample_and_log_prob(
        self, sample_shape: int | Shape = (), rng: Any = None
    ) -> tuple[Variable, Variable]:
        if not scores_its_draws(self.base):
            return super().sample_and_log_prob(sample_shape, rng)
        shape = _arrays.as_shape(sample_shape, "sample_shape")
        slots, rows = self._slots(self.positions)
        tables = self.base.sample_and_log_prob((math.prod(shape), rows), rng)
        x, log_prob = (
            F.reshape(self._pick(table, slots, event), shape + self.batch_shape + event)
            for table, event in zip(tables, (self.event_shape, ()), strict=True)
        )
        return x, log_prob

    def _read(self, x: ArrayLike, method: str) -> Variable:
        x = _arrays.read(x, f"{method}: x")
        if isinstance(x, _arrays.Literal):
            with on_own_device(self.base):
                like = draw(self.base, (), self.xp.random.default_rng(0)).array
            dtype = like.dtype if like.dtype.kind == "f" else x.array.dtype
            x = _arrays.as_float(x, dtype, _arrays.device_of(like))
        return x

    def _evaluate(self, method: str, x: ArrayLike, ask: Any = None, rest: Shape = ()) -> Variable:
        """``ask(base, x)``, or else the base's method, whose result ends in the axes ``rest``."""
        x, event = self._read(x, method), self.event_shape
        outer: Shape = x.shape[: x.ndim - len(event)]
        shape = _arrays.broadcast_shape(method, {"x": outer, "batch shape": self.batch_shape})
        slots, rows = self._slots(np.broadcast_to(self.positions, shape))
        # Cells that nobody asked for repeat the first point, and are dropped afterwards.
        sources = np.zeros(rows * self._members, np.intp)
        sources[slots] = np.broadcast_to(np.arange(math.prod(outer)).reshape(outer), shape).ravel()
        rows = rows if slots.size else 0
        table = F.reshape(x, (math.prod(outer), *event))[sources[: rows * self._members]]
        table = F.reshape(table, (rows, *self.base.batch_shape, *event))
        values = ask(self.base, table) if ask else getattr(self.base, method)(table)
        return F.reshape(F.reshape(values, (rows * self._members, *rest))[slots], shape + rest)

    def _strict(self) -> Any:
        base = self.base._strict() if isinstance(self.base, Distribution) else self.base
        return self if base is self.base else BatchView(base, self.positions)

    def _expanded(self, shape: Shape) -> Distribution:
        return BatchView(self.base, np.broadcast_to(self.positions, shape))

    def _indexed(self, index: tuple[Any, ...], shape: Shape) -> Distribution:
        return BatchView(self.base, self.positions[index])

    def __repr__(self) -> str:
        return f"<view of {self.base!r}, batch_shape={self.batch_shape}>"
