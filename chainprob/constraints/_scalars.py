"""Sets of numbers."""

from __future__ import annotations

import functools
import math
from typing import Any

import chainer
import numpy as np

from chainprob import _arrays
from chainprob.constraints._base import Constraint
from chainprob.kernels import Expr, ops
from chainprob.kernels._program import Program
from chainprob.kernels._run import run, use_compiled

_NUMBER = int, float


class Interval(Constraint):
    """The numbers between two bounds, which may be arrays.

    Args:
        low: The lower bound.
        high: The upper bound.
        closed: ``"both"``, ``"left"``, ``"right"`` or ``"neither"``: the bounds that belong.
        integer: Keep whole numbers only.
        name: What error messages call the set.
    """

    def __init__(
        self, low: Any, high: Any, closed: str = "both", *, integer: bool = False, name: str = ""
    ) -> None:
        if closed not in ("both", "left", "right", "neither"):
            raise ValueError(f"closed must be 'both', 'left', 'right' or 'neither', not {closed!r}")
        self.low, self.high = (
            b.array if isinstance(b, chainer.Variable) else b for b in (low, high)
        )
        self.closed, self.discrete, self.name = closed, integer, name

    @property
    def _has_plain_bounds(self) -> bool:
        return isinstance(self.low, _NUMBER) and isinstance(self.high, _NUMBER)

    def _is_whole_line(self, closed: str) -> bool:
        if self.closed != closed or not self._has_plain_bounds:
            return False
        return self.low == -math.inf and self.high == math.inf

    def holds(self, x: Any) -> Any:
        if self._is_whole_line("neither"):
            inside = abs(x) < math.inf
        elif self._is_whole_line("both"):
            inside = x == x
        else:
            above = x >= self.low if self.closed in ("both", "left") else x > self.low
            inside = above & (x <= self.high if self.closed in ("both", "right") else x < self.high)
            if not self._has_plain_bounds:
                inside = inside & (abs(x) < math.inf)  # a parameter's infinity is never reached
        if self.discrete and isinstance(x, Expr):
            return inside & (ops.floor(x) == x)
        if self.discrete and x.dtype.kind == "f":
            return inside & (chainer.backend.get_array_module(x).floor(x) == x)
        return inside

    def holds_everywhere(self, array: Any) -> bool:
        if not isinstance(array, np.ndarray) or not self._has_plain_bounds:
            return super().holds_everywhere(array)
        if use_compiled(array.size):  # one pass, and no boolean temporaries
            faults = _faults(float(self.low), float(self.high), self.closed, self.discrete)
            return not run(faults, [array], _arrays.native(array.dtype), array.shape, [()])[0]
        return np.count_nonzero(self.holds(array)) == array.size

    def __repr__(self) -> str:
        left = "[" if self.closed in ("both", "left") else "("
        right = "]" if self.closed in ("both", "right") else ")"
        kind = self.name or ("integers" if self.discrete else "numbers")
        return f"{kind} in {left}{self.low}, {self.high}{right}"


@functools.lru_cache(maxsize=64)
def _faults(low: float, high: float, closed: str, integer: bool) -> Program:
    interval = Interval(low, high, closed, integer=integer)
    # Adding -0.0 changes nothing, so the compiler leaves it out.
    return Program.trace(lambda x: ops.rarely(~interval.holds(x), 1, -0.0), 1)


real = Interval(-math.inf, math.inf, "neither", name="finite real numbers")
"""Finite numbers."""
extended_real = Interval(-math.inf, math.inf)
"""Anything but NaN."""
positive = Interval(0, math.inf, "neither", name="positive numbers")
"""Finite numbers above 0."""
nonnegative = Interval(0, math.inf, "left", name="non-negative numbers")
"""Finite numbers from 0 up."""
unit_interval = Interval(0, 1)
"""Numbers from 0 to 1."""
binary = Interval(0, 1, integer=True)
"""0 and 1."""
count = Interval(0, math.inf, "left", integer=True)
"""Whole numbers from 0 up."""
