"""The hidden Markov model."""

from __future__ import annotations

import math
from typing import Any, ClassVar, NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, quietly_on
from chainprob._batch_view import indexable
from chainprob._chainer_internals import new_variable
from chainprob._distribution import Distribution, draw
from chainprob._random import Noise
from chainprob.distributions._bases.observations import Observations
from chainprob.distributions._bases.sequence import Axes, SequenceModel
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.distributions._foreign import adopted
from chainprob.distributions.categorical import Categorical
from chainprob.distributions.independent import Independent
from chainprob.functions import (
    as_dtype,
    at_step,
    hmm,
    kept_where,
    log_softmax,
    node_for,
    plus,
    sum_last,
)
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Shape, formula, ops
from chainprob.transforms import Point, draw_point, exact_log_prob_at


class BestPath(NamedTuple):
    """The result of :meth:`HiddenMarkovModel.viterbi`."""

    states: Variable
    """The likeliest state sequence, in int64, with -1 after each sequence's length."""
    log_prob: Variable
    """The joint log-probability of those states and the data."""


@formula
def _state_average(log_p: Expr, value: Expr) -> Expr:
    return ops.where(log_p == -INF, 0, ops.exp(log_p) * value)


@formula
def _state_spread(variance: Expr, mean: Expr, centre: Expr) -> Expr:
    return variance + (mean - centre) ** 2


class HiddenMarkovModel(SequenceModel):
    r"""Sequences emitted by a Markov chain over :math:`K` hidden states.

    .. math:: p(x) = \sum_z \pi_{z_0} \prod_{t=1}^{T-1} A_{z_{t-1} z_t}
        \prod_{t=0}^{T-1} p(x_t \mid z_t)

    Data have shape ``(..., T) + emission.event_shape``. Every method that takes data also takes
    ``lengths`` (...), the number of steps before each sequence's padding, and ``mask`` (..., T),
    which is false at missing steps. Whatever those steps hold is ignored, NaN included. If the
    emission is ``Independent`` over its entries, ``observed`` marks them one by one.

    Args:
        initial_logit: Shape (..., K). A logit of ``-inf`` forbids a state.
        transition_logit: ``[..., i, j]`` leads from state i to j, and is normalised over j. Its
            shape is (K, K), (..., 1, K, K), or (..., T - 1, K, K) to vary in time.
        emission: Any distribution of batch shape (K,), (..., 1, K), or (..., T, K) to vary in time.
        num_steps: T. Samples and moments need it, unless a parameter varies in time.
        validate_args: With False, bad logits and impossible evidence give NaN, not an error.

    >>> coin = D.Categorical([[0.875, 0.125], [0.25, 0.75]])
    >>> hmm = D.HiddenMarkovModel([0, -np.inf], [[0, 0], [-np.inf, 0]], coin)
    >>> print(f"{hmm.log_prob([0, 1, 1, 0]).item():.4f}")
    -2.6799
    >>> hmm.viterbi([0, 1, 1, 0]).states.array
    array([0, 1, 1, 1])
    """

    initial_logit = parameter(constraints.logits, "The logits of the first state.")
    transition_logit = parameter(constraints.logits, "The logits of the next state, by row.")

    has_rsample = False
    _axes: ClassVar = {
        "initial_logit": Axes(1, None),
        "transition_logit": Axes(2, 1),
        "emission": Axes(1, 0),
    }

    def __init__(
        self,
        initial_logit: ArrayLike,
        transition_logit: ArrayLike,
        emission: chainer.Distribution,
        num_steps: int | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        logits = {"initial_logit": initial_logit, "transition_logit": transition_logit}
        super().__init__(logits, {"emission": emission}, num_steps, validate_args)

    def _check_event_shapes(self) -> None:
        start, moves = (value.shape for value in self._parameters.given.values())
        k, emits = start[-1], self.emission.batch_shape
        if not k or moves[-2:] != (k, k) or emits[-1:] != (k,):
            raise ValueError(
                "HiddenMarkovModel: for K > 0 states, initial_logit must have shape (..., K), "
                "transition_logit (..., K, K) and emission batch shape (..., K), "
                f"not {start}, {moves} and {emits}"
            )

    @property
    def emission(self) -> Any:
        """The distribution of an observation, given each state."""
        return self._parts["emission"]

    @property
    def _observation_shape(self) -> Shape:
        return tuple(self.emission.event_shape)

    @property
    def support(self) -> str:
        return self.emission.support

    @property
    def domain(self) -> constraints.Constraint:
        inner = getattr(self.emission, "domain", None)
        if inner is None:
            return constraints.Independent(constraints.real, 1 + len(self._observation_shape))
        return _EmittedByAnyState(inner, len(self._observation_shape))

    def _evidence(self, data: Observations) -> Variable:
        """Each step's log-probability in each state, (..., T, K); 0 where nothing was seen."""
        x, emission, own = data.x, self.emission, self._observation_shape
        if data.observed is not None and own:
            return self._evidence_by_entry(data)
        if data.seen is not None and (chainer.is_debug() or not isinstance(emission, Parametric)):
            x = _with_gaps_filled(x, data.seen, own)
        shape = (*x.shape[: x.ndim - len(own)], 1, *own)
        x = F.reshape(x, shape) if x.requires_grad else new_variable(x.array.reshape(shape), False)
        if not isinstance(emission, Distribution):  # Chainer's neither convert nor all broadcast
            x = as_dtype(x, self._parameters.dtype) if x.dtype.kind == "f" else x
            outer = np.broadcast_shapes(shape[: len(shape) - len(own)], emission.batch_shape)
            x = F.broadcast_to(x, outer + own)
        evidence = as_dtype(emission.log_prob(x), self._parameters.dtype)
        return evidence if data.seen is None else kept_where(evidence, data.seen[..., None])

    def _evidence_by_entry(self, data: Observations) -> Variable:
        entries, ndim = self.emission, len(self._observation_shape)
        while isinstance(entries, Independent):
            entries = entries.distribution
        if entries.event_shape:
            raise ValueError(
                "HiddenMarkovModel: observed needs an emission that is Independent over every "
                f"entry, not {type(entries).__name__}; for whole steps, give mask"
            )
        by_state = (..., None, *[slice(None)] * ndim)
        x = _with_gaps_filled(data.x, data.observed, ())[by_state]
        scores = kept_where(adopted(entries).log_prob(x), data.observed[by_state])
        return sum_last(as_dtype(scores, self._parameters.dtype), ndim)

    def log_prob(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Variable:
        """The log-likelihood of each sequence, summed over every path of states."""
        d, data = self._observe("log_prob", x, lengths, mask, observed)
        inputs = d.initial_logit, d.transition_logit, d._evidence(data)
        return self._to_batch(hmm.HiddenMarkovLogProb().apply(inputs)[0])

    def _log_prob_at(self, point: Point) -> Variable | None:
        lifted = point.with_batch_axis(len(self._observation_shape))
        if (evidence := exact_log_prob_at(self.emission, lifted)) is None:
            return None
        inputs = (
            self.initial_logit,
            self.transition_logit,
            as_dtype(evidence, self._parameters.dtype),
        )
        return self._to_batch(hmm.HiddenMarkovLogProb().apply(inputs)[0])

    def _filtered(self, method: str, evidence: Variable) -> Variable:
        """Float64 logits of each state, given the steps up to it."""
        # In float64, so that a long float16 sequence does not overflow and look impossible.
        total, ahead = hmm.predict(
            self.initial_logit, self.transition_logit, as_dtype(evidence, FLOAT64)
        )
        with quietly_on(total.array) as xp:
            impossible = xp.asarray(total.array == -INF)
            poison = xp.where(impossible, NAN, 0.0)[..., None, None]
        self._require_possible(method, impossible)
        return plus(plus(ahead, evidence), poison)

    def _states(self, logit: Variable, data: Observations) -> Categorical:
        shape = data.batch_shape + logit.shape[-2:]
        logit = as_dtype(log_softmax(logit), self._parameters.dtype, shape)
        return Categorical(logit=logit, validate_args=False)

    def filter(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Categorical:
        """The state at each step given the data up to it, with batch shape (..., T)."""
        d, data = self._observe("filter", x, lengths, mask, observed)
        return d._states(d._filtered("filter", d._evidence(data)), data)

    def smooth(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Categorical:
        """The state at each step given all the data, with batch shape (..., T)."""
        d, data = self._observe("smooth", x, lengths, mask, observed)
        evidence = d._evidence(data)
        past = d._filtered("smooth", evidence)
        future = hmm.look_back(hmm.normalise(d.initial_logit, d.transition_logit)[1], evidence)
        return d._states(plus(past, future), data)

    def viterbi(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> BestPath:
        """The likeliest ``states``, and their joint ``log_prob`` with the data.

        Undefined input, such as NaN data, gives states of -1 and NaN.
        """
        d, data = self._observe("viterbi", x, lengths, mask, observed)
        inputs = *hmm.normalise(d.initial_logit, d.transition_logit), d._evidence(data)
        with chainer.no_backprop_mode():
            logit = d._filtered("viterbi", inputs[2]).array
        path = hmm.best_path(*inputs, data.ends())
        score = hmm.path_score(*inputs, path)
        with quietly_on(path) as xp:
            undefined = xp.isnan(logit).any(axis=(-2, -1))
            path = xp.where(undefined[..., None], -1, path)
            path = xp.broadcast_to(path, (*data.batch_shape, data.steps)).copy()
            score = plus(score, xp.where(undefined, NAN, 0.0))
        score = as_dtype(score, d._parameters.dtype, data.batch_shape)
        return BestPath(Variable(path, requires_grad=False), score)

    def _draw_states(self, logit: Variable, shape: Shape, noise: Noise) -> Any:
        log_moves = hmm.normalise(self.initial_logit, self.transition_logit)[1].array
        path = hmm.draw_path(logit.array, log_moves, noise.uniform((*shape, logit.shape[-2])))
        with quietly_on(path) as xp:
            return xp.where(xp.isnan(logit.array).any(axis=(-2, -1))[..., None], -1, path)

    def sample_posterior(
        self,
        x: ArrayLike,
        sample_shape: int | Shape = (),
        rng: Any = None,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Variable:
        """Draw whole paths of states given the data: int64, ``sample_shape + (..., T)``."""
        d, data = self._observe("sample_posterior", x, lengths, mask, observed)
        shape = _arrays.as_shape(sample_shape, "sample_shape") + data.batch_shape
        with chainer.no_backprop_mode():
            logit = d._filtered("sample_posterior", d._evidence(data))
            path = d._draw_states(logit, shape, Noise(d._parameters.device, rng))
        return Variable(path, requires_grad=False)

    def _start_at(self, data: Observations, step: Any) -> dict[str, Any]:
        logit = at_step(self._filtered("forecast", self._evidence(data)), step, 1)
        return {"initial_logit": as_dtype(log_softmax(logit), self._parameters.dtype)}

    def _prior(self) -> Variable:
        """The float64 log-probability of each state at each step, with nothing observed."""
        start = self.initial_logit
        with quietly_on(start.array) as xp:
            nothing = xp.zeros((self._steps, start.shape[-1]))
        return hmm.predict(start, self.transition_logit, Variable(nothing, requires_grad=False))[1]

    def _flat(self, moment: Variable) -> Variable:
        """A moment of the emission as (..., T or 1, size of an observation, K)."""
        batch, size = tuple(self.emission.batch_shape), math.prod(self._observation_shape)
        moment = as_dtype(moment, FLOAT64, shape=batch + self._observation_shape)
        return F.swapaxes(F.reshape(moment, (*[1] * (len(batch) == 1), *batch, size)), -1, -2)

    def _average(self, log_p: Variable, value: Variable) -> Variable:
        return node_for(_state_average).over([log_p[..., None, :], value], summed_axes=1)

    def _as_moment(self, value: Variable) -> Variable:
        value = F.reshape(value, value.shape[:-2] + self.event_shape)
        return as_dtype(value, self._parameters.dtype, self._batch_shape + self.event_shape)

    @property
    def mean(self) -> Variable:
        d = self._aligned()
        return d._as_moment(d._average(d._prior(), d._flat(d.emission.mean)))

    @property
    def variance(self) -> Variable:
        d = self._aligned()
        log_p, mean = d._prior(), d._flat(d.emission.mean)
        parts = d._flat(d.emission.variance), mean, d._average(log_p, mean)[..., None]
        return d._as_moment(d._average(log_p, node_for(_state_spread).over(parts)))

    def _emitted(self, shape: Shape, rng: Any, sampler: Any) -> tuple[Any, Any]:
        """What ``sampler`` draws in every state, and a function that keeps the draws of a path."""
        d, k = self._aligned(), self.initial_logit.shape[-1]
        with chainer.no_backprop_mode():
            path = d._draw_states(
                d._prior(), shape + self._batch_shape, Noise(d._parameters.device, rng)
            )
            # Drawing from every state, and keeping one, asks nothing of the emission but samples.
            every = indexable(d.emission).expand((*self._batch_shape, self._steps, k))
            draws = sampler(every, shape, rng)

        def on_path(each: Variable) -> Variable:
            own = each.shape[path.ndim + 1 :]
            with quietly_on(path) as xp:
                state = path.reshape(path.size)
                x = each.array.reshape(path.size, k, math.prod(own))[xp.arange(path.size), state]
                undefined = xp.full((), NAN if x.dtype.kind == "f" else -1).astype(x.dtype)
                x = xp.where(state[:, None] < 0, undefined, x)
            return Variable(x.reshape(path.shape + own), requires_grad=False)

        return draws, on_path

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point | None:
        points, on_path = self._emitted(sample_shape, rng, draw_point)
        return points and points.rearranged(on_path)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        """Draw ``n`` sequences. They carry no gradient, because the states are discrete."""
        draws, on_path = self._emitted(_arrays.as_shape(n, "n"), rng, draw)
        return on_path(draws)


class _EmittedByAnyState(constraints.Constraint):
    """Sequences whose every step lies in the support of some state, which may be its own."""

    def __init__(self, base: constraints.Constraint, ndim: int) -> None:
        self.base, self.event_ndim, self.discrete = base, ndim + 1, base.discrete

    def holds(self, x: Any) -> Any:
        per_state = x[(..., None, *[slice(None)] * (self.event_ndim - 1))]
        return self.base.holds(per_state).any(axis=-1).all(axis=-1)

    def retract(self, value: Variable) -> Variable:
        return self.base.retract(value)

    def __repr__(self) -> str:
        return f"sequences of {self.base}"


def _with_gaps_filled(x: Variable, seen: Any, own: Shape) -> Variable:
    """Put a real observation in every gap.

    An emission built from Chainer's functions turns a zero gradient at NaN into NaN, and may refuse
    a label of -1. Debug mode refuses any NaN between nodes.
    """
    outer = np.broadcast_shapes(x.shape[: x.ndim - len(own)], seen.shape)
    if not math.prod(outer):
        return x
    with quietly_on(seen) as xp:
        flat = xp.broadcast_to(x.array, outer + own).reshape(math.prod(outer), *own)
        filler = flat[xp.broadcast_to(seen, outer).ravel().argmax()[None]].reshape(own)
        filler = xp.where(seen.any(), filler, xp.zeros_like(filler))
        keep = seen[(..., *[None] * len(own))]
        if x.dtype.kind != "f":
            return Variable(xp.where(keep, x.array, filler), requires_grad=False)
    return kept_where(x, keep, filler)
