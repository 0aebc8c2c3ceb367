"""The uniform distribution."""

import math

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import INF, Expr, log1p_over_x, log_exprel, ops


class Uniform(Scalar):
    r"""Equal density between two bounds, both included.

    .. math:: p(x) = \frac{1}{h - l}, \quad l \le x \le h

    Give ``low`` and ``high``, or ``loc`` and ``scale``. The mode is taken to be the midpoint.

    >>> D.Uniform(low=1, high=5).cdf([0, 2, 9]).array.tolist()
    [0.0, 0.25, 1.0]
    """

    low = parameter(constraints.real, "The lower bound.", otherwise=lambda d: d.loc)
    high = parameter(constraints.real, "The upper bound.", otherwise=lambda d: d.loc + d.scale)
    loc = parameter(constraints.real, "The same as ``low``.", otherwise=lambda d: d.low)
    scale = parameter(constraints.positive, "The width.", otherwise=lambda d: d.high - d.low)

    ordered = ("low", "high")
    support = "[low, high]"

    def __init__(
        self,
        low: ArrayLike = None,
        high: ArrayLike = None,
        *,
        loc: ArrayLike = None,
        scale: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        choices = {"low": low, "high": high, "loc": loc, "scale": scale}
        given = {name: value for name, value in choices.items() if value is not None}
        if list(given) not in (["low", "high"], ["loc", "scale"]):
            raise ValueError(
                "Uniform: give either low and high or loc and scale, "
                f"not {' and '.join(given) or 'none'}"
            )
        super().__init__(given, validate_args)

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(self.low, self.high)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.LOGISTIC

    def _is_smooth(self: Traced, u: Expr) -> bool:
        return True

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return -ops.log(self.scale)

    @fused
    def cdf(self: Traced, x: Expr) -> Expr:
        return (x - self.low) / self.scale

    @fused
    def survival_function(self: Traced, x: Expr) -> Expr:
        return (self.high - x) / self.scale

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        above = self.survival_function(x)
        return ops.where(above < 0.5, ops.log1p(-above), ops.log_ratio(x - self.low, self.scale))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        below = self.cdf(x)
        return ops.where(below < 0.5, ops.log1p(-below), ops.log_ratio(self.high - x, self.scale))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return ops.where(x < 0.5, self.low + x * self.scale, self.high - (1 - x) * self.scale)

    def _inside(self: Traced, x: Expr) -> Expr:
        return x if "high" in self.given else self._below_computed_top(x)

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        below, above = (x - self.low) / self.scale, (self.high - x) / self.scale
        return self.scale * (below**3 + above**3) / 3

    @crps.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        """Those of the polynomial, which unlike the cdf bends at the bounds too."""
        by_x = ((x - self.low) - (self.high - x)) / self.scale
        return {"x": by_x, "loc": -by_x}

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.low + 0.5 * self.scale

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.mean

    @fused_property
    def stddev(self: Traced) -> Expr:
        return self.scale / math.sqrt(12)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return ops.log(self.scale)

    @property
    def _mean_log(self: Traced) -> Expr:
        return mean_log_between(self.low, self.high)

    def _log_mgf(self: Traced, t: Expr) -> Expr:
        return self.low * t + log_exprel(self.scale * t)


def mean_log_between(low: Expr, high: Expr) -> Expr:
    """The average of ``log(x)`` over [low, high]."""
    return ops.log(high) - 1 + ops.where(low == 0, 0, log1p_over_x((high - low) / low))


@register_kl(Uniform, Uniform)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    return ops.where((p.low < q.low) | (p.high > q.high), INF, ops.log_ratio(q.scale, p.scale))
