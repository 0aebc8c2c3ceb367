"""The law of a transformed distribution of scalars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob._arrays import surely
from chainprob.constraints import Interval
from chainprob.distributions._laws.law import (
    Context,
    Cut,
    Integrand,
    Law,
    Level,
    Nearby,
    Score,
    once,
    within,
)
from chainprob.distributions._laws.leaves import Density
from chainprob.functions import as_dtype
from chainprob.kernels import FLOAT64, INF, NAN, Expr, cast, formula, ops
from chainprob.transforms import Compose, Point, Transform, carried


@formula
def _with_jacobian(log_prob: Expr, log_det: Expr, is_mass: Expr, outside: Expr) -> Expr:
    value = ops.where(is_mass != 0, log_prob, log_prob + log_det)
    return ops.where((log_prob == -INF) | ((outside != 0) & (log_prob == log_prob)), -INF, value)


class Mapped(Law):
    """``base`` under the transforms of a ``Pushforward``."""

    def __init__(self, part: Any, context: Context, base: Law, pushforward: Any) -> None:
        super().__init__(part, context, base)
        self.is_exact, self.turn, self.of = not base.has_atoms, None, pushforward
        self.steps: Sequence[tuple[Transform, np.dtype]] = [
            (wide, FLOAT64) if (wide := step._in_float64()) else (step, pushforward.place.dtype)
            for step in pushforward.parts
        ]
        self.slack = max(2 * float(np.finfo(context.coarse).eps), 1e-13)
        self.eps = max([self.eps, *(float(np.finfo(dtype).eps) for _, dtype in self.steps)])

    def forward(self, x: Any) -> Variable:
        x = self.variable(x)
        for step, dtype in self.steps:
            x = step.forward(as_dtype(x, dtype))
        return as_dtype(x, FLOAT64)

    def backward(self, y: Any) -> Variable:
        y = self.variable(y)
        for step, dtype in reversed(self.steps):
            y = step.inverse(as_dtype(y, dtype))
        return as_dtype(y, FLOAT64)

    @once
    def rises(self) -> Any:
        return self.of.monotone_sign("cdf") > 0

    def ordered(self, first: Any, second: Any) -> tuple[Any, Any]:
        rises = self.xp.asarray(self.rises())
        return self.xp.where(rises, first, second), self.xp.where(rises, second, first)

    @once
    def ends(self) -> tuple[Any, Any]:
        image = self.of.supports[-1]
        known = (image.low, image.high) if isinstance(image, Interval) else (-INF, INF)
        if self.of.chain.sign is None:
            return self.array(known[0]), self.array(known[1])
        low, high = self.ordered(*map(self._image, self.base.ends()))
        where = self.xp.where  # a formula may give NaN at infinity
        return where(low == low, low, self.array(known[0])), where(
            high == high, high, self.array(known[1])
        )

    def _image(self, x: Any) -> Any:
        """Where the base's atoms land. One that stands for a whole number lands exactly on it."""
        with chainer.no_backprop_mode():
            xp, y = self.xp, self.forward(x).array
            if not self.has_atoms:
                return y
            whole = xp.floor(y + 0.5)
            if not self.has_density:
                y = xp.where(abs(y - whole) <= xp.minimum(self.slack * abs(y) / 2, 1e-6), whole, y)
            return xp.where(x == self._source_of_zero(), 0, y)

    @once
    def _source_of_zero(self) -> Any:
        zero = self.array(0)
        x = self.backward(zero).array
        return self._atom_for(zero, x, x).atom

    @once
    def _image_of_zero(self) -> Any:
        return self.forward(self.base.locate(self.array(0)).atom).array

    def _atom_for(self, y: Any, x: Any, source: Any) -> Nearby:
        """The base's atoms around ``x``, and the one that ``y``, from ``source``, stands for."""
        xp, slack, (below, above, atom) = self.xp, self.slack, self.base.locate(x)
        nearest = xp.where(atom == atom, atom, xp.where(x - below <= above - x, below, above))
        with chainer.no_backprop_mode():
            # Atoms can crowd towards 0 more closely than their images tell apart.
            gap, is_rounded = abs(self._image_of_zero() - y), cast(y, self.context.coarse) == y
            nearest = xp.where(gap < xp.where(is_rounded, slack, 1e-13) * abs(y), 0, nearest)
            image = self.forward(nearest).array
        miss = abs(source - nearest)
        close = (abs(image - y) <= slack * abs(y)) | (miss <= slack * abs(nearest))
        close = close & (~(miss > (above - below) / 10) | (nearest == 0))
        close = close | self.stands_for(y, image, FLOAT64)
        found = ((atom == atom) & (x == source)) | (close & (abs(nearest) < INF) & (abs(y) < INF))
        return Nearby(below, above, xp.where(found, nearest, NAN))

    def _source(self, y: Variable) -> tuple[Variable, Nearby | None]:
        """What the base's value must be. It is infinite beyond an end, but for an atom there."""
        xp, at, (low, high) = self.xp, self.array(y), self.ends()
        inside = (at > low) & (at < high)
        x = self.backward(self.either(inside, y, self.run(within, at, low, high).array))
        beyond = xp.where(at <= low, -INF, xp.where(at >= high, INF, NAN))
        if self.of.chain.sign is not None:
            beyond = self.ordered(beyond, -beyond)[0]
        near = None
        if self.has_atoms:
            # Just beyond an end, a number may still stand for the atom there.
            with chainer.no_backprop_mode():
                unclipped = self.backward(at).array
            near = self._atom_for(
                at, xp.where(unclipped == unclipped, unclipped, x.array), unclipped
            )
            x, inside = self.moved(x, near.atom), inside | (near.atom == near.atom)
        return self.either(inside, x, beyond), near

    def _unrounded_source(self, y: Variable) -> Point | None:
        """Beside atoms no Point is read. This one tells where the density's share is lost."""
        if not (self.has_atoms and self.has_density and self.of.last_to_magnify >= 0):
            return None
        with chainer.no_backprop_mode():
            back = Compose([step for step, _ in self.steps]).inv
            found = carried(back, as_dtype(y, FLOAT64), False)
        return found[0] if found and isinstance(found[0], Point) else None

    def locate(self, x: Any) -> Nearby:
        if not self.has_atoms:
            return self.base.locate(x)
        with chainer.no_backprop_mode():
            near: Any = self._source(self.variable(x))[1]
        below, above, atom = map(self._image, near)
        if self.of.chain.sign is not None:
            where, (low, high) = self.xp.where, self.ends()
            below, above = self.ordered(below, above)
            below = where(x > high, high, where((x < low) | (below != below), -INF, below))
            above = where(x < low, low, where((x > high) | (above != above), INF, above))
        return Nearby(below, above, atom)

    def tracked(self, atom: Any) -> Variable:
        with chainer.no_backprop_mode():
            x = self._source(self.variable(atom))[0].array
        x = self.xp.where(abs(x) < INF, x, self.base.ends()[0])
        return self.moved(self.forward(self.base.tracked(x)), atom)

    def breaks(self) -> list[Variable]:
        found = list(map(self.variable, self.ends()))
        for x in self.base.breaks():
            if not surely(abs(x.array) == INF):
                # The image of an end is the other way of naming it, and moves with the parameters.
                y = self._image(self.array(x))
                safe = self.either((abs(x.array) < INF) & (abs(y) < INF), x, self._inner_point())
                found.append(self.moved(self.forward(safe), self.xp.where(y == y, y, INF)))
        return found

    def _inner_point(self) -> Any:
        low, high = self.base.ends()
        middle = self.xp.minimum(self.xp.maximum(low + 1, 0), high - 1)
        return self.xp.where(high - low < INF, (low + high) / 2, middle)

    def can_give(self, y: Any) -> Any:
        x = self._source(self.variable(y))[0].array
        return self.of.supports[0].holds(x) & (abs(x) < INF)

    def on_atoms(self, x: Variable, y: Variable) -> Variable:
        """Draws ``y``, with those that came from atoms among ``x`` put exactly on their images."""
        atom = self.base.locate(self.array(x)).atom
        return self.either(atom == atom, self.moved(self.forward(x), self._image(atom)), y)

    def score(self, y: Variable) -> Score:
        x, _ = self._source(y)
        value, is_mass = self.base.score(x)
        if not self.has_density:
            return Score(value, is_mass)
        if (point := self._unrounded_source(y)) is not None:
            checked = point.checked(lambda x: self.base.score(x).value, 0, value)
            value = self.either(is_mass, value, checked)
        outside, y = abs(x.array) == INF, self.either(is_mass, self.array(y), y)
        log_det: Any = 0
        for step, dtype in reversed(self.steps):
            y, term = step.inverse_and_log_det(as_dtype(y, dtype))
            log_det = self.run(_with_jacobian, log_det, term, 0, 0)
        return Score(self.run(_with_jacobian, value, log_det, is_mass, outside), is_mass)

    @once
    def _pulled(self, cut: Cut) -> Cut:
        x, point = self._source(cut.x)[0], self._unrounded_source(cut.x)
        if point is not None and (found := point.drift(point.value())) is not None:
            x = self.either((found[1] > 0) & (abs(x.array) < INF), NAN, x)
        return Cut(x, cut.after ^ (self.rises() ^ True))

    def _sides(self, a: Cut | None, b: Cut | None) -> tuple[Cut | None, Cut | None]:
        rises, (a, b) = self.rises(), (cut and self._pulled(cut) for cut in (a, b))
        if isinstance(rises, bool):
            return (a, b) if rises else (b, a)

        def chosen(first: Cut | None, second: Cut | None, end: float) -> Cut:
            first, second = (cut or Cut(self.variable(end)) for cut in (first, second))
            after = (rises & first.after) | (~rises & second.after)
            return Cut(self.either(rises, first.x, second.x), after)

        return chosen(a, b, -INF), chosen(b, a, INF)

    def between(self, a: Cut | None, b: Cut | None) -> Variable:
        return self.base.between(*self._sides(a, b))

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        inner = integrand._replace(function=lambda x: integrand.function(self.forward(x)))
        return self.base.expect(inner, *self._sides(a, b))

    def inverse(self, q: Variable) -> Variable | None:
        x = self.base.inverse(q) if self.rises() is True else None
        return x if x is None else self.moved(self.forward(x), self._image(self.array(x)))

    def guess(self, level: Level) -> Any:
        sides = self.ordered(level.below.array, level.above.array)
        return self._image(self.array(self.base.guess(Level(*map(self.variable, sides)))))


class MappedDensity(Density):
    """Asks the distribution itself, which stays exact where a map saturates, but for two things.

    An interval between a mixture's modes, and an integral over them, are left to ``mapped``.
    """

    def __init__(self, part: Any, context: Context, mapped: Mapped) -> None:
        super().__init__(part, context, part.domain)
        self.mapped, self.kept, self.is_smooth = mapped, mapped.kept, mapped.is_smooth
        self.is_plain = type(mapped.base) is Density

    def ends(self) -> tuple[Any, Any]:
        return self.mapped.ends()

    def between(self, a: Cut | None, b: Cut | None) -> Variable:
        of = self.mapped.of
        saturates = of.is_bounded(0) and not of.chain._is_affine
        return super().between(a, b) if saturates else self.mapped.between(a, b)

    def guess(self, level: Level) -> Any:
        return self.mapped.guess(level)

    def breaks(self) -> list[Variable]:
        return self.mapped.breaks()

    def inverse(self, q: Variable) -> Variable | None:
        return super().inverse(q) if self.is_plain else None

    def peak(self) -> Variable | None:
        peak = self.mapped.base.peak()
        return peak if peak is None else self.mapped.forward(peak)

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        # A tail that a map has made heavy is a power law only after the map.
        low, high = self.ends()
        if self.is_plain and cuda.to_cpu((high - low == INF).any()):
            return super().expect(integrand, a, b)
        return self.mapped.expect(integrand, a, b)
