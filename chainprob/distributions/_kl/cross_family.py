"""KL divergences between different scalar families."""

import math
from collections.abc import Callable, Sequence

from chainprob._kl import register_kl
from chainprob.distributions._bases.gamma import GammaBase
from chainprob.distributions._core.fused import Traced, fused_kl
from chainprob.distributions.bernoulli import Bernoulli
from chainprob.distributions.beta import Beta
from chainprob.distributions.continuous_bernoulli import ContinuousBernoulli
from chainprob.distributions.exponential import Exponential
from chainprob.distributions.gumbel import Gumbel
from chainprob.distributions.laplace import Laplace
from chainprob.distributions.normal import Normal
from chainprob.distributions.pareto import Pareto
from chainprob.distributions.poisson import Poisson
from chainprob.distributions.uniform import Uniform, mean_log_between
from chainprob.kernels import INF, LOG_SQRT_2PI, Expr, erf, in_float64, normal_density, number, ops


def _register(q_class: type, p_classes: Sequence[type]) -> Callable[[Callable[..., Expr]], None]:
    """Decorate the average of ``q.log_prob`` under ``p``, for where it is finite."""

    def register(average: Callable[..., Expr]) -> None:
        @fused_kl
        def rule(p: Traced, q: Traced) -> Expr:
            value, mine, theirs = in_float64(-p.entropy - average(p, q)), p.domain, q.domain
            uncovered = (number(mine.low) < theirs.low) | (number(mine.high) > theirs.high)
            return ops.where(uncovered, INF, value)

        for p_class in p_classes:
            register_kl(p_class, q_class)(rule)

    return register


_BOUNDED = Beta, ContinuousBernoulli, Uniform
_POSITIVE = Exponential, GammaBase, Pareto


@_register(Normal, [*_BOUNDED, *_POSITIVE, Gumbel, Laplace])
def _(p: Traced, q: Traced) -> Expr:
    spread = q._in_scales(p.mean - q.loc) ** 2 + q._in_scales(p.stddev) ** 2
    return -0.5 * spread - q.log_scale - LOG_SQRT_2PI


@_register(Exponential, [*_BOUNDED, GammaBase, Pareto])
def _(p: Traced, q: Traced) -> Expr:
    return ops.log(q.lam) - q.lam * p.mean


@_register(GammaBase, [Beta, Exponential, Pareto, Uniform])
def _(p: Traced, q: Traced) -> Expr:
    k, scale = q._shape, q._scale
    return (k - 1) * p._mean_log - p.mean / scale - ops.lgamma(k) - k * ops.log(scale)


@_register(Gumbel, [Exponential, GammaBase, Normal, Uniform])
def _(p: Traced, q: Traced) -> Expr:
    growth = ops.exp(q.loc / q.scale + p._log_mgf(-1 / q.scale))
    return (q.loc - p.mean) / q.scale - growth - ops.log(q.scale)


@_register(Laplace, [Normal])
def _(p: Traced, q: Traced) -> Expr:
    z = p._in_scales(p.loc - q.loc)
    distance = 2 * p.scale * normal_density(z) + (p.loc - q.loc) * erf(z * math.sqrt(0.5))
    return -distance / q.scale - ops.log(2 * q.scale)


@_register(Uniform, [Beta, ContinuousBernoulli])
def _(p: Traced, q: Traced) -> Expr:
    return -ops.log(q.scale)


@_register(ContinuousBernoulli, [Beta, Uniform])
def _(p: Traced, q: Traced) -> Expr:
    return q.log_prob(p.mean)  # its log-density is linear


@_register(Beta, [Uniform])
def _(p: Traced, q: Traced) -> Expr:
    mirrored = mean_log_between(1 - p.high, 1 - p.low)
    return (q.a - 1) * p._mean_log + (q.b - 1) * mirrored - ops.lbeta(q.a, q.b)


@_register(Pareto, [Uniform])
def _(p: Traced, q: Traced) -> Expr:
    return ops.log(q.alpha) + q.alpha * ops.log(q.scale) - (q.alpha + 1) * p._mean_log


@_register(Poisson, [Bernoulli])
def _(p: Traced, q: Traced) -> Expr:
    return ops.weighted(p.p, q.log_lam) - q.lam
