"""Compiled loops over stacks of matrices. This imports Numba, so import it only on first need."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from chainprob.kernels import length, loop

MAX_ARGUMENTS = 13  # those of gemm
_TILE = 32
_UNROLLED_SIZE, _MANY = 16, 1024


def side_of(stack: Any) -> Any:
    """The ``side`` that loops take. Many small matrices are worth unrolling a loop for."""
    count, size, _ = stack.shape
    return length(size, fixed=size <= _UNROLLED_SIZE and count >= _MANY)


@intrinsic
def _call(typing_context: Any, address: Any, pointers: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(pointers)(context, builder, args[1]).data
        word = data.type.pointee
        values = [builder.load(builder.gep(data, [word(i)])) for i in range(MAX_ARGUMENTS)]
        kind = ir.FunctionType(ir.VoidType(), [word] * MAX_ARGUMENTS)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return numba.void(address, pointers), generate


@loop
def repeat_call(address: int, pointers: Any, steps: Any, count: int) -> None:
    """Call a BLAS or LAPACK routine on each member. In C, surplus arguments are harmless."""
    for _ in range(count):
        _call(address, pointers)
        for i in range(MAX_ARGUMENTS):
            pointers[i] += steps[i]


@loop
def lower_half(a: Any, tolerance: float, roots: Any, out: Any, ok: Any) -> None:
    """Write the lower triangle of the symmetric part, and whether ``a`` is close to that part."""
    size = a.shape[1]
    for b in range(len(a)):
        for i in range(size):
            roots[i] = math.sqrt(abs(a[b, i, i]))
        faults = 0
        for top in range(0, size, _TILE):  # in tiles, so that reading down a column hits the cache
            for left in range(0, top + 1, _TILE):
                for i in range(top, min(top + _TILE, size)):
                    allowed = tolerance * roots[i]
                    for j in range(left, min(left + _TILE, i + 1)):
                        gap = a[b, j, i] - a[b, i, j]
                        faults += not abs(gap) <= allowed * roots[j]
                        out[b, j, i] = 0
                        out[b, i, j] = a[b, i, j] + 0.5 * gap
        ok[b] = faults == 0


@loop
def cholesky(side: Any, a: Any) -> None:
    """Factorise lower triangles in place. A failure leaves 0 or NaN on the diagonal."""
    size = len(side)
    for b in range(len(a)):
        for j in range(size):
            pivot = a[b, j, j]
            for k in range(j):
                pivot -= a[b, j, k] * a[b, j, k]
            a[b, j, j] = pivot = math.sqrt(pivot)
            for i in range(j + 1, size):
                total = a[b, i, j]
                for k in range(j):
                    total -= a[b, i, k] * a[b, j, k]
                a[b, i, j] = total / pivot


@loop
def solve(side: Any, lower: Any, rows: Any) -> None:
    for b in range(len(lower)):
        for k in range(rows.shape[1]):
            for i in range(len(side)):
                total = rows[b, k, i]
                for j in range(i):
                    total -= lower[b, i, j] * rows[b, k, j]
                rows[b, k, i] = total / lower[b, i, i]


@loop
def solve_transposed(side: Any, lower: Any, rows: Any) -> None:
    size = len(side)
    for b in range(len(lower)):
        for k in range(rows.shape[1]):
            for done in range(size):
                i = numba.uintp(size - 1 - done)  # unsigned, so there is no wrap-around to test for
                rows[b, k, i] = known = rows[b, k, i] / lower[b, i, i]
                for j in range(i):
                    rows[b, k, j] -= lower[b, i, j] * known


@loop
def log_diagonal(side: Any, lower: Any, out: Any) -> None:
    """Sum the diagonal's logarithms, or give NaN unless it is positive and the triangle finite."""
    size = len(side)
    for b in range(len(lower)):
        product, faults, extremes = 1.0, 0, int(size > _UNROLLED_SIZE)
        for i in range(size):
            for j in range(i):
                faults += not abs(lower[b, i, j]) < math.inf
            product *= lower[b, i, i]  # far cheaper than a logarithm for each entry
            extremes += not ((lower[b, i, i] > 1e-18) & (lower[b, i, i] < 1e18))
        total = 0.0 if extremes else math.log(product)
        for i in range(size if extremes else 0):
            faults += not 0 < lower[b, i, i] < math.inf
            total += math.log(np.float64(lower[b, i, i]))
        out[b] = math.nan if faults else total


@loop
def count_outside(entries: Any, low: Any, high: Any, out: Any) -> None:
    """Count the entries of each row that are not between their column's bounds."""
    for b in range(len(entries)):
        faults = 0
        for i in range(entries.shape[1]):
            faults += not ((entries[b, i] >= low[i]) & (entries[b, i] <= high[i]))
        out[b] = faults


@loop
def triangle_gradient(side: Any, lower: Any, left: Any, right: Any, weight: Any, out: Any) -> None:
    """Write ``tril(left' right) - weight / diag(lower)``, for at least one row of each."""
    size = len(side)
    for b in range(len(lower)):
        for i in range(size):
            scale = left[b, 0, i]
            for j in range(size):
                out[b, i, j] = scale * right[b, 0, j] if j <= i else 0
        for k in range(1, left.shape[1]):
            for i in range(size):
                scale = left[b, k, i]
                for j in range(i + 1):
                    out[b, i, j] += scale * right[b, k, j]
        for i in range(size):
            out[b, i, i] -= weight[b] / lower[b, i, i]
