"""The base of wrappers that confine a distribution to an interval."""

from __future__ import annotations

import math

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import constraints
from chainprob._arrays import ArrayLike, at_index, first_index, quietly_on
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._domains import bounds_of
from chainprob.distributions._foreign import adopted
from chainprob.distributions._wrappers.scalar_wrapper import ScalarWrapper
from chainprob.kernels import FLOAT64, INF, NAN, Expr, formula, ops


@formula
def _unless_unbounded_mean(mean: Expr, base_mean: Expr, low: Expr, high: Expr) -> Expr:
    diverges = ~(abs(base_mean) < INF) & (ops.isinf(low) | ops.isinf(high)) & (mean == mean)
    return ops.where(diverges, ops.where(low > -INF, INF, ops.where(high < INF, -INF, NAN)), mean)


@formula
def _unless_unbounded_variance(variance: Expr, base_variance: Expr, low: Expr, high: Expr) -> Expr:
    diverges = ~(base_variance < INF) & (ops.isinf(low) | ops.isinf(high)) & (variance == variance)
    return ops.where(diverges, INF, variance)


class Bounded(ScalarWrapper):
    low = parameter(constraints.extended_real, "The lower bound.")
    high = parameter(constraints.extended_real, "The upper bound.")

    support = "[low, high]"

    def __init__(
        self,
        base: chainer.Distribution,
        low: ArrayLike = None,
        high: ArrayLike = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        bounds = {"low": -INF if low is None else low, "high": INF if high is None else high}
        if isinstance(base, chainer.Distribution) and adopted(base).domain.discrete:
            self._counts = set(bounds)  # type: ignore[misc]
        super().__init__(base, bounds, validate_args)

    def _validate(self) -> None:
        super()._validate()
        base = self._part("base")
        if base.is_circular:  # its density repeats, but its cdf covers one turn
            with chainer.no_backprop_mode():
                low, high, mean = (cuda.to_cpu(v.array) for v in (self.low, self.high, base.mean))
            reach = math.pi * (1 + 2 * float(np.finfo(self._dtype).eps))
            if (index := first_index((low < mean - reach) | (high > mean + reach))) is not None:
                raise ValueError(
                    f"{type(self).__name__}: both bounds of a {type(self.base).__name__} must be "
                    f"within pi of its mean, but are not{at_index(index)}"
                )

    @property
    def _bounds(self) -> tuple[Variable, Variable]:
        return self._comparable(self.low), self._comparable(self.high)

    def _finished(self, moment: Variable, wanted: str) -> Variable:
        """No finite sum shows that a tail is too heavy, but the base's own moment does."""
        try:
            with chainer.no_backprop_mode():
                whole = getattr(self._wide_base, wanted).array
        except NotImplementedError:
            return self._narrowed(moment)
        with quietly_on(whole) as xp:
            ends = [xp.asarray(bound, FLOAT64) for bound in bounds_of(self.domain)]
        rule = _unless_unbounded_mean if wanted == "mean" else _unless_unbounded_variance
        return self._result(rule, moment, whole, *ends)
