"""The gamma distribution."""

from typing import ClassVar

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.gamma import GammaBase
from chainprob.distributions._core.fused import Traced
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import Expr


class Gamma(GammaBase):
    r"""The gamma distribution, with shape ``k`` and scale ``theta``.

    .. math:: p(x) = \frac{x^{k - 1} e^{-x / \theta}}{\Gamma(k) \theta^k}, \quad x \ge 0

    Samples, the cdf and its inverse are all differentiable in ``k``.

    >>> print(f"{D.Gamma(1e7, 1).log_prob(1e7).item():.4f}")
    -8.9780
    """

    k = parameter(constraints.positive, "The shape.")
    theta = parameter(constraints.positive, "The scale.")

    _shape = property(lambda self: self.k)
    _scale = property(lambda self: self.theta)

    _zero_scales: ClassVar = {"theta": 0.0}

    def __init__(
        self, k: ArrayLike, theta: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"k": k, "theta": theta}, validate_args)

    def _log_prob_partials(self: Traced, x: Expr) -> dict[str, Expr]:
        return dict(zip(("k", "theta", "x"), self._log_prob_slopes(x), strict=True))
