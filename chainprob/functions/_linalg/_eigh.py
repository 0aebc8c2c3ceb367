"""The eigendecomposition of symmetric matrices."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.functions._linalg import _algebra as la
from chainprob.functions._linalg import _checks, _stacks
from chainprob.functions._linalg._fold import as_stack
from chainprob.functions._linalg._node import MatrixNode
from chainprob.kernels import Expr, cast, formula, ops


@formula
def _over_gap(coupling: Expr, row_value: Expr, column_value: Expr, on_diagonal: Expr) -> Expr:
    # A tie does no harm between eigenvectors that the result does not depend on.
    return ops.where(on_diagonal != 0, 0, ops.weighted(coupling, 1 / (column_value - row_value)))


class Eigh(MatrixNode):
    input_names = ("a",)
    keeps_outputs = True

    def __init__(self, validate_args: bool | None) -> None:
        self.validate_args = validate_args

    def compute(self, *inputs: Any) -> tuple[Any, Any]:
        (a,) = inputs
        _checks.check_square("eigh: a", a.shape)
        stack = as_stack(a)
        ok = _stacks.is_symmetric(stack, _stacks.asymmetry_allowed(self.dtype), definite=False)
        if _checks.is_checked(a, self.validate_args):
            _checks.require(ok, "eigh: a", cast(a, self.dtype), "symmetric")
        values, vectors = _stacks.eigh(_stacks.or_identity(_stacks.symmetric_part(stack), ok))
        values, vectors = _stacks.nan_unless(values, ok), _stacks.nan_unless(vectors, ok)
        return values.reshape(a.shape[:-1]), vectors.reshape(a.shape)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any]:
        (values, vectors), (by_values, by_vectors), terms = outputs, upstream, []
        if by_values is not None:
            terms.append(vectors * la.with_axis(by_values, 1))
        if by_vectors is not None:
            coupling = la.matmul(la.transposed(vectors), by_vectors)
            pairs = la.with_axis(values, 0), la.with_axis(values, 1)
            turn = la.each(_over_gap, coupling, *pairs, la.identity_like(vectors))
            terms.append(la.matmul(vectors, turn))
        return (la.symmetric_part(la.matmul(sum(terms[1:], terms[0]), la.transposed(vectors))),)


def eigh(a: ArrayLike, *, validate_args: bool | None = None) -> tuple[Variable, Variable]:
    """The ascending eigenvalues of symmetric matrices, and their eigenvectors as columns.

    The gradient is symmetric. That of the eigenvalues stays finite where they repeat. The
    eigenvectors of a repeated eigenvalue have no derivative, and give NaN.

    Args:
        a: Symmetric matrices, of shape ``(..., n, n)``.
        validate_args: As in :func:`cholesky`.

    >>> values, vectors = chainprob.functions.eigh(np.diag([3.0, 1.0]))
    >>> values.array, abs(vectors.array[:, 0])
    (array([1., 3.]), array([0., 1.]))
    """
    values, vectors = Eigh(validate_args).apply(_arrays.as_floats("eigh", {"a": a}))
    return values, vectors
