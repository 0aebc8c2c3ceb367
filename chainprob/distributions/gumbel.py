"""The Gumbel distribution."""

import math

from chainprob._kl import register_kl
from chainprob.distributions._bases.location_scale import LocationScale
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused_kl
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import (
    EULER,
    INF,
    Expr,
    in_float64,
    log_cdf_from_hazard,
    log_gamma_sf,
    number,
    ops,
)


class Gumbel(LocationScale):
    r"""The distribution of a maximum.

    .. math:: p(x) = \frac{1}{s} \exp(-z - e^{-z}), \quad z = \frac{x - \mu}{s}

    >>> D.Gumbel(0, 1).log_survival_function(500).item()
    -500.0
    """

    _standard_mean = EULER
    _standard_stddev = math.pi / math.sqrt(6)
    _standard_entropy = 1 + EULER
    _standard_law = free_laws.LOG_EXPONENTIAL.mirrored()

    def _standard_log_density(self: Traced, z: Expr) -> Expr:
        return ops.where(z == -INF, z, -z - ops.exp(-z))

    def _standard_slope(self: Traced, z: Expr) -> Expr:
        return ops.expm1(-z)

    def _standard_log_cdf(self: Traced, z: Expr) -> Expr:
        return -ops.exp(-z)

    def _standard_log_sf(self: Traced, z: Expr) -> Expr:
        return log_cdf_from_hazard(-z)

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        z = self._standardise(in_float64(x))
        # The exponential integral of exp(-z) is the gamma tail over its shape, as that goes to 0.
        integral = 1e30 * ops.exp(log_gamma_sf(number(1e-30), -z))
        near = self.scale * (2 * integral + (EULER - math.log(2))) - (x - self.loc)
        return ops.where(z > 40, (x - self.loc) - self.scale * (EULER + math.log(2)), near)

    def _standard_icdf(self: Traced, q: Expr) -> Expr:
        return -ops.log(-ops.log(q))


@register_kl(Gumbel, Gumbel)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    ratio, shift = in_float64(p.scale) / q.scale, (p.loc - q.loc) / q.scale
    growth = ops.expm1(ops.lgamma(1 + ratio) - shift)
    return EULER * (ratio - 1) - ops.log_ratio(p.scale, q.scale) + shift + growth
