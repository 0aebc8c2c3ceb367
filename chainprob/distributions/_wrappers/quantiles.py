"""Quantiles by search, for distributions whose cdf has no inverse in closed form."""

from __future__ import annotations

from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob._arrays import quietly_on
from chainprob.distributions._domains import bounds_of, lattice_of, snapped
from chainprob.distributions._wrappers.intervals import (
    has_atoms,
    is_atomic,
    log_atom,
    number_beside,
    run_wide,
)
from chainprob.functions import choose
from chainprob.kernels import FLOAT64, INF, NAN, Expr, formula, frozen, ops

_TINY, _HUGE, _EPS = (float(getattr(np.finfo(FLOAT64), name)) for name in ("tiny", "max", "eps"))
_NEWTON_STEPS = 40
_GALLOPS = 6
_STEPS = _NEWTON_STEPS + 90  # bisection alone crosses all of float64 in fewer than 90


class Level(NamedTuple):
    """The log-probability that is to lie on each side of a quantile."""

    below: Variable
    above: Variable

    @classmethod
    def of(cls, q: Variable, slack: float = 0) -> Level:
        operands = q, number_beside(slack, q)
        return cls(run_wide(_log_level, *operands), run_wide(_log_complement, *operands))


@formula
def _log_level(q: Expr, slack: Expr) -> Expr:
    return ops.where(q <= 1, ops.log(q) - slack, NAN)


@formula
def _log_complement(q: Expr, slack: Expr) -> Expr:
    return ops.where(q == 1, -INF, ops.log1p(q * (slack - 1)))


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

    def __init__(self, d: Any, level: Level, xp: Any) -> None:
        self.d, self.xp, self.below, self.above = d, xp, level.below.array, level.above.array
        self.lower = self.below <= self.above
        self.zeros = xp.zeros(np.broadcast_shapes(self.below.shape, d.batch_shape), FLOAT64)

    def miss(self, x: Any) -> tuple[Any, Any]:
        """How far past the level ``x`` is, in the smaller tail's logarithm; and that logarithm."""
        xp = self.xp
        log_cdf, log_sf = (tail.array for tail in log_tails(self.d, Variable(xp.asarray(x))))
        miss = xp.where(self.lower, log_cdf - self.below, self.above - log_sf)
        return miss, xp.where(self.lower, log_cdf, log_sf)

    def ulp(self, x: Any) -> Any:
        return self.xp.where(abs(x) < INF, abs(x) * _EPS + _TINY, 0)

    def start(self, guess: Any, low: Any, high: Any) -> Any:
        middle = _midpoint(self.xp, low, high)
        return self.xp.where((guess > low) & (guess < high), guess, middle)

    def finish(self, x: Any, least: Any, most: Any, bad: Any) -> Any:
        where = self.xp.where
        x = where(self.below == -INF, least, where(self.above == -INF, most, x))
        return where(bad | (self.below != self.below), NAN, x)

    @property
    def settled(self) -> Any:
        return ~(self.below + self.above + self.zeros > -INF)

    def is_bad(self, x: Any) -> Any:
        """Bad parameters give NaN at any point."""
        log_cdf, _ = log_tails(self.d, Variable(self.xp.asarray(x)))
        return log_cdf.array != log_cdf.array

    def on_lattice(self, origin: Any, step: Any, least: Any, most: Any, guess: Any) -> Any:
        xp = self.xp
        first = -xp.floor(1e-3 - (least - origin) / step) + self.zeros
        last = xp.floor(1e-3 + (most - origin) / step) + self.zeros
        low, high, done = first - 1, last, self.settled
        guess = xp.minimum(xp.maximum((guess - origin) / step + 0.5, first), last - 1)
        k = xp.floor(self.start(guess, low, high))
        for count in range(_STEPS):
            k = xp.minimum(xp.maximum(k, low + 1), high - 1)
            done = done | ~((k > low) & (k < high))
            if cuda.to_cpu(done.all()):
                break
            miss, _ = self.miss(origin + xp.where(done, 0, k) * step)
            done = done | (miss != miss)
            low, high = xp.where(~done & (miss < 0), k, low), xp.where(~done & (miss >= 0), k, high)
            # A guess is seldom far off, so look beside it first.
            gallop = k + xp.where(miss < 0, 1, -1) * (2.0**count if count < _GALLOPS else NAN)
            k = xp.floor(self.start(gallop, low, high))
        return origin + step * self.finish(high, first, last, self.is_bad(origin + self.zeros))

    def on_line(self, least: Any, most: Any, guess: Any, eps: float) -> Any:
        xp, smooth = self.xp, not is_atomic(self.d)
        least, most = least + self.zeros, most + self.zeros
        low = least - self.ulp(least) if has_atoms(self.d) else least
        high, done, last_miss = most, self.settled, INF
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
            if smooth and count < _NEWTON_STEPS:
                newton = x - miss * xp.exp(log_tail - self.d.log_prob(x).array)
                # One more step squares the error.
                close = (abs(miss) < eps**0.5) | (abs(newton - x) <= self.ulp(x))
                close = close & ~done & (newton >= low) & (newton <= high)
                high, done = xp.where(close, newton, high), done | close
                newton = xp.where(abs(miss) < xp.minimum(0.7 * last_miss, 100), newton, NAN)
            x, last_miss = self.start(newton, low, high), abs(miss)
        return self.finish(xp.maximum(high, least), least, most, self.is_bad(self.zeros))


def log_tails(d: Any, x: Variable) -> tuple[Variable, Variable]:
    if hasattr(d, "_log_tails"):
        return d._log_tails(x)
    return d.log_cdf(x), d.log_survival_function(x)


def quantile(d: Any, level: Level, guess: Any = NAN) -> Variable:
    """The least value of ``d`` with ``level`` below it, in float64.

    Where ``d`` has a density, the result has exact derivatives up to the third. On a GPU each step
    of the search waits for the device.
    """
    domain = d.domain
    with chainer.no_backprop_mode(), quietly_on(level.below.array) as xp:
        search = _Search(d, level, xp)
        least, most = (bound + search.zeros for bound in bounds_of(domain))
        if (lattice := lattice_of(domain)) is not None:
            found = search.on_lattice(*lattice, least, most, guess)
        else:
            found = search.on_line(least, most, guess, float(np.finfo(d._dtype).eps))
        x = Variable(snapped(domain, xp.asarray(found)), requires_grad=False)
    if is_atomic(d) or not chainer.config.enable_backprop:
        return x
    for _ in range(2):  # each step doubles the number of terms of the Taylor series that are right
        log_density = d.log_prob(x)
        if has_atoms(d):
            with quietly_on(x.array) as xp:
                on_atom = xp.asarray(log_atom(d, x).array > -INF)
            log_density = choose(on_atom, number_beside(-INF, x), log_density, FLOAT64)
        x = run_wide(_quantile_step, x, *log_tails(d, x), log_density, *level)
        if not x.requires_grad:
            break
    return x


def level_of(d: Any, q: Variable) -> Level:
    """For counts, a level that was rounded from an exact value of the cdf counts as reached."""
    return Level.of(q, float(np.finfo(d._dtype).eps) + 1e-14 if is_atomic(d) else 0)
