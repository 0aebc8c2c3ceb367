"""The Kalman filter and its gradient, for ``n`` states and ``m`` outputs.

Covariances do not depend on the data, so they have recursions of their own, which run once for all
the sequences that share their parameters and their mask. ``rows[s]`` gives the row in each input
table, and a parameter's time axis may have one entry for all steps.

With the predicted covariance P and S = C P C' + R, each step has a ``whitener`` W (the inverse of
the Cholesky factor of S) and a ``gain`` K = P C' W' W, which is stored transposed. A missing entry
has a row and a column of zeros in W, which makes every other formula skip it. From 8 states,
products with A pass over its zeros, which are most of a seasonal or an autoregression.
"""

from typing import Any

from chainprob.kernels.recursions import INF, grid, log, rarely, recursion, sqrt, where

LOG_SQRT_2PI = 0.9189385332046727
# A variance this far below the terms that it was computed from may be their rounding error.
NEGLIGIBLE = 1e-13
# A mean that dies away is cut off here, before it becomes a slow subnormal number.
_VANISHED = 1e-200


@recursion
def covariances(
    s: Any,
    rows: Any,
    first: Any,
    A: Any,
    Q: Any,
    C: Any,
    R: Any,
    seen: Any,
    ahead: Any,
    filtered: Any,
    whitener: Any,
    gain: Any,
    normaliser: Any,
    u: Any,
    v: Any,
    *,
    n: int,
    m: int,
) -> None:
    """The predicted and filtered covariances, and the part of the likelihood that they decide."""
    a = rows[s, 1]
    c = rows[s, 3]
    steps = ahead.shape[1]
    for i, j in grid(n, n):
        ahead[s, 0, i, j] = first[rows[s, 0], i, j]
    for t in range(steps):
        tc = min(t, C.shape[1] - 1)
        tr = min(t, R.shape[1] - 1)
        ts = min(t, seen.shape[1] - 1)
        for i, j in grid(m, n):
            u[s, i, j] = sum(C[c, tc, i, h] * ahead[s, t, j, h] for h in range(n))
        for i in range(m):
            counts = seen[rows[s, 5], ts, min(i, seen.shape[2] - 1)] > 0
            # Row i of the Cholesky factor goes to v, and then row i of its inverse follows.
            for j in range(i + 1):
                whole = R[rows[s, 4], tr, i, j] + sum(u[s, i, h] * C[c, tc, j, h] for h in range(n))
                rest = whole - sum(v[s, i, h] * v[s, j, h] for h in range(j))
                if j < i:
                    v[s, i, j] = where(counts, rest * whitener[s, t, j, j], 0.0)
                if j == i:
                    root = sqrt(where(rest > NEGLIGIBLE * whole, rest, -1.0))
                    whitener[s, t, i, i] = where(counts, 1.0 / root, 0.0)
                    normaliser[s] -= where(counts, log(root) + LOG_SQRT_2PI, 0.0)
            for j in range(i):
                rest = sum(v[s, i, h] * whitener[s, t, h, j] for h in range(j, i))
                whitener[s, t, i, j] = -rest * whitener[s, t, i, i]
        for i, j in grid(m, n):
            v[s, i, j] = sum(whitener[s, t, i, h] * u[s, h, j] for h in range(m))
        for i, j in grid(m, n):
            gain[s, t, i, j] = sum(whitener[s, t, h, i] * v[s, h, j] for h in range(m))
        # Joseph's form, X - (X C' - K R) K' for X = P - K C P. X alone would cancel.
        for i in range(n):
            for j in range(n):
                filtered[s, t, i, j] = ahead[s, t, i, j]
            for h, j in grid(m, n):
                filtered[s, t, i, j] -= gain[s, t, h, i] * u[s, h, j]
            for h in range(m):
                rest = sum(filtered[s, t, i, j] * C[c, tc, h, j] for j in range(n))
                v[s, 0, h] = rest - sum(
                    gain[s, t, j, i] * R[rows[s, 4], tr, h, j] for j in range(m)
                )
            for h, j in grid(m, n):
                filtered[s, t, i, j] -= v[s, 0, h] * gain[s, t, h, j]
        for i in range(n):
            for j in range(i):
                rest = 0.5 * (filtered[s, t, i, j] + filtered[s, t, j, i])
                filtered[s, t, i, j] = rest
                filtered[s, t, j, i] = rest
        if t + 1 < steps:
            ta = min(t, A.shape[1] - 1)
            tq = min(t, Q.shape[1] - 1)
            for i in range(n):
                for j in range(n):
                    u[s, i, j] = 0.0
                for h in range(n):
                    if rarely((n < 8) | (A[a, ta, i, h] != 0)):
                        for j in range(n):
                            u[s, i, j] += A[a, ta, i, h] * filtered[s, t, h, j]
            for i, j in grid(n, n):
                v[s, j, i] = u[s, i, j]
            for i in range(n):
                for j in range(n):
                    ahead[s, t + 1, i, j] = Q[rows[s, 2], tq, i, j]
                for h in range(n):
                    if rarely((n < 8) | (A[a, ta, i, h] != 0)):
                        for j in range(n):
                            ahead[s, t + 1, i, j] += A[a, ta, i, h] * v[s, h, j]


@recursion
def means(
    s: Any,
    rows: Any,
    first: Any,
    A: Any,
    drift: Any,
    C: Any,
    offset: Any,
    x: Any,
    seen: Any,
    whitener: Any,
    gain: Any,
    filtered: Any,
    white: Any,
    total: Any,
    ahead: Any,
    error: Any,
    *,
    n: int,
    m: int,
) -> None:
    """The filtered means, the whitened errors, and the rest of the likelihood. A is transposed."""
    p = rows[s, 7]
    steps = white.shape[1]
    distance = 0.0
    for i in range(n):
        ahead[s, i] = first[rows[s, 0], i]
    for t in range(steps):
        tc = min(t, C.shape[1] - 1)
        for i in range(m):
            counts = seen[rows[s, 6], min(t, seen.shape[1] - 1), min(i, seen.shape[2] - 1)] > 0
            value = where(counts, x[rows[s, 5], min(t, x.shape[1] - 1), i], 0.0)
            outside = (value == INF) | (value == -INF)
            distance += where(outside, INF, 0.0)
            guess = offset[rows[s, 4], min(t, offset.shape[1] - 1), i]
            guess = guess + sum(C[rows[s, 3], tc, i, h] * ahead[s, h] for h in range(n))
            error[s, i] = where(outside, 0.0, value) - guess
        for i in range(m):
            white[s, t, i] = sum(whitener[p, t, i, h] * error[s, h] for h in range(m))
            distance += white[s, t, i] * white[s, t, i]
        for h, i in grid(m, n):
            ahead[s, i] += gain[p, t, h, i] * error[s, h]
        for i in range(n):
            mean = ahead[s, i]
            filtered[s, t, i] = where((mean < _VANISHED) & (mean > -_VANISHED), 0.0, mean)
        if t + 1 < steps:
            ta = min(t, A.shape[1] - 1)
            for i in range(n):
                ahead[s, i] = sum(filtered[s, t, h] * A[rows[s, 1], ta, h, i] for h in range(n))
            for i in range(n):
                ahead[s, i] += drift[rows[s, 2], min(t, drift.shape[1] - 1), i]
    total[s] = -0.5 * distance


@recursion
def scores(
    s: Any,
    rows: Any,
    A: Any,
    C: Any,
    spread: Any,
    whitener: Any,
    gain: Any,
    filtered: Any,
    white: Any,
    by_state: Any,
    by_output: Any,
    smoothed: Any,
    later: Any,
    *,
    n: int,
    m: int,
) -> None:
    """The gradients by each predicted state and output and, if it has steps, ``smoothed`` means.

    ``later`` is the gradient by the filtered mean, and starts at 0.
    """
    p = rows[s, 7]
    for t in range(white.shape[1] - 1, -1, -1):
        tc = min(t, C.shape[1] - 1)
        for i in range(m):
            now = sum(whitener[p, t, h, i] * white[s, t, h] for h in range(m))
            by_output[s, t, i] = now - sum(gain[p, t, i, h] * later[s, h] for h in range(n))
        if smoothed.shape[1] > 0:
            for i in range(n):
                smoothed[s, t, i] = sum(later[s, h] * spread[p, t, h, i] for h in range(n))
            for i in range(n):
                smoothed[s, t, i] += filtered[s, t, i]
        for h, i in grid(m, n):
            later[s, i] += C[rows[s, 3], tc, h, i] * by_output[s, t, h]
        for i in range(n):
            by_state[s, t, i] = later[s, i]
        if t > 0:
            ta = min(t - 1, A.shape[1] - 1)
            for i in range(n):
                later[s, i] = sum(by_state[s, t, h] * A[rows[s, 1], ta, h, i] for h in range(n))


@recursion
def curvatures(
    s: Any,
    rows: Any,
    A: Any,
    C: Any,
    filtered: Any,
    whitener: Any,
    gain: Any,
    info: Any,
    by_A: Any,
    by_Q: Any,
    by_C: Any,
    by_R: Any,
    later: Any,
    u: Any,
    v: Any,
    *,
    n: int,
    m: int,
) -> None:
    """What the gradients subtract from the outer products of :func:`scores`.

    ``info`` is minus the Hessian by the predicted mean, and ``later``, which starts at 0, the same
    by the filtered mean. ``by_A`` and ``by_C`` have no steps if they are not wanted.
    """
    a = rows[s, 1]
    c = rows[s, 3]
    for t in range(filtered.shape[1] - 1, -1, -1):
        tc = min(t, C.shape[1] - 1)
        for i, j in grid(m, n):
            u[s, i, j] = sum(gain[s, t, i, h] * later[s, h, j] for h in range(n))
        for i, j in grid(m, n):
            v[s, i, j] = sum(whitener[s, t, i, h] * C[c, tc, h, j] for h in range(m))
        if by_C.shape[1] > 0:
            for i, j in grid(m, n):
                rest = sum(u[s, i, h] * filtered[s, t, j, h] for h in range(n))
                by_C[s, tc, i, j] += gain[s, t, i, j] - rest
        for i, j in grid(m, m):
            rest = sum(whitener[s, t, h, i] * whitener[s, t, h, j] for h in range(m))
            rest = rest + sum(u[s, i, h] * gain[s, t, j, h] for h in range(n))
            by_R[s, min(t, by_R.shape[1] - 1), i, j] += rest
        for i in range(n):
            for h, j in grid(m, n):
                later[s, i, j] -= C[c, tc, h, i] * u[s, h, j]
            for j in range(n):
                info[s, i, j] = later[s, i, j]
            for h in range(m):
                rest = sum(later[s, i, j] * gain[s, t, h, j] for j in range(n))
                for j in range(n):
                    info[s, i, j] += v[s, h, i] * v[s, h, j] - rest * C[c, tc, h, j]
        for i in range(n):
            for j in range(i):
                rest = 0.5 * (info[s, i, j] + info[s, j, i])
                info[s, i, j] = rest
                info[s, j, i] = rest
        if t > 0:
            ta = min(t - 1, A.shape[1] - 1)
            tq = min(t - 1, by_Q.shape[1] - 1)
            for i, j in grid(n, n):
                by_Q[s, tq, i, j] += info[s, i, j]
                v[s, i, j] = 0.0
                later[s, i, j] = 0.0
            for i, h in grid(n, n):
                if rarely((n < 8) | (A[a, ta, h, i] != 0)):
                    for j in range(n):
                        v[s, i, j] += A[a, ta, h, i] * info[s, h, j]
            for i, j in grid(n, n):
                u[s, j, i] = v[s, i, j]
            for i, h in grid(n, n):
                if rarely((n < 8) | (A[a, ta, h, i] != 0)):
                    for j in range(n):
                        later[s, i, j] += A[a, ta, h, i] * u[s, h, j]
            if by_A.shape[1] > 0:
                for i, h in grid(n, n):
                    for j in range(n):
                        by_A[s, ta, i, j] += u[s, i, h] * filtered[s, t - 1, h, j]
