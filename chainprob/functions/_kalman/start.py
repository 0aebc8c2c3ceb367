"""Divides the first state between the filter and the regression."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from chainprob._arrays import broadcast, surely
from chainprob.kernels.recursions import INF, grid, rarely, recursion, rows_of, sqrt, table, where

# Up to this ratio of variances the filter takes a whole column, and loses at most four digits.
_WIDE = 1e4


@recursion
def _shares(
    s: Any,
    rows: Any,
    root: Any,
    A: Any,
    root_Q: Any,
    C: Any,
    root_R: Any,
    diffuse: Any,
    share: Any,
    moved: Any,
    effect: Any,
    reach: Any,
) -> None:
    """Compare what each column of the two roots does to the outputs in the first steps.

    So the result does not depend on the units of any state or output.
    """
    n = root.shape[1]
    q = root.shape[2]
    m = C.shape[2]
    width = moved.shape[3]
    for t in range(C.shape[1]):
        for i, j in grid(m, n):
            size = C[rows[s, 3], t, i, j] * C[rows[s, 3], t, i, j]
            reach[s, i, j] = where(size > reach[s, i, j], size, reach[s, i, j])
    for i, j in grid(n, q):
        moved[s, 0, i, j] = root[rows[s, 0], i, j]
    if root_Q.shape[1] > 0:
        for i, j in grid(n, width - q):
            moved[s, 0, i, q + j] = root_Q[rows[s, 2], 0, i, j]
    hidden = 0.0
    for t in range(n + A.shape[1]):
        # A lag may take n steps to come to light, and longer under a transition that varies.
        if rarely((t < min(n, 8)) | (hidden > 0)):
            hidden = 0.0
            for j in range(width):
                before = sum(effect[s, i, j] for i in range(m))
                hidden += where(((j < q) | (t + 1 < n)) & (before == 0), 1.0, 0.0)
                for i in range(m):
                    size = sum(
                        reach[s, i, h] * moved[s, 0, h, j] * moved[s, 0, h, j] for h in range(n)
                    )
                    grows = (size > effect[s, i, j]) & ((t < n) | (before == 0))
                    effect[s, i, j] = where(grows, size, effect[s, i, j])
            if A.shape[1] > 0:
                ta = min(t, A.shape[1] - 1)
                for i, j in grid(n, width):
                    moved[s, 1, i, j] = 0.0
                for i, h in grid(n, n):
                    if rarely(A[rows[s, 1], ta, i, h] != 0):
                        for j in range(width):
                            moved[s, 1, i, j] += A[rows[s, 1], ta, i, h] * moved[s, 0, h, j]
                for i, j in grid(n, width):
                    moved[s, 0, i, j] = moved[s, 1, i, j]
    r = rows[s, 4]
    for i in range(m):
        noise = INF
        for t in range(root_R.shape[1]):
            own = sum(root_R[r, t, i, h] * root_R[r, t, i, h] for h in range(root_R.shape[3]))
            noise = where(own < noise, own, noise)
        noise += sum(effect[s, i, j] for j in range(q, width))
        for j in range(q):
            ratio = effect[s, i, j] / noise
            share[s, j] = where((ratio > share[s, j]) & (ratio < INF), ratio, share[s, j])
    for j in range(q):
        is_split = share[s, j] > where(diffuse[j] > 0, 0.0, _WIDE)
        share[s, j] = where(is_split, 1.0 / sqrt(share[s, j]), 1.0)


class Split(NamedTuple):
    """Multipliers of the columns of the first state's root, each of shape (..., columns)."""

    kept: Any
    """For the filter."""
    fitted: Any
    """For the regression."""
    prior: Any
    """The precision of each coefficient, 0 or 1."""


def split_start(xp: Any, root: Any, timed: tuple[Any, ...], diffuse: int) -> Split | None:
    """None if the filter can take it all. ``timed`` has A, root_Q, C and root_R."""
    shapes = [root.shape[:-2], *(x.shape[:-3] for x in timed)]
    batch, (n, q), m = broadcast(tuple(shapes)), root.shape[-2:], timed[2].shape[-2]
    count, width = math.prod(batch), q + timed[1].shape[-1]
    is_flat, kept = (xp.arange(q) < diffuse).astype(np.float64), xp.zeros((count, q))
    given = rows_of(xp, batch, *shapes), table(root, 2), *(table(x, 3) for x in timed), is_flat
    scratch = xp.zeros((count, 2, n, width)), xp.zeros((count, m, width)), xp.zeros((count, m, n))
    _shares(count, 8 * n * n * width, *given, kept, *scratch)
    if not diffuse and surely(kept == 1):
        return None
    kept = kept.reshape(*batch, q)
    # Noise that is added to a flat coefficient leaves it flat.
    return Split(kept, xp.where(is_flat > 0, 1.0, xp.sqrt(1 - kept * kept)), 1 - is_flat)
