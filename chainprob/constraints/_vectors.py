"""Sets of vectors."""

from __future__ import annotations

import math
from typing import Any

import chainer
import numpy as np

from chainprob.constraints._base import Constraint
from chainprob.kernels import ops
from chainprob.kernels._elementary import row_max, row_sum
from chainprob.kernels._program import Program
from chainprob.kernels._run import run


def _per_row(program: Program, x: Any) -> Any:
    dtype = np.dtype(np.float32 if x.dtype.kind == "f" and x.dtype.itemsize <= 4 else np.float64)
    return run(program, [x], dtype, x.shape)[0][..., 0]


class _Simplex(Constraint):
    event_ndim = 1
    _excess = Program.trace(lambda p: abs(row_sum(ops.where(p >= 0, p, math.nan)) - 1), 1)

    def holds(self, x: Any) -> Any:
        count = x.shape[-1]
        # float64 probabilities have often been through float32, or been typed to six digits.
        rounding = {2: 4e-3 + 6e-8 * count, 4: 1e-5 + 5e-7 * math.sqrt(count)}
        return _per_row(self._excess, x) <= rounding.get(x.dtype.itemsize, 2e-6)

    def retract(self, value: chainer.Variable) -> chainer.Variable:
        return value / chainer.functions.sum(value, axis=-1, keepdims=True)

    def __repr__(self) -> str:
        return "non-negative vectors that sum to 1 (the simplex)"


class _Logits(Constraint):
    event_ndim = 1
    _peak = Program.trace(lambda x: abs(row_max(ops.rarely(x != x, math.inf, x))), 1)

    def holds(self, x: Any) -> Any:
        return _per_row(self._peak, x) < math.inf

    def __repr__(self) -> str:
        return "vectors with a finite entry and no NaN or +inf"


simplex: Constraint = _Simplex()
"""Probability vectors, to within rounding."""
logits: Constraint = _Logits()
"""Unnormalised log-probability vectors, in which ``-inf`` masks a class."""
