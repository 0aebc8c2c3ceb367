"""A linear chain of scores, as a hidden Markov model whose transitions are not normalised."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._arithmetic import kept_where, plus
from chainprob.functions._elementwise import node_for
from chainprob.functions._linalg._node import linear
from chainprob.functions._sequences import _hmm as hmm
from chainprob.functions._softmax import log_softmax, logsumexp_last
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Formula, cast, formula, ops


@formula
def _ratio(log_part: Expr, log_whole: Expr) -> Expr:
    return ops.where(log_part == -INF, -INF, log_part - log_whole)


# Their arguments name the user's arrays in debug mode's messages.
_LOWER_UNARY = Formula(lambda unary, peak: unary - peak, name="lower_unary")
_LOWER_TRANSITION = Formula(lambda transition, peak: transition - peak, name="lower_transition")


def _from_peak(lower: Formula, scores: Variable, axes: tuple[int, ...]) -> tuple[Variable, Any]:
    """The scores less their largest, and that largest, in float64."""
    with quietly_on(scores.array) as xp:
        peaks = cast(scores.array.max(axis=axes), FLOAT64)
        peaks = xp.where(peaks == -INF, 0.0, peaks)
    operands = scores, peaks[(..., *[None] * len(axes))]
    return node_for(lower).over(operands, dtype=FLOAT64), peaks


def _bordered(x: Variable, ndim: int) -> Variable:
    """With a 0 after each of the last ``ndim`` axes."""
    inner = (..., *[slice(-1)] * ndim)

    def border(a: Any) -> Any:
        with quietly_on(a) as xp:
            wide = xp.zeros((*a.shape[:-ndim], *(size + 1 for size in a.shape[-ndim:])))
            wide[inner] = a
        return wide

    return linear("Border", border, lambda a: a[inner], x)


class Chain:
    """Scores (..., T, K) and (..., T - 1 or 1, K, K), of which the first ``lengths`` steps count.

    The padding is spent in one more state, which no other step may take. It costs nothing to enter
    or leave, so the hidden Markov recursions need to know nothing of lengths.
    """

    def __init__(self, unary: Variable, transition: Variable, lengths: Any) -> None:
        steps, self.k = unary.shape[-2:]
        with quietly_on(unary.array) as xp:
            self.lengths = xp.full((), steps) if lengths is None else lengths
            self.inside = xp.arange(steps) < self.lengths[..., None]
            # The recursions take transitions of at most 1, and small totals keep more digits.
            self.moves, self.peaks = _from_peak(_LOWER_TRANSITION, transition, (-2, -1))
            self.evidence, self.best = _from_peak(_LOWER_UNARY, unary, (-1,))
            if lengths is not None:
                if transition.shape[-3] > 1:
                    self.moves = kept_where(self.moves, self.inside[..., 1:, None, None])
                is_tag, inside = xp.arange(self.k + 1) < self.k, self.inside[..., None]
                barred = xp.where(is_tag | inside, -INF, 0.0)
                self.moves = _bordered(self.moves, 2)
                self.evidence = kept_where(_bordered(self.evidence, 1), is_tag & inside, barred)
            self.start = Variable(xp.zeros(self.evidence.shape[-1]), requires_grad=False)
        self.inputs = self.start, self.moves, self.evidence

    def log_total(self) -> Variable:
        """The log partition function of the shifted scores."""
        return hmm.HiddenMarkovLogProb(normalise=False).apply(self.inputs)[0]

    def shift(self) -> Any:
        with quietly_on(self.peaks) as xp:
            moves = xp.where(self.inside[..., 1:], self.peaks, 0.0).sum(axis=-1)
            return xp.asarray(moves + xp.where(self.inside, self.best, 0.0).sum(axis=-1))

    def score(self, x: Any) -> Variable:
        """The shifted score of labels (..., T): ``-inf`` if one is no tag, and NaN for NaN."""
        with quietly_on(x) as xp:
            x = cast(x, FLOAT64)
            is_tag = (x >= 0) & (x < self.k) & (xp.floor(x) == x)
            penalty = xp.where(is_tag | ~self.inside, 0.0, xp.where(x == x, -INF, NAN))
            path = xp.where(self.inside, xp.where(is_tag, x, 0), -1).astype("int64")
            return plus(hmm.path_score(*self.inputs, path), xp.asarray(penalty.sum(axis=-1)))

    def filtered(self) -> tuple[Variable, Variable]:
        """The log total, and the logits of each state given the scores up to it."""
        node = hmm.HiddenMarkovLogProb(normalise=False, predict=True)
        total, ahead = node.apply(self.inputs)
        return total, plus(ahead, self.evidence)

    def log_marginals(self) -> tuple[Variable, Variable]:
        total, past = self.filtered()
        return total, log_softmax(plus(past, hmm.look_back(self.moves, self.evidence)))

    def log_conditionals(self) -> Variable:
        """The log-probability of each state given the one before it, (..., T - 1, K, K)."""
        future = plus(self.evidence, hmm.look_back(self.moves, self.evidence))
        logit = plus(self.moves, future[..., 1:, None, :])
        return node_for(_ratio).over([logit, logsumexp_last(logit)[..., None]])
