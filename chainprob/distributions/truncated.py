"""Any distribution of scalars, conditioned on an interval."""

from __future__ import annotations

import math
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import constraints
from chainprob._arrays import ArrayLike, at_index, first_index, surely
from chainprob.distributions._laws.law import Context, Cut, within
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._laws.quantiles import quantile
from chainprob.distributions._laws.restricted import Restricted
from chainprob.distributions._wrappers.at_points import quantile_point
from chainprob.distributions._wrappers.base import float64_copy
from chainprob.distributions._wrappers.bounded import Bounded
from chainprob.functions import as_dtype, node_for
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Shape, formula, frozen, in_float64, ops
from chainprob.transforms import (
    Between,
    Point,
    exact_log_prob_at,
    has_exact_tails,
    intervals,
    logit_cdf_at,
)


@formula
def _base_level(q: Expr, log_below: Expr, log_mass: Expr) -> Expr:
    level = ops.exp(log_below) + q * ops.exp(log_mass)
    return ops.clip(level, ops.limit("tiny"), 1 - ops.limit("epsneg"))


@formula
def _truncated_draw(x: Expr, low: Expr, high: Expr, least: Expr, most: Expr) -> Expr:
    """Keeps clear of 0 and of the ends of the base's support, where its density may be infinite."""

    def inset(end: Expr) -> Expr:
        return ops.maximum(abs(end) * ops.limit("eps"), ops.limit("tiny"))

    x = ops.where(abs(x) < ops.limit("tiny"), ops.where(x < 0, -inset(0 * x), inset(0 * x)), x)
    least = ops.where(least > -INF, least + inset(least), -ops.limit("max"))
    most = ops.where(most < INF, most - inset(most), ops.limit("max"))
    return within(ops.clip(in_float64(x), least, most), low, high)


@formula
def _own_end(end: Expr, bound: Expr) -> Expr:
    return ops.where(end == bound, bound, end)


@formula
def _log_prob_inside(log_prob: Expr, log_mass: Expr, u: Expr) -> Expr:
    outside = (ops.isinf(u) | (log_prob == -INF)) & (log_mass == log_mass)
    return ops.where(outside, -INF, log_prob - log_mass)


@formula
def _truncated_logit(
    u: Expr,
    x: Expr,
    low: Expr,
    high: Expr,
    of_base: Expr,
    log_mass: Expr,
    below: Expr,
    above: Expr,
    cut_below: Expr,
    cut_above: Expr,
) -> Expr:
    """Mends the tail at the end onto which ``x``, the value of ``u``, may have been rounded."""
    drift = u - intervals.into_interval_inverse(x, low, high)
    is_lower = (x <= -ops.limit("max")) | ((x - low < high - x) & (x < ops.limit("max")))
    # A tail that is not cut is the base's. Beside a cut it is proportional to the distance.
    near = ops.where(
        is_lower,
        ops.where(cut_below == -INF, -ops.softplus(-of_base) - log_mass, below + drift),
        ops.where(cut_above == -INF, -ops.softplus(of_base) - log_mass, above - drift),
    )
    is_rounded = (abs(drift) > 1e-13) | (near < -1)
    far = ops.where(is_rounded, ops.log1mexp(near), ops.where(is_lower, above, below))
    return ops.where(ops.isinf(u), frozen(u), ops.where(is_lower, near - far, far - near))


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

    def _law(self, context: Context) -> Restricted:
        base = law_of(self._part("base"), context.wide)
        return Restricted(self, context, base, *self._cuts(self._bounds(base), (False, True)))

    def _check_bounds(self, law: Restricted) -> None:
        arrays = law.log_mass_or_never().array, self.low.array, self.high.array
        log_mass, low, high = np.broadcast_arrays(*map(cuda.to_cpu, arrays))
        if (index := first_index((log_mass == -INF) | (low > high))) is not None:
            raise ValueError(
                f"{type(self).__name__}: {type(self.base).__name__} has no mass in "
                f"[{low[index]:g}, {high[index]:g}]{at_index(index)}"
                + (f" of batch shape {self._batch_shape}" if index else "")
            )

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        with chainer.no_backprop_mode(), self._context() as context:
            return not law_of(self._part("base"), context).has_atoms

    @property
    def domain(self) -> constraints.Constraint:
        return self._within(ends=False)

    def icdf(self, x: ArrayLike) -> Variable:
        found = super().icdf(x)
        if not (self.low.requires_grad or self.high.requires_grad) or not self.has_rsample:
            return found
        return node_for(within).over((found, self.low, self.high))

    def _placed(self, point: Between) -> Between:
        """``point`` by its coordinate in this domain, which is infinite outside it."""
        domain = self._within(ends=False)
        ends = Between(point.free, domain.low, domain.high).bounds
        bounds = [
            node_for(_own_end).over([end, given])
            for end, given in zip(ends, (self.low, self.high), strict=True)
        ]
        return Between(
            node_for(intervals.moved).over([point.free, *point.bounds, *bounds]), *bounds
        )

    def _in_float64_at(self, ask: Any, finish: Any, point: Any) -> Variable | None:
        """``finish(law, point in the domain, answer)``, if the base can answer ``ask``."""
        if not isinstance(point, Between) or (wide := float64_copy(self)) is None:
            return None
        point = Between(*(as_dtype(x, FLOAT64) for x in (point.free, *point.bounds)))
        if (answer := ask(wide._part("base"), point)) is None:
            return None
        with wide._context() as context:
            value = finish(wide._law(context), wide._placed(point), answer)
        return self._to_batch(as_dtype(value, self._dtype))

    def _log_prob_at(self, point: Point) -> Variable | None:
        def finish(law: Restricted, placed: Between, log_prob: Variable) -> Variable:
            return law.run(_log_prob_inside, log_prob, law.log_mass(), placed.free.array)

        return self._in_float64_at(exact_log_prob_at, finish, point)

    def _logit_cdf_at(self, x: Variable | Point) -> Variable | None:
        def finish(law: Restricted, placed: Between, logit: Variable) -> Variable:
            value = placed.value()
            place = placed.free, value, *placed.bounds
            tails = *law.tails(Cut(value)), *law.outside()
            return law.run(_truncated_logit, *place, logit, law.log_mass(), *tails)

        return self._in_float64_at(logit_cdf_at, finish, x)

    def _quantile_at(self, logit: Variable) -> Point | None:
        return quantile_point(self, logit) if self.has_rsample else None

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point | None:
        if not (self.has_rsample and has_exact_tails(self) and (wide := float64_copy(self))):
            return None
        q = F.reshape(self._uniform(math.prod(sample_shape), rng), sample_shape + self._batch_shape)
        with wide._context() as context:
            x = _invert(wide._law(context), q)
        return quantile_point(self, node_for(ops.logit).over([q], dtype=FLOAT64), x)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        q = self._uniform(n, rng)
        with self._context() as context:
            law = self._law(context.wide)
            if not law.has_atoms:
                return _rounded(law, _invert(law, q), self._dtype)
            with chainer.no_backprop_mode():
                x = law.run(within, _invert(law, q), *law.ends())
                if law.has_density:
                    x = law.either(law.score(x).is_mass, x, _rounded(law, x, self._dtype))
                return law.variable(as_dtype(x.array, self._dtype))


def _rounded(law: Restricted, x: Variable, dtype: np.dtype) -> Variable:
    """Draws from a density, in ``dtype``. A mixture has poles and gaps between its ends too."""
    x = law.run(_truncated_draw, x, *law.bounds, *law.base.ends(), dtype=dtype)
    step = abs(law.array(x)) * float(np.finfo(dtype).eps)
    for shift in () if law.is_smooth else (-step, 2 * step):
        with chainer.no_backprop_mode():
            is_fine = abs(law.score(x).value.array) < INF
        if not surely(is_fine):
            x = as_dtype(law.moved(x, law.xp.where(is_fine, NAN, x.array + shift)), dtype)
    return x


def _invert(law: Restricted, q: Variable) -> Variable:
    """From the base's own quantile, unless rounding would show in a tail or a sliver."""
    log_below, log_mass = law.variable(law.outside()[0]), law.log_mass()
    is_fine = (log_mass.array > -400) & (log_mass.array - log_below.array > -7)
    x = None
    if law.eps < 1e-10 and cuda.to_cpu(is_fine.all()):
        x = law.base.inverse(law.run(_base_level, q, log_below, log_mass))
    return quantile(law, q) if x is None else x
