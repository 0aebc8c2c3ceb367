"""Integrals of a cdf's squared tails, over panels that are halved until they are resolved.

Arrays here have the axes (nodes, panels, *shape), or the last of those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda
from numpy.polynomial import legendre

from chainprob.distributions._laws.law import Cut, Law
from chainprob.kernels import INF, NAN, Expr, formula, ops

Pair = tuple[Variable, Variable]
Tails = Callable[[Cut], Pair]
"""Gives the logarithms of the two functions whose squares are integrated."""

_NODES = 10
_MOST_ROUNDS, _MOST_PANELS, _MOST_IN_ALL = 200, 2**8, 2**20
_MANY, _DENSE = 2.0**16, 2.0**33
"""With the second number of steps in a panel, a staircase is as good as a ramp."""


def _rule(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Nodes on [-1, 1], moved to [0, 1], and their weights."""
    return (nodes + 1) / 2, np.linalg.inv(legendre.legvander(nodes, _NODES - 1))[0]


_GAUSS = _rule(legendre.leggauss(_NODES)[0])
# With nodes at the ends, a monotone function can hide no step from the rule.
_LOBATTO = _rule(np.array([-1, *legendre.Legendre.basis(_NODES - 1).deriv().roots().real, 1]))
_HIGHEST = np.linalg.inv(legendre.legvander(2 * _LOBATTO[0] - 1, _NODES - 1))[-2:]
"""These give the last coefficients of the polynomial through its nodes."""


@functools.cache
def _corrections() -> np.ndarray:
    """Euler and Maclaurin's terms, which turn Gauss's weights into those of a midpoint sum."""
    basis = np.linalg.inv(legendre.legvander(2 * _GAUSS[0] - 1, _NODES - 1))
    rows = [_GAUSS[1]]
    for order, factor in enumerate((-1 / 24, 7 / 5760, -31 / 967680, 127 / 154828800), 1):
        slopes = legendre.legder(basis, 2 * order - 1, scl=2)
        rows.append(factor * (legendre.legval(1, slopes) - legendre.legval(-1, slopes)))
    return np.array(rows)


def _log_growth(a: Expr, b: Expr, centre: Expr) -> tuple[Expr, Expr]:
    """A panel far longer than its distance from the centre is spanned geometrically."""
    growth = ops.log((b - centre) / (a - centre))
    return (abs(growth) > 0.5) & (abs(growth) < INF), growth


@formula
def _centre_if_long(a: Expr, b: Expr, centre: Expr) -> Expr:
    return ops.where(_log_growth(a, b, centre)[0], centre, NAN)


@formula
def _node(share: Expr, a: Expr, b: Expr, centre: Expr) -> Expr:
    is_long, growth = _log_growth(a, b, centre)
    x = ops.where(is_long, centre + (a - centre) * ops.exp(share * growth), a + share * (b - a))
    return ops.where(share == 0, a, ops.where(share == 1, b, x))


@formula
def _weight(weight: Expr, share: Expr, a: Expr, b: Expr, centre: Expr) -> Expr:
    is_long, growth = _log_growth(a, b, centre)
    return weight * ops.where(is_long, (a - centre) * ops.exp(share * growth) * growth, b - a)


@formula
def weighted_square(log_tail: Expr, weight: Expr) -> Expr:
    return ops.where(log_tail == -INF, 0, weight * ops.exp(2 * log_tail))


class Panels:
    """Chooses edges for one law, and integrates between any of them."""

    def __init__(self, law: Law, tails: Tails, centre: Any) -> None:
        self.law, self.xp, self.tails, self.centre = law, law.xp, tails, centre

    def column(self, values: Any, ndim: int) -> Any:
        return self.xp.asarray(values, float).reshape((-1,) + (1,) * ndim)

    def _sums(self, cut: Cut, weight: Any) -> Pair:
        below, above = (F.sum(self.law.run(weighted_square, t, weight), 0) for t in self.tails(cut))
        return below, above

    def inside(self, a: Variable, b: Variable) -> Panels:
        """For parts of these panels. One that ends near the centre is no reason for a new rule."""
        centre = self.law.run(_centre_if_long, a.array, b.array, self.centre).array
        return type(self)(self.law, self.tails, centre)

    def integrals(self, a: Variable, b: Variable) -> Pair:
        share, weight = (self.column(v, max(a.ndim, b.ndim)) for v in _GAUSS)
        operands = share, a, b, self.centre
        cut = Cut(self.law.run(_node, *operands))
        return self._sums(cut, self.law.run(_weight, weight, *operands))

    def _trial(self, a: Any, b: Any) -> tuple[Any, Any, Any]:
        """Both integrals along a new first axis, and the least and most that their error can be."""
        xp, (share, weight) = self.xp, (self.column(v, a.ndim) for v in _LOBATTO)
        operands = share, a, b, self.centre
        x = self.law.run(_node, *operands).array
        # Just short of the end, for a cdf that jumps where no atom is declared.
        x = xp.maximum(xp.minimum(x, b - (2e-16 * abs(b) + 1e-300)), a)
        tails = self.tails(Cut(self.law.variable(x), share < 0.5 if self.law.has_atoms else True))
        stretch = self.law.run(_weight, 1, *operands)
        values = xp.stack([self.law.run(weighted_square, tail, stretch).array for tail in tails])
        roughness = sum(abs((self.column(row, a.ndim) * values).sum(axis=1)) for row in _HIGHEST)
        return (weight * values).sum(axis=1), 0, roughness

    def _middle(self, a: Any, b: Any) -> Any:
        return self.law.run(_node, 0.5, a, b, self.centre).array

    def _most_panels(self, size: int) -> int:
        """Rounding in a cdf could otherwise keep every panel unsettled."""
        return max(_MOST_PANELS, min(_MOST_IN_ALL // size, 16 * _MOST_PANELS))

    def refined(self, edges: Any, tolerance: float, noise: float) -> tuple[Any, Any]:
        """More edges, and where they leave an error that would show."""
        xp, size = self.xp, max(edges[0].size, 1)
        with chainer.no_backprop_mode():
            a, b = edges[:-1], edges[1:]
            sums, _, bound = self._trial(a, b)
            errors = xp.where(b > a, bound + 0 * sums, 0)
            for _ in range(_MOST_ROUNDS):
                # The least score is about this, and a far panel counts only for far data.
                least = sums.min(axis=0).sum(axis=0)
                allowed = tolerance * (least + sums) + noise * self._blur(a, b, sums)
                excess = xp.where(errors > allowed, errors / allowed, 0).max(axis=0)
                count = int(cuda.to_cpu((excess > 0).sum(axis=0)).max(initial=0))
                if not count or len(a) + count > self._most_panels(size):
                    break
                order = xp.argsort(-excess, axis=0)
                a, b = (xp.take_along_axis(v, order, 0) for v in (a, b))
                sums, errors = (xp.take_along_axis(v, order[None], 1) for v in (sums, errors))
                middle = self._middle(a[:count], b[:count])
                left, right = (
                    xp.concatenate([a[:count], middle]),
                    xp.concatenate([middle, b[:count]]),
                )
                halves, hidden, bound = self._trial(left, right)
                miss = abs(halves[:, :count] + halves[:, count:] - sums[:, :count]) / 2
                miss = xp.where(
                    right > left, xp.minimum(xp.concatenate([miss, miss], 1), bound) + hidden, 0
                )
                a, b = xp.concatenate([left, a[count:]]), xp.concatenate([right, b[count:]])
                sums = xp.concatenate([halves, sums[:, count:]], 1)
                errors = xp.concatenate([miss, errors[:, count:]], 1)
        found = xp.sort(xp.concatenate([a, edges[-1:]]), axis=0)
        return found, excess.sum(axis=0) * tolerance > 1e3 * max(tolerance, 1e-9)

    def _blur(self, a: Any, b: Any, sums: Any) -> Any:
        """How much the integrals would change, were each node off by a relative 1."""
        return abs(a) * self.xp.where(b > a, sums.min(axis=0) / (b - a), 0)


class Stairs(Panels):
    """For a law with atoms alone. Its edges are atoms, and its cdf is flat between them.

    Over evenly spaced atoms an integral is a sum, which a few of its terms determine where they
    are smooth. Other panels are halved until they hold no atom, or too little mass to matter.
    """

    def _step_at(self, x: Any, a: Any, b: Any) -> tuple[Any, Any]:
        """The middle and the length of the flat step that holds ``x``."""
        below, above, _ = self.law.locate(x)
        below, above = self.xp.fmax(below, a), self.xp.fmin(above, b)
        return below + (above - below) / 2, self.xp.maximum(above - below, 0)

    def _lay_out(self, a: Any, b: Any) -> tuple[Any, Any, Any, Any]:
        """The nodes, their shares of the width, where the sum is dense, and where it is trusted."""
        xp, width = self.xp, b - a
        # An irrational share misses the slivers between atoms that differ only by rounding.
        step = self._step_at(a + (1.5 - 1.25**0.5) * width, a, b)[1]
        count = xp.fmin(xp.fmax(xp.floor(width / step + 0.5), 1), 2 * _DENSE)
        eps = float(np.finfo(self.law.context.coarse).eps) if self.law.moves_together else 1e-15
        # One node will do where a panel is sure to be halved.
        fits = abs(count * step - width) <= count * (1e-6 * step + 4 * eps * (abs(a) + abs(b)))
        count = xp.where((fits | (count > _MANY)) & self.law.moves_together, count, 1)
        most = int(cuda.to_cpu(count).max(initial=1))
        index, share = (self.column(v[:most], a.ndim) for v in (range(_NODES), _LOBATTO[0]))
        places = xp.floor(share * xp.maximum(count - _NODES, 0) + 0.5) + index
        shares = (xp.minimum(places, count - 1) + 0.5) / count
        x = a + shares * width
        middles, steps = self._step_at(x, a, b)
        slack = 1e-6 * step + 4 * eps * abs(x)
        is_even = (abs(middles - x) + abs(steps - width / count) <= slack).all(axis=0)
        # With this many steps it no longer matters whether they are equal.
        longest = steps.max(axis=0)
        is_fine, is_dense = ((longest * n < width) & (count > _NODES) for n in (_MANY, _DENSE))
        x, shares = xp.where(is_fine, middles, x), xp.where(is_fine, (middles - a) / width, shares)
        weights = xp.where(index < count, 1 / count, 0)
        if most > _NODES:
            weights = xp.where(count > _NODES, self._interpolating(shares, count), weights)
        return x, weights, is_dense, is_even | is_fine | (width == 0)

    def _interpolating(self, shares: Any, count: Any) -> Any:
        """Weights that sum any polynomial through the nodes over all ``count`` steps."""
        xp, nodes = self.xp, list(shares)

        def product(x: Any, without: int) -> Any:
            return functools.reduce(
                xp.multiply, (x - node for i, node in enumerate(nodes) if i != without)
            )

        columns = (self.column(row, count.ndim) for row in _corrections())
        moments = sum(row * count ** (-2.0 * order) for order, row in enumerate(columns))
        gauss = self.column(_GAUSS[0], count.ndim)
        return xp.stack(
            [(moments * product(gauss, j)).sum(axis=0) / product(x, j) for j, x in enumerate(nodes)]
        )

    def _summed(self, a: Variable, b: Variable) -> tuple[Pair, Any]:
        xp, law = self.xp, self.law
        low, high = xp.broadcast_arrays(a.array, b.array)
        x, shares, is_dense, is_trusted = self._lay_out(low, high)
        weight = law.run(_weight, shares, 0, a, b, NAN)
        if cuda.to_cpu(is_dense.any()):
            share, weights = (self.column(v, low.ndim) for v in _LOBATTO)
            operands = share, a, b, self.centre
            x = xp.where(is_dense, law.run(_node, *operands).array, x)
            weight = law.either(is_dense, law.run(_weight, weights, *operands), weight)
        return self._sums(Cut(law.variable(x)), weight), is_trusted

    def integrals(self, a: Variable, b: Variable) -> Pair:
        return self._summed(a, b)[0]

    def _trial(self, a: Any, b: Any) -> tuple[Any, Any, Any]:
        xp, law = self.xp, self.law
        sums, is_trusted = self._summed(law.variable(a), law.variable(b))
        hidden = 0
        if not cuda.to_cpu(is_trusted.all()):
            first, last = (self.tails(Cut(law.variable(x), x is a)) for x in (a, b))
            rise = [
                xp.exp(2 * i.array) - xp.exp(2 * j.array) for i, j in zip(first, last, strict=True)
            ]
            hidden = xp.where(is_trusted, 0, (b - a) * abs(xp.stack(rise)))
            if not law.moves_together:  # only an edge gets the gradient of its atom
                hidden = xp.where(hidden > 0, INF, 0)
        return xp.stack([value.array for value in sums]), hidden, INF

    def _middle(self, a: Any, b: Any) -> Any:
        """An atom inside the panel if there is one, and otherwise its start."""
        xp, x = self.xp, super()._middle(a, b)
        below, above, _ = self.law.locate(x)
        x = xp.where((above > a) & (above < b), above, a)
        return xp.where((below > a) & (below < b), below, x)

    def _most_panels(self, size: int) -> int:
        return max(16 * _MOST_PANELS, _MOST_IN_ALL // size)

    def _blur(self, a: Any, b: Any, sums: Any) -> Any:
        return 0
