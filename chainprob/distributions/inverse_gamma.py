"""The inverse gamma distribution."""

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.gamma import slope_by_shape
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.functions import log_of_draw
from chainprob.kernels import (
    INF,
    Expr,
    Shape,
    gamma_divergence,
    gamma_entropy,
    in_float64,
    log_gamma_cdf,
    log_gamma_kernel,
    log_gamma_quantile,
    log_gamma_sf,
    ops,
)


class InverseGamma(Scalar):
    r"""``scale`` divided by a Gamma(k, 1) draw. Moments that diverge are infinite.

    .. math:: p(x) = \frac{s^k}{\Gamma(k)} x^{-k - 1} e^{-s / x}, \quad x > 0

    >>> D.InverseGamma(3, 4).mean.item()
    2.0
    """

    k = parameter(constraints.positive, "The shape.")
    scale = parameter(constraints.positive, "The scale.")

    domain = constraints.positive
    support = "positive"

    def __init__(
        self, k: ArrayLike, scale: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"k": k, "scale": scale}, validate_args)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.log_gamma(self.k).mirrored().shifted(ops.log(self.scale))

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return log_gamma_kernel(self.k, self.scale / x, ops.log_ratio(self.scale, x)) - ops.log(x)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        k, y = self.k, self.scale / x
        return {
            "k": slope_by_shape(k, y, ops.log_ratio(self.scale, x)),
            "scale": (k - y) / self.scale,
            "x": (y - k - 1) / x,
        }

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return log_gamma_sf(self.k, ops.log_ratio(self.scale, x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_gamma_cdf(self.k, ops.log_ratio(self.scale, x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self.scale * ops.exp(-log_gamma_quantile(self.k, 1 - x, x))

    @fused_property
    def mean(self: Traced) -> Expr:
        return ops.where(self.k > 1, self.scale / (self.k - 1), INF)

    @fused_property
    def stddev(self: Traced) -> Expr:
        return ops.where(self.k > 2, self.mean / ops.sqrt(self.k - 2), INF)

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.scale / (self.k + 1)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return gamma_entropy(self.k) - 2 * ops.digamma(self.k) + ops.log(self.scale)

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        t = log_of_draw(self.k, key, element)
        return self._inside(self.scale * ops.exp(-t))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(*noise.stream(shape))

    @fused
    def _free_from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        t = log_of_draw(self.k, key, element)
        return ops.finite(ops.log(self.scale) - t)

    def _draw_free(self, shape: Shape, noise: Noise) -> Variable:
        return self._free_from_noise(*noise.stream(shape))


@register_kl(InverseGamma, InverseGamma)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    ratio = in_float64(q.scale) / p.scale
    return gamma_divergence(p.k, q.k, ratio, ops.log_ratio(q.scale, p.scale))
