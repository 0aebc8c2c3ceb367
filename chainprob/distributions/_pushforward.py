"""Carrying samples, densities and tails of a base distribution through a chain of transforms."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._cache import reachable
from chainprob._distribution import Distribution
from chainprob.constraints import Constraint, Interval
from chainprob.distributions._core.parameter_set import ParameterSet
from chainprob.distributions._core.parametric import Parametric
from chainprob.distributions._domains import varies
from chainprob.distributions._foreign import adopted
from chainprob.functions import node_for
from chainprob.kernels import INF, NAN, Expr, Shape, formula, frozen, ops
from chainprob.transforms import (
    Abs,
    Compose,
    ElementwiseTransform,
    Place,
    Transform,
    declared_support,
    innermost,
    integers,
    negative,
    own_variables,
    screened,
    supports,
    with_log_det,
)

OWNER = "TransformedDistribution"


def beside(d: Any, place: Place) -> Any:
    """``d``, with its plain numbers in the dtype and on the device of ``place``."""
    held = getattr(d, "_parameters", None)
    if not hasattr(d, "_matched_to") or (held and Place(held.dtype, held.device) == place):
        return d
    parameters = ParameterSet(OWNER, {"value": place.put(0)}, {"value": 0})
    return d._matched_to(types.SimpleNamespace(_parameters=parameters))


def _aligned(base: Any, chain: Compose, data: Variable | None) -> tuple[Any, Place]:
    """The base beside the transforms' arrays, and where all of them compute."""
    theirs = {f"the transform's {k}": v for k, v in own_variables(chain).items()}
    mine = {f"the base's {k}": v for k, v in own_variables(base).items()}
    device = _arrays.common_device(OWNER, mine | theirs | ({} if data is None else {"x": data}))
    held = getattr(base, "_parameters", None)
    if isinstance(held, ParameterSet):
        fallback = Place(held.dtype, held.device)
    else:
        found = sorted((v for _, v in reachable(base)), key=lambda v: not isinstance(v, Variable))
        arrays = [getattr(v, "array", v) for v in (*mine.values(), *found)]
        floats = [a for a in arrays if hasattr(a, "flags") and a.dtype.kind == "f"]
        fallback = Place(chainer.get_dtype(), _arrays.CPU)
        if floats:
            fallback = Place(floats[0].dtype, _arrays.device_of(floats[0]))
    first = {k: v for k, v in mine.items() if v.dtype == fallback.dtype}
    dtype = _arrays.common_dtype(OWNER, first | theirs)
    place = Place(dtype or fallback.dtype, device or fallback.device)
    return beside(base, place), place


@formula
def _back_inside(x: Expr, y: Expr, low: Expr, high: Expr, y_low: Expr, y_high: Expr) -> Expr:
    on_bound = (y == y_low) | (y == y_high)
    return ops.where(on_bound, ops.clip(x, low, high), supports.strictly_within(x, low, high))


_back_inside.partials(lambda x, y, low, high, y_low, y_high: (1, 0, 0, 0, 0, 0))


@formula
def _transformed_log_prob(base: Expr, log_det: Expr, outside: Expr) -> Expr:
    value = (base + log_det) * ops.where(outside == outside, 1, NAN)
    never = (outside != 0) | (base == -INF) | (log_det == -INF) | (value == -INF)
    return ops.rarely(never & (base == base) & (outside == outside), -INF, value)


@formula
def _either_root(a: Expr, b: Expr) -> Expr:
    larger, smaller = ops.maximum(a, b), ops.minimum(a, b)
    return ops.where(ops.isinf(larger), frozen(larger), larger + ops.softplus(smaller - larger))


@formula
def _nearest_whole(x: Expr) -> Expr:
    return ops.floor(x + 0.5)


@formula
def _snapped(x: Expr, whole: Expr, y: Expr, image: Expr) -> Expr:
    eps = ops.limit("eps")
    close = (abs(image - y) <= 2 * eps * abs(y)) | (abs(x - whole) <= 2 * eps * abs(whole))
    return ops.where(close, whole, x)


@formula
def _by_sign(sign: Expr, rising: Expr, falling: Expr) -> Expr:
    return ops.where(sign > 0, rising, falling)


@formula
def _tail(value: Expr, y: Expr, outside: Expr, high: Expr, below: Expr, above: Expr) -> Expr:
    edge = ops.where(y >= high, above, below)
    return ops.where((outside > 0) & (value == value), edge, value * (1 + outside))


@formula
def _complement(q: Expr) -> Expr:
    return ops.where((q >= 0) & (q <= 1), 1 - q, NAN)


_OPPOSITE = {"cdf": "survival_function", "log_cdf": "log_survival_function"}
_OPPOSITE |= {upper: lower for lower, upper in _OPPOSITE.items()}
_ENDS = {
    "cdf": (0, 1),
    "log_cdf": (-INF, 0),
    "survival_function": (1, 0),
    "log_survival_function": (0, -INF),
}


class Pushforward:
    """A base and its transforms as they stand now. It is made anew for every call.

    ``supports[k]`` holds the values that enter transform ``k``, and the last one those that leave.
    """

    def __init__(
        self, base: Any, chain: Compose, counts: bool = False, data: Variable | None = None
    ) -> None:
        self.base, self.place = _aligned(base, chain, data)
        self.chain, self.parts = chain, chain.parts
        self.declared = declared_support(self.base)
        self.supports: list[Any] = [self.declared or (integers if counts else constraints.real)]
        self.discrete = self.supports[0].discrete
        self.known: list[bool] = []  # whether each image is exact, or only the codomain
        self.ranks = [len(base.event_shape)]
        for part in self.parts:
            support = supports.hull(self.supports[-1])
            image = part._image(support, self.place)
            self.known.append(image is not None and support is self.supports[-1])
            self.supports.append(image or supports.of_elements(part.codomain))
            self.ranks.append(self.ranks[-1] + part._ranks[1] - part._ranks[0])

    def check_domains(self, read_arrays: bool) -> None:
        for k, part in enumerate(self.parts):
            support = self.supports[k]
            unstated = self.declared is None and supports.is_unbounded(support)
            if unstated or part._only_rearranges:
                continue
            if not supports.fits(supports.hull(support), part.domain, self.place, read_arrays):
                source = repr(self.parts[k - 1]) if k else type(self.base).__name__
                shape = Compose(self.parts[:k]).forward_shape(self.base.event_shape)
                raise ValueError(
                    f"{OWNER}: {part!r} is a map of {part.domain}, but {source} gives "
                    f"{supports.with_rank(support, self.ranks[k])}, with shape {shape}"
                )

    def read(self, data: ArrayLike) -> Variable:
        """Data in the distribution's dtype; for float16, in float32 if every step accepts that."""
        widens = (
            self.place.dtype == np.float16
            and isinstance(innermost(self.base), Parametric)
            and not (self.discrete or own_variables(self.chain))
            and all(
                type(held).__module__.startswith("chainprob.transforms.")
                for _, held in reachable(self.chain)
                if isinstance(held, Transform)
            )
        )
        return (Place(np.dtype(np.float32), self.place.device) if widens else self.place).put(data)

    def _bounds(self, k: int) -> list[Variable]:
        return [self.place.put(bound) for bound in (self.supports[k].low, self.supports[k].high)]

    def is_bounded(self, k: int) -> bool:
        support = self.supports[k]
        return isinstance(support, Interval) and not supports.is_unbounded(support)

    def _narrows(self, k: int) -> bool:
        """Whether transform ``k`` meets bounds that it does not know, and could round past them."""
        part = self.parts[k]
        if self.discrete or part._only_rearranges or not self.is_bounded(k):
            return False
        fills = supports.covers(self.supports[k], part.domain)
        return self.known[k] and not fills and isinstance(self.supports[k + 1], Interval)

    def _inside(self, x: Variable, k: int) -> Variable:
        if self.discrete or not self.is_bounded(k):
            return x
        return node_for(supports.strictly_within).over([x, *self._bounds(k)])

    def push(self, x: Variable, scored: bool) -> tuple[Variable, Variable | None]:
        """Map a draw of the base, and if asked sum the log-determinants on the way."""
        x, total = self.place.put(x), None
        if self.parts and self.is_bounded(0) and not supports.is_unbounded(self.parts[0].domain):
            x = self._inside(x, 0)
        for k, part in enumerate(self.parts):
            if scored:
                x, log_det = part.forward_and_log_det(x)
                total = self._add(total, log_det, x, k + 1, part._ranks[1])
            else:
                x = part.forward(x)
            if self._narrows(k) or not isinstance(part, ElementwiseTransform):
                x = self._inside(x, k + 1)
        return x, total

    def _add(self, total: Any, log_det: Variable, x: Variable, k: int, ndim: int) -> Variable:
        return with_log_det(total, log_det, x.shape[: x.ndim - ndim], self.ranks[k] - ndim)

    def _back(self, x: Variable, y: Variable, k: int) -> Variable:
        if not self._narrows(k):
            return x
        return node_for(_back_inside).over([x, y, *self._bounds(k), *self._bounds(k + 1)])

    def _whole(self, x: Variable, y: Variable) -> Variable:
        """Undo the rounding of an inverse that should have given a whole number."""
        if not self.discrete or self.chain._ranks != (0, 0):
            return x
        with chainer.no_backprop_mode():
            whole = node_for(_nearest_whole).over([x])
            x = node_for(_snapped).over([x, whole, y, self.chain.forward(whole)])
        return Variable(x.array, requires_grad=False)

    def _base_log_prob(self, x: Variable) -> tuple[Variable, Any]:
        """The base's score, and for one from elsewhere a mask of what it was spared."""
        base, inner = self.base, innermost(self.base)
        if isinstance(inner, Parametric):
            return (base._strict() if isinstance(base, Distribution) else base).log_prob(x), None
        x, outside = screened(x, self.supports[0], self.ranks[0])
        shape = np.broadcast_shapes(x.shape, base.batch_shape + base.event_shape)
        x = x if x.shape == shape else F.broadcast_to(x, shape)
        return chainer.as_variable(base.log_prob(x)), outside

    def combine(self, base: Variable, log_det: Any, masks: Sequence[Any], batch: Shape) -> Variable:
        outside = [mask for mask in masks if mask is not None]
        with chainer.backends.cuda.get_device_from_array(base.array):
            mask = base.xp.asarray(functools.reduce(operator.add, outside)) if outside else 0
        log_det = 0 if log_det is None else log_det
        operands = [self.place.put(v) if isinstance(v, int) else v for v in (log_det, mask)]
        return node_for(_transformed_log_prob).over([base, *operands], batch, 0, self.place.dtype)

    def log_prob(self, data: Variable, batch: Shape, count: int | None = None) -> Variable:
        """The density of the base under the first ``count`` transforms."""
        y, total, masks = data, None, []
        for k in reversed(range(len(self.parts) if count is None else count)):
            part = self.parts[k]
            allowed = part.codomain if self.discrete else self.supports[k + 1]
            y, outside = screened(y, allowed, self.ranks[k + 1], part, self.place.dtype)
            masks.append(outside)
            if not part.bijective:
                return self.combine(self._folded(y, k), total, masks, batch)
            if self.discrete:
                y = part.inverse(y)
                continue
            x, log_det = part.inverse_and_log_det(y)
            total = self._add(total, log_det, x, k, part._ranks[0])
            y = self._back(x, y, k)
        log_prob, outside = self._base_log_prob(self._whole(y, data))
        return self.combine(log_prob, total, [*masks, outside], batch)

    def _folded(self, y: Variable, k: int) -> Variable:
        part = self.parts[k]
        if not isinstance(part, Abs):
            raise NotImplementedError(f"{OWNER} has no log_prob, since {part!r} is not a bijection")
        if self.ranks[k] or self.discrete:
            raise NotImplementedError(
                f"{OWNER} has a log_prob under Abs only for continuous scalars: "
                "apply Independent afterwards"
            )
        roots = [self.log_prob(root, (), k) for root in (y, negative(y))]
        return node_for(_either_root).over(roots)

    def monotone_sign(self, method: str) -> Any:
        if getattr(self.base, "is_circular", False):  # its cdf starts opposite its mean
            raise NotImplementedError(f"{OWNER} has no {method} for a circular base")
        sign = self.chain.sign if not any(self.ranks) else None
        if sign is None or not isinstance(self.supports[-1], Interval):
            raise NotImplementedError(
                f"{OWNER} has a {method} only for scalars under transforms that have a sign, "
                f"not for event shape {self.base.event_shape} under {list(self.parts)}"
            )
        return sign

    def _either_way(self, sign: Any, rising: Any, falling: Any) -> Variable:
        if isinstance(sign, int):
            return rising() if sign > 0 else falling()
        return node_for(_by_sign).over([self.place.put(sign), rising(), falling()])

    def tail(self, method: str, y: Variable, batch: Shape) -> Variable:
        sign, last = self.monotone_sign(method), self.supports[-1]
        x, outside = screened(y, Interval(last.low, last.high, "neither"), 0)
        for k in reversed(range(len(self.parts))):
            x = self._back(self.parts[k].inverse(x), x, k)
        base = adopted(self.base)
        value = self._either_way(
            sign, lambda: getattr(base, method)(x), lambda: getattr(base, _OPPOSITE[method])(x)
        )
        rest = [self.place.put(v) for v in (0 if outside is None else outside, last.high)]
        ends = map(self.place.put, _ENDS[method])
        return node_for(_tail).over([value, y, *rest, *ends], batch, 0, self.place.dtype)

    def quantile(self, q: Variable) -> Variable:
        sign, base = self.monotone_sign("icdf"), adopted(self.base)
        x = self._either_way(
            sign, lambda: base.icdf(q), lambda: base.icdf(node_for(_complement).over([q]))
        )
        return self.place.put(self.chain.forward(self.read(x)))

    def domain(self, test: Callable[[Any], Any] | None) -> Constraint:
        if (all(self.known) and not (self.discrete or test)) or not self.chain.bijective:
            return supports.with_rank(self.supports[-1], self.ranks[-1])
        return Image(self, test)


class Image(Constraint):
    """The values that transforms make of a support, where no simpler set describes them."""

    test: Callable[[Any], Any] | None = None
    """Takes the place of :meth:`holds` where there are atoms, which rounding moves."""

    def __init__(self, pushforward: Pushforward, test: Callable[[Any], Any] | None) -> None:
        self.pushforward, self.test = pushforward, test
        self.event_ndim, self.discrete = pushforward.ranks[-1], pushforward.discrete

    low = property(lambda self: getattr(self.pushforward.supports[-1], "low", -INF))
    high = property(lambda self: getattr(self.pushforward.supports[-1], "high", INF))

    @property
    def varies(self) -> bool:
        of = self.pushforward
        return (
            varies(of.supports) or len(of.chain.forward_shape(of.base.event_shape)) > of.ranks[-1]
        )

    def holds(self, x: Any) -> Any:
        if self.test is not None:
            return self.test(x)
        of = self.pushforward
        with chainer.no_backprop_mode(), np.errstate(all="ignore"):
            y = data = of.place.put(x)
            masks = []
            for k, part in reversed(list(enumerate(of.parts))):
                y, outside = screened(y, part.codomain, of.ranks[k + 1], part)
                masks += [] if outside is None else [outside == 0]
                y = part.inverse(y)
            start = supports.with_rank(of.supports[0], of.ranks[0])
            return supports.all_of([start.holds(of._whole(y, data).array), *masks])

    def __repr__(self) -> str:
        of = self.pushforward
        return f"{supports.with_rank(of.supports[0], of.ranks[0])} under {list(of.parts)}"
