"""The arithmetic of the score function and its baselines."""

from __future__ import annotations

import math
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob.functions import node_for
from chainprob.kernels import INF, Expr, formula, ops


@formula
def _share(value: Expr, count: Expr) -> Expr:
    return value / count


@formula
def _score_function(value: Expr, baseline: Expr, log_q: Expr, log_q_as_drawn: Expr) -> Expr:
    # Reweighting from q as it was drawn to q as it varies is right for every order of derivative.
    change = ops.where(ops.isinf(log_q_as_drawn), 0, ops.expm1(log_q - log_q_as_drawn))
    advantage = value - baseline
    return value + ops.where(abs(advantage) < INF, advantage, 0) * change


def combine(a: Variable, b: Variable, how: Any) -> Variable:
    """Arithmetic in which infinities meet with no warning."""
    return node_for(how).over([a, b], dtype=b.dtype)


def constant_beside(number: float, like: Variable) -> Variable:
    return _arrays.constant(np.array(number, np.float64), _arrays.device_of(like.array))


def with_score(value: Variable, baseline: Any, log_q: Variable) -> Variable:
    """``value``, with ``(value - baseline) * grad(log_q)`` added to its gradient."""
    with cuda.get_device_from_array(log_q.array):
        fixed = log_q.xp.asarray(chainer.as_array(baseline))
    return node_for(_score_function).over([value, fixed, log_q, log_q.array], dtype=log_q.dtype)


def average(value: Variable, dtype: np.dtype) -> Variable:
    """The mean over the first axis, summed in float64."""
    draws_last = F.moveaxis(value, 0, -1) if value.ndim > 1 else value
    operands = [draws_last, constant_beside(len(value), value)]
    return node_for(_share).over(operands, summed_axes=1, dtype=dtype)


def leave_one_out(values: Any) -> Any:
    """For each draw the mean of the others, or 0 if there are none."""
    with cuda.get_device_from_array(values), np.errstate(all="ignore"):
        values = values.astype(np.float64)
        if len(values) == 1:
            return cuda.get_array_module(values).zeros_like(values)
        return (values.sum(axis=0, keepdims=True) - values) / (len(values) - 1)


def bound_of_the_others(log_weights: Any) -> Any:
    """For each draw the bound from the others, or 0 where that is not finite."""
    xp, count = cuda.get_array_module(log_weights), len(log_weights)
    with cuda.get_device_from_array(log_weights), np.errstate(all="ignore"):
        log_weights = log_weights.astype(np.float64)

        def weights(logs: Any) -> tuple[Any, Any]:
            top = logs.max(axis=0, keepdims=True)
            return top, xp.exp(logs - top)

        top, scaled = weights(log_weights)
        others = top + xp.log(scaled.sum(axis=0, keepdims=True) - scaled)
        # Subtracting a weight that dwarfs the rest would leave only rounding, so sum without it.
        is_top = log_weights == top
        dwarfs = is_top & (is_top.sum(axis=0, keepdims=True) == 1)
        second, scaled = weights(xp.where(dwarfs, -INF, log_weights))
        others = xp.where(dwarfs, second + xp.log(scaled.sum(axis=0, keepdims=True)), others)
        return xp.where(abs(others) < INF, others - math.log(max(count - 1, 1)), 0)
