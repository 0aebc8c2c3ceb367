"""The Cauchy distribution."""

import math

from chainprob._kl import register_kl
from chainprob.distributions._bases.location_scale import LocationScale
from chainprob.distributions._core.fused import Traced, fused, fused_kl
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import NAN, Expr, log1p_square, ops


def log_upper_tail(x: Expr, scale: Expr) -> Expr:
    """``log(atan(scale / x) / pi)`` for ``x >= 0``, also where the ratio underflows."""
    angle = ops.where(x < scale, math.pi / 2 - ops.atan(x / scale), ops.atan(scale / x))
    return ops.rarely(angle < 1e-30, ops.log_ratio(scale, x), ops.log(angle)) - math.log(math.pi)


def cotangent_of_share(share: Expr) -> Expr:
    """``cot(pi * share)`` on [0, 1/2], accurate at both ends."""
    return ops.sin(math.pi * (0.5 - share)) / ops.sin(math.pi * share)


def divergence(distance: Expr | float, p_scale: Expr, q_scale: Expr) -> Expr:
    mean_scale = 2 * ops.sqrt(p_scale) * ops.sqrt(q_scale)
    stretch = (p_scale - q_scale) / mean_scale
    shift = log1p_square(distance, p_scale + q_scale)
    return log1p_square(stretch, 1) + shift


class Cauchy(LocationScale):
    r"""The Cauchy distribution. Its mean and variance are undefined, and so are NaN.

    .. math:: p(x) = \frac{1}{\pi s (1 + z^2)}, \quad z = \frac{x - \mu}{s}

    >>> print(f"{D.Cauchy(0, 1e-20).log_prob(1e30).item():.2f}")
    -185.35
    """

    _standard_mean = _standard_stddev = NAN
    _standard_entropy = math.log(4 * math.pi)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return -log1p_square(x - self.loc, self.scale) - ops.log(self.scale) - math.log(math.pi)

    def _log_below(self: Traced, offset: Expr) -> Expr:
        tail = log_upper_tail(ops.where(offset < 0, -offset, offset), self.scale)
        return ops.where(offset < 0, tail, ops.log1mexp(tail))

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return self._log_below(x - self.loc)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return self._log_below(self.loc - x)

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        spread = math.log(4) - log1p_square(x - self.loc, self.scale)
        return (x - self.loc) * (2 / math.pi * ops.atan(self._standardise(x))) + (
            self.scale * (spread / math.pi)
        )

    def _standard_icdf(self: Traced, q: Expr) -> Expr:
        return ops.where(q < 0.5, -1, 1) * cotangent_of_share(ops.where(q < 0.5, q, 1 - q))


@register_kl(Cauchy, Cauchy)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    return divergence(p.loc - q.loc, p.scale, q.scale)
