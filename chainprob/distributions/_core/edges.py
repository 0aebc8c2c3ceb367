"""What each method of a scalar family gives outside the support or at a scale of 0."""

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


def _has_atom_at_bottom(d: Any) -> bool:
    is_closed = getattr(d.domain, "closed", "both") in ("both", "left")
    return (d.domain.discrete and is_closed) or hasattr(d, "_starts_with_atom")


def _tail(below: float, above: float) -> Rule:
    def rule(inner: Callable[[Expr], Expr], d: Any, x: Expr) -> Expr:
        is_below = x < d.domain.low if _has_atom_at_bottom(d) else x <= d.domain.low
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


def _step(below: float, above: float) -> Callable[..., Expr]:
    return lambda usual, point, x: ops.where(x < point, below, above)


def _quantile(usual: Expr, point: Expr, q: Expr) -> Expr:
    return _icdf(lambda q: ops.where((q == 0) | (q == 1), point, usual), None, q)


def _usual(usual: Expr, point: Expr, *noise: Expr) -> Expr:
    return usual


AT_ZERO_SCALE: dict[str, Callable[..., Any]] = {
    "log_prob": lambda usual, point, x: ops.where(x == point, INF, -INF),
    "_log_prob_from_noise": lambda usual, point, *noise: INF,
    "cdf": _step(0, 1),
    "log_cdf": _step(-INF, 0),
    "survival_function": _step(1, 0),
    "log_survival_function": _step(0, -INF),
    "icdf": _quantile,
    "entropy": lambda usual, point: -INF,
    "_from_noise": _usual,
    "_from_uniform": _usual,
}
"""Each takes what the family's own formula gives, where the mass gathers, and the arguments.

Other properties keep their formulas, and other methods give NaN.
"""
