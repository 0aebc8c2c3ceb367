"""Formulas for a number in an interval, given by its free coordinate ``u``.

That is the logit between two bounds, the log distance above one, minus the log distance below one,
and the number itself on the whole line.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from chainprob.kernels import INF, Expr, Formula, formula, ops, tanh
from chainprob.transforms._supports import open_range


@formula
def positive_exp(x: Expr) -> Expr:
    return open_range(ops.exp(x), x, 0, INF)


positive_exp.partials(positive_exp)


@formula
def log_sigmoid_slope(x: Expr) -> Expr:
    return -abs(x) - 2 * ops.softplus(-abs(x))


log_sigmoid_slope.partials(lambda x: -tanh(0.5 * x))


def by_bounds(low: Expr, high: Expr, both: Any, above: Any, below: Any, neither: Any) -> Expr:
    return ops.where(
        low > -INF, ops.where(high < INF, both, above), ops.where(high < INF, below, neither)
    )


@formula
def into_interval(x: Expr, low: Expr, high: Expr) -> Expr:
    part = (high - low) * ops.sigmoid(-abs(x))
    between = ops.where(x < 0, low + part, high - part)
    y = by_bounds(low, high, between, low + ops.exp(x), high - ops.exp(-x), x)
    return open_range(y, x, low, high)


@into_interval.partials
def _(x: Expr, low: Expr, high: Expr) -> tuple[Any, ...]:
    by_low = by_bounds(low, high, ops.sigmoid(-x), 1, 0, 0)
    by_high = by_bounds(low, high, ops.sigmoid(x), 0, 1, 0)
    return positive_exp(into_interval_log_det(x, low, high)), by_low, by_high


@formula
def into_interval_inverse(y: Expr, low: Expr, high: Expr) -> Expr:
    between = ops.log_ratio(y - low, high - y)
    return by_bounds(low, high, between, ops.log(y - low), -ops.log(high - y), y)


@formula
def into_interval_log_det(x: Expr, low: Expr, high: Expr) -> Expr:
    return by_bounds(low, high, ops.log(high - low) + log_sigmoid_slope(x), x, -x, 0)


@formula
def _log_gap(shift: Expr, sign: Expr, log_size: Expr) -> Expr:
    """``log(shift + sign * exp(log_size))``, and ``-inf`` unless that sum is positive."""
    other = ops.log(abs(shift))
    larger, smaller = ops.maximum(other, log_size), ops.minimum(other, log_size)
    adds, ratio = (sign > 0) & (shift >= 0), smaller - larger
    total = larger + ops.where(adds, ops.softplus(ratio), ops.log1mexp(ratio))
    exceeds = ((sign > 0) & (log_size > other)) | ((shift > 0) & (other > log_size))
    careful = ops.where((adds & (larger != -INF)) | exceeds | ops.isnan(larger), total, -INF)
    offset = sign * ops.exp(log_size)
    gap = shift + offset
    is_plain = (gap > abs(shift) / 32) & (gap > 1e-30) & (gap < 1e30)
    return ops.rarely(~is_plain, careful, ops.log(gap) + (offset - (gap - shift)) / gap)


@_log_gap.partials
def _(shift: Expr, sign: Expr, log_size: Expr) -> tuple[Any, ...]:
    gap = _log_gap(shift, sign, log_size)
    slopes = ops.exp(-gap), 0, sign * ops.exp(log_size - gap)
    return tuple(ops.where(gap == -INF, 0, slope) for slope in slopes)


class Offset(NamedTuple):
    """A number as ``anchor + sign * exp(log_size)``, where the anchor is its nearer bound."""

    anchor: Expr
    sign: Expr
    log_size: Expr

    @classmethod
    def of(cls, u: Expr, low: Expr, high: Expr) -> Offset:
        log_part = ops.log(high - low) - ops.softplus(ops.where(u < 0, -u, u))
        return cls(
            by_bounds(low, high, ops.where(u < 0, low, high), low, high, u),
            by_bounds(low, high, ops.where(u < 0, 1, -1), 1, -1, 1),
            by_bounds(low, high, log_part, u, -u, -INF),
        )

    def minus(self, x: Any) -> Expr:
        return (self.anchor - x) + self.sign * ops.exp(self.log_size)

    def free(self, low: Expr, high: Expr) -> Expr:
        """The free coordinate in another interval, which is infinite outside it."""
        above = _log_gap(self.anchor - low, self.sign, self.log_size)
        below = _log_gap(high - self.anchor, -self.sign, self.log_size)
        return by_bounds(low, high, above - below, above, -below, self.minus(0))


@formula
def pinned(exact: Expr, computed: Expr) -> Expr:
    """The value of ``exact``, with the derivatives of ``computed``."""
    return exact


pinned.partials(lambda exact, computed: (0, 1))


def _unless_same(general: Formula, same: Any, slope: float) -> Formula:
    """``general``, with a shortcut for two equal intervals that keeps the slopes by the bounds."""

    def differ(u: Expr, low: Expr, high: Expr, new_low: Expr, new_high: Expr) -> Expr:
        return (low != new_low) | (high != new_high)

    def slopes(*args: Expr) -> list[Any]:
        by_u, *by_bound = (general.slope(i, args) for i in range(len(args)))
        return [pinned(ops.rarely(differ(*args), by_u, slope), by_u), *by_bound]

    quick = Formula(
        lambda *args: ops.rarely(differ(*args), general(*args), same(args[0])),
        name=general.name.lstrip("_"),
        arguments=general.arguments,
    )
    quick.partials(slopes)
    return quick


@formula
def _moved(u: Expr, low: Expr, high: Expr, new_low: Expr, new_high: Expr) -> Expr:
    return Offset.of(u, low, high).free(new_low, new_high)


@formula
def _moved_log_det(u: Expr, low: Expr, high: Expr, new_low: Expr, new_high: Expr) -> Expr:
    new = _moved(u, low, high, new_low, new_high)
    log_det = into_interval_log_det(u, low, high) - into_interval_log_det(new, new_low, new_high)
    return ops.where(ops.isinf(new), 0, log_det)


moved = _unless_same(_moved, lambda u: u, 1)
"""The free coordinate of the same number in another interval."""
moved_log_det = _unless_same(_moved_log_det, lambda u: 0, 0)
