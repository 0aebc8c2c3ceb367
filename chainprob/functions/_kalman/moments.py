"""Normal distributions in a form that keeps the digits of their narrow directions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._arithmetic import plus
from chainprob.functions._sequences._steps import product, sandwich, with_value

# A diffuse entry this far below the terms that made it is their rounding error.
CANCELLED = 1e-10


class Moments(NamedTuple):
    """``mean + N(0, spread) + factor @ normal + diffuse @ flat``. The mean is a column."""

    mean: Variable
    spread: Variable
    factor: Variable | None = None
    diffuse: Variable | None = None

    def each(self, function: Callable[[Variable], Variable]) -> Moments:
        fields: list[Any] = [None if x is None else function(x) for x in self]
        return Moments(*fields)

    def mapped(self, matrix: Variable) -> Moments:
        """Those of ``matrix`` times the variable."""
        factor, diffuse = (x if x is None else product(matrix, x) for x in self[2:])
        if self.diffuse is not None:
            with quietly_on(matrix.array) as xp:
                terms = xp.matmul(abs(matrix.array), abs(self.diffuse.array))
            diffuse = without_residue(diffuse, terms)
        return Moments(product(matrix, self.mean), sandwich(matrix, self.spread), factor, diffuse)

    def shifted(self, mean: Any, spread: Variable | None = None) -> Moments:
        wider = self.spread if spread is None else plus(self.spread, spread)
        return self._replace(mean=plus(self.mean, mean), spread=wider)


def without_residue(diffuse: Variable, scale: Any) -> Variable:
    with quietly_on(scale) as xp:
        exact = xp.where(abs(diffuse.array) <= CANCELLED * scale, 0.0, diffuse.array)
    return with_value(diffuse, exact)
