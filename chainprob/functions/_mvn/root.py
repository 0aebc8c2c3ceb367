"""A dense covariance, held as one lower triangle."""

from __future__ import annotations

from typing import Any, NamedTuple

from chainer import Variable

from chainprob import _arrays
from chainprob.functions._arithmetic import as_dtype
from chainprob.functions._linalg import _algebra as la
from chainprob.functions._linalg import _stacks
from chainprob.functions._linalg._cholesky import KnownCholesky, factorise
from chainprob.functions._mvn.base import replaced
from chainprob.kernels import Formula, ops

COVARIANCE, PRECISION, TRIANGLE = "covariance_matrix", "precision_matrix", "scale_tril"

_LOG_SQUARES = (
    Formula(lambda x: 2 * ops.log(x), name="log_square"),
    Formula(lambda x: -2 * ops.log(x), name="log_inverse_square"),
)


def factor_of(form: str, matrix: Any, dtype: Any = None) -> Any:
    """The array of a :class:`Root`. A triangle is its own, whatever is above its diagonal."""
    return matrix if form == TRIANGLE else factorise(matrix, form == PRECISION, dtype)


class Root(NamedTuple):
    """``scale_tril``, or if ``inverted`` its inverse, which is what a precision factorises into."""

    triangle: Variable
    inverted: bool = False

    @classmethod
    def on_graph(cls, form: str, matrix: Variable, factor: Any, ok: Any) -> Root:
        """From the result of :func:`factor_of`, with the identity where that is not ``ok``."""
        if form == TRIANGLE:
            if not _arrays.surely(ok):
                matrix = replaced(matrix, ok, la.identity_like(matrix).array, 2)
            return cls(la.tril(matrix))
        with _arrays.cuda.get_device_from_array(factor):
            node = KnownCholesky(_stacks.or_identity(factor, ok), form == PRECISION)
        return cls(node.apply((matrix,))[0], form == PRECISION)

    def astype(self, dtype: Any) -> Root:
        return Root(as_dtype(self.triangle, dtype), self.inverted)

    def for_rows(self) -> Root:
        """The same, to act on each row of a matrix."""
        return Root(la.with_axis(self.triangle, 2), self.inverted)

    def whiten(self, vectors: Any) -> Variable:
        return (la.matvec if self.inverted else la.solve)(self.triangle, vectors)

    def colour(self, vectors: Any) -> Variable:
        return (la.solve if self.inverted else la.matvec)(self.triangle, vectors)

    def quadratic(self, vectors: Any) -> Variable:
        """The squared Mahalanobis length of each vector."""
        return la.each(la.square, self.whiten(vectors), summed=1)

    def relative(self, other: Root) -> Variable:
        """The ``scale_tril`` of ``other``, once this has been whitened."""
        return la.transposed(self.for_rows().whiten(la.transposed(other.scale_tril())))

    def relative_trace(self, other: Root) -> Variable:
        """The trace of this precision times the covariance of ``other``."""
        return la.each(la.square, self.relative(other), summed=2)

    def _inverse(self) -> Variable:
        return la.tril(la.solve_rows(self.triangle, la.identity_like(self.triangle), True))

    def scale_tril(self) -> Variable:
        return self._inverse() if self.inverted else self.triangle

    def whitener(self) -> Variable:
        return self.triangle if self.inverted else self._inverse()

    def logdet(self) -> Variable:
        """The log-determinant of the covariance."""
        return la.each(_LOG_SQUARES[self.inverted], la.diagonal(self.triangle), summed=1)

    def covariance(self) -> Variable:
        return la.gram(la.transposed(self.scale_tril()))

    def precision(self) -> Variable:
        return la.gram(self.whitener())

    def variance(self) -> Variable:
        return la.each(la.square, self.scale_tril(), summed=1)

    def precision_diagonal(self) -> Variable:
        return la.each(la.square, la.transposed(self.whitener()), summed=1)
