"""The normal distribution."""

import math
from typing import Any, ClassVar

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.at_points import AtPoints
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import (
    Traced,
    fused,
    fused_kl,
    fused_property,
)
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import INF, LOG_SQRT_2PI, Expr, Shape, erf, normal_density, ops


def _over(slope: Expr, scale: Expr) -> Expr:
    """``slope / scale``, where several slopes or many points can share one division."""
    reciprocal = 1 / scale
    return ops.rarely(ops.isinf(reciprocal), slope / scale, slope * reciprocal)


class Normal(AtPoints):
    r"""The normal distribution.

    .. math:: p(x) = \frac{1}{\sigma\sqrt{2\pi}} \exp\left(-\frac{(x - \mu)^2}{2\sigma^2}\right)

    Give ``loc`` and exactly one of ``scale`` and ``log_scale``.

    >>> D.Normal(0, [1, 2]).log_prob(1).array
    array([-1.4189385, -1.7370857], dtype=float32)
    """

    loc = parameter(constraints.real, r"The mean, :math:`\mu`.")
    scale = parameter(
        constraints.positive,
        r"The standard deviation, :math:`\sigma`.",
        otherwise=lambda d: ops.exp(d.log_scale),
    )
    log_scale = parameter(
        constraints.real, "The logarithm of the scale.", otherwise=lambda d: ops.log(d.scale)
    )

    domain = constraints.real
    support = "real"
    has_rsample = True
    _zero_scales: ClassVar = {"scale": 0.0, "log_scale": -INF}

    def __init__(
        self,
        loc: ArrayLike,
        scale: ArrayLike = None,
        *,
        log_scale: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        spread = one_of(self, scale=scale, log_scale=log_scale)
        super().__init__({"loc": loc, **spread}, validate_args)

    @property
    def params(self) -> dict[str, Variable]:
        return {"loc": self.loc, "scale": self.scale}

    def _in_scales(self: Traced, distance: Expr) -> Expr:
        if "scale" in self.given:
            return distance / self.scale
        # In two steps, so that the result overflows only if it must.
        root = ops.exp(-0.5 * self.log_scale)
        return ops.weighted(ops.weighted(distance, root), root)

    def _per_scale(self: Traced, slope: Expr) -> Expr:
        return _over(slope, self.scale) if "scale" in self.given else self._in_scales(slope)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.NORMAL.scaled(self.scale).shifted(self.loc)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return self._log_prob_bulk(x) - (self.log_scale + LOG_SQRT_2PI)

    def _log_prob_bulk(self: Traced, x: Expr) -> Expr:
        z = self._in_scales(x - self.loc)
        return -0.5 * z * z

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        z = self._in_scales(x - self.loc)
        by_log_scale = z * z - 1
        by_loc, by_scale = self._per_scale(z), _over(by_log_scale, self.scale)
        return {"loc": by_loc, "x": -by_loc, "scale": by_scale, "log_scale": by_log_scale}

    @fused
    def cdf(self: Traced, x: Expr) -> Expr:
        return ops.ndtr(self._in_scales(x - self.loc))

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return ops.log_ndtr(self._in_scales(x - self.loc))

    @fused
    def survival_function(self: Traced, x: Expr) -> Expr:
        return ops.ndtr(-self._in_scales(x - self.loc))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return ops.log_ndtr(-self._in_scales(x - self.loc))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self.loc + self.scale * ops.ndtri(x)

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        z = self._in_scales(x - self.loc)
        spread = 2 * normal_density(z) - 1 / math.sqrt(math.pi)
        return (x - self.loc) * erf(z * math.sqrt(0.5)) + self.scale * spread

    @crps.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        z = self._in_scales(x - self.loc)
        by_x, by_scale = erf(z * math.sqrt(0.5)), 2 * normal_density(z) - 1 / math.sqrt(math.pi)
        return {"x": by_x, "loc": -by_x, "scale": by_scale, "log_scale": by_scale * self.scale}

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.loc

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.loc

    @fused_property
    def stddev(self: Traced) -> Expr:
        return self.scale

    @fused_property
    def variance(self: Traced) -> Expr:
        return self.scale**2

    @fused_property
    def entropy(self: Traced) -> Expr:
        return self.log_scale + (0.5 + LOG_SQRT_2PI)

    def _log_mgf(self: Traced, t: Expr) -> Expr:
        return self.loc * t + 0.5 * (self.scale * t) ** 2

    @fused
    def _from_noise(self: Traced, noise: Expr) -> Expr:
        return ops.finite(self.loc + ops.weighted(noise, self.scale))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(noise.normal(shape, self._parameters.dtype))


def _scale_ratio(p: Traced, q: Traced) -> tuple[Expr, Expr]:
    """The squared ratio of the scales less 1, and the logarithm of the ratio."""
    if "scale" in p.given and "scale" in q.given:
        ratio = p.scale / q.scale
        return (ratio - 1) * (ratio + 1), ops.log_ratio(p.scale, q.scale)
    log_ratio = p.log_scale - q.log_scale
    return ops.expm1(2 * log_ratio), log_ratio


@register_kl(Normal, Normal)
@fused_kl
def _kl_normal_normal(p: Traced, q: Traced) -> Expr:
    excess, log_ratio = _scale_ratio(p, q)
    z = q._in_scales(p.loc - q.loc)
    return ops.maximum(0.5 * excess - log_ratio, 0) + 0.5 * z * z


@_kl_normal_normal.partials
def _(p: Traced, q: Traced) -> tuple[dict[str, Any], dict[str, Any]]:
    excess, _ = _scale_ratio(p, q)
    z = q._in_scales(p.loc - q.loc)
    by_loc, by_log_scale = q._per_scale(z), -(excess + z * z)
    return (
        {"loc": by_loc, "log_scale": excess, "scale": excess / p.scale},
        {"loc": -by_loc, "log_scale": by_log_scale, "scale": _over(by_log_scale, q.scale)},
    )
