"""Normal noise of any rank."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, quietly_on
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import real_matrix, real_vector
from chainprob.distributions._bases.normal_entries import NormalEntries
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.functions import algebra as la
from chainprob.functions import (
    as_dtype,
    flipped,
    kalman,
    node_for,
    plus,
    product,
    rounded,
    solve_triangular,
)
from chainprob.kernels import FLOAT64, NAN, Expr, Shape, formula, ops


@formula
def _mean(loc: Expr) -> Expr:
    return loc + 0


@formula
def _deviation(variance: Expr) -> Expr:
    return ops.where(variance == 0, 0, ops.sqrt(variance))


class GaussianNoise(NormalEntries, Parametric):
    r"""A linear map of standard normal noise, for :class:`LinearGaussianSSM`.

    .. math:: x = \mu + G \varepsilon, \qquad \varepsilon \sim \mathcal{N}(0, I)

    The covariance :math:`G G^\top` may have any rank. Where it is singular there is no density, and
    ``log_prob``, ``entropy`` and ``scale_tril`` raise ``ValueError``, or give NaN unchecked.

    >>> D.GaussianNoise([[1], [2]]).covariance.array
    array([[1., 2.],
           [2., 4.]], dtype=float32)
    """

    factor = parameter(real_matrix, "The factor :math:`G`, of shape ``(..., n, k)``.")
    loc = parameter(constraints.real, r"The mean :math:`\mu`: a number, or shape ``(..., n)``.")

    domain = real_vector
    support = "real"
    has_rsample = True

    def __init__(
        self, factor: ArrayLike, loc: ArrayLike = 0, *, validate_args: bool | None = None
    ) -> None:
        self._validate_args = validate_args
        self._loc_ndim = min(1, len(_arrays.read(loc, "GaussianNoise: loc").shape))
        super().__init__({"factor": factor, "loc": loc}, validate_args)

    def _event_ndims(self) -> dict[str, int]:
        return self._declared_ndims | {"loc": self._loc_ndim}

    def _check_event_shapes(self) -> None:
        factor, loc = (self._parameters.given[name].shape for name in ("factor", "loc"))
        if loc[-1:] not in ((), factor[-2:-1]):
            raise ValueError(
                f"{type(self).__name__}: factor of shape {factor} and loc of shape {loc} "
                "disagree on the size of the event"
            )

    @property
    def event_shape(self) -> Shape:
        return self._parameters.given["factor"].shape[-2:-1]

    def _result(self, value: Variable, event_ndim: int) -> Variable:
        """Over the whole batch, in the parameters' dtype, and NaN in the bad members."""
        ndims, faults = self._event_ndims(), 0
        with quietly_on(value.array) as xp:
            for name, x in self._parameters.variables().items():
                is_finite = xp.isfinite(x.array).all(axis=tuple(range(-ndims[name], 0)))
                faults = faults + xp.where(is_finite, 0.0, NAN)
            value = plus(value, xp.asarray(faults)[(..., *[None] * event_ndim)])
        shape = self._batch_shape + self.event_shape * event_ndim
        return as_dtype(rounded(value, self._parameters.dtype), self._parameters.dtype, shape)

    def _root(self) -> Variable:
        """A factor of the covariance, in float64."""
        return as_dtype(self.factor, FLOAT64)

    def _variance(self) -> Variable:
        return la.each(la.square, as_dtype(self.factor, FLOAT64), summed=1)

    def _covariance(self) -> Variable:
        return kalman.square(as_dtype(self.factor, FLOAT64))

    @property
    def mean(self) -> Variable:
        return self._result(node_for(_mean).over([self.loc]), 1)

    @property
    def mode(self) -> Variable:
        return self.mean

    @property
    def variance(self) -> Variable:
        return self._result(self._variance(), 1)

    @property
    def stddev(self) -> Variable:
        return self._result(node_for(_deviation).over([self._variance()]), 1)

    @property
    def covariance(self) -> Variable:
        return self._result(self._covariance(), 2)

    @property
    def covariance_matrix(self) -> Variable:
        """The same as ``covariance``."""
        return self.covariance

    @property
    def scale_tril(self) -> Variable:
        """The Cholesky factor of the covariance."""
        root = self._root()
        with quietly_on(root.array) as xp:
            inverse = flipped(kalman.inverse_root(flipped(root), xp.zeros(root.shape[-2])))
            is_singular = xp.asarray(xp.isinf(inverse.array.diagonal(0, -2, -1)).any(axis=-1))
            faults = xp.where(is_singular, NAN, 0.0)[..., None, None]
        lower = solve_triangular(inverse, la.identity_like(inverse), validate_args=False)
        self._refuse(is_singular, "its covariance is singular{place}, so it has no density")
        return self._result(plus(lower, faults), 2)

    def _refuse(self, is_bad: Any, fault: str) -> None:
        checks = _arrays.should_validate(
            self._validate_args, self._parameters.device is _arrays.CPU
        )
        if checks and (index := _arrays.first_index(is_bad)) is not None:
            place = f" at batch index {index}" if index else ""
            raise ValueError(f"{type(self).__name__}: {fault.format(place=place)}")

    def _regular(self) -> MultivariateNormal:
        return MultivariateNormal(self.mean, scale_tril=self.scale_tril, validate_args=False)

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        return d._regular().log_prob(x)

    @property
    def entropy(self) -> Variable:
        return self._regular().entropy

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        root = self._root()
        offset = product(root, noise.normal((*shape, root.shape[-1], 1), FLOAT64))[..., 0]
        return as_dtype(plus(offset, self.mean), self._parameters.dtype)
