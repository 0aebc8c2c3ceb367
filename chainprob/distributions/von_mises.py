"""The von Mises distribution."""

import math

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import (
    Expr,
    Shape,
    Stream,
    bessel_gap,
    bessel_ratio,
    in_float64,
    log_i0e,
    log_von_mises_cdf,
    log_von_mises_density,
    ops,
    samplers,
    von_mises_draw,
    von_mises_quantile,
    wrap,
)


class VonMises(Scalar):
    r"""The distribution of an angle.

    .. math:: p(x) = \frac{\exp(\kappa \cos(x - \mu))}{2\pi I_0(\kappa)}

    As in SciPy, ``log_prob`` is periodic, samples are wrapped into :math:`[-\pi, \pi]`, and the
    cdf and its inverse cover :math:`\mu \pm \pi`. As in PyTorch, the variance is the circular one,
    :math:`1 - E \cos(x - \mu)`.

    >>> print(f"{D.VonMises(0, 1e6).log_prob(0).item():.4f}")
    5.9888
    """

    loc = parameter(constraints.real, "The mean direction.")
    concentration = parameter(constraints.nonnegative, r"The concentration, :math:`\kappa`.")

    domain = constraints.real
    support = "real"
    is_circular = True

    def __init__(
        self, loc: ArrayLike, concentration: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"loc": loc, "concentration": concentration}, validate_args)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return log_von_mises_density(self.concentration, x - self.loc)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        kappa, half = self.concentration, 0.5 * (x - self.loc)
        by_loc = 2 * kappa * ops.sin(half) * ops.cos(half)
        by_kappa = bessel_gap(kappa) - 2 * ops.sin(half) ** 2
        return {"loc": by_loc, "x": -by_loc, "concentration": by_kappa}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return log_von_mises_cdf(self.concentration, x - self.loc)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_von_mises_cdf(self.concentration, self.loc - x)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self.loc + von_mises_quantile(self.concentration, x)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.loc

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.loc

    @fused_property
    def variance(self: Traced) -> Expr:
        return bessel_gap(self.concentration)

    @fused_property
    def entropy(self: Traced) -> Expr:
        kappa = self.concentration
        return kappa * bessel_gap(kappa) + log_i0e(kappa) + math.log(2 * math.pi)

    def _inside(self: Traced, x: Expr) -> Expr:
        return wrap(x)

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        angle = samplers.von_mises_variate(self.concentration, Stream(key, element))
        return wrap(self.loc + von_mises_draw(self.concentration, angle))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(*noise.stream(shape))


@register_kl(VonMises, VonMises)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    mine, theirs = in_float64(p.concentration), q.concentration
    turned = 2 * theirs * bessel_ratio(mine) * ops.sin(0.5 * (p.loc - q.loc)) ** 2
    return log_i0e(theirs) - log_i0e(mine) + (theirs - mine) * bessel_gap(mine) + turned
