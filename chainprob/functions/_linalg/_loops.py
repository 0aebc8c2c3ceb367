"""Compiled loops over stacks of matrices. This imports Numba, so import it only on first need."""

import math
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from chainprob.kernels._loops import loop

MAX_ARGUMENTS = 13  # those of gemm
_TILE = 32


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
def cholesky(a: Any) -> None:
    """Factorise lower triangles in place. A failure leaves 0 or NaN on the diagonal."""
    size = a.shape[1]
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
def solve(lower: Any, rows: Any) -> None:
    for b in range(len(lower)):
        for k in range(rows.shape[1]):
            for i in range(rows.shape[2]):
                total = rows[b, k, i]
                for j in range(i):
                    total -= lower[b, i, j] * rows[b, k, j]
                rows[b, k, i] = total / lower[b, i, i]


@loop
def solve_transposed(lower: Any, rows: Any) -> None:
    size = rows.shape[2]
    for b in range(len(lower)):
        for k in range(rows.shape[1]):
            for done in range(size):
                i = numba.uintp(size - 1 - done)  # unsigned, so there is no wrap-around to test for
                rows[b, k, i] = known = rows[b, k, i] / lower[b, i, i]
                for j in range(i):
                    rows[b, k, j] -= lower[b, i, j] * known


@loop
def log_diagonal(lower: Any, out: Any) -> None:
    """Sum the diagonal's logarithms, or give NaN unless it is positive and the triangle finite."""
    size = lower.shape[1]
    for b in range(len(lower)):
        total, product, faults = 0.0, 1.0, 0
        for i in range(size):
            for j in range(i):
                faults += not abs(lower[b, i, j]) < math.inf
            entry = lower[b, i, i]
            faults += not 0 < entry < math.inf
            if 1e-100 < entry < 1e100 and 1e-100 < product < 1e100:
                product *= entry  # far cheaper than a logarithm for each entry
            else:
                total += math.log(product) + math.log(entry)
                product = 1.0
        out[b] = math.nan if faults else total + math.log(product)


@loop
def count_outside(entries: Any, low: Any, high: Any, out: Any) -> None:
    """Count the entries of each row that are not between their column's bounds."""
    for b in range(len(entries)):
        faults = 0
        for i in range(entries.shape[1]):
            faults += not ((entries[b, i] >= low[i]) & (entries[b, i] <= high[i]))
        out[b] = faults


@loop
def triangle_gradient(lower: Any, left: Any, right: Any, weight: Any, out: Any) -> None:
    """Add ``tril(left' right) - weight / diag(lower)`` to ``out``."""
    size = lower.shape[1]
    for b in range(len(lower)):
        for k in range(left.shape[1]):
            for i in range(size):
                scale = left[b, k, i]
                for j in range(i + 1):
                    out[b, i, j] += scale * right[b, k, j]
        for i in range(size):
            out[b, i, i] -= weight[b] / lower[b, i, i]
