"""The law of a weighted sample of scalars."""

from __future__ import annotations

import functools
import math
from typing import Any

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob._arrays import surely
from chainprob.distributions._laws.law import (
    Context,
    Cut,
    Integrand,
    Law,
    Nearby,
    Score,
    once,
    weighted_by,
)
from chainprob.distributions._ranks import count_leading, order_by, picked, reordered
from chainprob.functions import add, as_dtype, logsumexp_last, subtract, sum_last
from chainprob.functions import algebra as la
from chainprob.kernels import FLOAT64, INF, NAN, Expr, formula, ops
from chainprob.transforms import padded, running_sum


@formula
def _log_share(count: Expr, size: Expr) -> Expr:
    return ops.where(count > 0, ops.log(count / size), -INF)


@formula
def _block(start: Expr, stop: Expr, width: Expr, offset: Expr, is_last: Expr) -> Expr:
    """The block of this width, if any, that a range's cover has at one end. Block 0 is empty."""
    low, high = -ops.floor(-start / width), ops.floor(stop / width)
    end = ops.where(is_last != 0, high, low)
    return ops.where((low < high) & (end != 2 * ops.floor(0.5 * end)), offset + end - is_last, 0)


@formula
def gated(value: Expr, gate: Expr) -> Expr:
    return ops.where((value == -INF) & (gate == 1), -INF, value * gate)


@formula
def _flat_in_values(log_mass: Expr, value: Expr) -> Expr:
    """Wherever a mass has a gradient by the values, it is 0."""
    return log_mass


@formula
def _squared_area(height: Expr, start: Expr, stop: Expr) -> Expr:
    return ops.weighted(height * height, stop - start)


@formula
def _sampled_crps(
    x: Expr, left: Expr, cdf: Expr, below: Expr, right: Expr, survival: Expr, above: Expr
) -> Expr:
    value = below + _squared_area(cdf, left, x) + _squared_area(survival, x, right) + above
    return ops.where(ops.isinf(x), INF, value)


class Sampled(Law):
    """One sort, and a bisection for each point. A mass is a sum, never a difference of tails."""

    has_atoms, has_density, is_exact = True, False, False

    def __init__(self, part: Any, context: Context) -> None:
        super().__init__(part._widened() if context.dtype == FLOAT64 else part, context)
        self.dtype = FLOAT64 if part._is_plain else part._dtype
        self.size = part._size

    @once
    def _sorted(self) -> tuple[Variable, Variable | None, Any]:
        """The values in order, their log-probabilities unless all are equal, and the gate."""
        values, log_p, gate = self.part._checked()
        order = order_by(values.array)
        return reordered(values, order), None if log_p is None else reordered(log_p, order), gate

    def _gated(self, value: Variable, *points: Any) -> Variable:
        """NaN for a bad member, and at a point that is NaN."""
        gate = self._sorted()[2]
        for x in points:
            gate = self.xp.where(x == x, gate, NAN)
        return self.run(gated, value, self.xp.asarray(gate))

    def _count(self, x: Any, after: Any = True) -> Any:
        """The number of values below a cut."""
        return count_leading(self._sorted()[0].array, lambda v: (v < x) | ((v == x) & after))

    def _at(self, index: Any, table: Any = None) -> Any:
        """The value at a place in the order, or at the nearest end."""
        inside = self.xp.minimum(self.xp.maximum(index, 0), self.size - 1)
        return picked(self._sorted()[0] if table is None else table, inside)

    @once
    def _blocks(self) -> tuple[Variable, list[Any]]:
        """The log masses of aligned blocks of 1, 2, 4, ... values, and how to find them."""
        level: Any = self._sorted()[1]
        batch, depth = level.shape[:-1], (self.size - 1).bit_length() + 1

        def nothing(count: int) -> Variable:
            return self.variable(self.xp.full((*batch, count), -INF))

        width = 1 << (depth - 1)
        levels = [F.concat([level, nothing(width - self.size)], -1) if width > self.size else level]
        while width := width // 2:
            levels.append(logsumexp_last(la.reshape(levels[-1], (*batch, width, 2))))
        slot = self.xp.arange(2 * depth, dtype=FLOAT64)
        widths = self.xp.floor(self.xp.exp(self.xp.floor(slot / 2) * math.log(2)) + 0.5)
        offsets = 1 + (1 << depth) * (1 - 1 / widths)
        return F.concat([nothing(1), *levels], -1), [
            widths,
            offsets,
            slot - 2 * self.xp.floor(slot / 2),
        ]

    def _log_mass(self, start: Any, stop: Any) -> Variable:
        """That of the values from one place in the order up to another."""
        log_p = self._sorted()[1]
        if log_p is None:
            return self.run(_log_share, self.xp.asarray(stop - start), float(self.size))
        if surely(stop - start <= 1):
            return self.either(self.xp.asarray(stop > start), self._at(start, log_p), -INF)
        blocks, layout = self._blocks()
        index = self.run(_block, start[..., None], stop[..., None], *layout).array
        return logsumexp_last(reordered(blocks, index.astype(np.int64)))

    def score(self, x: Variable) -> Score:
        at = self.array(self.snapped(self.variable(x.array)))
        log_mass = self._gated(self._log_mass(self._count(at, False), self._count(at)), at)
        return Score(self.run(_flat_in_values, log_mass, self._sorted()[0][..., 0]), True)

    def between(self, a: Cut | None, b: Cut | None) -> Variable:
        counts, points = [], []
        for cut, end in (a, 0), (b, self.size):
            if cut is None:
                counts.append(self.xp.full((), end, np.int64))
            else:
                points.append(self.array(self.snapped_cut(cut).x))
                counts.append(self._count(points[-1], cut.after))
        return self._gated(self._log_mass(*counts), *points)

    def _possible(self) -> tuple[Any, Any]:
        """The first and the last place in the order that has any mass."""
        if (log_p := self._sorted()[1]) is None:
            return self.xp.zeros((), np.int64), self.xp.full((), self.size - 1, np.int64)
        possible = self.xp.where(log_p.array > -INF, 1.0, 0.0)
        return possible.argmax(-1), self.size - 1 - possible[..., ::-1].argmax(-1)

    def ends(self) -> tuple[Any, Any]:
        low, high = (self._gated(self._at(place)).array for place in self._possible())
        return low, high

    def locate(self, x: Any) -> Nearby:
        where, values, count = self.xp.where, self._sorted()[0].array, self._count(x)
        below = where(count > 0, self._at(count - 1, values), -INF)
        above = where(count < self.size, self._at(count, values), INF)
        atom = where(self.stands_for(x, above, self.dtype), above, NAN)
        atom = where(self.stands_for(x, below, self.dtype), below, atom)
        return Nearby(below, above, where(abs(atom) < INF, atom, NAN))

    def tracked(self, atom: Any) -> Variable:
        return self._at(self._count(atom) - 1)

    def _weights(self) -> Variable:
        """Up to a factor. Equal ones are 1, so that their sums are exact."""
        if (log_p := self._sorted()[1]) is None:
            return self.variable(self.xp.ones(self.size))
        return self.run(ops.exp, self.run(subtract, log_p, log_p.array.max(-1, keepdims=True)))

    def inverse(self, q: Variable) -> Variable:
        xp, level, reached = self.xp, self.array(q), self._weights().array.cumsum(axis=-1)
        # A level that was rounded from an exact value of the cdf counts as reached.
        coarse = min(self.context.coarse, q.dtype) if q.dtype.kind == "f" else FLOAT64
        target = level * (1 - (0.5 * float(np.finfo(coarse).eps) + 1e-14)) * reached[..., -1]
        first, last = self._possible()
        place = xp.maximum(count_leading(reached, lambda total: total < target), first)
        place = xp.where(level == 1, last, xp.minimum(place, last))
        return self._gated(self._at(place), xp.where((level >= 0) & (level <= 1), 0, NAN))

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        values, log_p, _ = self._sorted()

        def in_front(rows: Variable) -> Variable:
            lined_up = la.reshape(rows, (1,) * (len(integrand.shape) + 1 - rows.ndim) + rows.shape)
            return F.moveaxis(lined_up, -1, 0)

        points = as_dtype(in_front(values), FLOAT64, (self.size, *integrand.shape))
        log_mass: Any = -math.log(self.size) if log_p is None else in_front(log_p)
        if a is not None or b is not None:
            cuts = (cut and self.snapped_cut(cut) for cut in (a, b))
            log_mass = self.either(self.is_between(points.array, *cuts), log_mass, -INF)
        log_mass = self.run(add, log_mass, integrand.log_scale)
        terms = self.run(weighted_by, integrand.function(points), log_mass)
        return self._gated(sum_last(F.moveaxis(terms, 0, -1), 1))

    def crps(self, x: Variable) -> Variable:
        """The areas under the squared cdf up to ``x``, and the squared survival beyond it."""
        values, log_p, _ = self._sorted()
        p = (
            self.variable(self.xp.full(self.size, 1 / self.size))
            if log_p is None
            else self.run(ops.exp, log_p)
        )
        # Entry k of each table is for a point with k values at or below it.
        cdf = running_sum(padded(p))
        survival = running_sum(padded(p, at_start=True), backwards=True)
        inner = functools.partial(la.take, indices=slice(1, -1), axis=-1)
        gaps = la.take(values, slice(None, -1), -1), la.take(values, slice(1, None), -1)
        areas = [
            padded(self.run(_squared_area, inner(h), *gaps), at_start=True) for h in (cdf, survival)
        ]
        below = running_sum(padded(areas[0]))
        above = running_sum(padded(areas[1]), backwards=True)
        count = self._count(self.array(x))
        left = self._at(count - 1), picked(cdf, count), picked(below, count)
        right = self._at(count), picked(survival, count), picked(above, count)
        return self._gated(self.run(_sampled_crps, x, *left, *right), x.array)
