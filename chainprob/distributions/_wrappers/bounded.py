"""The base of wrappers that confine a distribution to an interval."""

from __future__ import annotations

import math
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, at_index, first_index, surely
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._domains import Within
from chainprob.distributions._foreign import adopted
from chainprob.distributions._laws.law import Cut, Law
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._wrappers.scalar_wrapper import ScalarWrapper
from chainprob.kernels import INF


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
        with chainer.no_backprop_mode(), self._context() as context:
            law = self._law(context)
            if (turn := law_of(self._part("base"), context).turn) is not None:
                slack = 2 * math.pi * float(np.finfo(self._dtype).eps)
                outside = (self.low.array < turn[0] - slack) | (self.high.array > turn[1] + slack)
                if (index := first_index(outside)) is not None:
                    raise ValueError(
                        f"{type(self).__name__}: both bounds of a {type(self.base).__name__} must "
                        f"be within pi of its mean, but are not{at_index(index)}"
                    )
            self._check_bounds(law)

    def _check_bounds(self, law: Any) -> None:
        raise NotImplementedError

    def _bounds(self, base: Law) -> list[Variable]:
        return [base.snapped(bound) for bound in self._unrounded().values()]

    def _cuts(self, bounds: list[Variable], after: tuple[bool, bool]) -> list[Cut | None]:
        """A bound that was left out costs nothing."""
        return [
            None
            if surely(bound.array == end) and not bound.requires_grad
            else Cut(bound, side, is_snapped=True)
            for bound, end, side in zip(bounds, (-INF, INF), after, strict=True)
        ]

    def _within(self, *, ends: bool) -> Within:
        inner = self._part("base").domain
        # Whole numbers are exact, but other atoms and the bounds are rounded apart.
        is_exact = type(inner) is constraints.Interval and inner.discrete and not ends
        eps = 0 if is_exact else float(np.finfo(max(self._dtype, np.dtype("f"))).eps)
        return Within(inner, self.low.array, self.high.array, 2 * eps, ends=ends)
