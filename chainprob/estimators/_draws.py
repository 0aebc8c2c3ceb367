"""Draws that carry the whole gradient, or else none of it."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import chainer
from chainer import Variable

from chainprob import distributions as D
from chainprob._arrays import type_name
from chainprob._distribution import Distribution, draw
from chainprob.estimators._pathwise import carries_whole_gradient, moving_edge
from chainprob.kernels import Shape


class Draws(NamedTuple):
    x: Variable
    log_q: Variable
    by_score: bool


def require_distribution(owner: str, name: str, value: Any) -> None:
    if not isinstance(value, chainer.Distribution):
        hint = ": call the Link to get one" if isinstance(value, chainer.Link) else ""
        raise TypeError(
            f"{owner}: {name} must be a distribution, not {type_name(type(value))}{hint}"
        )


def draw_for_gradient(
    owner: str,
    q: Any,
    count: int,
    rng: Any,
    gradient: str,
    padding: Shape = (),
    scored: bool = True,
) -> Draws:
    require_distribution(owner, "q", q)
    if not isinstance(count, numbers.Integral):
        raise TypeError(f"{owner}: num_samples must be an int, not {count!r}")
    if count < 1:
        raise ValueError(f"{owner}: num_samples must be at least 1, not {count}")
    if gradient not in ("auto", "pathwise", "score"):
        raise ValueError(
            f"{owner}: gradient must be 'auto', 'pathwise' or 'score', not {gradient!r}"
        )
    shape, name = (int(count), *padding), type(q).__name__
    if gradient == "pathwise" and chainer.config.enable_backprop:
        q = D.with_implicit_draws(q, scored)
    if isinstance(q, Distribution):
        x, log_q = q.sample_and_log_prob(shape, rng)
    else:
        x = draw(q, shape, rng)
        log_q = chainer.as_variable(q.log_prob(x))
    if not (chainer.config.enable_backprop and (x.requires_grad or log_q.requires_grad)):
        return Draws(x, log_q, False)
    if gradient != "score" and carries_whole_gradient(q, x, scored):
        return Draws(x, log_q, False)
    if gradient == "pathwise":
        raise NotImplementedError(
            f"{owner}: {name} has no unbiased pathwise gradient; use gradient='score'"
        )
    if edge := moving_edge(q):
        raise NotImplementedError(
            f"{owner}: {name} needs the score function here, which is biased because {edge} asks "
            "for a gradient and may move an edge of the support; hold it fixed"
        )
    if x.requires_grad:
        x = Variable(x.array, requires_grad=False)
        log_q = chainer.as_variable(q.log_prob(x))
    return Draws(x, log_q, True)
