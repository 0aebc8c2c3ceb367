"""Normalising rows of logits, in which ``-inf`` is a mask."""

from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._chainer_internals import new_variable
from chainprob.functions._elementwise import node_for, sum_last
from chainprob.functions._node import Node
from chainprob.kernels import INF, NAN, Expr, Program, cast, formula, ops, row_max, row_sum, run


def _normaliser(logit: Expr) -> tuple[Expr, Expr]:
    peak = row_max(logit)
    # The peak's own 1 stays out of the sum, so a near-certain class keeps its digits.
    below = row_sum(ops.where(logit == peak, 0, ops.exp(logit - peak)))
    return peak, ops.log1p(below + (row_sum(logit == peak) - 1))


_NORMALISER = Program.trace(_normaliser, 1)
_WITH_ODDS = Program.trace(lambda x: (*_normaliser(x), ops.exp(x - row_max(x))), 1)


def normalise_rows(logit: Any) -> list[Any]:
    """Return each row's peak, and its logsumexp less the peak, in at least float32.

    They stay apart because their sum would round away the second at large logits.
    """
    return run(_NORMALISER, [logit], np.promote_types(logit.dtype, np.float32), logit.shape)


def normalise_keeping_odds(logit: Any) -> list[Any]:
    """The same, then ``exp(logit - peak)``, which spares a gradient its exponentials."""
    return run(_WITH_ODDS, [logit], np.promote_types(logit.dtype, np.float32), logit.shape)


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


def _log_softmax(logit: Expr, peak: Expr, log_total: Expr) -> Expr:
    masked = (logit == -INF) & (log_total == log_total)
    value = ops.where(masked, -INF, log_share(logit, peak, log_total))
    return ops.where(abs(peak) < INF, value, NAN)


@formula
def _logsumexp(peak: Expr, log_total: Expr) -> Expr:
    return peak + log_total


@formula
def _unmasked(upstream: Expr, logit: Expr, peak: Expr, log_total: Expr) -> Expr:
    """The part of a gradient that reaches a logit directly: none for a mask or in a bad row."""
    masked = (logit == -INF) & (log_total == log_total)
    return ops.where(masked | ~(abs(peak) < INF), 0, upstream)


def _log_softmax_grad(logit: Expr, peak: Expr, log_total: Expr, upstream: Expr) -> Expr:
    direct = _unmasked(upstream, logit, peak, log_total)
    return direct - _softmax_grad(logit, peak, log_total, row_sum(direct))


_LOG_SOFTMAX = Program.trace(lambda x: (_log_softmax(x, *_normaliser(x)), *_normaliser(x)), 1)
_LOG_SOFTMAX_GRAD = Program.trace(_log_softmax_grad, 4)


class LogSoftmax(Node):
    input_names = ("logit",)

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        (logit,) = inputs
        self.keep_inputs(inputs)
        self.working = np.promote_types(logit.dtype, np.float32)
        log_p, *self.normaliser = run(_LOG_SOFTMAX, inputs, self.working, logit.shape)
        return (cast(log_p, _arrays.native(logit.dtype)),)

    def backward(self, indexes: Any, upstream: Sequence[Variable]) -> tuple[Variable]:
        (logit,) = self.kept_inputs()
        if not chainer.config.enable_backprop:
            operands = logit.array, *self.normaliser, upstream[0].array
            (slope,) = run(_LOG_SOFTMAX_GRAD, operands, self.working, logit.shape)
            return (new_variable(cast(slope, logit.dtype), False),)
        direct = node_for(_unmasked).over((*upstream, logit.array, *self.normaliser))
        total = sum_last(direct, 1)
        operands = logit, self.normaliser[0], *LogTotal().apply((logit,)), total[..., None]
        with np.errstate(all="ignore"):
            return (direct - node_for(_softmax_grad).over(operands),)


def log_softmax(logit: Variable) -> Variable:
    """Normalise the last axis. A row with NaN, ``+inf`` or nothing but ``-inf`` gives NaN."""
    return LogSoftmax().apply((logit,))[0]


def logsumexp_last(logit: Variable) -> Variable:
    """``log(sum(exp(logit)))`` along the last axis; ``-inf`` entries get a gradient of 0."""
    node = LogTotal()
    (log_total,) = node.apply((logit,))
    dtype = _arrays.native(logit.dtype)
    return node_for(_logsumexp).over((node.peak, log_total), summed_axes=1, dtype=dtype)
