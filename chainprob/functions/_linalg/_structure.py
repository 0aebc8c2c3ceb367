"""Building symmetric and triangular matrices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike, indices_beside, module_of
from chainprob.functions._linalg import _algebra as la
from chainprob.functions._linalg import _checks, _stacks
from chainprob.functions._linalg._node import MatrixNode, linear
from chainprob.kernels import cast


def symmetrize(a: ArrayLike) -> Variable:
    """``(a + a.T) / 2`` over the last two axes, exactly symmetric.

    >>> chainprob.functions.symmetrize([[1, 2], [4, 5]]).array
    array([[1., 3.],
           [3., 5.]], dtype=float32)
    """
    (a,) = _arrays.as_floats("symmetrize", {"a": a})
    _checks.check_square("symmetrize: a", a.shape)
    return la.symmetric_part(a)


class AddDiagonal(MatrixNode):
    input_names = ("a", "c")

    def compute(self, *inputs: Any) -> tuple[Any]:
        a, c = inputs
        _checks.check_square("add_diagonal: a", a.shape)
        shapes = {f"a {a.shape} with diagonal": a.shape[:-1], "c": c.shape}
        *batch, size = _arrays.broadcast_shape("add_diagonal", shapes)
        if size != a.shape[-1]:
            raise ValueError(f"add_diagonal: c of shape {c.shape} is too long for a of {a.shape}")
        out = module_of(a).broadcast_to(a, (*batch, size, size)).copy()
        out.reshape(*batch, size * size)[..., :: size + 1] += c
        return (out,)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any, Any]:
        return upstream[0], la.diagonal(upstream[0]) if 1 in wanted else None


def add_diagonal(a: ArrayLike, c: ArrayLike) -> Variable:
    """``a + c * I``: add to the diagonal only.

    Args:
        a: Matrices of shape ``(..., n, n)``.
        c: Broadcasts against the diagonals, of shape ``(..., n)``. For one number to each matrix,
            give it a last axis of length 1.

    >>> chainprob.functions.add_diagonal([[1, 2], [2, 1]], 10).array
    array([[11.,  2.],
           [ 2., 11.]], dtype=float32)
    """
    return AddDiagonal().apply(_arrays.as_floats("add_diagonal", {"a": a, "c": c}))[0]


class Congruence(MatrixNode):
    input_names = ("s", "u")

    def __init__(self, validate_args: bool | None) -> None:
        self.validate_args = validate_args

    def compute(self, *inputs: Any) -> tuple[Any]:
        s, u = inputs
        _checks.check_square("congruence: s", s.shape)
        if u.ndim < 2 or u.shape[-2] != s.shape[-1]:
            raise ValueError(
                f"congruence: u must have shape (..., {s.shape[-1]}, m) to match s of shape "
                f"{s.shape}, but has shape {u.shape}"
            )
        batches = {f"s {s.shape} with batch": s.shape[:-2], f"u {u.shape} with batch": u.shape[:-2]}
        _arrays.broadcast_shape("congruence", batches)
        ok = _stacks.is_symmetric(s, _stacks.asymmetry_allowed(self.dtype), definite=False)
        if _checks.is_checked(s, self.validate_args):
            _checks.require(ok, "congruence: s", cast(s, self.dtype), "symmetric")
        return (
            la.symmetric_part(la.matmul(la.transposed(u), la.matmul(_stacks.nan_unless(s, ok), u))),
        )

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> tuple[Any, Any]:
        s, u = inputs
        half, by_s, by_u = la.matmul(u, la.symmetric_part(upstream[0])), None, None
        if 0 in wanted:
            total = la.outer(la.transposed(half), la.transposed(u), (*s.shape[:-2], 1))
            by_s = la.symmetric_part(la.reshape(total, s.shape))
        if 1 in wanted:
            by_u = la.matmul(la.symmetric_part(s), half * 2)
        return by_s, by_u


def congruence(s: ArrayLike, u: ArrayLike, *, validate_args: bool | None = None) -> Variable:
    """``u.T @ s @ u``, exactly symmetric, as is the gradient by ``s``.

    Args:
        s: Symmetric matrices, of shape ``(..., n, n)``.
        u: Matrices of shape ``(..., n, m)``. The batches broadcast.
        validate_args: As in :func:`cholesky`.

    >>> chainprob.functions.congruence([[2, 1], [1, 3]], [[1], [1]]).array
    array([[7.]], dtype=float32)
    """
    return Congruence(validate_args).apply(_arrays.as_floats("congruence", {"s": s, "u": u}))[0]


def _triangle_maps(size: int, diagonal: bool) -> tuple[Any, Any]:
    rows, columns = np.tril_indices(size, 0 if diagonal else -1)

    def pack(a: Any) -> Any:
        return a[..., indices_beside(rows, a), indices_beside(columns, a)]

    def unpack(v: Any) -> Any:
        a = module_of(v).zeros((*v.shape[:-1], size, size), v.dtype)
        a[..., indices_beside(rows, a), indices_beside(columns, a)] = v
        return a

    return pack, unpack


def pack_tril(a: ArrayLike, *, diagonal: bool = True) -> Variable:
    """The lower triangle of each matrix as a vector, row by row, with or without the diagonal.

    >>> chainprob.functions.pack_tril([[1, 0], [2, 3]]).array
    array([1., 2., 3.], dtype=float32)
    """
    (a,) = _arrays.as_floats("pack_tril", {"a": a})
    _checks.check_square("pack_tril: a", a.shape)
    pack, unpack = _triangle_maps(a.shape[-1], diagonal)
    return linear("PackTril", pack, unpack, a)


def unpack_tril(v: ArrayLike, *, diagonal: bool = True) -> Variable:
    """The inverse of :func:`pack_tril`, with zeros elsewhere.

    >>> chainprob.functions.unpack_tril([1, 2, 3]).array
    array([[1., 0.],
           [2., 3.]], dtype=float32)
    """
    (v,) = _arrays.as_floats("unpack_tril", {"v": v})
    rows = (math.isqrt(8 * v.shape[-1] + 1) - 1) // 2 if v.ndim else 0
    if not v.ndim or rows * (rows + 1) // 2 != v.shape[-1]:
        raise ValueError(
            "unpack_tril: the last axis of v must fill a triangle, with a length such as 1, 3, 6 "
            f"or 10, but v has shape {v.shape}"
        )
    pack, unpack = _triangle_maps(rows + (not diagonal), diagonal)
    return linear("UnpackTril", unpack, pack, v)
