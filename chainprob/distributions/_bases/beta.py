"""The base of the families that are a function of a Beta draw."""

from typing import Any

from chainer import Variable

from chainprob._random import Noise
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused
from chainprob.kernels import (
    Expr,
    Shape,
    Stream,
    gamma_entropy,
    in_float64,
    log_beta_cdf,
    log_gamma_variate,
    logit_beta_draw,
    logit_beta_quantile,
    ops,
)


def beta_entropy(a: Expr, b: Expr) -> Expr:
    total = in_float64(a) + b
    return gamma_entropy(a) + gamma_entropy(b) - gamma_entropy(total) - ops.digamma(total)


class BetaBase(Scalar):
    """A subclass offers the shapes ``_a`` and ``_b``, and maps the draw's logit to x and back."""

    _free_shift: Any = 0
    """The free coordinate of x, less that logit."""

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.logit_beta(self._a, self._b).shifted(self._free_shift)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return log_beta_cdf(self._a, self._b, self._to_logit(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_beta_cdf(self._b, self._a, -self._to_logit(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self._from_logit(logit_beta_quantile(self._a, self._b, x, 1 - x))

    def _logit_draw(self: Traced, key: Expr, element: Expr) -> Expr:
        a, b = self._a, self._b
        t = log_gamma_variate(a, Stream(key, element)) - log_gamma_variate(
            b, Stream(key, element, 1)
        )
        return logit_beta_draw(a, b, t)

    @fused
    def _from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        return self._inside(self._from_logit(self._logit_draw(key, element)))

    @fused
    def _free_from_noise(self: Traced, key: Expr, element: Expr) -> Expr:
        return ops.finite(self._logit_draw(key, element) + self._free_shift)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._from_noise(*noise.stream(shape))

    def _draw_free(self, shape: Shape, noise: Noise) -> Variable:
        return self._free_from_noise(*noise.stream(shape))
