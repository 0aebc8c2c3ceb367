"""Gamma draws in log space, with implicit pathwise gradients."""

import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._random import Noise
from chainprob.functions._elementwise import node_for
from chainprob.kernels import Expr, Formula, Shape, Stream, log_gamma_draw, log_gamma_variate


def log_of_draw(k: Expr, key: Expr, element: Expr) -> Expr:
    """The logarithm of a Gamma(k, 1) draw from a ``Noise.stream``, with its gradient."""
    return log_gamma_draw(k, log_gamma_variate(k, Stream(key, element)))


_log_standard_gamma = Formula(
    log_of_draw, name="log_standard_gamma", domain={"k": constraints.positive}
)


def log_standard_gamma(
    k: Variable, shape: Shape, noise: Noise, dtype: np.dtype | None = None
) -> Variable:
    """The logarithms of Gamma(k, 1) draws of ``shape``, in ``dtype`` or else that of ``k``."""
    return node_for(_log_standard_gamma).over((k, *noise.stream(shape)), dtype=dtype)
