"""Restating a transformed distribution as scalars under maps that each have a sign."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import constraints, transforms
from chainprob._arrays import ArrayLike, quietly_on
from chainprob._batch_view import BatchView
from chainprob._distribution import Distribution
from chainprob.constraints import Interval
from chainprob.distributions._laws.law import Context, Law, log_add
from chainprob.distributions._laws.leaves import Density, law_of
from chainprob.distributions.low_rank_multivariate_normal import LowRankMultivariateNormal
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.distributions.normal import Normal
from chainprob.functions import node_for
from chainprob.kernels import Expr, Shape, formula
from chainprob.transforms import Place, Transform, flattened, innermost, supports, transform_to

_PROBES = (1, 30)


class OneCoordinate(Transform):
    """A bijection of scalars, or of vectors of length 1, as a map of scalars that has a sign."""

    def __init__(self, base: Transform, place: Place) -> None:
        self.base = base
        self.domain, self.codomain = map(supports.of_elements, (base.domain, base.codomain))
        self.sign = self._observed_sign(place) if base.sign is None else base.sign

    _may_saturate: Any = property(lambda self: self.base._may_saturate)

    def _observed_sign(self, place: Place) -> Any:
        """A bijection of an interval is monotone. The wider probe is for a nearly flat one."""
        free = np.multiply.outer(_PROBES, [-1.0, 1.0]).reshape(
            4, *[1] * len(self.forward_shape(()))
        )
        with chainer.no_backprop_mode(), np.errstate(all="ignore"):
            y = self.forward(transform_to(self.domain).forward(place.put(free.tolist()))).array
        with quietly_on(y) as xp:
            falls = xp.where(y[0] == y[1], y[2] > y[3], y[0] > y[1])
            return 1 if xp is np and not falls.any() else xp.where(falls, -1, 1)

    def _mapped(self, method: Any, value: ArrayLike) -> tuple[Variable, Variable]:
        value = chainer.as_variable(value)
        result, log_det = method(F.broadcast_to(value, self.forward_shape(value.shape)))
        return result, log_det[..., None] if self.base._ranks[0] else log_det

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Variable, Variable]:
        return self._mapped(self.base.forward_and_log_det, x)

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Variable, Variable]:
        return self._mapped(self.base.inverse_and_log_det, y)

    def forward_shape(self, shape: Shape) -> Shape:
        return self.base.forward_shape(shape or (1,) * self.base._ranks[0])

    inverse_shape = forward_shape

    def __repr__(self) -> str:
        return repr(self.base)


class Folded(Distribution):
    """The size of a draw of ``signed``, with the tails that ``Abs`` alone does not give."""

    domain = constraints.nonnegative

    def __init__(self, signed: Any, sized: Any) -> None:
        self.signed, self.sized = signed, sized

    batch_shape: Any = property(lambda self: self.sized.batch_shape)
    event_shape: Any = ()
    _parameters = property(lambda self: self.sized._parameters)

    def _widened(self) -> Folded:
        return Folded(self.signed._widened(), self.sized._widened())

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        return self.sized.sample_n(n, rng)

    def log_prob(self, x: ArrayLike) -> Variable:
        return self.sized.log_prob(x)

    def log_cdf(self, x: ArrayLike) -> Variable:
        return self.signed.log_interval_prob(-x, x)

    def log_survival_function(self, x: ArrayLike) -> Variable:
        tails = self.signed.log_cdf(-x), self.signed.log_survival_function(x)
        return node_for(log_add).over(tails)

    def _law(self, context: Context) -> Law:
        return _FoldedLaw(self, context, self.domain)


class _FoldedLaw(Density):
    def breaks(self) -> list[Variable]:
        inner = law_of(self.part.signed, self.context).breaks()
        return [self.variable(0), *(self.run(_size, x) for x in inner)]


@formula
def _size(x: Expr) -> Expr:
    return abs(x)


def _unjoined(parts: Any) -> list[Transform]:
    found = []
    for part in flattened(parts, "TransformedDistribution"):
        found += _unjoined(part.base) if type(part) is transforms.Independent else [part]
    return found


def _is_one_normal(d: Any) -> bool:
    return isinstance(d, MultivariateNormal | LowRankMultivariateNormal) and d.event_shape == (1,)


def _has_entries(d: Any) -> bool:
    d = innermost(d)
    return (
        _has_entries(d.base) if isinstance(d, BatchView) else not d.event_shape or _is_one_normal(d)
    )


def _entries_of(d: Any) -> Any:
    d = innermost(d)
    if not d.event_shape:
        return d
    if not isinstance(d, BatchView):
        return Normal(d.mean, d.stddev, validate_args=False)
    inner = _entries_of(d.base)
    return BatchView(inner, BatchView.whole(inner).reshape(-1, *d.event_shape)[d.positions])


def _maps_one_coordinate(part: Transform) -> bool:
    if not (part._ranks == (1, 1) and part.bijective and part.forward_shape((1,))[-1] == 1):
        return False
    return all(isinstance(supports.of_elements(c), Interval) for c in (part.domain, part.codomain))


def is_entrywise(base: Any, parts: Sequence[Transform]) -> bool:
    """Whether the base's entries are independent, and each passes through a monotone map."""
    is_single = tuple(base.event_shape) == (1,)
    return _has_entries(base) and all(
        part.sign is not None if part._ranks == (0, 0) else is_single and _maps_one_coordinate(part)
        for part in _unjoined(parts)
    )


def entries(base: Any, parts: Sequence[Transform], place: Place) -> tuple[Any, list[Transform]]:
    """The base and the maps of the entries, whose event axes have become the batch's last."""
    maps = [p if p._ranks == (0, 0) else OneCoordinate(p, place) for p in _unjoined(parts)]
    return _entries_of(base), maps
