"""Asking a distribution about Points. Each function gives None where it has no exact answer.

A class of the library answers with a private method of the same name, which may give None too.
"""

from __future__ import annotations

import functools
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob._cache import reachable
from chainprob.functions import node_for, subtract
from chainprob.kernels import Shape
from chainprob.transforms._points import Point

_DEFINING = (
    *("sample", "sample_n", "log_prob", "icdf", "domain"),
    *("cdf", "log_cdf", "survival_function", "log_survival_function"),
)


@functools.lru_cache(maxsize=1024)
def _is_unchanged(cls: Any) -> bool:
    """Whether the library wrote every method that says what the distribution is."""
    mine = [base for base in cls.__mro__ if not base.__module__.startswith("chainprob.")]
    return any(base.__module__.startswith("chainprob.distributions.") for base in cls.__mro__) and (
        not any(
            name in vars(base)
            for base in mine
            if base is not chainer.Distribution
            for name in _DEFINING
        )
    )


def _ask(d: Any, name: str, *args: Any) -> Any:
    method = getattr(d, name, None) if _is_unchanged(d.__class__) else None
    return None if method is None else method(*args)


def exact_log_prob_at(d: Any, point: Point) -> Variable | None:
    """The density of the point's free coordinate."""
    return _ask(d, "_log_prob_at", point)


def log_prob_at(d: Any, x: Variable | Point) -> Variable:
    """The same from any distribution, with NaN where the rounded value is not good enough."""
    if not isinstance(x, Point):
        return d.log_prob(x)
    if (exact := exact_log_prob_at(d, x)) is not None:
        return exact
    shape = np.broadcast_shapes(x.shape, d.batch_shape + d.event_shape)

    def log_prob(value: Variable) -> Variable:
        value = value if value.shape == shape else F.broadcast_to(value, shape)
        return chainer.as_variable(d.log_prob(value))

    return x.log_prob_by(log_prob, len(d.event_shape))


def has_exact_tails(d: Any) -> bool:
    """Whether each tail keeps its digits. Others often find the upper one as ``1 - cdf``."""
    parts = (part for _, part in reachable(d) if isinstance(part, chainer.Distribution))
    return all(_is_unchanged(part.__class__) for part in parts)


def logit_cdf_at(d: Any, x: Variable | Point) -> Variable | None:
    """``log_cdf - log_survival_function``, which gives both tails."""
    exact = _ask(d, "_logit_cdf_at", x)
    if exact is not None or isinstance(x, Point) or not has_exact_tails(d):
        return exact
    return node_for(subtract).over([d.log_cdf(x), d.log_survival_function(x)])


def quantile_at(d: Any, logit: Variable) -> Variable | Point | None:
    """The inverse of :func:`logit_cdf_at`."""
    return _ask(d, "_quantile_at", logit)


def draw_point(d: Any, sample_shape: Shape, rng: Any) -> Point | None:
    """A draw, before it is rounded."""
    return _ask(d, "_draw_point", sample_shape, rng)
