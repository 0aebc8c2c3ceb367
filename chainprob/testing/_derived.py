"""Checks of the methods that the base class derives, and that a class may write for itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob._distribution import Distribution, median_of

Smoothness = Callable[[Callable[[Any], Variable], str], bool]
"""Whether a reading of the distribution is smooth in the leaf of that name."""


def _host(value: Any) -> np.ndarray:
    return np.asarray(cuda.to_cpu(chainer.as_array(value)), np.float64)


def check_derived(dist: Any, leaves: dict[str, Variable], x: Any, is_smooth: Smoothness) -> None:
    """``dist`` is built on ``leaves``, and ``x`` holds its draws along the first axis."""
    if not isinstance(dist, Distribution):
        return
    _check_detach(dist, x[:2])
    try:
        if not dist.is_circular:
            _check_median(dist, _host(x))
        if not dist.event_shape and type(dist).crps is not Distribution.crps:
            _check_crps(dist, leaves, x[:2] + 0.125, is_smooth)
    except NotImplementedError:
        pass


def _check_detach(dist: Distribution, x: Any) -> None:
    with chainer.force_backprop_mode():
        score = Distribution.detach(dist).log_prob(Variable(x, requires_grad=False))
    if not np.allclose(_host(score), _host(dist.log_prob(x)), 1e-9, 1e-12):
        raise AssertionError("its detached copy has another log_prob")


def _check_median(dist: Distribution, draws: np.ndarray) -> None:
    median, allowed = _host(median_of(dist)), 3 / len(draws) ** 0.5
    slack = 1e-12 * abs(median)
    for side, share in ("below", draws < median - slack), ("above", draws > median + slack):
        if (most := share.mean(axis=0).max(initial=0)) > 0.5 + allowed:
            raise AssertionError(f"a share of {most:.3g} of the samples lies {side} its median")


def _check_crps(
    dist: Distribution, leaves: dict[str, Variable], x: Any, is_smooth: Smoothness
) -> None:
    """A subclass may mean something else by the name, which shows in its arguments or shape."""
    method = dist.crps
    if not inspect.ismethod(method):
        return
    try:
        inspect.signature(getattr(method.__func__, "function", method.__func__)).bind(dist, x)
    except TypeError:
        return
    with chainer.force_backprop_mode():
        own, integral = method(x), Distribution.crps(dist, x)
        if not isinstance(own, Variable) or own.shape != integral.shape:
            return
        found = [[y, *chainer.grad([F.sum(y)], list(leaves.values()))] for y in (own, integral)]
    names = ["crps", *(f"gradient of crps by {name}" for name in leaves)]
    for name, leaf, *pair in zip(names, [None, *leaves], *found, strict=True):
        stated, expected = (0 if value is None else _host(value) for value in pair)
        size = np.max(abs(np.nan_to_num(_host(integral), posinf=0)), initial=0)
        agree = np.all(np.isclose(stated, expected, 1e-3, 1e-4 * size) | np.isnan(expected))
        # Where atoms coincide there is a kink, and each side may take its own slope.
        if not agree and (leaf is None or is_smooth(lambda d: d.crps(x), leaf)):
            raise AssertionError(f"the {name} is {stated}, but its cdf gives {expected}")
