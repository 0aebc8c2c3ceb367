"""What the Wishart and its inverse share.

Both are functions of Bartlett's lower triangle: standard normals below a diagonal whose entry in
row ``i`` is the root of a chi-squared draw with ``df - i`` degrees of freedom.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, surely
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import (
    CheckedParameters,
    Multivariate,
    check_comparable,
    divergence,
)
from chainprob.distributions._core.free_laws import log_gamma_log_density
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.functions import (
    COVARIANCE,
    Root,
    as_dtype,
    factorise,
    kept_where,
    log_standard_gamma,
    pack_tril,
    plus,
    replaced,
    succeeded,
    unpack_tril,
)
from chainprob.functions import algebra as la
from chainprob.kernels import Expr, Formula, Shape, formula, log_gamma_kernel, ops
from chainprob.transforms import LowerCholesky, Point, PositiveDefinite, is_made_by, positive_exp

LOG_2, LOG_PI = math.log(2), math.log(math.pi)


@formula
def _chi(log_gamma: Expr) -> Expr:
    # Held off 0, so that the triangle can be inverted.
    return ops.exp(ops.maximum(0.5 * (log_gamma + LOG_2), 0.4 * ops.log(ops.limit("tiny"))))


def chi_draws(half_df: Variable, shape: Shape, noise: Noise) -> Variable:
    return la.each(_chi, log_standard_gamma(half_df, shape, noise))


@formula(float64=True)
def _diagonal_log_prob(above: Expr, below: Expr, df: Expr, row: Expr) -> Expr:
    """One row's terms, for a diagonal entry of ``above / below``. They cancel at a large df."""
    log_half_square = 2 * ops.log_ratio(above, below) - LOG_2
    kernel = log_gamma_kernel(0.5 * (df - row), 0.5 * (above / below) ** 2, log_half_square)
    return kernel + 0.5 * row * (log_half_square - LOG_PI)


@formula(float64=True)
def _free_diagonal_log_prob(free: Expr, scale: Expr, df: Expr, row: Expr, sign: Expr) -> Expr:
    """The same for the logarithm of an entry, with the Jacobian. ``sign`` is -1 for the inverse."""
    shift = -2 * sign * ops.log(scale) - LOG_2
    kernel = log_gamma_log_density(0.5 * (df - row), 2 * sign * free + shift)
    return kernel + 0.5 * row * (2 * (sign - 1) * free + shift - LOG_PI) + LOG_2


@formula
def _minus_half_square(x: Expr) -> Expr:
    return -0.5 * x * x


@formula
def _with_diagonal(x: Expr, diagonal: Expr, identity: Expr) -> Expr:
    return ops.where(identity != 0, diagonal, x)


@formula
def _shape_divergence(p_df: Expr, q_df: Expr, row: Expr) -> Expr:
    p, q = 0.5 * (p_df - row), 0.5 * (q_df - row)
    return ops.lgamma(q) - ops.lgamma(p) + (p - q) * ops.digamma(p)


class Bartlett(Multivariate):
    """Holds the degrees of freedom, and the scale matrix whole or by its Cholesky factor."""

    df = parameter(constraints.positive, r"The degrees of freedom, :math:`\nu > n - 1`.")
    scale_matrix = parameter(
        constraints.positive_definite,
        "The scale, :math:`S`.",
        otherwise=lambda d: d._other_form("scale_tril", "scale_matrix"),
    )
    scale_tril = parameter(
        constraints.lower_cholesky,
        "The Cholesky factor of :math:`S`.",
        otherwise=lambda d: d._other_form("scale_matrix", "scale_tril"),
    )

    _axes: ClassVar = {"scale_matrix": "nn", "scale_tril": "nn"}
    _event_axes = "nn"
    _is_inverse: ClassVar[bool]
    domain = constraints.positive_definite
    support = "positive definite"

    def __init__(
        self,
        df: ArrayLike,
        scale_matrix: ArrayLike = None,
        *,
        scale_tril: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        matrix = one_of(self, scale_matrix=scale_matrix, scale_tril=scale_tril)
        super().__init__({"df": df, **matrix}, validate_args)

    @property
    def _size(self) -> int:
        return self.event_shape[0]

    def _constraint(self, name: str) -> constraints.Constraint:
        if name == "df":
            return constraints.Interval(self._size - 1, math.inf, "neither")
        return super()._constraint(name)

    def _harmless_value(self, name: str) -> int:
        return self._size + 4

    def _root(self, checked: CheckedParameters) -> Root:
        return checked.root(self._given("scale_matrix", "scale_tril"))

    def _by_row(self, checked: CheckedParameters) -> tuple[Variable, Variable]:
        """``df``, and the number of each row, to broadcast together."""
        return la.with_axis(checked["df"], 0), checked.constant(lambda xp: xp.arange(self._size))

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        checked = CheckedParameters(d)
        coarsest = min(x.dtype, checked.working) if x.dtype.kind == "f" else checked.working
        x, known, finite = checked.real_points(x)
        factor = factorise(x.array, dtype=coarsest)
        with checked.context:
            inside = finite & succeeded(factor)
        point = Root.on_graph(COVARIANCE, replaced(x, inside, 0, 2), factor, inside)
        above, below = (d._root(checked), point) if self._is_inverse else (point, d._root(checked))
        diagonals = la.diagonal(above.triangle), la.diagonal(below.triangle)
        rows = la.each(_diagonal_log_prob, *diagonals, *d._by_row(checked), summed=1)
        off_diagonal = la.each(la.square, la.tril(below.relative(above), 0), summed=2)
        value = rows - (off_diagonal + point.logdet() * (self._size + 1)) * 0.5
        return checked.log_prob(value, known, inside)

    def _free_log_prob(self, checked: CheckedParameters, free: Variable) -> Variable:
        x, scale = Root(LowerCholesky().forward(free)), self._root(checked)
        sign = checked.constant(lambda xp: xp.full((), -1 if self._is_inverse else 1))
        diagonals = la.diagonal(unpack_tril(free)), la.diagonal(scale.triangle)
        rows = la.each(_free_diagonal_log_prob, *diagonals, *self._by_row(checked), sign, summed=1)
        relative = x.relative(scale) if self._is_inverse else scale.relative(x)
        return plus(rows, la.each(_minus_half_square, la.tril(relative, 0), summed=2))

    def _log_prob_at(self, point: Point) -> Variable | None:
        if not is_made_by(point, PositiveDefinite):
            return None
        checked = CheckedParameters(self)
        free = as_dtype(point.free, checked.working)
        value = self._free_log_prob(checked, free)
        with checked.context:
            inside = value.array > -math.inf
        if not surely(inside):  # what has overflowed would breed NaN in the gradients
            value = self._free_log_prob(checked, kept_where(free, inside[..., None]))
        return checked.log_prob(value, True, inside)

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point:
        checked, (shape, noise) = CheckedParameters(self), self._noise_for(sample_shape, rng)
        (df, row), scale = self._by_row(checked), self._root(checked).triangle
        # The inverse's factor is lower triangular only if the rows count the other way.
        half_df = (df - (self._size - 1 - row if self._is_inverse else row)) * 0.5
        log_chi = (log_standard_gamma(half_df, (*shape, self._size), noise) + LOG_2) * 0.5
        white = noise.normal(shape + self.event_shape, checked.dtype)
        below = checked.constant(lambda xp: xp.tril(white, -1))
        triangle = la.diagonal_matrix(la.each(positive_exp, log_chi)) + below
        if self._is_inverse:
            factor, log_chi = la.solve_rows(triangle, scale, True), -log_chi
        else:
            factor = la.matmul(scale, triangle)
        log_diagonal = la.diagonal_matrix(la.each(ops.log, la.diagonal(scale)) + log_chi)
        free = pack_tril(la.each(_with_diagonal, factor, log_diagonal, la.identity_like(factor)))
        return Point(PositiveDefinite(), checked.result(free, 1))

    def _draw_rows(self, root: Root, triangle: Variable) -> Variable:
        """A matrix whose transpose times itself is a draw."""
        raise NotImplementedError

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        checked, size = CheckedParameters(self), self._size
        df, row = self._by_row(checked)
        white = noise.normal(shape + self.event_shape, checked.dtype)
        diagonal = chi_draws((df - row) * 0.5, (*shape, size), noise)
        triangle = la.diagonal_matrix(diagonal) + checked.constant(lambda xp: xp.tril(white, -1))
        rows = self._draw_rows(self._root(checked), triangle)
        given, working = np.finfo(checked.dtype), np.finfo(checked.working)

        def into_range(xp: Any) -> Any:
            reach = abs(rows.array).max(axis=-2, keepdims=True)
            low, high = math.sqrt(given.tiny), math.sqrt(float(given.max) / (2 * size))
            return xp.minimum(xp.maximum(reach, low), high) / reach

        # Raising the diagonal by a few roundings keeps a nearly singular draw positive definite.
        margin = (2 + math.sqrt(size)) * float(given.eps + 2 * working.eps)
        x = la.gram(rows * checked.constant(into_range))
        return checked.result(x * checked.constant(lambda xp: 1 + margin * xp.eye(size)), 2)

    def _moment(self, rule: Formula) -> Variable:
        """``rule`` takes an entry of the scale, the two diagonal entries beside it, df and n."""
        checked = CheckedParameters(self)
        scale = self._root(checked).covariance()
        diagonal, df = la.diagonal(scale), la.with_axis(la.with_axis(checked["df"], 0), 0)
        beside = la.with_axis(diagonal, 0), la.with_axis(diagonal, 1)
        size = checked.constant(lambda xp: xp.full((), self._size))
        return checked.result(la.each(rule, scale, *beside, df, size), 2)

    def _entropy(self, rule: Formula) -> Variable:
        """``rule`` takes df, a row's number and n."""
        checked = CheckedParameters(self)
        size = checked.constant(lambda xp: xp.full((), self._size))
        rows = la.each(rule, *self._by_row(checked), size, summed=1)
        return checked.result(rows + self._root(checked).logdet() * (0.5 * (self._size + 1)))


def kl_between_bartletts(p: Bartlett, q: Bartlett) -> Variable:
    """Inverting both matrices leaves a divergence as it is, so one rule serves both families."""
    shape, first, second = check_comparable(p, q), CheckedParameters(p), CheckedParameters(q)
    above, below = p._root(first).astype(np.float64), q._root(second).astype(np.float64)
    if p._is_inverse:
        above, below = below, above
    p_df, q_df = as_dtype(first["df"], np.float64), as_dtype(second["df"], np.float64)
    dfs = la.with_axis(p_df, 0), la.with_axis(q_df, 0)
    rows = la.each(_shape_divergence, *dfs, p._by_row(first)[1], summed=1)
    twice = p_df * (below.relative_trace(above) - p._size) - q_df * (
        above.logdet() - below.logdet()
    )
    return divergence(twice * 0.5 + rows, first.gate(), second.gate(), shape, first.dtype)
