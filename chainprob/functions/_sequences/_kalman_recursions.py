"""The Kalman filter and its gradient, for ``n`` states and ``m`` outputs. See ``_lanes``.

Covariances do not depend on the data, so they have recursions of their own, which run once for all
the sequences that share their parameters and their mask. ``rows[s]`` gives the row in each input
table, and a parameter's time axis may have one entry for all steps.

With the predicted covariance P and S = C P C' + R, each step has a ``whitener`` W (the inverse of
the Cholesky factor of S), a ``gain`` K = P C' W' W and a ``carry`` J = I - K C. At a missing step W
is 0, which makes every other formula skip it.
"""

from typing import Any

from chainprob.kernels.recursions import INF, grid, log, recursion, sqrt, where

LOG_SQRT_2PI = 0.9189385332046727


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
    carry: Any,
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
        counts = seen[rows[s, 5], min(t, seen.shape[1] - 1)] > 0
        for i, j in grid(m, n):
            u[s, i, j] = sum(C[c, tc, i, h] * ahead[s, t, j, h] for h in range(n))
        for i in range(m):
            # Row i of the Cholesky factor goes to v, and then row i of its inverse follows.
            for j in range(i + 1):
                rest = R[rows[s, 4], tr, i, j] + sum(u[s, i, h] * C[c, tc, j, h] for h in range(n))
                rest = rest - sum(v[s, i, h] * v[s, j, h] for h in range(j))
                if j < i:
                    v[s, i, j] = rest * whitener[s, t, j, j]
                if j == i:
                    root = sqrt(rest)
                    whitener[s, t, i, i] = where(counts, 1.0 / root, 0.0)
                    normaliser[s] -= where(counts, log(root) + LOG_SQRT_2PI, 0.0)
            for j in range(i):
                rest = sum(v[s, i, h] * whitener[s, t, h, j] for h in range(j, i))
                whitener[s, t, i, j] = -rest * whitener[s, t, i, i]
        for i, j in grid(m, n):
            v[s, i, j] = sum(whitener[s, t, i, h] * u[s, h, j] for h in range(m))
        for i, j in grid(n, m):
            gain[s, t, i, j] = sum(v[s, h, i] * whitener[s, t, h, j] for h in range(m))
        for i, j in grid(n, n):
            rest = sum(gain[s, t, i, h] * C[c, tc, h, j] for h in range(m))
            carry[s, t, i, j] = where(i == j, 1.0, 0.0) - rest
        # Joseph's form, J P J' + K R K': a sum of positive terms, where P - K S K' would cancel.
        for i, j in grid(n, n):
            u[s, i, j] = sum(carry[s, t, i, h] * ahead[s, t, j, h] for h in range(n))
        for i, j in grid(n, m):
            v[s, i, j] = sum(gain[s, t, i, h] * R[rows[s, 4], tr, j, h] for h in range(m))
        for i in range(n):
            for j in range(i + 1):
                rest = sum(u[s, i, h] * carry[s, t, j, h] for h in range(n))
                rest = rest + sum(v[s, i, h] * gain[s, t, j, h] for h in range(m))
                filtered[s, t, i, j] = rest
                filtered[s, t, j, i] = rest
        if t + 1 < steps:
            ta = min(t, A.shape[1] - 1)
            for i, j in grid(n, n):
                u[s, i, j] = sum(A[a, ta, i, h] * filtered[s, t, j, h] for h in range(n))
            for i in range(n):
                for j in range(i + 1):
                    rest = Q[rows[s, 2], min(t, Q.shape[1] - 1), i, j]
                    rest = rest + sum(u[s, i, h] * A[a, ta, j, h] for h in range(n))
                    ahead[s, t + 1, i, j] = rest
                    ahead[s, t + 1, j, i] = rest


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
    """The filtered means, the whitened prediction errors, and the rest of the likelihood."""
    p = rows[s, 7]
    steps = x.shape[1]
    for i in range(n):
        ahead[s, i] = first[rows[s, 0], i]
    for t in range(steps):
        tc = min(t, C.shape[1] - 1)
        counts = seen[rows[s, 6], min(t, seen.shape[1] - 1)] > 0
        for i in range(m):
            value = where(counts, x[rows[s, 5], t, i], 0.0)
            outside = (value == INF) | (value == -INF)
            total[s] += where(outside, -INF, 0.0)
            guess = offset[rows[s, 4], min(t, offset.shape[1] - 1), i]
            guess = guess + sum(C[rows[s, 3], tc, i, h] * ahead[s, h] for h in range(n))
            error[s, i] = where(outside, 0.0, value) - guess
        for i in range(m):
            white[s, t, i] = sum(whitener[p, t, i, h] * error[s, h] for h in range(m))
            total[s] -= 0.5 * white[s, t, i] * white[s, t, i]
        for i in range(n):
            filtered[s, t, i] = ahead[s, i] + sum(gain[p, t, i, h] * error[s, h] for h in range(m))
        if t + 1 < steps:
            ta = min(t, A.shape[1] - 1)
            for i in range(n):
                moved = sum(A[rows[s, 1], ta, i, h] * filtered[s, t, h] for h in range(n))
                ahead[s, i] = moved + drift[rows[s, 2], min(t, drift.shape[1] - 1), i]


@recursion
def scores(
    s: Any,
    rows: Any,
    A: Any,
    C: Any,
    spread: Any,
    whitener: Any,
    gain: Any,
    carry: Any,
    filtered: Any,
    white: Any,
    by_state: Any,
    by_output: Any,
    smoothed: Any,
    later: Any,
    scaled: Any,
    *,
    n: int,
    m: int,
) -> None:
    """The gradients by each predicted state and output, and the smoothed means.

    ``later`` is the gradient by the filtered mean, and starts at 0.
    """
    p = rows[s, 7]
    for t in range(white.shape[1] - 1, -1, -1):
        tc = min(t, C.shape[1] - 1)
        for i in range(m):
            scaled[s, i] = sum(whitener[p, t, h, i] * white[s, t, h] for h in range(m))
            by_output[s, t, i] = scaled[s, i] - sum(
                gain[p, t, h, i] * later[s, h] for h in range(n)
            )
        for i in range(n):
            correction = sum(spread[p, t, i, h] * later[s, h] for h in range(n))
            smoothed[s, t, i] = filtered[s, t, i] + correction
            now = sum(C[rows[s, 3], tc, h, i] * scaled[s, h] for h in range(m))
            by_state[s, t, i] = now + sum(carry[p, t, h, i] * later[s, h] for h in range(n))
        if t > 0:
            ta = min(t - 1, A.shape[1] - 1)
            for i in range(n):
                later[s, i] = sum(A[rows[s, 1], ta, h, i] * by_state[s, t, h] for h in range(n))


@recursion
def curvatures(
    s: Any,
    rows: Any,
    A: Any,
    C: Any,
    filtered: Any,
    whitener: Any,
    gain: Any,
    carry: Any,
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
    by the filtered mean.
    """
    a = rows[s, 1]
    for t in range(filtered.shape[1] - 1, -1, -1):
        tc = min(t, C.shape[1] - 1)
        for i, j in grid(m, n):
            u[s, i, j] = sum(gain[s, t, h, i] * later[s, j, h] for h in range(n))
            v[s, i, j] = sum(whitener[s, t, i, h] * C[rows[s, 3], tc, h, j] for h in range(m))
        for i, j in grid(m, n):
            rest = sum(u[s, i, h] * filtered[s, t, j, h] for h in range(n))
            by_C[s, tc, i, j] += gain[s, t, j, i] - rest
        for i, j in grid(m, m):
            rest = sum(whitener[s, t, h, i] * whitener[s, t, h, j] for h in range(m))
            rest = rest + sum(u[s, i, h] * gain[s, t, h, j] for h in range(n))
            by_R[s, min(t, by_R.shape[1] - 1), i, j] += rest
        for i, j in grid(n, n):
            u[s, i, j] = sum(later[s, i, h] * carry[s, t, h, j] for h in range(n))
        for i in range(n):
            for j in range(i + 1):
                rest = sum(v[s, h, i] * v[s, h, j] for h in range(m))
                rest = rest + sum(carry[s, t, h, i] * u[s, h, j] for h in range(n))
                info[s, i, j] = rest
                info[s, j, i] = rest
        if t > 0:
            ta = min(t - 1, A.shape[1] - 1)
            for i, j in grid(n, n):
                by_Q[s, min(t - 1, by_Q.shape[1] - 1), i, j] += info[s, i, j]
                u[s, i, j] = sum(info[s, i, h] * A[a, ta, h, j] for h in range(n))
            for i, j in grid(n, n):
                by_A[s, ta, i, j] += sum(u[s, i, h] * filtered[s, t - 1, j, h] for h in range(n))
                later[s, i, j] = sum(A[a, ta, h, i] * u[s, h, j] for h in range(n))
