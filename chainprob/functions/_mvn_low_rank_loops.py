"""The low-rank normal's common case on the CPU: one long, thin factor that needs no pivots.

BLAS is slow at products so thin, and would pass over all the points once for each step. Here four
points at a time go through every step while they are in the cache. Tables are M by N, so that each
inner loop runs along N. This imports Numba, so import it only on first need.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from chainprob.functions._linalg._fold import packed
from chainprob.functions._mvn_woodbury import MAX_LEVERAGE, MAX_RATIO
from chainprob.kernels import _buffers, _threads
from chainprob.kernels._loops import helper, loop

_COLUMNS = 512  # four rows of this many stay in the first cache
_WORTH_A_THREAD = 1 << 20  # multiply-adds
_MAX_PARTS = 16


@helper
def _four(rows: Any, first: int, stop: int) -> Any:
    """Four rows from ``first``. The one before ``stop`` stands in for any that are missing."""
    last = stop - 1
    return (
        rows[first],
        rows[min(first + 1, last)],
        rows[min(first + 2, last)],
        rows[min(first + 3, last)],
    )


@helper
def _dots(rows: Any, first: int, stop: int, table: Any, out: Any) -> None:
    """``out[first : first + 4] = rows[first : first + 4] @ table.T``."""
    a, b, c, d = _four(rows, first, stop)
    for m in range(len(table)):
        t = table[m]
        p = q = r = s = out.dtype.type(0)
        for j in range(len(t)):
            p += a[j] * t[j]
            q += b[j] * t[j]
            r += c[j] * t[j]
            s += d[j] * t[j]
        for i in range(min(4, stop - first)):
            out[first + i, m] = (p, q, r, s)[i]


@helper
def _add_combination(out: Any, weights: Any, rows: Any, count: int) -> None:
    """``out += weights[:count] @ rows[:count]``."""
    zero = out.dtype.type(0)
    for m in range(0, count, 4):
        a, b, c, d = _four(rows, m, count)
        p = weights[m]
        q = weights[m + 1] if m + 1 < count else zero
        r = weights[m + 2] if m + 2 < count else zero
        s = weights[m + 3] if m + 3 < count else zero
        for j in range(len(out)):
            out[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]


@loop
def _factorise(factor: Any, scale: Any, scaled: Any, gain: Any, leverage: Any, small: Any) -> None:
    """Write the gain, the leverages, and the capacitance's factor. ``small`` has a spare row."""
    rank = len(gain)
    lower, weights = small[:rank], small[rank]
    for m in range(rank):
        for j in range(len(scale)):
            scaled[m, j] = factor[j, m] * scale[j]
    for m in range(0, rank, 4):
        _dots(scaled, m, rank, scaled, lower)
    for i in range(rank):
        lower[i, i] += 1
        for j in range(i + 1):
            total = lower[i, j]
            for k in range(j):
                total -= lower[i, k] * lower[j, k]
            lower[i, j] = total / lower[j, j] if j < i else math.sqrt(total)
    for i in range(rank):  # forward substitution, in place
        for k in range(i):
            weights[k] = -lower[i, k]
        row, reciprocal = scaled[i], 1 / lower[i, i]
        _add_combination(row, weights, scaled, i)
        for j in range(len(row)):
            row[j] *= reciprocal
            leverage[j] += row[j] * row[j]
    for i in range(rank - 1, -1, -1):  # and back
        for k in range(i + 1, rank):
            weights[k - i - 1] = -lower[k, i]
        row, reciprocal = scaled[i], 1 / lower[i, i]
        _add_combination(row, weights, scaled[i + 1 :], rank - i - 1)
        for j in range(len(row)):
            row[j] *= reciprocal
            gain[i, j] = row[j] * scale[j]


@loop
def _explain(
    start: int,
    stop: int,
    x: Any,
    loc: Any,
    gain: Any,
    negated_factor: Any,
    scale: Any,
    unexplained: Any,
    latent: Any,
    distance: Any,
) -> None:
    for first in range(start, stop, 4):
        block = range(first, min(first + 4, stop))
        for w in block:
            row, point = unexplained[w], x[w]
            for j in range(len(row)):
                row[j] = point[j] - loc[j]
        _dots(unexplained, first, stop, gain, latent)
        for w in block:
            row, total = unexplained[w], 0.0
            _add_combination(row, latent[w], negated_factor, len(gain))
            for j in range(len(row)):
                total += (row[j] * scale[j]) ** 2
            for m in range(len(gain)):
                total += latent[w, m] ** 2
            distance[w] = total


@loop
def _pool(
    start: int,
    stop: int,
    unexplained: Any,
    precision: Any,
    weights: Any,
    work: Any,
    sums: Any,
    squares: Any,
) -> None:
    """Each of ``sums``, ``squares`` and ``work`` has a first axis for the blocks of columns."""
    count, size = unexplained.shape
    for block in range(start, stop):
        left = block * _COLUMNS
        right = min(left + _COLUMNS, size)
        solutions, factors, square = work[block], precision[left:right], squares[block]
        for first in range(0, count, 4):
            height = min(4, count - first)
            for i in range(height):
                row, solution = unexplained[first + i, left:right], solutions[i]
                weight = weights[-1, first + i]
                for j in range(len(row)):
                    solution[j] = value = row[j] * factors[j]
                    square[j] += weight * value * value
            for m in range(len(weights)):
                _add_combination(
                    sums[block, m, : right - left], weights[m, first:], solutions, height
                )


class ThinWoodbury:
    """What ``LowRankMVNLogProb`` needs of a ``Woodbury``, and its passes over the points."""

    pivots = None

    def __init__(self, factor: np.ndarray, diagonal: np.ndarray) -> None:
        self._factor, (size, rank) = factor, factor.shape
        self.scale = 1 / np.sqrt(diagonal[None], dtype=np.float64)
        scaled, self._gain = (_buffers.empty((rank, size), self.scale.dtype) for _ in range(2))
        self._leverage, small = np.zeros(size), np.empty((rank + 1, rank))
        _factorise(packed(factor), self.scale[0], scaled, self._gain, self._leverage, small)
        self.gain, self._roots = self._gain.T[None], small.diagonal()
        ratio = np.einsum("ij,ij->i", factor, factor) / diagonal
        self.is_accurate = ratio.max() < MAX_RATIO and self._leverage.max() < MAX_LEVERAGE

    def logdet(self) -> np.ndarray:
        return 2 * (np.log(self._roots).sum() - np.log(self.scale).sum(axis=1))

    def precision_diagonal(self) -> np.ndarray:
        return self.scale * self.scale * (1 - self._leverage)

    def _parts(self, points: np.ndarray, limit: int) -> int:
        return min(limit, _MAX_PARTS, 1 + points.size * len(self._gain) // _WORTH_A_THREAD)

    def explain(self, x: np.ndarray, loc: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row of ``x``: what its latent mean leaves, that mean, and its distance."""
        count, dtype = len(x), x.dtype
        tables = self._gain.astype(dtype, copy=False), np.negative(self._factor.T, order="C")
        given = packed(x), packed(loc), *tables, self.scale[0].astype(dtype)
        results = (
            _buffers.empty(x.shape, dtype),
            np.empty((count, len(self._gain)), dtype),
            np.empty(count),
        )
        blocks = -(-count // 4)
        _threads.in_parts(
            lambda start, stop: _explain(4 * start, min(4 * stop, count), *given, *results),
            blocks,
            self._parts(x, blocks),
        )
        return results

    def pool(self, unexplained: np.ndarray, precision: np.ndarray, weights: np.ndarray) -> Any:
        """``weights @ s`` and ``weights[-1] @ s**2``, for ``s = unexplained * precision``."""
        size, dtype = len(precision), unexplained.dtype
        blocks = -(-size // _COLUMNS)
        sums, squares = (
            np.zeros((blocks, len(weights), _COLUMNS), dtype),
            np.zeros((blocks, _COLUMNS)),
        )
        arrays = (
            unexplained,
            precision,
            packed(weights),
            np.empty((blocks, 4, _COLUMNS), dtype),
            sums,
            squares,
        )
        _threads.in_parts(
            lambda start, stop: _pool(start, stop, *arrays),
            blocks,
            self._parts(unexplained, blocks),
        )
        return sums.swapaxes(0, 1).reshape(len(weights), -1)[:, :size], squares.ravel()[:size]
