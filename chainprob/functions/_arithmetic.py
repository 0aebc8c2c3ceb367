"""Arithmetic, casts and choices that broadcast, and give no warning on overflow or NaN."""

from typing import Any

import numpy as np
from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._elementwise import node_for
from chainprob.kernels import INF, Expr, Shape, cast, formula, in_float64, ops


@formula
def add(a: Expr, b: Expr) -> Expr:
    return a + b


@formula
def subtract(a: Expr, b: Expr) -> Expr:
    return a - b


@formula
def _times(a: Expr, b: Expr) -> Expr:
    return a * b


def plus(a: Variable, b: Any) -> Variable:
    return node_for(add).over([a, b])


def minus(a: Variable, b: Any) -> Variable:
    return node_for(subtract).over([a, b])


def times(a: Variable, b: Any, summed_axes: int = 0) -> Variable:
    """``a * b`` in the dtype of ``a``, summed over the last axes."""
    return node_for(_times).over((a, b), summed_axes=summed_axes)


@formula
def _cast(x: Expr) -> Expr:
    return x


def as_dtype(x: Any, dtype: Any, shape: Shape = ()) -> Any:
    """An array or a Variable in ``dtype``. A Variable is also broadcast to ``shape``."""
    if x.dtype == dtype and (not shape or x.shape == shape):
        return x
    if not isinstance(x, Variable):
        return cast(x, np.dtype(dtype))
    return node_for(_cast).over([x], shape, dtype=np.dtype(dtype))


@formula
def _rounded(x: Expr) -> Expr:
    x = in_float64(x)
    # A value that overflows becomes a constant, so that a new -inf has no gradient.
    overflows = (abs(x) > ops.limit("max")) & (abs(x) < INF)
    return ops.rarely(overflows, ops.where(x > 0, INF, -INF), x)


def rounded(x: Variable, dtype: np.dtype) -> Variable:
    """A result in the narrower ``dtype``. Integers stay as they are."""
    if x.dtype.kind != "f" or x.dtype == dtype:
        return x
    return node_for(_rounded).over([x], dtype=dtype)


@formula
def _kept_where(x: Expr, keep: Expr, otherwise: Expr) -> Expr:
    return ops.where(keep != 0, x, otherwise)


def choose(condition: Any, if_true: Any, if_false: Any, dtype: np.dtype) -> Variable:
    """``where``, whose branch not taken reaches neither the value nor any gradient."""
    return node_for(_kept_where).over((if_true, condition, if_false), dtype=dtype)


def kept_where(x: Variable, keep: Any, otherwise: Any = None) -> Variable:
    """``x`` where ``keep`` is true, and ``otherwise`` or 0 elsewhere, in the dtype of ``x``."""
    if keep is None:
        return x
    with quietly_on(x.array) as xp:
        otherwise = xp.zeros((), x.dtype) if otherwise is None else otherwise
        if x.dtype.kind != "f":
            return Variable(xp.where(keep != 0, x.array, otherwise), requires_grad=False)
    return choose(keep, x, otherwise, x.dtype)
