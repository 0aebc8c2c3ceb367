"""Replacing values outside a set by one inside it, so that they breed no NaN."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob.constraints import Constraint, Interval
from chainprob.functions import node_for
from chainprob.kernels import Expr, Shape, cast, formula, ops
from chainprob.transforms import _supports
from chainprob.transforms._base import Transform
from chainprob.transforms._intervals import into_interval
from chainprob.transforms._placement import Place
from chainprob.transforms._registry import transform_to

_SUMMING = tuple(
    type(getattr(constraints, name))
    for name in "simplex log_simplex zero_sum unit_vector corr_cholesky correlation".split()
)


@formula
def _end_or_zero(low: Expr, high: Expr) -> Expr:
    return ops.where(ops.isinf(low), ops.where(ops.isinf(high), 0, high), low)


def member_of(constraint: Constraint, event: Shape, place: Place) -> Variable | None:
    """Some value in the set, which broadcasts to ``event``; None if none is known."""
    inner = _supports.of_elements(constraint)
    if isinstance(inner, Interval):
        if inner.discrete:
            return node_for(_end_or_zero).over([place.put(inner.low), place.put(inner.high)])
        return node_for(into_interval).over([place.put(v) for v in (0, inner.low, inner.high)])
    if hasattr(inner, "_member"):
        return inner._member(event, place)
    try:
        onto = transform_to(inner)
    except (NotImplementedError, ValueError):
        return None
    return onto.forward(place.put(np.zeros(onto.inverse_shape(event))))


def _output_of(source: Transform, event: Shape, place: Place) -> Variable | None:
    shape = source.inverse_shape(event)
    x = member_of(source.domain, shape, place)
    return None if x is None else source.forward(chainer.functions.broadcast_to(x, shape))


@formula
def _replaced(x: Expr, outside: Expr, member: Expr) -> Expr:
    return ops.where(outside != 0, member, x)


def screened(
    x: Variable,
    allowed: Constraint,
    ndim: int,
    source: Transform | None = None,
    rounded: Any = None,
) -> tuple[Variable, Any]:
    """Return ``x`` with the events outside ``allowed`` replaced, and a mask of them or None.

    The mask is 0 inside, 1 outside, and NaN for an event that holds NaN.
    ``source`` is a transform whose outputs are allowed, and ``rounded`` a
    dtype whose rounding a sum to 1 may carry.
    """
    inner = _supports.of_elements(allowed)
    with chainer.backends.cuda.get_device_from_array(x.array), np.errstate(all="ignore"):
        tested = cast(x.array, rounded) if rounded and isinstance(inner, _SUMMING) else x.array
        inside = _supports.all_over(inner.holds(tested), ndim - inner.event_ndim)
        if x.xp is np and inside.all():
            return x, None
        present = _supports.all_over(x.array == x.array, ndim)
        outside = x.xp.where(inside, 0, x.xp.where(present, 1, np.nan))
    event, place = x.shape[x.ndim - ndim :], Place.of(x)
    with chainer.no_backprop_mode():
        member = member_of(inner, event, place)
        if member is None and source is not None:
            member = _output_of(source, event, place)
    if member is None:
        return x, outside
    mask = outside.reshape(outside.shape + (1,) * ndim)
    return node_for(_replaced).over([x, mask, member.array]), outside
