"""The chi-squared distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.gamma import GammaBase
from chainprob.distributions._core.fused import Traced, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import Expr


class Chisquare(GammaBase):
    r"""The sum of ``k`` squared standard normal draws.

    .. math:: p(x) = \frac{x^{k/2 - 1} e^{-x / 2}}{2^{k/2} \Gamma(k / 2)}, \quad x \ge 0

    >>> print(f"{D.Chisquare(1).icdf(0.95).item():.3f}")
    3.841
    """

    k = parameter(constraints.positive, "The degrees of freedom.")

    _scale = 2.0

    def __init__(self, k: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"k": k}, validate_args)

    @fused_property
    def _shape(self: Traced) -> Expr:
        return 0.5 * self.k

    def _log_prob_partials(self: Traced, x: Expr) -> dict[str, Expr]:
        by_shape, _, by_x = self._log_prob_slopes(x)
        return {"k": 0.5 * by_shape, "x": by_x}
