"""The base of the families that are a function of a Beta draw."""

from chainer import Variable

from chainprob._random import Noise
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core.fused import Traced, fused
from chainprob.functions import log_of_draw
from chainprob.kernels import (
    Expr,
    Shape,
    gamma_entropy,
    in_float64,
    log_beta_cdf,
    logit_beta_draw,
    logit_beta_quantile,
    ops,
)


def beta_entropy(a: Expr, b: Expr) -> Expr:
    total = in_float64(a) + b
    return gamma_entropy(a) + gamma_entropy(b) - gamma_entropy(total) - ops.digamma(total)


class BetaBase(Scalar):
    """A subclass offers the shapes ``_a`` and ``_b``, and maps the draw's logit to x and back."""

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return log_beta_cdf(self._a, self._b, self._to_logit(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_beta_cdf(self._b, self._a, -self._to_logit(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self._from_logit(logit_beta_quantile(self._a, self._b, x, 1 - x))

    @fused
    def _from_noise(
        self: Traced, first: Expr, first_uniform: Expr, second: Expr, second_uniform: Expr
    ) -> Expr:
        a, b = self._a, self._b
        t = log_of_draw(a, first, first_uniform) - log_of_draw(b, second, second_uniform)
        return self._inside(self._from_logit(logit_beta_draw(a, b, t)))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        first, second = (noise.boosted_gamma(self._array_of(k), shape) for k in ("_a", "_b"))
        return self._from_noise(*first, *second)
