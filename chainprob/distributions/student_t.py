"""Student's t distribution."""

import math

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import (
    INF,
    LOG_SQRT_2PI,
    NAN,
    Expr,
    Shape,
    Stream,
    in_float64,
    lgamma_difference_excess,
    log1p_square,
    log_beta_cdf,
    log_exprel,
    log_gamma_variate,
    logit_beta_draw,
    logit_beta_quantile,
    number,
    ops,
    samplers,
)

# Taylor's series of the function below, about one degree of freedom.
_ZETAS = (
    1.644934066848226,
    1.20205690315959,
    1.082323233711,
    1.03692775514,
    1.017343062,
    1.008349277,
    1.0040774,
    1.002008,
    1.00099,
)
_RATE_SERIES = [-math.log(2)] + [
    (-1) ** n * zeta * (2**n - 2) * (1 - 0.5**n) / n for n, zeta in enumerate(_ZETAS, 2)
]


def _pair_rate(df: Expr) -> Expr:
    """``log(B(1/2, df - 1/2) / B(1/2, df / 2)) / (df - 1)``."""
    near = number(0)
    for coefficient in reversed(_RATE_SERIES):
        near = near * (df - 1) + coefficient
    far = ops.lgamma_difference(0.5 * df, 0.5) - ops.lgamma_difference(df - 0.5, 0.5)
    return ops.where(abs(df - 1) < 0.02, near, far / (df - 1))


class StudentT(Scalar):
    r"""A normal draw over an estimated standard deviation.

    .. math:: p(x) = \frac{\Gamma((\nu + 1) / 2)}{\Gamma(\nu / 2) \sqrt{\nu\pi} s}
        \left(1 + \frac{z^2}{\nu}\right)^{-(\nu + 1) / 2}, \quad z = \frac{x - \mu}{s}

    The mean is NaN for :math:`\nu \le 1`, and so is the variance, which is infinite up to 2.

    >>> print(f"{D.StudentT(10).icdf(0.975).item():.3f}")
    2.228
    """

    df = parameter(constraints.positive, r"The degrees of freedom, :math:`\nu`.")
    loc = parameter(constraints.real, "The location.")
    scale = parameter(constraints.positive, "The scale.")

    domain = constraints.real
    support = "real"

    def __init__(
        self,
        df: ArrayLike,
        loc: ArrayLike = 0,
        scale: ArrayLike = 1,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__({"df": df, "loc": loc, "scale": scale}, validate_args)

    @property
    def _width(self: Traced) -> Expr:
        return self.scale * ops.sqrt(self.df)

    @property
    def _log_peak(self: Traced) -> Expr:
        """The log-density at the mode, for a scale of 1."""
        return lgamma_difference_excess(0.5 * self.df, 0.5) - LOG_SQRT_2PI

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.symmetric(self)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        fall = 0.5 * (self.df + 1) * log1p_square(x - self.loc, self._width)
        return (self._log_peak - ops.log(self.scale)) - fall

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        df, operands = self.df, (x - self.loc, self._width)
        by_x = -0.5 * (df + 1) * log1p_square.slope(0, operands)
        stretch = -0.5 * (df + 1) * log1p_square.slope(1, operands) * self._width - 1
        by_df = 0.5 * (
            ops.digamma_difference(0.5 * df, 0.5) - log1p_square(*operands) + stretch / df
        )
        return {"x": by_x, "loc": -by_x, "scale": stretch / self.scale, "df": by_df}

    def _log_below(self: Traced, offset: Expr) -> Expr:
        t = 2 * ops.log_ratio(self._width, abs(offset))
        tail = log_beta_cdf(0.5 * self.df, 0.5, t) - math.log(2)
        # At the centre t is infinite, and the tangent gives the value and its derivatives.
        centre = ops.log(0.5 + offset / self.scale * ops.exp(self._log_peak))
        return ops.where(offset == 0, centre, ops.where(offset < 0, tail, ops.log1mexp(tail)))

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return self._log_below(x - self.loc)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return self._log_below(self.loc - x)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        outside = 2 * ops.where(x < 0.5, x, 1 - x)
        t = logit_beta_quantile(0.5 * self.df, number(0.5), outside, 1 - outside)
        offset = ops.where(x < 0.5, -1, 1) * self._width * ops.exp(-0.5 * t)
        centre = (x - 0.5) * self.scale * ops.exp(-self._log_peak)
        return self.loc + ops.where(x == 0.5, centre, offset)

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        # The usual form has two poles at one degree of freedom, which cancel here.
        df, offset = in_float64(self.df), x - self.loc
        excess, rate = df - 1, _pair_rate(df)
        fall = -0.5 * log1p_square(offset, self._width) - rate
        spread = 2 * df * fall * ops.exp(self._log_peak + excess * rate + log_exprel(excess * fall))
        value = offset * (2 * self.cdf(x) - 1) + self.scale * spread
        return ops.where(df > 0.5, value, INF)

    @fused_property
    def mean(self: Traced) -> Expr:
        return ops.where(self.df > 1, self.loc, NAN)

    @fused_property
    def stddev(self: Traced) -> Expr:
        df = self.df
        return ops.where(df > 2, self.scale * ops.sqrt(df / (df - 2)), ops.where(df > 1, INF, NAN))

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.loc

    @fused_property
    def entropy(self: Traced) -> Expr:
        spread = 0.5 * (self.df + 1) * ops.digamma_difference(0.5 * self.df, 0.5)
        return spread - self._log_peak + ops.log(self.scale)

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        a, normal = 0.5 * self.df, samplers.normals(Stream(key, element, 1))[0]
        t = log_gamma_variate(a, Stream(key, element)) - ops.log(0.5 * normal * normal)
        size = self._width * ops.exp(-0.5 * logit_beta_draw(a, 0.5, t))
        return self._inside(self.loc + ops.where(normal < 0, -size, size))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(*noise.stream(shape))
