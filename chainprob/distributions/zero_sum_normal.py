"""The normal distribution on vectors that sum to 0."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, as_int
from chainprob._kl import register_kl
from chainprob.distributions._bases.isotropic import Isotropic, exponent, kl_between_scales
from chainprob.distributions._bases.vectors import rounding_allowed
from chainprob.functions import algebra as la
from chainprob.functions import working_dtype
from chainprob.kernels import Expr
from chainprob.transforms import transform_to


def _zero_sum_terms(x: Expr, scale: Expr) -> tuple[Expr, ...]:
    return exponent(x, scale), x, abs(x)


class ZeroSumNormal(Isotropic):
    r"""Independent normals less their mean, for effects that have to be told from an intercept.

    .. math:: p(x) = (2\pi\sigma^2)^{-(n-1)/2} \exp\left(-\frac{\|x\|^2}{2\sigma^2}\right),
        \quad \sum_i x_i = 0

    The density is by volume within that plane. Each entry has variance :math:`\sigma^2 (1 - 1/n)`.

    Args:
        size: The number of entries, :math:`n`.

    >>> D.ZeroSumNormal(2, 4).log_prob([[1, 1, 1, -3], [1, 1, 1, 1]]).array.round(3)
    array([-6.336,   -inf], dtype=float32)
    """

    domain = constraints.zero_sum
    support = "zero sum"

    def __init__(self, scale: ArrayLike, size: int, *, validate_args: bool | None = None) -> None:
        self._size = as_int(size, f"{type(self).__name__}: size", least=2)
        self._rank = self._size - 1
        super().__init__({"scale": scale}, validate_args)

    @property
    def size(self) -> int:
        """The number of entries."""
        return self._size

    def _exponent(self, x: Variable, scale: Any) -> tuple[Variable, Any, Any]:
        total, excess, extent = la.sums(_zero_sum_terms, working_dtype(self._dtype), x, scale)
        allowed = rounding_allowed(x, self._dtype, extent.array)
        return total, allowed == allowed, abs(excess.array) <= allowed

    def _from_white(self, white: Any) -> Any:
        return transform_to(self.domain)(white).array

    def _unit_covariance(self, row: Any, column: Any) -> Any:
        return (row == column) - 1 / self._size

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, size={self._size})"


register_kl(ZeroSumNormal, ZeroSumNormal)(kl_between_scales)
