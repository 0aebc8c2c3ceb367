"""The Gaussian copula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, quietly_on, surely
from chainprob._batch_view import BatchView
from chainprob._distribution import Distribution, require_distribution
from chainprob._kl import MissingKLError, kl_divergence, register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import (
    CheckedParameters,
    Multivariate,
    check_comparable,
)
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.distributions._domains import bounds_of
from chainprob.distributions._foreign import Adopted, adopted
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._wrappers.base import Wrapper
from chainprob.distributions.log_normal import LogNormal
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.distributions.normal import Normal
from chainprob.distributions.transformed_distribution import _same
from chainprob.functions import (
    TRIANGLE,
    MVNLogProb,
    Root,
    as_dtype,
    node_for,
    plus,
    rounded,
    subtract,
    sum_last,
    times,
)
from chainprob.functions import algebra as la
from chainprob.kernels import (
    FLOAT64,
    INF,
    LOG_SQRT_2PI,
    NAN,
    Expr,
    Shape,
    formula,
    ndtri_of_logit,
    ops,
)
from chainprob.transforms import (
    Between,
    Place,
    Point,
    exact_log_prob_at,
    logit_cdf_at,
    quantile_at,
    strictly_within,
)

_FACTOR = "correlation_cholesky"


@formula
def _over_normal(log_prob: Expr, z: Expr) -> Expr:
    return log_prob + (0.5 * z * z + LOG_SQRT_2PI)


@formula
def _normal_logit(z: Expr) -> Expr:
    return ops.log_ndtr(z) - ops.log_ndtr(-z)


@formula
def _unless_rounded_off(logit: Expr, log_prob: Expr) -> Expr:
    """An upper tail that was found as ``1 - cdf`` has no digits left beyond this."""
    return logit * ops.where((logit > -ops.log(16 * ops.limit("eps"))) & (log_prob > -INF), NAN, 1)


@formula
def _level(logit: Expr) -> Expr:
    return strictly_within(ops.sigmoid(logit), 0, 1)


def _has_own_upper_tail(part: Any) -> bool:
    while isinstance(part, Adopted | BatchView):
        part = part.base
    cls = type(part)
    return any(
        getattr(cls, name) not in (getattr(Distribution, name), getattr(chainer.Distribution, name))
        for name in ("survival_function", "log_survival_function")
    )


def _logit_cdf(part: Any, x: Variable) -> Variable:
    if (logit := logit_cdf_at(part, x)) is not None:
        return logit
    logit = la.each(subtract, part.log_cdf(x), part.log_survival_function(x))
    if _has_own_upper_tail(part):
        return logit
    return la.each(_unless_rounded_off, logit, part.log_prob(x).array)


def _quantile(part: Any, logit: Variable, dtype: np.dtype) -> Variable:
    x = quantile_at(part, logit)
    if x is None:
        x = part.icdf(node_for(_level).over([logit], dtype=FLOAT64))
    x = as_dtype(x.value() if isinstance(x, Point) else x, dtype)
    return la.each(strictly_within, x, *map(Place.of(x).put, bounds_of(part.domain)))


class GaussianCopula(Wrapper, Multivariate):
    r"""Vectors with given marginals, whose entries depend on one another as those of a normal do.

    .. math:: p(x) = \frac{\mathcal{N}(z \mid 0, L L^\top)}{\prod_i \mathcal{N}(z_i \mid 0, 1)}
        \prod_i p_i(x_i), \quad z_i = \Phi^{-1}(F_i(x_i))

    Each :math:`z_i` comes from the smaller tail of its marginal, so neither end is clipped. The
    ends of a marginal's support are left out. The mean and the variance are the marginals' own.

    Args:
        marginals: A continuous distribution of scalars, whose last batch axis runs over the
            entries or broadcasts to them; or a list, with a distribution for each entry.

    >>> d = D.GaussianCopula([D.Exponential(1), D.Normal(0, 1)], [[1, 0], [0.8, 0.6]])
    >>> d.mean.array, round(d.log_prob([30, 7]).item(), 2)
    (array([1., 0.], dtype=float32), -32.13)
    """

    correlation_cholesky = parameter(
        constraints.corr_cholesky, "The factor :math:`L` of the normal's correlation matrix."
    )

    _axes: ClassVar = {_FACTOR: "nn"}
    _event_axes = "n"
    support = "that of the marginals"

    def __init__(
        self,
        marginals: chainer.Distribution | Sequence[chainer.Distribution],
        correlation_cholesky: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        owner = type(self).__name__
        event = _arrays.read(correlation_cholesky, f"{owner}: {_FACTOR}").shape[-1:]
        if isinstance(marginals, list | tuple):
            parts = {f"marginals[{i}]": part for i, part in enumerate(marginals)}
            found = (len(parts),)
        else:
            require_distribution(owner, "marginals", marginals)
            part = adopted(marginals)
            batch = tuple(part.batch_shape)
            if batch[-1:] in ((), (1,)) and batch[-1:] != event:
                part = part.expand(batch[:-1] + event)
            parts, found = {"marginals": part}, tuple(part.batch_shape[-1:])
        if event and found != event:
            raise ValueError(
                f"{owner}: there are {found[0]} marginals, but {_FACTOR} has {event[0]} columns"
            )
        super().__init__(parts, {_FACTOR: correlation_cholesky}, validate_args)
        with chainer.no_backprop_mode(), self._context() as context:
            for name, part in self._parts.items():
                if (
                    part.event_shape
                    or part.is_circular
                    or law_of(self._part(name), context).has_atoms
                ):
                    raise ValueError(
                        f"{owner}: {name} must be a distribution of scalars on the line, with no "
                        f"point masses, but is {part!r}"
                    )

    @property
    def _is_listed(self) -> bool:
        return "marginals" not in self._parts

    def _inner_axes(self, name: str) -> int:
        return int(not self._is_listed)

    @property
    def marginals(self) -> Any:
        """The distribution, or the list of them."""
        found = [self._as_given(name) for name in self._parts]
        return found if self._is_listed else found[0]

    def _shown_parts(self) -> list[str]:
        return [repr(self.marginals)]

    @property
    def domain(self) -> constraints.Constraint:
        pairs = [bounds_of(self._part(name).domain) for name in self._parts]
        place, ends = Place(self._dtype, self._parameters.device), []
        for side in zip(*pairs, strict=True):
            if all(isinstance(bound, int | float) for bound in side) and len(set(side)) == 1:
                ends.append(side[0])
            else:
                with chainer.no_backprop_mode():
                    ends.append(self._joined([place.put(bound) for bound in side]).array)
        return constraints.Independent(constraints.Interval(ends[0], ends[1], "neither"), 1)

    def _joined(self, values: list[Variable]) -> Variable:
        if not self._is_listed:
            return values[0]
        shape = np.broadcast_shapes(*(value.shape for value in values))
        return F.stack([as_dtype(value, self._dtype, shape) for value in values], -1)

    def _each(self, function: Callable[..., Variable], *rows: Variable) -> Variable:
        """``function(marginal, *entries)``, side by side."""
        if not self._is_listed:
            return function(self._part("marginals"), *rows)
        entries = zip(
            map(self._part, self._parts), *(F.separate(row, -1) for row in rows), strict=True
        )
        return self._joined([function(*arguments) for arguments in entries])

    def _score(self, log_prob: Variable, logit: Variable) -> Variable:
        checked, z = CheckedParameters(self), la.each(ndtri_of_logit, logit)
        zeros = checked.constant(lambda xp: xp.zeros(self.event_shape))
        (normal,) = MVNLogProb(TRIANGLE).apply((zeros, self._factor(checked), z))
        value = plus(normal, la.each(_over_normal, log_prob, z, summed=1))
        with quietly_on(z.array):
            known = value.array == value.array
            if not surely(known):
                known = (z.array == z.array).all(axis=-1)
        return checked.log_prob(value, known, None)

    def _factor(self, checked: CheckedParameters) -> Variable:
        matrix = as_dtype(checked.given[_FACTOR], checked.working)
        return Root.on_graph(TRIANGLE, matrix, None, checked.ok[_FACTOR]).triangle

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        if d._dtype == np.float16 and (wide := d._widened()) is not d:
            return rounded(wide.log_prob(x), d._dtype)
        return d._score(d._each(lambda part, x: part.log_prob(x), x), d._each(_logit_cdf, x))

    def _log_prob_at(self, point: Point) -> Variable | None:
        if self._is_listed or not isinstance(point, Between):
            return None
        part = self._part("marginals")
        log_prob = exact_log_prob_at(part, point)
        logit = None if log_prob is None else logit_cdf_at(part, point)
        return None if logit is None else self._score(log_prob, logit)

    def _draw_logits(self, checked: CheckedParameters, shape: Shape, noise: Noise) -> Variable:
        white = noise.normal(shape + self.event_shape, checked.dtype)
        z = times(la.matvec(self._factor(checked), white), checked.gate(1))
        return la.each(_normal_logit, z)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        logit = self._draw_logits(CheckedParameters(self), shape, noise)
        return self._each(functools.partial(_quantile, dtype=self._dtype), logit)

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point | None:
        if self._is_listed:
            return None
        logit = self._draw_logits(CheckedParameters(self), *self._noise_for(sample_shape, rng))
        point = quantile_at(self._part("marginals"), logit)
        return point if isinstance(point, Point) else None

    def _marginal(self, name: str) -> Variable:
        return self._each(lambda part: getattr(part, name))

    @property
    def mean(self) -> Variable:
        return CheckedParameters(self).result(self._marginal("mean"), 1)

    @property
    def variance(self) -> Variable:
        return CheckedParameters(self).result(self._marginal("variance"), 1)

    @property
    def stddev(self) -> Variable:
        return CheckedParameters(self).result(self._marginal("stddev"), 1)

    @property
    def entropy(self) -> Variable:
        checked = CheckedParameters(self)
        dependence = la.each(ops.log, la.diagonal(self._factor(checked)), summed=1)
        return checked.result(plus(dependence, sum_last(self._marginal("entropy"), 1)))

    def _latent(self, standard: bool) -> MultivariateNormal:
        """The normal behind it, in float64. Unless ``standard``, with the marginals' parameters."""
        checked = CheckedParameters(self)
        checked.dtype, factor = FLOAT64, as_dtype(self._factor(checked), FLOAT64)
        loc = checked.constant(lambda xp: xp.zeros(self.event_shape))
        if not standard:
            part = self._part("marginals")
            normal = (
                Normal(part.mu, part.sigma, validate_args=False)
                if type(part) is LogNormal
                else part
            )
            loc, factor = normal.mean, times(factor, la.with_axis(normal.stddev, 0))
        return MultivariateNormal(checked.result(loc, 1), scale_tril=factor, validate_args=False)


def _are_alike(a: Any, b: Any) -> bool:
    """Whether two marginals are sure to be equal, now and after any update."""
    if type(a) is not type(b) or not isinstance(a, Parametric):
        return a is b or (type(a) is type(b) is Adopted and a.base is b.base)
    states = [
        (d._parameters.given, d._parameters.selections, d._other_attributes()) for d in (a, b)
    ]
    mine, theirs = (state[2].pop("_parts", {}) for state in states)
    return (
        _same(*states)
        and len(mine) == len(theirs)
        and all(map(_are_alike, mine.values(), theirs.values()))
    )


@register_kl(GaussianCopula, GaussianCopula)
def _kl(p: GaussianCopula, q: GaussianCopula) -> Variable:
    check_comparable(p, q)
    pairs = list(zip(p._parts.values(), q._parts.values(), strict=False))
    standard = p._is_listed == q._is_listed and all(_are_alike(*pair) for pair in pairs)
    kinds = {type(d._parts.get("marginals")) for d in (p, q)}
    if not (standard or kinds in ({Normal}, {LogNormal})):
        raise MissingKLError(
            f"the KL divergence from {type(p).__name__} to {type(q).__name__} is known only where "
            "both share their marginals, or have Normal or LogNormal ones: estimate it from samples"
        )
    return rounded(kl_divergence(p._latent(standard), q._latent(standard)), p._dtype)
