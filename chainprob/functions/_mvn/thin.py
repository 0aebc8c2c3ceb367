"""The low-rank normal's common case on the CPU: one long, thin factor that needs no pivots.

BLAS is slow at products so thin, and would pass over all the points once for each step. In these
indexed loops four points at a time go through every step while they are in the cache. Tables are M
by N, so that each inner loop runs along N, and are padded with zeros to a multiple of four rows.
"""

from __future__ import annotations

from math import sqrt
from typing import Any

import numpy as np

from chainprob.functions._linalg._fold import packed
from chainprob.functions._mvn.woodbury import MAX_LEVERAGE, MAX_RATIO
from chainprob.kernels import buffers, run_indexed

_COLUMNS = 512  # four rows of this many stay in the first cache
_WORTH_A_THREAD = 1 << 18  # multiply-adds


def zero_of(array: np.ndarray) -> Any:
    """Starts a sum in the array's own type."""
    return array.dtype.type(0)


def _factorise(
    s: int, factor: Any, scale: Any, exact: Any, gain: Any, negated: Any, sums: Any, lower: Any
) -> None:
    """Write the gain, in float64 as ``exact``, and the capacitance's factor.

    ``sums`` gets each coordinate's ratio of signal to noise, and its leverage.
    """
    size = factor.shape[0]
    rank = factor.shape[1]
    for j in range(size):
        for m in range(rank):
            negated[m, j] = -factor[j, m]
    for m in range(rank):
        for j in range(size):
            exact[m, j] = -negated[m, j] * scale[j]
            sums[0, j] += exact[m, j] * exact[m, j]
        for n in range(m + 1):
            rest = sum(exact[m, j] * exact[n, j] for j in range(size))
            rest -= sum(lower[m, k] * lower[n, k] for k in range(n))
            lower[m, n] = rest / lower[n, n] if n < m else sqrt(rest + 1)
    for m in range(rank):  # forward substitution
        for k in range(m):
            for j in range(size):
                exact[m, j] -= lower[m, k] * exact[k, j]
        reciprocal = 1.0 / lower[m, m]
        for j in range(size):
            exact[m, j] *= reciprocal
            sums[1, j] += exact[m, j] * exact[m, j]
    for m in range(rank - 1, -1, -1):  # and back
        for k in range(m + 1, rank):
            for j in range(size):
                exact[m, j] -= lower[k, m] * exact[k, j]
        reciprocal = 1.0 / lower[m, m]
        for j in range(size):
            exact[m, j] *= reciprocal
    for m in range(rank):
        for j in range(size):
            exact[m, j] *= scale[j]
            gain[m, j] = exact[m, j]


def _explain(
    s: int,
    x: Any,
    loc: Any,
    gain: Any,
    negated: Any,
    scale: Any,
    rest: Any,
    latent: Any,
    distance: Any,
    *,
    pairs: int,
    fours: int,
) -> None:
    """Take four points. The last point stands in for any that are missing."""
    size = x.shape[1]
    w = 4 * s
    for v in range(w, w + 4):
        source = min(v, x.shape[0] - 1)
        for j in range(size):
            rest[v, j] = x[source, j] - loc[j]
    for pair in range(pairs):  # eight products to six loads
        m = 2 * pair
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zero_of(rest)
        for j in range(size):
            a0 += rest[w, j] * gain[m, j]
            a1 += rest[w + 1, j] * gain[m, j]
            a2 += rest[w + 2, j] * gain[m, j]
            a3 += rest[w + 3, j] * gain[m, j]
            b0 += rest[w, j] * gain[m + 1, j]
            b1 += rest[w + 1, j] * gain[m + 1, j]
            b2 += rest[w + 2, j] * gain[m + 1, j]
            b3 += rest[w + 3, j] * gain[m + 1, j]
        latent[w, m] = a0
        latent[w + 1, m] = a1
        latent[w + 2, m] = a2
        latent[w + 3, m] = a3
        latent[w, m + 1] = b0
        latent[w + 1, m + 1] = b1
        latent[w + 2, m + 1] = b2
        latent[w + 3, m + 1] = b3
    for four in range(fours):
        m = 4 * four
        for half in range(2):
            for j in range(size):
                for i in range(2):
                    v = w + 2 * half + i
                    part = rest[v, j]
                    for k in range(4):
                        part += latent[v, m + k] * negated[m + k, j]
                    rest[v, j] = part
    for v in range(w, w + 4):
        noise = sum((rest[v, j] * scale[j]) * (rest[v, j] * scale[j]) for j in range(size))
        distance[v] = noise + sum(latent[v, m] * latent[v, m] for m in range(2 * pairs))


def _sum_gradients(
    s: int,
    rest: Any,
    precision: Any,
    weights: Any,
    exact: Any,
    total: Any,
    solutions: Any,
    upper: Any,
    lower: Any,
    squares: Any,
    by_factor: Any,
    by_loc: Any,
    *,
    pairs: int,
    fours: int,
) -> None:
    """Sum one block of columns over the points. Each latent has a row of weights, then ``loc``.

    The sums are in two halves, because the compiler can tell two arrays apart but not two rows.
    """
    rank = by_factor.shape[1]
    left = s * upper.shape[2]
    width = min(upper.shape[2], rest.shape[1] - left)
    for four in range(fours):
        w = 4 * four
        for i in range(4):
            source = min(w + i, rest.shape[0] - 1)
            counts = weights[rank, w + i] != 0  # not so for a missing point
            for j in range(width):
                solutions[s, i, j] = rest[source, left + j] * precision[left + j] if counts else 0
        for j in range(width):
            part = zero_of(rest)
            for i in range(4):
                part += weights[rank, w + i] * solutions[s, i, j] * solutions[s, i, j]
            squares[left + j] += part
        for m in range(pairs):
            for j in range(width):
                first = upper[s, m, j]
                second = lower[s, m, j]
                for i in range(4):
                    first += weights[m, w + i] * solutions[s, i, j]
                    second += weights[pairs + m, w + i] * solutions[s, i, j]
                upper[s, m, j] = first
                lower[s, m, j] = second
    for j in range(width):
        by_loc[left + j] = lower[s, rank - pairs, j]
        for m in range(pairs):
            by_factor[left + j, m] = upper[s, m, j] - total[0] * exact[m, left + j]
        for m in range(pairs, rank):
            by_factor[left + j, m] = lower[s, m - pairs, j] - total[0] * exact[m, left + j]


def _groups(count: int, size: int) -> int:
    return -(-count // size)


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = buffers.aligned(shape, dtype)
    array.fill(0)
    return array


class ThinWoodbury:
    """What ``LowRankMVNLogProb`` needs of a ``Woodbury``, and its passes over the points."""

    pivots = None

    def __init__(self, factor: np.ndarray, diagonal: np.ndarray) -> None:
        size, rank = factor.shape
        self._rank = rank
        self.scale = 1 / np.sqrt(diagonal[None], dtype=np.float64)
        self._exact = buffers.empty((rank, size), self.scale.dtype)
        self._tables = list(_zeros((2, 4 * _groups(rank, 4), size), factor.dtype))
        sums, lower = np.zeros((2, size)), np.empty((rank, rank))
        arrays = packed(factor), self.scale[0], self._exact, *self._tables, sums, lower
        run_indexed(_factorise, 1, 1, arrays, {})
        self.gain, self._roots, self._leverage = self._exact.T[None], lower.diagonal(), sums[1]
        ratio, leverage = sums.max(axis=1)
        self.is_accurate = ratio < MAX_RATIO and leverage < MAX_LEVERAGE

    def logdet(self) -> np.ndarray:
        return 2 * (np.log(self._roots).sum() - np.log(self.scale).sum(axis=1))

    def precision_diagonal(self) -> np.ndarray:
        return self.scale * self.scale * (1 - self._leverage)

    def _run(self, function: Any, count: int, arrays: tuple[Any, ...], **sizes: int) -> None:
        shares = 1 + arrays[0].size * self._rank // _WORTH_A_THREAD
        run_indexed(function, count, min(count, 32, shares), arrays, sizes, is_long=shares > 1000)

    def explain(self, x: np.ndarray, loc: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row of ``x``: what its latent mean leaves, that mean, and its distance."""
        (count, size), dtype, rank = x.shape, x.dtype, self._rank
        blocks, fours = _groups(count, 4), _groups(rank, 4)
        rest, distance = buffers.empty((4 * blocks, size), dtype), np.empty(4 * blocks)
        latent = np.zeros((4 * blocks, 4 * fours), dtype)
        given = packed(x), packed(loc), *self._tables, self.scale[0].astype(dtype)
        results = rest, latent, distance
        self._run(_explain, blocks, given + results, pairs=_groups(rank, 2), fours=fours)
        self._tables = []
        return rest[:count], latent[:count, :rank], distance[:count]

    def sum_gradients(self, rest: Any, latent: Any, precision: Any, weight: Any) -> tuple[Any, ...]:
        """The gradients by ``loc`` and the factor, and the weighted squares of the solutions."""
        (count, size), dtype, rank = rest.shape, rest.dtype, self._rank
        blocks, pairs, fours = _groups(size, _COLUMNS), _groups(rank + 1, 2), _groups(count, 4)
        weights = np.zeros((2 * pairs, 4 * fours), dtype)
        weights[:rank, :count], weights[rank, :count] = (latent * weight).T, weight[:, 0]
        given = rest, precision, weights, self._exact, weight.sum(axis=0, dtype=np.float64)
        work = tuple(_zeros((blocks, height, _COLUMNS), dtype) for height in (4, pairs, pairs))
        results = np.zeros(size), np.empty((size, rank), dtype), np.empty(size, dtype)
        self._run(_sum_gradients, blocks, given + work + results, pairs=pairs, fours=fours)
        return results[::-1]
