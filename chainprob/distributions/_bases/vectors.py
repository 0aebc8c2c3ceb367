"""What the families of vectors share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob.constraints import simplex_tolerance
from chainprob.distributions._core.parametric import Parametric
from chainprob.functions import algebra, node_for, row_totals
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Formula, formula, ops, row_sum


def column(x: Variable) -> Variable:
    return algebra.with_axis(x, 0)


def rounding_allowed(x: Variable, dtype: np.dtype, extent: Any = 1) -> Any:
    """How far off rounding can leave the sum of a row of ``x``, whose sizes add up to ``extent``.

    Data may carry the rounding of its own dtype or of the parameters'. Among the smallest numbers,
    that no longer shrinks with the entries.
    """
    coarse, size = min(dtype, x.dtype) if x.dtype.kind == "f" else dtype, x.shape[-1]
    least = float(np.finfo(coarse).smallest_subnormal)
    return simplex_tolerance(coarse, size) * extent + size * least


def _dominates(weight: Expr, total: Expr) -> Expr:
    return weight > 0.75 * total


@formula
def _unless_dominant(weight: Expr, total: Expr) -> Expr:
    return ops.where(_dominates(weight, total), 0, weight)


@formula
def _rest(weight: Expr, total: Expr, others: Expr) -> Expr:
    return ops.where(_dominates(weight, total), others, total - weight)


def sum_of_others(weight: Variable, total: Variable) -> Variable:
    """``total - weight`` in float64, with its digits where one class has nearly all the weight."""
    others = row_totals(_unless_dominant, (weight, total), FLOAT64)
    return node_for(_rest).over((weight, total, others), dtype=FLOAT64)


class OverClasses(Parametric):
    """A family whose event has one entry for each class."""

    def _class_share(self) -> Variable:
        """Each class's share of a term that belongs to the whole row."""
        return _arrays.constant(np.array(1 / self.event_shape[0]), self._parameters.device)

    def _each(
        self, rule: Formula, *operands: Any, summed: int = 0, only_for_slopes: Sequence[str] = ()
    ) -> Variable:
        node, shape = node_for(rule), self._batch_shape + self.event_shape
        node.only_for_slopes = only_for_slopes
        return node.over(operands, shape, summed, self._parameters.dtype)

    def _each_pair(self, rule: Formula, weight: Variable, *columns: Any) -> Variable:
        """Apply ``rule(weight_i, weight_j, i == j, *columns)`` to every pair of classes."""
        (size,) = self.event_shape
        same = _arrays.constant(np.eye(size, dtype=bool), self._parameters.device)
        operands = column(weight), weight[..., None, :], same, *(c[..., None] for c in columns)
        return node_for(rule).over(operands, (*self._batch_shape, size, size))


def total_if(valid: Expr, x: Expr) -> Expr:
    """A row's sum: NaN if it holds NaN, else infinite if an entry is not valid."""
    return row_sum(ops.rarely(~valid, ops.where(x == x, INF, x), x))


def penalty_unless(valid: Expr, total: Expr) -> Expr:
    """To add to a row's log-probability: 0 if it is valid, NaN for NaN data, else -inf."""
    return ops.where(valid, 0, ops.where(total == total, -INF, NAN))


def penalised(value: Expr, penalty: Expr, parameter_check: Expr) -> Expr:
    """Apply a row's penalty, with no gradient, unless the parameters are NaN."""
    impossible = (penalty == -INF) & (parameter_check == parameter_check)
    return ops.rarely(impossible, -INF, value * (1 + penalty))
