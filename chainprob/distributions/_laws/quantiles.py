"""Quantiles by search, for distributions whose cdf has no inverse in closed form."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob._tracing import searches
from chainprob.distributions._laws.law import Cut, Law, Level
from chainprob.kernels import FLOAT64, INF, NAN, Expr, formula, frozen, ops

_TINY, _HUGE, _EPS = (float(getattr(np.finfo(FLOAT64), name)) for name in ("tiny", "max", "eps"))
_NEWTON_STEPS = 40
_GALLOPS = 6
_STEPS = _NEWTON_STEPS + 90  # bisection alone crosses all of float64 in fewer than 90


@formula
def _log_level(q: Expr, slack: Expr) -> Expr:
    return ops.where(q <= 1, ops.log(q) - slack, NAN)


@formula
def _log_complement(q: Expr, slack: Expr) -> Expr:
    return ops.where(q == 1, -INF, ops.log1p(q * (slack - 1)))


def level_of(law: Law, q: Any, slack: float = 0) -> Level:
    return Level(law.run(_log_level, q, slack), law.run(_log_complement, q, slack))


@formula
def _quantile_step(
    x: Expr, log_cdf: Expr, log_sf: Expr, log_density: Expr, below: Expr, above: Expr
) -> Expr:
    """A Newton step that leaves ``x`` where it is, and corrects its derivatives."""
    lower = below <= above
    miss = ops.where(lower, log_cdf - below, above - log_sf)
    reach = ops.exp(ops.where(lower, log_cdf, log_sf) - log_density)
    return ops.where((abs(miss) < INF) & (reach < INF), x - (miss - frozen(miss)) * reach, x)


def _midpoint(xp: Any, low: Any, high: Any) -> Any:
    """Bisects the exponent first, so that any bracket closes in some dozens of steps."""
    near, far = xp.minimum(abs(low), abs(high)), xp.maximum(abs(low), abs(high))
    outward = xp.minimum(xp.maximum(xp.maximum(2 * near, near * near), 1), _HUGE)
    inward = xp.where(far > 4, xp.sqrt(far), xp.maximum(xp.minimum(far / 2, far * far), _TINY))
    between = xp.where(far > 4 * near, xp.sqrt(near) * xp.sqrt(far), near + (far - near) / 2)
    size = xp.where(far == INF, outward, xp.where(near == 0, inward, between))
    return xp.where(low >= 0, size, xp.where(high <= 0, -size, 0))


class _Search:
    """Closes a bracket whose upper end reaches the level, and whose lower end does not."""

    def __init__(self, law: Law, level: Level) -> None:
        self.law, self.xp = law, law.xp
        self.below, self.above = level.below.array, level.above.array
        self.lower = self.below <= self.above

    def miss(self, x: Any, after: bool = True) -> tuple[Any, Any]:
        """How far past the level ``x`` is, in the smaller tail's logarithm; and that logarithm."""
        where, tails = self.xp.where, self.law.tails(Cut(self.law.variable(x), after))
        log_cdf, log_sf = (self.law.array(tail) for tail in tails)
        miss = where(self.lower, log_cdf - self.below, self.above - log_sf)
        return miss, where(self.lower, log_cdf, log_sf)

    def ulp(self, x: Any) -> Any:
        return self.xp.where(abs(x) < INF, abs(x) * _EPS + _TINY, 0)

    def start(self, guess: Any, low: Any, high: Any) -> Any:
        middle = _midpoint(self.xp, low, high)
        return self.xp.where((guess > low) & (guess < high), guess, middle)

    def among_atoms(self, least: Any, high: Any, guess: Any, done: Any) -> tuple[Any, Any]:
        """Narrow the bracket until no atom lies inside it."""
        xp, low = self.xp, least - self.ulp(least)
        x = self.start(xp.minimum(xp.maximum(guess, least), high - self.ulp(high)), low, high)
        stuck = xp.zeros_like(done)
        for count in range(2 * _STEPS):
            below, above, atom = self.law.locate(x)
            probe = xp.where((below > low) & (below < high), below, above)
            probe = xp.where((atom > low) & (atom < high), atom, probe)
            inside = (probe > low) & (probe < high)
            # Within rounding of an end, the atoms around x may be those outside that end.
            done, stuck = done | ((below <= low) & (above >= high)) | (stuck & ~inside), ~inside
            if cuda.to_cpu(done.all()):
                break
            miss = xp.where(inside & ~done, self.miss(xp.where(inside, probe, 0))[0], NAN)
            low, high = xp.where(miss < 0, probe, low), xp.where(miss >= 0, probe, high)
            # A guess is seldom far off, so look beside it first.
            stride = (above - below) * (2.0**count - 0.5 if count < _GALLOPS else NAN)
            x = xp.where(
                miss == miss, probe + xp.where(miss < 0, stride, -stride), (low + high) / 2
            )
            x = self.start(x, low, high)
        return xp.maximum(low, least), high

    def on_line(self, low: Any, high: Any, guess: Any, done: Any) -> Any:
        xp, last_miss = self.xp, INF
        guess = xp.minimum(xp.maximum(guess, low + self.ulp(low)), high - self.ulp(high))
        x = self.start(guess, low, high)
        for count in range(_STEPS):
            done = done | ~((x > low) & (x < high))
            if cuda.to_cpu(done.all()):
                break
            x = xp.where(done, 0, x)
            miss, log_tail = self.miss(x)
            done = done | (miss != miss)
            low, high = xp.where(~done & (miss < 0), x, low), xp.where(~done & (miss >= 0), x, high)
            newton = NAN
            if count < _NEWTON_STEPS:
                log_density, is_mass = self.law.score(self.law.variable(x))
                newton = x - miss * xp.exp(log_tail - log_density.array)
                # One more step squares the error.
                close = (abs(miss) < self.law.eps**0.5) | (abs(newton - x) <= self.ulp(x))
                close = close & ~(done | is_mass) & (newton >= low) & (newton <= high)
                high, done = xp.where(close, newton, high), done | close
                newton = xp.where(abs(miss) < xp.minimum(0.7 * last_miss, 100), newton, NAN)
            x, last_miss = self.start(newton, low, high), abs(miss)
        return high


def quantile(law: Law, q: Any, slack: float = 0) -> Variable:
    """The least value whose cdf reaches ``q``, or for an atom comes within ``slack`` of it.

    Where there is a density, the result has exact derivatives up to the third. On a GPU each step
    of the search waits for the device.
    """
    searches()
    xp, level = law.xp, level_of(law, q)
    with chainer.no_backprop_mode():
        search, guess = _Search(law, level), law.guess(level)
        zeros = xp.zeros(np.broadcast_shapes(level.below.shape, law.shape), FLOAT64)
        low, high = least, most = [end + zeros for end in law.ends()]
        # Bad parameters give NaN at any point.
        bad = xp.isnan(law.between(None, Cut(law.variable(0))).array + search.below + zeros)
        done = bad | (search.below + search.above == -INF)
        if law.has_atoms:
            lenient = _Search(law, level_of(law, q, slack))
            low, high = lenient.among_atoms(low, high, guess, done)
        if law.has_atoms and law.has_density:
            done = done | (search.miss(high, after=False)[0] < 0)
        if law.has_density:
            high = search.on_line(low, high, guess, done)
        found = xp.where(search.below == -INF, least, xp.where(search.above == -INF, most, high))
        x = law.variable(xp.where(bad, NAN, found))
    if not chainer.config.enable_backprop:
        return x
    atom = law.locate(x.array).atom
    for _ in range(
        2 * law.has_density
    ):  # each doubles the terms of the Taylor series that are right
        log_density, is_mass = law.score(x)
        if law.has_atoms:
            log_density = law.either(is_mass, -INF, log_density)
        x = law.run(_quantile_step, x, *law.tails(Cut(x)), log_density, *level)
        if not x.requires_grad:
            break
    if law.has_atoms:
        on_atom = (atom == atom) & (law.has_density is False or is_mass)
        x = law.either(on_atom, law.moved(law.tracked(xp.where(on_atom, atom, 0)), x.array), x)
    return x


def icdf(law: Law, q: Variable) -> Variable:
    """A level that was rounded from an exact value of the cdf counts as reached."""
    x = law.inverse(q)
    return quantile(law, q, float(np.finfo(law.context.coarse).eps) + 1e-14) if x is None else x
