"""The logistic distribution."""

import math

from chainprob.distributions._bases.location_scale import LocationScale
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import Expr, ops


class Logistic(LocationScale):
    r"""The distribution whose cdf is the sigmoid.

    .. math:: p(x) = \frac{e^{-z}}{s (1 + e^{-z})^2}, \quad z = \frac{x - \mu}{s}

    >>> D.Logistic(3, 2).cdf(3).item()
    0.5
    """

    _standard_stddev = math.pi / math.sqrt(3)
    _standard_entropy = 2
    _standard_law = free_laws.LOGISTIC

    def _standard_log_density(self: Traced, z: Expr) -> Expr:
        return -abs(z) - 2 * ops.softplus(-abs(z))

    def _standard_slope(self: Traced, z: Expr) -> Expr:
        drop = ops.expm1(ops.where(z > 0, -z, z))
        return ops.where(z > 0, drop, -drop) / (2 + drop)

    def _standard_log_cdf(self: Traced, z: Expr) -> Expr:
        return -ops.softplus(-z)

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        return abs(x - self.loc) + self.scale * (2 * ops.softplus(-abs(self._standardise(x))) - 1)

    def _standard_icdf(self: Traced, q: Expr) -> Expr:
        return ops.logit(q)
