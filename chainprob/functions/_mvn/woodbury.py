"""The covariance ``W W' + D``, handled through small matrices, without cancellation.

Woodbury's identity subtracts numbers as large as ``1 / D``, so an entry of ``D`` that is tiny
beside its row of ``W`` costs every digit. Unless the covariance is itself nearly singular, at most
as many coordinates as ``W`` has columns can be like that. These *pivots* are set aside: the
identity is applied to the rest, and given the rest, the pivots are a small dense Gaussian.

Everything here takes float64 arrays or Variables, whose batch shapes are equal.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import module_of
from chainprob.functions._arithmetic import as_dtype
from chainprob.functions._linalg import _algebra as la
from chainprob.functions._linalg._cholesky import factorise
from chainprob.functions._mvn.base import squared_norms
from chainprob.kernels import Expr, cached_attribute, formula, ops

# Within these, the plain identity loses about one digit in float32, and four in float64.
MAX_LEVERAGE = 0.9
MAX_RATIO = 1e4


@formula
def _inverse_root(diagonal: Expr, is_pivot: Expr) -> Expr:
    return ops.where(is_pivot != 0, 0, 1 / ops.sqrt(diagonal))


def factor_of_sum(rows: Any, roots: Any) -> Any:
    """The Cholesky factor of ``rows' rows + diag(roots)^2``, however small either part is."""
    lower = la.spread(la.diagonal_matrix(roots), (*rows.shape[:-2], rows.shape[-1]))
    return la.gram_factor(la.stack_rows(rows, lower))


def _choose_pivots(factor: Any, diagonal: Any) -> Any:
    """One-hot rows for the coordinates with the least noise, relative to their signal."""
    xp, size = module_of(factor), factor.shape[-2]
    with _arrays.cuda.get_device_from_array(factor), np.errstate(all="ignore"):
        order = xp.argsort(-squared_norms(factor) / diagonal, axis=-1)[..., : factor.shape[-1]]
        return (order[..., None] == xp.arange(size)).astype(np.float64)


class Woodbury:
    """Solves and determinants in O(N M^2), for an N by M factor."""

    def __init__(self, factor: Any, diagonal: Any, *, pivoted: bool = True) -> None:
        self.factor = factor
        self.pivots: Any = None
        if pivoted:
            self.pivots = _choose_pivots(la.array_of(factor), la.array_of(diagonal))
            with _arrays.cuda.get_device_from_array(self.pivots):
                self.is_pivot = self.pivots.sum(axis=-2)
            self.scale = la.each(_inverse_root, diagonal, self.is_pivot)
        else:
            self.scale = 1 / np.sqrt(diagonal)
        self.scaled = factor * la.with_axis(self.scale, 0)
        identity = la.identity_like(factor)
        if not pivoted:
            self.capacitance = factorise(la.gram(self.scaled) + identity)
            return
        self.capacitance = factor_of_sum(self.scaled, la.diagonal(identity))
        self.pivot_rows = la.matmul(self.pivots, factor)
        self.pivot_signal = la.solve_rows(self.capacitance, self.pivot_rows)
        noise = la.each(la.square_root, la.matvec(self.pivots, diagonal))
        self.pivot_root = factor_of_sum(la.transposed(self.pivot_signal), noise)

    @classmethod
    def cheapest(cls, factor: Any, diagonal: Any) -> Woodbury:
        """For arrays. It does without pivots where that is safe, and it costs no sync to know."""
        if isinstance(factor, np.ndarray):
            plain = cls(factor, diagonal, pivoted=False)
            is_mild = squared_norms(plain.scaled).max(initial=0) < MAX_RATIO
            if is_mild and plain.leverage.max(initial=0) < MAX_LEVERAGE:
                return plain
        return cls(factor, diagonal)

    def keep_only_for_gradients(self) -> None:
        """Free the N by M arrays that a graph would otherwise hold until its backward pass."""
        self.leverage, self.gain = self.leverage, self.gain
        del self.scaled, self._basis

    @cached_attribute
    def _basis(self) -> Any:
        return la.solve_rows(self.capacitance, self.scaled)

    @cached_attribute
    def leverage(self) -> Any:
        return squared_norms(self._basis)

    @cached_attribute
    def gain(self) -> Any:
        """N by M. A point times this is the latent mean, given all but its pivots."""
        return la.solve_rows(self.capacitance, self._basis, True) * la.with_axis(self.scale, 0)

    @cached_attribute
    def pivot_whitener(self) -> Any:
        """N by P. A point times this is the surprise in its pivots, given the rest."""
        predicted = la.matmul(self.gain, la.transposed(self.pivot_rows))
        return la.solve_rows(self.pivot_root, -predicted + self.pivots.swapaxes(-1, -2))

    def pivot_gain(self) -> Any:
        """P by M. That surprise times this is what the pivots add to the latent mean."""
        columns = la.transposed(la.solve_rows(self.capacitance, self.pivot_signal, True))
        return la.transposed(la.solve_rows(self.pivot_root, columns))

    def logdet(self) -> Any:
        def log_product(vector: Any) -> Any:
            return la.each(ops.log, vector, summed=1)

        diagonal = la.diagonal(self.capacitance)
        if self.pivots is None:  # then these are NumPy arrays
            return (np.log(diagonal).sum(axis=-1) - np.log(self.scale).sum(axis=-1)) * 2
        total = log_product(diagonal) + log_product(la.diagonal(self.pivot_root))
        return (total - log_product(self.scale + self.is_pivot)) * 2

    def quadratic(self, vectors: Variable) -> Variable:
        """The squared Mahalanobis length of each vector, as a sum of squares."""
        vectors = as_dtype(vectors, np.float64)
        latent = la.matvec(la.transposed(self.gain), vectors)
        unexplained = vectors - la.matvec(self.factor, latent)
        surprise = la.solve(self.pivot_root, la.matvec(self.pivots, unexplained))
        return (
            squared_norms(unexplained * self.scale)
            + squared_norms(latent)
            + squared_norms(surprise)
        )

    def precision_diagonal(self) -> Any:
        rest = self.scale * self.scale * (1 - self.leverage)
        return rest if self.pivots is None else rest + squared_norms(self.pivot_whitener)

    def precision(self) -> Any:
        explained = la.gram(la.transposed(self._basis * la.with_axis(self.scale, 0)))
        rest = la.diagonal_matrix(self.scale * self.scale) - explained
        return rest + la.gram(la.transposed(self.pivot_whitener))


def in_float64(factor: Any, diagonal: Any) -> tuple[Any, Any]:
    """Both in float64, over their common batch."""
    batch = np.broadcast_shapes(factor.shape[:-2], diagonal.shape[:-1])
    factor, diagonal = as_dtype(factor, np.float64), as_dtype(diagonal, np.float64)
    return la.spread(factor, (*batch, factor.shape[-2])), la.spread(diagonal, batch)
