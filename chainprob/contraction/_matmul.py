"""Products of stacks of matrices, (B, I, K) by (B, K, J), in each semiring. Arrays only.

Each function returns the float64 product and its pullback. That takes the upstream gradient and
whether each side needs one.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from chainprob.kernels import FLOAT64, INF, Expr, Program, cast, ops, row_max, row_sum, run

Pullback: TypeAlias = Callable[[Any, bool, bool], tuple[Any, Any]]

# The most terms of all B * I * J * K that exist at once.
HOST_BLOCK, DEVICE_BLOCK = 2**18, 2**25

_FORMATS: list[Any] = [np.finfo(np.float32), np.finfo(np.float64)]
_LOWEST = {info.dtype: info.min for info in _FORMATS}
# Above this, terms lost to underflow cannot show in a sum, and dividing by it cannot overflow.
_TRUSTED = {info.dtype: np.sqrt(info.tiny) for info in _FORMATS}


def _flip(x: Any) -> Any:
    return x.swapaxes(1, 2)


def _blocks(xp: Any, a: Any, b: Any) -> Iterator[tuple[slice, slice]]:
    """Slices of the batch and of the rows that together cover the product."""
    batch, height, depth = a.shape
    rows = max(1, (HOST_BLOCK if xp is np else DEVICE_BLOCK) // (depth * b.shape[2]))
    matrices = max(1, rows // height)
    for n in range(0, batch, matrices):
        for i in range(0, height, rows):
            yield slice(n, n + matrices), slice(i, i + rows)


def real_matmul(xp: Any, a: Any, b: Any) -> tuple[Any, Pullback]:
    a, b = cast(a, FLOAT64), cast(b, FLOAT64)

    def pullback(g: Any, for_a: bool, for_b: bool) -> tuple[Any, Any]:
        g = cast(g, FLOAT64)
        return g @ _flip(b) if for_a else None, _flip(a) @ g if for_b else None

    return a @ b, pullback


def best_terms(xp: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The max-plus product, and the first ``k`` that attains each entry."""
    shape = (*a.shape[:2], b.shape[2])
    y, best = xp.empty(shape, FLOAT64), xp.empty(shape, np.int64)
    rows, columns = cast(a, FLOAT64), xp.ascontiguousarray(_flip(b), FLOAT64)
    for n, i in _blocks(xp, a, b):
        terms = rows[n, i, None] + columns[n, None]
        best[n, i] = terms.argmax(axis=3)
        y[n, i] = xp.take_along_axis(terms, best[n, i, :, None], 3)[..., 0]
    return y, best


def max_matmul(xp: Any, a: Any, b: Any) -> tuple[Any, Pullback]:
    y, best = best_terms(xp, a, b)
    (batch, height, depth), width = a.shape, b.shape[2]

    def scatter(g: Any, lines: tuple[int, int, int]) -> Any:
        count = batch * lines[1] * lines[2]
        total = xp.zeros(count * depth, FLOAT64)
        starts = (xp.arange(count) * depth).reshape(lines)
        xp.add.at(total, (starts + best).ravel(), cast(g, FLOAT64).ravel())
        return total.reshape(batch, -1, depth)

    def pullback(g: Any, for_a: bool, for_b: bool) -> tuple[Any, Any]:
        return (
            scatter(g, (batch, height, 1)) if for_a else None,
            _flip(scatter(g, (batch, 1, width))) if for_b else None,
        )

    return y, pullback


def _relative(term: Expr) -> Expr:
    peak = row_max(term)
    return ops.where(term == peak, 1, ops.exp(term - peak))


def _log_dot(a: Expr, b: Expr) -> Expr:
    return row_max(a + b) + ops.log(row_sum(_relative(a + b)))


def _share(a: Expr, b: Expr, g: Expr) -> Expr:
    # Subtracting the result instead would lose the normaliser to rounding beside terms like -1e30.
    weight = _relative(a + b)
    return ops.weighted(g, ops.where(a + b == -INF, 0, weight / row_sum(weight)))


_LOG_DOT, _SHARE = Program.trace(_log_dot, 2), Program.trace(_share, 3)


def _evaluate(program: Program, *arrays: Any) -> Any:
    shape = np.broadcast_shapes(arrays[0].shape, arrays[1].shape)
    return run(program, arrays, FLOAT64, shape)[0]


def _exact_log_matmul(xp: Any, a: Any, b: Any) -> tuple[Any, Pullback]:
    """Shifts each entry by its own largest term. Nothing is inspected, so a GPU never waits."""
    rows, columns = a[:, :, None], _flip(b)[:, None]
    y = xp.empty((*a.shape[:2], b.shape[2], 1), FLOAT64)
    for n, i in _blocks(xp, a, b):
        y[n, i] = _evaluate(_LOG_DOT, rows[n, i], columns[n])

    def pullback(g: Any, for_a: bool, for_b: bool) -> tuple[Any, Any]:
        ga = xp.empty(a.shape, FLOAT64) if for_a else None
        gb = xp.zeros(b.shape, FLOAT64) if for_b else None
        for n, i in _blocks(xp, a, b):
            shares = _evaluate(_SHARE, rows[n, i], columns[n], g[n, i, :, None])
            if ga is not None:
                ga[n, i] = shares.sum(axis=2)
            if gb is not None:
                gb[n] += _flip(shares.sum(axis=1))
        return ga, gb

    return y[..., 0], pullback


def _scaled(x: np.ndarray, axis: int, working: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """``exp(x - peak)``, and the peak along ``axis``. It is finite even where all is ``-inf``."""
    lowest = _LOWEST[x.dtype]
    if x.shape[axis] <= 16 and x.size > 64 * x.shape[axis] ** 2:
        # NumPy reduces many short lines slowly, so go across them.
        first, *rest = np.split(x, x.shape[axis], axis)
        peak = np.maximum(first, lowest)
        for line in rest:
            np.maximum(peak, line, out=peak)
    else:
        peak = np.maximum.reduce(x, axis, keepdims=True, initial=lowest)
    scaled = np.subtract(x, peak, out=np.empty(x.shape, working))
    return np.exp(scaled, out=scaled), peak


def _underflowed(a: np.ndarray, b: np.ndarray, small: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    """Indices, in blocks, of the ``small`` entries that have any term above ``-inf``."""
    possible = (a > -INF).astype(np.float32) @ (b > -INF).astype(np.float32)
    found = np.nonzero(small & (possible > 0))
    count = max(1, HOST_BLOCK // a.shape[2])
    return [tuple(x[at : at + count] for x in found) for at in range(0, len(found[0]), count)]


def log_matmul(xp: Any, a: Any, b: Any, working: np.dtype) -> tuple[Any, Pullback]:
    """On the CPU: BLAS in ``working`` precision, then the entries that underflowed, exactly."""
    if xp is not np:
        return _exact_log_matmul(xp, a, b)
    (left, row_peak), (right, column_peak) = _scaled(a, 2, working), _scaled(b, 1, working)
    total = left @ right
    least = total.min()
    if least != least:  # NaN or +inf went in, and would spread to every gradient
        return _exact_log_matmul(xp, a, b)
    y = np.log(total, dtype=FLOAT64)
    y += row_peak
    y += column_peak
    redone = []
    if least < _TRUSTED[working]:
        small = total < _TRUSTED[working]
        total[small] = INF  # takes these entries out of the pullback's matrix products
        redone = _underflowed(a, b, small)
        for n, i, j in redone:
            y[n, i, j] = _evaluate(_LOG_DOT, a[n, i], b[n, :, j])[:, 0]
    sources = [a, b] if redone else []  # otherwise the pullback lets them go

    def pullback(g: Any, for_a: bool, for_b: bool) -> tuple[Any, Any]:
        weight = np.divide(g, total, dtype=working)
        ga = _weighted_product(left, weight, _flip(right)) if for_a else None
        gb = _weighted_product(right, _flip(left), weight) if for_b else None
        for n, i, j in redone:
            shares = _evaluate(_SHARE, sources[0][n, i], sources[1][n, :, j], g[n, i, j, None])
            if ga is not None:
                np.add.at(ga, (n, i), shares)
            if gb is not None:
                np.add.at(_flip(gb), (n, j), shares)
        return ga, gb

    return y, pullback


def _weighted_product(scale: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    product = a * b if a.shape[2] == 1 else a @ b  # matmul is slow at outer products
    product *= scale
    return product
