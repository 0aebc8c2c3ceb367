"""What each method of a scalar family gives outside the support, written once for all of them."""

from collections.abc import Callable

from chainprob.constraints import Interval
from chainprob.kernels import Expr, ops
from chainprob.kernels._elementary import INF, NAN

Rule = Callable[[Callable[[Expr], Expr], Interval, Expr], Expr]


def _log_prob(inner: Callable[[Expr], Expr], domain: Interval, x: Expr) -> Expr:
    value = inner(x)
    # Replacing -inf by the constant -inf is what makes its gradient 0.
    return ops.rarely(~domain.holds(x) | (value < -ops.limit("max")), -INF, value)


def _tail(below: float, above: float) -> Rule:
    def rule(inner: Callable[[Expr], Expr], domain: Interval, x: Expr) -> Expr:
        is_below = x < domain.low if domain.discrete else x <= domain.low
        value = inner(ops.floor(x) if domain.discrete else x)
        if -INF in (below, above):
            value = ops.where(value == -INF, -INF, value)
        return ops.where(x >= domain.high, above, ops.where(is_below, below, value))

    return rule


def _icdf(inner: Callable[[Expr], Expr], domain: Interval, q: Expr) -> Expr:
    return inner(q) + ops.where((q >= 0) & (q <= 1), 0, NAN)


RULES: dict[str, Rule] = {
    "log_prob": _log_prob,
    "cdf": _tail(0, 1),
    "log_cdf": _tail(-INF, 0),
    "survival_function": _tail(1, 0),
    "log_survival_function": _tail(0, -INF),
    "icdf": _icdf,
}
