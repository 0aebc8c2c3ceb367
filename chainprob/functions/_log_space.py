"""Moving between probabilities and their logarithms, with a gradient of 0 at ``-inf``."""

import numpy as np
from chainer import Variable

from chainprob._arrays import surely
from chainprob.functions._elementwise import node_for, sum_last
from chainprob.kernels import INF, Expr, formula, ops


@formula
def _safe_log(x: Expr) -> Expr:
    return ops.where(x == 0, -INF, ops.log(x))


@formula
def _without_slope_at_zero(log_p: Expr) -> Expr:
    return ops.where(log_p == -INF, -INF, log_p)


@formula
def _impossible_parts(log_p: Expr) -> Expr:
    return ops.where(log_p == log_p, log_p == -INF, log_p)


@formula
def _joint_log(total: Expr, impossible_parts: Expr) -> Expr:
    return ops.where((impossible_parts > 0) | (total == -INF), -INF, total)


def safe_exp(x: Variable) -> Variable:
    """``exp(x)``, with no warning on overflow."""
    return node_for(ops.exp).over([x])


def safe_log(x: Variable) -> Variable:
    return node_for(_safe_log).over([x])


def without_slope_at_zero(log_p: Variable) -> Variable:
    """Stop the gradient wherever the probability is 0."""
    # In a recording the formula joins its neighbours' kernel, and costs less than a test.
    array = log_p.array
    if not log_p.requires_grad or (type(array) is np.ndarray and surely(array != -INF)):
        return log_p
    return node_for(_without_slope_at_zero).over([log_p])


def may_hold_nan(x: Variable) -> bool:
    """A GPU is not asked, because the answer would have to be waited for."""
    array = x.array
    return not isinstance(array, np.ndarray) or not surely(array == array)


def joint_log(log_p: Variable, ndim: int) -> Variable:
    """Sum the last axes. One impossible part outweighs an infinite one, and stops all gradients."""
    if not ndim:
        return log_p
    total = sum_last(log_p, ndim)
    if not may_hold_nan(total):
        return without_slope_at_zero(total)
    count = node_for(_impossible_parts).over([log_p.array], summed_axes=ndim)
    return node_for(_joint_log).over([total, count])
