"""The Weibull distribution."""

import math

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.gamma import log_relative_square
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import (
    EULER,
    Expr,
    in_float64,
    log_cdf_from_hazard,
    log_gamma_cdf,
    ops,
    precise_log_ratio,
)


class Weibull(Scalar):
    r"""A lifetime whose hazard is a power of age.

    .. math:: p(x) = \frac{k}{s} z^{k - 1} \exp(-z^k), \quad z = \frac{x}{s} \ge 0

    >>> print(f"{D.Weibull(2, 1).log_survival_function(3).item():.4f}")
    -9.0000
    """

    k = parameter(constraints.positive, "The shape.")
    scale = parameter(constraints.positive, "The scale.")

    domain = constraints.nonnegative
    support = "positive"

    def __init__(
        self, k: ArrayLike, scale: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"k": k, "scale": scale}, validate_args)

    def _log_hazard(self: Traced, x: Expr) -> Expr:
        return self.k * precise_log_ratio(x, self.scale)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.LOG_EXPONENTIAL.scaled(1 / self.k).shifted(ops.log(self.scale))

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        log_z = precise_log_ratio(x, self.scale)
        rise = ops.weighted(self.k - 1, log_z)
        return ops.log_ratio(self.k, self.scale) + rise - ops.exp(self.k * log_z)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        log_z = precise_log_ratio(x, self.scale)
        excess = ops.expm1(self.k * log_z)
        by_k = ops.where(x == 0, 0, 1 / self.k - log_z * excess)
        by_x = ops.where(x == 0, -1 / self.scale, -(self.k * excess + 1) / x)
        return {"k": by_k, "scale": self.k * excess / self.scale, "x": by_x}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return log_cdf_from_hazard(self._log_hazard(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return -ops.exp(self._log_hazard(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return ops.exp(ops.log(-ops.log1p(-x)) / self.k) * self.scale

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        t = 1 / in_float64(self.k)
        log_mean = ops.log(self.scale) + ops.lgamma(1 + t)
        reached = ops.where(x == 0, 0, ops.exp(log_mean + log_gamma_cdf(t, self._log_hazard(x))))
        return (x - reached) + (ops.exp(log_mean - math.log(2) * t) - reached)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.scale * ops.exp(ops.lgamma(1 + 1 / self.k))

    @fused_property
    def stddev(self: Traced) -> Expr:
        t = 1 / in_float64(self.k)
        excess = ops.lgamma(1 + 2 * t) - 2 * ops.lgamma(1 + t)
        excess = ops.rarely(t < 0.03, log_relative_square(t, 1e300), excess)
        return self.mean * ops.sqrt(ops.expm1(excess))

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.where(self.k > 1, self.scale * ops.exp(ops.log1p(-1 / self.k) / self.k), 0)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return EULER * (1 - 1 / self.k) + ops.log_ratio(self.scale, self.k) + 1


@register_kl(Weibull, Weibull)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    ratio, shift = in_float64(q.k) / p.k, q.k * precise_log_ratio(p.scale, q.scale)
    growth = ops.expm1(ops.lgamma(1 + ratio) + shift)
    return EULER * (ratio - 1) - ops.log(ratio) - shift + growth
