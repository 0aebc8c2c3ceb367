"""What the two kinds of mixture share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable
from chainer.backends import cuda

from chainprob._arrays import ArrayLike, at_index, first_index, quietly_on
from chainprob._chainer_internals import given_class_weights
from chainprob.distributions._bases.scalar import log_tail_given_far, tail_given_far
from chainprob.distributions._wrappers.base import Wrapper, widened
from chainprob.distributions._wrappers.intervals import (
    Cut,
    has_atoms,
    is_atomic,
    log_atom,
    log_between,
)
from chainprob.distributions._wrappers.quantiles import level_of, quantile
from chainprob.distributions.categorical import Categorical
from chainprob.functions import as_dtype, choose, mixtures, node_for
from chainprob.kernels import INF, NAN, Expr, Shape, formula, ops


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
        raise TypeError(f"{owner}: mixing must be a Categorical, not {type(mixing).__name__}")
    return mixing


def flat_moment(part: Any, name: str) -> Variable:
    """A property; a covariance is that of the flattened event."""
    value = getattr(part, name)
    if name != "covariance":
        return value
    size = math.prod(part.event_shape)
    return F.reshape(value, (*part.batch_shape, size, size))


def _method(name: str) -> Callable[[Any, Variable], Variable]:
    return lambda part, x: getattr(part, name)(x)


class MixtureBase(Wrapper):
    """A subclass lays its components' results side by side, along a new last axis."""

    has_rsample = False

    def _of_each(self, name: str) -> Variable:
        """A property of the components."""
        raise NotImplementedError

    def _at_each(self, function: Callable[..., Variable], *points: Variable) -> Variable:
        """``function(component, *points)`` for each component."""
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

    def _weights(self) -> tuple[Variable, str]:
        """As the user gave them, so that a probability of 0 keeps its gradient."""
        mixing = self.mixing
        if mixing._given_name == "p":
            return mixing._checked_p(), "p"
        return mixing._fresh_log_p(), "log_p"

    def _log_average(self, log_values: Variable) -> Variable:
        weight, given = self._weights()
        return self._to_batch(mixtures.MixtureLogProb(given).apply((log_values, weight))[0])

    def _scores(self, x: Variable) -> Variable:
        """The components' log-probabilities. Beside a point mass, a density counts for nothing."""
        scores = self._at_each(_method("log_prob"), x)
        if self.event_shape or not self._has_atoms or all(map(is_atomic, self._families)):
            return scores
        atoms, (weight, given) = self._at_each(log_atom, x), self._weights()
        with quietly_on(x.array):
            present = weight.array > (0 if given == "p" else -INF)
            on_atom = ((atoms.array > -INF) & present).any(axis=-1, keepdims=True)
        return choose(on_atom, atoms, scores, scores.dtype)

    @property
    def _has_atoms(self) -> bool:
        return any(map(has_atoms, self._families))

    def _log_atom(self, x: Variable) -> Variable:
        return self._log_average(self._at_each(log_atom, x))

    def _log_between(self, a: Variable, b: Variable) -> Variable:
        """Each component has a small tail even between the modes, where the mixture has none."""

        def between(part: Any, a: Variable, b: Variable) -> Variable:
            return log_between(Cut(part, a), Cut(part, b))

        return self._log_average(self._at_each(between, a, b))

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_data(x, "log_prob")
        return d._log_average(d._scores(x))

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
            raise NotImplementedError(f"a {type(self).__name__} of angles has no {name}")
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

    def _tail(self, x: ArrayLike, method: str, opposite: str) -> Variable:
        d, x = self._read_data(x, method)
        is_log = method.startswith("log_")
        each = d._at_each(_method(method), x)
        near = d._log_average(each) if is_log else d._sum(_mixture_average, (), each)
        if self.event_shape:
            return near
        # A tail near 1 is known best from the other, small one.
        far = d._sum(_mixture_average, (), d._at_each(_method(opposite), x))
        return node_for(log_tail_given_far if is_log else tail_given_far).over((near, far))

    def cdf(self, x: ArrayLike) -> Variable:
        return self._tail(x, "cdf", "survival_function")

    def log_cdf(self, x: ArrayLike) -> Variable:
        return self._tail(x, "log_cdf", "survival_function")

    def survival_function(self, x: ArrayLike) -> Variable:
        return self._tail(x, "survival_function", "cdf")

    def log_survival_function(self, x: ArrayLike) -> Variable:
        return self._tail(x, "log_survival_function", "cdf")

    def icdf(self, x: ArrayLike) -> Variable:
        if self.event_shape:
            raise NotImplementedError(
                f"{type(self).__name__} has no icdf: many points share one joint cdf"
            )
        d, q = self._read_data(x, "icdf")
        return as_dtype(quantile(widened(d), level_of(d, q)), d._dtype)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        with chainer.no_backprop_mode():
            label = self._draw_from("mixing", n, rng).array
            each, event = self._draw_each(n, rng), self.event_shape
            with quietly_on(label) as xp:
                rows = each.reshape(label.size, self.mixing._classes, *event)
                x = rows[xp.arange(label.size), label.ravel()].reshape(label.shape + event)
                label = label.reshape(label.shape + (1,) * len(event))
                if x.dtype.kind == "f":  # bad weights give the label -1
                    x = node_for(_mixture_draw).over((x, label)).array
                else:
                    x = xp.where(label < 0, -1, x)
        return Variable(x, requires_grad=False)
