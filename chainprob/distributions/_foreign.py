"""Lets a wrapper rely on the library's rules in a distribution that was written elsewhere."""

from __future__ import annotations

import inspect
import math
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, quietly_on, surely
from chainprob._batch_view import BatchView
from chainprob._cache import reachable
from chainprob._distribution import Distribution, crps_of, draw, lacks, median_of
from chainprob.distributions._core.parametric import Parametric
from chainprob.distributions.independent import Independent
from chainprob.functions import choose, kept_where, safe_log
from chainprob.kernels import INF, NAN

_INTEGERS = constraints.Interval(-math.inf, math.inf, "neither", integer=True)
_SUPPORTS = {
    "real": constraints.real,
    "positive": constraints.positive,
    "[0, 1]": constraints.unit_interval,
    "{0, 1}": constraints.binary,
    "non negative integer": constraints.count,
    "positive integer": constraints.Interval(1, math.inf, "left", integer=True),
}
_PROBES = 32
_WHOLE_BY_ROUNDING = 2.0**20


def first_array(part: Any) -> Variable | None:
    """A float array that shows a distribution's dtype and device. Variables say it best."""
    held = [v for _, v in reachable(part) if getattr(v, "dtype", np.dtype(int)).kind == "f"]
    found = next((v for v in held if isinstance(v, Variable)), held[0] if held else None)
    return found if found is None else chainer.as_variable(found)


def adopted(part: Any) -> Any:
    """``part`` itself if it is one of the library's, else its adapter."""
    if isinstance(part, Adopted) and hasattr(part.base, "_law"):  # as older pickles hold it
        return part.base
    inner = part
    while isinstance(inner, Independent | BatchView):
        inner = inner.distribution if isinstance(inner, Independent) else inner.base
    return (
        part if isinstance(inner, Parametric | Adopted) or hasattr(inner, "_law") else Adopted(part)
    )


def taking_numbers(part: Any) -> Any:
    """``part``, or its adapter unless the library wrote its ``icdf``, which then reads anything."""
    method = type(part).icdf
    is_ours = method.__module__.startswith("chainprob.")
    return part if is_ours else Adopted(part)


def _forwarded(name: str) -> Any:
    def read(self: Adopted) -> Any:
        try:
            with np.errstate(all="ignore"):
                return getattr(self.base, name)
        except NotImplementedError:
            raise self._lacks(name) from None

    return property(read)


class Adopted(Distribution):
    """Converts and broadcasts data for ``base``, and keeps from it what is outside its support."""

    def __init__(self, base: Any) -> None:
        self.base = base
        self.has_rsample = getattr(base, "has_rsample", None)
        self.is_circular = getattr(base, "is_circular", False)

    batch_shape: Any = property(lambda self: tuple(self.base.batch_shape))
    event_shape: Any = property(lambda self: tuple(self.base.event_shape))
    support = _forwarded("support")
    mean = _forwarded("mean")
    mode = _forwarded("mode")
    entropy = _forwarded("entropy")
    variance = _forwarded("variance")
    _covariance = _forwarded("covariance")

    @property
    def covariance(self) -> Variable:
        return self._covariance if self.event_shape else self.variance

    def _lacks(self, name: str) -> NotImplementedError:
        return lacks(self.base, name)

    @property
    def domain(self) -> constraints.Constraint:
        """The declared one, or what ``support`` or else a few draws reveal."""
        base = self.base
        if inspect.getattr_static(base, "domain", Distribution.domain) is not Distribution.domain:
            return base.domain
        if self.event_shape:
            return super().domain
        try:
            support = base.support
        except NotImplementedError:
            support = None
        if support == "[low, high]" and isinstance(base, chainer.distributions.Uniform):
            return constraints.Interval(base.low, base.high)
        if isinstance(base, chainer.distributions.Pareto):
            return constraints.Interval(base.scale, math.inf, "left")
        if isinstance(base, chainer.distributions.Categorical):
            return constraints.Interval(0, base.p.shape[-1] - 1, integer=True)
        if support in _SUPPORTS:
            return _SUPPORTS[support]
        if "_drawn_domain" not in vars(self):
            x = cuda.to_cpu(self._points(_PROBES)).astype(np.float64)
            whole = (x == np.floor(x)).all() and (abs(x) < _WHOLE_BY_ROUNDING).any()
            self._drawn_domain = _INTEGERS if whole else constraints.real
        return self._drawn_domain

    def _points(self, count: int) -> Any:
        """Values in the support, which leave the global random state alone."""
        with chainer.no_backprop_mode():
            return self.sample_n(count, self.xp.random.default_rng(0)).array

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        with np.errstate(all="ignore"):
            return draw(self.base, (n,), rng)

    def _read(self, x: ArrayLike, method: str) -> Variable:
        owner = f"{type(self.base).__name__}.{method}"
        x, like = _arrays.read(x, f"{owner}: x"), first_array(self.base)
        if isinstance(x, _arrays.Literal):
            device = _arrays.CPU if like is None else _arrays.device_of(like.array)
            x = _arrays.constant(x.array, device)
        if x.dtype.kind == "f" or not self.domain.discrete:
            dtype = np.result_type(x.dtype, np.float32) if like is None else like.dtype
            with np.errstate(all="ignore"):
                x = _arrays.as_float(x, dtype, None) if x.dtype.kind != "f" else F.cast(x, dtype)
        shapes = {"x": x.shape, "batch and event shape": self.batch_shape + self.event_shape}
        return F.broadcast_to(x, _arrays.broadcast_shape(owner, shapes))

    def _call(self, method: str, x: Variable) -> Variable:
        try:
            with np.errstate(all="ignore"):
                # Chainer's default logarithms have a NaN gradient at 0.
                default = getattr(chainer.Distribution, method)
                inherited = getattr(type(self.base), method) is default
                if inherited and method in ("log_cdf", "log_survival_function"):
                    return safe_log(self._call(method.removeprefix("log_"), x))
                return chainer.as_variable(getattr(self.base, method)(x))
        except NotImplementedError as error:
            if method == "survival_function":  # many of Chainer's classes have only a cdf
                return 1 - self._call("cdf", x)
            raise (error if str(error) else self._lacks(method)) from None

    def _call_where(self, method: str, x: Variable, inside: Any, otherwise: Any) -> Variable:
        """``method`` where ``inside`` holds, and the constants ``otherwise`` elsewhere."""
        if surely(inside):
            return self._call(method, x)
        with quietly_on(x.array) as xp:
            inside = xp.asarray(inside)
            kept = inside.reshape(inside.shape + (1,) * len(self.event_shape))
            filler = self._points(1).reshape(self.batch_shape + self.event_shape)
            value = self._call(method, kept_where(x, kept, filler))
            return choose(inside, value, xp.asarray(otherwise), value.dtype)

    def _within(self, method: str, x: Variable, inside: Any, otherwise: Any) -> Variable:
        """The same, and a result that is not finite has a gradient of 0 where it would be NaN."""
        value = self._call_where(method, x, inside, otherwise)
        if not (value.requires_grad and chainer.config.enable_backprop):
            return value
        with quietly_on(x.array) as xp:
            finite = xp.isfinite(value.array)
            if surely(finite | ~inside):
                return value
            return self._call_where(method, x, inside & finite, value.array)

    def log_prob(self, x: ArrayLike) -> Variable:
        x, domain, ndim = self._read(x, "log_prob"), self.domain, len(self.event_shape)
        with quietly_on(x.array) as xp:
            inside = domain.holds(x.array)
            inside = inside.all(axis=tuple(range(domain.event_ndim - ndim, 0)))
            missing = (x.array != x.array).any(axis=tuple(range(-ndim, 0)))
            return self._within("log_prob", x, inside, xp.where(missing, NAN, -INF))

    def _tail(self, method: str, x: ArrayLike, below: float, above: float) -> Variable:
        x, domain = self._read(x, method), self.domain
        if self.event_shape:
            return self._call(method, x)
        low, high = getattr(domain, "low", -INF), getattr(domain, "high", INF)
        with quietly_on(x.array) as xp:
            at = x.array
            if type(domain) is constraints.Interval and domain.discrete and x.dtype.kind == "f":
                x = Variable(xp.asarray(xp.floor(at)), requires_grad=False)
            is_below = (at < low) | (at == -INF) if domain.discrete else at <= low
            edge = xp.where(at >= high, above, xp.where(is_below, below, NAN))
            return self._within(method, x, (at < high) & ~is_below, edge)

    def cdf(self, x: ArrayLike) -> Variable:
        return self._tail("cdf", x, 0, 1)

    def log_cdf(self, x: ArrayLike) -> Variable:
        return self._tail("log_cdf", x, -INF, 0)

    def survival_function(self, x: ArrayLike) -> Variable:
        return self._tail("survival_function", x, 1, 0)

    def log_survival_function(self, x: ArrayLike) -> Variable:
        return self._tail("log_survival_function", x, 0, -INF)

    def icdf(self, x: ArrayLike) -> Variable:
        return self._call("icdf", self._read(x, "icdf"))

    median: Any = property(lambda self: median_of(self.base))

    def crps(self, x: ArrayLike) -> Variable:
        return crps_of(self.base, self._read(x, "crps"))

    def __repr__(self) -> str:
        return repr(self.base)


_View = BatchView  # the name in released pickles
