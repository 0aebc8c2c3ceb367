"""The continuous ranked probability score, for a family that has it in closed form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from chainer import Variable

from chainprob._arrays import ArrayLike
from chainprob.distributions._core.fused import Traced, fused
from chainprob.kernels import INF, Expr, number, ops


def _anywhere(inner: Callable[[Expr], Expr], d: Traced, x: Expr) -> Expr:
    """Outside the support the score grows with the distance from it."""
    inside, distance = x, number(0)
    for end, sign in (d.domain.low, -1), (d.domain.high, 1):
        if isinstance(end, Expr) or abs(end) < INF:
            is_beyond = sign * (x - end) > 0
            inside = ops.where(is_beyond, end, inside)
            distance = ops.where(is_beyond, sign * (x - end), distance)
    value = inner(inside) + distance
    # The constant is what gives an infinite score a gradient of 0.
    return ops.rarely(ops.isinf(x) | (value == INF), INF, value)


def _slopes(d: Traced, x: Expr) -> dict[str, Expr]:
    """The terms of a closed form have poles and kinks, which cancel in these."""
    by_x = d.cdf(x) - d.survival_function(x)
    return {"x": by_x, "loc": -by_x} if "loc" in d.given else {"x": by_x}


class fused_crps(fused):
    """Decorate ``crps(x)`` as a formula for ``x`` in the support. A ``loc`` must be a shift."""

    _rules: Any = _anywhere, lambda usual, point, x: abs(x - point)

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.partials(_slopes)

    def __call__(self, d: Any, x: ArrayLike) -> Variable:
        return self.at(d, x)
