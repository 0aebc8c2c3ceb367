"""The Dirichlet distribution."""

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.constraints import simplex_tolerance
from chainprob.distributions._bases.concentrations import Concentrations, total_of
from chainprob.distributions._bases.gamma import slope_by_shape
from chainprob.distributions._bases.multivariate import check_comparable
from chainprob.distributions._bases.vectors import column, penalised, penalty_unless, total_if
from chainprob.distributions._core.free_laws import log_gamma_log_density
from chainprob.functions import node_for, sum_last, without_slope_at_zero
from chainprob.kernels import (
    FLOAT64,
    NAN,
    Expr,
    Program,
    Shape,
    derivative,
    digamma_excess,
    formula,
    frozen,
    gamma_divergence,
    gamma_entropy,
    log_factorial_excess,
    log_gamma_density,
    ops,
    run,
)
from chainprob.transforms import Point, Shares


def _row_facts(x: Expr, alpha: Expr, tolerance: Expr) -> tuple[Expr, Expr]:
    """How far a row's sum is from 1, and its penalty."""
    # A factor of 0 rules out the whole row here, before it can meet an infinite one in the sum.
    slack = total_if((x > 0) | ((x == 0) & (alpha <= 1)), x) - 1
    return slack, penalty_unless(abs(slack) <= tolerance, slack)


_ROW_FACTS = Program.trace(_row_facts, 3)


@formula
def _term(alpha: Expr, x: Expr, total: Expr, shared: Expr) -> Expr:
    log_total = ops.log(total)
    return log_gamma_density(alpha, total * x, log_total + ops.log(x)) + log_total + shared


@_term.partials
def _(alpha: Expr, x: Expr, total: Expr, shared: Expr) -> tuple[Any, ...]:
    # These are the whole row's derivatives, so none is left for the total or the shared part.
    by_alpha = slope_by_shape(alpha, total * x, ops.log(total) + ops.log(x)) + digamma_excess(total)
    return ops.where(x == 0, 0, by_alpha), ops.quotient(alpha - 1, x), 0, 0


@formula
def _dirichlet_log_prob(
    alpha: Expr, x: Expr, total: Expr, slack: Expr, part: Expr, penalty: Expr
) -> Expr:
    shared = part * (log_factorial_excess(total) - ops.log(total) + total * slack)
    return penalised(_term(alpha, x, total, frozen(shared)), penalty, total)


@formula(float64=True)
def _log_shares_log_prob(alpha: Expr, log_x: Expr, total: Expr, part: Expr) -> Expr:
    log_total = ops.log(total)
    whole = log_total - log_factorial_excess(total)
    return log_gamma_log_density(alpha, log_total + log_x) - part * whole


@formula(float64=True)
def _dirichlet_entropy(alpha: Expr, total: Expr, part: Expr) -> Expr:
    return gamma_entropy(alpha) - part * gamma_entropy(total) - (1 - part) * ops.digamma(total)


@_dirichlet_entropy.partials
def _(alpha: Expr, total: Expr, part: Expr) -> tuple[Any, ...]:
    by_total = derivative(gamma_entropy(total) + (1 / part - 1) * ops.digamma(total), total)
    return derivative(gamma_entropy(alpha), alpha) - by_total, 0, 0


@formula(float64=True)
def _dirichlet_mean(alpha: Expr, total: Expr) -> Expr:
    return alpha / total


@formula(float64=True)
def _dirichlet_variance(alpha: Expr, total: Expr, rest: Expr) -> Expr:
    return alpha / total * (rest / total) / (total + 1)


@formula(float64=True)
def _dirichlet_covariance(row: Expr, other: Expr, same: Expr, total: Expr, rest: Expr) -> Expr:
    return _dirichlet_variance(row, total, ops.where(same != 0, rest, -other))


@formula
def _mode_weight(alpha: Expr, largest: Expr, total: Expr) -> Expr:
    weight = ops.where(largest > 1, ops.maximum(alpha - 1, 0), alpha == largest)
    return ops.where(total == total, weight, NAN)


@formula
def _normalised(weight: Expr, total: Expr) -> Expr:
    return weight / total


@formula(float64=True)
def _dirichlet_draw(log_share: Expr) -> Expr:
    return ops.maximum(ops.exp(log_share), ops.limit("tiny"))


@formula(float64=True)
def _dirichlet_kl(p: Expr, q: Expr, p_total: Expr, q_total: Expr, part: Expr) -> Expr:
    # With scales that equate the two totals' means, no term is much larger than the answer.
    scales = q_total / p_total, ops.log_ratio(q_total, p_total)
    return gamma_divergence(p, q, *scales) - part * gamma_divergence(p_total, q_total, *scales)


@_dirichlet_kl.partials
def _(p: Expr, q: Expr, p_total: Expr, q_total: Expr, part: Expr) -> tuple[Any, ...]:
    # The whole row's derivatives again. The row's sum does not depend on the scales.
    scales = frozen(q_total / p_total), frozen(ops.log_ratio(q_total, p_total))
    own, whole = gamma_divergence(p, q, *scales), gamma_divergence(p_total, q_total, *scales)
    by_p = derivative(own, p) - derivative(whole, p_total)
    return by_p, derivative(own, q) - derivative(whole, q_total), 0, 0, 0


class Dirichlet(Concentrations):
    r"""The distribution of a probability vector.

    .. math:: p(x) = \frac{\Gamma(\sum_i \alpha_i)}{\prod_i \Gamma(\alpha_i)}
        \prod_i x_i^{\alpha_i - 1}

    In the mode, classes with :math:`\alpha_i \le 1` get nothing, unless all have: then the
    largest share it. Where one factor of the density is 0 and another is infinite, it is 0.

    >>> D.Dirichlet([2, 2]).log_prob([3, 3]).item()
    -inf
    """

    domain = constraints.simplex
    support = "[0, 1]"
    has_rsample = True

    def __init__(self, alpha: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"alpha": alpha}, validate_args)

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        alpha = d.alpha
        # Data may carry the rounding of its own dtype or of the parameters'.
        dtypes = [dtype for dtype in (x.dtype, alpha.dtype) if dtype.kind == "f"]
        tolerance = np.array(simplex_tolerance(min(dtypes), x.shape[-1]))
        arrays = x.array, alpha.array, _arrays.constant(tolerance, d._parameters.device).array
        slack, penalty = run(_ROW_FACTS, arrays, FLOAT64, _arrays.broadcast((x.shape, alpha.shape)))
        operands = alpha, x, total_of(alpha), slack, d._class_share(), penalty
        total = d._each(_dirichlet_log_prob, *operands, summed=1, only_for_slopes=["total"])
        return without_slope_at_zero(total)

    def _log_prob_at(self, point: Point) -> Variable | None:
        if not isinstance(point, Shares):
            return None
        operands = self.alpha, point.free, total_of(self.alpha), self._class_share()
        return without_slope_at_zero(self._each(_log_shares_log_prob, *operands, summed=1))

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point:
        return Shares(self._log_shares(*self._noise_for(sample_shape, rng)), self._parameters.dtype)

    @property
    def mean(self) -> Variable:
        return self._each(_dirichlet_mean, self.alpha, total_of(self.alpha))

    @property
    def variance(self) -> Variable:
        return self._each(_dirichlet_variance, self.alpha, *self._total_and_rest())

    @property
    def covariance(self) -> Variable:
        return self._each_pair(_dirichlet_covariance, self.alpha, *self._total_and_rest())

    @property
    def mode(self) -> Variable:
        alpha = self.alpha
        with chainer.backends.cuda.get_device_from_array(alpha.array):
            largest = alpha.array.max(axis=-1, keepdims=True)
        weight = self._each(_mode_weight, alpha, largest, total_of(alpha))
        return self._each(_normalised, weight, column(sum_last(weight, 1)))

    @property
    def entropy(self) -> Variable:
        operands = self.alpha, total_of(self.alpha), self._class_share()
        return self._each(_dirichlet_entropy, *operands, summed=1, only_for_slopes=["total"])

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._each(_dirichlet_draw, self._log_shares(shape, noise))


@register_kl(Dirichlet, Dirichlet)
def _kl(p: Dirichlet, q: Dirichlet) -> Variable:
    shape = (*check_comparable(p, q), 1)
    operands = p.alpha, q.alpha, total_of(p.alpha), total_of(q.alpha), p._class_share()
    node = node_for(_dirichlet_kl)
    node.only_for_slopes = "p_total", "q_total"
    return node.over(operands, shape, 1)
