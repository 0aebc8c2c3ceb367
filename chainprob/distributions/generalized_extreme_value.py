"""The generalised extreme value distribution."""

import functools
import math
from typing import Any

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, quietly_on, surely
from chainprob.distributions._bases.location_scale import Standardised
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import (
    EULER,
    INF,
    Expr,
    Shape,
    frozen,
    horner,
    in_float64,
    log1p_over_x,
    log_cdf_from_hazard,
    log_exprel,
    ops,
)
from chainprob.transforms import Point, intervals

_GUMBEL = free_laws.LOG_EXPONENTIAL.mirrored()
_SMALL = 0.05
"""Shapes below this take series, and have a bound so far off that it makes a poor origin."""


@functools.cache
def _log_gamma_series() -> dict[int, float]:
    """The coefficients of ``lgamma(1 - x)``, ``zeta(k) / k``, from the highest power down to 2."""

    def zeta(k: int, n: int = 2000) -> float:
        rest = n ** (1 - k) / (k - 1) + n**-k / 2 + k * n ** (-k - 1) / 12
        return math.fsum([*(j**-k for j in range(1, n)), rest])

    return {k: zeta(k) / k for k in range(20, 1, -1)}


def _stretched(y: Expr, xi: Expr) -> Expr:
    """``expm1(xi * y) / xi``, which takes a Gumbel draw to a standard one of this family."""
    return y * ops.exp(log_exprel(xi * y))


class GeneralizedExtremeValue(Standardised):
    r"""The distribution of the maximum of a long block.

    .. math:: p(x) = \frac{1}{s} t^{\xi + 1} e^{-t},
        \quad t = \left(1 + \xi \frac{x - \mu}{s}\right)^{-1/\xi}

    It is :class:`Gumbel` at :math:`\xi = 0`, and its values and gradients are smooth through that.
    It is bounded below for :math:`\xi > 0`, and above for :math:`\xi < 0`. SciPy's ``genextreme``
    takes :math:`c = -\xi`. The mean is infinite from a shape of 1, and the variance from 1/2.

    >>> print(f"{D.GeneralizedExtremeValue(0, 1, 0.1).icdf(0.99).item():.3f}")
    5.841
    """

    concentration = parameter(constraints.real, r"The shape, :math:`\xi`.")

    support = "1 + concentration * (x - loc) / scale >= 0"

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
    def _bottom(self: Traced) -> Expr:
        return ops.where(self.concentration > 0, self.loc - self.scale / self.concentration, -INF)

    @fused_property
    def _top(self: Traced) -> Expr:
        return ops.where(self.concentration < 0, self.loc - self.scale / self.concentration, INF)

    @property
    def domain(self) -> constraints.Interval:  # type: ignore[override]
        return constraints.Interval(self._bottom, self._top)

    def _as_gumbel(self: Traced, x: Expr) -> Expr:
        """The standard Gumbel value with the same cdf."""
        z, xi = self._standardise(x), self.concentration
        u = ops.maximum(ops.times(xi, z), -1)  # rounding can pass the end
        overflowed = ops.log_ratio(abs(x - self.loc), self.scale) + ops.log(abs(xi))
        # The slope of log1p_over_x underflows long before its argument overflows.
        far = ops.where(u < INF, ops.log1p(u), overflowed) / xi
        return ops.rarely(~(u < 1e6), far, z * log1p_over_x(u))

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        steepness, y = 1 + self.concentration, self._as_gumbel(x)
        at_an_end = ops.where((y < 0) | (steepness > 0), -INF, ops.where(steepness == 0, 0, INF))
        value = ops.rarely(ops.isinf(y), at_an_end, -steepness * y - ops.exp(-y))
        return value - ops.log(self.scale)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return -ops.exp(-self._as_gumbel(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_cdf_from_hazard(-self._as_gumbel(x))

    def _from_gumbel(self: Traced, y: Expr) -> Expr:
        return self.loc + self.scale * _stretched(y, self.concentration)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        inside = self._from_gumbel(-ops.log(-ops.log(x)))
        return ops.where(x == 0, self._bottom, ops.where(x == 1, self._top, inside))

    def _inside(self: Traced, x: Expr) -> Expr:
        """Keep a draw from rounding onto a bound that is itself rounded."""
        reach = abs(self.scale / self.concentration)
        margin = frozen(ops.limit("eps") * (2 * abs(self.loc) + 4 * reach))
        x = ops.where(self._top < INF, ops.minimum(x, self._top - margin), x)
        return ops.finite(ops.where(self._bottom > -INF, ops.maximum(x, self._bottom + margin), x))

    @fused_property
    def mean(self: Traced) -> Expr:
        xi = in_float64(self.concentration)
        series = horner(xi, [*_log_gamma_series().values(), EULER])
        y = ops.where(abs(xi) < _SMALL, series, ops.lgamma(1 - xi) / xi)
        return ops.where(xi < 1, self._from_gumbel(y), INF)

    @fused_property
    def stddev(self: Traced) -> Expr:
        xi = in_float64(self.concentration)
        series = horner(xi, [c * (2**k - 2) for k, c in _log_gamma_series().items()])
        first = ops.lgamma(1 - xi)
        excess = ops.where(abs(xi) < _SMALL, series, (ops.lgamma(1 - 2 * xi) - 2 * first) / xi**2)
        size = ops.sqrt(excess) * ops.exp(first + 0.5 * log_exprel(excess * xi**2))
        return ops.where(xi < 0.5, self.scale * size, INF)

    @fused_property
    def mode(self: Traced) -> Expr:
        xi = self.concentration
        return ops.where(xi > -1, self._from_gumbel(-ops.log1p(xi)), self._top)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return ops.log(self.scale) + EULER * (self.concentration + 1) + 1

    @property
    def _free_loc(self: Traced) -> Expr:
        """The free coordinate of ``loc``, where there is a bound."""
        log_reach = ops.log_ratio(self.scale, abs(self.concentration))
        return ops.where(self.concentration < 0, -log_reach, log_reach)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        unbounded = free_laws.Law(
            self.log_prob, self._logit_cdf, lambda t: self._from_gumbel(_GUMBEL.quantile(t))
        )
        bounded = _GUMBEL.scaled(abs(self.concentration)).shifted(self._free_loc)
        return free_laws.either(self.concentration == 0, unbounded, bounded)

    def _is_smooth(self: Traced, u: Expr) -> Expr:
        # A gradient by the bound must not pass through a coordinate that is far from it.
        return (self.concentration == 0) | (abs(u - self._free_loc) < 1)

    @fused
    def _logit_cdf_between(self: Traced, u: Expr, start: Expr, end: Expr) -> Expr:
        own = intervals.moved(u, start, end, self._bottom, self._top)
        plain = self._logit_cdf(intervals.Offset.of(u, start, end).minus(0))
        return ops.where(self._is_smooth(own), plain, self._free_logit_cdf(own))

    def _makes_points(self) -> bool:
        """Whether distances from the bound keep the digits of a draw or a quantile."""
        xi = self.concentration.array
        with quietly_on(xi):
            return surely((xi == 0) | (abs(xi) >= _SMALL))

    def _quantile_at(self, logit: Variable) -> Variable | Point | None:
        return super()._quantile_at(logit) if self._makes_points() else None

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point | None:
        return super()._draw_point(sample_shape, rng) if self._makes_points() else None
