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
from chainprob.kernels._loops import helper, loop, shared_loop

_COLUMNS = 512  # four rows of this many stay in the first cache
_WORTH_A_THREAD = 1 << 20  # multiply-adds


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
    for m in range(0, len(table), 2):
        n = min(m + 1, len(table) - 1)
        t, u = table[m], table[n]
        at = bt = ct = dt = au = bu = cu = du = out.dtype.type(0)
        for j in range(len(t)):
            at, bt, ct, dt = at + a[j] * t[j], bt + b[j] * t[j], ct + c[j] * t[j], dt + d[j] * t[j]
            au, bu, cu, du = au + a[j] * u[j], bu + b[j] * u[j], cu + c[j] * u[j], du + d[j] * u[j]
        for i in range(min(4, stop - first)):
            out[first + i, m] = (at, bt, ct, dt)[i]
            out[first + i, n] = (au, bu, cu, du)[i]


@helper
def _four_numbers(weights: Any, first: int, stop: int) -> Any:
    """Four weights from ``first``, with 0 for any that are missing."""
    zero = weights.dtype.type(0)
    return (
        weights[first],
        weights[first + 1] if first + 1 < stop else zero,
        weights[first + 2] if first + 2 < stop else zero,
        weights[first + 3] if first + 3 < stop else zero,
    )


@helper
def _add_combination(out: Any, weights: Any, rows: Any, count: int) -> None:
    """``out += weights[:count] @ rows[:count]``."""
    for m in range(0, count, 4):
        a, b, c, d = _four(rows, m, count)
        p, q, r, s = _four_numbers(weights, m, count)
        for j in range(len(out)):
            out[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]


@helper
def _add_product(out: Any, weights: Any, rows: Any, count: int) -> None:
    """``out += weights[:, :count] @ rows[:count]``. Taking rows in pairs halves the loads."""
    for i in range(0, len(out) - 1, 2):
        upper, lower = out[i], out[i + 1]
        for m in range(0, count, 4):
            a, b, c, d = _four(rows, m, count)
            p, q, r, s = _four_numbers(weights[i], m, count)
            t, u, v, w = _four_numbers(weights[i + 1], m, count)
            for j in range(len(upper)):
                aj, bj, cj, dj = a[j], b[j], c[j], d[j]
                upper[j] += p * aj + q * bj + r * cj + s * dj
                lower[j] += t * aj + u * bj + v * cj + w * dj
    if len(out) % 2:
        _add_combination(out[-1], weights[-1], rows, count)


@loop
def _factorise(
    factor: Any, scale: Any, scaled: Any, gain: Any, negated: Any, sums: Any, small: Any
) -> None:
    """Write the tables, and in ``small`` the capacitance's factor above a spare row.

    ``scaled`` ends as the gain in float64. ``sums`` gets each coordinate's ratio of signal to
    noise, and its leverage.
    """
    rank = len(gain)
    lower, weights, ratio, leverage = small[:rank], small[rank], sums[0], sums[1]
    for m in range(rank):
        row, source = scaled[m], negated[m]
        for j in range(len(row)):
            source[j] = -factor[j, m]
        for j in range(len(row)):
            row[j] = -source[j] * scale[j]
            ratio[j] += row[j] * row[j]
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
    for m in range(rank):
        for j in range(len(scale)):
            scaled[m, j] *= scale[j]


@shared_loop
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
    """Take some blocks of four points."""
    for first in range(4 * start, 4 * stop, 4):
        last = min(first + 4, len(x))
        for w in range(first, last):
            row, point = unexplained[w], x[w]
            for j in range(len(row)):
                row[j] = point[j] - loc[j]
        _dots(unexplained, first, last, gain, latent)
        _add_product(unexplained[first:last], latent[first:last], negated_factor, len(gain))
        for w in range(first, last):
            row, total = unexplained[w], 0.0
            for j in range(len(row)):
                total += (row[j] * scale[j]) ** 2
            for m in range(len(gain)):
                total += latent[w, m] ** 2
            distance[w] = total


@shared_loop
def _pool(
    start: int,
    stop: int,
    unexplained: Any,
    precision: Any,
    weights: Any,
    gain: Any,
    total: float,
    work: Any,
    squares: Any,
    by_factor: Any,
    by_loc: Any,
) -> None:
    """Sum over the points, for some blocks of columns. Each block has rows of ``work``, all 0."""
    (count, size), rank = unexplained.shape, len(gain)
    for block in range(start, stop):
        left = block * _COLUMNS
        right = min(left + _COLUMNS, size)
        solutions, sums = work[block, :4], work[block, 4:]
        factors, square = precision[left:right], squares[left:right]
        for first in range(0, count, 4):
            height = min(4, count - first)
            for i in range(height):
                row, solution = unexplained[first + i, left:right], solutions[i]
                for j in range(len(row)):
                    solution[j] = row[j] * factors[j]
            a, b, c, d = _four(solutions, 0, height)
            p, q, r, s = _four_numbers(weights[rank], first, count)
            for j in range(len(square)):
                square[j] += p * a[j] * a[j] + q * b[j] * b[j] + r * c[j] * c[j] + s * d[j] * d[j]
            _add_product(sums, weights[:, first:], solutions, height)
        for j in range(left, right):
            by_loc[j] = sums[rank, j - left]
            for m in range(rank):
                by_factor[j, m] = sums[m, j - left] - total * gain[m, j]


class ThinWoodbury:
    """What ``LowRankMVNLogProb`` needs of a ``Woodbury``, and its passes over the points."""

    pivots = None

    def __init__(self, factor: np.ndarray, diagonal: np.ndarray) -> None:
        size, rank = factor.shape
        self.scale = 1 / np.sqrt(diagonal[None], dtype=np.float64)
        self._gain, *self._tables = (
            _buffers.aligned((rank, size), x.dtype) for x in (self.scale, factor, factor)
        )
        sums, small = np.zeros((2, size)), np.empty((rank + 1, rank))
        _factorise(packed(factor), self.scale[0], self._gain, *self._tables, sums, small)
        self.gain, self._roots, self._leverage = self._gain.T[None], small.diagonal(), sums[1]
        ratio, leverage = sums.max(axis=1)
        self.is_accurate = ratio < MAX_RATIO and leverage < MAX_LEVERAGE

    def logdet(self) -> np.ndarray:
        return 2 * (np.log(self._roots).sum() - np.log(self.scale).sum(axis=1))

    def precision_diagonal(self) -> np.ndarray:
        return self.scale * self.scale * (1 - self._leverage)

    def _parts(self, blocks: int, points: np.ndarray) -> int:
        worth = 1 + points.size * len(self._gain) // _WORTH_A_THREAD
        return min(blocks, worth, 2 * _threads.thread_count())

    def explain(self, x: np.ndarray, loc: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row of ``x``: what its latent mean leaves, that mean, and its distance."""
        count, dtype = len(x), x.dtype
        given = packed(x), packed(loc), *self._tables, self.scale[0].astype(dtype)
        latent = np.empty((count, len(self._gain)), dtype)
        results = _buffers.empty(x.shape, dtype), latent, np.empty(count)
        blocks = -(-count // 4)
        _explain(blocks, self._parts(blocks, x), *given, *results)
        self._tables = []
        return results

    def pool(self, unexplained: Any, latent: Any, precision: Any, weight: Any) -> tuple[Any, ...]:
        """The gradients by ``loc`` and the factor, and the weighted squares of the solutions."""
        (rank, size), dtype = self._gain.shape, unexplained.dtype
        blocks, total = -(-size // _COLUMNS), float(weight.sum(dtype=np.float64))
        weights = packed(np.concatenate([latent * weight, weight], axis=1).T)
        work = _buffers.aligned((blocks, 4 + rank + 1, _COLUMNS), dtype)
        work[...] = 0
        by_loc, by_factor = np.empty(size, dtype), np.empty((size, rank), dtype)
        squares = np.zeros(size)
        arrays = (
            unexplained,
            precision,
            weights,
            self._gain,
            total,
            work,
            squares,
            by_factor,
            by_loc,
        )
        _pool(blocks, self._parts(blocks, unexplained), *arrays)
        return by_loc, by_factor, squares
