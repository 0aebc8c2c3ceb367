"""The Dirichlet distribution."""

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._cache import cached_property
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.constraints._vectors import simplex_tolerance
from chainprob.distributions._fused import kl_shape
from chainprob.distributions._parametric import Parametric, parameter
from chainprob.distributions._vectors import (
    FLOAT64,
    check_length,
    class_share,
    column,
    penalised,
    penalty_unless,
    total_if,
    total_of,
)
from chainprob.functions._elementwise import node_for, sum_last
from chainprob.functions._gamma_sampler import log_standard_gamma
from chainprob.functions._log_space import without_slope_at_zero
from chainprob.functions._softmax import log_softmax
from chainprob.kernels import Expr, Formula, formula, ops
from chainprob.kernels._elementary import NAN
from chainprob.kernels._formula import frozen
from chainprob.kernels._gamma import (
    digamma_excess,
    gamma_divergence,
    gamma_entropy,
    log_factorial_excess,
    log_gamma_density,
)
from chainprob.kernels._layout import Shape
from chainprob.kernels._program import Program
from chainprob.kernels._run import run


def _row_facts(x: Expr, tolerance: Expr) -> tuple[Expr, Expr]:
    """How far a row's sum is from 1, and its penalty."""
    slack = total_if(x >= 0, x) - 1
    return slack, penalty_unless(abs(slack) <= tolerance, slack)


_ROW_FACTS = Program.trace(_row_facts, 2)


@formula
def _term(alpha: Expr, x: Expr, total: Expr, shared: Expr) -> Expr:
    log_total = ops.log(total)
    return log_gamma_density(alpha, total * x, log_total + ops.log(x)) + log_total + shared


@_term.partials
def _(alpha: Expr, x: Expr, total: Expr, shared: Expr) -> tuple[Any, ...]:
    # These are the whole row's derivatives, so none is left for the total or the shared part.
    by_alpha = ops.log_ratio(total * x, alpha) + digamma_excess(total) - digamma_excess(alpha)
    return ops.where(x == 0, 0, by_alpha), ops.quotient(alpha - 1, x), 0, 0


@formula
def _dirichlet_log_prob(
    alpha: Expr, x: Expr, total: Expr, slack: Expr, part: Expr, penalty: Expr
) -> Expr:
    shared = part * (log_factorial_excess(total) - ops.log(total) + total * slack)
    return penalised(_term(alpha, x, total, frozen(shared)), penalty, total)


@formula(float64=True)
def _dirichlet_entropy(alpha: Expr, total: Expr, part: Expr) -> Expr:
    return gamma_entropy(alpha) - part * gamma_entropy(total) - (1 - part) * ops.digamma(total)


@formula(float64=True)
def _dirichlet_mean(alpha: Expr, total: Expr) -> Expr:
    return alpha / total


@formula(float64=True)
def _dirichlet_variance(alpha: Expr, total: Expr) -> Expr:
    return alpha / total * ((total - alpha) / total) / (total + 1)


@formula(float64=True)
def _dirichlet_covariance(row: Expr, other: Expr, total: Expr, same: Expr) -> Expr:
    return row / total * ((same * total - other) / total) / (total + 1)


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


class Concentrations(Parametric):
    """The base of the families that take a vector ``alpha``."""

    alpha = parameter(
        constraints.Independent(constraints.positive, 1), "The concentrations, along the last axis."
    )

    @cached_property
    def alpha0(self) -> Variable:
        """The sum of the concentrations."""
        return sum_last(self.alpha, 1)

    @property
    def event_shape(self) -> Shape:
        return self._parameters.given["alpha"].shape[-1:]

    def _check_event_shapes(self) -> None:
        if self.event_shape == (0,):
            raise ValueError(f"{type(self).__name__}: alpha of shape {self.alpha.shape} is empty")

    def _each(self, rule: Formula, *operands: Any, summed: int = 0) -> Variable:
        shape = self._batch_shape + self.event_shape
        return node_for(rule).over(operands, shape, summed, self._parameters.dtype)

    def _log_shares(self, shape: Shape, noise: Noise) -> Variable:
        """The logarithms of a Dirichlet draw, in float64."""
        return log_softmax(log_standard_gamma(self.alpha, shape + self.event_shape, noise, FLOAT64))

    def _pairs(self, rule: Formula, *columns: Variable) -> Variable:
        """Apply ``rule(alpha_i, alpha_j, total, i == j, *columns)`` to every pair of classes."""
        alpha, (size,) = self.alpha, self.event_shape
        same = _arrays.constant(np.eye(size, dtype=bool), self._parameters.device)
        operands = column(alpha), alpha[..., None, :], column(total_of(alpha)), same
        shape = (*self._batch_shape, size, size)
        return node_for(rule).over((*operands, *map(column, columns)), shape)


class Dirichlet(Concentrations):
    r"""The distribution of a probability vector.

    .. math:: p(x) = \frac{\Gamma(\sum_i \alpha_i)}{\prod_i \Gamma(\alpha_i)}
        \prod_i x_i^{\alpha_i - 1}

    In the mode, classes with :math:`\alpha_i \le 1` get nothing, unless all have: then the
    largest share it.

    >>> D.Dirichlet([2, 2]).log_prob([3, 3]).item()
    -inf
    """

    domain = constraints.simplex
    support = "[0, 1]"
    has_rsample = True

    def __init__(self, alpha: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"alpha": alpha}, validate_args)

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._meet(x, "log_prob")
        check_length(self, x, self.event_shape[0])
        # Data may carry the rounding of its own dtype or of the parameters'.
        dtypes = [dtype for dtype in (x.dtype, d.alpha.dtype) if dtype.kind == "f"]
        tolerance = np.array(simplex_tolerance(min(dtypes), x.shape[-1]))
        operands = x.array, _arrays.constant(tolerance, d._parameters.device).array
        slack, penalty = run(_ROW_FACTS, operands, FLOAT64, x.shape)
        rows = slack, class_share(d), penalty
        total = d._each(_dirichlet_log_prob, d.alpha, x, total_of(d.alpha), *rows, summed=1)
        return without_slope_at_zero(total)

    @property
    def mean(self) -> Variable:
        return self._each(_dirichlet_mean, self.alpha, total_of(self.alpha))

    @property
    def variance(self) -> Variable:
        return self._each(_dirichlet_variance, self.alpha, total_of(self.alpha))

    @property
    def covariance(self) -> Variable:
        return self._pairs(_dirichlet_covariance)

    @property
    def mode(self) -> Variable:
        alpha = self.alpha
        with chainer.backends.cuda.get_device_from_array(alpha.array):
            largest = alpha.array.max(axis=-1, keepdims=True)
        weight = self._each(_mode_weight, alpha, largest, total_of(alpha))
        return self._each(_normalised, weight, column(sum_last(weight, 1)))

    @property
    def entropy(self) -> Variable:
        return self._each(
            _dirichlet_entropy, self.alpha, total_of(self.alpha), class_share(self), summed=1
        )

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._each(_dirichlet_draw, self._log_shares(shape, noise))


@register_kl(Dirichlet, Dirichlet)
def _kl(p: Dirichlet, q: Dirichlet) -> Variable:
    if p.event_shape != q.event_shape:
        raise ValueError(
            f"kl_divergence: p has event shape {p.event_shape} but q has {q.event_shape}"
        )
    operands = p.alpha, q.alpha, total_of(p.alpha), total_of(q.alpha), class_share(p)
    return node_for(_dirichlet_kl).over(operands, (*kl_shape(p, q), 1), 1)
