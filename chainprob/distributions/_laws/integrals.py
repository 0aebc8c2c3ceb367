"""The integral of a function over part of one density, and its sum over evenly spaced atoms.

Both run outwards from the median, along a ray to each end, until the rest is negligible. A tail
too heavy for that is continued as the power law that its last points show.
"""

from __future__ import annotations

import math
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob._arrays import surely
from chainprob.distributions._laws.law import Cut, Integrand, Law, weighted_by, within
from chainprob.distributions._laws.quantiles import quantile
from chainprob.distributions._laws.restricted import Restricted
from chainprob.functions import add, subtract
from chainprob.kernels import INF, NAN, Expr, formula, ops

_LOG_NEGLIGIBLE = -42.0
_MOST_TERMS, _MOST_EXTRA_TERMS, _MOST_PANELS = 2**24, 2**20, 64
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)
_REACHES = np.array(
    [*np.arange(0.5, 6, 0.5), 6, 7, 8, 10, 13, 16, 20, 26, 34, 45, 64, 100, 160, 700]
)
_DOUBLINGS = 2.0 ** np.arange(26)


def _shrinkage(t: Expr, centre: Expr, end: Expr, step: Expr) -> tuple[Expr, Expr]:
    """The distance ``step * expm1(t)`` is shrunk by this factor, so as never to pass the end."""
    length = ops.maximum(abs(end - centre), abs(step))
    return ops.where(length < INF, 1 / (1 + abs(step) / length * ops.expm1(t)), 1), length


@formula
def _on_ray(t: Expr, centre: Expr, end: Expr, step: Expr) -> Expr:
    factor, _ = _shrinkage(t, centre, end, step)
    return ops.where(
        factor > 0.5, centre + step * ops.expm1(t) * factor, end + (centre - end) * factor
    )


@formula
def _log_height(t: Expr, centre: Expr, end: Expr, step: Expr, log_density: Expr) -> Expr:
    """The log density by ``t``. A point that has rounded onto a pole counts for nothing."""
    value = log_density + ops.log(abs(step)) + t + 2 * ops.log(_shrinkage(t, centre, end, step)[0])
    return ops.where((abs(log_density) < INF) & (end != centre), value, -INF)


def _growth(f0: Expr, f1: Expr, f2: Expr, h: Expr) -> tuple[Expr, Expr]:
    """The rate and last slope of ``A + B * exp(rate * t)``, through three points ``h`` apart."""
    ratio = (f2 - f1) / (f1 - f0)
    is_clear = (ratio > 0) & (ratio < INF) & (abs(f2 - f1) > 1e-6 * abs(f2))
    rate = ops.where(is_clear, ops.log(ratio) / h, 0)
    factor = ops.where(abs(rate * h) < 1e-6, 1 / h + rate / 2, -rate / ops.expm1(-rate * h))
    return rate, ops.where(is_clear, (f2 - f1) * factor, 0)


@formula
def _beyond(f0: Expr, f1: Expr, f2: Expr, h: Expr, decay: Expr, log_mass: Expr, eps: Expr) -> Expr:
    """The integral past the last point, where the density falls as ``exp(-decay * t)``."""
    rate, slope = _growth(f0, f1, f2, h)
    diverges = (decay - rate < 1e3 * eps) & (slope != 0)
    value = ops.exp(log_mass) * ops.where(slope == 0, f2, f2 + slope / (decay - rate))
    return ops.where(
        log_mass == -INF, 0, ops.where(diverges, ops.where(slope > 0, INF, -INF), value)
    )


@formula
def _decay(before: Expr, last: Expr, h: Expr) -> Expr:
    return (before - last) / h


@formula
def _log_rest(last: Expr, decay: Expr) -> Expr:
    return last - ops.log(decay)


class _Rays:
    """Arrays here have the axes (points, the two rays, *shape)."""

    def __init__(self, law: Law, integrand: Integrand, a: Cut | None, b: Cut | None) -> None:
        self.law, self.xp, self.shape = law, law.xp, integrand.shape
        self.log_mass = law.between(a, b)
        # Where there is no mass, any interval will do that breeds no NaN.
        self.is_empty = self.log_mass.array == -INF
        a, b = (
            cut and Cut(law.either(self.is_empty, end, law.snapped(cut.x)), cut.after)
            for cut, end in ((a, -INF), (b, INF))
        )
        self.part = Restricted(law.part, law.context, law, a, b)
        self.integrand, self.sign = integrand, self.column([-1, 1], 0)

    def column(self, values: Any, axes: int = 1) -> Any:
        return self.xp.asarray(values, float).reshape((-1,) + (1,) * (len(self.shape) + axes))

    def pair(self, first: Any, second: Any) -> Variable:
        return self.law.either(self.sign < self.xp.zeros(self.shape), first, second)

    def total(self, f: Any, log_weight: Variable) -> Variable:
        """The sum over points and rays, as a share of the mass."""
        return F.sum(self.law.run(weighted_by, f, log_weight), (0, 1))

    def last_that_matters(self, places: Any, f: Any, log_weight: Any) -> Any:
        """The first of ``places`` past which all is negligible, or else the last."""
        xp = self.xp
        size = xp.fmin(abs(f), 1e300)
        size = log_weight + xp.log(size + size[0].max(axis=0) + 1e-300)
        largest, heaviest = size.max(axis=(0, 1)), log_weight.max(axis=(0, 1))
        matters = (size > largest + _LOG_NEGLIGIBLE) | (log_weight > heaviest + _LOG_NEGLIGIBLE)
        self.grows = (size[-1] >= largest).any(axis=0)
        self.overflows = (matters & ~(abs(f) < 1e300)).any(axis=(0, 1))
        following = xp.concatenate([places[1:], places[-1:]])
        return xp.maximum(xp.where(matters, following, 0).max(axis=0), places[0])

    def rest(
        self, f: Variable, heights: Variable, h: Any, is_cut: Any, log_rest: Any = None
    ) -> Any:
        """The integral and the mass past three last points, and how wrong the first may be."""
        run, either = self.law.run, self.law.either
        is_cut = is_cut & (heights.array[2] > -INF)
        first, decay = (run(_decay, heights[i], heights[i + 1], h) for i in (0, 1))
        log_mass = run(_log_rest, heights[2], decay)
        if log_rest is not None:
            log_mass = either(log_rest.array > -INF, log_rest, log_mass)
        log_mass = either(is_cut, log_mass, -INF)
        value, other = (
            run(_beyond, *f, h, rate, log_mass, self.law.eps) for rate in (decay, first)
        )
        # A density that falls ever faster only seems to diverge.
        is_steady = decay.array - first.array < 1e-3
        doubt = self.xp.where(value.array == other.array, 0, abs(value.array - other.array))
        doubt = self.xp.where((abs(value.array) == INF) & ~is_steady, NAN, doubt)
        return F.sum(value, 0), F.sum(run(ops.exp, log_mass), 0), doubt.sum(axis=0)

    def result(self, total: Variable, mass: Variable, error: Any, size: Any) -> Variable:
        """The integral, or NaN where it is not to be trusted."""
        law, allowed = self.law, max(1e-4, 1e4 * self.law.eps)
        trusted = (abs(mass.array - 1) < allowed) & (error <= allowed * size) & ~self.overflows
        average = law.either(trusted, law.run(_ratio, total, mass), NAN)
        return law.at_atom(self.integrand._replace(function=lambda x: x), average, self.log_mass)


@formula
def _ratio(a: Expr, b: Expr) -> Expr:
    return ops.where(abs(a) < INF, a / b, a)


def _lay_out(rays: _Rays) -> tuple[tuple[Any, ...], Any, Any]:
    """The operands of ``_on_ray``, the length of each ray, and the greatest ``t`` on it."""
    law: Any = rays.law
    xp, part = law.xp, rays.part
    # The ends and the peak move with the parameters, so the panels must too.
    # An infinite end has an infinite slope, which would make second derivatives NaN.
    ends = rays.pair(*law.ends())
    own = law.inverse(law.variable(xp.where(abs(ends.array) < INF, rays.column([0, 1], 0), 0.5)))
    ends = law.run(within, ends if own is None else law.moved(own, ends.array), *part.bounds)
    with chainer.no_backprop_mode():
        first, median, third = quantile(part, rays.column([0.25, 0.5, 0.75], 0)).array
        quartiles, edge = rays.pair(first, third).array, abs(ends.array)
        step, gap = abs(quartiles - median), abs(ends.array - quartiles)
        # At a pole, half of the mass can lie within rounding of an end.
        is_crowded = (gap <= 1e-3 * step + 1e-15 * edge + 1e-300) & (step <= 1e-6 * edge + 1e-200)
        is_crowded = is_crowded & (edge < INF)
        if not surely(~is_crowded):
            is_lopsided = is_crowded[0] != is_crowded[1]
            away = quantile(part, xp.where(is_crowded[0], 0.99, 0.01)).array
            median, step = (
                xp.where(is_lopsided, away, median),
                xp.where(is_crowded.any(0), INF, step),
            )
    centre = law.variable(median)
    if (peak := law.peak()) is not None:
        is_inside = (peak.array > ends.array[0]) & (peak.array < ends.array[1])
        centre = law.either(is_inside, peak, centre)
    length = abs(ends.array - centre.array)
    step = xp.maximum(xp.minimum(step, length.min(axis=0)), 1e-200 + 1e-15 * abs(median))
    # Rounding hides the density very near a finite end, and overflow very far away.
    far = 1e100 if law.eps < 1e-10 else 1e12
    nearest = xp.minimum(xp.maximum(law.eps**0.5 * edge, length / far), 1e-3 * length) + 1e-300
    limit = xp.where(
        length < INF, xp.log(length / nearest) + xp.log(length / step), xp.log(far / step)
    )
    return (centre, ends, rays.sign * step), length, xp.fmin(xp.fmax(limit, 2), 700)


def integral(law: Any, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
    """Gauss-Legendre panels, which are doubled until two results agree."""
    rays = _Rays(law, integrand, a, b)
    xp, run, part = law.xp, law.run, rays.part
    ray, length, limit = _lay_out(rays)

    def at(t: Any) -> tuple[Variable, Variable, Variable]:
        x = run(_on_ray, t, *ray)
        log_density = run(subtract, law.score(x).value, part.log_mass())
        return x, integrand.function(x), run(_log_height, t, *ray, log_density)

    def over(panels: int) -> tuple[Variable, Variable]:
        share = rays.column((np.arange(panels)[:, None] + (_NODES + 1) / 2).ravel() / panels)
        t = xp.expm1(share * xp.log1p(reach))
        weight = rays.column(np.tile(_WEIGHTS, panels) / (2 * panels)) * xp.log1p(reach) * (1 + t)
        _, f, height = at(t)
        return f, run(add, height, xp.log(weight))

    with chainer.no_backprop_mode():
        places = xp.minimum(rays.column(_REACHES), limit)
        reach = rays.last_that_matters(places, *(v.array for v in at(places)[1:]))
        panels, sums = 1, []
        while True:
            f, log_weight = over(panels)
            sums.append([rays.total(v, log_weight).array for v in (f, 1, abs(f.array))])
            if panels > 1:
                (before, mass_before, _), (total, mass, size) = sums[-2:]
                error = abs(total - before) + size * abs(mass - mass_before)
                unsettled = (error > max(1e-11, 10 * law.eps) * size) & (~rays.grows | (panels < 8))
                if panels > _MOST_PANELS or not cuda.to_cpu(unsettled.any()):
                    break
            panels *= 2
    # The finer of the two: derivatives converge later than the value that was tested.
    f, log_weight = over(panels)
    h = xp.where(length < INF, 0.5, reach / 8)
    x, last, heights = at(reach - rays.column([2, 1, 0]) * h)
    is_cut, log_rest = reach >= limit, None
    if not surely(~is_cut | (length == INF)):
        below, above = part.tails(Cut(x[2]))
        log_rest = law.either(length < INF, rays.pair(below, above), -INF)
    value, mass, doubt = rays.rest(last, heights, h, is_cut, log_rest)
    total, mass = rays.total(f, log_weight) + value, rays.total(1, log_weight) + mass
    return rays.result(total, mass, error + doubt, size + abs(value.array))


def series(law: Law, step: Any, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
    """A sum over atoms that are ``step`` apart."""
    rays = _Rays(law, integrand, a, b)
    xp, part = law.xp, rays.part

    def at(index: Any) -> tuple[Any, Variable]:
        """The lower ray starts one step below the median."""
        x = law.locate(median + (rays.sign * (index + 0.5) - 0.5) * step).atom
        inside = xp.minimum(xp.maximum(x, least), most)
        return x, integrand.function(law.tracked(inside))

    with chainer.no_backprop_mode():
        median, (least, most) = quantile(part, 0.5 + xp.zeros(rays.shape)).array, part.ends()
        places = rays.column(_DOUBLINGS) - 1
        x, f = at(places)
        log_rest = rays.pair(*part.tails(Cut(law.variable(x), rays.sign < 0))).array
        needed, wanted = (
            float(cuda.to_cpu(rays.last_that_matters(places, v, log_rest)).max(initial=0)) + 1
            for v in (xp.ones_like(x), f.array)
        )
    size = max(2 * math.prod(rays.shape), 1)
    if needed * size > 2 * _MOST_TERMS:
        raise NotImplementedError(
            f"the {integrand.name} is a sum of {needed:.3g} or more terms for each of {size // 2} "
            "distributions, which is too many; estimate it from samples"
        )
    count = int(min(wanted, max(needed, 2 ** int(math.log2(max(_MOST_EXTRA_TERMS / size, 4))))))
    x, f = at(rays.column(np.arange(count)))
    log_mass = law.run(subtract, law.score(law.variable(x)).value, part.log_mass())
    log_mass = law.either(law.is_between(x, part.low, part.high), log_mass, -INF)
    total, mass, doubt, value = rays.total(f, log_mass), rays.total(1, log_mass), 0, 0
    if count < wanted:
        last = [count // 4 - 1, count // 2 - 1, count - 1]
        heights = law.run(add, log_mass[last], xp.log(rays.column(last) + 1))
        extra, _, doubt = rays.rest(f[last], heights, math.log(2), xp.ones((), bool))
        total, value = total + extra, abs(extra.array)
    return rays.result(total, mass, doubt, rays.total(abs(f.array), log_mass).array + value)
