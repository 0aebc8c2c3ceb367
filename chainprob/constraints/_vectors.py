"""Sets of vectors."""

from __future__ import annotations

import math
from typing import Any

import chainer
import numpy as np

from chainprob.constraints._base import Constraint, first_bad_entry
from chainprob.constraints._scalars import count, real
from chainprob.kernels import FLOAT64, Expr, Program, Shape, cast, ops, row_max, row_sum, run


def _per_row(program: Program, x: Any) -> Any:
    dtype = np.dtype(np.float32 if x.dtype.kind == "f" and x.dtype.itemsize <= 4 else np.float64)
    return run(program, [x], dtype, x.shape)[0][..., 0]


def simplex_tolerance(dtype: np.dtype, size: int) -> float:
    # float64 probabilities have often been through float32, or been typed to six digits.
    return {2: 4e-3 + 6e-8 * size, 4: 1e-5 + 5e-7 * math.sqrt(size)}.get(dtype.itemsize, 2e-6)


class _Simplex(Constraint):
    event_ndim = 1
    _excess = Program.trace(lambda p: abs(row_sum(ops.where(p >= 0, p, math.nan)) - 1), 1)

    def holds(self, x: Any) -> Any:
        return _per_row(self._excess, x) <= simplex_tolerance(x.dtype, x.shape[-1])

    def _fault(self, value: Any) -> str:
        return first_bad_entry(value, ~(value >= 0)) or f"its sum is {value.sum(dtype=float):.8g}"

    def retract(self, value: chainer.Variable) -> chainer.Variable:
        return value / chainer.functions.sum(value, axis=-1, keepdims=True)

    def __repr__(self) -> str:
        return "non-negative vectors that sum to 1 (the simplex)"


class _LogSimplex(Constraint):
    event_ndim = 1
    _excess = Program.trace(lambda x: abs(row_sum(ops.exp(x)) - 1), 1)

    def holds(self, x: Any) -> Any:
        return _per_row(self._excess, x) <= simplex_tolerance(x.dtype, x.shape[-1])

    def _fault(self, value: Any) -> str:
        return f"the sum is {np.exp(value, dtype=float).sum():.8g}"

    def retract(self, value: chainer.Variable) -> chainer.Variable:
        return chainer.functions.log_softmax(value, axis=-1)

    def __repr__(self) -> str:
        return "vectors whose exponentials sum to 1"


class _Logits(Constraint):
    event_ndim = 1
    _peak = Program.trace(lambda x: abs(row_max(ops.rarely(x != x, math.inf, x))), 1)

    def holds(self, x: Any) -> Any:
        return _per_row(self._peak, x) < math.inf

    def holds_everywhere(self, array: Any) -> bool:
        # Without masks, a flat pass is enough, and is much quicker on short rows.
        return real.holds_everywhere(array) or super().holds_everywhere(array)

    def _fault(self, value: Any) -> str:
        return first_bad_entry(value, ~(value < math.inf)) or "every entry is -inf"

    def __repr__(self) -> str:
        return "vectors with a finite entry and no NaN or +inf"


class _Increasing(Constraint):
    event_ndim = 1

    def holds(self, x: Any) -> Any:
        return (abs(x) < math.inf).all(axis=-1) & (x[..., :-1] < x[..., 1:]).all(axis=-1)

    def _fault(self, value: Any) -> str:
        rises = np.diff(value, prepend=-math.inf) > 0
        return first_bad_entry(value, ~(rises & np.isfinite(value)))

    def __repr__(self) -> str:
        return "finite vectors in strictly increasing order"


class _PositiveIncreasing(_Increasing):
    def holds(self, x: Any) -> Any:
        return super().holds(x) & (x > 0).all(axis=-1)

    def _fault(self, value: Any) -> str:
        return first_bad_entry(value, ~(value > 0)) or super()._fault(value)

    def __repr__(self) -> str:
        return "finite positive vectors in strictly increasing order"


class _ZeroSum(Constraint):
    event_ndim = 1
    _excess = Program.trace(
        lambda x: abs(row_sum(x)) / ops.maximum(row_sum(abs(x)), ops.limit("tiny")), 1
    )

    def holds(self, x: Any) -> Any:
        return _per_row(self._excess, x) <= simplex_tolerance(x.dtype, x.shape[-1])

    def _fault(self, value: Any) -> str:
        return f"its sum is {value.sum(dtype=float):.8g}"

    def retract(self, value: chainer.Variable) -> chainer.Variable:
        return value - chainer.functions.mean(value, axis=-1, keepdims=True)

    def __repr__(self) -> str:
        return "vectors that sum to 0"


class _UnitVector(Constraint):
    event_ndim = 1
    _excess = Program.trace(lambda x: abs(row_sum(x * x) - 1), 1)

    def holds(self, x: Any) -> Any:
        return _per_row(self._excess, x) <= simplex_tolerance(x.dtype, x.shape[-1])

    def _fault(self, value: Any) -> str:
        return f"its length is {np.linalg.norm(value.astype(float)):.8g}"

    def _member(self, event: Shape, place: Any) -> chainer.Variable:
        return place.put(np.arange(event[-1]) == 0)

    def retract(self, value: chainer.Variable) -> chainer.Variable:
        return value / chainer.functions.sum(value * value, axis=-1, keepdims=True) ** 0.5

    def __repr__(self) -> str:
        return "vectors of length 1"


class _Permutations(Constraint):
    event_ndim = 1
    discrete = True

    def holds(self, x: Any) -> Any:
        xp, size, count = chainer.backend.get_array_module(x), x.shape[-1], math.prod(x.shape[:-1])
        with np.errstate(all="ignore"):
            rows = cast(x, FLOAT64).reshape(count, size)
            is_item = (rows >= 0) & (rows < size) & (xp.floor(rows) == rows)
            items = xp.where(is_item, rows, size).astype(np.int64)
        seen = xp.zeros((count, size + 1), np.float32)
        seen[xp.arange(count)[:, None], items] = 1
        return (seen[:, :size] == 1).all(axis=1).reshape(x.shape[:-1])

    def __repr__(self) -> str:
        return "vectors that hold each of 0 to n - 1 once"


def is_total(found: Expr, wanted: Expr) -> Expr:
    """Whether counts have the right sum: exactly, unless their dtype cannot hold all of them."""
    spacing = wanted * ops.limit("eps")
    return abs(found - wanted) <= ops.where(spacing > 2, 4 * spacing, 0)


class CountVectors(Constraint):
    """Vectors of whole numbers from 0 up that sum to ``total``, which may be an array."""

    event_ndim = 1
    discrete = True
    _sum = Program.trace(lambda x: row_sum(ops.rarely(~count.holds(x), math.nan, x)), 1)
    _matches = Program.trace(is_total, 2)

    def __init__(self, total: Any) -> None:
        self.total = total

    def holds(self, x: Any) -> Any:
        found = run(self._sum, [x], np.dtype(np.float64), x.shape)[0][..., 0]
        wanted = chainer.backend.get_array_module(x).asarray(self.total)
        dtype = x.dtype if x.dtype == np.float32 else np.dtype(np.float64)
        shape = np.broadcast_shapes(found.shape, wanted.shape)
        return run(self._matches, [found, wanted], dtype, shape)[0] != 0

    def __repr__(self) -> str:
        return f"vectors of counts that sum to {self.total}"


simplex: Constraint = _Simplex()
"""Probability vectors, to within rounding."""
log_simplex: Constraint = _LogSimplex()
"""The logarithms of probability vectors, to within rounding."""
logits: Constraint = _Logits()
"""Unnormalised log-probability vectors, in which ``-inf`` masks a class."""
increasing: Constraint = _Increasing()
"""Finite vectors in strictly increasing order."""
positive_increasing: Constraint = _PositiveIncreasing()
"""Those of ``increasing`` that are positive."""
zero_sum: Constraint = _ZeroSum()
"""Vectors that sum to 0, to within rounding."""
unit_vector: Constraint = _UnitVector()
"""Points of the unit sphere, to within rounding."""
permutations: Constraint = _Permutations()
"""Orders of the whole numbers from 0 up."""
