"""A learnt linear layer for flows."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob.functions import algebra as la
from chainprob.functions import as_dtype, plus, subtract, sum_last, working_dtype
from chainprob.kernels import Expr, Shape, formula, imported, ops
from chainprob.links._network import as_input, check_size
from chainprob.transforms import Transform


@formula
def _unit_lower(lu: Expr, depth: Expr) -> Expr:
    return ops.where(depth > 0, lu, depth == 0)


@formula
def _positive_upper(lu: Expr, depth: Expr) -> Expr:
    return ops.where(depth < 0, lu, ops.where(depth == 0, ops.exp(lu), 0))


def _factorised(owner: str, initial: Any, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """The signed permutation and the packed triangles of an initial matrix."""
    if callable(initial):
        matrix = np.empty((dim, dim), getattr(initial, "dtype", None) or np.float64)
        initial(matrix)
    else:
        matrix = _arrays.cuda.to_cpu(_arrays.read(initial, f"{owner}: initialW").array)
    if matrix.shape != (dim, dim):
        raise ValueError(f"{owner}: initialW must have shape {(dim, dim)}, not {matrix.shape}")
    matrix = matrix.astype(np.float64)
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix) < dim:
        raise ValueError(f"{owner}: initialW must be finite and invertible")
    permutation, lower, upper = imported("scipy.linalg").lu(matrix)
    sign = np.sign(upper.diagonal())
    lu = np.tril(sign[:, None] * lower * sign, -1) + np.triu(sign[:, None] * upper, 1)
    return permutation * sign, lu + np.diag(np.log(abs(upper.diagonal())))


class InvertibleLinear(chainer.Link, Transform):
    """``y = W @ x + b``, which lets the layers of a flow on either side see other coordinates.

    ``W`` is a fixed signed permutation times two learnt triangles, so it stays invertible, and its
    log-determinant is a sum. The Parameter ``lu`` holds both, with logarithms on the diagonal.

    Args:
        dim: The length of the vectors.
        initialW: An invertible matrix, or an initializer such as
            ``chainer.initializers.Orthogonal(1)``. By default the layer starts as the identity.
        dtype: The Parameters' dtype, and the results'.

    >>> layer = chainprob.links.InvertibleLinear(2, [[0, 2], [-1, 0]])
    >>> y, log_det = layer.forward_and_log_det([1, 3])
    >>> y.array.tolist(), round(log_det.item(), 4)
    ([6.0, -1.0], 0.6931)
    """

    domain = codomain = constraints.Independent(constraints.real, 1)

    def __init__(self, dim: int, initialW: Any = None, *, dtype: Any = None) -> None:
        super().__init__()
        owner, dtype = type(self).__name__, chainer.get_dtype(dtype)
        self.dim = check_size(owner, "dim", dim, 1)
        if dtype.kind != "f":
            raise TypeError(f"{owner}: dtype must be a float type, not {dtype}")
        permutation, lu = _factorised(owner, np.eye(dim) if initialW is None else initialW, dim)
        with self.init_scope():
            self.lu = chainer.Parameter(lu.astype(dtype))
            self.b = chainer.Parameter(np.zeros(dim, dtype))
        self.add_persistent("permutation", permutation.astype(dtype))

    def _factors(self) -> tuple[Variable, Variable, Variable]:
        working = working_dtype(self.lu.dtype)
        with _arrays.quietly_on(self.lu.array) as xp:
            index = xp.arange(self.dim, dtype=working)
            operands = as_dtype(self.lu, working), index[:, None] - index
        turn = Variable(as_dtype(self.permutation, working), requires_grad=False)
        return turn, la.each(_unit_lower, *operands), la.each(_positive_upper, *operands)

    @property
    def W(self) -> Variable:
        """The matrix."""
        turn, lower, upper = self._factors()
        return as_dtype(la.matmul(turn, la.matmul(lower, upper)), self.lu.dtype)

    def _input(self, name: str, value: ArrayLike) -> Variable:
        x = as_input(type(self).__name__, name, value, self.lu, self.dim)
        return as_dtype(x, working_dtype(x.dtype))

    def forward(self, x: ArrayLike) -> Variable:
        x = self._input("x", x)
        for factor in reversed(self._factors()):
            x = la.matvec(factor, x)
        return as_dtype(plus(x, self.b), self.lu.dtype)

    def inverse(self, y: ArrayLike) -> Variable:
        turn, lower, upper = self._factors()
        x = la.matvec(la.transposed(turn), la.each(subtract, self._input("y", y), self.b))
        x = la.solve(la.transposed(upper), la.solve(lower, x), transpose=True)
        return as_dtype(x, self.lu.dtype)

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        return as_dtype(
            sum_last(la.diagonal(self.lu), 1), self.lu.dtype, self._input("x", x).shape[:-1]
        )

    def forward_shape(self, shape: Shape) -> Shape:
        if tuple(shape[-1:]) != (self.dim,):
            raise ValueError(
                f"{type(self).__name__} maps shape (..., {self.dim}), not {tuple(shape)}"
            )
        return tuple(shape)

    inverse_shape = forward_shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}(dim={self.dim})"
