"""The distribution of a transformed draw."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, at_index, first_index
from chainprob._batch_view import indexable
from chainprob._cache import CACHE, reachable
from chainprob._distribution import Distribution, draw, instead, require_distribution
from chainprob._kl import MissingKLError, kl_divergence, register_kl
from chainprob.distributions._bases.scored_noise import keeps_methods
from chainprob.distributions._core import digits
from chainprob.distributions._entrywise import Folded, OneCoordinate, entries, is_entrywise
from chainprob.distributions._foreign import Adopted
from chainprob.distributions._laws import methods
from chainprob.distributions._laws.law import Context, Law
from chainprob.distributions._laws.leaves import Density, law_of
from chainprob.distributions._laws.mapped import Mapped, MappedDensity
from chainprob.distributions._laws.quantiles import icdf
from chainprob.distributions._pushforward import Pushforward
from chainprob.distributions.delta import Delta
from chainprob.distributions.independent import Independent
from chainprob.functions import as_dtype, node_for
from chainprob.kernels import INF, Expr, Shape, cached_attribute, formula
from chainprob.transforms import (
    Abs,
    Compose,
    ElementwiseTransform,
    MixesEntries,
    Point,
    Transform,
    check_keeps_events,
    declared_support,
    draw_point,
    flattened,
    innermost,
    log_prob_at,
    negative,
    own_variables,
    stddev_through,
    with_log_det,
)


@formula
def _variance(stddev: Expr) -> Expr:
    return stddev * stddev


def _broadcast(value: Variable, shape: Shape) -> Variable:
    shape = np.broadcast_shapes(value.shape, shape)
    return value if value.shape == shape else F.broadcast_to(value, shape)


def _tail(name: str) -> Any:
    def method(self: TransformedDistribution, x: ArrayLike) -> Variable:
        pushforward, y = self._read_data(x, name)
        if self._event_shape:
            return getattr(self._by_entry(name, y), name)(y)
        if self._has_atoms:
            with self._law_for(pushforward, y) as law:
                return methods.tail(law, name, y, pushforward.place.dtype)
        return pushforward.tail(name, y, self._batch_shape)

    method.__name__, method.__doc__ = name, getattr(Distribution, name).__doc__
    return method


@digits.keep_digits
class TransformedDistribution(Distribution):
    r"""The distribution of :math:`y = f(x)`, where :math:`x` is drawn from ``base``.

    .. math:: p(y) = p_\text{base}(f^{-1}(y)) \left|\det \frac{\partial f^{-1}}{\partial y}\right|

    A discrete base has no such factor. The cdf, its tails, ``icdf`` and ``crps`` need a monotone
    map of scalars, or of independent entries as in :class:`Independent`; any bijection of event
    shape (1,) is one. The moments and the entropy need an affine map. ``sample_and_log_prob``
    takes no inverse, so it is exact even where the map saturates.

    Args:
        base: Any Chainer or chainprob distribution. Its events must have at least the rank that
            the transforms map: see :class:`Independent`.
        transforms: A :class:`~chainprob.transforms.Transform`, or lists of them nested to any
            depth, applied first to last. Their parameters broadcast into ``batch_shape``.
        validate_args: Whether to read array bounds, to check that the base stays in the domain of
            the transforms. By default that is done on the CPU, and on a GPU only in debug mode.

    >>> T = chainprob.transforms
    >>> d = D.TransformedDistribution(D.Normal(0, 1), [T.Exp(), T.Affine(1, [2, -2])])
    >>> d.batch_shape, d.cdf([3, -1]).array.tolist()
    ((2,), [0.5, 0.5])
    """

    def __init__(
        self, base: chainer.Distribution, transforms: Any, *, validate_args: bool | None = None
    ) -> None:
        owner = type(self).__name__
        require_distribution(owner, "base", base)
        parts = list(flattened(transforms, owner))
        shape = tuple(base.batch_shape)
        if type(base) is TransformedDistribution:
            base, parts = base._base, [*base.transforms, *parts]
        self._base: Any = base
        self._chain = Compose(parts)
        self._batch_shape, self._event_shape = self._find_shapes(shape)
        self._counts = _draws_whole_numbers(base)
        pushforward = self._now()
        on_host = pushforward.place.device is _arrays.CPU
        read_arrays = _arrays.should_validate(validate_args, on_host)
        pushforward.check_domains(read_arrays)
        self._check_atoms(pushforward, read_arrays)

    def _find_shapes(self, batch: Shape) -> tuple[Shape, Shape]:
        event = tuple(self._base.event_shape)
        for part in self.transforms:
            takes, gives = part._ranks
            if takes > len(event):
                raise ValueError(
                    f"{type(self).__name__}: {part!r} maps events of rank {takes}, but gets batch "
                    f"shape {batch} and event shape {event}; join batch axes with Independent"
                )
            mapped = tuple(part.forward_shape(batch + event))
            check_keeps_events(part, batch + event, mapped, len(event))
            split = len(mapped) - (len(event) + gives - takes)
            batch, event = mapped[:split], mapped[split:]
        return batch, event

    @property
    def base(self) -> Any:
        """The distribution that is transformed. A transformed base is merged into this one."""
        return self._base

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The transforms, first to last, with lists and compositions flattened."""
        return self._chain.parts

    @property
    def batch_shape(self) -> Shape:
        return self._batch_shape

    @property
    def event_shape(self) -> Shape:
        return self._event_shape

    has_rsample: Any = property(lambda self: getattr(self._base, "has_rsample", None))

    @property
    def params(self) -> dict[str, Variable]:
        """The base's parameters, and the transforms' Variables as ``"transforms[0].loc"``."""
        return dict(self._base.params) | {
            f"transforms[{index}].{name}": value
            for index, part in enumerate(self.transforms)
            for name, value in own_variables(part).items()
        }

    @property
    def xp(self) -> Any:
        return self._now().place.device.xp

    @property
    def domain(self) -> constraints.Constraint:
        return self._now().domain(self._can_give if self._has_atoms else None)

    def _can_give(self, y: Any) -> Any:
        y = chainer.as_variable(y)
        with chainer.no_backprop_mode(), self._law_for(self._now(y), y) as law:
            return law.can_give(y)

    @property
    def support(self) -> str:
        """The domain, in words."""
        return repr(self.domain)

    def _now(self, data: Variable | None = None) -> Pushforward:
        return Pushforward(self._base, self._chain, self._counts, data)

    @cached_attribute
    def _has_atoms(self) -> bool:
        """Whether this is a distribution of scalars with atoms, which its law then answers for."""
        if self._event_shape or self._base.event_shape or not self._chain.bijective:
            return False
        pushforward = self._now()
        with chainer.no_backprop_mode(), methods.context_of(*pushforward.place) as context:
            return law_of(pushforward.base, context).has_atoms

    def _check_atoms(self, pushforward: Pushforward, read_arrays: bool) -> None:
        owner, inner = type(self).__name__, innermost(pushforward.base)
        if (
            not (hasattr(inner, "_law") or pushforward.discrete or isinstance(inner, Delta))
            or inner.event_shape
        ):
            return
        with chainer.no_backprop_mode(), methods.context_of(*pushforward.place) as context:
            base = law_of(inner, context)
            if base.has_atoms and not (self._has_atoms or pushforward.discrete):
                raise ValueError(
                    f"{owner}: {type(inner).__name__} has a point mass on a continuous support, so "
                    "it needs a bijection of scalars; transform first, then join with Independent"
                )
            if self._has_atoms and read_arrays:
                law = Mapped(self, context, base, pushforward)
                for end in base.ends():
                    value, is_mass = base.score(law.variable(end))
                    lost = is_mass & (value.array > -INF) & ~(abs(law.forward(end).array) < INF)
                    if (index := first_index(lost)) is not None:
                        raise ValueError(
                            f"{owner}: {list(self.transforms)} has no finite value at an end of "
                            f"{type(inner).__name__} that has a point mass{at_index(index)}"
                        )

    def _law(self, context: Context) -> Law:
        pushforward = self._now()
        if not self._has_atoms and (self._base.event_shape or self._chain.sign is None):
            return Density(self, context, self.domain)
        mapped = Mapped(self, context, law_of(pushforward.base, context), pushforward)
        return mapped if self._has_atoms else MappedDensity(self, context, mapped)

    @contextlib.contextmanager
    def _law_for(self, pushforward: Pushforward, *data: Variable) -> Iterator[Mapped]:
        with methods.context_of(*pushforward.place, *data) as context:
            yield Mapped(self, context.wide, law_of(pushforward.base, context.wide), pushforward)

    def _read_data(self, x: ArrayLike, method: str) -> tuple[Pushforward, Variable]:
        owner, event = f"{type(self).__name__}.{method}", self._event_shape
        given = _arrays.read(x, f"{owner}: x")
        split = len(given.shape) - self._chain._ranks[1]
        if split < 0 or given.shape[split:] != event[len(event) - self._chain._ranks[1] :]:
            raise ValueError(f"{owner}: x has shape {given.shape}, but the event shape is {event}")
        shapes = {"x": given.shape, "batch and event": self._batch_shape + event}
        shape = _arrays.broadcast_shape(owner, shapes)
        if shape[len(shape) - len(event) :] != event:
            raise ValueError(f"{owner}: x has shape {given.shape}, but the event shape is {event}")
        is_array = isinstance(given, Variable)
        pushforward = self._now(given if is_array else None)
        if self._has_atoms:  # the law needs to see how the data were rounded
            return pushforward, given if is_array else _arrays.constant(
                given.array, pushforward.place.device
            )
        y = pushforward.read(given if is_array else given.array)
        return pushforward, _broadcast(y, event)

    def log_prob(self, x: ArrayLike) -> Variable:
        pushforward, y = self._read_data(x, "log_prob")
        if self._has_atoms:
            with self._law_for(pushforward, y) as law:
                return methods.log_prob(law, y, pushforward.place.dtype)
        return pushforward.log_prob(y, self._batch_shape)

    def _log_prob_at(self, point: Point) -> Variable | None:
        pushforward = self._now(point.free)
        if self._has_atoms or not pushforward.reads(point):
            return None
        return pushforward.log_prob(point, self._batch_shape)

    def _logit_cdf_at(self, x: Any) -> Variable | None:
        if self._has_atoms or not (isinstance(x, Point) and self._now(x.free).reads(x)):
            return None
        return _broadcast(self._now(x.free).logit_cdf(x), self._batch_shape)

    cdf = _tail("cdf")
    log_cdf = _tail("log_cdf")
    survival_function = _tail("survival_function")
    log_survival_function = _tail("log_survival_function")

    @property
    def _has_quantiles(self) -> bool:
        return self._event_shape == tuple(self._base.event_shape) and is_entrywise(
            self._base, self.transforms
        )

    def _by_entry(self, method: str, data: ArrayLike = None) -> Independent:
        """The same distribution, built from one of scalars."""
        if not self._has_quantiles:
            raise NotImplementedError(
                f"{type(self).__name__} has {method} only for scalars, or independent entries, "
                f"under transforms that have a sign, not for event shape {self._event_shape} "
                f"under {list(self.transforms)}: {instead(self, method)}"
            )
        now = self._now(data if isinstance(data, Variable) else None)
        d = TransformedDistribution(
            *entries(now.base, self.transforms, now.place), validate_args=False
        )
        return Independent(d.expand(self._batch_shape + self._event_shape), len(self._event_shape))

    def _monotone(self) -> Any:
        """The same distribution of scalars, with no fold among its maps and a sign for each."""
        if self._chain.sign is not None or any(part._ranks != (0, 0) for part in self.transforms):
            return self
        now, make = self._now(), functools.partial(TransformedDistribution, validate_args=False)
        d = make(now.base, [])
        for part in self.transforms:
            if isinstance(part, Abs) and not (now.discrete or d._has_atoms):
                d = make(Folded(d, make(d, part)), [])
            else:
                is_unsigned = part.sign is None and part.bijective
                d = make(d, OneCoordinate(part, now.place) if is_unsigned else part)
        return d.expand(self._batch_shape)

    def log_interval_prob(self, low: ArrayLike, high: ArrayLike) -> Variable:
        if not self._event_shape:
            return super().log_interval_prob(low, high)
        for bound in low, high:
            self._read_data(bound, "log_interval_prob")
        return self._by_entry("log_interval_prob").log_interval_prob(low, high)

    def crps(self, x: ArrayLike) -> Variable:
        if not self._event_shape:
            return Distribution.crps(self._monotone(), x)
        self._read_data(x, "crps")  # only for its checks: the score keeps the data's digits
        return self._by_entry("crps", x).crps(x)

    def icdf(self, x: ArrayLike) -> Variable:
        if self._event_shape:
            return self._by_entry("icdf", x).icdf(x)
        pushforward, q = self._read_data(x, "icdf")
        if self._has_atoms:
            with self._law_for(pushforward) as law:
                return _broadcast(
                    as_dtype(icdf(law, q), pushforward.place.dtype), self._batch_shape
                )
        return _broadcast(pushforward.quantile(q), self._batch_shape)

    def _draw(self, sample_shape: int | Shape, rng: Any, scored: bool) -> tuple[Variable, Any]:
        shape, pushforward = _arrays.as_shape(sample_shape, "sample_shape"), self._now()
        base, log_prob = pushforward.base, None
        if tuple(base.batch_shape) != self._batch_shape:
            base = indexable(base).expand(self._batch_shape)
        x: Any = (
            draw_point(base, shape, rng)
            if pushforward.wants_points and not self._has_atoms
            else None
        )
        if x is not None:
            log_prob = log_prob_at(base, x) if scored else None
        elif scored and isinstance(base, Distribution):
            x, log_prob = base.sample_and_log_prob(shape, **({} if rng is None else {"rng": rng}))
        else:
            x = draw(base, shape, rng)
            with np.errstate(all="ignore"):  # a draw may have rounded onto a bound
                log_prob = base.log_prob(x) if scored else None
        start = x if isinstance(x, Point) else pushforward.draw_as_value(x)
        y, log_det = pushforward.push(start, scored)
        if self._has_atoms:
            with self._law_for(pushforward) as law:
                y = as_dtype(law.on_atoms(x, y), y.dtype)
        if y.shape != shape + self._batch_shape + self._event_shape:
            raise ValueError(
                f"{type(self).__name__}: {list(self.transforms)} turned shape {x.shape} into "
                f"{y.shape}; a transform that does so must define forward_shape and inverse_shape"
            )
        if log_prob is not None and log_det is not None and not pushforward.discrete:
            log_prob = pushforward.combine(log_prob, negative(log_det), (), self._batch_shape)
        return y, log_prob

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        return self._draw(_arrays.as_shape(n, "n"), rng, False)[0]

    def sample(self, sample_shape: int | Shape = (), rng: Any = None) -> Variable:
        if type(self).sample_n is not TransformedDistribution.sample_n:
            return super().sample(sample_shape, rng)
        return self._draw(sample_shape, rng, False)[0]

    def sample_and_log_prob(
        self, sample_shape: int | Shape = (), rng: Any = None
    ) -> tuple[Variable, Variable]:
        # A draw can round onto an atom, or several atoms onto one number where a map saturates.
        trusts_base = not self._has_atoms or (not self._chain._is_affine and self._now().discrete)
        if keeps_methods(self, TransformedDistribution) and self._chain.bijective and trusts_base:
            return self._draw(sample_shape, rng, True)
        return super().sample_and_log_prob(sample_shape, rng)

    def _if_affine(self, name: str) -> Pushforward:
        if not self._chain._is_affine:
            raise NotImplementedError(
                f"{type(self).__name__} has a {name} only under affine transforms, not under "
                f"{list(self.transforms)}: {instead(self, name.split()[-1])}"
            )
        return self._now()

    def _moment(self, name: str, through: Any) -> Variable:
        pushforward = self._if_affine(name)
        if getattr(innermost(self._base), "is_circular", False):
            raise NotImplementedError(
                f"{type(self).__name__} has no {name} for a circular base: "
                "estimate it from sample(n)"
            )
        value = through(pushforward.place.put(getattr(pushforward.base, name)))
        return _broadcast(value, self._batch_shape + self._event_shape)

    @property
    def mean(self) -> Variable:
        return self._moment("mean", self._chain.forward)

    @property
    def mode(self) -> Variable:
        return self._moment("mode", self._chain.forward)

    @property
    def stddev(self) -> Variable:
        try:
            return self._moment("stddev", self._chain._spread)
        except MixesEntries:
            shapes = tuple(self._base.event_shape), self._batch_shape
            return self._moment("covariance", lambda c: stddev_through(self._chain, c, *shapes))

    @property
    def variance(self) -> Variable:
        self._if_affine("variance")
        return node_for(_variance).over([self.stddev])

    @property
    def entropy(self) -> Variable:
        pushforward = self._if_affine("closed-form entropy")
        entropy = _broadcast(pushforward.base.entropy, self._batch_shape)
        if pushforward.discrete:
            return entropy
        if self._has_atoms:  # only the density's share is stretched
            with self._law_for(pushforward) as law:
                return as_dtype(law.numerical("entropy"), pushforward.place.dtype)
        event = tuple(self._base.event_shape)
        origin = F.broadcast_to(pushforward.place.put(0), event)
        log_det = self._chain.log_det_jacobian(origin)
        return with_log_det(entropy, log_det, log_det.shape, len(event) - self._chain._ranks[0])

    def _with(self, base: Any, batch_shape: Shape) -> TransformedDistribution:
        other = copy.copy(self)
        other.__dict__.pop(CACHE, None)
        other._base, other._batch_shape = base, batch_shape
        return other

    def _matched_to(self, other: Any) -> TransformedDistribution:
        base = self._now().base
        if hasattr(base, "_matched_to") and not own_variables(self._chain):
            base = base._matched_to(other)
        return self if base is self._base else self._with(base, self._batch_shape)

    @property
    def _parameters(self) -> Any:
        """Tells a distribution of plain numbers which dtype and device to adopt."""
        return getattr(self._now().base, "_parameters", None)

    _dtype = property(lambda self: self._now().place.dtype)
    _needs_float64 = property(lambda self: getattr(innermost(self._base), "_needs_float64", False))
    _rounding_moves_atoms = property(lambda self: self._now().discrete)

    @property
    def _is_plain(self) -> bool:
        arrays = own_variables(self._chain).values()
        has_floats = any(value.dtype.kind == "f" for value in arrays)
        return not has_floats and getattr(self._base, "_is_plain", False)

    def _widened(self) -> TransformedDistribution:
        base, chain = digits.widened(self._base), self._chain._in_float64()
        if base is None or chain is None or self._adds_arrays():
            return self
        if self._has_atoms and not self._now().discrete:
            return self  # only its law can tell a rounded atom from the density beside it
        wide = self._with(base, self._batch_shape)
        wide._chain = chain
        return wide

    def _adds_arrays(self) -> bool:
        own = ("_base", "_chain", CACHE)
        return any(reachable({k: v for k, v in vars(self).items() if k not in own}))

    def _expanded(self, shape: Shape) -> Distribution:
        return super()._expanded(shape) if self._adds_arrays() else self._with(self._base, shape)

    def _indexed(self, index: tuple[Any, ...], shape: Shape) -> Distribution:
        event, parts = tuple(self._base.event_shape), []
        for part in self.transforms:
            if isinstance(part, ElementwiseTransform):
                items = (*index, *[slice(None)] * len(event))
                parts.append(part._selecting(self._batch_shape + event, items, len(event)))
            elif _is_shared_by_the_batch(part, event):
                parts.append(part)
            else:
                return super()._indexed(index, shape)
            mapped = tuple(part.forward_shape(event))
            event = mapped[len(mapped) - len(event) + part._ranks[0] - part._ranks[1] :]
        if self._adds_arrays():
            return super()._indexed(index, shape)
        other = self._with(indexable(self._base).expand(self._batch_shape)[index], shape)
        other._chain = Compose(parts)
        return other

    def __repr__(self) -> str:
        batch = f", batch_shape={self._batch_shape}" if self._batch_shape else ""
        return f"{type(self).__name__}({self._base!r}, {list(self.transforms)}{batch})"


def _draws_whole_numbers(base: Any) -> bool:
    """Whether a base that states no support is discrete, as far as a few draws can tell."""
    return declared_support(base) is None and Adopted(innermost(base)).domain.discrete


def _is_shared_by_the_batch(part: Transform, event: Shape) -> bool:
    """False if any array in ``part`` has axes enough to differ between members."""
    held = (getattr(value, "array", value) for _, value in reachable(part))
    wide = any(getattr(array, "ndim", 0) > len(event) for array in held)
    return (
        not wide and len(part.forward_shape(event)) == len(event) + part._ranks[1] - part._ranks[0]
    )


def _same(a: Any, b: Any) -> bool:
    """Whether two transforms, or their parts, are sure to be equal now and after any update."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Variable):
        if a.requires_grad or b.requires_grad:
            return False
        # A detached copy holds equal constants in arrays of its own.
        alike = a.xp is b.xp and a.shape == b.shape
        return a.array is b.array or (alike and bool(cuda.to_cpu((a.array == b.array).all())))
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, Transform) and not isinstance(a, chainer.Link):
        return _same(vars(a), vars(b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int | float | str | slice) and a == b


@register_kl(TransformedDistribution, TransformedDistribution)
def _kl(p: TransformedDistribution, q: TransformedDistribution) -> Variable:
    if p.event_shape != q.event_shape:
        raise ValueError(
            f"kl_divergence: p has event shape {p.event_shape} but q has {q.event_shape}"
        )
    if not (p._chain.bijective and _same(p.transforms, q.transforms)):
        raise MissingKLError(
            f"the KL divergence from {type(p).__name__} to {type(q).__name__} is known only where "
            f"both share the same bijections, not for {list(p.transforms)} and "
            f"{list(q.transforms)}: estimate it from samples"
        )
    shape = _arrays.broadcast_shape("kl_divergence", {"p": p.batch_shape, "q": q.batch_shape})
    return _broadcast(kl_divergence(p._now().base, q._now().base), shape)
