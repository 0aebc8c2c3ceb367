"""The generalised normal distribution."""

import math

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.distributions._bases.location_scale import Standardised
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.functions import log_of_draw
from chainprob.kernels import (
    INF,
    Expr,
    Shape,
    Stream,
    in_float64,
    log_gamma_quantile,
    log_gamma_sf,
    ops,
    precise_log_ratio,
    samplers,
)


class GeneralizedNormal(Standardised):
    r"""The exponential power family: Laplace at a power of 1, normal at 2, and flatter beyond.

    .. math:: p(x) = \frac{\exp(-|z|^\beta)}{2 s \Gamma(1 + 1/\beta)}, \quad z = \frac{x - \mu}{s}

    It is SciPy's ``gennorm``, so at a power of 2 the standard deviation is :math:`s / \sqrt 2`.

    >>> print(f"{D.GeneralizedNormal(0, 2, 2).variance.item():.4f}")
    2.0000
    """

    power = parameter(constraints.positive, r"The power, :math:`\beta`.")

    def __init__(
        self,
        loc: ArrayLike,
        scale: ArrayLike,
        power: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__({"loc": loc, "scale": scale, "power": power}, validate_args)

    @property
    def _log_peak(self: Traced) -> Expr:
        """The log-density at the mode, for a scale of 1."""
        return -ops.lgamma(1 + 1 / self.power) - math.log(2)

    def _log_size(self: Traced, offset: Expr) -> Expr:
        return precise_log_ratio(abs(offset), self.scale)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.symmetric(self)

    def _log_prob_bulk(self: Traced, x: Expr) -> Expr:
        return -ops.exp(self.power * self._log_size(x - self.loc))

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return (self._log_peak - ops.log(self.scale)) + self._log_prob_bulk(x)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        beta, offset = self.power, x - self.loc
        fall = ops.where(offset == 0, 0, -self._log_prob_bulk(x))
        # At the mode the slope counts as 0, and this gives the curvature there.
        bend = ops.where(beta == 2, 2 / self.scale**2, ops.where((beta > 1) & (beta < 2), INF, 0))
        by_loc = ops.rarely(offset == 0, ops.times(offset, bend), beta * fall / offset)
        by_power = ops.digamma(1 + 1 / beta) / beta**2 - ops.times(fall, self._log_size(offset))
        by_scale = (beta * fall - 1) / self.scale
        return {"x": -by_loc, "loc": by_loc, "scale": by_scale, "power": by_power}

    def _log_below(self: Traced, offset: Expr) -> Expr:
        tail = log_gamma_sf(1 / self.power, self.power * self._log_size(offset)) - math.log(2)
        # At the centre the logarithm is infinite, and the tangent gives the derivatives.
        centre = ops.log(0.5 + offset / self.scale * ops.exp(self._log_peak))
        return ops.where(offset == 0, centre, ops.where(offset < 0, tail, ops.log1mexp(tail)))

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return self._log_below(x - self.loc)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return self._log_below(self.loc - x)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        outside = 2 * ops.where(x < 0.5, x, 1 - x)
        size = ops.exp(log_gamma_quantile(1 / self.power, 1 - outside, outside) / self.power)
        centre = ops.times(x - 0.5, ops.exp(-self._log_peak))
        return self.loc + self.scale * ops.where(x == 0.5, centre, ops.where(x < 0.5, -size, size))

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.loc

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.loc

    @fused_property
    def stddev(self: Traced) -> Expr:
        k = 1 / in_float64(self.power)
        return self.scale * ops.exp(0.5 * (ops.lgamma_difference(1 + k, 2 * k) - math.log(3)))

    @fused_property
    def entropy(self: Traced) -> Expr:
        return 1 / self.power - self._log_peak + ops.log(self.scale)

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        # A Gamma(k) draw is a Gamma(1 + k) one times a power of a uniform, which brings the sign.
        k, uniform = 1 / self.power, samplers.uniforms(Stream(key, element, 1))[0]
        z = (2 * uniform - 1) * ops.exp(k * log_of_draw(1 + k, key, element))
        return self._inside(self.loc + ops.times(self.scale, z))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(*noise.stream(shape))
