"""Reading one entry from each row by label, and the Categorical log-probability."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._chainer_internals import new_variable, setting
from chainprob.functions._elementwise import node_for
from chainprob.functions._node import Node, reshape
from chainprob.functions._softmax import log_share, normalise_keeping_odds, normalise_rows
from chainprob.kernels import (
    FLOAT64,
    INF,
    NAN,
    Expr,
    Program,
    Shape,
    cast,
    formula,
    in_parts,
    ops,
    run,
    use_specialised,
)

_EXACT_IN_FLOAT32 = 2**24
_LONG_ROW = 64
_WORTH_A_THREAD = 1 << 18


def row_indices(xp: Any, batch_shape: Shape) -> tuple[Any, ...]:
    """Index arrays that visit every row, and broadcast against an array of labels."""
    last = len(batch_shape) - 1
    return tuple(
        xp.arange(size).reshape((size,) + (1,) * (last - axis))
        for axis, size in enumerate(batch_shape)
    )


def _all_within(labels: np.ndarray, classes: int) -> bool:
    return labels.size > 0 and labels.min() >= 0 and labels.max() < classes


class Labels:
    """Data read as class labels for a table of shape (..., classes)."""

    def __init__(self, x: Any, table_shape: Shape, owner: str) -> None:
        if not table_shape or not table_shape[-1]:
            raise ValueError(f"{owner}: the last axis must list classes, not shape {table_shape}")
        self.xp = xp = chainer.backend.get_array_module(x)
        self.table_shape = table_shape
        self.shape = _arrays.broadcast_shape(owner, {"x": x.shape, "batch shape": table_shape[:-1]})
        with chainer.backends.cuda.get_device_from_array(x):
            if xp is np and x.dtype.kind == "i" and _all_within(x, table_shape[-1]):
                self.labels, self.penalty = x.copy(), np.zeros((), np.float32)
            else:
                x = cast(x, FLOAT64)
                valid = (x >= 0) & (x < table_shape[-1]) & (xp.floor(x) == x)
                self.labels = xp.where(valid, x, 0).astype(np.int64)
                # Added to a log-probability: 0 for a class, NaN for NaN, -inf for anything else.
                self.penalty = xp.where(valid, 0, xp.where(x == x, -INF, NAN))
            self.index = (*row_indices(xp, table_shape[:-1]), self.labels)

    def read(self, table: Any) -> Any:
        return self.xp.asarray(table[self.index])


class Pick(chainer.FunctionNode):
    """Each row's entry at its label."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        return (self.labels.read(inputs[0]),)

    def backward(self, indexes: Any, upstream: Sequence[Variable]) -> tuple[Variable]:
        return _Scatter(self.labels).apply(upstream)


class _Scatter(chainer.FunctionNode):
    """The transpose of Pick: adds each value to its row, at its label."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        xp = self.labels.xp
        table = xp.zeros(self.labels.table_shape, np.float64)
        with np.errstate(all="ignore"):
            xp.add.at(table, self.labels.index, cast(inputs[0], FLOAT64))
        return (cast(table, inputs[0].dtype),)

    def backward(self, indexes: Any, upstream: Sequence[Variable]) -> tuple[Variable]:
        return Pick(self.labels).apply(upstream)


def _score(picked: Expr, peak: Expr, log_total: Expr, penalty: Expr) -> Expr:
    return ops.where(abs(peak) < INF, log_share(picked, peak, log_total) + penalty, NAN)


_SCORE = Program.trace(_score, 4)


@formula
def _effective_weight(upstream: Expr, score: Expr) -> Expr:
    return ops.weighted(upstream, ops.where(score == score, score != -INF, NAN))


@formula
def _tally_grad(logit: Expr, peak: Expr, log_total: Expr, weight: Expr, hits: Expr) -> Expr:
    """``hits - weight * p``, where ``hits`` is the part of the weight that chose this class."""
    log_p = log_share(logit, peak, log_total)
    missed = -ops.weighted(weight - hits, ops.exp(log_p))
    return ops.rarely(hits != 0, missed - hits * ops.expm1(log_p), missed)


@_tally_grad.partials
def _(logit: Expr, peak: Expr, log_total: Expr, weight: Expr, hits: Expr) -> tuple[Any, ...]:
    p = ops.exp(log_share(logit, peak, log_total))
    return -ops.weighted(weight, p), 0, ops.weighted(weight, p), -p, 1


@formula
def _categorical_log_prob_grad(
    logit: Expr, peak: Expr, log_total: Expr, weight: Expr, hit: Expr, label: Expr, column: Expr
) -> Expr:
    return _tally_grad(logit, peak, log_total, weight, ops.where(column == label, hit, 0))


class CategoricalLogProb(Node):
    """``log_softmax(logit)[..., x]``, applied to ``(logit, x)``, without the full softmax.

    The first output is the log-probability. The second, each row's normaliser less its largest
    logit, is there for second derivatives.
    """

    input_names = ("logit", "x")
    _odds: Any = None

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, Any]:
        logit, x = self.name_inputs(inputs).values()
        if logit.dtype.kind != "f":
            raise TypeError(f"{self.label}: logit must be a float array, not {logit.dtype}")
        self.labels = labels = Labels(x, logit.shape, self.label)
        self.keep_inputs(inputs)
        self.retain_outputs((1,))
        is_large = labels.xp is np and use_specialised(logit.size) and logit.shape[-1] >= _LONG_ROW
        if (
            0 in self.needs_grad
            and is_large
            and labels.shape == logit.shape[:-1]
            and logit.itemsize > 2
        ):
            self.peak, log_total, self._odds = normalise_keeping_odds(logit)
        else:
            self.peak, log_total = normalise_rows(logit)
        operands = [labels.read(logit), self.peak[..., 0], log_total[..., 0], labels.penalty]
        (score,) = run(_SCORE, operands, _arrays.native(logit.dtype), labels.shape)
        self.score = score.copy()  # the caller may write into the result
        return score, log_total

    def backward(self, indexes: Any, upstream: Sequence[Any]) -> tuple[Variable | None, None]:
        if 0 not in indexes:
            return None, None
        logit, _ = self.kept_inputs()
        (log_total,) = self.get_retained_outputs()
        labels, xp, (by_score, by_total) = self.labels, self.labels.xp, upstream
        odds, self._odds = self._odds, None  # the first backward pass turns them into its result
        is_plain = odds is not None and by_total is None and not setting("enable_backprop")
        if is_plain and np.isfinite(self.score).all() and np.isfinite(by_score.array).all():
            self._scale_odds(odds, log_total.array, by_score.array)
            return new_variable(cast(odds, logit.dtype), False), None
        if by_score is None:
            by_score = xp.zeros(labels.shape, log_total.dtype)
        hit = node_for(_effective_weight).over((by_score, self.score), dtype=log_total.dtype)
        if hit.size == log_total.size and logit.shape[-1] <= _EXACT_IN_FLOAT32:
            # With one label to a row, the kernel finds it by comparison: no one-hot array.
            weight = reshape(hit, log_total.shape)
            label = xp.broadcast_to(labels.labels, labels.shape).reshape(log_total.shape)
            column = xp.arange(logit.shape[-1], dtype=np.float32)
            rule, hits = _categorical_log_prob_grad, [weight, label, column]
        else:
            rule, hits = _tally_grad, list(_Scatter(labels).apply((hit,)))
            weight = F.sum(hits[0], axis=-1, keepdims=True)
        if by_total is not None:
            weight = weight - by_total
        gradient = node_for(rule).over((logit, self.peak, log_total, weight, *hits))
        return (gradient if logit.dtype.isnative else F.cast(gradient, logit.dtype)), None

    def _scale_odds(self, odds: np.ndarray, log_total: np.ndarray, weight: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            rows = odds.reshape(-1, odds.shape[-1])
            factors = (-weight[..., None] * np.exp(-log_total)).reshape(-1, 1)

            def scale(start: int, stop: int) -> None:
                with np.errstate(all="ignore"):
                    np.multiply(rows[start:stop], factors[start:stop], out=rows[start:stop])

            parts = min(len(rows), 32, 1 + odds.size // _WORTH_A_THREAD)
            in_parts(scale, len(rows), parts)
            odds[self.labels.index] = -weight * np.expm1(self.score)
