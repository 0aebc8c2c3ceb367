"""Any distribution of scalars, rounded to a grid."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, at_index, first_index
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._domains import Bins, Grid
from chainprob.distributions._laws.integrals import series
from chainprob.distributions._laws.law import (
    Context,
    Cut,
    Integrand,
    Law,
    Level,
    Nearby,
    Score,
    once,
)
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._wrappers.scalar_wrapper import ScalarWrapper
from chainprob.distributions.logistic import Logistic
from chainprob.functions import node_for, without_slope_at_zero
from chainprob.kernels import FLOAT64, INF, NAN, Expr, formula, ops


def _upper_edge(bins: Bins, index: Expr) -> Expr:
    edge = ops.where(index >= bins.last, INF, bins.centre(index + 0.5))
    return ops.where(bins.valid, ops.where((index < bins.first) | (index == -INF), -INF, edge), NAN)


@formula
def _bin_bottom(x: Expr, width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    """Off the grid the bin is empty."""
    bins = Bins(width, low, high, eps)
    return ops.where(bins.holds(x), _upper_edge(bins, bins.nearest(x) - 1), INF)


@formula
def _bin_top(x: Expr, after: Expr, width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    """The upper edge of the last bin whose centre is below a cut."""
    bins = Bins(width, low, high, eps)
    index = ops.where(
        bins.is_centre(x), bins.nearest(x) - (after == 0), ops.floor(bins.position(x))
    )
    return _upper_edge(bins, index)


@formula
def _bin_centre(x: Expr, shift: Expr, width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    bins = Bins(width, low, high, eps)
    centre = bins.value(ops.clip(bins.nearest(x) + shift, bins.first, bins.last))
    return ops.where(bins.valid, ops.clip(centre, low, high), NAN)


@formula
def _centre_near(x: Expr, side: Expr, width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    """The centre below ``x``, the one that it stands for, or the one above."""
    bins = Bins(width, low, high, eps)
    index = ops.where(side == 0, bins.nearest(x), ops.floor(bins.position(x)) + (side > 0))
    return ops.where((side != 0) | bins.is_centre(x), bins.value(index), NAN)


@formula
def _same_centre(x: Expr, width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    """A centre, as a function of the grid's parameters."""
    bins = Bins(width, low, high, eps)
    index = bins.nearest(x)
    return ops.where(index == bins.last, high, bins.centre(index))


@formula
def _is_invalid(width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    return ops.where(Bins(width, low, high, eps).valid, 0, 1)


@formula(loc=constraints.real, scale=constraints.positive, x=constraints.extended_real)
def _discretized_logistic_log_prob(
    loc: Expr, scale: Expr, x: Expr, width: Expr, low: Expr, high: Expr, eps: Expr
) -> Expr:
    """``sigmoid(b) - sigmoid(a)`` is ``sigmoid(b) sigmoid(-a) (1 - exp(a - b))``."""
    bins = Bins(width, low, high, eps)
    index = bins.nearest(x)
    offset, is_first, is_last = bins.centre(index) - loc, index == bins.first, index == bins.last
    value = (
        ops.where(is_first | is_last, 0, ops.log1mexp(-width / scale))
        - ops.where(is_first, 0, ops.softplus((offset - 0.5 * width) / scale))
        - ops.where(is_last, 0, ops.softplus(-(offset + 0.5 * width) / scale))
    )
    return ops.where(bins.valid, ops.where(bins.holds(x) & (value > -INF), value, -INF), NAN)


class _Binned(Law):
    def __init__(self, d: Discretized, context: Context) -> None:
        super().__init__(d, context, law_of(d._part("base"), context.wide))
        self.has_atoms, self.has_density, self.is_smooth = True, False, True
        self.moves_together = True
        self.is_exact, self.turn, self.grid = False, None, d._grid(context.coarse)

    def _edge(self, x: Variable, after: Any) -> Cut:
        return Cut(self.run(_bin_top, x.array, after, *self.grid))

    @once
    def _pulled(self, cut: Cut) -> Cut:
        return self._edge(cut.x, cut.after)

    def between(self, a: Cut | None, b: Cut | None) -> Variable:
        return self.base.between(a and self._pulled(a), b and self._pulled(b))

    def score(self, x: Variable) -> Score:
        if self.part._is_logistic:
            return Score(self.part._fused_score(x, 0, self.context), True)
        bottom = Cut(self.run(_bin_bottom, x.array, *self.grid))
        return Score(self.base.between(bottom, self._edge(x, True)), True)

    def locate(self, x: Any) -> Nearby:
        with chainer.no_backprop_mode():
            return Nearby(
                *(self.run(_centre_near, x, side, *self.grid).array for side in (-1, 1, 0))
            )

    def tracked(self, atom: Any) -> Variable:
        return self.run(_same_centre, atom, *self.grid)

    def centre_for(self, x: Any) -> Any:
        """That of the bin that holds a value of the base, whose atoms may lie on the edges."""
        with chainer.no_backprop_mode():
            x = self.base.snapped(self.variable(x))
            centre, shift = self.run(_bin_centre, x, 0, *self.grid), 0
            if self.base.has_atoms:
                bottom, top = (
                    self.base.snapped(self._edge(centre, s).x).array for s in (False, True)
                )
                shift = self.xp.where(x.array > top, 1, self.xp.where(x.array <= bottom, -1, 0))
            return self.run(_bin_centre, x, shift, *self.grid).array

    def ends(self) -> tuple[Any, Any]:
        low, high = map(self.centre_for, self.base.ends())
        return low, high

    def breaks(self) -> list[Variable]:
        return list(map(self.variable, self.ends()))

    def guess(self, level: Level) -> Any:
        return self.centre_for(self.base.guess(level))

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        return series(self, self.array(self.grid[0]), integrand, a, b)

    def moment(self, name: str) -> Variable:
        return self.numerical(name)


class Discretized(ScalarWrapper):
    r"""A distribution rounded to the centres of equal bins, as for the pixels of an image.

    .. math:: P(x) = F_\mathrm{base}(x + w / 2) - F_\mathrm{base}(x - w / 2)

    The centres are whole widths away from ``low``, or failing that from ``high`` or from 0. Data
    may miss a centre by rounding, or by a thousandth of a bin; anything else scores ``-inf``.

    Args:
        base: A distribution of scalars with a cdf.
        width: The distance between centres.
        low: The centre of a first bin, which takes the whole lower tail.
        high: The centre of a last bin, which takes the whole upper tail.

    >>> pixels = D.Discretized(D.Logistic(0.9, 0.1), width=2 / 255, low=-1, high=1)
    >>> pixels.prob(np.array([0, 254, 255]) / 127.5 - 1).array.round(3)
    array([0.   , 0.016, 0.277], dtype=float32)
    """

    width = parameter(constraints.positive, "The width of a bin.")
    low = parameter(constraints.extended_real, "The least value.")
    high = parameter(constraints.extended_real, "The greatest value.")

    support = "{low, low + width, ..., high}"
    has_rsample = False

    def __init__(
        self,
        base: chainer.Distribution,
        width: ArrayLike = 1,
        low: ArrayLike = None,
        high: ArrayLike = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        bounds = {"low": -INF if low is None else low, "high": INF if high is None else high}
        super().__init__(base, {"width": width, **bounds}, validate_args)

    def _law(self, context: Context) -> _Binned:
        return _Binned(self, context)

    def _validate(self) -> None:
        super()._validate()
        with chainer.no_backprop_mode():
            index = first_index(
                node_for(_is_invalid).over(self._grid(self._dtype), dtype=FLOAT64).array
            )
        if index is not None:
            raise ValueError(
                f"{type(self).__name__}: high must be a whole, positive number of widths above "
                f"low, but is not{at_index(index)}"
            )

    def _grid(self, coarse: np.dtype) -> tuple[Variable, ...]:
        """The operands that end this file's formulas."""
        eps = _arrays.constant(np.array(np.finfo(coarse).eps, FLOAT64), self._parameters.device)
        return *self._unrounded().values(), eps

    @property
    def domain(self) -> Grid:
        return Grid(*(value.array for value in self._grid(self._dtype)))

    @property
    def _is_logistic(self) -> bool:
        return type(self._parts["base"]) is Logistic

    def _fused_score(self, x: Variable, summed_axes: int, context: Context) -> Variable:
        base = self._part("base")
        operands = base.loc, base.scale, x.array, *self._grid(context.coarse)
        node = node_for(_discretized_logistic_log_prob)
        return node.over(operands, self._batch_shape, summed_axes, context.dtype)

    def log_prob(self, x: ArrayLike) -> Variable:
        return self._logistic_score(x, 0) if self._is_logistic else super().log_prob(x)

    def _logistic_score(self, x: ArrayLike, summed_axes: int) -> Variable:
        d, x = self._read_data(x, "log_prob")
        with d._context(x) as context:
            return d._fused_score(x, summed_axes, context)

    def _summed_log_prob(self, x: ArrayLike, ndim: int) -> Variable:
        if self._is_logistic and type(self).log_prob is Discretized.log_prob:
            return without_slope_at_zero(self._logistic_score(x, ndim))
        return super()._summed_log_prob(x, ndim)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        with chainer.no_backprop_mode(), self._context() as context:
            law = self._law(context)
            x = self._draw_unwrapped(self._spread("base")._widened(), law.base, n, rng)
            return law.variable(law.run(ops.finite, law.centre_for(x), dtype=self._dtype).array)
