"""Following a support through transforms, and keeping rounded values inside it."""

from __future__ import annotations

import functools
from typing import Any

import chainer
import numpy as np
from chainer.backends import cuda

from chainprob import constraints
from chainprob.constraints import Constraint, Interval
from chainprob.functions import node_for
from chainprob.kernels import INF, Expr, formula, ops
from chainprob.transforms._placement import Place

real_vector = constraints.Independent(constraints.real, 1)
open_unit_interval = Interval(0, 1, "neither")

_THIN = tuple(
    type(getattr(constraints, name))
    for name in "simplex zero_sum unit_vector positive_definite lower_cholesky".split()
)


def of_elements(constraint: Constraint) -> Constraint:
    while isinstance(constraint, constraints.Independent):
        constraint = constraint.base
    return constraint


def with_rank(constraint: Constraint, ndim: int) -> Constraint:
    inner = of_elements(constraint)
    extra = ndim - inner.event_ndim
    return constraints.Independent(inner, extra) if extra else inner


def hull(constraint: Any) -> Constraint:
    """The interval around a set of scalars that knows its bounds; any other set as it is."""
    if isinstance(constraint, Interval) or constraint.event_ndim or not hasattr(constraint, "low"):
        return constraint
    return Interval(constraint.low, constraint.high)


def is_fixed(constraint: Constraint) -> bool:
    """Whether it is an interval between two Python numbers."""
    return isinstance(constraint, Interval) and all(
        isinstance(bound, int | float) for bound in (constraint.low, constraint.high)
    )


def is_unbounded(constraint: Constraint) -> bool:
    inner: Any = of_elements(constraint)
    return is_fixed(inner) and inner.low == -INF and inner.high == INF


def is_thin(constraint: Constraint) -> bool:
    """Whether values have fewer degrees of freedom than entries."""
    return isinstance(of_elements(constraint), _THIN)


def covers(support: Constraint, domain: Constraint) -> bool:
    """Whether ``support`` is known to fill ``domain``, without reading any array."""
    mine: Any = of_elements(support)
    theirs: Any = of_elements(domain)
    if is_fixed(mine) and is_fixed(theirs):
        return mine.low <= theirs.low and mine.high >= theirs.high
    return is_unbounded(mine) or (is_thin(mine) and type(mine) is type(theirs))


def alike(first: Constraint, second: Constraint) -> bool:
    """False if the two are known to differ in dimension, so that no Jacobian links them."""
    pair = of_elements(first), of_elements(second)
    known = all(isinstance(c, (Interval, *_THIN)) for c in pair)
    return not (known and any(map(is_thin, pair))) or type(pair[0]) is type(pair[1])


def fits(support: Constraint, domain: Constraint, place: Place, read_arrays: bool) -> bool:
    """False if ``support`` is known to leave ``domain``, or to have fewer dimensions."""
    mine, theirs = of_elements(support), of_elements(domain)
    if not alike(mine, theirs):
        return False
    if isinstance(theirs, type(constraints.increasing)):
        return not isinstance(mine, Interval)
    if not (isinstance(mine, Interval) and isinstance(theirs, Interval)):
        return True
    if not (read_arrays or (is_fixed(mine) and is_fixed(theirs))):
        return True
    with np.errstate(all="ignore"):
        bounds = mine.low, mine.high, theirs.low, theirs.high
        low, high, least, most = (np.asarray(_on_host(b), place.dtype) for b in bounds)
    return not (np.any(low < least) or np.any(high > most))


def _on_host(bound: Any) -> Any:
    return cuda.to_cpu(bound) if isinstance(bound, cuda.ndarray) else bound


@formula
def _clip(x: Expr, low: Expr, high: Expr) -> Expr:
    return ops.clip(x, low, high)


@formula
def _image_bound(sign: Expr, if_rising: Expr, if_falling: Expr, otherwise: Expr) -> Expr:
    bound = ops.where(sign > 0, if_rising, if_falling)
    return ops.where(bound == bound, bound, otherwise)  # a formula may give NaN at infinity


def plain(bound: Any) -> Any:
    """A Python number in place of an array that is one number on the host."""
    return bound.item() if isinstance(bound, np.ndarray) and not bound.ndim else bound


def monotone_image(transform: Any, support: Interval, place: Place) -> Interval | None:
    sign, domain, codomain = transform.sign, transform.domain, transform.codomain
    if sign is None or not (isinstance(domain, Interval) and isinstance(codomain, Interval)):
        return None
    with chainer.no_backprop_mode(), np.errstate(all="ignore"):
        ends = [place.put(support.low), place.put(support.high)]
        if not is_unbounded(domain):
            limits = place.put(domain.low), place.put(domain.high)
            ends = [node_for(_clip).over([end, *limits]) for end in ends]
        first, last = (transform._map_end(end) for end in ends)
        bounds = [
            node_for(_image_bound).over([place.put(v) for v in (sign, *values)]).array
            for values in ((first, last, codomain.low), (last, first, codomain.high))
        ]
    low, high = map(plain, bounds)
    left, right = (support.closed in ("both", side) for side in ("left", "right"))
    if not isinstance(sign, int):
        left = right = left or right
    elif sign < 0:
        left, right = right, left
    left &= not (isinstance(low, float) and low == -INF)
    right &= not (isinstance(high, float) and high == INF)
    return Interval(low, high, [["neither", "right"], ["left", "both"]][left][right])


def _step(bound: Expr) -> Expr:
    """Enough to reach the next number, or the one after."""
    eps, tiny = ops.limit("eps"), ops.limit("tiny")
    # A GPU may flush subnormals to 0, but not those of float16, whose range needs them.
    return ops.maximum(0.6 * eps * abs(bound), ops.where(eps > 1e-4, tiny * eps, tiny))


@formula
def strictly_within(x: Expr, low: Expr, high: Expr) -> Expr:
    """``x``, moved off a bound that it has rounded onto or past. The gradient passes unchanged."""
    least = ops.where(low > -INF, low + _step(low), -ops.limit("max"))
    most = ops.where(high < INF, high - _step(high), ops.limit("max"))
    # A short interval may have no number inside.
    return ops.where(least <= most, ops.clip(x, least, most), ops.clip(x, low, high))


strictly_within.partials(lambda x, low, high: (1, 0, 0))


def open_range(y: Expr, x: Expr, low: Any, high: Any) -> Expr:
    """``y``, which reaches a bound only if ``x`` is infinite."""
    return ops.rarely(ops.isinf(x), y, strictly_within(y, low, high))


def all_over(test: Any, ndim: int) -> Any:
    return test.all(axis=tuple(range(-ndim, 0))) if ndim else test


def all_of(tests: list[Any]) -> Any:
    return functools.reduce(lambda a, b: a & b, tests)
