"""Unchecked, broadcasting operations that take all arrays, or else build nodes on Variables.

The derivatives of each are others of the set, so whatever is written in them has every order.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import module_of
from chainprob._chainer_internals import new_variable
from chainprob.functions._elementwise import KernelNode, _program_of, named, node_for
from chainprob.functions._linalg import _stacks
from chainprob.functions._linalg._fold import as_stack, fold_for
from chainprob.functions._linalg._node import MatrixNode, linear, sum_to
from chainprob.kernels import Expr, Formula, Program, Shape, formula, ops, run


def array_of(x: Any) -> Any:
    return x.array if isinstance(x, Variable) else x


def _call(node: MatrixNode, *inputs: Any) -> Any:
    if any(isinstance(x, Variable) for x in inputs):
        return node.apply(inputs)[0]
    return node.compute(*inputs)[0]


def each(rule: Formula, *inputs: Any, summed: int = 0) -> Any:
    """Apply a formula elementwise, and sum the last ``summed`` axes."""
    if any(isinstance(x, Variable) for x in inputs):
        return node_for(rule).over(inputs, summed_axes=summed)
    shape = _arrays.broadcast(tuple([x.shape for x in inputs]))
    kept = shape[: len(shape) - summed]
    return each_to(rule, kept + (1,) * summed, *inputs).reshape(kept)


def each_to(rule: Formula, target: Shape, *arrays: Any) -> Any:
    """Apply a formula to arrays, and sum it to ``target`` in the same pass."""
    shape = _arrays.broadcast(tuple([x.shape for x in arrays]))
    return run(_program_of(rule), arrays, arrays[0].dtype, shape, [target])[0]


@functools.cache
def _traced(function: Callable[..., Any], arity: int) -> tuple[Program, list[str]]:
    names = list(inspect.signature(function).parameters)
    return Program.trace(function, arity), names + names[-1:] * (arity - len(names))


class _Several(KernelNode):
    summed: Sequence[bool]

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.input_frames = [array.shape for array in inputs]
        self.shape = _arrays.broadcast(tuple(self.input_frames))
        self.output_frames = [(*self.shape[:-1], 1) if s else self.shape for s in self.summed]
        self.keep_inputs(inputs)
        outputs = run(self.program, inputs, self.dtype, self.shape, self.output_frames)
        return tuple(y[..., 0] if s else y for y, s in zip(outputs, self.summed, strict=True))


def several(
    function: Callable[..., Any], summed: Sequence[bool] | None, dtype: np.dtype, *inputs: Any
) -> list[Variable]:
    """One kernel with several outputs. Those ``summed``, or with None all, lose the last axis."""
    node = named(_Several, function.__name__.title().replace("_", ""))()
    node.program, node.input_names = _traced(function, len(inputs))
    node.summed, node.dtype = summed or [True] * len(node.program.outputs), dtype
    return list(node.apply(inputs))


def sums(function: Callable[..., Any], dtype: np.dtype, *inputs: Any) -> list[Variable]:
    """Several sums along the last axis, in one pass."""
    return several(function, None, dtype, *inputs)


@formula
def square(x: Expr) -> Expr:
    return x * x


@formula
def square_root(x: Expr) -> Expr:
    return ops.sqrt(x)


def reshape(x: Any, shape: Shape) -> Any:
    old = x.shape
    return (
        x
        if old == shape
        else linear("Reshape", lambda a: a.reshape(shape), lambda a: a.reshape(old), x)
    )


def with_axis(x: Any, before: int) -> Any:
    """Insert an axis of length 1 ahead of the last ``before`` axes."""
    split = x.ndim - before
    return reshape(x, (*x.shape[:split], 1, *x.shape[split:]))


def transposed(x: Any) -> Any:
    return linear("Transpose", _stacks.transposed, _stacks.transposed, x)


def symmetric_part(x: Any) -> Any:
    return linear("Symmetrize", _stacks.symmetric_part, _stacks.symmetric_part, x)


_lower_mask = functools.lru_cache(maxsize=4)(functools.partial(np.tri, dtype=bool))


def tril(x: Any, diagonal_weight: float = 1) -> Any:
    """The lower triangle, with its diagonal scaled."""

    def keep(a: Any) -> Any:
        if type(a) is np.ndarray:  # numpy.tril spends most of its time on making the mask
            lower = np.where(_lower_mask(*a.shape[-2:]), a, a.dtype.type(0))
        else:
            lower = module_of(a).tril(a)
        if diagonal_weight == 1:
            return lower
        return lower * (1 + (diagonal_weight - 1) * _stacks.identity_like(a))

    return linear("Tril", keep, keep, x)


def _read_diagonal(a: Any) -> Any:
    return _stacks.diagonal_of(a).copy()


def _write_diagonal(a: Any) -> Any:
    size = a.shape[-1]
    flat = module_of(a).zeros((*a.shape[:-1], size * size), a.dtype)
    flat[..., :: size + 1] = a
    return flat.reshape(*a.shape, size)


def diagonal(matrix: Any) -> Any:
    return linear("Diagonal", _read_diagonal, _write_diagonal, matrix)


def diagonal_matrix(vector: Any) -> Any:
    return linear("DiagonalMatrix", _write_diagonal, _read_diagonal, vector)


def identity_like(x: Any) -> Any:
    """A constant identity for the last axis of ``x``: a Variable if that is one."""
    with _arrays.cuda.get_device_from_array(array_of(x)):
        identity = _stacks.identity_like(array_of(x))
    return new_variable(identity, False) if isinstance(x, Variable) else identity


def take(x: Any, indices: np.ndarray | slice, axis: int) -> Any:
    """Select distinct ``indices`` along a negative ``axis``."""
    if not isinstance(indices, slice):
        indices = _arrays.indices_beside(indices, array_of(x))
    index, shape = (..., indices, *[slice(None)] * (-1 - axis)), x.shape

    def put(a: Any) -> Any:
        full = module_of(a).zeros(shape, a.dtype)
        full[index] = a
        return full

    return linear("Take", lambda a: a[index], put, x)


@formula
def _unless_unused(x: Expr, used: Expr) -> Expr:
    return ops.where((used != 0) | (abs(x) < math.inf), x, 0)


def unless_unused(vectors: Any, upstream: Any) -> Any:
    """Clear NaN from the vectors whose upstream gradient is 0, before it spreads in a product."""
    array = array_of(vectors)
    if isinstance(array, np.ndarray) and np.isfinite(array).all():
        return vectors
    return each(_unless_unused, vectors, (array_of(upstream) != 0).any(axis=-1, keepdims=True))


class MatVec(MatrixNode):
    input_names = ("matrix", "vectors")

    def compute(self, *inputs: Any) -> tuple[Any]:
        matrix, vectors = inputs
        fold = fold_for(matrix.shape[:-2], vectors.shape[:-1])
        product = _stacks.multiply(fold.fold(vectors), _stacks.transposed(as_stack(matrix)))
        return (fold.unfold(product),)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any, Any]:
        (matrix, vectors), (by_result,) = inputs, upstream
        return (
            outer(by_result, vectors, matrix.shape[:-2]) if 0 in wanted else None,
            matvec(transposed(matrix), by_result) if 1 in wanted else None,
        )


def matvec(matrix: Any, vectors: Any) -> Any:
    """``matrix @ v`` for each vector, in one product for each matrix."""
    return _call(MatVec(), matrix, vectors)


class Outer(MatrixNode):
    input_names = ("left", "right")

    def __init__(self, batch_shape: Shape) -> None:
        self.batch_shape = batch_shape

    def compute(self, *inputs: Any) -> tuple[Any]:
        left, right = inputs
        fold = fold_for(self.batch_shape, left.shape[:-1], right.shape[:-1])
        if left is right:
            total = _stacks.gram(fold.fold(left))
        else:
            total = _stacks.multiply(_stacks.transposed(fold.fold(left)), fold.fold(right))
        return (total.reshape(self.batch_shape + total.shape[1:]),)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any, Any]:
        (left, right), (by_result,) = inputs, upstream
        batch = np.broadcast_shapes(left.shape[:-1], right.shape[:-1])
        return (
            matvec(by_result, spread(right, batch)) if 0 in wanted else None,
            matvec(transposed(by_result), spread(left, batch)) if 1 in wanted else None,
        )


def spread(vectors: Any, batch: Shape) -> Any:
    old, new = vectors.shape, (*batch, vectors.shape[-1])
    if old == new:
        return vectors
    return linear(
        "Broadcast", lambda a: module_of(a).broadcast_to(a, new), lambda a: sum_to(a, old), vectors
    )


def outer(left: Any, right: Any, batch_shape: Shape) -> Any:
    """The outer products of two batches of vectors, summed down to ``batch_shape``."""
    return _call(Outer(batch_shape), left, right)


def matmul(a: Any, b: Any) -> Any:
    return matvec(with_axis(transposed(b), 2), a)


def gram(rows: Any) -> Any:
    """``rows' rows``, exactly symmetric."""
    batch, size = rows.shape[:-2], rows.shape[-1]
    return symmetric_part(reshape(outer(rows, rows, (*batch, 1)), (*batch, size, size)))


class Solve(MatrixNode):
    input_names = ("matrix", "vectors")
    keeps_outputs = True

    def __init__(self, transpose: bool) -> None:
        self.transpose = transpose

    def compute(self, *inputs: Any) -> tuple[Any]:
        lower, vectors = inputs
        fold = fold_for(lower.shape[:-2], vectors.shape[:-1])
        return (fold.unfold(_stacks.solve(as_stack(lower), fold.gather(vectors), self.transpose)),)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any, Any]:
        return solve_pullback(inputs[0], outputs[0], upstream[0], self.transpose, 0 in wanted)


def solve_pullback(
    lower: Any, solution: Any, upstream: Any, transpose: bool, by_matrix: bool
) -> tuple[Any, Any]:
    by_vectors = unless_unused(solve(lower, upstream, not transpose), upstream)
    if not by_matrix:
        return None, by_vectors
    solution = unless_unused(solution, upstream)
    pair = (solution, by_vectors) if transpose else (by_vectors, solution)
    return tril(-outer(*pair, lower.shape[:-2])), by_vectors


def solve(lower: Any, vectors: Any, transpose: bool = False) -> Any:
    """Solve against the lower triangle or its transpose, in one call for each matrix."""
    return _call(Solve(transpose), lower, vectors)


def solve_rows(lower: Any, rows: Any, transpose: bool = False) -> Any:
    """Solve for each row of a matrix."""
    return solve(with_axis(lower, 2), rows, transpose)


def sandwich(lower: Any, middle: Any, transpose: bool) -> Any:
    """The symmetric part of ``T^-1 middle T^-T``, where T is the triangle or its transpose."""
    half = transposed(solve_rows(lower, middle, transpose))
    return symmetric_part(solve_rows(lower, half, transpose))


def factor_pullback(factor: Any, upstream: Any, reverse: bool = False) -> Any:
    """The gradient by ``A = L L'`` from that by ``L``; with ``reverse``, for ``A = L' L``."""
    upstream = tril(upstream)
    if reverse:
        inner = matmul(upstream, transposed(factor))
    else:
        inner = matmul(transposed(factor), upstream)
    return sandwich(factor, tril(inner, 0.5), not reverse)


class StackRows(MatrixNode):
    input_names = ("top", "bottom")

    def compute(self, *inputs: Any) -> tuple[Any]:
        return (module_of(inputs[0]).concatenate(inputs, axis=-2),)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any, Any]:
        split = inputs[0].shape[-2]
        return take(upstream[0], slice(split), -2), take(upstream[0], slice(split, None), -2)


def stack_rows(top: Any, bottom: Any) -> Any:
    return _call(StackRows(), top, bottom)


class GramFactor(MatrixNode):
    input_names = ("rows",)
    keeps_outputs = True

    def compute(self, *inputs: Any) -> tuple[Any]:
        (rows,) = inputs
        factor = _stacks.gram_factor(as_stack(rows))
        return (factor.reshape(rows.shape[:-2] + factor.shape[1:]),)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any]:
        # Through the orthonormal factor: the gradient by rows' rows could be far larger than this.
        (rows,), (factor,) = inputs, outputs
        inner = symmetric_part(tril(matmul(transposed(factor), tril(upstream[0])), 0.5))
        return (solve_rows(factor, matmul(solve_rows(factor, rows), inner * 2), True),)


def gram_factor(rows: Any) -> Any:
    """The Cholesky factor of ``rows' rows``, without forming it."""
    return _call(GramFactor(), rows)
