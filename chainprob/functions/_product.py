"""The elementwise product."""

from typing import Any

from chainer import Variable

from chainprob.functions._elementwise import node_for
from chainprob.kernels import Expr, formula


@formula
def _times(a: Expr, b: Expr) -> Expr:
    return a * b


def times(a: Variable, b: Any, summed_axes: int = 0) -> Variable:
    """``a * b`` in the dtype of ``a``, summed over the last axes, with no warning on overflow."""
    return node_for(_times).over((a, b), summed_axes=summed_axes)
