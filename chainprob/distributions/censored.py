"""Any distribution of scalars, clipped to an interval."""

from __future__ import annotations

from typing import Any

import chainer.functions as F
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, at_index, first_index, quietly_on
from chainprob.distributions._domains import Within
from chainprob.distributions._wrappers.bounded import Bounded
from chainprob.distributions._wrappers.intervals import has_atoms, log_add, log_atom, run_wide
from chainprob.distributions.truncated import Truncated, _Window
from chainprob.functions import as_dtype, node_for
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Formula, formula, ops


def _if_ordered(value: Expr, witness: Expr, low: Expr, high: Expr) -> Expr:
    return ops.where((low < high) & (witness == witness), value, NAN)


@formula
def _censored_log_prob(
    inner: Expr, at_low: Expr, at_high: Expr, x: Expr, low: Expr, high: Expr
) -> Expr:
    value = ops.where(x == low, at_low, ops.where(x == high, at_high, inner))
    value = ops.where((x < low) | (x > high), -INF, ops.where(ops.isnan(x), NAN, value))
    return _if_ordered(value, at_low, low, high)


def _tail(name: str, below: float, above: float) -> Formula:
    def body(inner: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
        value = ops.where(x < low, below, ops.where(x >= high, above, inner))
        return _if_ordered(value, inner, low, high)

    return Formula(body, name=f"censored_{name}")


_TAILS = {
    "cdf": _tail("cdf", 0, 1),
    "log_cdf": _tail("log_cdf", -INF, 0),
    "survival_function": _tail("survival_function", 1, 0),
    "log_survival_function": _tail("log_survival_function", 0, -INF),
}


@formula
def _censor(x: Expr, low: Expr, high: Expr) -> Expr:
    return _if_ordered(ops.clip(x, low, high), x, low, high)


@formula
def _mass_below(log_cdf: Expr, log_atom: Expr) -> Expr:
    return ops.exp(log_cdf) - ops.exp(log_atom)


@formula
def _scaled_weight(weight: Expr, log_mass: Expr) -> Expr:
    return ops.where(log_mass == -INF, 0, weight * ops.exp(log_mass))


class Censored(Bounded):
    r"""The distribution of ``clip(X, low, high)``, as in a Tobit model or in survival analysis.

    .. math:: p(x) = \begin{cases} P_\mathrm{base}(X \le l) & x = l \\
        p_\mathrm{base}(x) & l < x < h \\ P_\mathrm{base}(X \ge h) & x = h \end{cases}

    ``log_prob`` is a mass at a bound, and ``-inf`` beyond it: clip the data first.

    Args:
        base: A distribution of scalars with a cdf, continuous or discrete.
        low: Smaller values are recorded as this; by default none are.
        high: Larger values are recorded as this; by default none are.

    >>> D.Censored(D.Exponential(1), high=3).log_prob([2, 3, 4]).array
    array([ -2.,  -3., -inf], dtype=float32)
    """

    _has_atoms = True

    def _validate(self) -> None:
        super()._validate()
        with quietly_on(self.low.array):
            index = first_index(self.low.array >= self.high.array)
        if index is not None:
            raise ValueError(
                f"{type(self).__name__}: low must be below high, but is not{at_index(index)}"
            )

    @property
    def has_rsample(self) -> bool | None:  # type: ignore[override]
        return self._part("base").has_rsample

    @property
    def domain(self) -> constraints.Constraint:
        return Within(self._part("base").domain, self.low.array, self.high.array, ends=True)

    def _with_ends(self, inner: Variable, x: Variable) -> Variable:
        base, (low, high) = self._part("base"), self._bounds
        at_high = base.log_survival_function(high)
        if has_atoms(base):
            at_high = run_wide(log_add, at_high, log_atom(base, high))
        return self._result(_censored_log_prob, inner, base.log_cdf(low), at_high, x, low, high)

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_exactly(x, "log_prob")
        return d._with_ends(d._part("base").log_prob(x), x)

    def _log_atom(self, x: Variable) -> Variable:
        x = self._comparable(x)
        return self._with_ends(log_atom(self._part("base"), x), x)

    def _tail(self, method: str, x: ArrayLike) -> Variable:
        d, x = self._read_exactly(x, method)
        return d._result(_TAILS[method], getattr(d._part("base"), method)(x), x, *d._bounds)

    def cdf(self, x: ArrayLike) -> Variable:
        return self._tail("cdf", x)

    def log_cdf(self, x: ArrayLike) -> Variable:
        return self._tail("log_cdf", x)

    def survival_function(self, x: ArrayLike) -> Variable:
        return self._tail("survival_function", x)

    def log_survival_function(self, x: ArrayLike) -> Variable:
        return self._tail("log_survival_function", x)

    def icdf(self, x: ArrayLike) -> Variable:
        d, q = self._read_data(x, "icdf")
        return d._result(_censor, d._part("base").icdf(q), d.low, d.high)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        x = self._result(
            _censor, self._draw_unwrapped(self._spread("base"), n, rng), self.low, self.high
        )
        return Variable(x.array, requires_grad=False) if self.has_rsample is False else x

    def _nodes(self, wanted: str) -> tuple[Variable, Variable]:
        inner = object.__new__(Truncated)  # on the same base and bounds, which need no new checks
        inner.__dict__.update(vars(self._with(self._parameters, self._batch_shape)))
        points, weights = inner._nodes(wanted)
        window = _Window(inner)
        at_low = log_atom(window.base, window.low.x)
        rows = [
            (points, run_wide(_scaled_weight, weights, window.log_mass_or_never)),
            (self.low, run_wide(_mass_below, window.low.tails[0], at_low)),
            (self.high, run_wide(ops.exp, window.high.tails[1])),
        ]
        shapes = [(len(points), *self._batch_shape), *[(1, *self._batch_shape)] * 2]
        points, weights = (
            F.concat(list(map(as_dtype, column, [FLOAT64] * 3, shapes)), 0)
            for column in zip(*rows, strict=True)
        )
        return node_for(_censor).over((points, self.low, self.high)), weights
