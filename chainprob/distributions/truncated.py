"""Any distribution of scalars, conditioned on an interval."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import constraints
from chainprob._arrays import ArrayLike, at_index, first_index, surely
from chainprob.distributions._laws.law import Context, within
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._laws.quantiles import quantile
from chainprob.distributions._laws.restricted import Restricted
from chainprob.distributions._wrappers.bounded import Bounded
from chainprob.functions import as_dtype, node_for
from chainprob.kernels import INF, NAN, Expr, formula, in_float64, ops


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
