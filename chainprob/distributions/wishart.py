"""The Wishart distribution."""

from chainer import Variable

from chainprob._kl import register_kl
from chainprob.distributions._bases.bartlett import LOG_2, LOG_PI, Bartlett, kl_between_bartletts
from chainprob.functions import Root
from chainprob.functions import algebra as la
from chainprob.kernels import NAN, Expr, formula, gamma_entropy, ops


@formula
def _wishart_mean(s: Expr, s_row: Expr, s_column: Expr, df: Expr, size: Expr) -> Expr:
    return df * s


@formula
def _wishart_mode(s: Expr, s_row: Expr, s_column: Expr, df: Expr, size: Expr) -> Expr:
    return ops.where(df >= size + 1, df - size - 1, NAN) * s


@formula
def _wishart_variance(s: Expr, s_row: Expr, s_column: Expr, df: Expr, size: Expr) -> Expr:
    return df * (s * s + s_row * s_column)


@formula(float64=True)
def _wishart_entropy(df: Expr, row: Expr, size: Expr) -> Expr:
    k = 0.5 * (df - row)
    constant = 0.5 * (row * (1 + LOG_PI) + (size + 1) * LOG_2)
    return gamma_entropy(k) + 0.5 * (size - 1 - row) * ops.digamma(k) + constant


class Wishart(Bartlett):
    r"""The distribution of the :math:`n \times n` scatter of :math:`\nu` normal vectors.

    .. math:: p(X) = \frac{\det(X)^{(\nu - n - 1) / 2}
        \exp\left(-\frac{1}{2} \mathrm{tr}(S^{-1} X)\right)}
        {2^{\nu n / 2} \det(S)^{\nu / 2} \Gamma_n(\nu / 2)}

    Give ``df`` and exactly one of ``scale_matrix`` and ``scale_tril``. The mode is NaN for
    :math:`\nu < n + 1`, where there is none.

    >>> D.Wishart(5, [[1, 0], [0, 4]]).mean.array
    array([[ 5.,  0.],
           [ 0., 20.]], dtype=float32)
    """

    _is_inverse = False

    def _draw_rows(self, root: Root, triangle: Variable) -> Variable:
        return root.for_rows().colour(la.transposed(triangle))

    @property
    def mean(self) -> Variable:
        return self._moment(_wishart_mean)

    @property
    def mode(self) -> Variable:
        return self._moment(_wishart_mode)

    @property
    def variance(self) -> Variable:
        return self._moment(_wishart_variance)

    @property
    def entropy(self) -> Variable:
        return self._entropy(_wishart_entropy)


register_kl(Wishart, Wishart)(kl_between_bartletts)
