"""Concatenation for distributions whose parameters are not known to the library."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob._batch_view import indexable
from chainprob._distribution import Distribution, crps_of, draw, entry_levels, median_of
from chainprob.constraints import Constraint, Interval
from chainprob.distributions._domains import Union, varies
from chainprob.distributions._foreign import adopted, first_array
from chainprob.kernels import Shape
from chainprob.transforms import Place, supports


def _moment(name: str) -> Any:
    return property(lambda self: self._of_each(lambda part: getattr(part, name)))


def _pointwise(name: str) -> Any:
    return lambda self, x: self._evaluate(name, x, lambda part, x: getattr(part, name)(x))


class Joined(Distribution):
    """The members of ``parts``, side by side along a batch axis. Each part answers for its own."""

    def __init__(self, parts: Sequence[chainer.Distribution], axis: int) -> None:
        self.parts, self.axis = list(parts), axis
        self.has_rsample = getattr(parts[0], "has_rsample", None)
        self.is_circular = getattr(parts[0], "is_circular", False)

    event_shape: Any = property(lambda self: tuple(self.parts[0].event_shape))
    support = property(lambda self: self.parts[0].support)

    @property
    def _stops(self) -> list[int]:
        return list(itertools.accumulate(part.batch_shape[self.axis] for part in self.parts))

    @property
    def batch_shape(self) -> Shape:
        shape = tuple(self.parts[0].batch_shape)
        return (*shape[: self.axis], self._stops[-1], *shape[self.axis + 1 :])

    @property
    def params(self) -> dict[str, Variable]:
        """Those of each part, as ``"parts[0].name"``."""
        found = (part.params.items() for part in self.parts)
        return {f"parts[{i}].{name}": v for i, items in enumerate(found) for name, v in items}

    @property
    def domain(self) -> Constraint:
        domains = [adopted(part).domain for part in self.parts]
        if not any(map(varies, domains)) and len(set(map(repr, domains))) == 1:
            return domains[0]
        inner: list[Any] = list(map(supports.of_elements, domains))
        if not all(type(domain) is Interval for domain in inner):
            return super().domain if any(map(varies, domains)) else Union(domains)
        place = self._place

        def bound(name: str) -> Any:
            each = zip(inner, self.parts, strict=True)
            shaped = [(getattr(d, name), p.batch_shape + self.event_shape) for d, p in each]
            return F.concat([F.broadcast_to(place.put(v), to) for v, to in shaped], self.axis)

        joined = Interval(bound("low"), bound("high"), inner[0].closed, integer=inner[0].discrete)
        return supports.with_rank(joined, len(self.event_shape))

    @property
    def _place(self) -> Place:
        like = first_array(self)
        return Place(chainer.get_dtype(), _arrays.CPU) if like is None else Place.of(like)

    def _of_each(self, ask: Callable[[Any], Variable], lead: int = 0) -> Variable:
        return F.concat([ask(adopted(part)) for part in self.parts], lead + self.axis)

    mean = _moment("mean")
    variance = _moment("variance")
    stddev = _moment("stddev")
    covariance = _moment("covariance")
    mode = _moment("mode")
    entropy = _moment("entropy")
    median: Any = property(lambda self: self._of_each(median_of))

    def _evaluate(self, method: str, x: ArrayLike, ask: Callable[..., Variable]) -> Variable:
        owner, shape = f"{type(self.parts[0]).__name__}.{method}", self.batch_shape
        x = _arrays.read(x, f"{owner}: x")
        if isinstance(x, _arrays.Literal):
            x = _arrays.constant(x.array, self._place.device)
        shapes = {"x": x.shape, "batch and event shape": shape + self.event_shape}
        x = F.broadcast_to(x, _arrays.broadcast_shape(owner, shapes))
        lead = x.ndim - len(shape + self.event_shape)
        if self._stops[-1] == 1:  # the data may be longer than this axis
            return ask(adopted(self.parts[self._stops.index(1)]), x)
        slices = map(slice, [0, *self._stops], self._stops)
        return self._of_each(
            lambda part: ask(part, x[(*[slice(None)] * (lead + self.axis), next(slices))]), lead
        )

    log_prob = _pointwise("log_prob")
    cdf = _pointwise("cdf")
    log_cdf = _pointwise("log_cdf")
    survival_function = _pointwise("survival_function")
    log_survival_function = _pointwise("log_survival_function")

    def icdf(self, x: ArrayLike) -> Variable:
        q = entry_levels(x, self.event_shape)
        return self._evaluate("icdf", q, lambda part, q: part.icdf(q))

    def crps(self, x: ArrayLike) -> Variable:
        return self._evaluate("crps", x, crps_of)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        return self._of_each(lambda part: draw(part, (n,), rng), 1)

    def sample_and_log_prob(
        self, sample_shape: int | Shape = (), rng: Any = None
    ) -> tuple[Variable, Variable]:
        shape = _arrays.as_shape(sample_shape, "sample_shape")
        named = {} if rng is None else {"rng": rng}
        pairs = (indexable(part).sample_and_log_prob(shape, **named) for part in self.parts)
        x, log_prob = (F.concat(v, len(shape) + self.axis) for v in zip(*pairs, strict=True))
        return x, log_prob

    def __repr__(self) -> str:
        return f"concatenate({self.parts}, axis={self.axis})"
