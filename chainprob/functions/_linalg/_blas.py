"""SciPy's BLAS and LAPACK, on C-ordered stacks and without copies.

A C-ordered matrix is its transpose in Fortran's order, so each call states the transposed problem.
NumPy's wheel carries a second OpenBLAS, whose spinning threads would fight with these: every call
that is large enough to be threaded comes here.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from chainprob._tracing import local
from chainprob.functions._linalg._fold import packed
from chainprob.kernels import call_on_each, imported

_BURST = 1 << 28  # multiply-adds between two returns to Python, where Ctrl-C is noticed


@functools.cache
def routine(name: str, dtype: np.dtype) -> Any:
    blas, lapack = imported("scipy.linalg.blas"), imported("scipy.linalg.lapack")
    name = ("s" if dtype == np.float32 else "d") + name
    return getattr(blas, name, None) or getattr(lapack, name)


@functools.cache
def _entry_point(name: str, dtype: np.dtype) -> tuple[int, type]:
    """The routine's address, and the type of its integers."""
    blas, lapack = imported("scipy.linalg.cython_blas"), imported("scipy.linalg.cython_lapack")
    name = ("s" if dtype == np.float32 else "d") + name
    capsule = {**blas.__pyx_capi__, **lapack.__pyx_capi__}[name]
    read_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    read_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = read_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = read_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return address, np.intc if b" int *" in signature else np.int64


def call_of(name: str, dtype: np.dtype, *arguments: Any) -> tuple[int, list[Any]]:
    """A routine's address, and its arguments with each number or flag in an array of its own."""
    address, integer = _entry_point(name, dtype)
    kinds: dict[type, Any] = {bytes: "S1", int: integer, float: dtype}
    return address, [np.array(x, kinds[type(x)]) if type(x) in kinds else x for x in arguments]


def _is_single(stack: np.ndarray) -> bool:
    """Whether SciPy's wrapper will do. It is quicker, but a recording cannot follow it."""
    return len(stack) == 1 and not local.tape


def _on_each(name: str, stack: np.ndarray, *arguments: Any) -> None:
    """Call a routine once for each member of the arrays among ``arguments``, from compiled code.

    It may write to ``stack`` and to arrays of integers.
    """
    address, cells = call_of(name, stack.dtype, *arguments)
    if local.tape:
        written = [i for i, x in enumerate(cells) if x is stack or (x.ndim and x.dtype.kind == "i")]
        local.tape.on_each(address, cells, len(stack), written)
        return
    burst = 1 + _BURST // (1 + stack[:1].size * max(x for x in arguments if isinstance(x, int)))
    for start in range(0, len(stack), burst):
        call_on_each(address, cells, start, min(start + burst, len(stack)))


def cholesky(stack: np.ndarray) -> Any:
    """Factorise lower triangles in place, and tell which succeeded."""
    if _is_single(stack):
        return routine("potrf", stack.dtype)(stack[0].T, clean=0, overwrite_a=1)[1] == 0
    size, integer = stack.shape[1], _entry_point("potrf", stack.dtype)[1]
    info: np.ndarray = np.zeros(len(stack), integer)
    _on_each("potrf", stack, b"U", size, stack, size, info)
    return info == 0


def solve(lower: np.ndarray, rows: np.ndarray, transpose: bool) -> None:
    _, width, size = rows.shape
    if _is_single(rows):
        trsm = routine("trsm", rows.dtype)
        trsm(1.0, lower[0].T, rows[0].T, trans_a=int(not transpose), overwrite_b=1)
    else:
        flags = b"L", b"U", b"N" if transpose else b"T", b"N"
        _on_each("trsm", rows, *flags, size, width, 1.0, lower, size, rows, size)


def _either_order(stack: np.ndarray) -> tuple[np.ndarray, int]:
    """A C-ordered stack, and whether it is the transpose of the one given."""
    flipped = stack.swapaxes(1, 2)
    if flipped.flags.c_contiguous and not stack.flags.c_contiguous:
        return packed(flipped), 1
    return packed(stack), 0


def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray, scale: float, keep: float) -> None:
    """``out = scale * a @ b + keep * out``."""
    (_, rows, columns), depth = out.shape, a.shape[2]
    (a, flip_a), (b, flip_b) = _either_order(a), _either_order(b)
    if _is_single(out) and rows == 1:  # gemm would first copy all of b into its own layout
        gemv = routine("gemv", out.dtype)
        gemv(scale, b[0].T, a.ravel(), keep, out[0, 0], trans=flip_b, overwrite_y=1)
    elif _is_single(out):
        routine("gemm", out.dtype)(scale, b[0].T, a[0].T, keep, out[0].T, flip_b, flip_a, 1)
    else:
        sizes = (b"N", b"T")[flip_b], (b"N", b"T")[flip_a], columns, rows, depth
        _on_each("gemm", out, *sizes, scale, b, b.shape[2], a, a.shape[2], keep, out, columns)


def _mirrored(upper: np.ndarray) -> np.ndarray:
    full = upper + upper.T
    np.fill_diagonal(full, upper.diagonal())
    return packed(full.T)[None]


def gram(rows: np.ndarray) -> np.ndarray:
    """``rows' rows`` for a stack of one, in half the work of a product."""
    rows, flipped = _either_order(rows)
    return _mirrored(routine("syrk", rows.dtype)(1.0, rows[0].T, trans=flipped))


def inverse(factor: np.ndarray) -> np.ndarray:
    """The inverse of ``factor factor'`` for a stack of one, whose upper triangle is 0."""
    return _mirrored(routine("potri", factor.dtype)(factor[0].T)[0])
