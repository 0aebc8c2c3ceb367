"""The Gompertz distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import (
    INF,
    Expr,
    derivative,
    exponential_average,
    formula,
    log_cdf_from_hazard,
    log_gamma_sf,
    log_softplus_inverse,
    ops,
    scaled_exp_integral,
    strains_exp,
)


def _relative_variance(c: Expr) -> Expr:
    def square(t: Expr, log_c: Expr, mean: Expr) -> Expr:
        return (ops.softplus(t - log_c) / mean - 1) ** 2

    return exponential_average(square, [ops.log(c), scaled_exp_integral(c)])


@formula
def _log_variance(c: Expr) -> Expr:
    return 2 * ops.log(scaled_exp_integral(c)) + ops.log(_relative_variance(c))


# The variance's slope is itself less the squared mean, which cancels for a large c only.
_log_variance.partials(
    lambda c: ops.where(
        c < 1, 1 - 1 / _relative_variance(c), derivative(_log_variance.expand(c), c)
    )
)


class Gompertz(Scalar):
    r"""A lifetime whose hazard grows exponentially with age.

    .. math:: p(x) = \frac{c}{s} \exp(z - c (e^z - 1)), \quad z = \frac{x}{s} \ge 0

    >>> print(f"{D.Gompertz(0.001, 12).mode.item():.1f}")
    82.9
    """

    concentration = parameter(constraints.positive, "The hazard at 0, times the scale: :math:`c`.")
    scale = parameter(constraints.positive, "The time in which the hazard grows by a factor of e.")

    domain = constraints.nonnegative
    support = "positive"

    def __init__(
        self, concentration: ArrayLike, scale: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"concentration": concentration, "scale": scale}, validate_args)

    def _cumulative_hazard(self: Traced, x: Expr) -> Expr:
        z, c = x / self.scale, self.concentration
        return ops.rarely(strains_exp(z), ops.exp(z + ops.log(c)), c * ops.expm1(z))

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        growth = free_laws.LOG_EXPONENTIAL.shifted(-ops.log(self.concentration))
        law = growth.as_logit()
        # Long before its two terms overflow and meet, the density has vanished.
        held = law._replace(log_density=lambda v: ops.where(v > 20, -INF, law.log_density(v)))
        return held.shifted(ops.log(self.scale))

    def _log_prob_bulk(self: Traced, x: Expr) -> Expr:
        return -self._cumulative_hazard(x)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        rise = ops.log_ratio(self.concentration, self.scale) + x / self.scale
        return rise - self._cumulative_hazard(x)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        c, hazard = self.concentration, self._cumulative_hazard(x)
        by_z = (1 - c) - hazard
        by_scale = -(x / self.scale * by_z + 1) / self.scale
        return {"concentration": (1 - hazard) / c, "scale": by_scale, "x": by_z / self.scale}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        log_growth = log_softplus_inverse(ops.log_ratio(x, self.scale))
        return log_cdf_from_hazard(ops.log(self.concentration) + log_growth)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return -self._cumulative_hazard(x)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        hazard, c = -ops.log1p(-x), self.concentration
        z = ops.rarely(hazard / c == INF, ops.log_ratio(hazard, c), ops.log1p(hazard / c))
        return self.scale * z

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.scale * scaled_exp_integral(self.concentration)

    @fused_property
    def stddev(self: Traced) -> Expr:
        return self.scale * ops.exp(0.5 * _log_variance(self.concentration))

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.where(self.concentration < 1, -self.scale * ops.log(self.concentration), 0)

    @fused_property
    def entropy(self: Traced) -> Expr:
        c = self.concentration
        return 1 + ops.log_ratio(self.scale, c) - scaled_exp_integral(c)


@register_kl(Gompertz, Gompertz)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    ratio, c = p.scale / q.scale, p.concentration
    # The mean of expm1(ratio * z) is an incomplete gamma function over its own slope.
    growth = -ratio / log_gamma_sf.slope(1, (ratio, ops.log(c)))
    start = ops.log_ratio(c, q.concentration) - ops.log_ratio(p.scale, q.scale)
    return start + (1 - ratio) * scaled_exp_integral(c) + (q.concentration * growth - 1)
