"""The log-normal distribution."""

import math
from typing import ClassVar

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import (
    LOG_SQRT_2PI,
    Expr,
    Shape,
    erf,
    exp_excess,
    in_float64,
    log_exprel,
    ops,
    precise_log_ratio,
)


class LogNormal(Scalar):
    r"""The exponential of a normal draw.

    .. math:: p(x) = \frac{1}{x\sigma\sqrt{2\pi}}
        \exp\left(-\frac{(\log x - \mu)^2}{2\sigma^2}\right)

    >>> D.LogNormal(0, 3).icdf(0.5).item()
    1.0
    """

    mu = parameter(constraints.real, "The mean of the logarithm.")
    sigma = parameter(constraints.positive, "The standard deviation of the logarithm.")

    domain = constraints.positive
    support = "positive"

    _zero_scales: ClassVar = {"sigma": 0.0}
    _limit_point = property(lambda self: ops.exp(self.mu))

    def __init__(
        self, mu: ArrayLike, sigma: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"mu": mu, "sigma": sigma}, validate_args)

    def _standardise(self: Traced, x: Expr) -> Expr:
        return (ops.log(x) - self.mu) / self.sigma

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.NORMAL.scaled(self.sigma).shifted(self.mu)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        z = self._standardise(x)
        return -0.5 * z * z - ops.log(x) - (ops.log(self.sigma) + LOG_SQRT_2PI)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        z = self._standardise(x)
        by_mu = z / self.sigma
        return {"mu": by_mu, "sigma": (z * z - 1) / self.sigma, "x": -(by_mu + 1) / x}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return ops.log_ndtr(self._standardise(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return ops.log_ndtr(-self._standardise(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return ops.exp(self.mu + self.sigma * ops.ndtri(x))

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        z, log_mean = self._standardise(in_float64(x)), self.mu + 0.5 * self.sigma**2
        below = ops.where(x == 0, 0, ops.exp(log_mean + ops.log_ndtr(z - self.sigma)))
        at_zero = ops.exp(log_mean + ops.log_ndtr(-math.sqrt(0.5) * self.sigma))
        return ops.where(x == 0, 0, x * erf(z * math.sqrt(0.5))) + 2 * (at_zero - below)

    @fused_property
    def mean(self: Traced) -> Expr:
        return ops.exp(self.mu + 0.5 * self.sigma**2)

    @fused_property
    def stddev(self: Traced) -> Expr:
        return self.sigma * ops.exp(self.mu + 0.5 * (self.sigma**2 + log_exprel(self.sigma**2)))

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.exp(self.mu - self.sigma**2)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return self.mu + ops.log(self.sigma) + (0.5 + LOG_SQRT_2PI)

    @fused
    def _from_noise(self: Traced, noise: Expr) -> Expr:
        return self._inside(ops.exp(self.mu + self.sigma * noise))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(noise.normal(shape, self._parameters.dtype))

    @fused
    def _free_from_noise(self: Traced, noise: Expr) -> Expr:
        return ops.finite(self.mu + self.sigma * noise)

    def _draw_free(self, shape: Shape, noise: Noise) -> Variable:
        return self._free_from_noise(noise.normal(shape, self._parameters.dtype))


@register_kl(LogNormal, LogNormal)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    z = (p.mu - q.mu) / q.sigma
    return 0.5 * (exp_excess(2 * precise_log_ratio(p.sigma, q.sigma)) + z * z)
