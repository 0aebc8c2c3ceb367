"""Reduces a nested value to one number that depends on every element and its place."""

from __future__ import annotations

from typing import Any

import chainer
import chainer.functions as F
import numpy

from chainprob._flatten import flatten


def to_scalar(x: Any) -> Any:
    """Returns ``sum(w * (v + tanh(v) / 2))`` over the flattened value ``v`` of `x`.

    The weights ``w`` are fixed, distinct and between 0.5 and 1.5, so swapping two elements changes
    the result. The slope stays between ``w`` and ``1.5 * w``, so no element is too large to count.
    Infinite elements count as the constant 0, since they would hide the rest. NaN gives NaN.

    Returns:
        A 0-d float64 Variable if `x` holds a Variable or a Link, else a 0-d float64 array.
    """
    vector, _ = flatten(x)
    v = chainer.as_variable(vector)
    with chainer.using_device(v.device):
        v = F.cast(v, numpy.float64)
        v = F.where(v.xp.isinf(v.array), v.xp.zeros_like(v.array), v)
        weights = v.device.send(numpy.random.default_rng(0).uniform(0.5, 1.5, v.size))
        total = F.sum((v + F.tanh(v) / 2) * weights)
    return total if isinstance(vector, chainer.Variable) else total.array
