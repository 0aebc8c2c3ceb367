"""Linear algebra on stacks of float32 or float64 matrices: one batch axis, and no broadcasting.

Each function picks cuSOLVER and cuBLAS, LAPACK and BLAS, a compiled loop or NumPy, by sizes alone.
Callers silence NumPy's warnings.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from chainprob._arrays import module_of, surely
from chainprob.functions._linalg import _blas, _loops
from chainprob.functions._linalg._fold import packed
from chainprob.functions._linalg._loops import on_each
from chainprob.kernels import buffers, imported, use_compiled

# Up to these, the cost of entering LAPACK outweighs its speed.
_SMALL_SIZE = 16
_SMALL_SOLVE = 1024
# OpenBLAS keeps smaller products on one thread, so NumPy's copy of it may have them.
_LARGE_PRODUCT = 2**17


def _is_compiled(stack: Any) -> bool:
    return isinstance(stack, np.ndarray) and stack.size > 0 and use_compiled()


def transposed(matrices: Any) -> Any:
    return matrices.swapaxes(-1, -2)


def diagonal_of(matrices: Any) -> Any:
    return matrices.diagonal(0, -2, -1)


def identity_like(matrices: Any) -> Any:
    return module_of(matrices).eye(matrices.shape[-1], dtype=matrices.dtype)


def nan_unless(array: Any, ok: Any) -> Any:
    """``array`` with NaN in the members that are not ``ok``."""
    if surely(ok):
        return array
    ok = ok.reshape(ok.shape + (1,) * (array.ndim - ok.ndim))
    return module_of(array).where(ok, array, array.dtype.type(np.nan))


def or_identity(matrices: Any, ok: Any) -> Any:
    if surely(ok):
        return matrices
    return module_of(matrices).where(ok[..., None, None], matrices, identity_like(matrices))


def symmetric_part(matrices: Any) -> Any:
    half = matrices * 0.5  # a new array: adding the transpose in place would read its own writes
    return half + transposed(half)


def asymmetry_allowed(dtype: np.dtype) -> float:
    """Relative to the entries' scale. A float64 matrix has often been through float32."""
    return {2: 1e-2, 4: 1e-3}.get(dtype.itemsize, 1e-5)


def is_symmetric(matrices: Any, tolerance: float, *, definite: bool) -> Any:
    """A definite matrix's diagonal gives each entry its scale. NaN and infinities fail."""
    xp = module_of(matrices)
    if definite:
        roots = xp.sqrt(abs(diagonal_of(matrices)))
        allowed = (tolerance * roots[..., None]) * roots[..., None, :]
    elif matrices.size:
        allowed = tolerance * abs(matrices).max(axis=(-2, -1), keepdims=True)
    else:
        allowed = 0
    return (abs(matrices - transposed(matrices)) <= allowed).all(axis=(-2, -1))


def cholesky(stack: Any, tolerance: float) -> Any:
    """Lower factors, all NaN where the matrix is not symmetric and positive definite."""
    xp, (count, size, _) = module_of(stack), stack.shape
    if not stack.size:
        return xp.zeros(stack.shape, stack.dtype)
    if _is_compiled(stack):
        factor, faults = np.empty(stack.shape, stack.dtype), np.empty(count, np.int64)
        arrays = packed(stack), np.full((count, size), tolerance**0.5), factor, faults
        on_each(_loops.lower_half, *arrays, size=size, tiles=_loops.tiles_in(size))
        ok = faults == 0
        if size <= _SMALL_SIZE:
            on_each(_loops.cholesky, factor, size=size)
        else:
            ok &= _blas.cholesky(factor)
    else:
        ok = is_symmetric(stack, tolerance, definite=True)
        factorise = _cholesky_by_numpy if xp is np else _cholesky_by_cusolver
        factor, succeeded = factorise(or_identity(symmetric_part(stack), ok))
        ok = ok & succeeded
    return nan_unless(factor, ok & (diagonal_of(factor) > 0).all(axis=1))


def _cholesky_by_numpy(stack: np.ndarray) -> tuple[np.ndarray, Any]:
    if len(stack) > 1:
        try:
            return np.linalg.cholesky(stack), True
        except np.linalg.LinAlgError:  # which does not say where
            pass
    factor = packed(np.tril(stack))
    return factor, np.array([_blas.cholesky(member[None]) for member in factor])


def _cholesky_by_cusolver(stack: Any) -> tuple[Any, Any]:
    """CuPy drops cuSOLVER's status unless it may wait for it, and returns the unfinished array.

    That can be finite, with a positive diagonal. But with the matrix scaled to a unit diagonal,
    the rows of a true factor have length 1, and the row at which the work stopped is longer.
    """
    xp = module_of(stack)
    roots = xp.sqrt(diagonal_of(stack))[:, :, None]
    unit = stack / roots / transposed(roots)
    with imported("cupyx").errstate(linalg="ignore"):
        factor = xp.linalg.cholesky(unit[0] if len(unit) == 1 else unit).reshape(unit.shape)
    return factor * roots, (abs((factor * factor).sum(axis=2) - 1) < 0.01).all(axis=1)


def gram_factor(rows: Any) -> Any:
    """The Cholesky factor of ``rows' rows``, by QR, which does not square the condition number."""
    xp, (count, _, size) = module_of(rows), rows.shape
    if not rows.size:
        return xp.zeros((count, size, size), rows.dtype)
    if count > 1:
        upper = xp.linalg.qr(rows, mode="r")
    elif xp is np:
        upper = np.triu(_blas.routine("geqrf", rows.dtype)(rows[0], 64 * size)[0][None, :size])
    else:
        upper = xp.linalg.qr(rows[0], mode="r")[None]
    return packed(transposed(upper * xp.sign(diagonal_of(upper))[:, :, None] + 0))


def solve(lower: Any, rows: Any, transpose: bool = False) -> Any:
    """Solve for each of the contiguous ``rows``, which this may overwrite.

    Only the lower triangle is read.
    """
    count, width, size = rows.shape
    if not rows.size:
        return rows
    lower = packed(lower)
    if not isinstance(rows, np.ndarray):
        takes_stacks = int(module_of(rows).__version__.split(".")[0]) >= 14
        method = _solve_by_cublas if count == 1 or takes_stacks else _solve_by_lu
        return method(lower, rows, transpose)
    if count == 1:
        _blas.solve(lower, rows, transpose)
    elif not use_compiled():
        return _solve_by_lu(lower, rows, transpose)
    elif width * size * size <= _SMALL_SOLVE:
        on_each(_loops.solve_transposed if transpose else _loops.solve, lower, rows, size=size)
    else:
        _blas.solve(lower, rows, transpose)
    return rows


def _solve_by_lu(lower: Any, rows: Any, transpose: bool) -> Any:
    """For stacks, NumPy and CuPy 13 have only LU. On an upper triangle that never pivots."""
    xp = module_of(lower)
    lower = xp.tril(lower)
    ok = is_triangular(lower, positive=False) & diagonal_of(lower).all(axis=1)
    lower = or_identity(lower, ok)
    if transpose:
        columns = xp.linalg.solve(transposed(lower), transposed(rows))
    else:
        columns = xp.linalg.solve(lower[:, ::-1, ::-1], transposed(rows)[:, ::-1])[:, ::-1]
    return nan_unless(packed(transposed(columns)), ok)


def _solve_by_cublas(lower: Any, rows: Any, transpose: bool) -> Any:
    solve_triangular = imported("cupyx.scipy.linalg").solve_triangular
    # Each operand goes in the memory order that CuPy would otherwise copy it to.
    if len(lower) == 1:
        columns = solve_triangular(lower[0].T, rows[0].T, int(not transpose), overwrite_b=True)
        return packed(columns.T)[None]
    columns = solve_triangular(lower, transposed(rows), int(transpose), True, overwrite_b=True)
    return packed(transposed(columns))


def _goes_to_blas(a: Any, b: Any) -> bool:
    if not isinstance(a, np.ndarray) or a.shape[1] * a.shape[2] * b.shape[2] < _LARGE_PRODUCT:
        return False
    return len(a) == 1 or use_compiled()


def multiply(a: Any, b: Any) -> Any:
    if a.shape[2] == 1:
        return a * b
    if not _goes_to_blas(a, b):
        return module_of(a).matmul(a, b)
    out = np.empty((len(a), a.shape[1], b.shape[2]), a.dtype)
    _blas.multiply(a, b, out, 1.0, 0.0)
    return out


def add_product(out: Any, scale: float, a: Any, b: Any) -> None:
    """``out += scale * a @ b`` for a contiguous ``out``, with no temporary where that matters."""
    if _goes_to_blas(a, b):
        _blas.multiply(a, b, out, scale, 1.0)
    else:
        out += multiply(scale * a, b)


def gram(rows: Any) -> Any:
    """``rows' rows``."""
    if type(rows) is np.ndarray and len(rows) == 1 and _goes_to_blas(transposed(rows), rows):
        return _blas.gram(rows)
    return multiply(transposed(rows), rows)


def inverse(factor: Any) -> Any:
    """The inverse of ``factor factor'``, for a gradient that is that very matrix."""
    if type(factor) is np.ndarray and len(factor) == 1 and factor.size:
        return _blas.inverse(factor)
    if factor.shape[1] <= _SMALL_SIZE and _is_compiled(factor):
        out = buffers.empty(factor.shape, factor.dtype)
        on_each(_loops.inverse, packed(factor), out, size=factor.shape[1])
        return out
    identity = module_of(factor).zeros(factor.shape, factor.dtype) + identity_like(factor)
    return symmetric_part(gram(transposed(solve(factor, identity))))


def log_diagonal(lower: Any) -> Any:
    """The float64 log-determinant: NaN unless the diagonal is positive and the triangle finite."""
    xp = module_of(lower)
    if _is_compiled(lower):
        out = np.empty(len(lower))
        on_each(_loops.log_diagonal, packed(lower), out, size=lower.shape[1])
        return out
    total = xp.log(diagonal_of(lower).astype(np.float64)).sum(axis=1)
    return nan_unless(total, xp.isfinite(total) & xp.isfinite(xp.tril(lower)).all(axis=(1, 2)))


@functools.lru_cache(maxsize=16)
def _triangle_bounds(size: int, dtype: np.dtype, positive: bool) -> tuple[np.ndarray, np.ndarray]:
    high = np.tri(size, dtype=dtype) * np.finfo(dtype).max
    low = -high
    if positive:
        np.fill_diagonal(low, np.finfo(dtype).smallest_subnormal)
    return low.ravel(), high.ravel()


def is_triangular(stack: Any, *, positive: bool) -> Any:
    """Whether each is finite and lower triangular and, if asked, has a positive diagonal."""
    xp, (count, size, _) = module_of(stack), stack.shape
    if size <= 4 * _SMALL_SIZE and _is_compiled(stack):
        faults, entries = np.empty(count, np.int64), packed(stack).reshape(count, size * size)
        on_each(
            _loops.count_outside, entries, *_triangle_bounds(size, stack.dtype, positive), faults
        )
        return faults == 0
    ok = (xp.isfinite(stack) & (xp.triu(stack, 1) == 0)).all(axis=(1, 2))
    return ok & (diagonal_of(stack) > 0).all(axis=1) if positive else ok


def triangle_gradient(lower: Any, left: Any, right: Any, weight: Any) -> Any:
    """``tril(left' right) - diag(weight / diag(lower))``."""
    xp, (count, width, size) = module_of(lower), left.shape
    if 0 < width * size * size <= _SMALL_SOLVE and _is_compiled(lower):
        out, arrays = buffers.empty(lower.shape, lower.dtype), (lower, left, right, weight)
        on_each(_loops.triangle_gradient, *map(packed, arrays), out, size=size)
        return out
    out = packed(xp.tril(multiply(transposed(left), right)))
    out.reshape(count, size * size)[:, :: size + 1] -= weight[:, None] / diagonal_of(lower)
    return out


def eigh(stack: Any) -> tuple[Any, Any]:
    """Of finite symmetric matrices. The signs are fixed, so that every backend agrees."""
    xp, (count, size, _) = module_of(stack), stack.shape
    if count == 1 and size and xp is np:
        values, vectors, info = _blas.routine("syevd", stack.dtype)(stack[0].T)
        if info:
            raise np.linalg.LinAlgError("eigh: the eigenvalues did not converge")
    else:
        values, vectors = xp.linalg.eigh(stack[0] if count == 1 else stack)
    values, vectors = values.reshape(count, size), vectors.reshape(stack.shape)
    # No eigenvector of a simple pattern is orthogonal to this, where its sign would be unstable.
    probe = 1 / xp.sqrt(xp.arange(size, dtype=stack.dtype) + 0.7391)
    flipped = (vectors * probe[:, None]).sum(axis=1, keepdims=True) < 0
    return values, xp.where(flipped, -vectors, vectors)
