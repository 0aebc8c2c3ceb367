"""The support that a distribution from anywhere is known to have."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from chainprob import constraints
from chainprob._batch_view import BatchView
from chainprob._distribution import Distribution
from chainprob.constraints import Constraint, Interval
from chainprob.kernels import INF
from chainprob.transforms import _supports

integers = Interval(-INF, INF, "neither", integer=True)

_CHAINER_SUPPORTS = {
    "Bernoulli": lambda d: constraints.binary,
    "Beta": lambda d: _supports.open_unit_interval,
    "Categorical": lambda d: Interval(0, d.p.shape[-1] - 1, integer=True),
    "Dirichlet": lambda d: constraints.simplex,
    "Exponential": lambda d: constraints.nonnegative,
    "Geometric": lambda d: Interval(1, INF, "left", integer=True),
    "OneHotCategorical": lambda d: constraints.binary,
    "Pareto": lambda d: Interval(d.scale, INF, "left"),
    "Poisson": lambda d: constraints.count,
    "Uniform": lambda d: Interval(d.low, d.high),
    **dict.fromkeys(["Chisquare", "Gamma", "LogNormal"], lambda d: constraints.positive),
    **dict.fromkeys(
        ["Cauchy", "Gumbel", "Laplace", "MultivariateNormal", "Normal"], lambda d: constraints.real
    ),
}


def innermost(d: Any) -> Any:
    """The distribution inside any number of Independent ones, Chainer's or the library's."""
    while hasattr(d, "reinterpreted_batch_ndims"):
        d = d.distribution
    return d


def declared_support(d: Any) -> Constraint | None:
    """The support of each element, or of each event if it is not an interval; None if unstated."""
    d = innermost(d)
    if getattr(d, "is_circular", False):  # it scores every turn, but draws from one
        return Interval(-math.pi, math.pi)
    if isinstance(d, BatchView):
        support = declared_support(d.base)
        # A view leaves bounds that are arrays in the layout of the whole batch.
        if isinstance(support, Interval) and (np.ndim(support.low) or np.ndim(support.high)):
            return integers if support.discrete else None
        return support
    if getattr(type(d), "domain", Distribution.domain) is not Distribution.domain:
        return _supports.of_elements(d.domain)
    for cls in type(d).__mro__:
        if cls.__module__.startswith("chainer.") and cls.__name__ in _CHAINER_SUPPORTS:
            return _CHAINER_SUPPORTS[cls.__name__](d)
    return None
