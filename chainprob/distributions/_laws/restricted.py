"""A law conditioned on an interval."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob._arrays import surely
from chainprob.distributions._laws.law import (
    Context,
    Cut,
    Integrand,
    Law,
    Level,
    Score,
    log_add,
    once,
)
from chainprob.kernels import INF, NAN, Expr, cast, formula, in_float64, ops


@formula
def _possible(log_mass: Expr) -> Expr:
    return ops.where(log_mass > -INF, log_mass, NAN)


@formula
def _log_share(log_part: Expr, log_mass: Expr) -> Expr:
    return ops.where((log_part == -INF) & (log_mass == log_mass), -INF, log_part - log_mass)


@formula
def _truncated_log_prob(log_prob: Expr, log_mass: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    outside = ((x < low) | (x > high) | (log_prob == -INF)) & (log_mass == log_mass)
    return ops.where(outside, -INF, in_float64(log_prob) - log_mass)


@formula
def _base_level(share: Expr, log_outside: Expr, log_mass: Expr) -> Expr:
    return log_add(log_outside, share + log_mass)


@formula
def _quantile_guess(
    by_base: Expr,
    log_mass: Expr,
    below: Expr,
    above: Expr,
    low: Expr,
    high: Expr,
    at_low: Expr,
    at_high: Expr,
) -> Expr:
    """Where the base is no guide, supposes that the density falls exponentially from a bound."""
    from_low = low - above * ops.exp(log_mass - at_low)
    from_high = high + below * ops.exp(log_mass - at_high)
    guess = ops.where(at_low > at_high, from_low, from_high)
    guess = ops.where((guess >= low) & (guess <= high), guess, low + ops.exp(below) * (high - low))
    guess = ops.where((by_base > low) & (by_base < high), by_base, guess)
    guess = ops.where((below < -16) & (abs(at_low) < INF), from_low, guess)
    return ops.where((above < -16) & (abs(at_high) < INF), from_high, guess)


class Restricted(Law):
    """``base``, which computes in float64, given that it lies from ``low`` up to ``high``."""

    def __init__(
        self, part: Any, context: Context, base: Law, low: Cut | None, high: Cut | None
    ) -> None:
        if isinstance(base, Restricted):
            low, high, base = *base.inner(low, high), base.base
        super().__init__(part, context, base)
        self.low, self.high, self.turn = low, high, None
        self.bounds = (
            self.variable(-INF) if low is None else low.x,
            self.variable(INF) if high is None else high.x,
        )

    @once
    def log_mass_or_never(self) -> Variable:
        return self.base.between(self.low, self.high)

    @once
    def log_mass(self) -> Variable:
        return self.run(_possible, self.log_mass_or_never())

    @once
    def _inside(self, cut: Cut) -> Cut:
        return self.clipped(self.snapped_cut(cut), self.low, self.high)

    def inner(self, a: Cut | None, b: Cut | None) -> tuple[Cut | None, Cut | None]:
        return self.low if a is None else self._inside(a), self.high if b is None else self._inside(
            b
        )

    def between(self, a: Cut | None, b: Cut | None) -> Variable:
        return self.run(_log_share, self.base.between(*self.inner(a, b)), self.log_mass())

    def score(self, x: Variable) -> Score:
        x, (low, high) = self.snapped(x), self.bounds
        if self.has_density:  # rounding must not push a number off an end
            at, (least, most), coarse = self.array(x), self.ends(), self.context.coarse
            nearest = self.xp.asarray(self.xp.minimum(self.xp.maximum(at, least), most))
            if not surely(nearest == at):
                # Plain numbers are exact, so beside them only the data can have been rounded.
                is_plain = getattr(self.part, "_is_plain", False)
                is_close = cast(nearest, coarse) == (at if is_plain else cast(at, coarse))
                x = self.moved(x, self.xp.where(is_close, nearest, NAN))
        value, is_mass = self.base.score(x)
        operands = value, self.log_mass(), x.array, low, high
        return Score(self.run(_truncated_log_prob, *operands, dtype=self.context.dtype), is_mass)

    @once
    def ends(self) -> tuple[Any, Any]:
        xp, (least, most), (low, high) = self.xp, self.base.ends(), map(self.array, self.bounds)
        if not self.has_density:
            first, last = self.locate(low), self.locate(high)
            low = xp.where((first.atom == low) | (low == -INF), low, first.above)
            high = xp.where((last.atom == high) | (high == INF), high, last.below)
        return xp.maximum(low, least), xp.minimum(high, most)

    def breaks(self) -> list[Variable]:
        return [*self.base.breaks(), *self.bounds]

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        return self.base.expect(self.divided(integrand, self.log_mass()), *self.inner(a, b))

    def moment(self, name: str) -> Variable:
        return self.numerical(name)

    def outside(self) -> list[Any]:
        """The base's log mass below the interval, and above it."""
        below = -INF if self.low is None else self.base.between(None, self.low)
        return [below, -INF if self.high is None else self.base.between(self.high, None)]

    def guess(self, level: Level) -> Any:
        xp, log_mass = self.xp, self.log_mass()
        sides = zip(level, self.outside(), strict=True)
        inner = Level(*(self.run(_base_level, *side, log_mass) for side in sides))
        is_resolved = (inner.below.array > -700) & (inner.above.array > -30)
        by_base = xp.where(is_resolved, self.base.guess(inner), NAN)
        if not self.has_density:
            low, high = self.ends()
            return xp.where(is_resolved, by_base, xp.where(inner.below.array > -1, low, high))
        heights = (self.base.score(bound).value for bound in self.bounds)
        return self.run(_quantile_guess, by_base, log_mass, *level, *self.bounds, *heights).array
