"""The skew-normal distribution."""

import math

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.distributions._bases.location_scale import Standardised
from chainprob.distributions._bases.scalar import log_sum
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import (
    INF,
    LOG_SQRT_2PI,
    Expr,
    Inverse,
    Shape,
    Stream,
    erf,
    formula,
    frozen,
    integrate,
    ndtri_of_logit,
    normal_density,
    normal_hazard,
    ops,
    samplers,
)

_HALF_NORMAL_MEAN = math.sqrt(2 / math.pi)


def _norm(skew: Expr) -> Expr:
    """``sqrt(1 + skew**2)``."""
    return ops.where(abs(skew) < 1e8, ops.sqrt(1 + skew * skew), abs(skew))


@formula
def _short_area(h: Expr, skew: Expr) -> Expr:
    """The short tail without its Gaussian factor, as an integral of a positive function."""

    def height(r: Expr, c: Expr, delta: Expr) -> Expr:
        return ops.exp(-r * (c + 0.5 * r)) / normal_hazard(delta * (c + r))

    c = h * _norm(skew)
    return integrate(height, frozen(80 / (c + ops.sqrt(c * c + 80))), [c, skew / _norm(skew)])


@formula
def _log_short_tail(h: Expr, skew: Expr) -> Expr:
    """The standard log cdf at ``-h``, where neither argument is negative."""
    c = h * _norm(skew)
    value = ops.log(_short_area(h, skew) / math.pi) - ops.log(_norm(skew)) - 0.5 * c * c
    return ops.where(c * c == INF, -INF, value)


@_log_short_tail.partials
def _(h: Expr, skew: Expr) -> tuple[Expr, Expr]:
    area = _short_area(h, skew)
    return -_norm(skew) / (normal_hazard(skew * h) * area), -1 / (_norm(skew) * area)


@formula
def _logit_cdf(z: Expr, skew: Expr) -> Expr:
    # Mirrored so that the short tail is the lower one. The cdfs for a skew and its negative sum to
    # twice the normal cdf, which gives both tails on the long side with no cancellation.
    sign = ops.where(skew < 0, -1, 1)
    z, skew = sign * z, sign * skew
    short = _log_short_tail(ops.where(z <= 0, -z, z), skew)
    both = ops.log_ndtr(-z) + math.log(2)
    above = both + ops.log1mexp(ops.minimum(short - both, -0.5))  # half at most, but for rounding
    long = log_sum(short, ops.log(erf(z * math.sqrt(0.5)))) - above
    long = ops.where(both == -INF, INF, long)
    return sign * ops.where(z <= 0, short - ops.log1mexp(short), long)


_inverse = Inverse(_logit_cdf)


def _quantile(t: Expr, skew: Expr) -> Expr:
    # The search starts from a Gaussian tail on the short side, and a half-normal on the long one.
    sign = ops.where(skew < 0, -1, 1)
    level = sign * t
    depth = ops.log(ops.atan(1 / abs(skew)) / math.pi) + ops.softplus(-level)
    long = ops.where(level < 0, ops.sigmoid(level), ndtri_of_logit(level + 0.7))
    return _inverse(t, sign * ops.where(depth > 0, -ops.sqrt(2 * depth) / _norm(skew), long), skew)


@formula
def _mode_balance(y: Expr, skew: Expr) -> Expr:
    """Is 0 where ``skew * exp(y)`` is the standard mode."""
    w = skew * (skew * ops.exp(y))
    return y + ops.log_ndtr(w) + 0.5 * w * w + LOG_SQRT_2PI


_log_mode_over_skew = Inverse(_mode_balance)


class SkewNormal(Standardised):
    r"""A normal density tilted by a normal cdf.

    .. math:: p(x) = \frac{2}{s} \phi(z) \Phi(\alpha z), \quad z = \frac{x - \mu}{s}

    It is normal at a skew of 0, and tends to a half-normal as the skew grows.

    >>> print(f"{D.SkewNormal(1).cdf(0).item():.4f}")
    0.2500
    """

    skew = parameter(constraints.real, r":math:`\alpha`. Above 0 the right tail is longer.")

    def __init__(
        self,
        skew: ArrayLike,
        loc: ArrayLike = 0,
        scale: ArrayLike = 1,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__({"skew": skew, "loc": loc, "scale": scale}, validate_args)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.Law(
            self.log_prob,
            lambda x: _logit_cdf(self._standardise(x), self.skew),
            lambda t: self.loc + self.scale * _quantile(t, self.skew),
        )

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        z = self._standardise(x)
        tilt = ops.log_ndtr(ops.times(self.skew, z))
        return (math.log(_HALF_NORMAL_MEAN) - ops.log(self.scale)) - 0.5 * z * z + tilt

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        z = self._standardise(x)
        push = normal_hazard(-self.skew * z)
        slope = self.skew * push - z
        by_x, by_scale = slope / self.scale, -(z * slope + 1) / self.scale
        return {"x": by_x, "loc": -by_x, "scale": by_scale, "skew": z * push}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return -ops.softplus(-self._free_law.logit_cdf(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return -ops.softplus(self._free_law.logit_cdf(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self._free_law.quantile(ops.logit(x))

    @property
    def _standard_mean(self: Traced) -> Expr:
        return _HALF_NORMAL_MEAN * (self.skew / _norm(self.skew))

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.loc + self.scale * self._standard_mean

    @fused_property
    def stddev(self: Traced) -> Expr:
        return self.scale * ops.sqrt(1 - self._standard_mean**2)

    @fused_property
    def mode(self: Traced) -> Expr:
        log_norm = ops.log(_norm(self.skew))
        start = 0.5 * ops.log1p(4 * log_norm) - 2 * log_norm
        y = _log_mode_over_skew(0 * self.skew, start, self.skew)
        return self.loc + self.scale * (self.skew * ops.exp(y))

    @fused_property
    def entropy(self: Traced) -> Expr:
        def uncertainty(z: Expr, skew: Expr) -> Expr:
            """A half-normal's entropy is raised by that of the draw's sign, given its size."""
            logs = ops.log_ndtr(skew * z), ops.log_ndtr(-skew * z)
            return -2 * normal_density(z) * sum(ops.exp(log_p) * log_p for log_p in logs)

        sign = integrate(uncertainty, frozen(9 / _norm(self.skew)), [self.skew])
        return ops.log(self.scale) + (0.5 - math.log(_HALF_NORMAL_MEAN)) + sign

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        first, second = samplers.normals(Stream(key, element))
        z = self.skew / _norm(self.skew) * abs(first) + second / _norm(self.skew)
        return self._inside(self.loc + self.scale * z)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(*noise.stream(shape))

    _draw_free = _draw
