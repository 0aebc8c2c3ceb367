"""The Tweedie distribution, for powers between 1 and 2."""

from __future__ import annotations

import math
from typing import Any

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._chainer_internals import new_variable
from chainprob._random import Noise
from chainprob.distributions._bases.scalar import GivenMean, log_sum, log_tail
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._laws import methods
from chainprob.distributions._laws.law import Context, Law
from chainprob.distributions.zero_inflated import ZeroInflated
from chainprob.kernels import (
    FLOAT64,
    INF,
    Expr,
    Inverse,
    Shape,
    Stream,
    formula,
    in_float64,
    log_cdf_from_hazard,
    log_gamma_cdf,
    log_gamma_kernel,
    log_gamma_sf,
    log_gamma_variate,
    log_peaked_sum,
    log_poisson_mass,
    ndtri_of_logit,
    ops,
    precise_log_ratio,
    samplers,
)

# These take u = log(x / mean), the Poisson rate of the jumps, and the Gamma shape of each.


def _log_sum_over_jumps(given: Any, centre: Expr, rate: Expr, shape: Expr, *rest: Expr) -> Expr:
    """Average ``exp(given(count * shape, *rest))`` over the count of jumps, leaving out 0."""

    def log_term(j: Expr, rate: Expr, log_rate: Expr, shape: Expr, *rest: Expr) -> Expr:
        return log_poisson_mass(j, rate, log_rate) + given(j * shape, *rest)

    spread, fixed = ops.sqrt(centre / (1 + shape)), [rate, ops.log(rate), shape, *rest]
    return ops.where(centre == INF, -INF, log_peaked_sum(log_term, centre, spread, (1, INF), fixed))


def _likeliest_count(u: Expr, rate: Expr, shape: Expr) -> Expr:
    return rate * ops.exp(u * (shape / (1 + shape)))


def _log_density(u: Expr, rate: Expr, shape: Expr) -> Expr:
    """That of ``u``, whose integral is the mass above 0."""
    size, log_size = rate * shape * ops.exp(u), ops.log(rate * shape) + u
    centre = _likeliest_count(u, rate, shape)
    return _log_sum_over_jumps(log_gamma_kernel, centre, rate, shape, size, log_size)


def _mean_count(rate: Expr) -> Expr:
    """Given that there is a jump."""
    return -rate / ops.expm1(-rate)


@formula
def _logit_cdf(u: Expr, rate: Expr, shape: Expr) -> Expr:
    """Of the draws that are not 0."""

    def given(k: Expr, log_size: Expr, upper: Expr) -> Expr:
        return ops.where(upper > 0, log_gamma_sf(k, log_size), log_gamma_cdf(k, log_size))

    # The smaller tail is summed. It changes sides near the median of a Gamma of the mean shape.
    log_size, k = ops.log(rate * shape) + u, shape * _mean_count(rate)
    upper = log_size > ops.where(k < 1, -0.7 / k, ops.log(k))
    likeliest = _likeliest_count(u, rate, shape)
    centre = ops.where(upper, ops.maximum(likeliest, rate), ops.minimum(likeliest, rate))
    far = _log_sum_over_jumps(given, centre, rate, shape, log_size, upper) - ops.log1mexp(-rate)
    return ops.where(upper, -1, 1) * (far - ops.log1mexp(far))


_inverse = Inverse(_logit_cdf)


class _Jumps(GivenMean):
    """What Tweedie shares with its part above 0."""

    dispersion = parameter(constraints.positive, r"The dispersion, :math:`\phi`.")
    power = parameter(
        constraints.Interval(1, 2, "neither"), "The power of the mean in the variance, :math:`p`."
    )

    @property
    def _rate(self: Traced) -> Expr:
        rest = 2 - in_float64(self.power)
        return ops.power(self.mean, rest) / (self.dispersion * rest)

    @property
    def _shape(self: Traced) -> Expr:
        return (2 - self.power) / (self.power - 1)

    @fused_property
    def _zero_logit(self: Traced) -> Expr:
        return -self._rate - self._log_positive_mass

    @property
    def _log_positive_mass(self: Traced) -> Expr:
        return log_cdf_from_hazard(ops.log(self._rate))

    def _log_density(self: Traced, x: Expr) -> Expr:
        return _log_density(precise_log_ratio(x, self.mean), self._rate, self._shape) - ops.log(x)

    def _positive_logit(self: Traced, x: Expr) -> Expr:
        return _logit_cdf(precise_log_ratio(x, self.mean), self._rate, self._shape)

    def _positive_quantile(self: Traced, t: Expr) -> Expr:
        count = _mean_count(self._rate)
        spread = ops.sqrt((1 / self._shape + (self._rate > 1)) / count)
        start = ops.log(count / self._rate) + ops.clip(spread * ndtri_of_logit(t), -math.e, 1)
        return self.mean * ops.exp(_inverse(t, start, self._rate, self._shape))


class _PositivePart(_Jumps):
    """A Tweedie draw, given that it is not 0. Its ``mean`` is only the parameter."""

    domain = constraints.positive

    def __init__(self, whole: Tweedie) -> None:
        self._parameters, self._batch_shape = whole._parameters, whole._batch_shape

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return self._log_density(x) - self._log_positive_mass

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return -ops.softplus(-self._positive_logit(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return -ops.softplus(self._positive_logit(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self._positive_quantile(ops.logit(x))


class _Gated(Law):
    """The atom and the part above it are kept apart, so that no small mass is a difference."""

    def __init__(self, d: Tweedie, context: Context) -> None:
        d = d._widened() if context.dtype == FLOAT64 else d
        gated = ZeroInflated(_PositivePart(d), logit=d._zero_logit, validate_args=False)
        super().__init__(d, context, gated._law(context))

    def inverse(self, q: Variable) -> Variable:
        return self.part.icdf(q)


class Tweedie(_Jumps):
    r"""A Poisson number of Gamma jumps, summed: a mass at 0 and a density above it.

    .. math:: P(0) = e^{-\lambda}, \qquad
        p(x) = \sum_{j \ge 1} \frac{\lambda^j e^{-\lambda}}{j!}
        \mathrm{Gamma}\left(x; j\alpha, \frac{\mu}{\lambda\alpha}\right), \qquad
        \lambda = \frac{\mu^{2 - p}}{\phi (2 - p)}, \quad \alpha = \frac{2 - p}{p - 1}

    The variance is :math:`\phi \mu^p`. ``log_prob(0)`` is that of the mass. The series is summed to
    rounding at a bounded cost, and has gradients by all three parameters. As for
    :class:`ZeroInflated`, samples carry no gradient, there is no mode, and the entropy is the mean
    of ``-log_prob``, here by quadrature.

    >>> print(f"{D.Tweedie(4, 2, 1.5).prob(0).item():.4f}")
    0.1353
    """

    domain = constraints.nonnegative
    support = "non negative"
    has_rsample = False
    _starts_with_atom = True

    def __init__(
        self,
        mean: ArrayLike,
        dispersion: ArrayLike,
        power: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__({"mean": mean, "dispersion": dispersion, "power": power}, validate_args)

    def _law(self, context: Context) -> Law:
        return _Gated(self, context)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return ops.where(x == 0, -self._rate, self._log_density(x))

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        by_log_mean = (x - self.mean) / self.mean * self._rate * (2 - self.power)
        return {"mean": by_log_mean / self.mean}

    def _log_above(self: Traced, x: Expr) -> Expr:
        return self._log_positive_mass - ops.where(x == 0, 0, ops.softplus(self._positive_logit(x)))

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        part = self._log_positive_mass - ops.softplus(-self._positive_logit(x))
        value = log_tail(log_sum(-self._rate, part), self._log_above(x))
        return ops.where(x == 0, -self._rate, value)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return self._log_above(x)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        # A level that was rounded from the mass at 0 counts as reached there.
        share = -self._rate - ops.log(x)
        is_zero = (x == 0) | (share > -0.5 * ops.limit("eps"))
        logit = ops.where(is_zero, -INF, ops.logit(x) + ops.log1mexp(share))
        return ops.where(x == 1, INF, ops.where(is_zero, 0, self._positive_quantile(logit)))

    @fused_property
    def stddev(self: Traced) -> Expr:
        return ops.sqrt(self.dispersion) * ops.power(self.mean, 0.5 * in_float64(self.power))

    @property
    def entropy(self) -> Variable:
        with methods.context_of(self._dtype, self._parameters.device) as context:
            law = self._law(context.wide)
            return methods.finished(law, law.numerical("entropy"), self._dtype)

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        count = samplers.poisson_variate(self._rate, Stream(key, element))
        t = log_gamma_variate(ops.maximum(count, 1) * self._shape, Stream(key, element, 1))
        x = self.mean * (ops.exp(t) / (self._rate * self._shape))
        return ops.where(count == 0, 0, self._inside(x))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return new_variable(self._from_noise(*noise.stream(shape)).array, False)
