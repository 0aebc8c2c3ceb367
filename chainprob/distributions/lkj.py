"""The LKJ distribution, over correlation matrices."""

from __future__ import annotations

import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, quietly_on
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import CheckedParameters, without_nan
from chainprob.distributions.lkj_cholesky import OverCorrelations, kl_between_concentrations
from chainprob.functions import CorrelationLogdet
from chainprob.functions import algebra as la
from chainprob.kernels import Expr, Formula, Shape, formula, ops
from chainprob.transforms import Correlation


@formula
def _lkj_log_prob(logdet: Expr, concentration: Expr, log_peak: Expr) -> Expr:
    return (concentration - 1) * logdet + log_peak


@formula(float64=True)
def _row_entropy(b: Expr, row: Expr, concentration: Expr) -> Expr:
    return (concentration - 1) * ops.digamma_difference(b, 0.5 * row)


@formula
def _shrunk(product: Expr, identity: Expr, margin: Expr) -> Expr:
    return ops.where(identity != 0, 1, product * (1 - margin))


@formula
def _mean(concentration: Expr, identity: Expr, dim: Expr) -> Expr:
    return identity


@formula(float64=True)
def _variance(concentration: Expr, identity: Expr, dim: Expr) -> Expr:
    return ops.where(identity != 0, 0, 1 / (2 * concentration + (dim - 1)))


@formula(float64=True)
def _stddev(concentration: Expr, identity: Expr, dim: Expr) -> Expr:
    return ops.where(identity != 0, 0, 1 / ops.sqrt(2 * concentration + (dim - 1)))


class LKJ(OverCorrelations):
    r"""The distribution of a correlation matrix.

    .. math:: p(C) \propto \det(C)^{\eta - 1}

    The density is over the entries below the diagonal. The mode is NaN for :math:`\eta \le 1`. A
    draw is moved a few roundings towards the identity, so that it is positive definite in its
    dtype. Where a model goes on to factorise the matrix, :class:`LKJCholesky` saves that work.

    Args:
        dim: The size of the matrix.
        concentration: At 1, every correlation matrix is as likely. Above, they near the identity.

    >>> D.LKJ(2).prob([[1, 0.6], [0.6, 1]]).array.round(4).item()
    0.5
    """

    domain = constraints.correlation
    support = "correlation matrix"
    _onto = Correlation

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        checked, (logdet,) = CheckedParameters(d), CorrelationLogdet(d._dtype).apply((x,))
        value = la.each(_lkj_log_prob, logdet, checked["concentration"], d._log_peak(checked))
        return checked.log_prob(value, without_nan(x, logdet, 2), None)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        checked = CheckedParameters(self)
        product = la.gram(la.transposed(self._draw_factor(checked, shape, noise, checked.working)))
        rounding, factorising = (float(np.finfo(t).eps) for t in (checked.dtype, checked.working))
        with quietly_on(product.array) as xp:
            norm = xp.sqrt(la.each(la.square, product.array, summed=2))[..., None, None]
            margin = rounding * norm + 2 * self._dim * factorising
        return checked.result(la.each(_shrunk, product, la.identity_like(product), margin), 2)

    def _moment(self, rule: Formula) -> Variable:
        checked = CheckedParameters(self)
        concentration = la.with_axis(la.with_axis(checked["concentration"], 0), 0)
        identity = checked.constant(lambda xp: xp.eye(self._dim))
        dim = checked.constant(lambda xp: xp.full((), self._dim))
        return checked.result(la.each(rule, concentration, identity, dim), 2)

    @property
    def mean(self) -> Variable:
        return self._moment(_mean)

    @property
    def variance(self) -> Variable:
        return self._moment(_variance)

    @property
    def stddev(self) -> Variable:
        return self._moment(_stddev)

    @property
    def entropy(self) -> Variable:
        checked = CheckedParameters(self)
        operands = *self._by_row(checked, np.float64), la.with_axis(checked["concentration"], 0)
        return checked.result(la.each(_row_entropy, *operands, summed=1) - self._log_peak(checked))


register_kl(LKJ, LKJ)(kl_between_concentrations)
