"""What the two kinds of mixture share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, at_index, first_index, quietly_on
from chainprob._chainer_internals import given_class_weights
from chainprob._distribution import draw
from chainprob.distributions._bases.scored_noise import keeps_methods
from chainprob.distributions._laws import methods
from chainprob.distributions._laws.law import Context
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._laws.mixed import Mixed, by_rank
from chainprob.distributions._laws.quantiles import icdf
from chainprob.distributions._wrappers.at_points import quantile_point
from chainprob.distributions._wrappers.base import Wrapper
from chainprob.distributions._wrappers.mixture_draws import moved, no_gradient, scalar_parts
from chainprob.distributions._wrappers.mixture_mode import global_mode
from chainprob.distributions._wrappers.scalar_wrapper import tail_method
from chainprob.distributions.categorical import Categorical
from chainprob.functions import as_dtype, joint_log, mixtures, node_for, subtract, sum_last
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Shape, cached_attribute, formula, ops
from chainprob.transforms import (
    Between,
    Point,
    draw_point,
    exact_log_prob_at,
    innermost,
    logit_cdf_at,
)


@formula
def _mixture_average(p: Expr, value: Expr) -> Expr:
    return ops.weighted(p, value)


@formula
def _mixture_spread(p: Expr, within: Expr, a: Expr, a_mean: Expr, b: Expr, b_mean: Expr) -> Expr:
    between = (a - a_mean) * (b - b_mean)
    return ops.weighted(p, ops.where(within == INF, INF, within + between))


@formula
def _mixture_draw(x: Expr, label: Expr) -> Expr:
    return ops.where(label < 0, NAN, x)


def as_mixing(owner: str, mixing: Any) -> Categorical:
    if isinstance(mixing, chainer.distributions.Categorical):
        return Categorical(**given_class_weights(mixing))
    if not isinstance(mixing, Categorical):
        raise TypeError(
            f"{owner}: mixing must be a Categorical, not {_arrays.type_name(type(mixing))}"
        )
    return mixing


def flat_moment(part: Any, name: str) -> Variable:
    """A property; a covariance is that of the flattened event."""
    value = getattr(part, name)
    if name != "covariance":
        return value
    size = math.prod(part.event_shape)
    return F.reshape(value, (*part.batch_shape, size, size))


def _method(name: str) -> Callable[..., Variable]:
    return lambda part, *points: getattr(part, name)(*points)


def _tail(name: str) -> Any:
    of_scalars = tail_method(name)

    @functools.wraps(of_scalars)
    def method(self: MixtureBase, x: ArrayLike) -> Variable:
        if not self.event_shape:
            return of_scalars(self, x)
        d, x = self._read_data(x, name)
        each = d._at_each(_method(name), x)
        return (
            d._log_average(each) if name.startswith("log") else d._sum(_mixture_average, (), each)
        )

    return method


@formula
def _log_below(logit: Expr) -> Expr:
    return -ops.softplus(-logit)


@formula
def _log_above(logit: Expr) -> Expr:
    return -ops.softplus(logit)


class MixtureBase(Wrapper):
    """A subclass lays its components' results side by side, along a new last axis."""

    has_rsample = False
    """False, as it speaks of ``sample``. Only a copy that ``rsample`` makes has it set."""
    _is_scored = False

    def _of_each(self, name: str) -> Variable:
        """A property of the components."""
        raise NotImplementedError

    def _at_each(self, function: Callable[..., Variable], *points: Variable) -> Variable:
        """``function(component, *points)`` for each component."""
        lifted = [self._with_component_axis(x) for x in points]
        return self._stacked([function(part, *lifted) for part in self._families])

    def _with_component_axis(self, x: Variable) -> Variable:
        return x

    def _stacked(self, values: Sequence[Variable]) -> Variable:
        """One result for each of ``_families``, with the components along the last axis."""
        raise NotImplementedError

    def _draw_each(self, n: int, rng: Any) -> Any:
        """An array (n, *batch, components, *event) of draws."""
        raise NotImplementedError

    @property
    def _families(self) -> list[Any]:
        return [self._part(name) for name in self._parts if name != "mixing"]

    @property
    def mixing(self) -> Categorical:
        """The distribution of the component's label."""
        return self._part("mixing")

    @property
    def event_shape(self) -> Shape:
        return tuple(list(self._parts.values())[-1].event_shape)

    @property
    def is_circular(self) -> bool:  # type: ignore[override]
        return all(part.is_circular for part in self._families)

    def _weights(self, *, wide: bool = False) -> tuple[Variable, str]:
        """As the user gave them, so that a probability of 0 keeps its gradient."""
        mixing = self.mixing._widened() if wide else self.mixing
        if mixing._given_name == "p":
            return mixing._checked_p(), "p"
        return mixing._fresh_log_p(), "log_p"

    def _law(self, context: Context) -> Mixed:
        return Mixed(self, context, [law_of(part, context) for part in self._families])

    def _log_average(self, log_values: Variable) -> Variable:
        weight, given = self._weights()
        return self._to_batch(mixtures.MixtureLogProb(given).apply((log_values, weight))[0])

    @cached_attribute
    def _has_atoms_and_density(self) -> bool:
        inner = [innermost(part) for part in self._families]
        if any(part.event_shape for part in inner):
            return False
        with chainer.no_backprop_mode(), self._context() as context:
            laws = [law_of(part, context) for part in inner]
        return any(law.has_atoms for law in laws) and any(law.has_density for law in laws)

    def _scores(self, x: Variable) -> Variable:
        """The components' log-probabilities. Beside a point mass, a density counts for nothing."""
        if not self._has_atoms_and_density:
            return self._at_each(_method("log_prob"), x)
        with self._context(x) as context:

            def scored(part: Any, x: Variable) -> Variable:
                law, axes = law_of(innermost(part), context), len(self.event_shape)
                value, is_mass = law.score(methods.shown(law, x))
                value = methods.finished(law, value, context.dtype)
                ranks.append(sum_last(as_dtype(law.variable(is_mass), FLOAT64, value.shape), axes))
                return joint_log(value, axes)

            ranks: list[Variable] = []
            scores = self._at_each(scored, x)
            return by_rank(scores, self._stacked(ranks).array, *self._weights()).value

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_data(x, "log_prob")
        return d._log_average(d._scores(x))

    def _each_at(self, ask: Callable[..., Any], point: Point) -> Variable | None:
        """``ask(component, point)`` for each component, if all can answer."""
        lifted = self._lifted_point(point)
        values = [ask(part, lifted) for part in self._families]
        return None if any(value is None for value in values) else self._stacked(values)

    def _lifted_point(self, point: Point) -> Point:
        return point

    def _log_prob_at(self, point: Point) -> Variable | None:
        scores = self._each_at(exact_log_prob_at, point)
        return None if scores is None else self._log_average(scores)

    def _logit_cdf_at(self, x: Variable | Point) -> Variable | None:
        logits = self._each_at(logit_cdf_at, x) if isinstance(x, Point) else None
        if logits is None:
            return None
        tails = (node_for(rule).over([logits]) for rule in (_log_below, _log_above))
        return node_for(subtract).over([self._log_average(tail) for tail in tails])

    def _quantile_at(self, logit: Variable) -> Point | None:
        return None if self._has_atoms_and_density else quantile_point(self, logit)

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point | None:
        if not self.has_rsample:
            return self._fixed_point(sample_shape, rng)
        # A number on the whole line loses nothing by being rounded.
        if any(part.domain is constraints.real for part in scalar_parts(self)):
            return None
        with chainer.no_backprop_mode():
            label = draw(self._spread("mixing"), sample_shape, rng).array
        point = self._fixed_point(sample_shape, rng, label)
        return moved(self, point, self._is_scored) if isinstance(point, Between) else None

    def _fixed_point(self, sample_shape: Shape, rng: Any, label: Any = None) -> Point | None:
        names = [name for name in self._parts if name != "mixing"]
        with chainer.no_backprop_mode():
            first, *rest = (draw_point(self._spread(name), sample_shape, rng) for name in names)
            if first is None or None in rest:
                return None
            axis = len(sample_shape + self._batch_shape)
            if not self._inner_axes(names[0]):
                first = first.joined(rest, lambda arrays: F.stack(arrays, axis))
            if label is None:
                label = draw(self._spread("mixing"), sample_shape, rng).array
            return first and first.rearranged(lambda each: self._chosen(each.array, label))

    def responsibilities(self, x: ArrayLike) -> Variable:
        """The probability of each component given ``x``, along a new last axis.

        Where no component can give ``x``, they are all 0.
        """
        d, x = self._read_data(x, "responsibilities")
        return d._to_batch(mixtures.responsibilities(d._scores(x), *d._weights()), 1)

    def posterior(self, x: ArrayLike) -> Categorical:
        """The distribution of the component's label given ``x``.

        An ``x`` that no component can give raises ``ValueError``; unchecked, it gives NaN.
        """
        d, x = self._read_data(x, "posterior")
        logit = mixtures.log_responsibilities(d._scores(x), d.mixing._fresh_log_p())
        logit = d._to_batch(logit, 1)
        if d._checks_values:
            index = first_index((cuda.to_cpu(logit.array) == -INF).all(axis=-1))
            if index is not None:
                name = type(self).__name__
                raise ValueError(f"{name}.posterior: no component can give x{at_index(index)}")
        return Categorical(logit=logit, validate_args=False)

    def _sum(self, rule: Any, event: Shape, *values: Any) -> Variable:
        """Sum ``rule(p, *values)`` over the components, which follow the axes of ``event``."""
        p = self.mixing._checked_p()
        p = F.reshape(p, (*p.shape[:-1], *[1] * len(event), p.shape[-1]))
        return node_for(rule).over((p, *values), (*self._batch_shape, *event, 1), 1)

    def _means(self, name: str) -> Variable:
        if any(part.is_circular for part in self._families):
            raise NotImplementedError(
                f"a {type(self).__name__} of angles has no {name}: "
                "average the sine and cosine of sample(n)"
            )
        return self._of_each("mean")

    @property
    def mean(self) -> Variable:
        return self._sum(_mixture_average, self.event_shape, self._means("mean"))

    @property
    def variance(self) -> Variable:
        means, event = self._means("variance"), self.event_shape
        centre = self._sum(_mixture_average, event, means)[..., None]
        within = self._of_each("variance")
        return self._sum(_mixture_spread, event, within, means, centre, means, centre)

    @property
    def mode(self) -> Variable:
        """The highest peak of a mixture of scalars. A point mass outranks a density."""
        if self.event_shape:
            raise NotImplementedError(
                f"{type(self).__name__} has a mode only for scalar events: take that of the "
                "component which mixing.mode names"
            )
        return global_mode(self)

    @property
    def covariance(self) -> Variable:
        """The covariance of the flattened event; for a scalar event, the variance."""
        if not self.event_shape:
            return self.variance
        means, event = self._means("covariance"), self.event_shape
        centre = self._sum(_mixture_average, event, means)[..., None]
        size = math.prod(event)
        rows, columns = (
            [
                F.reshape(v, (*v.shape[: -1 - len(event)], *axes, v.shape[-1]))
                for v in (means, centre)
            ]
            for axes in ((size, 1), (1, size))
        )
        within = self._of_each("covariance")
        return self._sum(_mixture_spread, (size, size), within, *rows, *columns)

    cdf = _tail("cdf")
    log_cdf = _tail("log_cdf")
    survival_function = _tail("survival_function")
    log_survival_function = _tail("log_survival_function")

    def log_interval_prob(self, low: ArrayLike, high: ArrayLike) -> Variable:
        if not self.event_shape:
            return super().log_interval_prob(low, high)
        d, low = self._read_data(low, "log_interval_prob")
        d, high = d._read_data(high, "log_interval_prob")
        return d._log_average(d._at_each(_method("log_interval_prob"), low, high))

    def icdf(self, x: ArrayLike) -> Variable:
        if self.event_shape:
            raise NotImplementedError(
                f"{type(self).__name__} has no icdf, since many points share one joint cdf: "
                "take the quantiles of sample(n)"
            )
        d, q = self._read_data(x, "icdf")
        with d._context() as context:
            return as_dtype(icdf(d._law(context.wide), q), d._dtype)

    def _chosen(self, each: Any, label: Any) -> Variable:
        """Of an array whose axis after those of ``label`` lists the components, those labelled."""
        event = each.shape[label.ndim + 1 :]
        with quietly_on(label) as xp:
            rows = each.reshape(label.size, self.mixing._classes, *event)
            x = rows[xp.arange(label.size), label.ravel()].reshape(label.shape + event)
            # Bad weights give the label -1, and so does a bad component, chosen or not.
            is_bad = rows != rows if x.dtype.kind == "f" else rows < self._least_label()
            is_bad = is_bad.any(axis=tuple(range(1, rows.ndim))).reshape(label.shape)
            label = xp.where(is_bad, -1, label).reshape(label.shape + (1,) * len(event))
            if x.dtype.kind == "f":
                x = node_for(_mixture_draw).over((x, label)).array
            else:
                x = xp.where(label < 0, -1, x)
        return Variable(x, requires_grad=False)

    def _least_label(self) -> float:
        """Integer draws are -1 where a parameter is bad, but a user's may be negative anyway."""
        domain = self.domain
        low = getattr(getattr(domain, "base", domain), "low", None)
        return 0 if isinstance(low, int | float) and low >= 0 else -INF

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        if self.has_rsample and (point := self._draw_point((n,), rng)) is not None:
            return point.value()
        with chainer.no_backprop_mode():
            label = self._draw_from("mixing", n, rng).array
            x = self._chosen(self._draw_each(n, rng), label)
        return moved(self, x, self._is_scored) if self.has_rsample else x

    def _with_implicit_draws(self, scored: bool) -> MixtureBase:
        if not keeps_methods(self, MixtureBase):
            raise no_gradient(self, "it has a density or a sampler of its own")
        other = self._with(self._parameters, self._batch_shape)
        other.has_rsample, other._is_scored = True, scored
        return other

    def rsample(self, sample_shape: int | Shape = (), rng: Any = None) -> Variable:
        """A draw that has implicit gradients by the weights and the components.

        The components must be continuous scalars with a cdf, or ``Independent`` arrays of them.
        """
        return self._with_implicit_draws(False).sample(sample_shape, rng)
