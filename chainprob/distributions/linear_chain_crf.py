"""The linear-chain conditional random field."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, quietly_on
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import check_comparable
from chainprob.distributions._core.parameter_set import describe_violation
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.functions import Chain, as_dtype, hmm, node_for, plus, rounded, safe_exp
from chainprob.kernels import INF, NAN, Expr, Shape, formula, ops

_score = constraints.Interval(-INF, INF, "left", name="scores")


@formula
def _log_prob(score: Expr, log_total: Expr) -> Expr:
    value = ops.where(score == -INF, -INF, score - log_total)
    return ops.where(abs(log_total) < INF, value, NAN)


@formula
def _at_most_zero(x: Expr) -> Expr:
    return ops.where(x > 0, 0, x)


_at_most_zero.partials(lambda x: (1,))  # What is above 0 is rounding.


@formula
def _surprise(log_weight: Expr, log_p: Expr) -> Expr:
    return ops.where(
        (log_weight == -INF) | (log_p == -INF), 0, -ops.exp(log_weight + log_p) * log_p
    )


@formula
def _excess(log_weight: Expr, log_p: Expr, log_q: Expr) -> Expr:
    term = ops.where(log_q == -INF, INF, ops.exp(log_weight + log_p) * (log_p - log_q))
    return ops.where((log_weight == -INF) | (log_p == -INF), 0, term)


class LinearChainCRF(Parametric):
    r"""Sequences of tags, with a score for each tag and for each pair of neighbours.

    .. math:: p(x) = \frac{1}{Z} \exp\left(\sum_{t=0}^{T-1} U_{t x_t}
        + \sum_{t=1}^{T-1} A_{x_{t-1} x_t}\right)

    A score of ``-inf`` forbids a tag or a transition. Draws and the mode are int64, with -1 after
    each sequence's length. Whatever scores or data hold there is ignored, NaN included.

    Args:
        unary: Shape (..., T, K).
        transition: ``[..., i, j]`` scores tag j after tag i. Its shape is (..., K, K). With more
            axes than ``unary``, it is (..., T - 1, K, K): one for each step.
        lengths: The number of steps before each sequence's padding, of shape (...).
        validate_args: With False, bad scores and a chain with no path give NaN, not an error.

    >>> crf = D.LinearChainCRF([[1, 0], [0, 2], [1, 0]], [[0, 0], [-np.inf, 0]])
    >>> crf.mode.array
    array([0, 1, 1])
    >>> print(f"{crf.log_prob([0, 1, 1]).item():.4f}")
    -0.6265
    """

    unary = parameter(constraints.Independent(_score, 2), "The score of each tag at each step.")
    transition = parameter(constraints.Independent(_score, 2), "The score of each pair of tags.")
    lengths = parameter(
        constraints.count,
        "The length of each sequence.",
        otherwise=lambda d: _arrays.constant(
            np.array(float(d.event_shape[0])), d._parameters.device
        ),
    )

    has_rsample = False
    support = "non negative integer"

    def __init__(
        self,
        unary: ArrayLike,
        transition: ArrayLike,
        lengths: ArrayLike = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        given = {"unary": unary, "transition": transition}
        own, pairs = (_arrays.read(v, f"LinearChainCRF: {k}").shape for k, v in given.items())
        self._has_time, self._validate_args = len(pairs) > max(len(own), 2), validate_args
        if len(own) == len(pairs) > 2 and 1 not in (own[-3], pairs[-3]) and own[-3] != pairs[-3]:
            raise ValueError(
                f"LinearChainCRF: the batches of unary {own} and transition {pairs} do not "
                "broadcast; a transition for each step needs one axis more than unary"
            )
        if isinstance(lengths, np.ndarray) and chainer.backend.get_array_module(unary) is not np:
            lengths = lengths.tolist()  # plain numbers follow the scores onto their device
        super().__init__(given if lengths is None else given | {"lengths": lengths}, validate_args)

    def _event_ndims(self) -> dict[str, int]:
        return self._declared_ndims | {"transition": 2 + self._has_time}

    def _check_event_shapes(self) -> None:
        own, pairs = (self._parameters.given[name].shape for name in ("unary", "transition"))
        steps, k = own[-2:]
        if (
            not (steps and k)
            or pairs[-2:] != (k, k)
            or (self._has_time and pairs[-3] not in (1, steps - 1))
        ):
            raise ValueError(
                "LinearChainCRF: for T > 0 steps and K > 0 tags, unary must have shape "
                f"(..., T, K), and transition (..., K, K) or (..., T - 1, K, K), "
                f"not {own} and {pairs}"
            )

    def _validate(self) -> None:
        arrays = {name: x.array for name, x in self._parameters.variables().items()}
        (steps,), allowed = self.event_shape, dict(self.arg_constraints)
        allowed["lengths"] = constraints.Interval(0, steps, integer=True)
        for name in reversed(arrays):
            if allowed[name].holds_everywhere(array := arrays[name]):
                continue
            is_timed = name == "unary" or (
                array.ndim > 2 and self._has_time and array.shape[-3] > 1
            )
            if name != "lengths" and "lengths" in arrays and is_timed:
                with quietly_on(array) as xp:
                    inside = (xp.arange(steps) < arrays["lengths"][..., None])[..., None]
                    array = xp.where(
                        inside if name == "unary" else inside[..., 1:, :, None], array, 0
                    )
            if not allowed[name].holds_everywhere(array):
                raise ValueError(
                    f"LinearChainCRF: {describe_violation(name, array, allowed[name])}"
                )

    @property
    def event_shape(self) -> Shape:
        return self._parameters.given["unary"].shape[-2:-1]

    @property
    def domain(self) -> constraints.Constraint:
        return _Tags(self.unary.shape[-1], self.lengths.array if self._is_padded else None)

    @property
    def _is_padded(self) -> bool:
        return "lengths" in self._parameters.given

    def _chain(self, *, padded: bool = False) -> Chain:
        transition = self.transition if self._has_time else self.transition[..., None, :, :]
        return Chain(
            self.unary, transition, self.lengths.array if padded or self._is_padded else None
        )

    def _faults(self, total: Variable, method: str | None, ndim: int = 0) -> Any:
        """NaN for bad members and, for a ``method`` that needs a path, for those with none."""
        with quietly_on(total.array) as xp:
            is_empty, is_bad = xp.asarray(total.array == -INF), ~(total.array < INF)
            if self._is_padded:
                n = self.lengths.array
                is_bad = is_bad | ~((n >= 0) & (n <= self.event_shape[0]) & (xp.floor(n) == n))
            faults = xp.where(is_bad | is_empty if method else is_bad, NAN, 0.0)
        checks = method and _arrays.should_validate(self._validate_args, xp is np)
        if checks and (index := _arrays.first_index(is_empty)) is not None:
            place = f" at batch index {index}" if index else ""
            raise ValueError(f"LinearChainCRF.{method}: the scores forbid every path{place}")
        return faults[(..., *[None] * ndim)]

    def _result(self, value: Variable, faults: Any, ndim: int = 0) -> Variable:
        return self._to_batch(rounded(plus(value, faults), self._parameters.dtype), ndim)

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        chain = d._chain()
        total = chain.log_total()
        value = node_for(_log_prob).over([chain.score(x.array), total])
        return d._result(node_for(_at_most_zero).over([value]), d._faults(total, "log_prob"))

    @property
    def log_partition(self) -> Variable:
        r""":math:`\log Z`, which is ``-inf`` if every path is forbidden."""
        chain = self._chain()
        total = chain.log_total()
        return self._result(plus(total, chain.shift()), self._faults(total, None))

    @property
    def marginals(self) -> Variable:
        """The probability of each tag at each step, (..., T, K). It is 0 in the padding."""
        chain = self._chain()
        total, log_p = chain.log_marginals()
        return self._result(safe_exp(log_p[..., : chain.k]), self._faults(total, "marginals", 2), 2)

    @property
    def pairwise_marginals(self) -> Variable:
        """The probability of tag i at step t and tag j after it, (..., T - 1, K, K)."""
        chain = self._chain()
        total, log_p = chain.log_marginals()
        pairs = plus(log_p[..., :-1, :, None], chain.log_conditionals())[..., : chain.k, : chain.k]
        return self._result(safe_exp(pairs), self._faults(total, "pairwise_marginals", 3), 3)

    def _as_path(self, path: Any, chain: Chain, faults: Any, shape: Shape) -> Variable:
        with quietly_on(path) as xp:
            path = xp.where(chain.inside & (faults == 0), path, -1)
            path = xp.broadcast_to(path, shape + self.event_shape).copy()
        return Variable(path, requires_grad=False)

    @property
    def mode(self) -> Variable:
        """The best path. Ties go to the lower tag."""
        with chainer.no_backprop_mode():
            chain = self._chain()
            faults = self._faults(chain.log_total(), "mode", 1)
            path = hmm.best_path(*chain.inputs, as_dtype(chain.lengths, np.int64))
        return self._as_path(path, chain, faults, self._batch_shape)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        with chainer.no_backprop_mode():
            chain = self._chain()
            total, logit = chain.filtered()
        faults = self._faults(total, "sample", 1)
        path = hmm.draw_path(
            logit.array, chain.moves.array, noise.uniform(shape + self.event_shape)
        )
        return self._as_path(path, chain, faults, shape)

    def _as_markov(self, method: str, *, padded: bool = False) -> tuple[Variable, Variable, Any]:
        """The log-probabilities of each state, and of each given the last, and the faults."""
        chain = self._chain(padded=padded)
        total, log_p = chain.log_marginals()
        return log_p, chain.log_conditionals(), self._faults(total, method)

    @property
    def entropy(self) -> Variable:
        log_p, steps, faults = self._as_markov("entropy")
        return self._result(_expectation(_surprise, log_p, [log_p], [steps]), faults)


def _expectation(
    term: Any, log_p: Variable, firsts: list[Variable], steps: list[Variable]
) -> Variable:
    """Adds ``term`` over the first state, and over each later one given the state before it."""
    with quietly_on(log_p.array) as xp:
        certain = Variable(xp.zeros(()), requires_grad=False)
    first = node_for(term).over([certain, *(x[..., 0, :] for x in firsts)], summed_axes=1)
    return plus(first, node_for(term).over([log_p[..., :-1, :, None], *steps], summed_axes=3))


class _Tags(constraints.Constraint):
    """Sequences of tags, with anything after their lengths."""

    event_ndim, discrete = 1, True

    def __init__(self, k: int, lengths: Any) -> None:
        self.tags, self.lengths = constraints.Interval(0, k - 1, integer=True), lengths

    def holds(self, x: Any) -> Any:
        if self.lengths is None:
            return self.tags.holds(x).all(axis=-1)
        with quietly_on(x) as xp:
            lengths = _arrays.device_of(x).send(self.lengths)
            return (self.tags.holds(x) | (xp.arange(x.shape[-1]) >= lengths[..., None])).all(
                axis=-1
            )

    def __repr__(self) -> str:
        return f"sequences of {self.tags}"


@register_kl(LinearChainCRF, LinearChainCRF)
def _kl_crf_crf(p: LinearChainCRF, q: LinearChainCRF) -> Variable:
    p, q = p._matched_to(q), q._matched_to(p)
    shape = check_comparable(p, q)
    if p.unary.shape[-1] != q.unary.shape[-1]:
        raise ValueError(
            f"kl_divergence: p has {p.unary.shape[-1]} tags but q has {q.unary.shape[-1]}"
        )
    padded = p._is_padded or q._is_padded
    mine, theirs = (d._as_markov("kl_divergence", padded=padded) for d in (p, q))
    value = _expectation(_excess, mine[0], [mine[0], theirs[0]], [mine[1], theirs[1]])
    value = -node_for(_at_most_zero).over([-plus(plus(value, mine[2]), theirs[2])])
    return as_dtype(value, p._parameters.dtype, shape)
