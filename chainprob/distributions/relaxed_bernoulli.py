"""The binary Concrete distribution, and that of its logit."""

import math
from typing import Any

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.distributions._bases.scored_noise import ScoredByNoise
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.kernels import INF, Expr, Shape, formula, frozen, in_float64, ops
from chainprob.transforms import log_sigmoid_slope, open_sigmoid


@formula
def straight_through(hard: Expr, soft: Expr) -> Expr:
    """The value of ``hard``, with the gradient of ``soft``."""
    return ops.where(soft == soft, hard, soft)


straight_through.partials(lambda hard, soft: (0, 1))


class _BinaryConcrete(ScoredByNoise):
    """A logistic draw about ``logit``, over the temperature. A subclass says how it is written."""

    temperature = parameter(constraints.positive, r"The temperature, :math:`\tau`.")
    p = parameter(
        constraints.unit_interval,
        "The probability of success, which a draw approaches as the temperature falls.",
        otherwise=lambda d: ops.sigmoid(d.logit),
    )
    logit = parameter(
        constraints.extended_real,
        r"The log-odds of success, :math:`\ell`.",
        otherwise=lambda d: ops.logit(d.p),
    )

    def __init__(
        self,
        temperature: ArrayLike,
        p: ArrayLike = None,
        logit: ArrayLike = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        given = {"temperature": temperature, **one_of(self, p=p, logit=logit)}
        super().__init__(given, validate_args)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.LOGISTIC.shifted(self.logit).scaled(1 / self.temperature)

    def _as_logit(self: Traced, x: Expr) -> Expr:
        return x

    def _standardised(self: Traced, x: Expr) -> Expr:
        return self.temperature * self._as_logit(x) - self.logit

    def _or_certain(self: Traced, value: Expr, x: Expr) -> Expr:
        """An infinite logit puts all the mass on one end, which otherwise has none."""
        logit = self._as_logit(x)
        at_an_end = ops.isinf(self.logit) | ops.isinf(logit)
        return ops.rarely(at_an_end, ops.where(logit == self.logit, 0, -INF), value)

    def _logit_draw(self: Traced, uniform: Expr) -> Expr:
        draw = (self.logit + ops.logit(uniform)) / self.temperature
        return ops.rarely(ops.isinf(self.logit), frozen(self.logit), draw)

    def _log_prob_of_logit_draw(self: Traced, uniform: Expr) -> Expr:
        return ops.log(self.temperature) + ops.log(uniform) + ops.log1p(-uniform)

    @fused
    def cdf(self: Traced, x: Expr) -> Expr:
        return ops.sigmoid(self._standardised(x))

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return -ops.softplus(-self._standardised(x))

    @fused
    def survival_function(self: Traced, x: Expr) -> Expr:
        return ops.sigmoid(-self._standardised(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return -ops.softplus(self._standardised(x))

    def _noise(self, shape: Shape, noise: Noise) -> Any:
        return noise.uniform(shape)


class LogitRelaxedBernoulli(_BinaryConcrete):
    r"""The logit of a :class:`RelaxedBernoulli` draw, which does not saturate at any temperature.

    .. math:: p(x) = \tau\,\sigma(\tau x - \ell)\,\sigma(\ell - \tau x)

    Give ``temperature`` and exactly one of ``p`` and ``logit``.

    >>> D.LogitRelaxedBernoulli(0.5, logit=2).mean.item()
    4.0
    """

    domain = constraints.extended_real
    support = "real"

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        value = ops.log(self.temperature) + log_sigmoid_slope(self._standardised(x))
        return self._or_certain(value, x)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self._logit_draw(x)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.logit / self.temperature

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.logit / self.temperature

    @fused_property
    def stddev(self: Traced) -> Expr:
        return ops.where(ops.isinf(self.logit), 0, math.pi / math.sqrt(3) / self.temperature)

    @fused_property
    def variance(self: Traced) -> Expr:
        return self.stddev**2

    @fused_property
    def entropy(self: Traced) -> Expr:
        return ops.where(ops.isinf(self.logit), 0, 2 - ops.log(self.temperature))

    @fused
    def _from_noise(self: Traced, uniform: Expr) -> Expr:
        draw = self._logit_draw(in_float64(uniform))
        return ops.where(ops.isinf(self.logit), draw, ops.finite(draw))

    @fused
    def _log_prob_from_noise(self: Traced, uniform: Expr) -> Expr:
        return ops.where(
            ops.isinf(self.logit), 0, self._log_prob_of_logit_draw(in_float64(uniform))
        )


class RelaxedBernoulli(_BinaryConcrete):
    r"""The binary Concrete distribution: a differentiable stand-in for a Bernoulli draw.

    .. math:: p(x) = \frac{\tau\,\sigma(z)\,\sigma(-z)}{x\,(1 - x)}, \qquad
        z = \tau \log\frac{x}{1 - x} - \ell

    Give ``temperature`` and exactly one of ``p`` and ``logit``. Draws stay strictly between 0 and
    1, except that ``p`` of 0 or 1 always draws that end, and scores it 0. At low temperatures most
    draws are rounded: ``sample_and_log_prob`` is exact all the same, but to score a draw under a
    second distribution, use :class:`LogitRelaxedBernoulli`.

    >>> D.RelaxedBernoulli(0.1, p=0.75).survival_function(0.5).item()
    0.75
    """

    domain = constraints.unit_interval
    support = "[0, 1]"

    def _as_logit(self: Traced, x: Expr) -> Expr:
        return ops.logit(x)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        value = ops.log(self.temperature) + log_sigmoid_slope(self._standardised(x))
        return self._or_certain(value - (ops.log(x) + ops.log1p(-x)), x)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return ops.sigmoid(self._logit_draw(x))

    @fused
    def _from_noise(self: Traced, uniform: Expr) -> Expr:
        return open_sigmoid(self._logit_draw(in_float64(uniform)))

    @fused
    def _log_prob_from_noise(self: Traced, uniform: Expr) -> Expr:
        uniform = in_float64(uniform)
        value = self._log_prob_of_logit_draw(uniform) - log_sigmoid_slope(self._logit_draw(uniform))
        return ops.where(ops.isinf(self.logit), 0, ops.finite(value))

    @fused
    def _rounded_from_noise(self: Traced, uniform: Expr) -> Expr:
        draw = self._logit_draw(in_float64(uniform))
        return straight_through(draw > 0, ops.sigmoid(draw))

    def sample_straight_through(self, sample_shape: int | Shape = (), rng: Any = None) -> Variable:
        """A Bernoulli draw of 0 or 1, with the gradient of the relaxed draw that rounds to it."""
        return self._rounded_from_noise(self._noise(*self._noise_for(sample_shape, rng)))
