"""The logarithm of a weighted sum of densities, and each term's share of it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob.functions._arithmetic import plus
from chainprob.functions._elementwise import Elementwise, node_for
from chainprob.functions._node import Node
from chainprob.kernels import INF, Expr, Formula, Program, cast, formula, ops, row_max, row_sum, run


def _log_joint(log_prob: Expr, log_weight: Expr) -> Expr:
    """A weight of 0 silences even an infinite density."""
    total = log_prob + log_weight
    silenced = (log_weight == -INF) & (log_prob == INF)
    return ops.rarely(total != total, ops.where(silenced, -INF, total), total)


def _log_share(joint: Expr, peak: Expr, log_total: Expr) -> Expr:
    ordinary = (joint - peak) - log_total
    at_infinity = ops.where((joint == INF) & (peak == INF), -log_total, -INF)
    return ops.rarely(ops.isinf(peak), at_infinity, ordinary)


def _reduce(log_prob: Expr, log_weight: Expr) -> tuple[Expr, Expr, Expr]:
    joint = _log_joint(log_prob, log_weight)
    peak = row_max(joint)
    log_total = ops.log(row_sum(ops.where(joint == peak, 1, ops.exp(joint - peak))))
    return peak + log_total, peak, log_total


_REDUCE = Program.trace(_reduce, 2)
_LOG = Program.trace(ops.log, 1)


@functools.cache
def _share(given: str) -> Formula:
    @formula
    def responsibility(log_prob: Expr, weight: Expr, peak: Expr, log_total: Expr) -> Expr:
        log_weight = ops.log(weight) if given == "p" else weight
        return ops.exp(_log_share(_log_joint(log_prob, log_weight), peak, log_total))

    @responsibility.partials
    def _(log_prob: Expr, weight: Expr, peak: Expr, log_total: Expr) -> tuple[Any, ...]:
        by_weight = share = responsibility(log_prob, weight, peak, log_total)
        if given == "p":  # not share / p, because a weight of 0 has a slope too
            by_weight = ops.exp(_log_share(log_prob, peak, log_total))
        return share, by_weight, 0, -share

    return responsibility


@formula
def _log_responsibility(log_prob: Expr, log_weight: Expr, peak: Expr, log_total: Expr) -> Expr:
    value = _log_share(_log_joint(log_prob, log_weight), peak, log_total)
    return ops.where(value == -INF, -INF, value)


class MixtureLogProb(Node):
    """``log(sum(p * exp(log_prob)))`` along the last axis, applied to ``(log_prob, weight)``.

    The second output, the first less the row's largest term, is there for the shares.

    Args:
        given: Whether the weight is ``"p"`` or ``"log_p"``.
    """

    input_names = ("log_prob", "weight")

    def __init__(self, given: str) -> None:
        self.given = given

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, Any]:
        shapes = {name: array.shape for name, array in self.name_inputs(inputs).items()}
        log_prob, weight = inputs
        self.shape = _arrays.broadcast_shape(self.label, shapes)
        self.keep_inputs(inputs)
        self.retain_outputs((1,))
        working = np.promote_types(weight.dtype, np.float32)
        log_weight = run(_LOG, [weight], working, weight.shape)[0] if self.given == "p" else weight
        score, self.peak, log_total = run(_REDUCE, [log_prob, log_weight], working, self.shape)
        return cast(score.reshape(self.shape[:-1]), weight.dtype), log_total

    def backward(self, indexes: tuple[int, ...], upstream: Sequence[Any]) -> Sequence[Variable]:
        operands = [*self.kept_inputs(), self.peak, *self.get_retained_outputs()]
        by_score, by_total = upstream
        if by_score is None:
            by_score = by_total
        elif by_total is not None:
            by_score = plus(by_total, by_score[..., None])
        # With the normaliser held still, the sum of the shares has this node's gradient.
        shares = Elementwise(_share(self.given))
        shares.dtype, shares.shape = self.peak.dtype, self.shape
        shares.input_frames = [operand.shape for operand in operands]
        shares.output_frames = [self.peak.shape]
        return shares.pull_back("MixtureLogProbGrad", operands, tuple(indexes), {0: by_score})


def responsibilities(log_prob: Variable, weight: Variable, given: str) -> Variable:
    """Each term's share of its row; 0 throughout a row whose sum is 0."""
    node = MixtureLogProb(given)
    _, log_total = node.apply((log_prob, weight))
    operands = log_prob, weight, node.peak, log_total
    return node_for(_share(given)).over(operands, dtype=weight.dtype)


def log_responsibilities(log_prob: Variable, log_weight: Variable) -> Variable:
    node = MixtureLogProb("log_p")
    _, log_total = node.apply((log_prob, log_weight))
    operands = log_prob, log_weight, node.peak, log_total
    return node_for(_log_responsibility).over(operands, dtype=log_weight.dtype)
