"""KL divergences between different scalar families."""

import math
from collections.abc import Callable, Sequence

from chainprob._kl import register_kl
from chainprob.distributions._bases.gamma import GammaBase
from chainprob.distributions._core.fused import Traced, fused_kl
from chainprob.distributions.asymmetric_laplace import AsymmetricLaplace
from chainprob.distributions.bernoulli import Bernoulli
from chainprob.distributions.beta import Beta
from chainprob.distributions.continuous_bernoulli import ContinuousBernoulli
from chainprob.distributions.exponential import Exponential
from chainprob.distributions.generalized_extreme_value import GeneralizedExtremeValue
from chainprob.distributions.generalized_normal import GeneralizedNormal
from chainprob.distributions.gompertz import Gompertz
from chainprob.distributions.gumbel import Gumbel
from chainprob.distributions.inverse_gaussian import InverseGaussian
from chainprob.distributions.laplace import Laplace
from chainprob.distributions.log_logistic import LogLogistic
from chainprob.distributions.log_normal import LogNormal
from chainprob.distributions.normal import Normal
from chainprob.distributions.pareto import Pareto
from chainprob.distributions.poisson import Poisson
from chainprob.distributions.skew_normal import SkewNormal
from chainprob.distributions.triangular import Triangular
from chainprob.distributions.uniform import Uniform, mean_log_between
from chainprob.kernels import (
    INF,
    LOG_SQRT_2PI,
    Expr,
    erf,
    exp_excess,
    in_float64,
    normal_density,
    number,
    ops,
)

Average = Callable[[Traced, Traced], Expr]


def _register(q_class: type, p_classes: Sequence[type]) -> Callable[[Average], Average]:
    """Decorate the average of ``q.log_prob`` under ``p``, for where it is finite."""

    def register(average: Average) -> Average:
        @fused_kl
        def rule(p: Traced, q: Traced) -> Expr:
            value, mine, theirs = in_float64(-p.entropy - average(p, q)), p.domain, q.domain
            uncovered = (number(mine.low) < theirs.low) | (number(mine.high) > theirs.high)
            return ops.where(uncovered, INF, value)

        for p_class in p_classes:
            register_kl(p_class, q_class)(rule)
        return average

    return register


_BOUNDED = Beta, ContinuousBernoulli, Triangular, Uniform
_POSITIVE = GammaBase, Gompertz, InverseGaussian, LogLogistic, Pareto
_REAL = AsymmetricLaplace, GeneralizedExtremeValue, GeneralizedNormal, Gumbel, Laplace, SkewNormal


@_register(Normal, [*_BOUNDED, *_POSITIVE, *_REAL, Exponential])
def _(p: Traced, q: Traced) -> Expr:
    spread = q._in_scales(p.mean - q.loc) ** 2 + q._in_scales(p.stddev) ** 2
    return -0.5 * spread - q.log_scale - LOG_SQRT_2PI


@_register(Exponential, [*_BOUNDED, *_POSITIVE])
def _(p: Traced, q: Traced) -> Expr:
    return ops.log(q.lam) - q.lam * p.mean


@_register(GammaBase, [Beta, Exponential, InverseGaussian, LogLogistic, Pareto, Uniform])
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


def _mean_overshoots(p: Traced, at: Expr) -> tuple[Expr, Expr]:
    """The means of ``max(at - x, 0)`` and of ``max(x - at, 0)``, under two exponential tails."""
    kappa, is_right = getattr(p, "asymmetry", 1), at > p.loc
    left, right = p.scale * kappa, p.scale / kappa
    near, far = ops.where(is_right, right, left), ops.where(is_right, left, right)
    gap = ops.where(is_right, at - p.loc, p.loc - at)
    weight = near * (near / (near + far))
    outer = weight * ops.exp(-gap / near)
    inner = far / (near + far) * (far + gap) + weight * exp_excess(-gap / near)
    return ops.where(is_right, inner, outer), ops.where(is_right, outer, inner)


def _two_exponentials(q: Traced, below: Expr, above: Expr) -> Expr:
    kappa = getattr(q, "asymmetry", 1)
    return 1 - q.entropy - (below / kappa + above * kappa) / q.scale


@_register(Laplace, [AsymmetricLaplace])
@_register(AsymmetricLaplace, [AsymmetricLaplace, Laplace])
def _(p: Traced, q: Traced) -> Expr:
    return _two_exponentials(q, *_mean_overshoots(p, q.loc))


@_register(AsymmetricLaplace, [Normal])
def _(p: Traced, q: Traced) -> Expr:
    z = p._in_scales(q.loc - p.loc)
    sides = (p.scale * (normal_density(w) + w * ops.ndtr(w)) for w in (z, -z))
    return _two_exponentials(q, *sides)


@_register(InverseGaussian, [GammaBase])
def _(p: Traced, q: Traced) -> Expr:
    # The mean of 1 / x exceeds 1 / mean by a share of 1 / (k - 1).
    spread = (((p.mean - q.mean) / q.mean) ** 2 + 1 / (p._shape - 1)) / p.mean
    rise = 0.5 * ops.log(q.concentration) - 1.5 * p._mean_log - LOG_SQRT_2PI
    return ops.where(p._shape > 1, rise - 0.5 * q.concentration * spread, -INF)


@_register(LogNormal, [LogLogistic])
def _(p: Traced, q: Traced) -> Expr:
    spread = ((p._mean_log - q.mu) / q.sigma) ** 2 + (math.pi / (p.k * q.sigma)) ** 2 / 3
    return -0.5 * spread - p._mean_log - ops.log(q.sigma) - LOG_SQRT_2PI


@_register(Uniform, [Beta, ContinuousBernoulli, Triangular])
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
