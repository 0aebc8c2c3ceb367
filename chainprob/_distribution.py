"""The base class of every distribution."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, _random, constraints
from chainprob._arrays import ArrayLike
from chainprob._cache import CACHE, Holder, cached_property, reachable
from chainprob.functions import elementwise, joint_log, safe_exp, safe_log
from chainprob.kernels import Shape, formula, ops

if TYPE_CHECKING:
    from typing_extensions import Self


@elementwise
@formula
def _sqrt(x: Any) -> Any:
    return ops.sqrt(x)


_BY_SAMPLES = "estimate it from sample(n)"
_INSTEAD: dict[str, tuple[tuple[str, ...], str]] = {
    "mean": (("median", "mode"), _BY_SAMPLES),
    "mode": (("median", "mean"), "take the best of sample_and_log_prob(n)"),
    "median": (("mean", "mode"), _BY_SAMPLES),
    "variance": (("interval",), _BY_SAMPLES),
    "stddev": (("interval",), _BY_SAMPLES),
    "covariance": (("variance",), _BY_SAMPLES),
    "entropy": ((), "estimate it as minus the mean log-probability of sample_and_log_prob(n)"),
    "crps": ((), "score draws of each entry with Empirical(samples).crps(x), or use log_prob"),
    "log_prob": ((), "write log_prob(x) in the subclass"),
    "sample_n": ((), "write sample_n(n) in the subclass"),
}
"""For each method that can be missing: the members that may serve, and the last resort."""


def instead(d: Any, name: str) -> str:
    """What to use where ``d`` has no ``name``."""

    def defines(member: str) -> bool:
        found = getattr(type(d), member, None)
        bases = Distribution, chainer.Distribution
        if found is not None and all(found is not getattr(base, member, None) for base in bases):
            return True
        derived = isinstance(d, Distribution) and member in ("median", "interval")
        return derived and name != "median" and defines("icdf") and has_quantiles()

    def has_quantiles() -> bool:
        return d._has_quantiles if hasattr(type(d), "_has_quantiles") else not d.event_shape

    others, last = _INSTEAD.get(name, ((), _BY_SAMPLES))
    offered = " or ".join(filter(defines, others))
    return f"use {offered}, or {last}" if offered else last


def lacks(d: Any, name: str) -> NotImplementedError:
    return NotImplementedError(f"{type(d).__name__} does not define {name}: {instead(d, name)}")


@contextlib.contextmanager
def needed_for(d: Any, name: str) -> Iterator[None]:
    """Around the use of a method from which ``name`` is derived."""
    try:
        yield
    except NotImplementedError as error:
        why = str(error).partition(": ")[0].partition(", so it has no ")[0]
        why = why or f"{type(d).__name__} lacks a method"
        raise NotImplementedError(f"{why}, so it has no {name}: {instead(d, name)}") from None


class assignable(property):
    """A property that gives way to an attribute which a subclass stores under the same name."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        own = getattr(instance, "__dict__", {})
        name = self.fget.__name__  # type: ignore[union-attr]
        return own[name] if name in own else super().__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.fget.__name__] = value  # type: ignore[union-attr]


def _library() -> Any:
    from chainprob import distributions  # it builds on this module

    return distributions


class Distribution(chainer.Distribution):
    """A batch of probability distributions.

    A subclass needs only ``sample_n(n)`` and ``log_prob(x)``. The other methods are derived from
    what it defines, and raise ``NotImplementedError`` where they cannot be.
    """

    has_rsample: bool | None = None
    """Whether samples carry pathwise gradients. With None, :meth:`rsample` inspects the draw."""

    is_circular = False
    """Whether values are angles: samples are then wrapped, and the variance is circular."""

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of independent distributions."""
        return self._observed_shapes[0]

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw from one distribution."""
        return self._observed_shapes[1]

    @cached_property
    def _observed_shapes(self) -> tuple[Shape, Shape]:
        if self.__dict__.get("_observing"):
            raise NotImplementedError(
                f"{type(self).__name__} uses its shapes to draw and score, "
                "so it must define batch_shape and event_shape"
            )
        self.__dict__["_observing"] = True
        try:
            with chainer.no_backprop_mode(), on_own_device(self):
                x = draw(self, (1,), self.xp.random.default_rng(0))
                batch_shape = self.log_prob(x).shape[1:]
        finally:
            del self.__dict__["_observing"]
        return batch_shape, x.shape[1 + len(batch_shape) :]

    @property
    def params(self) -> dict[str, Variable]:
        """The parameters, by name."""
        return {name: value for name, value in reachable(self) if isinstance(value, Variable)}

    @property
    def xp(self) -> Any:
        """The array module of the parameters: ``numpy`` or ``cupy``."""
        return chainer.backend.get_array_module(*(value for _, value in reachable(self)))

    @property
    def domain(self) -> constraints.Constraint:
        """The support, as a constraint."""
        ndim = len(self.event_shape)
        return constraints.Independent(constraints.real, ndim) if ndim else constraints.real

    @property
    def stddev(self) -> Variable:
        """The standard deviation."""
        with needed_for(self, "stddev"):
            return _sqrt(self.variance)

    @property
    def covariance(self) -> Variable:
        """The covariance; for a scalar event, the variance."""
        if self.event_shape:
            raise self._lacks("covariance")
        return self.variance

    @property
    def mean(self) -> Variable:
        """The mean."""
        raise self._lacks("mean")

    @property
    def variance(self) -> Variable:
        """The variance."""
        raise self._lacks("variance")

    @property
    def mode(self) -> Variable:
        """The most probable value."""
        raise self._lacks("mode")

    @assignable
    def median(self) -> Variable:
        """``icdf(0.5)``; for an event with several entries, that of each."""
        with needed_for(self, "median"):
            return icdf_of(self, 0.5)

    @property
    def entropy(self) -> Variable:
        """The entropy, in nats."""
        raise self._lacks("entropy")

    def log_prob(self, x: ArrayLike) -> Variable:
        """The log density or log mass at ``x``; ``-inf`` outside the support."""
        raise self._lacks("log_prob")

    def _summed_log_prob(self, x: ArrayLike, ndim: int) -> Variable:
        """``log_prob`` summed over trailing axes, which a family can do inside its kernel."""
        return joint_log(self.log_prob(x), ndim)

    def prob(self, x: ArrayLike) -> Variable:
        """The density or mass at ``x``."""
        return safe_exp(self.log_prob(x))

    def cdf(self, x: ArrayLike) -> Variable:
        """The probability of a value of at most ``x``."""
        raise self._lacks("cdf")

    def icdf(self, x: ArrayLike) -> Variable:
        """The smallest value whose cdf reaches ``x``."""
        raise self._lacks("icdf")

    def log_cdf(self, x: ArrayLike) -> Variable:
        """The logarithm of :meth:`cdf`."""
        return safe_log(self._needing("log_cdf", self.cdf, x))

    def survival_function(self, x: ArrayLike) -> Variable:
        """The probability of a value above ``x``."""
        return 1 - self._needing("survival_function", self.cdf, x)

    def log_survival_function(self, x: ArrayLike) -> Variable:
        """The logarithm of :meth:`survival_function`."""
        return safe_log(self._needing("log_survival_function", self.survival_function, x))

    def log_interval_prob(self, low: ArrayLike, high: ArrayLike) -> Variable:
        """The log-probability of a value above ``low`` and at most ``high``.

        This is ``log(cdf(high) - cdf(low))``, and keeps its digits in a tail or a narrow interval.
        Either bound may be infinite. An empty interval gives ``-inf``.
        """
        if self.event_shape:
            raise self._lacks("log_interval_prob")
        return _library().log_interval_prob(self, low, high)

    def interval(self, level: ArrayLike) -> tuple[Variable, Variable]:
        """The ends of the central interval that holds the share ``level`` of the mass.

        They are the quantiles at ``(1 - level) / 2`` and ``(1 + level) / 2``, entry by entry.
        """
        levels = _library().central_levels(self, level)
        with needed_for(self, "interval"):
            return icdf_of(self, levels[0]), icdf_of(self, levels[1])

    def crps(self, x: ArrayLike) -> Variable:
        r"""The continuous ranked probability score of the outcome ``x``. Lower is better.

        .. math:: \int_{-\infty}^x F(t)^2 \, dt + \int_x^\infty (1 - F(t))^2 \, dt

        It has the units of ``x``. Over the entries of an ``Independent`` event it is summed, as
        ``log_prob`` is.
        """
        return _library().crps(self, x)

    def detach(self) -> Self:
        """A copy that passes no gradient to the parameters, and follows no later update of them.

        Gradients still reach the data that it scores.
        """
        return _library().detached(self)

    def _widened(self) -> Any:
        """This distribution on float64 copies of its parameters, if it can be."""
        return self

    def _strict(self) -> Any:
        """This distribution, scoring nothing off its support as ``Bernoulli`` does."""
        return self

    def perplexity(self, x: ArrayLike = None) -> Variable:
        """``exp(entropy)``, or given data, ``exp(-log_prob(x))``."""
        return safe_exp(self.entropy if x is None else -self.log_prob(x))

    def sample_n(self, n: int) -> Variable:
        """Draw ``n`` samples, stacked along a new first axis."""
        raise self._lacks("sample_n")

    def sample(self, sample_shape: int | Shape = (), rng: Any = None) -> Variable:
        """Draw an array of shape ``sample_shape + batch_shape + event_shape``.

        Args:
            sample_shape: An int or a tuple of ints.
            rng: A NumPy or CuPy ``Generator``. Without one, ``numpy.random.seed`` or
                ``cupy.random.seed`` fixes the draws.
        """
        return _draw_by_sample_n(self, _arrays.as_shape(sample_shape, "sample_shape"), rng)

    def rsample(self, sample_shape: int | Shape = (), rng: Any = None) -> Variable:
        """The same as :meth:`sample`, but raise where no pathwise gradient exists."""
        if self.has_rsample:
            return self.sample(sample_shape, rng)
        from chainprob.distributions import with_implicit_draws  # it builds on this class

        if (implicit := with_implicit_draws(self)).has_rsample:  # there is a mixture inside
            return implicit.sample(sample_shape, rng)
        if self.has_rsample is None:
            x = self.sample(sample_shape, rng)
            wanted = any(getattr(value, "requires_grad", False) for _, value in reachable(self))
            detached = wanted and chainer.config.enable_backprop and not x.requires_grad
            if x.dtype.kind == "f" and not detached:
                return x
        raise NotImplementedError(
            f"{type(self).__name__} has no pathwise gradient: use sample(), with a "
            "score-function estimator"
        )

    def sample_and_log_prob(
        self, sample_shape: int | Shape = (), rng: Any = None
    ) -> tuple[Variable, Variable]:
        """Return a sample and its log-probability."""
        x = draw(self, _arrays.as_shape(sample_shape, "sample_shape"), rng)
        return x, self.log_prob(x)

    def expand(self, batch_shape: int | Shape) -> Distribution:
        """This distribution broadcast to ``batch_shape``, with independent draws throughout."""
        shape = _arrays.as_shape(batch_shape, "batch_shape")
        owner = f"{type(self).__name__}.expand"
        if _arrays.broadcast_shape(owner, {"batch": self.batch_shape, "new": shape}) != shape:
            raise ValueError(f"{owner}: cannot shrink batch shape {self.batch_shape} to {shape}")
        return self._expanded(shape)

    def __getitem__(self, index: Any) -> Distribution:
        """Index the batch, as NumPy would an array of ``batch_shape``."""
        items = tuple(map(_own_index, index if isinstance(index, tuple) else (index,)))
        try:
            shape = np.broadcast_to(np.zeros((), bool), self.batch_shape)[items].shape
        except IndexError as error:
            name = type(self).__name__
            raise IndexError(f"{name} has batch shape {self.batch_shape}: {error}") from None
        return self._indexed(items, shape)

    def _expanded(self, shape: Shape) -> Distribution:
        from chainprob._batch_view import BatchView  # a subclass of this class

        return BatchView(self, np.broadcast_to(BatchView.whole(self), shape))

    def _indexed(self, index: tuple[Any, ...], shape: Shape) -> Distribution:
        from chainprob._batch_view import BatchView

        return BatchView(self, BatchView.whole(self)[index])

    def clear_cache(self) -> None:
        """Forget every cached value. Call it after writing into a parameter's array."""
        for _, value in list(reachable(self)):
            getattr(value, "__dict__", {}).pop(CACHE, None)
            if isinstance(value, Holder):
                value.forget()

    def _needing(self, name: str, source: Any, x: ArrayLike) -> Variable:
        with needed_for(self, name):
            return source(x)

    def _lacks(self, name: str) -> NotImplementedError:
        return lacks(self, name)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={summarise(value)}" for name, value in self.params.items())
        return f"{type(self).__name__}({shown})"


# These three take any distribution, whatever it may mean by the names that Chainer's lack.
def icdf_of(d: Any, q: ArrayLike) -> Variable:
    return _library().taking_numbers(d).icdf(q)


def median_of(d: Any) -> Variable:
    own = getattr(d, "median", None)
    if isinstance(own, Variable) and own.shape == (*d.batch_shape, *d.event_shape):
        return own
    with needed_for(d, "median"):
        return icdf_of(d, 0.5)


def crps_of(d: Any, x: ArrayLike) -> Variable:
    is_method = inspect.ismethod(own := getattr(d, "crps", None))
    return own(x) if is_method else _library().crps(d, x)  # type: ignore[misc]


def entry_levels(q: ArrayLike, event: Shape) -> ArrayLike:
    """Levels against the entries of an event. For a single entry they may come as its cdf does."""
    if not event or math.prod(event) != 1:
        return q
    given = _arrays.read(q, "icdf: x")
    if given.shape[-len(event) :] in ((), event):
        return q
    shape = given.shape + event
    if isinstance(given, Variable):
        return F.reshape(given, shape)
    return given.array.reshape(shape).tolist()


def require_distribution(owner: str, name: str, value: Any) -> None:
    if not isinstance(value, chainer.Distribution):
        raise TypeError(
            f"{owner}: {name} must be a distribution, not {_arrays.type_name(type(value))}"
        )


def summarise(value: Any, precision: int | None = 4) -> str:
    """A few numbers in full, and anything larger or on a GPU by its dtype and shape."""
    array = value.array if isinstance(value, Variable) else value
    if isinstance(array, np.ndarray) and array.size <= 6:
        mode: Any = "unique" if precision is None else "maxprec"
        text = np.array2string(array, separator=", ", precision=precision, floatmode=mode)
        return " ".join(text.split())
    return f"<{array.dtype} {array.shape}>" if hasattr(array, "shape") else repr(array)


def _own_index(item: Any) -> Any:
    """A host copy of an index array, so that later writes to the original change nothing."""
    item = item.array if isinstance(item, Variable) else item
    if isinstance(item, list):
        return np.array(item) if item else np.zeros(0, np.intp)
    if isinstance(item, np.ndarray | chainer.backends.cuda.ndarray):
        return chainer.backends.cuda.to_cpu(item).copy()
    return item


def on_own_device(distribution: Any) -> Any:
    """A context in which new arrays and generators go where the parameters are."""
    held = reachable(distribution) if chainer.backends.cuda.available else ()
    arrays = (value.array if isinstance(value, Variable) else value for _, value in held)
    return chainer.backends.cuda.get_device_from_array(*arrays)


@functools.lru_cache(maxsize=256)
def _takes_rng(function: Any) -> bool:
    return "rng" in inspect.signature(function).parameters


def _call_with_rng(distribution: Any, method: str, argument: Any, rng: Any) -> Variable:
    function = getattr(type(distribution), method)
    if _takes_rng(function):
        x = function(distribution, argument, **({} if rng is None else {"rng": rng}))
    else:
        state = contextlib.nullcontext() if rng is None else _random.global_state_from(rng)
        with on_own_device(distribution), state:
            x = function(distribution, argument)
    return chainer.as_variable(x)


def _draw_by_sample_n(distribution: Distribution, shape: Shape, rng: Any) -> Variable:
    x = _call_with_rng(distribution, "sample_n", math.prod(shape), rng)
    return x if len(shape) == 1 else F.reshape(x, shape + x.shape[1:])


def draw(distribution: chainer.Distribution, shape: Shape, rng: Any) -> Variable:
    """Sample from any distribution, even one whose methods know nothing of ``rng``."""
    return _call_with_rng(distribution, "sample", shape, rng)
