"""The inverse Gaussian distribution."""

import math

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.scalar import GivenMean, log_sum
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import (
    INF,
    LOG_SQRT_2PI,
    Expr,
    Inverse,
    Shape,
    Stream,
    exp_excess,
    formula,
    hazard_excess,
    in_float64,
    integrate,
    ndtri_of_logit,
    normal_hazard,
    ops,
    precise_log_ratio,
    samplers,
    scaled_exp_integral,
)

# These take u = log(x / mean), and root = sqrt(concentration / mean).


def _score(u: Expr, root: Expr) -> Expr:
    """``2 root sinh(u / 2)``, whose square is that of a standard normal draw."""
    half = ops.where(u < 0, -0.5 * u, 0.5 * u)
    return ops.where(u < 0, root, -root) * ops.exp(half) * ops.expm1(-2 * half)


def _from_score(score: Expr, root: Expr) -> Expr:
    h = abs(score) / (2 * root)
    size = ops.where(h < 1e8, ops.log1p(h + h * h / (1 + ops.sqrt(1 + h * h))), ops.log(2 * h))
    return ops.where(score < 0, -2 * size, 2 * size)


@formula
def _logit_cdf(u: Expr, root: Expr) -> Expr:
    # The upper tail is the normal one at the score, less the share exp(-drop) of it. The drop is
    # the integral of hazard_excess, which is taken as such where its two ends would cancel.
    a, gap = _score(u, root), 2 * root * ops.exp(-0.5 * u)
    below, above = ops.log_ndtr(a), ops.log_ndtr(-a)
    end = normal_hazard(root * (ops.exp(0.5 * u) + ops.exp(-0.5 * u)))
    by_ends = ops.where(
        a > 0, ops.log(end / normal_hazard(a)), ops.log(end) + above + 0.5 * a * a + LOG_SQRT_2PI
    )
    by_integral = integrate(lambda s, a: hazard_excess(a + s), gap, [a])
    drop = ops.rarely(gap < 0.01 * ops.maximum(a, 1), by_integral, by_ends)
    value = log_sum(below, above - drop) - (above + ops.log1mexp(-drop))
    return ops.where(a * a == INF, ops.where(a < 0, -INF, INF), value)


_inverse = Inverse(_logit_cdf)


def _quantile(t: Expr, root: Expr) -> Expr:
    # The lower tail is at most twice the normal one and the upper at most once, so this start is
    # outside the root, from where Newton's steps do not overshoot.
    score = ndtri_of_logit(ops.where(t < 0, t - 1.1, t))
    return _inverse(t, _from_score(score, root), root)


@formula
def _free_log_density(t: Expr, mean: Expr, lam: Expr) -> Expr:
    """That of ``t = log(x)``."""
    score = _score(t - ops.log(mean), ops.sqrt(lam) / ops.sqrt(mean))
    return 0.5 * (ops.log(lam) - t) - LOG_SQRT_2PI - 0.5 * score * score


@_free_log_density.partials
def _(t: Expr, mean: Expr, lam: Expr) -> tuple[Expr, Expr, None]:
    u = t - ops.log(mean)
    up, down = (lam / mean * ops.expm1(sign * u) for sign in (1, -1))
    # Far below the mean, the steep term does not depend on it.
    pull = ops.where(u < -1, ops.exp(ops.log(lam) - t) - lam / mean * ops.exp(u), down - up)
    return 0.5 * (pull - 1), up / mean, None


class InverseGaussian(GivenMean):
    r"""The time at which a Brownian motion with drift first reaches a level.

    .. math:: p(x) = \sqrt{\frac{\lambda}{2\pi x^3}}
        \exp\left(-\frac{\lambda (x - \mu)^2}{2 \mu^2 x}\right)

    It is SciPy's ``invgauss(mean / concentration, scale=concentration)``, and is also named after
    Wald.

    >>> print(f"{D.InverseGaussian(2, 4).variance.item():.4f}")
    2.0000
    """

    concentration = parameter(constraints.positive, r"The shape, :math:`\lambda`.")

    domain = constraints.positive
    support = "positive"

    def __init__(
        self, mean: ArrayLike, concentration: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"mean": mean, "concentration": concentration}, validate_args)

    @property
    def _root(self: Traced) -> Expr:
        return ops.sqrt(self.concentration) / ops.sqrt(self.mean)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        root, shift = self._root, ops.log(self.mean)
        return free_laws.Law(
            lambda t: _free_log_density(t, self.mean, self.concentration),
            lambda t: _logit_cdf(t - shift, root),
            lambda level: shift + _quantile(level, root),
        )

    def _log_prob_bulk(self: Traced, x: Expr) -> Expr:
        gap = (x - self.mean) / self.mean
        value = -0.5 * (self.concentration / x * gap) * gap
        score = (x - self.mean) / ops.sqrt(x) * (self._root / ops.sqrt(self.mean))
        return ops.rarely(~(abs(value) < INF), -0.5 * score * score, value)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        rise = 0.5 * ops.log(self.concentration) - 1.5 * ops.log(x) - LOG_SQRT_2PI
        return rise + self._log_prob_bulk(x)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        mean, lam = self.mean, self.concentration
        pull = lam / mean * ((x - mean) / mean)
        by_x = -(1.5 + 0.5 * pull * (1 + mean / x)) / x
        return {
            "mean": pull / mean,
            "concentration": (0.5 + self._log_prob_bulk(x)) / lam,
            "x": by_x,
        }

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return -ops.softplus(-_logit_cdf(precise_log_ratio(x, self.mean), self._root))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return -ops.softplus(_logit_cdf(precise_log_ratio(x, self.mean), self._root))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self.mean * ops.exp(_quantile(ops.logit(x), self._root))

    @fused_property
    def stddev(self: Traced) -> Expr:
        return self.mean / self._root

    @fused_property
    def mode(self: Traced) -> Expr:
        h = 1.5 * in_float64(self.mean) / self.concentration
        return self.mean / (h + ops.where(h < 1e8, ops.sqrt(1 + h * h), h))

    @property
    def _mean_log(self: Traced) -> Expr:
        return ops.log(self.mean) - scaled_exp_integral(2 * self.concentration / self.mean)

    @fused_property
    def entropy(self: Traced) -> Expr:
        constant = 0.5 * math.log(2 * math.pi * math.e)
        return constant + 1.5 * self._mean_log - 0.5 * ops.log(self.concentration)

    def _log_ratio_from(self: Traced, key: Expr, element: Expr) -> Expr:
        """Michael, Schucany and Haas's draw: one of the two points with a given squared score."""
        u = _from_score(samplers.normals(Stream(key, element))[0], self._root)
        flips = samplers.uniforms(Stream(key, element, 1))[0] < ops.sigmoid(u)
        return _inverse.following(ops.where(flips, -u, u), self._root)

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        return self._inside(self.mean * ops.exp(self._log_ratio_from(key, element)))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(*noise.stream(shape))

    @fused
    def _free_from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        return ops.log(self.mean) + self._log_ratio_from(key, element)

    def _draw_free(self, shape: Shape, noise: Noise) -> Variable:
        return self._free_from_noise(*noise.stream(shape))


@register_kl(InverseGaussian, InverseGaussian)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    gap = (in_float64(p.mean) - q.mean) / q.mean
    spread = exp_excess(precise_log_ratio(q.concentration, p.concentration))
    return 0.5 * (spread + q.concentration / p.mean * gap * gap)
