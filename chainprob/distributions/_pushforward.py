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
from chainprob._arrays import ArrayLike, quietly_on, surely
from chainprob._cache import reachable
from chainprob._distribution import Distribution
from chainprob.constraints import Constraint, Interval
from chainprob.distributions._core.parameter_set import ParameterSet
from chainprob.distributions._core.parametric import Parametric
from chainprob.distributions._domains import varies
from chainprob.distributions._foreign import adopted
from chainprob.distributions._route import SATURATED, Route
from chainprob.functions import choose, node_for, subtract
from chainprob.kernels import INF, NAN, Expr, Shape, formula, frozen, ops
from chainprob.transforms import (
    Abs,
    Between,
    Compose,
    Place,
    Point,
    Transform,
    by_sign,
    declared_support,
    exact_log_prob_at,
    innermost,
    integers,
    logit_cdf_at,
    negative,
    own_variables,
    quantile_at,
    screened,
    supports,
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
def _transformed_log_prob(base: Expr, log_det: Expr, outside: Expr) -> Expr:
    value = (base + log_det) * ops.where(outside == outside, 1, NAN)
    never = (outside != 0) | (base == -INF) | (log_det == -INF) | (value == -INF)
    return ops.rarely(never & (base == base) & (outside == outside), -INF, value)


@formula
def _unless_nan(x: Expr, score: Expr) -> Expr:
    return x * ops.where(score == score, 1, NAN)


@formula
def _error_at_level(q: Expr) -> Expr:
    return ops.where((q == 0) | (q == 1), 0, NAN)


@formula
def _signed_logit(q: Expr, sign: Expr) -> Expr:
    return sign * ops.logit(q)


@formula
def _tail_of_logit(logit: Expr, sign: Expr) -> Expr:
    return ops.sigmoid(sign * logit)


@formula
def _log_tail_of_logit(logit: Expr, sign: Expr) -> Expr:
    return -ops.softplus(-sign * logit)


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


class Pushforward(Route):
    """A base and its transforms as they stand now. It is made anew for every call."""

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
        for k, part in enumerate(self.parts):
            support = supports.hull(self.supports[-1])
            image = self._exact_image(k, part._image(support, self.place))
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
        with chainer.backends.cuda.get_device_from_array(x.array):  # Chainer's families assume it
            return chainer.as_variable(base.log_prob(x)), outside

    def combine(self, base: Variable, log_det: Any, masks: Sequence[Any], batch: Shape) -> Variable:
        outside = [mask for mask in masks if mask is not None]
        with chainer.backends.cuda.get_device_from_array(base.array):
            mask = base.xp.asarray(functools.reduce(operator.add, outside)) if outside else 0
        log_det = 0 if log_det is None else log_det
        operands = [self.place.put(v) if isinstance(v, int) else v for v in (log_det, mask)]
        return node_for(_transformed_log_prob).over([base, *operands], batch, 0, self.place.dtype)

    def log_prob(
        self, data: Any, batch: Shape = (), count: int | None = None, exact: bool = True
    ) -> Variable:
        """The density of the base under the first ``count`` transforms."""
        y: Any = data
        total, masks, on_bound = None, list[Any](), list[Any]()

        def result(log_prob: Variable, *more: Any) -> Variable:
            value = self.combine(log_prob, total, [*masks, *more], batch)
            for edge in on_bound:  # such data has no free coordinate, and needs none
                value = choose(edge, self.log_prob(data, batch, count, False), value, value.dtype)
            return value

        for k in reversed(range(len(self.parts) if count is None else count)):
            part, is_point = self.parts[k], isinstance(y, Point)
            if not is_point:
                allowed = part.codomain if self.discrete else self.supports[k + 1]
                y, outside = screened(y, allowed, self.ranks[k + 1], part, self.place.dtype)
                masks.append(outside)
            if exact and (carried := self._carry(y, k + 1, k, total, True)):
                on_bound += [] if is_point else self._on_bound(y, carried[0], k + 1)
                y, total = carried
            elif is_point:
                rest = functools.partial(self.log_prob, count=k + 1)
                return result(y.log_prob_by(rest, self.ranks[k + 1]))
            elif not part.bijective:
                return result(self._folded(y, k))
            elif self.discrete:
                y = part.inverse(y)
            else:
                x, log_det = part.inverse_and_log_det(y)
                total = self._add(total, log_det, x, k, part._ranks[0])
                x = self._back(x, y, k)
                if doubted := self._doubted(x, y, k):
                    rest = functools.partial(self.log_prob, count=k, exact=exact)
                    return result(doubted.checked(rest, self.ranks[k]))
                y = x
        if isinstance(y, Point):
            return result(self._base_log_prob_at(y, all(self.known[:count])))
        return result(*self._base_log_prob(self._whole(y, data)))

    def _base_log_prob_at(self, point: Point, belongs: bool) -> Variable:
        """With ``belongs``, only rounding can have left the point outside the support."""
        value = exact_log_prob_at(self.base, point)
        if value is None:
            value = point.log_prob_by(functools.partial(self.log_prob, count=0), self.ranks[0])
        if not (belongs and isinstance(point, Between) and self.is_bounded(0)):
            return value
        if point.spans(self.supports[0]) or (value.xp is np and surely(abs(value.array) < INF)):
            return value
        point, log_det = point.within(self.supports[0], True)
        return self._add(self._base_log_prob_at(point, False), log_det, point, 0, 0)

    def _on_bound(self, y: Variable, point: Any, k: int) -> list[Any]:
        """A mask of the events that touch a closed bound of their support, if there may be any."""
        support = self.supports[k]
        if not isinstance(point, Between) or getattr(support, "closed", "") == "neither":
            return []
        with quietly_on(point.free.array) as xp:
            if isinstance(support, Interval):
                low, high = (bound.array for bound in self._bounds(k))
                off = supports.all_over((y.array != low) & (y.array != high), self.ranks[k])
            else:
                off = supports.all_over(abs(point.free.array) != INF, self.ranks[k - 1])
            return [] if surely(off) else [xp.asarray(~off)]

    def draw_as_value(self, x: Variable) -> Variable:
        """A rounded draw of the base, moved off any bound that a map would make infinite.

        It is NaN if it has saturated where the base piles up mass, which such a map would show.
        """
        x = self.place.put(x)
        if self.parts and not supports.is_unbounded(self.parts[0].domain):
            x = self._inside(x, 0)
        point = self.rounded(x, 0) if self.last_to_magnify >= 0 else None
        if point is None or point.drift(x, SATURATED) is None:
            return x
        with chainer.no_backprop_mode():
            score = point.checked(
                functools.partial(self.log_prob, count=0), self.ranks[0], least=SATURATED
            ).array
        return node_for(_unless_nan).over([x, score.reshape(score.shape + (1,) * self.ranks[0])])

    def _folded(self, y: Variable, k: int) -> Variable:
        part = self.parts[k]
        if not isinstance(part, Abs):
            raise NotImplementedError(
                f"{OWNER} has no log_prob, since {part!r} is not a bijection: "
                "score the draws of the base instead"
            )
        if self.ranks[k] or self.discrete:
            raise NotImplementedError(
                f"{OWNER} has a log_prob under Abs only for continuous scalars: "
                "apply Independent afterwards"
            )
        roots = [self.log_prob(root, (), k) for root in (y, negative(y))]
        return node_for(_either_root).over(roots)

    def monotone_sign(self, method: str) -> Any:
        if getattr(self.base, "is_circular", False):  # its cdf starts opposite its mean
            raise NotImplementedError(
                f"{OWNER} has no {method} for a circular base: estimate it from sample(n)"
            )
        sign = self.chain.sign if not any(self.ranks) else None
        if sign is None or not isinstance(self.supports[-1], Interval):
            raise NotImplementedError(
                f"{OWNER} has a {method} only for scalars under transforms that have a sign, "
                f"not for event shape {self.base.event_shape} under {list(self.parts)}: "
                "estimate it from sample(n), or give a monotone transform a sign"
            )
        return sign

    def _either_way(self, sign: Any, rising: Any, falling: Any) -> Variable:
        if isinstance(sign, int):
            return rising() if sign > 0 else falling()
        return node_for(by_sign).over([self.place.put(sign), rising(), falling()])

    def _base_tail(self, method: str, sign: Any, count: int, data: Any) -> Variable:
        """The base's tail, or where the chain falls its other one, back through ``count`` maps."""
        x: Any = data
        is_log = method.startswith("log")

        def checked(point: Point, count: int) -> Variable:
            rest = functools.partial(self._base_tail, method, sign, count)
            return point.checked(rest, 0, unit=int(is_log))

        for k in reversed(range(count)):
            if carried := self._carry(x, k + 1, k, None, False):
                x = carried[0]
            elif isinstance(x, Point):
                return checked(x, k + 1)
            else:
                y, x = x, self._back(self.parts[k].inverse(x), x, k)
                if doubted := self._doubted(x, y, k):
                    return checked(doubted, k)
        if isinstance(x, Point):
            if (logit := logit_cdf_at(self.base, x)) is None:
                return checked(x, 0)
            side = self.place.put(sign if method.endswith("cdf") else -sign)
            return node_for(_log_tail_of_logit if is_log else _tail_of_logit).over([logit, side])
        base = adopted(self.base)
        return self._either_way(
            sign, lambda: getattr(base, method)(x), lambda: getattr(base, _OPPOSITE[method])(x)
        )

    def reads(self, point: Any) -> bool:
        """Whether a Point from outside is sure to lie in the last support, and in its dtype."""
        last = supports.of_elements(self.supports[-1])
        if self.discrete or not isinstance(point, Point) or not all(self.known):
            return False
        if not isinstance(point, Between):
            return True
        fits = point.free.dtype == self.place.dtype
        return fits and isinstance(last, Interval) and point.spans(last)

    def logit_cdf(self, point: Point) -> Variable:
        sign, names = self.monotone_sign("cdf"), ("log_cdf", "log_survival_function")
        tails = [self._base_tail(name, sign, len(self.parts), point) for name in names]
        return node_for(subtract).over(tails)

    def tail(self, method: str, y: Variable, batch: Shape) -> Variable:
        sign, last = self.monotone_sign(method), self.supports[-1]
        x, outside = screened(y, Interval(last.low, last.high, "neither"), 0)
        value = self._base_tail(method, sign, len(self.parts), x)
        rest = [self.place.put(v) for v in (0 if outside is None else outside, last.high)]
        ends = map(self.place.put, _ENDS[method])
        return node_for(_tail).over([value, y, *rest, *ends], batch, 0, self.place.dtype)

    def quantile(self, q: Variable) -> Variable:
        sign, base = self.monotone_sign("icdf"), adopted(self.base)
        magnifies, x = self.last_to_magnify >= 0, None
        if magnifies or not (isinstance(sign, int) and sign > 0):
            x = quantile_at(self.base, node_for(_signed_logit).over([q, self.place.put(sign)]))
        if x is None:
            x = self._either_way(
                sign, lambda: base.icdf(q), lambda: base.icdf(node_for(_complement).over([q]))
            )
            x = self.read(x)
            if magnifies and (point := self.rounded(x, 0)):
                point.error = node_for(_error_at_level).over([q]).array
                return self.place.put(self._push_rounded(point, False, 0, None, False)[0])
        return self.place.put(self.push(x, False, inside=False)[0])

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
