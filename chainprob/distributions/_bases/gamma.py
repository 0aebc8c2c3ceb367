"""The base of the families that are a scaled Gamma draw."""

import math

from chainer import Variable

from chainprob import constraints
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.ranked import fused_crps
from chainprob.functions import log_of_draw
from chainprob.kernels import (
    INF,
    Expr,
    Shape,
    digamma_excess,
    gamma_divergence,
    gamma_entropy,
    in_float64,
    log_gamma_cdf,
    log_gamma_density,
    log_gamma_kernel,
    log_gamma_quantile,
    log_gamma_sf,
    ops,
    repeat,
)


def slope_by_shape(k: Expr, y: Expr, log_y: Expr) -> Expr:
    """``log(y) - digamma(k)``, where ``log_y`` stands in for a ``y`` that underflows."""
    log_share = ops.rarely(~(y > 1e-30), log_y - ops.log(k), ops.log_ratio(y, k))
    return log_share - digamma_excess(k)


def log_relative_square(t: Expr, b: Expr | float) -> Expr:
    """``log(m(2 t) / m(t)**2)`` for ``m(t) = gamma(1 + t) / gamma(1 + b + t)``, with ``m(0) = 1``.

    The six log-gammas cancel, so this takes Malmsten's integral of them, which is of a positive
    function. The trapezoid rule in ``log(s)`` gives it to rounding. A huge ``b`` leaves the
    numerator's part alone.
    """

    def step(total: Expr, log_s: Expr, t: Expr, b: Expr) -> list[Expr]:
        s = ops.exp(log_s)
        return [total - ops.expm1(-t * s) ** 2 * ops.expm1(-b * s) / ops.expm1(s), log_s - 0.25]

    steps = 4 * (23 + ops.log(ops.maximum(t, 1)) + ops.log(ops.clip(b / (1 + t), 1, 1e8)))
    return 0.25 * repeat(step, ops.minimum(steps, 3000), [0, 4], [t, b])[0]


class GammaBase(Scalar):
    """A subclass offers ``_shape`` and ``_scale`` in terms of its own parameters."""

    domain = constraints.nonnegative
    support = "positive"

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.log_gamma(self._shape).shifted(ops.log(self._scale))

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        y, log_y = x / self._scale, ops.log_ratio(x, self._scale)
        return log_gamma_density(self._shape, y, log_y) - ops.log(self._scale)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        return self._log_prob_partials(x)

    def _log_prob_slopes(self: Traced, x: Expr) -> tuple[Expr, Expr, Expr]:
        """The derivatives by shape, scale and ``x``."""
        k, scale = self._shape, self._scale
        y = x / scale
        by_k = ops.where(x == 0, 0, slope_by_shape(k, y, ops.log_ratio(x, scale)))
        return by_k, (y - k) / scale, ops.quotient(k - 1, x) - 1 / scale

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return log_gamma_cdf(self._shape, ops.log_ratio(x, self._scale))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_gamma_sf(self._shape, ops.log_ratio(x, self._scale))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self._scale * ops.exp(log_gamma_quantile(self._shape, x, 1 - x))

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        k, scale = in_float64(self._shape), self._scale
        y, log_y = x / scale, ops.log_ratio(x, scale)
        kernel = ops.where((x == 0) | (y == INF), 0, ops.exp(log_gamma_kernel(k, y, log_y)))
        half_gap = ops.exp(ops.lgamma_difference(k, 0.5)) / math.sqrt(math.pi)
        lean = ops.where(x == 0, -1, 2 * ops.exp(log_gamma_cdf(k, log_y)) - 1)
        usual = (x - k * scale) * lean + scale * (2 * kernel - half_gap)
        series = math.log(4) - k * (math.pi**2 / 6 + 0.5 * math.log(4) ** 2)
        return ops.where((x == 0) & (k < 1e-5), k * scale * k * series, usual)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self._shape * self._scale

    @fused_property
    def stddev(self: Traced) -> Expr:
        return ops.sqrt(self._shape) * self._scale

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.maximum(self._shape - 1, 0) * self._scale

    @fused_property
    def entropy(self: Traced) -> Expr:
        return gamma_entropy(self._shape) + ops.log(self._scale)

    @property
    def _mean_log(self: Traced) -> Expr:
        return ops.digamma(self._shape) + ops.log(self._scale)

    def _log_mgf(self: Traced, t: Expr) -> Expr:
        return -self._shape * ops.log1p(-self._scale * t)

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        t = log_of_draw(self._shape, key, element)
        return self._inside(self._scale * ops.exp(t))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(*noise.stream(shape))

    @fused
    def _free_from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        t = log_of_draw(self._shape, key, element)
        return ops.finite(ops.log(self._scale) + t)

    def _draw_free(self, shape: Shape, noise: Noise) -> Variable:
        return self._free_from_noise(*noise.stream(shape))


@register_kl(GammaBase, GammaBase)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    ratio = in_float64(p._scale) / q._scale
    return gamma_divergence(p._shape, q._shape, ratio, ops.log_ratio(p._scale, q._scale))
