"""The multivariate normal distribution."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import Centred, CheckedParameters, real_vector
from chainprob.distributions._bases.normal_entries import NormalEntries
from chainprob.distributions._core.digits import would_lose_digits
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.functions import (
    COVARIANCE,
    LOG_2PI,
    PRECISION,
    TRIANGLE,
    MVNLogProb,
    as_dtype,
    subtract,
)
from chainprob.functions import algebra as la
from chainprob.kernels import Formula, Shape, ops

_ENTROPY_TERMS = (
    Formula(lambda x: 0.5 * (1 + LOG_2PI) + ops.log(x), name="entropy_from_scale"),
    Formula(lambda x: 0.5 * (1 + LOG_2PI) - ops.log(x), name="entropy_from_precision"),
)


class MultivariateNormal(NormalEntries, Centred):
    r"""The multivariate normal distribution.

    .. math:: p(x) = \frac{1}{\sqrt{\det(2\pi\Sigma)}}
        \exp\left(-\frac{1}{2} (x - \mu)^\top \Sigma^{-1} (x - \mu)\right)

    Give ``loc`` and exactly one of ``covariance_matrix``, ``precision_matrix`` and ``scale_tril``.
    Their batches broadcast. The gradient by a symmetric matrix is symmetric.

    >>> d = D.MultivariateNormal([0, 0], [[1, 1], [1, 2]])
    >>> d.log_prob([1, 1]).array
    array(-2.337877, dtype=float32)
    >>> d.condition([0], [3]).mean.array
    array([3.], dtype=float32)
    """

    loc = parameter(real_vector, r"The mean, :math:`\mu`.")
    covariance_matrix = parameter(
        constraints.positive_definite,
        r"The covariance, :math:`\Sigma`.",
        otherwise=lambda d: d._other_form(d._form, COVARIANCE),
    )
    precision_matrix = parameter(
        constraints.positive_definite,
        r"The precision, :math:`\Sigma^{-1}`.",
        otherwise=lambda d: d._other_form(d._form, PRECISION),
    )
    scale_tril = parameter(
        constraints.lower_cholesky,
        r"The lower triangular :math:`L` with :math:`\Sigma = L L^\top`.",
        otherwise=lambda d: d._other_form(d._form, TRIANGLE),
    )

    _axes: ClassVar = {"loc": "n", COVARIANCE: "nn", PRECISION: "nn", TRIANGLE: "nn"}
    _event_axes = "n"
    domain = real_vector
    support = "real"

    def __init__(
        self,
        loc: ArrayLike,
        covariance_matrix: ArrayLike = None,
        precision_matrix: ArrayLike = None,
        scale_tril: ArrayLike = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        matrix = one_of(
            self,
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        super().__init__({"loc": loc, **matrix}, validate_args)

    @property
    def _form(self) -> str:
        return self._given(COVARIANCE, PRECISION, TRIANGLE)

    @property
    def d(self) -> int:
        """The number of dimensions."""
        return self.event_shape[0]

    @property
    def params(self) -> dict[str, Variable]:
        return {"loc": self.loc, "scale_tril": self.scale_tril}

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        node = MVNLogProb(d._form).sharing(d._factors().get(d._form))
        return self._to_batch(node.apply((*d._parameters.variables().values(), x))[0])

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        checked = CheckedParameters(self)
        white = noise.normal(shape + self.event_shape, checked.dtype)
        return checked.shifted(checked.root(self._form).colour(white))

    @property
    def variance(self) -> Variable:
        checked = CheckedParameters(self)
        if self._form == COVARIANCE:
            return checked.result(la.diagonal(self.covariance_matrix), 1)
        return checked.result(checked.root(self._form).variance(), 1)

    @property
    def covariance(self) -> Variable:
        checked = CheckedParameters(self)
        if self._form == COVARIANCE:
            return checked.result(la.symmetric_part(self.covariance_matrix), 2)
        return checked.result(checked.root(self._form).covariance(), 2)

    @property
    def entropy(self) -> Variable:
        checked = CheckedParameters(self)
        root = checked.root(self._form)
        terms = _ENTROPY_TERMS[root.inverted]
        return checked.result(la.each(terms, la.diagonal(root.triangle), summed=1))

    def _coordinates(self, indices: Any, method: str) -> np.ndarray:
        owner = f"{type(self).__name__}.{method}"
        if isinstance(indices, slice):
            return np.arange(self.d)[indices]
        given = _arrays.read(indices, f"{owner}: indices").array
        chosen = np.atleast_1d(_arrays.cuda.to_cpu(given) if type(indices) is not int else indices)
        if chosen.ndim != 1 or (chosen.dtype.kind not in "biu" and chosen.size):
            raise TypeError(
                f"{owner}: indices must be an int, a slice, or a vector of ints or booleans, "
                f"not {chosen.dtype} of shape {chosen.shape}"
            )
        try:
            chosen = np.arange(self.d)[chosen if chosen.size else slice(0)]
        except IndexError as error:
            raise IndexError(f"{owner}: the event has {self.d} coordinates: {error}") from None
        if len(np.unique(chosen)) != len(chosen):
            raise ValueError(f"{owner}: indices must not repeat, but are {chosen.tolist()}")
        return chosen

    def _reordered(self, checked: CheckedParameters, order: np.ndarray) -> Variable:
        """The ``scale_tril`` of these coordinates, found without subtracting covariances."""
        rows = la.take(checked.root(self._form).scale_tril(), order, -2)
        if (order == np.arange(len(order))).all():
            return la.take(rows, order, -1)
        return la.gram_factor(la.transposed(rows))

    def marginal(self, indices: Any) -> MultivariateNormal:
        """The distribution of some coordinates, in the order given.

        Args:
            indices: An int, a slice, distinct ints or a boolean mask.
        """
        chosen, checked = self._coordinates(indices, "marginal"), CheckedParameters(self)
        loc = la.take(checked["loc"], chosen, -1)
        return _derived(checked, loc, self._reordered(checked, chosen))

    def condition(self, indices: Any, values: ArrayLike) -> MultivariateNormal:
        """The distribution of the other coordinates, in their own order, given some.

        Args:
            indices: The observed coordinates, as in :meth:`marginal`.
            values: What they are, of shape ``(..., len(indices))``. The batches broadcast.
        """
        owner, seen = f"{type(self).__name__}.condition", self._coordinates(indices, "condition")
        wide = would_lose_digits(self, "condition", values)
        d, values = self._read_data(values, "condition")
        d = d._widened() if wide else d
        if not values.ndim:
            values = la.reshape(values, (1,))
        if values.shape[-1] != len(seen):
            raise ValueError(
                f"{owner}: values must have a last axis of length {len(seen)}, one for each "
                f"index, but has shape {values.shape}"
            )
        shapes = {f"values {values.shape} with batch": values.shape[:-1]}
        _arrays.broadcast_shape(owner, {**shapes, "batch shape": self.batch_shape})

        checked, rest = CheckedParameters(d), np.setdiff1d(np.arange(self.d), seen)
        lower, loc = d._reordered(checked, np.concatenate([seen, rest])), checked["loc"]
        head, tail = np.arange(len(seen)), np.arange(len(seen), self.d)
        top, bottom = la.take(lower, head, -2), la.take(lower, tail, -2)
        values, _, finite = checked.real_points(values)
        white = la.solve(la.take(top, head, -1), la.each(subtract, values, la.take(loc, seen, -1)))
        mean = la.take(loc, rest, -1) + la.matvec(la.take(bottom, head, -1), white)
        checked.dtype = self._dtype  # only the result is rounded
        return _derived(checked, mean, la.take(bottom, tail, -1), finite)


def _derived(
    checked: CheckedParameters, loc: Variable, lower: Variable, known: Any = True
) -> MultivariateNormal:
    """The gate goes on ``loc``, so that the factor stays shared across the batch."""
    lower = as_dtype(lower, checked.dtype)
    return MultivariateNormal(checked.result(loc, 1, known), scale_tril=lower, validate_args=False)
