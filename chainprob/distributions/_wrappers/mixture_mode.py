"""The highest peak of a mixture of scalars.

A peak is as sharp as some component that matters there, so that component's quantiles resolve it.
The search climbs from each component's own mode, and from the best peaks among its quantiles.
"""

from __future__ import annotations

import math
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob._distribution import draw
from chainprob._tracing import searches
from chainprob.distributions._laws.law import Context
from chainprob.distributions._laws.quantiles import icdf
from chainprob.functions import as_dtype, sum_last
from chainprob.kernels import FLOAT64, INF, NAN, Expr, cast, formula, frozen, ops, wrap

_SCORES = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, INF)
_LEVELS = np.array([0.5 * math.erfc(z / math.sqrt(2)) for z in _SCORES])
_LEVELS = np.r_[_LEVELS[::-1], 0.5, 1 - _LEVELS]
_MIDDLE, _PEAKS, _HALVINGS, _DRAWS = len(_SCORES), 2, 70, 1000


@formula
def _mode_step(x: Expr, slope: Expr, curvature: Expr) -> Expr:
    """A Newton step that leaves ``x`` where it is, and makes one more derivative right."""
    return ops.where(curvature < 0, x - (slope - frozen(slope)) / curvature, x)


@formula
def _no_slope(x: Expr, score: Expr, unknown: Expr) -> Expr:
    return x


_no_slope.partials(lambda x, score, unknown: (1, ops.where(unknown != 0, NAN, 0), 0))


class _Search:
    """Arrays here have the axes (points, components, *batch), or the last of those."""

    def __init__(self, mixture: Any, context: Context) -> None:
        self.mixture, self.law = mixture, mixture._law(context)
        self.xp, self.shape = self.law.xp, tuple(mixture.batch_shape)
        self.modes = [self._own_mode(law) for law in self.law.laws]

    def _own_mode(self, law: Any) -> Variable:
        try:
            return law.part.mode
        except NotImplementedError:
            return law.variable(NAN)

    def stacked(self, values: list[Variable], *lead: int) -> Variable:
        """One Variable for each law, in float64 and with the axes (*lead, *batch, components)."""
        shape = (*lead, *self.shape, self.mixture.mixing._classes)
        each = self.mixture._stacked([as_dtype(value, FLOAT64) for value in values])
        return as_dtype(each, FLOAT64, shape)

    def pick(self, heights: Any, *arrays: Any) -> list[Any]:
        """Along the first axis, the first entries that are highest to within rounding."""
        xp, best = self.xp, heights.max(axis=0)
        first = (heights >= xp.where(best < INF, best - self.noise(best) / 16, INF)).argmax(axis=0)
        chosen = xp.arange(len(heights)).reshape((-1,) + (1,) * best.ndim) == first
        return [xp.asarray(xp.where(chosen, array, 0).sum(axis=0)) for array in (heights, *arrays)]

    def noise(self, height: Any) -> Any:
        return 64 * self.law.eps * (1 + abs(height))

    def height(self, x: Any, on_atoms: bool) -> Any:
        value, is_mass = self.law.score(self.law.variable(self.xp.asarray(x)))
        value = self.law.array(value)
        return self.xp.where((value == value) & (is_mass == on_atoms), value, -INF)

    def visit(self, x: Any, on_atoms: bool) -> list[Any]:
        """The height and the place of ``x``, or of the heavier atom beside it."""
        if not on_atoms:
            return [self.height(x, False), x]
        xp, (below, above, atom) = self.xp, self.law.locate(x)
        zeros = xp.zeros(x.shape)
        places = xp.stack([xp.where(atom == atom, atom, below) + zeros, above + zeros])
        return self.pick(self.height(places, True), places)

    def quantiles(self, law: Any) -> Variable:
        xp, axes = self.xp, len(self.shape) + self.law.is_stacked
        levels = xp.asarray(_LEVELS.reshape((-1,) + (1,) * axes))
        try:
            return icdf(law, law.variable(levels))
        except NotImplementedError:  # a user's class may only draw and score
            x = draw(law.part, (_DRAWS,) + (1,) * (axes - len(law.shape)), xp.random.default_rng(0))
        x = xp.sort(x.array, axis=0)[xp.asarray((_LEVELS * (_DRAWS - 1)).astype(int))]
        low, high = law.ends()
        return law.variable(xp.where(levels == 0, low, xp.where(levels == 1, high, x)))

    def grid(self) -> Any:
        each = self.stacked(list(map(self.quantiles, self.law.laws)), len(_LEVELS))
        return self.xp.moveaxis(each.array, -1, 1)

    def starts(self, grid: Any, on_atoms: bool) -> list[Any]:
        """Heights, places and first steps, along one leading axis."""
        xp, (heights, places) = self.xp, self.visit(grid, on_atoms)
        gaps, edge = grid[1:] - grid[:-1], xp.zeros_like(grid[:1])
        gaps = xp.concatenate([edge, xp.where(gaps < INF, gaps, 0), edge])
        steps = xp.maximum(gaps[1:], gaps[:-1])
        own = xp.moveaxis(self.stacked(self.modes).array, -1, 0)
        found = [[*self.visit(xp.where(own == own, own, grid[_MIDDLE]), on_atoms), steps[_MIDDLE]]]
        padded = xp.concatenate([edge - INF, heights, edge - INF])
        peaks = xp.where((heights >= padded[:-2]) & (heights >= padded[2:]), heights, -INF)
        for _ in range(_PEAKS):
            found.append(self.pick(peaks, places, steps))
            peaks = xp.where(places == found[-1][1], -INF, peaks)
        # Classes have no order, so all are tried.
        if classes := max(getattr(law.part, "_classes", 0) for law in self.law.laws):
            labels = xp.arange(classes).reshape((-1,) + (1,) * len(self.shape))
            labels = labels + xp.zeros(self.shape)
            found.append([self.height(labels, on_atoms), labels, 0 * labels])
        return [xp.concatenate(parts) for parts in zip(*found, strict=True)]

    def climb(self, grid: Any, on_atoms: bool) -> list[Any]:
        """The greatest height, and its place."""
        xp, (height, x, step) = self.xp, self.starts(grid, on_atoms)
        for _ in range(_HALVINGS):
            heights, places = self.visit(xp.stack([x - step, x + step]), on_atoms)
            change = abs(heights - height).max(axis=0)
            heights, places = (
                xp.concatenate([own[None], new]) for own, new in ((height, heights), (x, places))
            )
            (height, x), step = self.pick(heights, places), step / 2
            can_win = height + 4 * change >= height.max(axis=0)
            if not chainer.backends.cuda.to_cpu(((change > self.noise(height)) & can_win).any()):
                break
        return self.pick(height, x)

    def slope(self, x: Variable) -> Variable:
        """That of the log density, with a graph."""
        with chainer.force_backprop_mode():
            return _derivative(self.law.score(x).value, x)

    def polished(self, x: Any) -> tuple[Any, Any]:
        """Heights fix a smooth peak to only half the digits. Also its curvature, or else NaN."""
        xp, law = self.xp, self.law
        for _ in range(2):
            at = Variable(xp.asarray(x))
            slope = self.slope(at)
            curvature = _derivative(slope, at).array
            h = law.eps**0.25 / xp.sqrt(-curvature)
            left, middle, right = self.height(xp.stack([x - h, x, x + h]), False)
            # At a kink or an edge, the density falls faster than its curvature says.
            is_smooth = abs((left + right - 2 * middle) / law.eps**0.5 + 1) < 0.5
            is_smooth = is_smooth & (abs(slope.array / curvature) < 30 * h)
            x = xp.where(is_smooth, x - slope.array / curvature, x)
        return x, xp.where(is_smooth, curvature, NAN)

    def at_corner(self, x: Any, grid: Any) -> Variable:
        """The component's mode or edge that ``x`` stands for, or NaN."""
        xp, law, x = self.xp, self.law, x[..., None]
        grid, own = xp.moveaxis(grid, 1, -1), self.stacked(self.modes)
        slack = law.eps**0.4 * (grid[_MIDDLE + 4] - grid[_MIDDLE - 4])
        on_mode, on_low, on_high = (abs(x - y) <= slack for y in (own.array, grid[0], grid[-1]))
        levels = xp.where(on_low, 0, xp.where(on_high, 1, 0.5))

        def each(ask: Any, points: Any) -> Variable:
            parts = [part.part for part in law.laws]
            if law.is_stacked:
                return self.stacked([ask(parts[0], points)])
            return self.stacked([ask(part, points[..., k]) for k, part in enumerate(parts)])

        # Of several there, it is the one whose density has the sharpest corner.
        left, middle, right = (
            each(lambda part, y: part.prob(y), x + side * 100 * slack).array for side in (-1, 0, 1)
        )
        weight = law.weight.array if law.given == "p" else xp.exp(law.weight.array)
        is_there = (on_mode | on_low | on_high) & (weight > 0)
        sharpness = xp.where(is_there, xp.fmax(weight * (2 * middle - left - right) / slack, 0), -1)
        chosen = xp.arange(own.shape[-1]) == sharpness.argmax(axis=-1)[..., None]
        if chainer.backends.cuda.to_cpu((on_low | on_high).any()):
            own = law.either(on_low | on_high, each(self.edge, levels), own)
        return sum_last(law.either(chosen, law.either(is_there, own, NAN), 0), 1)

    def edge(self, part: Any, level: Any) -> Variable:
        try:
            return part.icdf(level)
        except NotImplementedError:
            return self.law.variable(NAN)

    def rounded(self, x: Any) -> Any:
        """``x`` in the result's dtype, on the side of an edge that has the density."""
        xp, dtype = self.xp, self.law.context.coarse
        near = cast(cast(x, dtype), FLOAT64)
        ulp = 0.7 * float(np.finfo(dtype).eps) * abs(near) + float(np.finfo(dtype).tiny)
        places = cast(cast(xp.stack([near, near - ulp, near + ulp]), dtype), FLOAT64)
        heights = self.height(places, False)
        is_lost = heights[0] < self.height(x, False) - 1e-3
        return xp.where(is_lost, self.pick(heights, places)[1], x)

    def of_density(self, grid: Any) -> Variable:
        law = self.law
        with chainer.no_backprop_mode():
            found, curvature = self.polished(self.climb(grid, False)[1])
        x, is_smooth = law.variable(found), curvature < 0
        score = law.score(x).value
        if score.requires_grad and chainer.config.enable_backprop:
            x = Variable(found)
            for _ in range(3):
                x = law.run(_mode_step, x, self.slope(x), curvature)
        if not chainer.backends.cuda.to_cpu(is_smooth.all()):
            corner = self.at_corner(found, grid)
            is_known = ~is_smooth & (corner.array == corner.array)
            x = law.run(_no_slope, law.either(is_known, corner, x), score, ~is_smooth & ~is_known)
            # An open edge gives the gradient, but is itself outside.
            is_inside = self.height(x.array, False) >= law.array(score) - 1e-6
            found = self.xp.where(is_inside, x.array, found)
        return law.moved(x, self.rounded(self.xp.asarray(found)))


def _derivative(y: Variable, x: Variable) -> Variable:
    """Elementwise, and with a graph of its own."""
    ones = Variable(y.xp.ones_like(y.array), requires_grad=False)
    (slope,) = chainer.grad([y], [x], [ones], enable_double_backprop=True)
    return Variable(x.xp.zeros_like(x.array), requires_grad=False) if slope is None else slope


def global_mode(mixture: Any) -> Variable:
    """Any point mass outranks a density. On a GPU each step of the search waits for the device."""
    searches()
    with mixture._context() as context:
        search = _Search(mixture, context.wide)
        law, xp = search.law, search.xp
        with chainer.no_backprop_mode():
            grid = search.grid()
            is_bad = xp.isnan(law.score(law.variable(xp.zeros(search.shape))).value.array)
            height, atom = search.climb(grid, True) if law.has_atoms else (-INF, NAN)
        if all(mode.dtype.kind == "i" for mode in search.modes):
            labels = xp.asarray(xp.where(is_bad, -1, atom)).astype(np.int64)
            return Variable(labels, requires_grad=False)
        x = search.of_density(grid) if law.has_density else NAN
        if law.has_atoms:
            x = law.either(height > -INF, law.tracked(xp.where(height > -INF, atom, 0)), x)
        x = law.either(is_bad, NAN, law.run(_wrapped, x) if mixture.is_circular else x)
        return as_dtype(x, mixture._dtype, search.shape)


@formula
def _wrapped(x: Expr) -> Expr:
    return wrap(x)
