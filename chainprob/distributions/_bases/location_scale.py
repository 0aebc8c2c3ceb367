"""The base of families that shift and stretch one standard shape."""

from typing import ClassVar

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import Expr, ops


class Standardised(Scalar):
    """A family with a location and a scale, and perhaps parameters that shape it."""

    loc = parameter(constraints.real, "The location.")
    scale = parameter(constraints.positive, "The scale.")

    domain = constraints.real
    support = "real"

    def _standardise(self: Traced, x: Expr) -> Expr:
        return (x - self.loc) / self.scale


class LocationScale(Standardised):
    """A subclass describes the standard shape, as functions of ``z = (x - loc) / scale``."""

    _standard_mean: ClassVar[float] = 0
    _standard_stddev: ClassVar[float]
    _standard_entropy: ClassVar[float]
    _standard_law: ClassVar[free_laws.Law | None] = None
    """A symmetric shape may leave this out."""

    def __init__(
        self, loc: ArrayLike, scale: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"loc": loc, "scale": scale}, validate_args)

    def _standard_log_sf(self: Traced, z: Expr) -> Expr:
        return self._standard_log_cdf(-z)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        if self._standard_law is None:
            return free_laws.symmetric(self)
        return self._standard_law.scaled(self.scale).shifted(self.loc)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return self._standard_log_density(self._standardise(x)) - ops.log(self.scale)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        z = self._standardise(x)
        slope = self._standard_slope(z)
        by_x = slope / self.scale
        return {"x": by_x, "loc": -by_x, "scale": -(z * slope + 1) / self.scale}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return self._standard_log_cdf(self._standardise(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return self._standard_log_sf(self._standardise(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self.loc + self.scale * self._standard_icdf(x)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.loc + self.scale * self._standard_mean

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.loc

    @fused_property
    def stddev(self: Traced) -> Expr:
        return self.scale * self._standard_stddev

    @fused_property
    def entropy(self: Traced) -> Expr:
        return ops.log(self.scale) + self._standard_entropy
