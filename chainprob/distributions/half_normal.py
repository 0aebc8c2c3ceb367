"""The half-normal distribution."""

import math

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
    Expr,
    Shape,
    erf,
    exp_excess,
    ndtri_of_logit,
    normal_density,
    ops,
    precise_log_ratio,
)

_LOG_PEAK = 0.5 * math.log(2 / math.pi)


def _logit_cdf_at_log(v: Expr) -> Expr:
    z = ops.exp(v)
    below = ops.rarely(v < -20, v + _LOG_PEAK, ops.log(erf(z * math.sqrt(0.5))))
    return below - (math.log(2) + ops.log_ndtr(-z))


def _log_quantile(logit: Expr) -> Expr:
    z = ndtri_of_logit(ops.softplus(logit + math.log(2)))
    # One Newton step restores the digits of a small z.
    polished = z + (ops.sigmoid(logit) - erf(z * math.sqrt(0.5))) / (2 * normal_density(z))
    small = ops.rarely(logit < -20, -ops.softplus(-logit) - _LOG_PEAK, ops.log(polished))
    return ops.where(logit < -1, small, ops.log(z))


_LOG_SIZE = free_laws.Law(
    lambda v: v - 0.5 * ops.exp(2 * v) + _LOG_PEAK, _logit_cdf_at_log, _log_quantile
)


class HalfNormal(Scalar):
    r"""The size of a normal draw about 0.

    .. math:: p(x) = \frac{\sqrt{2}}{\sigma\sqrt{\pi}} \exp\left(-\frac{x^2}{2\sigma^2}\right),
        \quad x \ge 0

    >>> print(f"{D.HalfNormal(1).cdf(1.96).item():.3f}")
    0.950
    """

    scale = parameter(constraints.positive, "The scale of the normal distribution.")

    domain = constraints.nonnegative
    support = "positive"

    def __init__(self, scale: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"scale": scale}, validate_args)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return _LOG_SIZE.shifted(ops.log(self.scale))

    def _is_smooth(self: Traced, u: Expr) -> bool:
        return True

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        z = x / self.scale
        return -0.5 * z * z - (ops.log(self.scale) + 0.5 * math.log(math.pi / 2))

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        z = x / self.scale
        return {"x": -z / self.scale, "scale": (z * z - 1) / self.scale}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        z = x / self.scale
        near = ops.log(erf(z * math.sqrt(0.5)))
        return ops.where(z < 1, near, ops.log1p(-2 * ops.ndtr(-z)))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        z = x / self.scale
        near = ops.log1p(-erf(z * math.sqrt(0.5)))
        return ops.where(z < 1, near, math.log(2) + ops.log_ndtr(-z))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        z = -ops.ndtri(0.5 * (1 - x))
        # One Newton step restores the digits of a small x that 1 - x rounds away.
        polished = z + (x - erf(z * math.sqrt(0.5))) / (2 * normal_density(z))
        return self.scale * ops.where(x < 0.25, polished, z)

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        z = x / self.scale
        spread = 4 * normal_density(z) - 2 / math.sqrt(math.pi)
        return x * (2 * erf(z * math.sqrt(0.5)) - 1) + self.scale * spread

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.scale * math.sqrt(2 / math.pi)

    @fused_property
    def stddev(self: Traced) -> Expr:
        return self.scale * math.sqrt(1 - 2 / math.pi)

    @fused_property
    def mode(self: Traced) -> Expr:
        return 0 * self.scale

    @fused_property
    def entropy(self: Traced) -> Expr:
        return ops.log(self.scale) + 0.5 * (1 + math.log(math.pi / 2))

    @fused
    def _from_noise(self: Traced, noise: Expr) -> Expr:
        return self._inside(self.scale * abs(noise))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(noise.normal(shape, self._parameters.dtype))


@register_kl(HalfNormal, HalfNormal)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    return 0.5 * exp_excess(2 * precise_log_ratio(p.scale, q.scale))
