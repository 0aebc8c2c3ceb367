"""Arithmetic that broadcasts, and gives no warning when it overflows or infinities meet."""

from typing import Any

from chainer import Variable

from chainprob.functions._elementwise import node_for
from chainprob.kernels import Expr, formula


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
