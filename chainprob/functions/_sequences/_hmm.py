"""The forward algorithm as one node, and the paths of a hidden Markov model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import quietly_on
from chainprob._chainer_internals import new_variable
from chainprob.functions._arithmetic import as_dtype, kept_where, minus, plus
from chainprob.functions._elementwise import node_for, sum_last
from chainprob.functions._node import Node
from chainprob.functions._sequences import _hmm_recursions as recursions
from chainprob.functions._sequences import _steps
from chainprob.functions._sequences._linear import scan
from chainprob.functions._softmax import log_softmax
from chainprob.kernels import FLOAT64, Expr, Shape, cast, formula, ops
from chainprob.kernels.recursions import INF, rows_of, scratch, table

_PAIRS_AT_ONCE = 1 << 21


def _blocks(batch: Shape, shape: Shape, most: int) -> Iterator[tuple[slice, Shape, Any]]:
    """Cut ``batch`` into runs of at most ``most`` sequences, or of one.

    Yields each run's place in the flat batch, its shape, and its index into an array of ``shape``,
    which broadcasts to ``batch``.
    """
    if math.prod(batch) <= max(most, 1):
        yield slice(None), batch, ...
        return
    axis = next(i for i in range(len(batch)) if math.prod(batch[i + 1 :]) <= max(most, 1))
    inner, done = math.prod(batch[axis + 1 :]), 0
    for outer in np.ndindex(batch[:axis]):
        for start in range(0, batch[axis], max(1, most // inner)):
            length = min(max(1, most // inner), batch[axis] - start)
            spans = [*(slice(i, i + 1) for i in outer), slice(start, start + length)]
            index = tuple(s if n > 1 else slice(None) for s, n in zip(spans, shape, strict=False))
            block = (*[1] * axis, length, *batch[axis + 1 :])
            yield slice(done, done + length * inner), block, index
            done += length * inner


def _with_time(moves: Any) -> Any:
    return moves[None] if moves.ndim == 2 else moves


def _normalised(xp: Any, logit: Any) -> Any:
    shifted = logit - logit.max(axis=-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))


@formula
def _share(log_part: Expr, log_whole: Expr) -> Expr:
    return ops.where(log_part == -INF, 0, ops.exp(log_part - log_whole))


@formula
def _scaled(upstream: Expr, x: Expr) -> Expr:
    return ops.weighted(upstream, x)


class HiddenMarkovLogProb(Node):
    """The log-likelihood, from logits (..., K) and (..., T - 1, K, K) and evidence (..., T, K).

    Args:
        normalise: Whether the logits still need normalising.
        predict: Also return, in float64, each state's log-probability given the earlier steps.
    """

    input_names = ("initial_logit", "transition_logit", "the emission's log_prob")

    def __init__(self, *, normalise: bool = True, predict: bool = False) -> None:
        self.normalise, self.predict = normalise, predict

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.keep_inputs(inputs)
        start, moves, evidence = inputs[0], _with_time(inputs[1]), inputs[2]
        self.shapes = start.shape[:-1], moves.shape[:-3], evidence.shape[:-2]
        self.batch = batch = np.broadcast_shapes(*self.shapes)
        count, (steps, k) = math.prod(batch), evidence.shape[-2:]
        with quietly_on(evidence) as xp:
            start, log_moves = table(start, 1), table(moves, 3)
            if self.normalise:
                start, log_moves = _normalised(xp, start), _normalised(xp, log_moves)
            self.first, moves = xp.exp(start), xp.exp(log_moves)
            start = xp.where(self.first < recursions.TINY, start, self.first)
            rows, evidence = rows_of(xp, batch, *self.shapes), table(evidence, 2)
            # A bad row of transitions makes its whole sequence NaN, even the steps before it.
            start, rows[:, 0] = start[rows[:, 0]], xp.arange(count)
            start += 0 * moves.sum(axis=(1, 2, 3))[rows[:, 1], None]
            ahead, filtered = scratch(xp, count, steps, k), scratch(xp, count, steps, k)
            total = xp.zeros(count)
            given = rows, start, moves, log_moves, evidence
            results = ahead, filtered, total, xp.empty((count, k))
            recursions.forward(count, steps * k * k, *given, *results, k=k)
            self.saved = rows, moves, log_moves, evidence, ahead, filtered
            self.total = cast(total, _arrays.native(inputs[2].dtype))
            log_prob = self.total.reshape(batch).copy()  # the caller may write into it
            if not self.predict:
                return (log_prob,)
            return log_prob, xp.where(ahead < 0, ahead, xp.log(ahead)).reshape(*batch, steps, k)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Any]) -> list[Variable]:
        inputs = self.kept_inputs()
        by_total, by_ahead = (*upstream, None)[:2]
        if chainer.config.enable_backprop:
            found = self._differentiable_gradients(inputs, by_total, by_ahead)
            return [
                as_dtype(_steps.shrink(found[i], inputs[i].shape), inputs[i].dtype) for i in indexes
            ]
        with quietly_on(self.total) as xp:
            arrays = self._gradients(xp, by_total, by_ahead, 1 in indexes)
            arrays = [cast(arrays[i], inputs[i].dtype).reshape(inputs[i].shape) for i in indexes]
        return [new_variable(array, False) for array in arrays]

    def _gradients(self, xp: Any, by_total: Any, by_ahead: Any, of_moves: bool) -> list[Any]:
        rows, moves, log_moves, evidence, ahead, filtered = self.saved
        into, (count, steps, k) = table(moves.swapaxes(-1, -2), 3), filtered.shape
        weight = xp.zeros(count) if by_total is None else table(by_total.array, 0)
        pull = xp.zeros((count, 0, k)) if by_ahead is None else table(by_ahead.array, 2)
        live = ((weight != 0) | (pull != 0).any(axis=(1, 2))) & (self.total != -INF)

        def if_live(found: Any, among: Any) -> Any:
            if xp is np and among.all():
                return found
            return xp.where(among.reshape(len(among), *[1] * (found.ndim - 1)), found, 0)

        own = (moves.shape[1] * of_moves, k, k)
        shape = (1,) * (len(self.batch) - len(self.shapes[1])) + self.shapes[1]
        moves = moves.reshape(shape + moves.shape[1:])
        by_evidence, by_moves = scratch(xp, count, steps, k), xp.zeros(shape + own)
        # Each sequence sums into matrices of its own, so only some can be in hand at once.
        most = max(_PAIRS_AT_ONCE, filtered.size) // max(1, math.prod(own))
        for span, block, index in _blocks(self.batch, shape, most):
            size = math.prod(block)
            pairs, tiny = xp.zeros((size, *own)), xp.zeros((size, *own))
            given = rows[span], into, log_moves, evidence, ahead[span], filtered[span]
            results = by_evidence[span], pairs, tiny, xp.empty((size, k)), xp.empty((size, k))
            upstream = weight[span], pull[span]
            recursions.backward(size, steps * k * k, *given, *upstream, *results, k=k)
            if of_moves:
                pairs = pairs.reshape(block + own)
                pairs *= moves[index]
                tiny += pairs.reshape(tiny.shape)
                found = if_live(tiny, live[span]).reshape(pairs.shape)
                by_moves[index] += _steps.reduced(found, by_moves[index].shape)

        by_start = if_live(by_evidence[:, 0] + (0 if by_ahead is None else pull[:, 0]), live)
        by_start = _steps.reduced(by_start.reshape(*self.batch, k), (*self.shapes[0], k))
        by_evidence = if_live(by_evidence, live).reshape(*self.batch, steps, k)
        found = [by_start, by_moves, _steps.reduced(by_evidence, (*self.shapes[2], steps, k))]
        if self.normalise:
            for which, p in enumerate([self.first.reshape(by_start.shape), moves][: 1 + of_moves]):
                mass = found[which].sum(axis=-1, keepdims=True)
                found[which] = found[which] - xp.where(mass == 0, 0, mass * p)
        return found

    def _differentiable_gradients(
        self, inputs: Sequence[Variable], by_total: Any, by_ahead: Any
    ) -> list[Variable]:
        """The same on Variables. This holds a K x K matrix for every step."""
        start, moves, evidence = (as_dtype(x, FLOAT64) for x in inputs)
        moves = _with_time(moves)
        if self.normalise:
            start, moves = log_softmax(start), log_softmax(moves)
        steps, k = evidence.shape[-2:]
        with quietly_on(self.total) as xp:
            total, live = self.total.reshape(self.batch), xp.zeros(self.batch, bool)
            if by_total is not None:
                live = live | (by_total.array != 0)
            if by_ahead is not None:
                live = live | (by_ahead.array != 0).any(axis=(-2, -1))
            # A sequence with no gradient must not pass its NaN or -inf on to the others.
            usable = ((total != -INF) & (live | (total == total)))[..., None, None]
            zero = Variable(xp.zeros((*self.batch, 1, 1, 1)), requires_grad=False)
        evidence = kept_where(evidence, usable)
        node = HiddenMarkovLogProb(normalise=False, predict=True)
        ahead = node.apply((start, moves, evidence))[1]
        log_filtered = log_softmax(plus(ahead, evidence))[..., None]
        filtered = node_for(_share).over([log_filtered, zero])
        joint = plus(_steps.but_last(log_filtered), moves)
        origins = node_for(_share).over([joint, ahead[..., 1:, None, :]])

        weight = zero if by_total is None else as_dtype(by_total, FLOAT64)[..., None, None, None]
        pull = (
            as_dtype(zero, FLOAT64, shape=filtered.shape)
            if by_ahead is None
            else by_ahead[..., None]
        )
        direct = F.sum(_steps.but_first(pull), axis=-2, keepdims=True)
        seeds = _steps.joined((-direct, steps - 1), (weight, 1))
        terms = kept_where(plus(node_for(_scaled).over([seeds, filtered]), pull), usable[..., None])
        through = scan(origins, terms, reverse=True)
        found = [
            through[..., 0, :, 0],
            node_for(_scaled).over([_steps.flipped(_steps.but_first(through)), origins]),
            kept_where(F.reshape(minus(through, pull), (*self.batch, steps, k)), usable),
        ]
        if self.normalise:
            for index, log_p in enumerate([start, moves]):
                mass = F.sum(found[index], axis=-1, keepdims=True)
                p = node_for(ops.exp).over([log_p])
                found[index] = minus(found[index], node_for(_scaled).over([mass, p]))
        return found


def predict(start: Variable, moves: Variable, evidence: Variable) -> tuple[Variable, ...]:
    """The log-likelihood, and each state's log-probability given the steps before it."""
    return HiddenMarkovLogProb(predict=True).apply((start, moves, evidence))


def normalise(start: Variable, moves: Variable) -> tuple[Variable, Variable]:
    """Log-probabilities in float64, with a time axis on the transitions."""
    return log_softmax(as_dtype(start, FLOAT64)), log_softmax(as_dtype(_with_time(moves), FLOAT64))


def look_back(log_moves: Variable, evidence: Variable) -> Variable:
    """The log-likelihood of the later steps from each state, up to a constant for each step."""
    with quietly_on(log_moves.array) as xp:
        flat = xp.zeros(log_moves.shape[-1])
    backwards = _steps.flipped(log_moves)[..., ::-1, :, :]
    node = HiddenMarkovLogProb(normalise=False, predict=True)
    return node.apply((flat, backwards, evidence[..., ::-1, :]))[1][..., ::-1, :]


def best_path(start: Variable, log_moves: Variable, evidence: Variable, lengths: Any) -> Any:
    """The states with the highest total score, and -1 after ``lengths``."""
    steps, k = evidence.shape[-2:]
    shapes = start.shape[:-1], log_moves.shape[:-3], evidence.shape[:-2], lengths.shape
    batch = np.broadcast_shapes(*shapes)
    count = math.prod(batch)
    with quietly_on(evidence.array) as xp:
        given = table(start.array, 1), table(log_moves.array, 3), table(evidence.array, 2)
        path, origin = xp.empty((count, steps), np.int64), xp.zeros((count, steps, k), np.int64)
        rest = table(lengths, 0, path.dtype), path, origin, xp.empty((count, 2, k))
        recursions.viterbi(count, steps * k * k, rows_of(xp, batch, *shapes), *given, *rest, k=k)
    return path.reshape(*batch, steps)


def path_score(start: Variable, log_moves: Variable, evidence: Variable, path: Any) -> Variable:
    """The total score of states (..., T), in float64. Those of -1 do not count."""
    k = evidence.shape[-1]
    with quietly_on(path) as xp:
        inside, path = path >= 0, xp.maximum(path, 0)
        pairs = path[..., :-1] * k + path[..., 1:]
    flat_moves = F.reshape(log_moves, (*log_moves.shape[:-2], k * k))
    score = kept_where(_steps.picked(start, path[..., 0]), inside[..., 0])
    for scores, labels, counted in (flat_moves, pairs, inside[..., 1:]), (evidence, path, inside):
        terms = kept_where(as_dtype(_steps.picked(scores, labels), FLOAT64), counted)
        score = plus(score, sum_last(terms, 1))
    return score


def draw_path(logit: Any, log_moves: Any, uniform: Any) -> Any:
    """A path for each row of ``uniform`` (..., T), given the filtered ``logit`` (..., T, K)."""
    batch: Shape = uniform.shape[:-1]
    count, (steps, k) = math.prod(batch), logit.shape[-2:]
    with quietly_on(logit) as xp:
        rows = rows_of(xp, batch, logit.shape[:-2], log_moves.shape[:-3])
        given = table(logit, 2), table(log_moves, 3), table(uniform, 1)
        path, weights = xp.empty((count, steps), np.int64), xp.empty((count, k), FLOAT64)
        recursions.sample_backwards(count, 3 * steps * k, rows, *given, path, weights, k=k)
    return path.reshape(uniform.shape)
