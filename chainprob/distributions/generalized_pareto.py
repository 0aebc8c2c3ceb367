"""The generalised Pareto distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import (
    INF,
    Expr,
    in_float64,
    log1p_over_x,
    log_exprel,
    log_softplus_log_slope,
    ops,
)


class GeneralizedPareto(Scalar):
    r"""The distribution of excesses over a high threshold.

    .. math:: p(x) = \frac{1}{s} (1 + \xi z)^{-1/\xi - 1}, \quad z = \frac{x - \mu}{s} \ge 0

    It is exponential at :math:`\xi = 0`, smoothly so, and bounded above for :math:`\xi < 0`.

    >>> D.GeneralizedPareto(0, 1, 0).log_prob(3).item()
    -3.0
    """

    loc = parameter(constraints.real, "The threshold.")
    scale = parameter(constraints.positive, "The scale.")
    concentration = parameter(constraints.real, r"The shape, :math:`\xi`.")

    support = "[loc, inf]"

    def __init__(
        self,
        loc: ArrayLike,
        scale: ArrayLike,
        concentration: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(
            {"loc": loc, "scale": scale, "concentration": concentration}, validate_args
        )

    @fused_property
    def _top(self: Traced) -> Expr:
        return ops.where(self.concentration < 0, self.loc - self.scale / self.concentration, INF)

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(self.loc, self._top)

    def _cumulative_hazard(self: Traced, x: Expr) -> Expr:
        z = (x - self.loc) / self.scale
        u = ops.maximum(self.concentration * z, -1)  # rounding can pass the end
        far = ops.log_ratio(x - self.loc, self.scale) + ops.log(self.concentration)
        overflowed = ops.where(self.concentration > 0, far / self.concentration, INF)
        # The slope of log1p_over_x underflows long before its argument overflows.
        far = ops.where(u < INF, ops.log1p(u) / self.concentration, overflowed)
        return ops.rarely(~(u < 1e6), far, z * log1p_over_x(u))

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        xi = self.concentration

        def log_hazard(v: Expr) -> Expr:  # of z = exp(v)
            far = ops.log(ops.softplus(v + ops.log(xi)) / xi)
            stretched = ops.times(xi, ops.exp(v))
            return ops.where(stretched > 1, far, v + ops.log(log1p_over_x(stretched)))

        unbounded = free_laws.LOG_EXPONENTIAL.pulled_back(
            log_hazard,
            lambda h: h + log_exprel(xi * ops.exp(h)),
            lambda v: log_softplus_log_slope(v + ops.log(xi)),
        )
        bounded = free_laws.logit_beta_one(-1 / xi)
        return free_laws.either(xi < 0, bounded, unbounded.shifted(ops.log(self.scale)))

    def _is_smooth(self: Traced, u: Expr) -> Expr:
        xi = self.concentration
        return ((xi < 0) & (u < 3)) | ((xi >= 0) & (u + ops.log(xi) < ops.log(self.scale) + 10))

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        steepness, hazard = 1 + self.concentration, self._cumulative_hazard(x)
        at_top = ops.where(steepness == 0, 0, ops.where(steepness < 0, INF, -INF))
        return ops.rarely(hazard == INF, at_top, -steepness * hazard) - ops.log(self.scale)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return -self._cumulative_hazard(x)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return ops.log1mexp(-self._cumulative_hazard(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        hazard = -ops.log1p(-x)
        z = hazard * ops.exp(log_exprel(self.concentration * hazard))
        return ops.where(x == 1, self._top, self.loc + self.scale * z)

    def _inside(self: Traced, x: Expr) -> Expr:
        return ops.finite(self._below_computed_top(x))

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        xi, hazard = in_float64(self.concentration), self._cumulative_hazard(x)
        growth = (xi - 1) * hazard
        far = ops.where(hazard == INF, -1, ops.expm1(growth)) / (xi - 1)
        reached = ops.where(abs(growth) < 1, hazard * ops.exp(log_exprel(growth)), far)
        return ops.where(xi < 2, (x - self.loc) + self.scale * (1 / (2 - xi) - 2 * reached), INF)

    @crps.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        """Unlike the survival function, this bends at the threshold too."""
        hazard = self._cumulative_hazard(x)
        by_x = ops.where(hazard == INF, 1, 1 - 2 * ops.exp(-hazard))
        return {"x": by_x, "loc": -by_x}

    @fused_property
    def mean(self: Traced) -> Expr:
        xi = self.concentration
        return ops.where(xi < 1, self.loc + self.scale / (1 - xi), INF)

    @fused_property
    def stddev(self: Traced) -> Expr:
        xi = self.concentration
        return ops.where(xi < 0.5, self.scale / ((1 - xi) * ops.sqrt(1 - 2 * xi)), INF)

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.where(self.concentration < -1, self._top, self.loc)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return ops.log(self.scale) + self.concentration + 1
