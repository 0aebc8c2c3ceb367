"""The Laplace distribution."""

import math

from chainprob._kl import register_kl
from chainprob.distributions._bases.location_scale import LocationScale
from chainprob.distributions._core.fused import Traced, fused_kl
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import INF, Expr, exp_excess, ops


class Laplace(LocationScale):
    r"""The double exponential distribution.

    .. math:: p(x) = \frac{1}{2b} \exp\left(-\frac{|x - \mu|}{b}\right)

    >>> print(f"{D.Laplace(0, 1).log_cdf(-200).item():.3f}")
    -200.693
    """

    _standard_stddev = math.sqrt(2)
    _standard_entropy = 1 + math.log(2)

    def _standard_log_density(self: Traced, z: Expr) -> Expr:
        return -abs(z) - math.log(2)

    def _standard_slope(self: Traced, z: Expr) -> Expr:
        return ops.where(z > 0, -1, z < 0)

    def _standard_log_cdf(self: Traced, z: Expr) -> Expr:
        return ops.where(z < 0, z - math.log(2), ops.log1p(-0.5 * ops.exp(-z)))

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        return abs(x - self.loc) + self.scale * (ops.exp(-abs(self._standardise(x))) - 0.75)

    def _standard_icdf(self: Traced, q: Expr) -> Expr:
        return ops.where(q < 0.5, ops.log(2 * q), -ops.log(2 * (1 - q)))


@register_kl(Laplace, Laplace)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    log_ratio, distance = ops.log_ratio(p.scale, q.scale), abs(p.loc - q.loc)
    apart = ops.times(p.scale / q.scale, exp_excess(-distance / p.scale))
    return exp_excess(log_ratio) + ops.where(distance / p.scale < INF, apart, distance / q.scale)
