"""A stack of transforms over a base distribution, as one Link."""

from __future__ import annotations

import numbers
from typing import Any

import chainer
import numpy as np

from chainprob import distributions as D
from chainprob.links._nested_chain import contents
from chainprob.links._network import check_size
from chainprob.links._trainable import Trainable


class Flow(Trainable):
    """A normalising flow. Calling it returns a ``TransformedDistribution``.

    Call it with a context if a layer has a ``context_size``, or the base is a head.

    Args:
        base: A distribution, a :class:`Trainable`, or an int for that many standard normals.
        transforms: Flow layers and other Transforms, in the order that a sample passes through
            them. Lists may be nested.

    >>> L = chainprob.links
    >>> flow = L.Flow(2, [L.SplineCoupling(2, flip=bool(i % 2)) for i in range(4)])
    >>> print(f"{flow().log_prob([0, 0]).item():.4f}")
    -1.8379
    """

    _title = "Flow"

    def __init__(self, base: Any, transforms: Any) -> None:
        if not isinstance(transforms, list | tuple | chainer.ChainList):
            transforms = [transforms]
        if isinstance(base, numbers.Integral):
            base = _standard_normal(check_size("Flow", "base", base, 1), transforms)
        super().__init__(D.TransformedDistribution, base, transforms)


def _standard_normal(dim: int, transforms: Any) -> D.Independent:
    dtypes = (
        parameter.dtype
        for _, item in contents(transforms)
        for parameter in (item.params(False) if isinstance(item, chainer.Link) else [item])
        if isinstance(parameter, chainer.Parameter)
    )
    return D.Independent(D.Normal(np.zeros(dim, next(dtypes, chainer.get_dtype())), 1), 1)
