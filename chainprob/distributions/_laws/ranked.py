"""The continuous ranked probability score of any law, from its cdf.

The panels depend on the law alone. A datum takes the lower tail's integral over those below it,
the upper tail's over those above, and splits the one that it lies in.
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
from chainprob._tracing import searches
from chainprob.distributions._laws.law import Cut, Law, log_add, within
from chainprob.distributions._laws.mixed import Mixed
from chainprob.distributions._laws.panels import Panels, Stairs, weighted_square
from chainprob.distributions._laws.quantiles import icdf
from chainprob.distributions.normal import Normal
from chainprob.functions import add, as_dtype, node_for, subtract
from chainprob.kernels import FLOAT64, INF, NAN, Expr, erf, formula, normal_density, ops
from chainprob.transforms import has_exact_tails

_LADDER = np.array([0, 1, 2, 3, 5, 8, 12, 18, 27, 40, 60, 90, 140, 210]) / 210
"""The logarithms of the distances at which a tail is probed, as shares of the greatest."""


def ranked_score(law: Law, x: Variable) -> Variable:
    if isinstance(law, Mixed) and all(type(c.part) is Normal and c.kept is None for c in law.laws):
        return _of_normals(law, x)
    searches()
    if getattr(law.part, "is_circular", False) and not law.has_atoms:
        return _on_circle(law, x)
    return _on_line(law, x)


@formula
def _whole_panel(x: Expr, a: Expr, b: Expr, below: Expr, above: Expr) -> Expr:
    return ops.where(b <= x, below, ops.where(a > x, above, 0))


@formula
def _edge_around(x: Expr, a: Expr, b: Expr, edge: Expr) -> Expr:
    return ops.where((a <= x) & (x < b), edge, 0)


@formula
def _total(inside: Expr, rest: Expr, x: Expr, nearest: Expr, failed: Expr) -> Expr:
    distance = ops.where(x >= nearest, x - nearest, nearest - x)
    value = ops.where(failed != 0, NAN, inside + rest + distance)
    return ops.where((inside == inside) & (x == x) & (ops.isinf(x) | (rest == INF)), INF, value)


@formula
def _power_law(distance: Expr, near: Expr, far: Expr, span: Expr, slack: Expr) -> Expr:
    """The integral past ``distance`` of a squared tail, whose logarithm fell over ``span``."""
    decay = 2 * (near - far) / span - 1
    value = ops.where(decay > slack, distance * ops.exp(2 * far) / decay, INF)
    return ops.where(far == -INF, 0, value)


def _tolerance(law: Law) -> float:
    return max(1e-10 if law.context.coarse == FLOAT64 else 1e-7, 10 * law.eps)


def _around(panels: Panels, edges: Variable, x: Variable, flipped: Any = None) -> Variable:
    """The score of ``x``, which lies among the edges. Where ``flipped``, the tails swap."""
    law, xp = panels.law, panels.xp
    below, above = (F.moveaxis(v, 0, -1) for v in panels.integrals(edges[:-1], edges[1:]))
    edges, at = F.moveaxis(edges, 0, -1), x.array[..., None]
    a, b = edges[..., :-1], edges[..., 1:]

    def either(first: Variable, second: Variable, axes: int = 0) -> Variable:
        return (
            first if flipped is None else law.either(flipped[(..., *[None] * axes)], second, first)
        )

    def summed(rule: Any, *values: Variable) -> Variable:
        return node_for(rule).over([at, a.array, b.array, *values], (), 1, FLOAT64)

    terms = [summed(_whole_panel, either(below, above, 1), either(above, below, 1))]
    is_last = x.array >= edges.array[..., -1]
    start, stop = (law.either(is_last, edges[..., -1], summed(_edge_around, v)) for v in (a, b))
    left = right = x
    if isinstance(panels, Stairs):
        previous, following, _ = law.locate(x.array)
        atoms = xp.fmax(previous, start.array), xp.fmin(following, stop.array)
        left, right = (law.run(within, _tracked(law, law.variable(v)), start, stop) for v in atoms)
        widths = law.run(subtract, x, left), law.run(subtract, right, x)
        tails = law.tails(Cut(law.variable(xp.asarray(0.5 * left.array + 0.5 * right.array))))
        terms += [law.run(weighted_square, *pair) for pair in zip(tails, widths, strict=True)]
    parts = panels.inside(start, stop)
    terms += [either(*parts.integrals(start, left)), either(*parts.integrals(right, stop)[::-1])]
    total = terms[0]
    for term in terms[1:]:
        total = law.run(add, total, term)
    return total


def _tracked(law: Law, edges: Variable) -> Variable:
    """Edges that are atoms move with them."""
    if not law.has_atoms:
        return edges
    atom = law.locate(edges.array).atom
    is_atom = (atom == atom) & (abs(atom) < INF)
    moving = law.tracked(law.xp.where(is_atom, atom, 0))
    return law.either(is_atom, law.moved(moving, edges.array), edges)


def _quantiles(law: Law, levels: list[float]) -> Any:
    q = law.xp.asarray(levels).reshape((-1,) + (1,) * len(law.shape)) + law.xp.zeros(law.shape)
    with chainer.no_backprop_mode():
        return law.array(icdf(law, law.variable(q)))


class _Span:
    """The first edges, which run out from the median until each tail is negligible.

    Its arrays have the axes (distances, the two sides, *shape), or the last of those.
    """

    def __init__(self, law: Law, tolerance: float) -> None:
        self.law, xp = law, law.xp
        # A tail that is found as 1 - cdf drowns in rounding, and has to be continued from there.
        floor = 0 if has_exact_tails(law.part) else 100 * law.eps
        first, centre, third, *lost = _quantiles(law, [0.25, 0.5, 0.75, *[1 - floor] * (floor > 0)])
        self.centre = centre = xp.where(abs(centre) < INF, centre, 0)
        self.sign = xp.asarray([-1.0, 1.0]).reshape((2,) + (1,) * centre.ndim)
        self.ends = xp.stack([end + xp.zeros(law.shape) for end in law.ends()])
        width = xp.where(third - first > 0, xp.minimum(third - first, 1e290), 1)
        width = xp.maximum(width, 1e-15 * abs(centre) + 1e-300)
        far = 1e100 if law.eps < 1e-10 else 1e30
        far = xp.minimum(far * xp.maximum(width, 1), 1e300 if law.eps < 1e-10 else 1e37)
        steps = xp.asarray(_LADDER).reshape((-1, 1) + (1,) * centre.ndim)
        distances = xp.exp(xp.log(width) + steps * (xp.log(far) - xp.log(width)))
        limit = abs(self.ends - centre)
        for x in lost:
            limit = xp.where(self.sign > 0, xp.fmin(limit, xp.maximum(x - centre, width)), limit)
        distances = xp.minimum(distances, limit)
        with chainer.no_backprop_mode():
            log_tail = self._outer_tail(distances).array
        log_area = 2 * log_tail + xp.log(distances)
        negligible = math.log(tolerance / 100)
        least = xp.minimum(
            xp.where(log_area == log_area, log_area, -INF).max(axis=(0, 1)), xp.log(width)
        )
        matters = (log_tail > negligible) | (log_area > least + negligible)
        following = xp.concatenate([distances[1:], distances[-1:]])
        reach = xp.maximum(xp.where(matters, following, 0).max(axis=0), distances[0])
        self.is_cut = matters[-1] & (reach < abs(self.ends - centre))
        self.reach, self.noise = reach, 1e-2 * (self.sign > 0) * (floor > 0) + 100 * law.eps
        count = int(cuda.to_cpu((distances < reach).sum(axis=0)).max(initial=0)) + 1
        self.points = self._at(xp.minimum(distances[:count], reach))

    def _at(self, distances: Any) -> Any:
        is_end = distances >= abs(self.ends - self.centre)
        return self.law.xp.where(is_end, self.ends, self.centre + self.sign * distances)

    def _outer_tail(self, distances: Any) -> Variable:
        cut = Cut(self.law.variable(self._at(distances)), self.sign > 0)
        return self.law.either(self.sign < 0, *self.law.tails(cut))

    def rest(self) -> tuple[Any, Any]:
        """The integral past the last edges, as the power law that they show, and its error."""
        law, xp = self.law, self.law.xp
        if not cuda.to_cpu(self.is_cut.any()):
            return 0, 0
        inwards = xp.exp(xp.asarray([-4.0, -2.0, 0.0])).reshape((-1,) + (1,) * self.reach.ndim)
        first, second, last = law.either(self.is_cut, self._outer_tail(self.reach * inwards), -INF)
        value, other = (
            law.run(_power_law, self.reach, near, last, span, 10 * self.noise)
            for near, span in ((second, 2), (first, 4))
        )
        # A tail that falls ever faster only seems to diverge.
        is_steady = 2 * second.array - first.array - last.array < 1e-3 + 10 * self.noise
        doubt = xp.where(value.array == other.array, 0, abs(value.array - other.array))
        return F.sum(law.either((value.array < INF) | is_steady, value, NAN), 0), doubt.sum(axis=0)


def _on_line(law: Law, x: Variable) -> Variable:
    xp, tolerance = law.xp, _tolerance(law)
    span = _Span(law, tolerance)
    panels = (Panels if law.has_density else Stairs)(law, law.tails, span.centre)
    breaks = [as_dtype(v, FLOAT64) for v in law.breaks() if not surely(abs(v.array) == INF)]
    edges = xp.concatenate([*span.points, span.centre[None]])
    if isinstance(panels, Stairs):
        below, above, atom = law.locate(edges)
        outward = xp.where(atom == atom, atom, xp.where(edges < span.centre, below, above))
        edges = xp.where((outward >= span.ends[0]) & (outward <= span.ends[1]), outward, edges)
        edges = xp.where(abs(edges) < INF, edges, span.centre)
    low, high = edges.min(axis=0), edges.max(axis=0)
    inner = [xp.fmin(xp.fmax(v.array, low), high)[None] for v in breaks]
    edges, failed = panels.refined(_distinct(xp, [edges, *inner]), tolerance, 4 * law.eps)
    moving = law.variable(edges)
    for place in breaks:  # equal edges move together, so that an empty panel stays empty
        if place.requires_grad:
            moving = law.either(edges == place.array, place, moving)
    moving = _tracked(law, moving)
    nearest = law.run(_clipped, x, moving[0], moving[-1])
    inside, (rest, doubt) = _around(panels, moving, nearest), span.rest()
    failed = failed | (doubt > 1e3 * tolerance * (inside.array + chainer.as_array(rest)))
    return law.run(_total, inside, rest, x, nearest, failed)


@formula
def _clipped(x: Expr, low: Expr, high: Expr) -> Expr:
    """The last edge stands for all from there on, so that the slope there is the one above."""
    return ops.where(x >= high, high, ops.where(x >= low, x, low))


def _distinct(xp: Any, parts: list[Any]) -> Any:
    """Sorted edges, with no more repeats than keep the members equally long."""
    edges = xp.sort(xp.concatenate(parts), axis=0)
    repeats = edges[1:] == edges[:-1]
    count = int(cuda.to_cpu((~repeats).sum(axis=0)).max(initial=0))
    later = xp.sort(xp.where(repeats, edges[-1], edges[1:]), axis=0)
    return xp.concatenate([edges[:1], later[: max(count, 1)]])


def _on_circle(law: Law, x: Variable) -> Variable:
    """Half the integral, over every half circle, of the squared error in its probability."""
    xp, (low, high) = law.xp, law.ends()
    first = xp.floor(low / math.pi) * math.pi
    first = xp.where(abs(first) < INF, first, 0)
    turns = xp.where(high - first < INF, (high - first) / math.pi, 0)
    count = int(cuda.to_cpu(turns).max(initial=0)) + 1

    def halves(cut: Cut) -> tuple[Variable, Variable]:
        """The log mass of the half circle that starts at the cut, and of the other."""
        cuts = [Cut(law.run(add, cut.x, first + k * math.pi)) for k in range(count)]
        sums: list[Any] = [-INF, -INF]
        for k, (a, b) in enumerate(zip([None, *cuts], [*cuts, None], strict=True), 1):
            sums[k % 2] = law.run(log_add, sums[k % 2], law.between(a, b))
        return sums[0], sums[1]

    # A half circle gains the mass that it reaches and loses what it leaves, so it is not monotone.
    marks = (_quantiles(law, [1e-9, *np.arange(1, 8) / 8, 1 - 1e-9]) - first) % math.pi
    marks = xp.where(marks == marks, marks, 0)
    edges = _distinct(xp, [marks, 0 * marks[:1], 0 * marks[:1] + math.pi])
    panels = Panels(law, halves, NAN)
    edges, failed = panels.refined(edges, _tolerance(law), 4 * law.eps)
    whole = xp.floor((x.array - first) / math.pi)
    inside = law.run(_clipped, law.run(subtract, x, first + whole * math.pi), 0, math.pi)
    # The half circle from t holds x while t is below it, if x lies in an even half turn.
    score = _around(panels, law.variable(edges), inside, xp.asarray(whole % 2 == 0))
    return law.either(failed | ~(abs(x.array) < INF), NAN, score)


@formula
def _mean_distance(offset: Expr, scale: Expr) -> Expr:
    """The mean size of a normal draw."""
    z = offset / scale
    value = offset * erf(z * math.sqrt(0.5)) + 2 * scale * normal_density(z)
    return ops.where((scale == 0) | ops.isinf(z), abs(offset), value)


@formula
def _miss(p: Expr, loc: Expr, scale: Expr, x: Expr) -> Expr:
    return ops.weighted(p, _mean_distance(x - loc, scale))


@formula
def _half_gap(p: Expr, loc: Expr, scale: Expr, q: Expr, other: Expr, spread: Expr) -> Expr:
    larger = ops.maximum(scale, spread)
    joint = larger * ops.sqrt((scale / larger) ** 2 + (spread / larger) ** 2)
    return ops.weighted(0.5 * p * q, _mean_distance(loc - other, ops.where(larger == 0, 0, joint)))


@formula
def _less_half_gap(miss: Expr, gap: Expr, x: Expr) -> Expr:
    return ops.where(ops.isinf(x) & (gap == gap), INF, miss - gap)


def _of_normals(law: Mixed, x: Variable) -> Variable:
    """The mean distance to a draw, less half of that between two draws."""
    p = law.weight if law.given == "p" else law.run(ops.exp, law.weight)
    parts = p, law._each(lambda each: each.part.mean), law._each(lambda each: each.part.stddev)
    miss = node_for(_miss).over([*parts, x[..., None]], (), 1, FLOAT64)
    pairs = [v[..., None] for v in parts] + [v[..., None, :] for v in parts]
    return law.run(_less_half_gap, miss, node_for(_half_gap).over(pairs, (), 2, FLOAT64), x)
