"""The half-Cauchy distribution."""

import math
from typing import Any

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions.cauchy import cotangent_of_share, divergence, log_upper_tail
from chainprob.kernels import INF, NAN, Expr, log1p_square, ops
from chainprob.transforms import log_sigmoid_slope


def _odd(near_zero: Any) -> Any:
    """An odd function, from its values at and below 0."""
    return lambda x: ops.where(x > 0, -1, 1) * near_zero(ops.where(x > 0, -x, x))


def _logit_cdf_at_log(v: Expr) -> Expr:
    below = ops.logit(2 / math.pi * ops.atan(ops.exp(v)))
    return ops.rarely(v < -40, v + math.log(2 / math.pi), below)


def _log_quantile(logit: Expr) -> Expr:
    v = -ops.log(cotangent_of_share(0.5 * ops.sigmoid(logit)))
    return ops.rarely(logit < -40, logit - math.log(2 / math.pi), v)


_LOG_SIZE = free_laws.Law(
    lambda v: 0.5 * log_sigmoid_slope(2 * v) + math.log(2 / math.pi),
    _odd(_logit_cdf_at_log),
    _odd(_log_quantile),
)


class HalfCauchy(Scalar):
    r"""The size of a Cauchy draw about 0. Its mean and variance are infinite.

    .. math:: p(x) = \frac{2}{\pi s (1 + (x / s)^2)}, \quad x \ge 0

    >>> print(f"{D.HalfCauchy(5).icdf(0.5).item():.3f}")
    5.000
    """

    scale = parameter(constraints.positive, "The scale, which is the median.")

    domain = constraints.nonnegative
    support = "positive"

    def __init__(self, scale: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"scale": scale}, validate_args)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return _LOG_SIZE.shifted(ops.log(self.scale))

    def _is_smooth(self: Traced, u: Expr) -> Expr:
        return u < ops.log(self.scale) + 10

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return math.log(2 / math.pi) - log1p_square(x, self.scale) - ops.log(self.scale)

    def _log_share(self: Traced, a: Expr, b: Expr) -> Expr:
        """The logarithm of ``atan(b / a)`` as a share of a right angle."""
        smaller = log_upper_tail(ops.where(a < b, b, a), ops.where(a < b, a, b)) + math.log(2)
        return ops.where(a < b, ops.log1mexp(smaller), smaller)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return self._log_share(self.scale, x)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return self._log_share(x, self.scale)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        cotangent = cotangent_of_share(0.5 * ops.where(x < 0.5, x, 1 - x))
        tangent = ops.sin(math.pi / 2 * x) / ops.cos(math.pi / 2 * x)
        return self.scale * ops.where(x < 0.5, tangent, cotangent)

    @fused_property
    def mean(self: Traced) -> Expr:
        return ops.where(self.scale >= 0, INF, NAN)

    @fused_property
    def stddev(self: Traced) -> Expr:
        return self.mean

    @fused_property
    def mode(self: Traced) -> Expr:
        return 0 * self.scale

    @fused_property
    def entropy(self: Traced) -> Expr:
        return ops.log(self.scale) + math.log(2 * math.pi)


@register_kl(HalfCauchy, HalfCauchy)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    return divergence(0, p.scale, q.scale)
