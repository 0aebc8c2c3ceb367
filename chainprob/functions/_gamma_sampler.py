"""Gamma draws in log space, with implicit pathwise gradients."""

import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._random import Noise
from chainprob.functions._elementwise import node_for
from chainprob.kernels import Expr, Shape, formula, frozen, in_float64, log_gamma_draw, ops


def log_of_draw(k: Expr, boosted: Expr, uniform: Expr) -> Expr:
    """The logarithm of a Gamma(k, 1) draw, from ``Noise.boosted_gamma``, with no gradient."""
    return frozen(ops.log(in_float64(boosted)) + ops.log(uniform) / k)


@formula(k=constraints.positive)
def _log_standard_gamma(k: Expr, boosted: Expr, uniform: Expr) -> Expr:
    return log_gamma_draw(k, log_of_draw(k, boosted, uniform))


def log_standard_gamma(
    k: Variable, shape: Shape, noise: Noise, dtype: np.dtype | None = None
) -> Variable:
    """The logarithms of Gamma(k, 1) draws of ``shape``, in ``dtype`` or else that of ``k``."""
    operands = k, *noise.boosted_gamma(k.array, shape)
    return node_for(_log_standard_gamma).over(operands, dtype=dtype)
