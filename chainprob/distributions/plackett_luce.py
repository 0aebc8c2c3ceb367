"""The Plackett-Luce distribution."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, quietly_on, surely
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import (
    CheckedParameters,
    Multivariate,
    real_vector,
)
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._ranks import order_by, reordered
from chainprob.functions import algebra as la
from chainprob.functions import as_dtype, scan
from chainprob.kernels import FLOAT64, Expr, Shape, cast, formula, ops
from chainprob.kernels.recursions import recursion, table, where

_HEAD, _TAIL = slice(None, -1), slice(1, None)


@recursion
def _later_peaks(s: Any, scores: Any, peaks: Any) -> None:
    last = scores.shape[1] - 1
    peaks[s, last] = scores[s, last]
    for i in range(last - 1, -1, -1):
        peaks[s, i] = where(scores[s, i] > peaks[s, i + 1], scores[s, i], peaks[s, i + 1])


@formula
def _odds(logit: Expr, peak: Expr) -> Expr:
    return ops.exp(logit - peak)


@formula
def _log_first_choice(logit: Expr, rest: Expr, peak: Expr) -> Expr:
    return -ops.softplus(ops.log(rest) + (peak - logit))


@formula
def _gumbel(uniform: Expr) -> Expr:
    return -ops.log(-ops.log(uniform))


def _log_prob_in_order(scores: Variable) -> Variable:
    """Each sum over the items that remain is kept relative to the best of them."""
    size, count = scores.shape[-1], math.prod(scores.shape[:-1])
    with quietly_on(scores.array) as xp:
        peaks = xp.empty((count, size))
        _later_peaks(count, size, table(scores.array, 1), peaks)
        peaks = peaks.reshape(scores.shape)
        decay = la.each(_odds, peaks[..., _TAIL], peaks[..., _HEAD])[..., None, None]
    odds = la.reshape(la.each(_odds, scores, peaks), (*scores.shape, 1, 1))
    rest = la.reshape(scan(Variable(decay, requires_grad=False), odds, reverse=True), scores.shape)
    operands = la.take(scores, _HEAD, -1), la.take(rest, _TAIL, -1), peaks[..., _TAIL]
    return la.each(_log_first_choice, *operands, summed=1)


class PlackettLuce(Multivariate):
    r"""The distribution of a ranking, in which each place goes to one of the items that remain.

    .. math:: P(x) = \prod_{i=1}^K \frac{\exp(l_{x_i})}{\sum_{j \ge i} \exp(l_{x_j})}

    A ranking lists the items :math:`0, \dots, K - 1`, best first. Draws and the mode have the dtype
    of ``logit``, like counts: cast them to index an array.

    >>> d = D.PlackettLuce(np.log([0.2, 0.5, 0.3]))
    >>> d.mode.array, d.prob([1, 2, 0]).array.round(4).item()
    (array([1., 2., 0.]), 0.3)
    """

    logit = parameter(real_vector, "Each item's log-strength :math:`l`, up to a constant.")

    _axes: ClassVar = {"logit": "n"}
    _event_axes = "n"
    domain = constraints.permutations
    support = "permutation"
    has_rsample = False

    def __init__(self, logit: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"logit": logit}, validate_args)

    def _check_event_shapes(self) -> None:
        super()._check_event_shapes()
        if not self.event_shape[0]:
            shape = self._parameters.given["logit"].shape
            raise ValueError(f"{type(self).__name__}: logit of shape {shape} has no items")

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        checked = CheckedParameters(d)
        with quietly_on(x.array) as xp:
            inside, known = self.domain.holds(x.array), (x.array == x.array).all(axis=-1)
            order = xp.where(inside[..., None], cast(x.array, FLOAT64), 0).astype(np.int64)
        scores = reordered(as_dtype(checked["logit"], FLOAT64), order)
        return checked.log_prob(_log_prob_in_order(scores), known, inside)

    def _ranking(self, checked: CheckedParameters, order: Any) -> Variable:
        if self.event_shape[0] - 1 > 2 ** (np.finfo(self._dtype).nmant + 1):
            raise ValueError(
                f"{type(self).__name__}: {self._dtype} cannot number {self.event_shape[0]} items; "
                "give logit a wider dtype"
            )
        return checked.result(Variable(cast(order, FLOAT64), requires_grad=False), 1)

    @property
    def mode(self) -> Variable:
        checked = CheckedParameters(self)
        with checked.context:
            order = self.xp.argsort(-checked["logit"].array, axis=-1, kind="stable")
        return self._ranking(checked, order)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        checked = CheckedParameters(self)
        gumbel = la.each(_gumbel, noise.uniform(shape + self.event_shape))
        with quietly_on(gumbel):
            logit = cast(checked["logit"].array, FLOAT64)
            keys = [-logit - gumbel]
            if not surely(abs(logit) < 1e6):  # the noise that the sum has lost breaks its ties
                keys.append(-(keys[0] + logit) - gumbel)
            return self._ranking(checked, order_by(*keys))
