"""Implicit gradients for a mixture's draws: each moves so as to keep its cdf.

In a vector that is the cdf of each entry given those before it, which is a mixture too.
"""

from __future__ import annotations

import math
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import at_index, first_index, quietly_on
from chainprob._cache import CACHE
from chainprob.distributions._domains import bounds_of, varies
from chainprob.distributions._foreign import Adopted, adopted
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._wrappers.base import Wrapper, float64_copy
from chainprob.distributions.independent import Independent
from chainprob.distributions.transformed_distribution import TransformedDistribution
from chainprob.functions import as_dtype, mixtures, node_for, plus, safe_exp
from chainprob.kernels import FLOAT64, INF, NAN, Expr, formula, frozen, ops
from chainprob.transforms import Between, exact_log_prob_at, innermost, logit_cdf_at


def with_implicit_draws(d: Any, scored: bool = False) -> Any:
    """``d``, with ``sample`` made pathwise in any mixture that its draws come from.

    ``scored`` says that the draws' own density will be differentiated, and so must not jump.
    """
    if hasattr(d, "_with_implicit_draws"):
        return d._with_implicit_draws(scored)
    if isinstance(d, Independent | TransformedDistribution):
        name = "_distribution" if isinstance(d, Independent) else "_base"
        inner = vars(d)[name]
    elif isinstance(d, Wrapper) and "base" in d._parts:
        name, inner = "_parts", d._parts["base"]
    else:
        return d
    if d.has_rsample or (changed := with_implicit_draws(inner, scored)) is inner:
        return d
    other = object.__new__(type(d))
    vars(other).update((key, value) for key, value in vars(d).items() if key != CACHE)
    vars(other)[name] = d._parts | {"base": changed} if name == "_parts" else changed
    return other


def scalar_parts(mixture: Any) -> list[Any]:
    """The components without their ``Independent``. Raises unless those have plain densities."""
    given = (part.base if isinstance(part, Adopted) else part for part in mixture._families)
    parts = [adopted(innermost(part)) for part in given]
    for part in parts:
        fault = "is not a distribution of scalars" if part.event_shape else ""
        if not fault:
            with chainer.no_backprop_mode(), mixture._context() as context:
                law = law_of(part, context)
            if law.has_atoms or law.kept is not None:
                fault = "has point masses" if law.has_atoms else "is masked"
            elif part.is_circular != parts[0].is_circular:
                fault = "mixes angles with other numbers"
        if fault:
            name = type(part.base if isinstance(part, Adopted) else part).__name__
            raise no_gradient(mixture, f"its {name} {fault}")
    return parts


def no_gradient(mixture: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"{type(mixture).__name__} has no pathwise gradient, because {reason}: use sample(), with "
        "a score-function estimator"
    )


@formula
def _excess_mass(weight: Expr, cdf: Expr, level: Expr) -> Expr:
    return weight * (cdf - level)


@formula
def _draw_step(x: Expr, excess: Expr, log_density: Expr, poison: Expr) -> Expr:
    """A Newton step that leaves ``x`` where it is, and corrects its derivatives."""
    reach = ops.where(log_density < INF, ops.exp(-log_density), NAN) + poison
    return x - ops.weighted(ops.where(excess == excess, excess - frozen(excess), 0), reach)


@formula
def _turns(x: Expr, loc: Expr) -> Expr:
    return ops.floor((x - loc) / (2 * math.pi) + 0.5)


@formula
def _unwound(x: Expr, loc: Expr) -> Expr:
    """Strictly within the turn that the cdf covers, at whose ends its slope is cut off."""
    angle, most = x - 2 * math.pi * _turns(x, loc) - loc, math.pi - 1e-12
    return loc + (angle - frozen(angle - ops.clip(angle, -most, most)))


def _cdf_of_angle(part: Any, x: Variable) -> Variable:
    """The mass from -pi, where draws are wrapped."""
    loc = part.mean.array

    def wound(x: Variable) -> Variable:
        cdf = part.cdf(node_for(_unwound).over([x, loc]))
        return plus(cdf, node_for(_turns).over([x.array, loc]))

    return wound(x) - wound(_arrays.constant(np.array(-math.pi), _arrays.device_of(loc)))


class _Entry:
    """One scalar of the event, with the components' distributions of it, in float64 if possible."""

    def __init__(self, mixture: Any, parts: list[Any]) -> None:
        self.mixture, self.parts = mixture, [float64_copy(part) or part for part in parts]

    def _each(self, ask: Any, x: Any) -> Any:
        if self.mixture._inner_axes("components"):
            x = x.with_batch_axis(0) if isinstance(x, Between) else F.expand_dims(x, -1)
        values = [ask(part, x) for part in self.parts]
        if any(value is None for value in values):
            return None
        return self.mixture._stacked([as_dtype(value, FLOAT64) for value in values])

    def scores(self, x: Variable | Between) -> Any:
        if isinstance(x, Between):
            return self._each(exact_log_prob_at, x)
        return self._each(lambda part, x: part.log_prob(x), x)

    def cdfs(self, x: Variable | Between) -> Any:
        if isinstance(x, Between):
            logits = self._each(logit_cdf_at, x)
            return None if logits is None else node_for(ops.sigmoid).over([logits])
        if self.parts[0].is_circular:
            return self._each(_cdf_of_angle, x)
        try:
            return self._each(lambda part, x: part.cdf(x), x)
        except NotImplementedError as error:
            raise no_gradient(self.mixture, str(error)) from None

    def moved(self, x: Variable | Between, weight: Variable, poison: Any) -> Any:
        """``x`` with its gradients, or None for a Point that the components cannot take."""
        level = None
        for _ in range(2):  # each doubles the terms of the Taylor series that are right
            cdfs, scores = self.cdfs(x), self.scores(x)
            if cdfs is None or scores is None:
                return None
            if level is None:
                level = node_for(ops.weighted).over([weight.array, cdfs.array], summed_axes=1).array
            excess = node_for(_excess_mass).over([weight, cdfs, level[..., None]], summed_axes=1)
            if not excess.requires_grad:
                break
            log_density = mixtures.MixtureLogProb("p").apply((scores, weight))[0]
            free = x.free if isinstance(x, Between) else x
            free = node_for(_draw_step).over([free, excess, log_density, poison])
            x = Between(free, x.low, x.high) if isinstance(x, Between) else free
        return x

    def jumps(self, weight: Variable, one_support: bool) -> Any:
        """Where the supports leave a gap, or with ``one_support`` differ; None if nowhere."""
        domains = [part.domain for part in self.parts]
        is_whole = [isinstance(domain, constraints.Interval) for domain in domains]
        ends = [bounds_of(domain) for domain in domains]
        if all(is_whole) and not varies(domains[0]):
            plain = all(isinstance(end, int | float) for pair in ends for end in pair)
            if len(ends) == 1 or (plain and len(set(ends)) == 1):
                return None
        with quietly_on(weight.array) as xp:

            def stacked(values: Any) -> Any:
                each = zip(values, self.parts, strict=True)
                full = [xp.zeros(part.batch_shape) + value for value, part in each]
                return self.mixture._stacked([Variable(xp.asarray(v)) for v in full]).array

            low, high = map(stacked, zip(*ends, strict=True))
            present, whole = weight.array > 0, stacked(map(float, is_whole)) > 0
            top = xp.where(present, high, -INF).max(axis=-1, keepdims=True)
            if one_support:
                bottom = xp.where(present, low, INF).min(axis=-1, keepdims=True)
                return (present & ((low > bottom) | (high < top) | ~whole)).any(axis=-1)
            # Another has to carry on from each upper end, and to span any that may have holes.
            start, stop = xp.where(whole, high, low)[..., None], high[..., None]
            beyond = (high[..., None, :] > stop) | (high == top)[..., None, :]
            covers = (present & whole)[..., None, :] & (low[..., None, :] <= start) & beyond
            return (present & ~covers.any(axis=-1) & (low <= high)).any(axis=-1)


def _poison(entry: _Entry, weight: Variable, scored: bool) -> Any:
    """0, or NaN where a draw would jump as the parameters change. If checks are on, that raises."""
    mixture = entry.mixture
    one_support = scored or bool(mixture.event_shape)
    jumps = entry.jumps(weight, one_support) if one_support or weight.requires_grad else None
    if jumps is None:
        return _arrays.constant(np.zeros(()), mixture._parameters.device).array
    with quietly_on(weight.array) as xp:
        if mixture._checks_values and (index := first_index(jumps)) is not None:
            fault = "differ" if one_support else "leave a gap, and its weights ask for a gradient"
            raise no_gradient(mixture, f"its components' supports {fault}{at_index(index)}")
        return xp.asarray(xp.where(jumps, NAN, 0))


def moved(mixture: Any, x: Any, scored: bool) -> Any:
    """A draw, as a Variable or a Point, with its gradients. None if the Point will not do."""
    parts, event = scalar_parts(mixture), mixture.event_shape
    if not chainer.config.enable_backprop or 0 in event:
        return x
    is_point = isinstance(x, Between)
    drawn = x.free if is_point else x
    prior, given = mixture._weights(wide=True)
    prior = as_dtype(prior, FLOAT64)
    weight = first = prior if given == "p" else safe_exp(prior)
    found, total = [], None
    for index in np.ndindex(*event):
        at = (..., *index)
        entry = _Entry(mixture, [part[at] for part in parts] if event else parts)

        def own(array: Variable, at: Any = at) -> Variable:
            return as_dtype(Variable(array.array[at], requires_grad=False), FLOAT64)

        here = x.rearranged(own) if is_point else own(x)
        if (here := entry.moved(here, weight, _poison(entry, first, scored))) is None:
            return None
        found.append(here.free if is_point else here)
        if len(found) < math.prod(event):
            scores = entry.scores(here)
            total = scores if total is None else plus(total, scores)
            weight = mixtures.responsibilities(total, prior, given)
    joined = F.reshape(F.stack(found, -1), drawn.shape) if event else found[0]
    joined = as_dtype(joined, drawn.dtype)
    return Between(joined, x.low, x.high) if is_point else joined
