"""Linear systems whose matrix is a triangle, or is known by its Cholesky factor."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.functions._linalg import _algebra as la
from chainprob.functions._linalg import _checks, _stacks
from chainprob.functions._linalg._fold import as_stack
from chainprob.functions._linalg._node import MatrixNode


class _System(MatrixNode):
    """Sees the columns of ``b`` as a batch of vectors."""

    keeps_outputs = True
    validate_args: bool | None

    def check(self, owner: str, a: Any, b: Any, lower: bool) -> None:
        name = self.input_names[0]
        _checks.check_square(f"{owner}: {name}", a.shape)
        if not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
            raise ValueError(
                f"{owner}: b must have shape ({a.shape[-1]},) or (..., {a.shape[-1]}, k) to match "
                f"{name} of shape {a.shape}, but has shape {b.shape}"
            )
        batches = {
            f"{name} {a.shape} with batch": a.shape[:-2],
            f"b {b.shape} with batch": b.shape[:-2],
        }
        _arrays.broadcast_shape(owner, batches)
        self.is_vector = b.ndim == 1
        if _checks.is_checked(a, self.validate_args):
            stack = as_stack(a if lower else _stacks.transposed(a))
            ok = _stacks.is_triangular(stack, positive=False)
            ok = ok & (_stacks.diagonal_of(stack) != 0).all(axis=1)
            kind = "lower triangular" if lower else "upper triangular"
            _checks.require(ok, f"{owner}: {name}", a, kind)

    def lifted(self, matrix: Any) -> Any:
        return matrix if self.is_vector else la.with_axis(matrix, 2)

    def turned(self, x: Any) -> Any:
        return x if self.is_vector else la.transposed(x)


class SolveTriangular(_System):
    input_names = ("a", "b")

    def __init__(self, lower: bool, transpose: bool, validate_args: bool | None) -> None:
        self.lower, self.validate_args = lower, validate_args
        self.transpose = transpose == lower  # an upper triangle is a transposed lower one

    def as_lower(self, a: Any) -> Any:
        return a if self.lower else la.transposed(a)

    def compute(self, *inputs: Any) -> tuple[Any]:
        a, b = inputs
        self.check("solve_triangular", a, b, self.lower)
        lower = self.lifted(self.as_lower(a))
        return (self.turned(la.solve(lower, self.turned(b), self.transpose)),)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any, Any]:
        a, solution, by_solution = inputs[0], self.turned(outputs[0]), self.turned(upstream[0])
        lower = self.lifted(self.as_lower(a))
        by_a, by_b = la.solve_pullback(lower, solution, by_solution, self.transpose, 0 in wanted)
        return self.as_lower(la.reshape(by_a, a.shape)) if 0 in wanted else None, self.turned(by_b)


def _through_both(lower: Any, vectors: Any) -> Any:
    return la.solve(lower, la.solve(lower, vectors), True)


class CholeskySolve(_System):
    input_names = ("factor", "b")

    def __init__(self, validate_args: bool | None) -> None:
        self.validate_args = validate_args

    def compute(self, *inputs: Any) -> tuple[Any]:
        factor, b = inputs
        self.check("cholesky_solve", factor, b, True)
        return (self.turned(_through_both(self.lifted(factor), self.turned(b))),)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any, Any]:
        factor, by_solution, by_factor = inputs[0], self.turned(upstream[0]), None
        lower = self.lifted(factor)
        by_b = la.unless_unused(_through_both(lower, by_solution), by_solution)
        if 0 in wanted:
            solution = la.unless_unused(self.turned(outputs[0]), by_solution)
            by_matrix = la.reshape(la.outer(by_b, solution, lower.shape[:-2]), factor.shape)
            by_factor = la.tril(la.matmul(la.symmetric_part(by_matrix) * -2, la.tril(factor)))
        return by_factor, self.turned(by_b)


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    *,
    lower: bool = True,
    transpose: bool = False,
    validate_args: bool | None = None,
) -> Variable:
    """Solve ``a @ x = b`` for a triangular ``a``.

    The batches broadcast. All the columns that share a matrix go into one solve.

    Args:
        a: Triangular matrices, of shape ``(..., n, n)``.
        b: Matrices of shape ``(..., n, k)``, or one vector of shape ``(n,)``.
        lower: Whether ``a`` is lower or upper triangular.
        transpose: Solve ``a.T @ x = b``.
        validate_args: Whether a matrix that is singular or not triangular raises ``ValueError``,
            as it does by default except on a GPU. Unchecked, the other triangle is ignored.

    >>> chainprob.functions.solve_triangular([[2, 0], [1, 4]], [2, 9]).array
    array([1., 2.], dtype=float32)
    """
    inputs = _arrays.as_floats("solve_triangular", {"a": a, "b": b})
    return SolveTriangular(bool(lower), bool(transpose), validate_args).apply(inputs)[0]


def cholesky_solve(
    factor: ArrayLike, b: ArrayLike, *, validate_args: bool | None = None
) -> Variable:
    """Solve ``a @ x = b``, given ``factor = cholesky(a)``.

    ``b`` and ``validate_args`` are as in :func:`solve_triangular`.

    >>> chainprob.functions.cholesky_solve([[2, 0], [1, 3]], [8, 22]).array
    array([1., 2.], dtype=float32)
    """
    inputs = _arrays.as_floats("cholesky_solve", {"factor": factor, "b": b})
    return CholeskySolve(validate_args).apply(inputs)[0]
