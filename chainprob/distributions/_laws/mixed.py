"""The law of a mixture of scalars."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob._arrays import module_of
from chainprob.distributions._laws.law import Context, Cut, Integrand, Law, Nearby, Score, once
from chainprob.functions import add, as_dtype, choose, mixtures, sum_last
from chainprob.kernels import FLOAT64, INF, NAN, ops


def by_rank(scores: Variable, ranks: Any, weight: Variable, given: str) -> Score:
    """Keep the components that can give the point, and have the most atoms among its entries."""
    xp = module_of(scores.array)
    possible = (scores.array > -INF) & (weight.array > (0 if given == "p" else -INF))
    most = xp.where(possible, ranks, 0).max(axis=-1, keepdims=True)
    kept = (ranks >= most) | (scores.array != scores.array)
    return Score(choose(kept, scores, xp.full((), -INF), scores.dtype), most[..., 0] > 0)


class Mixed(Law):
    """``laws`` has one law for each component, or one with the components along its last axis."""

    def __init__(self, part: Any, context: Context, laws: Sequence[Law]) -> None:
        super().__init__(part, context)
        self.laws, self.is_stacked = laws, bool(part._inner_axes("components"))
        self.weight, self.given = part._weights(wide=context.dtype == FLOAT64)
        self.has_atoms = any(law.has_atoms for law in laws)
        self.has_density = any(law.has_density for law in laws)
        self.is_exact, self.eps = all(law.is_exact for law in laws), max(law.eps for law in laws)
        self.moves_together = all(law.moves_together for law in laws)
        densities = [law for law in laws if law.has_density]
        self.is_smooth = len(densities) * (1 + self.is_stacked) < 2 and all(
            law.is_smooth for law in laws
        )
        if all(law.kept is not None for law in laws):
            self.kept = self.xp.asarray(self._arrays(lambda law: law.kept).max(axis=-1) > 0)
        if any(law.turn for law in laws):
            low, high = (
                self._arrays(lambda law, i=i: (law.turn or (-INF, INF))[i]) for i in (0, 1)
            )
            self.turn = low.max(axis=-1), high.min(axis=-1)

    def _each(self, ask: Callable[..., Any]) -> Variable:
        values = [self.variable(ask(law)) for law in self.laws]
        if self.is_stacked:
            return values[0] if values[0].ndim else values[0][None]
        shape = np.broadcast_shapes(*(value.shape for value in values))
        return F.stack([as_dtype(value, FLOAT64, shape) for value in values], -1)

    def _arrays(self, ask: Callable[..., Any]) -> Any:
        return self._each(ask).array

    def _lifted(self, x: Any) -> Any:
        return x[..., None] if self.is_stacked and getattr(x, "shape", None) else x

    @once
    def _lifted_cut(self, cut: Cut) -> Cut:
        return Cut(self._lifted(cut.x), self._lifted(cut.after))

    def _log_average(self, log_values: Variable) -> Variable:
        return mixtures.MixtureLogProb(self.given).apply((log_values, self.weight))[0]

    def score(self, x: Variable) -> Score:
        found = {law: law.score(self._lifted(x)) for law in self.laws}
        scores = self._each(lambda law: law.masked(found[law].value))
        if not (self.has_atoms and self.has_density):
            return Score(self._log_average(scores), self.has_atoms)
        ranks = self._arrays(lambda law: found[law].is_mass)
        scores, is_mass = by_rank(scores, ranks, self.weight, self.given)
        return Score(self._log_average(scores), is_mass)

    def between(self, a: Cut | None, b: Cut | None) -> Variable:
        """Each component has a small tail even between the modes, where the mixture has none."""
        a, b = (cut and self._lifted_cut(cut) for cut in (a, b))
        return self._log_average(self._each(lambda law: law.masked(law.between(a, b))))

    def ends(self) -> tuple[Any, Any]:
        ends = {law: law.ends() for law in self.laws}
        low, high = (self._arrays(lambda law, i=i: ends[law][i]) for i in (0, 1))
        return low.min(axis=-1), high.max(axis=-1)

    def locate(self, x: Any) -> Nearby:
        near = self.merged([law.locate(self._lifted(x)) for law in self.laws])
        if not self.is_stacked:
            return near
        xp = self.xp
        below, above, atom = map(xp.atleast_1d, near)
        atom = xp.where(atom == atom, atom, -INF).max(axis=-1)
        return Nearby(below.max(axis=-1), above.min(axis=-1), xp.where(atom > -INF, atom, NAN))

    def tracked(self, atom: Any) -> Variable:
        """An atom that components share moves as their masses there would have it."""
        x = self.variable(self._lifted(atom))
        found = {law: law.score(x) for law in self.laws}
        masses = self._arrays(lambda law: self.either(found[law].is_mass, found[law].value, -INF))
        shares = mixtures.responsibilities(self.variable(masses), self.weight, self.given).array
        places = self._each(lambda law: law.tracked(law.snapped(x).array))
        return self.moved(sum_last(self.run(ops.weighted, shares, places), 1), atom)

    def breaks(self) -> list[Variable]:
        found = [x for law in self.laws for x in law.breaks()]
        if not self.is_stacked:
            return found
        return [each for x in found for each in (F.separate(x, x.ndim - 1) if x.ndim else [x])]

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        a, b = (cut and self._lifted_cut(cut) for cut in (a, b))
        function, log_scale, shape, name = integrand
        if self.is_stacked:
            shape, log_scale = (*shape, self.weight.shape[-1]), self._lifted(log_scale)

            def function(x: Variable) -> Variable:
                return F.moveaxis(integrand.function(F.moveaxis(x, x.ndim - 1, 0)), 0, x.ndim - 1)

        terms = []
        for index, law in enumerate(self.laws):
            weight = self.weight if self.is_stacked else self.weight[..., index]
            # A probability keeps its slope at 0, and a logit its digits far below.
            scale = log_scale if self.given == "p" else self.run(add, log_scale, weight)
            term = law.expect(Integrand(function, scale, shape, name), a, b)
            terms.append(self.run(ops.weighted, weight, term) if self.given == "p" else term)
        return sum_last(terms[0], 1) if self.is_stacked else functools.reduce(operator.add, terms)
