"""Indexed loops over contiguous stacks of small matrices. Each item is one member."""

from collections.abc import Callable
from math import log, sqrt
from typing import Any

import numpy as np

from chainprob.kernels import INF, NAN, run_indexed
from chainprob.kernels.recursions import where

_TILE = 32
_UNROLLED_SIZE, _MANY = 16, 1024
_WORTH_A_THREAD = 1 << 17  # entries


def on_each(loop: Callable[..., None], *stacks: np.ndarray, **sizes: int) -> None:
    """Many small matrices are worth code that is unrolled for their size."""
    count, size = stacks[0].shape[:2]
    parts = min(count, 32, 1 + stacks[0].size // _WORTH_A_THREAD)
    specialise = bool(sizes) and size <= _UNROLLED_SIZE and count >= _MANY
    run_indexed(loop, count, parts, stacks, sizes, specialise=specialise)


def tiles_in(size: int) -> int:
    return -(-size // _TILE)


def lower_half(
    s: Any, a: Any, allowed: Any, out: Any, faults: Any, *, size: int, tiles: int
) -> None:
    """Write the lower triangle of the symmetric part, and count the entries that are far from it.

    A gap may be the product of two entries of ``allowed``, which comes in as their common factor.
    """
    for i in range(size):
        allowed[s, i] *= sqrt(abs(a[s, i, i]))
    found = 0
    for top in range(tiles):  # so that reading down a column hits the cache
        for left in range(top + 1):
            for i in range(top * _TILE, min(top * _TILE + _TILE, size)):
                for j in range(left * _TILE, min(left * _TILE + _TILE, i + 1)):
                    gap = a[s, j, i] - a[s, i, j]
                    found += where(abs(gap) <= allowed[s, i] * allowed[s, j], 0, 1)
                    out[s, j, i] = 0
                    out[s, i, j] = a[s, i, j] + 0.5 * gap
    faults[s] = found


def cholesky(s: Any, a: Any, *, size: int) -> None:
    """Factorise lower triangles in place. A failure leaves 0 or NaN on the diagonal."""
    for j in range(size):
        pivot = a[s, j, j]
        for k in range(j):
            pivot -= a[s, j, k] * a[s, j, k]
        a[s, j, j] = pivot = sqrt(pivot)
        for i in range(j + 1, size):
            total = a[s, i, j]
            for k in range(j):
                total -= a[s, i, k] * a[s, j, k]
            a[s, i, j] = total / pivot


def solve(s: Any, lower: Any, rows: Any, *, size: int) -> None:
    for k in range(rows.shape[1]):
        for i in range(size):
            total = rows[s, k, i]
            for j in range(i):
                total -= lower[s, i, j] * rows[s, k, j]
            rows[s, k, i] = total / lower[s, i, i]


def solve_transposed(s: Any, lower: Any, rows: Any, *, size: int) -> None:
    for k in range(rows.shape[1]):
        for i in range(size - 1, -1, -1):
            rows[s, k, i] = known = rows[s, k, i] / lower[s, i, i]
            for j in range(i):
                rows[s, k, j] -= lower[s, i, j] * known


def inverse(s: Any, lower: Any, out: Any, *, size: int) -> None:
    """Write the inverse of ``lower lower'``, by way of the triangle's own."""
    for i in range(size):
        out[s, i, i] = 1 / lower[s, i, i]
        for j in range(i):
            total = lower[s, i, j] * out[s, j, j]
            for k in range(j + 1, i):
                total += lower[s, i, k] * out[s, k, j]
            out[s, i, j] = -total * out[s, i, i]
    for i in range(size):
        for j in range(i + 1):
            total = out[s, i, i] * out[s, i, j]
            for k in range(i + 1, size):
                total += out[s, k, i] * out[s, k, j]
            out[s, i, j] = total
            out[s, j, i] = total


def log_diagonal(s: Any, lower: Any, out: Any, *, size: int) -> None:
    """Sum the diagonal's logarithms, or give NaN unless it is positive and the triangle finite."""
    product = 1.0
    faults = 0
    extremes = where(size > _UNROLLED_SIZE, 1, 0)
    for i in range(size):
        for j in range(i):
            faults += where(abs(lower[s, i, j]) < INF, 0, 1)
        product *= lower[s, i, i]  # far cheaper than a logarithm for each entry
        extremes += where((lower[s, i, i] > 1e-18) & (lower[s, i, i] < 1e18), 0, 1)
    total = where(extremes > 0, 0.0, log(product))
    if extremes > 0:
        for i in range(size):
            faults += where((lower[s, i, i] > 0) & (lower[s, i, i] < INF), 0, 1)
            total += log(lower[s, i, i])
    out[s] = where(faults > 0, NAN, total)


def count_outside(s: Any, entries: Any, low: Any, high: Any, out: Any) -> None:
    """Count the entries of a row that are not between their column's bounds."""
    faults = 0
    for i in range(entries.shape[1]):
        faults += where((entries[s, i] >= low[i]) & (entries[s, i] <= high[i]), 0, 1)
    out[s] = faults


def triangle_gradient(
    s: Any, lower: Any, left: Any, right: Any, weight: Any, out: Any, *, size: int
) -> None:
    """Write ``tril(left' right) - weight / diag(lower)``, for at least one row of each."""
    for i in range(size):
        for j in range(size):
            out[s, i, j] = where(j <= i, left[s, 0, i] * right[s, 0, j], 0)
    for k in range(1, left.shape[1]):
        for i in range(size):
            for j in range(i + 1):
                out[s, i, j] += left[s, k, i] * right[s, k, j]
    for i in range(size):
        out[s, i, i] -= weight[s] / lower[s, i, i]
