"""The public estimators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import chainer
import chainer.functions as F
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.estimators._draws import Draws, draw_for_gradient, require_distribution
from chainprob.estimators._score import (
    average,
    bound_of_the_others,
    combine,
    constant_beside,
    leave_one_out,
    with_score,
)
from chainprob.functions import add, logsumexp, subtract, sum_last

Gradient: TypeAlias = Literal["auto", "pathwise", "score"]
OfSamples: TypeAlias = Callable[[Variable], ArrayLike]


def expectation(
    f: OfSamples,
    q: chainer.Distribution,
    num_samples: int = 1,
    rng: Any = None,
    *,
    gradient: Gradient = "auto",
) -> Variable:
    r"""Estimate :math:`E_q[f(x)]`.

    Args:
        f: Takes all the samples at once, stacked along the first axis, and keeps that axis. An axis
            of ``q``'s batch that it also keeps must hold separate problems: entry ``[k, b]`` may
            depend on sample ``[k, b]`` alone.
        q: The distribution to sample from.
        num_samples: How many draws to average. The score function has a baseline from 2 on.
        rng: A NumPy or CuPy ``Generator``.
        gradient: ``"pathwise"`` differentiates through the samples, ``"score"`` uses the score
            function, and ``"auto"`` takes the first wherever ``q`` allows it. Choose ``"score"``
            if ``f`` jumps or is not made of Chainer functions.

    >>> logit = chainer.Parameter(np.array(0.0))
    >>> rng = np.random.default_rng(0)
    >>> mean = chainprob.estimators.expectation(lambda x: x, D.Bernoulli(logit=logit), 10000, rng)
    >>> mean.backward()
    >>> print(f"{mean.item():.1f} {logit.grad:.2f}")
    0.5 0.25
    """
    owner = "expectation"
    x, log_q, by_score = draw_for_gradient(owner, q, num_samples, rng, gradient, scored=False)
    value = _evaluate(owner, "f", f, x, log_q)
    log_q = _aligned(owner, "f's result", value, log_q)
    if by_score:
        value = with_score(value, leave_one_out(value.array), log_q)
    return average(value, log_q.dtype)


def score_function_surrogate(
    value: ArrayLike, log_prob: Variable, baseline: ArrayLike = "leave_one_out"
) -> Variable:
    r"""The mean of ``value`` over the first axis, with the gradient of its expectation.

    That gradient is the mean of :math:`\nabla f_k + (f_k - b_k) \nabla \log q(x_k)`. Derivatives of
    higher order are unbiased too.

    Args:
        value: :math:`f_k` for independent draws, along the first axis. It need not be
            differentiable.
        log_prob: :math:`\log q(x_k)`, at samples that carry no gradient. Axes beyond those of
            ``value`` are summed, as the steps of an episode would be.
        baseline: ``"leave_one_out"`` for the mean of the other draws, None, or numbers that
            broadcast to ``value`` and do not depend on their own draw. It gets no gradient.

    >>> logit = chainer.Parameter(np.zeros(3))
    >>> policy = D.Categorical(logit=logit)
    >>> action = policy.sample(10000, np.random.default_rng(0))
    >>> reward = np.array([0, 0, 9])[action.array]
    >>> chainprob.estimators.score_function_surrogate(reward, policy.log_prob(action)).backward()
    >>> logit.grad.round()
    array([-1., -1.,  2.])
    """
    owner = "score_function_surrogate"
    if not isinstance(log_prob, Variable) or log_prob.dtype.kind != "f":
        raise TypeError(
            f"{owner}: log_prob must be a float Variable, as a distribution's log_prob returns"
        )
    value = _matched_to(owner, "value", value, log_prob)
    if not (value.ndim and log_prob.ndim and len(value)):
        raise ValueError(
            f"{owner}: the first axis must hold the draws, but value has shape {value.shape} "
            f"and log_prob {log_prob.shape}"
        )
    log_prob = _aligned(owner, "value", value, log_prob)
    if isinstance(baseline, str):
        if baseline != "leave_one_out":
            raise ValueError(
                f"{owner}: baseline must be 'leave_one_out', None or numbers, not {baseline!r}"
            )
        if len(value) < 2:
            raise ValueError(
                f"{owner}: a leave-one-out baseline needs at least 2 draws, but value has shape "
                f"{value.shape}; draw more, or pass baseline=None"
            )
        level = leave_one_out(value.array)
    else:
        level = _matched_to(owner, "baseline", 0 if baseline is None else baseline, log_prob).array
        shapes = {"value": value.shape, "baseline": level.shape}
        if _arrays.broadcast_shape(owner, shapes) != value.shape:
            raise ValueError(f"{owner}: baseline {level.shape} is larger than value {value.shape}")
    return average(with_score(value, level, log_prob), log_prob.dtype)


def elbo(
    log_joint: OfSamples,
    q: chainer.Distribution,
    num_samples: int = 1,
    rng: Any = None,
    *,
    gradient: Gradient = "auto",
) -> Variable:
    r"""Estimate the evidence lower bound :math:`E_q[\log p(x, z) - \log q(z)]`.

    Args:
        log_joint: Takes the stacked samples of :math:`z`, and returns :math:`\log p(x, z)` with
            shape ``(num_samples,) + q.batch_shape``. If it sums trailing axes of that batch away,
            :math:`\log q` is summed over them too.
        q: The approximate posterior. The other arguments are those of :func:`expectation`.

    With the exact posterior, every draw gives the evidence:

    >>> def log_joint(z):
    ...     return D.Normal(0, 1).log_prob(z) + D.Normal(z, 1).log_prob(2)
    >>> print(f"{chainprob.estimators.elbo(log_joint, D.Normal(1, 0.5**0.5)).item():.4f}")
    -2.2655
    """
    draws = draw_for_gradient("elbo", q, num_samples, rng, gradient)
    return _mean_log_weight(*_log_weights("elbo", "log_joint", log_joint, draws), draws.by_score)


def importance_weighted_bound(
    log_joint: OfSamples,
    q: chainer.Distribution,
    num_samples: int,
    rng: Any = None,
    *,
    gradient: Gradient = "auto",
) -> Variable:
    r"""Estimate :math:`E \log \frac{1}{K} \sum_k p(x, z_k) / q(z_k)`, for K = ``num_samples``.

    It is the ELBO at K = 1, and rises to :math:`\log p(x)` as K grows. The arguments are those of
    :func:`elbo`. Under the score function, each draw's baseline is the bound from the other draws.

    >>> def log_joint(z):
    ...     return D.Normal(0, 1).log_prob(z) + D.Normal(z, 1).log_prob(2)
    >>> rng = np.random.default_rng(0)
    >>> bound = chainprob.estimators.importance_weighted_bound(log_joint, D.Normal(0, 1), 9999, rng)
    >>> print(f"{bound.item():.1f}")
    -2.3
    """
    owner = "importance_weighted_bound"
    draws = draw_for_gradient(owner, q, num_samples, rng, gradient)
    log_weight, log_q = _log_weights(owner, "log_joint", log_joint, draws)
    bound = logsumexp(log_weight, axis=0) - math.log(num_samples)
    if not draws.by_score:
        return bound
    # Every draw moves the bound, so the score is that of them all. Each has a baseline of its own.
    nothing = constant_beside(0, bound)
    scored = with_score(bound, nothing, sum_last(F.moveaxis(log_q, 0, -1), 1))
    control = with_score(nothing, bound_of_the_others(log_weight.array), log_q)
    return combine(scored, sum_last(F.moveaxis(control, 0, -1), 1), add)


def monte_carlo_kl(
    p: chainer.Distribution,
    q: chainer.Distribution,
    num_samples: int = 1,
    rng: Any = None,
    *,
    gradient: Gradient = "auto",
) -> Variable:
    r"""Estimate :math:`E_p[\log p(x) - \log q(x)]`, over the broadcast batch, from draws of ``p``.

    The other arguments are those of :func:`expectation`.

    >>> p, q = D.Gumbel(0, 1), D.StudentT(3)
    >>> kl = chainprob.estimators.monte_carlo_kl(p, q, 100000, np.random.default_rng(0))
    >>> print(f"{kl.item():.2f}")
    0.13
    """
    owner = "monte_carlo_kl"
    require_distribution(owner, "p", p)
    require_distribution(owner, "q", q)
    if p.event_shape != q.event_shape:
        raise ValueError(f"{owner}: p has event shape {p.event_shape} but q has {q.event_shape}")
    batch = _arrays.broadcast_shape(owner, {"p's batch": p.batch_shape, "q's batch": q.batch_shape})
    if hasattr(p, "_matched_to") and hasattr(q, "_matched_to"):
        p, q = p._matched_to(q), q._matched_to(p)
    padding = (1,) * (len(batch) - len(p.batch_shape))
    x, log_p, by_score = draw_for_gradient(owner, p, num_samples, rng, gradient, padding)
    log_ratio = combine(_matched_to(owner, "q.log_prob", q.log_prob(x), log_p), log_p, subtract)
    return -_mean_log_weight(log_ratio, log_p, by_score)


def monte_carlo_entropy(
    q: chainer.Distribution, num_samples: int = 1, rng: Any = None, *, gradient: Gradient = "auto"
) -> Variable:
    r"""Estimate :math:`-E_q[\log q(x)]`. The arguments are those of :func:`expectation`.

    >>> rng = np.random.default_rng(0)
    >>> print(f"{chainprob.estimators.monte_carlo_entropy(D.Normal(0, 1), 9999, rng).item():.1f}")
    1.4
    """
    _, log_q, by_score = draw_for_gradient("monte_carlo_entropy", q, num_samples, rng, gradient)
    return _mean_log_weight(-log_q, log_q, by_score)


def _evaluate(owner: str, name: str, f: OfSamples, x: Variable, log_q: Variable) -> Variable:
    if not callable(f):
        hint = ", such as its log_prob" if isinstance(f, chainer.Distribution) else ""
        raise TypeError(
            f"{owner}: {name} must be a function of the samples{hint}, not {type(f).__name__}"
        )
    return _matched_to(owner, f"{name}'s result", f(x), log_q)


def _matched_to(owner: str, name: str, value: ArrayLike, log_q: Variable) -> Variable:
    """``value`` as floats on the device of ``log_q``."""
    given = _arrays.read(value, f"{owner}: {name}")
    device = _arrays.common_device(owner, {"log_prob": log_q, name: given})
    return _arrays.as_float(given, log_q.dtype, device)


def _aligned(owner: str, name: str, value: Variable, log_q: Variable) -> Variable:
    """For each entry of ``value``, the log-probability of everything that it depends on."""
    shared = min(value.ndim, log_q.ndim)
    if not shared or value.shape[:shared] != log_q.shape[:shared]:
        raise ValueError(
            f"{owner}: {name} has shape {value.shape} and the log-probabilities {log_q.shape}; "
            "one must begin with the other, and both with the axis of draws"
        )
    if value.ndim > shared:
        return F.reshape(log_q, log_q.shape + (1,) * (value.ndim - shared))
    return sum_last(log_q, log_q.ndim - shared)


def _log_weights(owner: str, name: str, f: OfSamples, draws: Draws) -> tuple[Variable, Variable]:
    log_p = _evaluate(owner, name, f, draws.x, draws.log_q)
    if log_p.ndim > draws.log_q.ndim:
        raise ValueError(
            f"{owner}: {name}'s result has shape {log_p.shape} but q's log-probabilities have "
            f"{draws.log_q.shape}; sum the terms that share a draw"
        )
    log_q = _aligned(owner, f"{name}'s result", log_p, draws.log_q)
    return combine(log_p, log_q, subtract), log_q


def _mean_log_weight(log_weight: Variable, log_q: Variable, by_score: bool) -> Variable:
    if by_score:
        # The weight's own -log q has a gradient of mean 0. Lowering the baseline by 1 cancels it,
        # so that no noise is left when q is exact.
        with cuda.get_device_from_array(log_q.array):
            baseline = leave_one_out(log_weight.array) - 1
        log_weight = with_score(log_weight, baseline, log_q)
    return average(log_weight, log_q.dtype)
