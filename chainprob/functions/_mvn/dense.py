"""The log-density of the multivariate normal with a dense matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from chainer import Variable

from chainprob._arrays import module_of
from chainprob.functions._linalg import _checks, _stacks
from chainprob.functions._linalg._fold import as_stack, fold_for, packed
from chainprob.functions._linalg._stacks import transposed
from chainprob.functions._mvn.base import LOG_2PI, GaussianLogProb, as_one_number, squared_norms
from chainprob.functions._mvn.root import COVARIANCE, PRECISION, TRIANGLE, Root, factor_of


class MVNLogProb(GaussianLogProb):
    """The multivariate normal's log-density, applied to ``(loc, matrix, x)``, which broadcast.

    The matrices are factorised as given, and all the points that share one go into one triangular
    solve. A matrix that is not valid gives NaN.

    Args:
        form: What the matrix is: ``"covariance_matrix"``, ``"precision_matrix"`` or
            ``"scale_tril"``, whose upper triangle is ignored.

    >>> inputs = np.zeros(2), np.eye(2), np.ones(2)
    >>> chainprob.functions.MVNLogProb("scale_tril").apply(inputs)[0].array.round(4).item()
    -2.8379
    """

    _factor: Any = None

    def __init__(self, form: str = COVARIANCE) -> None:
        if form not in (COVARIANCE, PRECISION, TRIANGLE):
            raise ValueError(
                f"MVNLogProb: form must be {COVARIANCE!r}, {PRECISION!r} or {TRIANGLE!r}, "
                f"not {form!r}"
            )
        self.form, self.input_names = form, ("loc", form, "x")

    def sharing(self, factor: Any) -> MVNLogProb:
        """Use a factor that is already known."""
        self._factor = factor
        return self

    def compute(self, *inputs: Any) -> tuple[Any]:
        loc, matrix, x = inputs
        _checks.check_square(f"{self.label}: {self.form}", matrix.shape)
        batch, size = matrix.shape[:-2], matrix.shape[-1]
        self.check_points(size, {f"{self.form} {matrix.shape} with batch": batch}, loc, x)
        xp, self.fold = module_of(x), fold_for(batch, self.shape)
        if self._factor is None or self.form == TRIANGLE:
            self._factor = factor_of(self.form, matrix, self.dtype)
        lower = packed(as_stack(self._factor))
        log_scale = _stacks.log_diagonal(lower)
        ok = log_scale == log_scale
        self.ok, self.lower = ok.reshape(batch), _stacks.or_identity(lower, ok)

        z = self.fold.gather(x, less=loc)
        if self.form == PRECISION:
            z, log_scale = _stacks.multiply(z, transposed(self.lower)), -log_scale
        else:
            z = _stacks.solve(self.lower, z)
        value = -0.5 * squared_norms(z) - (log_scale[:, None] + 0.5 * size * LOG_2PI)
        value = self.with_edges(self.fold.unfold(value[:, :, None])[..., 0], self.ok, loc, x)
        if self.gate is not None:
            z = xp.where(self.fold.fold(self.gate[..., None]) == 1, z, z.dtype.type(0))
        self.z = packed(z)
        return (value,)

    def _unwhitened(self, rows: Any) -> Any:
        """Carry gradients by whitened points, which this may overwrite, back to the points."""
        if self.form == PRECISION:
            return _stacks.multiply(rows, self.lower)
        return _stacks.solve(self.lower, packed(rows), transpose=True)

    def gradients(self, wanted: Any, inputs: Any, weight: Any) -> Sequence[Any]:
        loc, matrix, _ = inputs
        z, fold, batch = self.z, self.fold, matrix.shape[:-2]
        number, weight = as_one_number(weight), fold.fold(weight[..., None])
        total = weight.sum(axis=(1, 2), dtype=np.float64).astype(z.dtype)
        crowded = fold.width > z.shape[2]
        pooled_shape = np.broadcast_shapes(loc.shape[:-1], batch)
        # Sums over the points commute with the solve: then there is none to do for each point.
        pooled = crowded and 2 not in wanted and np.prod(pooled_shape) == fold.count
        by_loc = by_matrix = by_x = pull = None
        if not pooled:
            pull = self._unwhitened(z * (weight if number is None else number))
            by_loc = fold.unfold(pull)
            by_x = -by_loc if 2 in wanted else None
        elif 0 in wanted:
            by_loc = self._unwhitened(_stacks.multiply(packed(transposed(weight)), z))
            by_loc = by_loc.reshape(*pooled_shape, z.shape[2])
        if 1 in wanted:
            if crowded:
                by_matrix = self._from_scatter(_scatter(z, weight, number), total)
            elif self.form == TRIANGLE:
                by_matrix = _stacks.triangle_gradient(self.lower, pull, z, total)
            else:
                by_matrix = self._from_points(weight, number, total)
            by_matrix = by_matrix.reshape(matrix.shape)
        return by_loc, by_matrix, by_x

    def _from_scatter(self, scatter: Any, total: Any) -> Any:
        """The matrix's gradient, from how far the whitened points' scatter is from the identity."""
        excess = packed(scatter - total[:, None, None] * _stacks.identity_like(scatter))
        half = transposed(_stacks.solve(self.lower, excess, self.form != PRECISION))
        if self.form == TRIANGLE:
            return module_of(half).tril(half)
        whole = _stacks.solve(self.lower, packed(half), self.form != PRECISION)
        return _stacks.symmetric_part(whole) * (-0.5 if self.form == PRECISION else 0.5)

    def _from_points(self, weight: Any, number: float | None, total: Any) -> Any:
        """The same for a symmetric matrix with few points, as in a Gaussian process."""
        points = _stacks.solve(self.lower, self.z.copy(), self.form != PRECISION)
        if self.form == PRECISION:  # reversed, the triangle is an ordinary Cholesky factor
            inverse = _stacks.inverse(packed(transposed(self.lower)[:, ::-1, ::-1]))[:, ::-1, ::-1]
        else:
            inverse = _stacks.inverse(self.lower)
        excess = _scatter(points, weight, number)
        inverse *= total[:, None, None]
        excess -= inverse
        excess *= -0.5 if self.form == PRECISION else 0.5
        return _stacks.symmetric_part(excess)

    def on_graph(self, residual: Variable, *spread: Variable) -> Variable:
        root = Root.on_graph(self.form, spread[0], self._factor, self.ok)
        return (root.quadratic(residual) + root.logdet()) * -0.5


def _scatter(rows: Any, weight: Any, number: float | None) -> Any:
    """The weighted sum of each row's outer product with itself."""
    if number is None:
        return _stacks.multiply(transposed(rows * weight), rows)
    scatter = _stacks.gram(rows)
    scatter *= number
    return scatter
