"""The coefficients of a stationary autoregression."""

from __future__ import annotations

from typing import Any

from chainprob._arrays import quietly_on
from chainprob.constraints._base import Constraint
from chainprob.kernels import FLOAT64, cast


class _Stationary(Constraint):
    event_ndim = 1

    def holds(self, x: Any) -> Any:
        """They are stationary if every partial autocorrelation is below 1 in size."""
        with quietly_on(x) as xp:
            x, holds = cast(x, FLOAT64), xp.ones(x.shape[:-1], bool)
            while x.shape[-1]:
                last, rest = x[..., -1:], x[..., :-1]
                holds = holds & (abs(last[..., 0]) < 1)
                x = (rest + last * rest[..., ::-1]) / ((1 - last) * (1 + last))
        return holds

    def __repr__(self) -> str:
        return "coefficients of a stationary autoregression"


stationary: Constraint = _Stationary()
"""Vectors ``a`` for which ``1 - a[0] z - a[1] z**2 - ...`` has no root in the closed unit disc."""
