"""The laws of distributions that are not built from others."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import surely
from chainprob.distributions._domains import bounds_of
from chainprob.distributions._foreign import adopted
from chainprob.distributions._laws.integrals import integral, series
from chainprob.distributions._laws.law import Context, Cut, Integrand, Law, Nearby, Score, once
from chainprob.distributions.delta import Delta
from chainprob.functions import logsumexp_last
from chainprob.kernels import FLOAT64, INF, NAN, Expr, cast, formula, ops

_GAUSS_NODES = (0.5 - math.sqrt(0.15), 0.5, 0.5 + math.sqrt(0.15))
_MOST_COUNTS, _COUNTS_ON_A_GPU = 256, 2


def law_of(part: Any, context: Context) -> Law:
    """The law of any distribution of scalars."""
    while getattr(part, "reinterpreted_batch_ndims", None) == 0:
        part = part.distribution
    if hasattr(part, "_law"):
        law = part._law(context)
        # A subclass's own methods are followed, unless they could not tell a mass from a density.
        if (law.has_atoms and law.has_density) or not _is_overridden(type(part)):
            return law
    part = adopted(part)._strict()
    domain = part.domain
    if isinstance(part, Delta):
        return _Point(part, context, domain)
    if not domain.discrete:
        return Density(part, context, domain)
    return (Integers if type(domain) is constraints.Interval else _Atoms)(part, context, domain)


def _is_overridden(cls: type) -> bool:
    methods = (getattr(cls, name) for name in ("log_prob", "cdf", "log_cdf"))
    return not all(method.__module__.startswith("chainprob.") for method in methods)


def _smaller_tails(below_a: Expr, above_a: Expr, below_b: Expr, above_b: Expr) -> tuple[Expr, Expr]:
    """The smaller tail that covers the interval, and what is left of it without the interval."""
    lower = below_b < above_a
    return ops.where(lower, below_b, above_a), ops.where(lower, below_a, above_b)


@formula
def _log_difference(
    a: Expr, b: Expr, below_a: Expr, above_a: Expr, below_b: Expr, above_b: Expr
) -> Expr:
    whole, rest = _smaller_tails(below_a, above_a, below_b, above_b)
    value = ops.where(rest == -INF, whole, whole + ops.log1mexp(rest - whole))
    value = ops.where((a >= b) | (rest >= whole), -INF, value)
    return ops.where(ops.isnan(below_a + below_b), NAN, value)


@formula
def _rounding_error(
    a: Expr, b: Expr, below_a: Expr, above_a: Expr, below_b: Expr, above_b: Expr, eps: Expr
) -> Expr:
    """A generous bound on the difference's relative error, or 0 where it hardly cancels."""
    whole, rest = _smaller_tails(below_a, above_a, below_b, above_b)
    gap = ops.maximum(whole - rest, 0)
    cancels = (gap < ops.power(eps, 0.2)) & (a < b) & (b - a < INF)
    return ops.where(cancels, 100 * eps * (1 - whole) / gap, 0)


@formula
def _part_way(a: Expr, b: Expr, share: Expr) -> Expr:
    return ops.where(abs(b - a) < INF, a + share * (b - a), 0)


@formula
def _log_by_quadrature(
    a: Expr, b: Expr, left: Expr, middle: Expr, right: Expr, difference: Expr, error: Expr
) -> Expr:
    """The three-point Gauss rule, from the log density at its nodes."""
    average = 8 / 18 + 5 / 18 * (ops.exp(left - middle) + ops.exp(right - middle))
    value = middle + ops.log(average) + ops.log(b - a)
    is_lost, is_gentle = error >= 1, abs(left - middle) + abs(right - middle) < 4
    # Where the two disagree by more than rounding explains, the density is not smooth.
    agrees = (error > 0) & ((abs(value - difference) <= error) | is_lost) & (abs(value) < INF)
    return ops.where(agrees, ops.where(is_lost & ~is_gentle, NAN, value), difference)


class _Leaf(Law):
    """Asks a distribution's public methods."""

    moves_together = True

    def __init__(self, part: Any, context: Context, domain: constraints.Constraint) -> None:
        super().__init__(part._widened() if context.dtype == FLOAT64 else part, context)
        self.domain = domain
        held = getattr(self.part, "_parameters", None)
        self.eps = float(np.finfo(context.coarse if held is None else held.dtype).eps)

    def score(self, x: Variable) -> Score:
        return Score(self.part.log_prob(x), self.has_atoms)

    def ends(self) -> tuple[Any, Any]:
        low, high = map(self.array, bounds_of(self.part.domain))
        return low, high

    def tracked(self, atom: Any) -> Variable:
        return self.variable(atom)

    def breaks(self) -> list[Variable]:
        return list(map(self.variable, bounds_of(self.part.domain)))

    def inverse(self, q: Variable) -> Variable | None:
        try:
            return self.part.icdf(q)
        except NotImplementedError:
            return None

    def _last_value(self, cut: Cut) -> Variable:
        """Where the distribution's own cdf is the mass below the cut."""
        return cut.x

    @once
    def _tail(self, cut: Cut, method: str) -> Variable:
        return getattr(self.part, method)(self._last_value(cut))

    def between(self, a: Cut | None, b: Cut | None) -> Variable:
        if a is None:
            return self._tail(b or Cut(self.variable(INF)), "log_cdf")
        if b is None:
            return self._tail(a, "log_survival_function")
        ends, tails = (self._last_value(a), self._last_value(b)), (*self.tails(a), *self.tails(b))
        difference = self.run(_log_difference, *ends, *tails)
        with chainer.no_backprop_mode():
            eps = float(np.finfo(tails[0].dtype).eps)
            error = self.run(_rounding_error, *ends, *tails, eps).array
        return difference if surely(error == 0) else self._refined(*ends, difference, error)

    def _refined(self, a: Variable, b: Variable, difference: Variable, error: Any) -> Variable:
        """The mass by another route, where the difference of the tails has an ``error``."""
        return difference


class Density(_Leaf):
    def __init__(self, part: Any, context: Context, domain: constraints.Constraint) -> None:
        super().__init__(part, context, domain)
        if part.is_circular:
            with chainer.no_backprop_mode():
                mean = self.array(part.mean)
            self.turn = mean - math.pi, mean + math.pi

    def ends(self) -> tuple[Any, Any]:
        return self.turn or super().ends()

    def locate(self, x: Any) -> Nearby:
        return Nearby(*map(self.array, (-INF, INF, NAN)))

    def _refined(self, a: Variable, b: Variable, difference: Variable, error: Any) -> Variable:
        nodes = (self.run(_part_way, a, b, share) for share in _GAUSS_NODES)
        heights = map(self.part.log_prob, nodes)
        return self.run(_log_by_quadrature, a, b, *heights, difference, error)

    def peak(self) -> Variable | None:
        """Where the density may have a kink."""
        has_kink = self.domain is constraints.real or hasattr(self.part, "_has_kink")
        try:
            return self.part.mode if has_kink else None
        except NotImplementedError:
            return None

    def breaks(self) -> list[Variable]:
        """A domain holds bare arrays, but the quantiles at its ends move with the parameters."""
        found = list(map(self.variable, self.ends()))
        for side, end in enumerate(found):
            is_finite = abs(end.array) < INF
            if isinstance(bounds_of(self.domain)[side], int | float) or surely(~is_finite):
                continue
            # An infinite end has an infinite slope, which would make second derivatives NaN.
            own = self.inverse(self.variable(self.xp.where(is_finite, float(side), 0.5)))
            found[side] = end if own is None else self.moved(own, end.array)
        with contextlib.suppress(NotImplementedError), chainer.no_backprop_mode():
            found.append(self.variable(self.array(self.part.mode)))  # the density may have a kink
        return found

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        return integral(self, integrand, a, b)


class _Atoms(_Leaf):
    """A discrete distribution that does not say where its atoms are, so any float may be one."""

    has_atoms, has_density = True, False

    def locate(self, x: Any) -> Nearby:
        xp, nearest = self.xp, cast(self.xp.asarray(x), self.context.coarse)
        below = xp.where(nearest > x, xp.nextafter(nearest, xp.full_like(nearest, -INF)), nearest)
        return Nearby(*map(self.array, (below, xp.nextafter(below, xp.full_like(below, INF)), x)))

    def _last_value(self, cut: Cut) -> Variable:
        x = self.array(cut.x)
        if cut.after is not True:  # clear of the rounding that the distribution may allow for
            margin = 4 * np.finfo(self.context.coarse).eps * abs(x) + 1e-37
            x = self.xp.where(cut.after | (abs(x) == INF), x, x - margin)
        return self.variable(x)

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        raise NotImplementedError(
            f"the {integrand.name} needs the values of {self.part!r}, which are not known to be "
            "evenly spaced; estimate it from samples"
        )


class Integers(_Atoms):
    def locate(self, x: Any) -> Nearby:
        below = self.xp.floor(x)
        return Nearby(below, below + 1, self.xp.where(x - below == 0, x, NAN))

    @once
    def _last_value(self, cut: Cut) -> Variable:
        x = self.array(cut.x)
        below = self.xp.floor(x)
        return self.variable(
            below if cut.after is True else below - ((below == x) & (cut.after ^ True))
        )

    def _refined(self, a: Variable, b: Variable, difference: Variable, error: Any) -> Variable:
        xp, count, terms = self.xp, b.array - a.array, _COUNTS_ON_A_GPU
        if xp is np:
            few = (error > 0) & (count <= _MOST_COUNTS)
            terms = int(np.max(np.where(few, count, 1)))
        # Counts go first, where they cannot be taken for the batch.
        steps = xp.arange(terms).reshape((-1,) + (1,) * error.ndim)
        masses = self.either(steps < count, self.part.log_prob(b.array - steps), -INF)
        total = logsumexp_last(F.moveaxis(masses, 0, -1))
        return self.either((error > 0) & (count <= terms), total, difference)

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        return series(self, 1.0, integrand, a, b)


class _Point(_Leaf):
    has_atoms, has_density, is_exact = True, False, False

    def __init__(self, part: Delta, context: Context, domain: constraints.Constraint) -> None:
        super().__init__(part, context.wide, domain)
        self.dtype = FLOAT64 if part._is_plain else part._dtype

    def locate(self, x: Any) -> Nearby:
        value = self.array(self.part.value)
        return self.around(x, value, self.stands_for(x, value, self.dtype))

    def tracked(self, atom: Any) -> Variable:
        return self.part.value

    def breaks(self) -> list[Variable]:
        return [self.part.value]

    def score(self, x: Variable) -> Score:
        return super().score(self.snapped(x))

    @once
    def _last_value(self, cut: Cut) -> Variable:
        x, value = self.snapped(cut.x), self.array(self.part.value)
        side = self.xp.where(Cut(x, cut.after).is_above(value), INF, -INF)
        return self.variable(self.xp.where(x.array == x.array, side, NAN))

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        return self.at_atom(integrand, self.part.value, self.between(a, b))
