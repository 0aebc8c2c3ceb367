"""Rounding only the result, where the data or plain numbers have more digits than its dtype.

A method is then run on ``d._widened()``, the same distribution in float64, if there is one.
``d`` also offers ``_dtype``, ``_is_plain``, ``_needs_float64`` and ``_rounding_moves_atoms``,
as :class:`Parametric` does.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, quietly_on
from chainprob._chainer_internals import array_of
from chainprob.functions import as_dtype, choose, rounded, working_dtype
from chainprob.kernels import FLOAT64, INF, cast

_MOMENTS = ("mean", "mode", "variance", "stddev", "covariance", "entropy")
_SCORES = ("log_prob", "_summed_log_prob")
_TAILS = ("cdf", "log_cdf", "survival_function", "log_survival_function")
METHODS = (*_SCORES, *_TAILS, "prob", "icdf")

_FLOAT32 = np.dtype(np.float32)


def widened(part: Any) -> Any:
    """Any distribution in float64, or None if that cannot be done."""
    wide = part._widened() if hasattr(part, "_widened") else part
    is_wide = getattr(getattr(wide, "_parameters", None), "dtype", _FLOAT32) == FLOAT64
    return wide if wide is not part or is_wide else None


def _fits(array: Any, dtype: np.dtype) -> Any:
    """Where rounding to ``dtype`` changes nothing."""
    return cast(cast(array, dtype), FLOAT64) == array


def would_lose_digits(d: Any, name: str, x: ArrayLike) -> bool:
    """Whether method ``name`` has to be run in float64 for the data ``x``."""
    dtype = getattr(array_of(x) if isinstance(x, Variable) else x, "dtype", None)
    if dtype is _FLOAT32 and not d._needs_float64:
        return False
    if d._dtype == FLOAT64:
        return False
    if isinstance(dtype, np.dtype) and dtype.kind in "fbiu":
        return d._needs_float64 or (dtype.itemsize >= 8 if dtype.kind == "f" else d._is_plain)
    given = _arrays.read(x, f"{type(d).__name__}.{name}: x")
    if d._needs_float64 or _arrays.is_float64(given):
        return True
    # Beside arrays a plain point adopts their dtype. A level that fits it may be a rounded cdf,
    # which a discrete icdf allows for.
    if name == "icdf" and (not d._is_plain or d.domain.discrete):
        return not _fits(given.array, d._dtype).all()
    return d._is_plain


def _near_misses(d: Any, score: Variable, x: ArrayLike, ndim: int) -> tuple[Any, Any] | None:
    """Where a float64 ``score`` may be ``-inf`` only by rounding, and the rounded points."""
    missed = score.array == -INF
    if _arrays.surely(~missed):
        return None
    domain, given = d.domain, _arrays.read(x, "x")
    if getattr(domain, "base", domain) is constraints.real:
        return None
    if isinstance(given, _arrays.Literal):
        given = _arrays.constant(given.array, _arrays.device_of(score.array))
    points, dtype = cast(given.array, FLOAT64), working_dtype(d._dtype)
    # A count that is rounded onto another is no near miss.
    excused = abs(points) < (2**24 if domain.discrete else INF)
    if d._is_plain and not domain.event_ndim:  # plain bounds are exact, but draws are not
        excused = excused & _fits(points, d._dtype)
    axes = range(-min(points.ndim, ndim + domain.event_ndim), 0)
    missed = missed & excused.all(axis=tuple(axes))
    if _arrays.surely(~missed):
        return None
    return missed, as_dtype(given if given.dtype.kind == "f" else points, dtype)


def finish(
    d: Any, name: str, wide: Variable, x: ArrayLike, method: Callable[..., Any], ndim: int = 0
) -> Variable:
    """Round ``wide``, which is ``method`` of ``x`` in float64. It sums ``ndim`` batch axes.

    A point that misses the support only by rounding, as a draw that was cast to float64 can, gets
    ``method`` of the rounded point instead.
    """
    result, scores = rounded(wide, d._dtype), name in _SCORES
    if d._needs_float64 or not (scores or (name in _TAILS and d._rounding_moves_atoms)):
        return result
    with quietly_on(wide.array) as xp:
        misses = _near_misses(d, wide if scores else d._widened().log_prob(x), x, ndim)
        if misses is None:
            return result
        missed, points = misses
        narrow = method(points)
        missed = xp.asarray(missed & ((narrow if scores else d.log_prob(points)).array > -INF))
        return result if _arrays.surely(~missed) else choose(missed, narrow, result, d._dtype)


def _method(name: str, method: Callable[..., Variable]) -> Callable[..., Variable]:
    @functools.wraps(method)
    def keeping_digits(self: Any, x: ArrayLike, *rest: Any, **named: Any) -> Variable:
        if not would_lose_digits(self, name, x) or (wide := self._widened()) is self:
            return method(self, x, *rest, **named)
        value = method(wide, x, *rest, **named)
        ndim = rest[0] if name == "_summed_log_prob" else 0
        return finish(self, name, value, x, lambda y: method(self, y, *rest, **named), ndim)

    return keeping_digits


def moment(d: Any, getter: Callable[[Any], Variable]) -> Variable:
    """``getter(d)``, which takes no data."""
    if not d._is_plain or d._dtype == FLOAT64 or (wide := d._widened()) is d:
        return getter(d)
    return rounded(getter(wide), d._dtype)


def _property(member: Any) -> property:
    return property(
        functools.wraps(member.fget)(lambda d: moment(d, member.fget)), doc=member.__doc__
    )


def keep_digits(cls: Any) -> Any:
    """Make the methods and moments that ``cls`` itself defines round only their results."""
    for name, member in list(vars(cls).items()):
        if name in METHODS and isinstance(member, types.FunctionType):
            setattr(cls, name, _method(name, member))
        elif name in _MOMENTS and isinstance(member, property):
            setattr(cls, name, _property(member))
    return cls
