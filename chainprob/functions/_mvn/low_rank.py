"""The log-density of the multivariate normal whose covariance is ``W W' + D``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import module_of
from chainprob.functions._linalg import _algebra as la
from chainprob.functions._linalg import _stacks
from chainprob.functions._linalg._fold import as_stack, fold_for, packed
from chainprob.functions._linalg._stacks import multiply, transposed
from chainprob.functions._mvn.base import LOG_2PI, GaussianLogProb, replaced, squared_norms
from chainprob.functions._mvn.thin import ThinWoodbury
from chainprob.functions._mvn.woodbury import Woodbury, in_float64
from chainprob.kernels import Expr, cast, formula, use_specialised

_THIN = 16


@formula
def _scaled_square(x: Expr, scale: Expr) -> Expr:
    return (x * scale) * (x * scale)


@formula
def _weighted_square(x: Expr, weight: Expr) -> Expr:
    return weight * x * x


class LowRankMVNLogProb(GaussianLogProb):
    """The low-rank normal's log-density, applied to ``(loc, cov_factor, cov_diag, x)``.

    No array of N by N is made. Whatever depends only on the parameters is computed in float64.
    """

    input_names = ("loc", "cov_factor", "cov_diag", "x")
    parts: Any

    def compute(self, *inputs: Any) -> tuple[Any]:
        loc, factor, diagonal, x = inputs
        if factor.ndim < 2 or diagonal.shape[-1:] != factor.shape[-2:-1]:
            raise ValueError(
                f"{self.label}: cov_factor and cov_diag must have shapes (..., n, m) and (..., n), "
                f"not {factor.shape} and {diagonal.shape}"
            )
        batches = {
            f"cov_factor {factor.shape} with batch": factor.shape[:-2],
            f"cov_diag {diagonal.shape} with batch": diagonal.shape[:-1],
        }
        self.batch, size = _arrays.broadcast_shape(self.label, batches), factor.shape[-2]
        self.check_points(size, batches, loc, x)
        xp, dtype, self.fold = module_of(x), x.dtype, fold_for(self.batch, self.shape)
        self.factor_ok = xp.isfinite(factor).all(axis=(-2, -1))
        self.diagonal_ok = ((diagonal > 0) & (diagonal < math.inf)).all(axis=-1)
        ok = self.factor_ok & self.diagonal_ok
        if not _stacks.surely(ok):
            factor = xp.where(self.factor_ok[..., None, None], factor, dtype.type(1))
            diagonal = xp.where(self.diagonal_ok[..., None], diagonal, dtype.type(1))
        given = loc, factor, diagonal, x
        distance, kept = self._explain_in_loops(*given) or self._explain(*given)
        value = -0.5 * distance - 0.5 * (self.parts.logdet() + size * LOG_2PI)[:, None]
        value = self.with_edges(self.fold.unfold(value[:, :, None])[..., 0], ok, loc, x)
        if self.gate is not None:
            ordinary = self.fold.fold(self.gate[..., None]) == 1
            kept = [packed(xp.where(ordinary, array, dtype.type(0))) for array in kept]
        self.kept, self.is_finished = kept, False
        return (value,)

    def _explain(self, loc: Any, factor: Any, diagonal: Any, x: Any) -> tuple[Any, list[Any]]:
        """Each point's squared distance, and what its gradient needs."""
        (factor, diagonal), dtype = in_float64(factor, diagonal), x.dtype
        factor = as_stack(factor)
        self.parts = parts = Woodbury.cheapest(factor, diagonal.reshape(factor.shape[:2]))
        parts.keep_only_for_gradients()

        # The distance is a sum of squares, which a rounding error in the latent mean hardly moves.
        unexplained, scale = self.fold.gather(x, less=loc), cast(parts.scale, dtype)[:, None]
        latent = multiply(unexplained, cast(parts.gain, dtype))
        _stacks.add_product(unexplained, -1.0, latent, transposed(cast(factor, dtype)))
        distance = la.each(_scaled_square, unexplained, scale, summed=1) + squared_norms(latent)
        kept = [unexplained, latent]
        if parts.pivots is not None:
            surprise = packed(multiply(unexplained, transposed(cast(parts.pivots, dtype))))
            kept.append(_stacks.solve(cast(parts.pivot_root, dtype), surprise))
            distance += squared_norms(kept[-1])
        return distance, kept

    def _explain_in_loops(self, loc: Any, factor: Any, diagonal: Any, x: Any) -> Any:
        """The same by compiled loops, or None where they do not apply."""
        size, rank = factor.shape[-2:]
        is_thin = 0 < rank <= _THIN and size >= _THIN * rank
        is_shared = self.fold.count == 1 and loc.size == size
        if not (isinstance(x, np.ndarray) and is_thin and is_shared and use_specialised(x.size)):
            return None
        self.parts = ThinWoodbury(factor.reshape(size, rank), diagonal.reshape(size))
        if not self.parts.is_accurate:
            return None
        *kept, distance = self.parts.explain(x.reshape(-1, size), loc.reshape(size))
        return distance[None], [array[None] for array in kept]

    def _precision(self) -> Any:
        dtype, scale = self.kept[0].dtype, self.parts.scale
        return cast(module_of(scale).minimum(scale**2, float(np.finfo(dtype).max)), dtype)

    def _solved(self) -> tuple[Any, Any]:
        """The precision times each residual, and each latent mean, made in place on first need."""
        (solution, latent, *surprise), parts = self.kept, self.parts
        if not self.is_finished:
            self.is_finished, dtype = True, solution.dtype
            solution *= self._precision()[:, None]
            if surprise:
                whitener = transposed(cast(parts.pivot_whitener, dtype))
                _stacks.add_product(solution, 1.0, surprise[0], whitener)
                latent += multiply(surprise[0], cast(parts.pivot_gain(), dtype))
        return solution, latent

    def gradients(self, wanted: Any, inputs: Any, weight: Any) -> Sequence[Any]:
        (unexplained, latent, *_), parts = self.kept, self.parts
        weight = packed(self.fold.fold(weight[..., None]))
        total = weight.sum(axis=1, dtype=np.float64)
        pooled_shape = np.broadcast_shapes(inputs[0].shape[:-1], self.batch)
        pooled = 3 not in wanted and math.prod(pooled_shape) == len(weight)
        if pooled and not (self.is_finished or isinstance(parts, Woodbury)):
            given = unexplained[0], latent[0], self._precision()[0], weight[0]
            by_loc, by_factor, squares = parts.sum_gradients(*given)
        else:
            by_loc, by_factor, squares = self._sums(wanted, weight, total, pooled=pooled)
        size, by_diagonal = unexplained.shape[2], None
        if pooled:
            by_loc = by_loc.reshape(*pooled_shape, size)
        if 1 in wanted:
            by_factor = by_factor.reshape(*self.batch, size, latent.shape[2])
        if 2 in wanted:
            by_diagonal = cast(0.5 * (squares - total * parts.precision_diagonal()), weight.dtype)
            by_diagonal = by_diagonal.reshape(*self.batch, size)
        return by_loc, by_factor, by_diagonal, -by_loc if 3 in wanted else None

    def _sums(self, wanted: Any, weight: Any, total: Any, *, pooled: bool) -> tuple[Any, Any, Any]:
        """The gradients by ``loc`` and the factor, and the weighted squares of the solutions."""
        (solution, latent), parts = self._solved(), self.parts
        by_factor = squares = None
        if 1 in wanted or pooled:  # one pass over the points serves both
            right = module_of(weight).concatenate([latent * weight, weight], axis=2)
            sums = multiply(transposed(solution), right)
        by_loc = packed(sums[:, :, -1]) if pooled else self.fold.unfold(solution * weight)
        if 1 in wanted:
            expected = parts.gain  # the precision times the factor
            if parts.pivots is not None:
                expected = expected + multiply(parts.pivot_whitener, parts.pivot_gain())
            by_factor = packed(cast(sums[:, :, :-1] - total[:, :, None] * expected, weight.dtype))
        if 2 in wanted:
            shape = len(solution), 1, solution.shape[2]
            squares = la.each_to(_weighted_square, shape, solution, weight)[:, 0]
        return by_loc, by_factor, squares

    def on_graph(self, residual: Variable, *spread: Variable) -> Variable:
        factor = replaced(spread[0], self.factor_ok, 1, 2)
        parts = Woodbury(*in_float64(factor, replaced(spread[1], self.diagonal_ok, 1, 1)))
        return (parts.quadratic(residual) + parts.logdet()) * -0.5
