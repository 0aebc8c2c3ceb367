"""The multivariate normal whose covariance is of low rank plus a diagonal."""

from __future__ import annotations

from typing import ClassVar

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._cache import cached_property
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import (
    Centred,
    CheckedParameters,
    real_matrix,
    real_vector,
)
from chainprob.distributions._bases.normal_entries import NormalEntries
from chainprob.distributions._core.parametric import parameter
from chainprob.functions import LowRankMVNLogProb, Woodbury, factor_of_sum, in_float64
from chainprob.functions import algebra as la
from chainprob.kernels import Expr, Shape, formula, ops


@formula
def _add_diagonal_noise(signal: Expr, variance: Expr, noise: Expr) -> Expr:
    return signal + ops.sqrt(variance) * noise


class LowRankMultivariateNormal(NormalEntries, Centred):
    r"""The multivariate normal with covariance :math:`\Sigma = W W^\top + \mathrm{diag}(D)`.

    .. math:: p(x) = \frac{1}{\sqrt{\det(2\pi\Sigma)}}
        \exp\left(-\frac{1}{2} (x - \mu)^\top \Sigma^{-1} (x - \mu)\right)

    For an :math:`N \times M` factor, ``log_prob``, the entropy and KL divergences cost
    :math:`O(N M^2)`, and a draw :math:`O(N M)`. Only ``covariance``, ``covariance_matrix``,
    ``precision_matrix`` and ``scale_tril`` make an :math:`N \times N` array.

    >>> D.LowRankMultivariateNormal([0, 0], [[1], [1]], [1e-8, 1]).log_prob([1, 1]).array
    array(-2.337877, dtype=float32)
    """

    loc = parameter(real_vector, r"The mean, :math:`\mu`.")
    cov_factor = parameter(real_matrix, "The factor :math:`W`, of shape ``(..., N, M)``.")
    cov_diag = parameter(
        constraints.Independent(constraints.positive, 1), "The variances :math:`D` of the noise."
    )

    _axes: ClassVar = {"loc": "n", "cov_factor": "nm", "cov_diag": "n"}
    _event_axes = "n"
    domain = real_vector
    support = "real"

    def __init__(
        self,
        loc: ArrayLike,
        cov_factor: ArrayLike,
        cov_diag: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(
            {"loc": loc, "cov_factor": cov_factor, "cov_diag": cov_diag}, validate_args
        )

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        inputs = *d._parameters.variables().values(), x
        return self._to_batch(LowRankMVNLogProb().apply(inputs)[0])

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        checked = CheckedParameters(self)
        size, rank = checked.given["cov_factor"].shape[-2:]
        signal = la.matvec(checked["cov_factor"], noise.normal((*shape, rank), checked.dtype))
        white = noise.normal((*shape, size), checked.dtype)
        return checked.shifted(la.each(_add_diagonal_noise, signal, checked["cov_diag"], white))

    @property
    def variance(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(
            la.each(la.square, checked["cov_factor"], summed=1) + checked["cov_diag"], 1
        )

    @property
    def entropy(self) -> Variable:
        checked, (size,) = CheckedParameters(self), self.event_shape
        zero = checked.constant(lambda xp: xp.zeros(size))
        (peak,) = LowRankMVNLogProb().apply(
            (zero, checked["cov_factor"], checked["cov_diag"], zero)
        )
        return checked.result(0.5 * size - peak)

    @property
    def covariance(self) -> Variable:
        checked = CheckedParameters(self)
        signal = la.gram(la.transposed(checked["cov_factor"]))
        return checked.result(signal + la.diagonal_matrix(checked["cov_diag"]), 2)

    @cached_property
    def covariance_matrix(self) -> Variable:
        """The dense covariance."""
        return self.covariance

    @cached_property
    def precision_matrix(self) -> Variable:
        """The dense inverse of the covariance."""
        checked = CheckedParameters(self)
        parts = Woodbury(*in_float64(checked["cov_factor"], checked["cov_diag"]))
        return checked.result(parts.precision(), 2)

    @cached_property
    def scale_tril(self) -> Variable:
        """The dense Cholesky factor of the covariance."""
        checked = CheckedParameters(self)
        factor, diagonal = in_float64(checked["cov_factor"], checked["cov_diag"])
        return checked.result(
            factor_of_sum(la.transposed(factor), la.each(la.square_root, diagonal)), 2
        )
