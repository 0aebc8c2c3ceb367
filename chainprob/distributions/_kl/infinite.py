"""One rule for every pair whose KL is infinite because the supports differ."""

import math
import sys
from typing import Any

from chainer import Variable

from chainprob._kl import TABLE, advice_on_events, missing_kl
from chainprob.distributions._core.fused import (
    ElementwiseDistribution,
    Traced,
    fused_kl,
    symbols_of,
)
from chainprob.kernels import ADD, INF, INPUT, Expr, number, ops


@fused_kl
def _infinite(p: Traced, q: Traced) -> Expr:
    if p.domain.discrete:  # at the edge of its parameters, a count can be certain
        certain = p._is_certain if hasattr(p, "_is_certain") else p.variance == 0
        return ops.where(certain, -ops.log(q._mass_at(p.mean)), INF)
    return number(INF)


def _range_of(bound: Expr | float, d: Any) -> tuple[float, float]:
    """The least and the most that a bound of the support can be."""
    if not isinstance(bound, Expr):
        return bound, bound
    if bound.op is ADD:  # a location plus a width
        return -sys.float_info.max, sys.float_info.max
    if bound.op is not INPUT:
        return -INF, INF
    allowed = d.arg_constraints[list(d._parameters.given)[bound.payload]]
    least = allowed.low if allowed.closed in ("both", "left") else math.nextafter(allowed.low, INF)
    most = (
        allowed.high if allowed.closed in ("both", "right") else math.nextafter(allowed.high, -INF)
    )
    return least, most


def _support_exceeds(p: Any, q: Any) -> bool:
    """Whether ``p`` has mass outside ``q``'s support, whatever their parameters."""
    if not (isinstance(p, ElementwiseDistribution) and isinstance(q, ElementwiseDistribution)):
        return False
    mine, theirs = symbols_of(p).domain, symbols_of(q).domain
    if p.is_circular or q.is_circular or mine.discrete != theirs.discrete:
        return False
    reaches_lower = _range_of(mine.low, p)[1] < _range_of(theirs.low, q)[0]
    return reaches_lower or _range_of(mine.high, p)[0] > _range_of(theirs.high, q)[1]


def _by_support(p: Any, q: Any) -> Variable:
    if not _support_exceeds(p, q):
        raise missing_kl(type(p), type(q), advice_on_events(p, q))
    return _infinite(p._matched_to(q), q._matched_to(p))


TABLE.last_resort = _by_support
