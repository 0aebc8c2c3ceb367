"""What the families of vectors share."""

from typing import Any

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._random import Noise
from chainprob.constraints._scalars import count
from chainprob.functions._elementwise import node_for
from chainprob.kernels import Expr, formula, ops
from chainprob.kernels._elementary import INF, NAN, row_sum
from chainprob.kernels._layout import Shape
from chainprob.kernels._program import Program
from chainprob.kernels._run import run

FLOAT64 = np.dtype(np.float64)


@formula(alpha=constraints.positive)
def _concentration_total(alpha: Expr) -> Expr:
    return alpha


def total_of(alpha: Variable) -> Variable:
    """The sum of positive concentrations in float64, with the last axis kept; NaN for a bad row."""
    return column(node_for(_concentration_total).over([alpha], summed_axes=1, dtype=FLOAT64))


def column(x: Variable) -> Variable:
    return F.reshape(x, (*x.shape, 1))


def class_share(owner: Any) -> Variable:
    """Each class's share of a term that belongs to the whole row."""
    return _arrays.constant(np.array(1 / owner.event_shape[0]), owner._parameters.device)


def check_length(owner: Any, x: Variable, length: int) -> None:
    if x.shape[-1:] != (length,):
        raise ValueError(
            f"{type(owner).__name__}.log_prob: x has shape {x.shape}, "
            f"but the event shape is ({length},)"
        )


def total_if(valid: Expr, x: Expr) -> Expr:
    """A row's sum: NaN if it holds NaN, else infinite if an entry is not valid."""
    return row_sum(ops.rarely(~valid, ops.where(x == x, INF, x), x))


def penalty_unless(valid: Expr, total: Expr) -> Expr:
    """To add to a row's log-probability: 0 if it is valid, NaN for NaN data, else -inf."""
    return ops.where(valid, 0, ops.where(total == total, -INF, NAN))


_COUNT_TOTAL = Program.trace(lambda x: total_if(count.holds(x), x), 1)
_COUNT_PENALTY = Program.trace(lambda total, n: penalty_unless(total == n, total), 2)


def count_penalty(owner: Any, x: Variable, n: Any) -> Any:
    """The penalty, as a column, for vectors of counts that must sum to ``n``."""
    shapes = {"x": x.shape[:-1], "batch": owner.batch_shape}
    _arrays.broadcast_shape(f"{type(owner).__name__}.log_prob", shapes)
    dtype = x.dtype if x.dtype == np.float32 else FLOAT64
    (total,) = run(_COUNT_TOTAL, [x.array], dtype, x.shape)
    shape = np.broadcast_shapes(total.shape, (*n.shape, 1))
    return run(_COUNT_PENALTY, [total, n[..., None]], dtype, shape)[0]


def penalised(value: Expr, penalty: Expr, parameter_check: Expr) -> Expr:
    """Apply a row's penalty, with no gradient, unless the parameters are NaN."""
    impossible = (penalty == -INF) & (parameter_check == parameter_check)
    return ops.rarely(impossible, -INF, value * (1 + penalty))


def split_trials(n: Any, p: Any, shape: Shape, noise: Noise) -> Any:
    """Multinomial counts in float64, by halving the classes: log2(classes) binomial draws."""
    xp, classes = noise.xp, p.shape[-1]
    with noise.context, np.errstate(all="ignore"):
        padded = xp.zeros((*p.shape[:-1], 1 << (classes - 1).bit_length()), np.float64)
        padded[..., :classes] = p
        levels = [padded]
        while levels[-1].shape[-1] > 1:
            levels.append(levels[-1][..., ::2] + levels[-1][..., 1::2])
        counts = xp.broadcast_to(n.astype(np.float64), shape)[..., None]
        for whole, parts in zip(levels[:0:-1], levels[-2::-1], strict=True):
            left = noise.binomial(counts, parts[..., ::2] / whole, counts.shape)
            pairs = xp.stack([left, counts - left], axis=-1)
            counts = pairs.reshape(*shape, 2 * counts.shape[-1])
        return counts[..., :classes]


@formula(n=count)
def _count_draws(counts: Expr, n: Expr, p: Expr) -> Expr:
    return ops.where(p == p, counts, NAN)


def as_count_draws(counts: Any, n: Any, p: Any, dtype: np.dtype) -> Variable:
    draws = node_for(_count_draws).over((counts, n[..., None], p), dtype=dtype)
    return Variable(draws.array, requires_grad=False)
