"""Normalising rows of logits, in which ``-inf`` is a mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob.functions._elementwise import node_for
from chainprob.functions._node import Node
from chainprob.kernels import Expr, formula, ops
from chainprob.kernels._elementary import INF, NAN, row_max, row_sum
from chainprob.kernels._program import Program
from chainprob.kernels._run import run


def _normaliser(logit: Expr) -> tuple[Expr, Expr]:
    peak = row_max(logit)
    # The peak's own 1 stays out of the sum, so a near-certain class keeps its digits.
    below = row_sum(ops.where(logit == peak, 0, ops.exp(logit - peak)))
    return peak, ops.log1p(below + (row_sum(logit == peak) - 1))


_NORMALISER = Program.trace(_normaliser, 1)


def normalise_rows(logit: Any) -> list[Any]:
    """Return each row's peak, and its logsumexp less the peak, in at least float32.

    They stay apart because their sum would round away the second at large logits.
    """
    return run(_NORMALISER, [logit], np.promote_types(logit.dtype, np.float32), logit.shape)


def log_share(logit: Expr, peak: Expr, log_total: Expr) -> Expr:
    return (logit - peak) - log_total


@formula
def _softmax_grad(logit: Expr, peak: Expr, log_total: Expr, upstream: Expr) -> Expr:
    share = ops.where(
        logit == peak, ops.exp(-log_total), ops.exp(log_share(logit, peak, log_total))
    )
    return ops.weighted(upstream, ops.where(logit == -INF, 0, share))


_softmax_grad.partials(
    lambda logit, peak, log_total, upstream: (
        _softmax_grad(logit, peak, log_total, upstream),
        0,
        -_softmax_grad(logit, peak, log_total, upstream),
        _softmax_grad(logit, peak, log_total, 1),
    )
)


class LogTotal(Node):
    """The logsumexp of each row less ``peak``, which counts as a constant."""

    input_names = ("logit",)

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        self.retain_outputs((0,))
        self.peak, log_total = normalise_rows(inputs[0])
        return (log_total,)

    def backward(self, indexes: Any, upstream: Sequence[Variable]) -> tuple[Variable]:
        operands = (*self.kept_inputs(), self.peak, *self.get_retained_outputs(), *upstream)
        return node_for(_softmax_grad).apply(operands)


@formula
def _log_softmax(logit: Expr, peak: Expr, log_total: Expr) -> Expr:
    masked = (logit == -INF) & (log_total == log_total)
    value = ops.where(masked, -INF, log_share(logit, peak, log_total))
    return ops.where(abs(peak) < INF, value, NAN)


@formula
def _logsumexp(peak: Expr, log_total: Expr) -> Expr:
    return peak + log_total


def log_softmax(logit: Variable) -> Variable:
    """Normalise the last axis. A row with NaN, ``+inf`` or nothing but ``-inf`` gives NaN."""
    node = LogTotal()
    (log_total,) = node.apply((logit,))
    return node_for(_log_softmax).apply((logit, node.peak, log_total))[0]


def logsumexp_last(logit: Variable) -> Variable:
    """``log(sum(exp(logit)))`` along the last axis; ``-inf`` entries get a gradient of 0."""
    node = LogTotal()
    (log_total,) = node.apply((logit,))
    dtype = _arrays.native(logit.dtype)
    return node_for(_logsumexp).over((node.peak, log_total), summed_axes=1, dtype=dtype)
