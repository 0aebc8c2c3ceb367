"""Gaussian factors packed as one matrix ``M``: ``log f(x) = -v' M v / 2``, where ``v = (x, 1)``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import chainer
import chainer.functions as F
from chainer import Variable

from chainprob.contraction._replay import Affine
from chainprob.contraction._semirings import LOG
from chainprob.contraction._steps import Arrays, Context, Step
from chainprob.functions import (
    LOG_2PI,
    cholesky,
    flipped,
    node_for,
    plus,
    product,
    solve_triangular,
    symmetrize,
)
from chainprob.kernels import FLOAT64, Expr, formula, ops

Spans: TypeAlias = Sequence[range]


def _moves(spans: Spans) -> list[tuple[slice, slice]]:
    """Where each span lies, and where it lands when the spans are laid end to end."""
    moves, at = [], 0
    for span in spans:
        moves.append((slice(span.start, span.stop), slice(at, at + len(span))))
        at += len(span)
    return moves


@dataclass(frozen=True)
class _Blocks(Step):
    """Gathers some rows and columns of matrices of shape ``whole``, by slices."""

    rows: Spans
    columns: Spans
    whole: tuple[int, int]

    def _copy(self, xp: Any, x: Any, shape: tuple[int, ...], source: int) -> Arrays:
        y, target = xp.zeros((*x.shape[:-2], *shape), FLOAT64), 1 - source
        for i in _moves(self.rows):
            for j in _moves(self.columns):
                y[..., i[target], j[target]] = x[..., i[source], j[source]]
        return (y,)

    def forward(self, context: Context, inputs: Arrays) -> tuple[Arrays, Any]:
        shape = sum(map(len, self.rows)), sum(map(len, self.columns))
        return self._copy(context.xp, inputs[0], shape, 0), None

    def backward(self, context: Context, saved: Any, needed: Sequence[bool], gs: Arrays) -> Arrays:
        return self._copy(context.xp, gs[0], self.whole, 1)


def take(matrix: Variable, rows: Spans, columns: Spans) -> Variable:
    step = _Blocks(rows, columns, matrix.shape[-2:])
    return Affine(Context(matrix.xp, LOG, FLOAT64), step).apply((matrix,))[0]


def place(matrix: Variable, rows: Spans, columns: Spans, whole: tuple[int, int]) -> Variable:
    """Zeros of shape ``whole``, from which ``take`` would give ``matrix``."""
    step = _Blocks(rows, columns, whole)
    return Affine(Context(matrix.xp, LOG, FLOAT64), step, transposed_for=1).apply((matrix,))[0]


def gram(matrix: Variable) -> Variable:
    return product(flipped(matrix), matrix)


def add_to_corner(packed: Variable, amount: Variable) -> Variable:
    """Lower ``log f`` by half of ``amount``, whose shape is (..., 1, 1)."""
    size = packed.shape[-1]
    corner = [range(size - 1, size)]
    return plus(packed, place(amount, corner, corner, (size, size)))


@formula
def _log_volume(entry: Expr, on_diagonal: Expr, sign: Expr) -> Expr:
    return ops.where(on_diagonal != 0, 2 * ops.log(entry) + sign * LOG_2PI, 0)


def log_volume(root: Variable, sign: int) -> Variable:
    """``logdet(root @ root') + sign * n * log(2 pi)``, with shape (..., 1, 1)."""
    with chainer.using_device(root.device):
        constants = root.xp.eye(root.shape[-1]), root.xp.full((), sign, FLOAT64)
    total = node_for(_log_volume).over((root, *constants), summed_axes=2)
    return F.reshape(total, (*total.shape, 1, 1))


def checked_cholesky(matrix: Variable, complaint: str) -> Variable:
    """The factor of the symmetric part. Outside debug mode, a GPU gives NaN and does not raise."""
    try:
        return cholesky(symmetrize(matrix))
    except ValueError as error:
        raise ValueError(complaint) from error


def eliminate_first(packed: Variable, count: int, integrate: bool, complaint: str) -> Variable:
    """Integrate, or else maximise, over the first ``count`` coordinates."""
    gone, kept = [range(count)], [range(count, packed.shape[-1])]
    root = checked_cholesky(take(packed, gone, gone), complaint)
    explained = gram(solve_triangular(root, take(packed, gone, kept)))
    rest = plus(take(packed, kept, kept), -explained)
    return add_to_corner(rest, log_volume(root, -1)) if integrate else rest
