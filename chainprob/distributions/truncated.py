"""Any distribution of scalars, conditioned on an interval."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, at_index, first_index, quietly_on
from chainprob._random import Noise
from chainprob.distributions._domains import Within, bounds_of, lattice_of
from chainprob.distributions._wrappers.base import Wrapper, is_wide
from chainprob.distributions._wrappers.bounded import Bounded
from chainprob.distributions._wrappers.intervals import (
    Cut,
    has_atoms,
    is_atomic,
    log_add,
    log_atom,
    log_between,
    number_beside,
    run_wide,
)
from chainprob.distributions._wrappers.quantiles import Level, quantile
from chainprob.kernels import FLOAT64, INF, NAN, Expr, formula, in_float64, ops

# The tanh-sinh rule on (0, 1), as the logit of each level. It reaches exp(-233) from either end.
_SPACING = 1 / 32
_STEPS = np.arange(-160, 161) * _SPACING
_LOGITS = np.pi * np.sinh(_STEPS)
_LOG_BELOW, _LOG_ABOVE = -np.logaddexp(0, -_LOGITS), -np.logaddexp(0, _LOGITS)
_WEIGHTS = _SPACING * np.pi * np.cosh(_STEPS) * np.exp(_LOG_BELOW + _LOG_ABOVE)


@formula
def _interval_log_mass(log_mass: Expr, low: Expr, high: Expr) -> Expr:
    return ops.where((log_mass > -INF) & (low <= high), log_mass, NAN)


@formula
def _truncated_log_prob(log_prob: Expr, log_mass: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    outside = ((x < low) | (x > high) | (log_prob == -INF)) & (log_mass == log_mass)
    return ops.where(outside, -INF, in_float64(log_prob) - log_mass)


def _log_share(near: Expr, far: Expr, log_mass: Expr) -> Expr:
    """A share near 1 is known best from the other, small one."""
    value = ops.where(far - log_mass < -1, ops.log1mexp(far - log_mass), near - log_mass)
    return ops.where(near == -INF, -INF, ops.where(far == -INF, 0, value))


@formula
def _truncated_log_cdf(
    below: Expr, above: Expr, log_mass: Expr, x: Expr, low: Expr, high: Expr
) -> Expr:
    value = ops.where(x < low, -INF, ops.where(x >= high, 0, _log_share(below, above, log_mass)))
    return ops.where(ops.isnan(in_float64(log_mass)) | ops.isnan(x), NAN, value)


@formula
def _truncated_log_survival_function(
    below: Expr, above: Expr, log_mass: Expr, x: Expr, low: Expr, high: Expr
) -> Expr:
    value = ops.where(x < low, 0, ops.where(x >= high, -INF, _log_share(above, below, log_mass)))
    return ops.where(ops.isnan(in_float64(log_mass)) | ops.isnan(x), NAN, value)


@formula
def _base_level(q: Expr, log_cdf_high: Expr, log_mass: Expr) -> Expr:
    level = ops.exp(log_cdf_high) - (1 - q) * ops.exp(log_mass)
    return ops.clip(level, ops.limit("tiny"), 1 - ops.limit("epsneg"))


def _is_bulk(log_mass: Any, log_cdf_high: Any) -> Any:
    """Whether the levels of the base's cdf resolve the interval finely."""
    return (log_mass > -400) & (log_mass - log_cdf_high > -7)


@formula
def _quantile_guess(
    by_base: Expr,
    log_cdf_high: Expr,
    log_mass: Expr,
    below: Expr,
    above: Expr,
    low: Expr,
    high: Expr,
    at_low: Expr,
    at_high: Expr,
) -> Expr:
    """Beyond the bulk, supposes that the density falls exponentially from a bound."""
    from_low = low - above * ops.exp(log_mass - at_low)
    from_high = high + below * ops.exp(log_mass - at_high)
    guess = ops.where(at_low > at_high, from_low, from_high)
    guess = ops.where((guess >= low) & (guess <= high), guess, low + ops.exp(below) * (high - low))
    guess = ops.where(_is_bulk(log_mass, log_cdf_high) & (by_base == by_base), by_base, guess)
    guess = ops.where((below < -16) & (abs(at_low) < INF), from_low, guess)
    return ops.where((above < -16) & (abs(at_high) < INF), from_high, guess)


@formula
def _count_guess(by_base: Expr, log_cdf_high: Expr, log_mass: Expr, low: Expr, high: Expr) -> Expr:
    nearest_the_bulk = ops.where(log_cdf_high > -1, low, high)
    return ops.where(_is_bulk(log_mass, log_cdf_high), by_base, nearest_the_bulk)


@formula
def _within_bounds(x: Expr, low: Expr, high: Expr) -> Expr:
    return ops.where(x <= low, low, ops.where(x >= high, high, x))


@formula
def _truncated_draw(x: Expr, low: Expr, high: Expr, least: Expr, most: Expr) -> Expr:
    """Keeps clear of the ends of the base's support, where its density may be 0 or infinite."""

    def inset(end: Expr) -> Expr:
        return ops.maximum(abs(end) * ops.limit("eps"), ops.limit("tiny"))

    least = ops.where(least > -INF, least + inset(least), -ops.limit("max"))
    most = ops.where(most < INF, most - inset(most), ops.limit("max"))
    return _within_bounds(ops.clip(in_float64(x), least, most), low, high)


class _Window:
    """A truncated distribution in float64, which keeps its normaliser for the length of a call."""

    def __init__(self, d: Truncated) -> None:
        self.base, self.bounds = d._wide_base, d._bounds
        self.batch_shape, self.domain = d.batch_shape, d.domain
        self._has_atoms = has_atoms(self.base)
        self._dtype = FLOAT64 if is_wide(self.base) else d._dtype
        self.low, self.high = (Cut(self.base, bound) for bound in self.bounds)
        self.at_low = log_atom(self.base, self.low.x) if self._has_atoms else None
        self.log_mass_or_never = self._from_low(self.high)
        self.log_mass = run_wide(_interval_log_mass, self.log_mass_or_never, *self.bounds)

    def _from_low(self, cut: Cut) -> Variable:
        between = log_between(self.low, cut)
        return between if self.at_low is None else run_wide(log_add, between, self.at_low)

    def operands(self, log_value: Variable, x: Variable) -> tuple[Variable, ...]:
        return log_value, self.log_mass, x, *self.bounds

    def tail_operands(self, x: Variable) -> tuple[Variable, ...]:
        cut = Cut(self.base, x)
        return self._from_low(cut), *self.operands(log_between(cut, self.high), x)

    def log_prob(self, x: Variable) -> Variable:
        return run_wide(_truncated_log_prob, *self.operands(self.base.log_prob(x), x))

    def _log_atom(self, x: Variable) -> Variable:
        return run_wide(_truncated_log_prob, *self.operands(log_atom(self.base, x), x))

    def _log_tails(self, x: Variable) -> tuple[Variable, ...]:
        operands = self.tail_operands(x)
        rules = _truncated_log_cdf, _truncated_log_survival_function
        return tuple(run_wide(rule, *operands) for rule in rules)

    def by_base(self, q: Variable) -> Variable | None:
        """The quantile from the base's own, which rounding spoils in a tail or a sliver."""
        try:
            return self.base.icdf(run_wide(_base_level, q, self.high.tails[0], self.log_mass))
        except NotImplementedError:
            return None

    def is_in_bulk(self) -> bool:
        """Whether ``by_base`` is as fine as a draw needs."""
        with quietly_on(self.log_mass.array):
            fine = _is_bulk(self.log_mass.array, self.high.tails[0].array)
            return is_wide(self.base) and bool(cuda.to_cpu(fine.all()))

    def guess(self, level: Level) -> Any:
        with chainer.no_backprop_mode():
            x = self.by_base(run_wide(ops.exp, level.below))
            known = number_beside(NAN, level.below) if x is None else x
            shared = known, self.high.tails[0], self.log_mass
            if is_atomic(self.base):
                return run_wide(_count_guess, *shared, *self.bounds).array
            heights = map(self.base.log_prob, self.bounds)
            return run_wide(_quantile_guess, *shared, *level, *self.bounds, *heights).array

    def quantile(self, level: Level) -> Variable:
        x = quantile(self, level, self.guess(level))
        return run_wide(_within_bounds, x, *self.bounds)


class Truncated(Bounded):
    r"""A distribution conditioned on lying in [low, high].

    .. math:: p(x) = \frac{p_\mathrm{base}(x)}{P_\mathrm{base}(l \le X \le h)},
        \quad l \le x \le h

    It stays accurate as far into a tail as the base's ``log_cdf`` and ``log_survival_function``
    do. Samples of a continuous base are pathwise, in the bounds too.

    Args:
        base: A distribution of scalars with a cdf, continuous or discrete.
        low: The least value; by default there is none.
        high: The greatest value; by default there is none.
        validate_args: With False, an interval with no mass gives NaN, not ``ValueError``.

    >>> print(f"{D.Truncated(D.Normal(0, 1), low=16).log_prob(17).item():.4f}")
    -13.7235
    >>> D.Truncated(D.Poisson(2), 1, 2).prob([0, 1, 2]).array.round(2)
    array([0. , 0.5, 0.5], dtype=float32)
    """

    def _validate(self) -> None:
        super()._validate()
        with chainer.no_backprop_mode():
            arrays = _Window(self).log_mass_or_never.array, self.low.array, self.high.array
        log_mass, low, high = np.broadcast_arrays(*map(cuda.to_cpu, arrays))
        if (index := first_index((log_mass == -INF) | (low > high))) is not None:
            raise ValueError(
                f"{type(self).__name__}: {type(self.base).__name__} has no mass in "
                f"[{low[index]:g}, {high[index]:g}]{at_index(index)}"
                + (f" of batch shape {self._batch_shape}" if index else "")
            )

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return not self._has_atoms

    @property
    def _has_atoms(self) -> bool:
        return has_atoms(self._part("base"))

    @property
    def domain(self) -> constraints.Constraint:
        return Within(self._part("base").domain, self.low.array, self.high.array)

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_exactly(x, "log_prob")
        window = _Window(d)
        return d._result(_truncated_log_prob, *window.operands(window.base.log_prob(x), x))

    def _log_atom(self, x: Variable) -> Variable:
        return _Window(self)._log_atom(self._comparable(x))

    def log_cdf(self, x: ArrayLike) -> Variable:
        d, x = self._read_exactly(x, "log_cdf")
        return d._result(_truncated_log_cdf, *_Window(d).tail_operands(x))

    def log_survival_function(self, x: ArrayLike) -> Variable:
        d, x = self._read_exactly(x, "log_survival_function")
        return d._result(_truncated_log_survival_function, *_Window(d).tail_operands(x))

    def _quantile(self, level: Level) -> Variable:
        return _Window(self).quantile(level)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        shape = _arrays.as_shape(n, "n") + self._batch_shape
        uniform = Noise(self._parameters.device, rng).open_uniform(shape)
        q = Variable(uniform, requires_grad=False)
        with chainer.using_config(
            "enable_backprop", chainer.config.enable_backprop and self.has_rsample
        ):
            window = _Window(self)
            x = window.by_base(q) if window.is_in_bulk() else None
            x = window.quantile(Level.of(q)) if x is None else x
        if not self.has_rsample:
            x = self._result(_within_bounds, x.array, self.low.array, self.high.array)
            return Variable(x.array, requires_grad=False)
        with quietly_on(uniform) as xp:
            ends = [xp.asarray(end, FLOAT64) for end in bounds_of(window.base.domain)]
        return self._result(_truncated_draw, x, *window.bounds, *ends)

    def _nodes(self, wanted: str) -> tuple[Variable, Variable]:
        if (lattice := lattice_of(self.domain)) is not None:
            return self._nodes_on(lattice, wanted)
        inner = self._part("base")
        while isinstance(inner, Truncated):
            inner = inner._part("base")
        if self._has_atoms or isinstance(inner, Wrapper):
            raise NotImplementedError(
                f"the {wanted} of part of a {type(inner).__name__} is not implemented, because "
                "its quantiles may jump; estimate it from samples"
            )
        column, device = (-1,) + (1,) * len(self._batch_shape), self._parameters.device
        below, above, weights = (
            _arrays.constant(table.reshape(column), device)
            for table in (_LOG_BELOW, _LOG_ABOVE, _WEIGHTS)
        )
        return self._quantile(Level(below, above)), weights
