"""Any distribution of scalars, rounded to a grid."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, at_index, first_index
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._domains import Bins, Grid
from chainprob.distributions._wrappers.base import widened
from chainprob.distributions._wrappers.intervals import Cut, log_between, number_beside, run_wide
from chainprob.distributions._wrappers.quantiles import Level, quantile
from chainprob.distributions._wrappers.scalar_wrapper import ScalarWrapper
from chainprob.distributions.logistic import Logistic
from chainprob.functions import node_for, without_slope_at_zero
from chainprob.kernels import INF, NAN, Expr, formula, ops


def _upper_edge(bins: Bins, index: Expr) -> Expr:
    edge = ops.where(index >= bins.last, INF, bins.centre(index + 0.5))
    return ops.where(bins.valid, ops.where((index < bins.first) | (index == -INF), -INF, edge), NAN)


@formula
def _bin_bottom(x: Expr, width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    """Off the grid the bin is empty."""
    bins = Bins(width, low, high, eps)
    return ops.where(bins.holds(x), _upper_edge(bins, bins.nearest(x) - 1), INF)


@formula
def _bin_top(x: Expr, width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    """The upper edge of the last bin whose centre is at most ``x``."""
    bins = Bins(width, low, high, eps)
    index = ops.where(bins.is_centre(x), bins.nearest(x), ops.floor(bins.position(x)))
    return _upper_edge(bins, index)


@formula
def _bin_centre(x: Expr, width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    bins = Bins(width, low, high, eps)
    centre = bins.value(ops.clip(bins.nearest(x), bins.first, bins.last))
    return ops.where(bins.valid, ops.clip(centre, low, high), NAN)


@formula
def _same_centre(x: Expr, width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    """A centre, as a function of the grid's parameters."""
    bins = Bins(width, low, high, eps)
    return bins.centre(bins.nearest(x))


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

    def _validate(self) -> None:
        super()._validate()
        with chainer.no_backprop_mode():
            index = first_index(run_wide(_is_invalid, *self._grid()).array)
        if index is not None:
            raise ValueError(
                f"{type(self).__name__}: high must be a whole, positive number of widths above "
                f"low, but is not{at_index(index)}"
            )

    def _grid(self, x: Variable | None = None) -> tuple[Variable, ...]:
        """The operands that follow ``x`` in this file's formulas."""
        dtypes = [self._rounded_to] + ([x.dtype] if x is not None and x.dtype.kind == "f" else [])
        width = self.width
        return width, self.low, self.high, number_beside(np.finfo(min(dtypes)).eps, width)

    @property
    def domain(self) -> Grid:
        return Grid(*(value.array for value in self._grid()))

    def _score(self, x: ArrayLike, summed_axes: int) -> Variable:
        d, x = self._read_data(x, "log_prob")
        base = d._part("base")
        operands = base.loc, base.scale, x.array, *d._grid(x)
        node = node_for(_discretized_logistic_log_prob)
        return node.over(operands, d._batch_shape, summed_axes, d._dtype)

    @property
    def _is_logistic(self) -> bool:
        return type(self._parts["base"]) is Logistic

    def log_prob(self, x: ArrayLike) -> Variable:
        if self._is_logistic:
            return self._score(x, 0)
        d, x = self._read_data(x, "log_prob")
        base, grid = d._wide_base, d._grid(x)
        edges = (Cut(base, run_wide(rule, x.array, *grid)) for rule in (_bin_bottom, _bin_top))
        return d._narrowed(log_between(*edges))

    def _summed_log_prob(self, x: ArrayLike, ndim: int) -> Variable:
        if self._is_logistic and type(self).log_prob is Discretized.log_prob:
            return without_slope_at_zero(self._score(x, ndim))
        return super()._summed_log_prob(x, ndim)

    def _tail(self, method: str, x: ArrayLike) -> Variable:
        d, x = self._read_data(x, method)
        return d._narrowed(getattr(d._wide_base, method)(run_wide(_bin_top, x.array, *d._grid(x))))

    def cdf(self, x: ArrayLike) -> Variable:
        return self._tail("cdf", x)

    def log_cdf(self, x: ArrayLike) -> Variable:
        return self._tail("log_cdf", x)

    def survival_function(self, x: ArrayLike) -> Variable:
        return self._tail("survival_function", x)

    def log_survival_function(self, x: ArrayLike) -> Variable:
        return self._tail("log_survival_function", x)

    def _quantile(self, level: Level) -> Variable:
        try:
            with chainer.no_backprop_mode():
                guess = self._wide_base.icdf(run_wide(ops.exp, level.below)).array
        except NotImplementedError:
            guess = NAN
        return quantile(widened(self), level, guess)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        with chainer.no_backprop_mode():
            x = self._draw_unwrapped(widened(self._spread("base")), n, rng)
            centre = run_wide(_bin_centre, x, *self._grid())
            return Variable(self._result(ops.finite, centre).array, requires_grad=False)

    def _nodes(self, wanted: str) -> tuple[Variable, Variable]:
        points, weights = self._nodes_on(self.domain.lattice, wanted)
        return run_wide(_same_centre, points, *self._grid()), weights
