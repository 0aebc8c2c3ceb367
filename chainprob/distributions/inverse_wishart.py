"""The inverse Wishart distribution."""

from chainer import Variable

from chainprob._kl import register_kl
from chainprob.distributions._bases.bartlett import LOG_2, LOG_PI, Bartlett, kl_between_bartletts
from chainprob.functions import Root
from chainprob.functions import algebra as la
from chainprob.kernels import NAN, Expr, formula, gamma_entropy, ops


@formula
def _inverse_wishart_mean(s: Expr, s_row: Expr, s_column: Expr, df: Expr, size: Expr) -> Expr:
    return s / ops.where(df > size + 1, df - size - 1, NAN)


@formula
def _inverse_wishart_mode(s: Expr, s_row: Expr, s_column: Expr, df: Expr, size: Expr) -> Expr:
    return s / (df + size + 1)


@formula(float64=True)
def _inverse_wishart_variance(s: Expr, s_row: Expr, s_column: Expr, df: Expr, size: Expr) -> Expr:
    spare = ops.where(df > size + 3, df - size, NAN)
    spread = (spare + 1) * s * s + (spare - 1) * s_row * s_column
    return spread / (spare * (spare - 1) ** 2 * (spare - 3))


@formula(float64=True)
def _inverse_wishart_entropy(df: Expr, row: Expr, size: Expr) -> Expr:
    k = 0.5 * (df - row)
    constant = 0.5 * (row * (1 + LOG_PI) - (size + 1) * LOG_2)
    return gamma_entropy(k) - 0.5 * (size + 3 + row) * ops.digamma(k) + constant


class InverseWishart(Bartlett):
    r"""The distribution of the inverse of an :math:`n \times n` Wishart matrix.

    .. math:: p(X) = \frac{\det(S)^{\nu / 2} \exp\left(-\frac{1}{2} \mathrm{tr}(S X^{-1})\right)}
        {2^{\nu n / 2} \det(X)^{(\nu + n + 1) / 2} \Gamma_n(\nu / 2)}

    Give ``df`` and exactly one of ``scale_matrix`` and ``scale_tril``. The mean needs
    :math:`\nu > n + 1` and the variance :math:`\nu > n + 3`, and they are otherwise NaN.

    >>> D.InverseWishart(5, [[1, 0], [0, 4]]).mean.array
    array([[0.5, 0. ],
           [0. , 2. ]], dtype=float32)
    """

    _is_inverse = True

    def _draw_rows(self, root: Root, triangle: Variable) -> Variable:
        return la.transposed(la.solve_rows(triangle, root.triangle))

    @property
    def mean(self) -> Variable:
        return self._moment(_inverse_wishart_mean)

    @property
    def mode(self) -> Variable:
        return self._moment(_inverse_wishart_mode)

    @property
    def variance(self) -> Variable:
        return self._moment(_inverse_wishart_variance)

    @property
    def entropy(self) -> Variable:
        return self._entropy(_inverse_wishart_entropy)


register_kl(InverseWishart, InverseWishart)(kl_between_bartletts)
