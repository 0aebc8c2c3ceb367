"""What each method of a scalar family gives outside the support, written once for all of them."""

from collections.abc import Callable
from typing import Any

from chainprob.kernels import INF, NAN, Expr, ops

Rule = Callable[[Callable[[Expr], Expr], Any, Expr], Expr]
"""Takes the method as the family wrote it, the traced distribution, and the argument."""


def _log_prob(inner: Callable[[Expr], Expr], d: Any, x: Expr) -> Expr:
    value = inner(x)
    # A family may name the only term that can overflow, which spares backward the others.
    bulk = d._log_prob_bulk(x) if hasattr(d, "_log_prob_bulk") else value
    # Replacing -inf by the constant -inf is what makes its gradient 0.
    return ops.rarely(~d.domain.holds(x) | (bulk < -ops.limit("max")), -INF, value)


def _tail(below: float, above: float) -> Rule:
    def rule(inner: Callable[[Expr], Expr], d: Any, x: Expr) -> Expr:
        is_below = x < d.domain.low if d.domain.discrete else x <= d.domain.low
        value = inner(ops.floor(x) if d.domain.discrete else x)
        if -INF in (below, above):
            value = ops.where(value == -INF, -INF, value)
        return ops.where(x >= d.domain.high, above, ops.where(is_below, below, value))

    return rule


def _icdf(inner: Callable[[Expr], Expr], d: Any, q: Expr) -> Expr:
    return inner(q) + ops.where((q >= 0) & (q <= 1), 0, NAN)


RULES: dict[str, Rule] = {
    "log_prob": _log_prob,
    "cdf": _tail(0, 1),
    "log_cdf": _tail(-INF, 0),
    "survival_function": _tail(1, 0),
    "log_survival_function": _tail(0, -INF),
    "icdf": _icdf,
}
