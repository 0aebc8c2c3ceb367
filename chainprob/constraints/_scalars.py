"""Sets of numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np

from chainprob import _arrays
from chainprob.constraints._base import Constraint
from chainprob.kernels import Expr, Program, cached_attribute, ops, run, use_specialised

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

    @cached_attribute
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
        if use_specialised(array.size):
            return _all_within([self], [array])
        if self is real or self is positive:
            finite = _arrays.surely(np.isfinite(array))
            return finite and (self is real or _arrays.surely(array > 0))
        return _arrays.surely(self.holds(array))

    def __repr__(self) -> str:
        left = "[" if self.closed in ("both", "left") else "("
        right = "]" if self.closed in ("both", "right") else ")"
        kind = self.name or ("integers" if self.discrete else "numbers")
        return f"{kind} in {left}{self.low}, {self.high}{right}"


@functools.lru_cache(maxsize=64)
def _faults(*intervals: tuple[float, float, str, bool]) -> Program:
    def count(*values: Expr) -> Expr:
        checks = (
            Interval(low, high, closed, integer=integer).holds(x)
            for (low, high, closed, integer), x in zip(intervals, values, strict=True)
        )
        # Adding -0.0 changes nothing, so the compiler leaves it out.
        return ops.rarely(~functools.reduce(Expr.__and__, checks), 1, -0.0)

    return Program.trace(count, len(intervals))


def _all_within(intervals: Sequence[Interval], arrays: Sequence[np.ndarray]) -> bool:
    """One pass over arrays of one shape and dtype, with no boolean temporaries."""
    faults = _faults(*[(float(c.low), float(c.high), c.closed, c.discrete) for c in intervals])
    dtype, shape = _arrays.native(arrays[0].dtype), arrays[0].shape
    return not run(faults, arrays, dtype, shape, [()], [np.dtype(np.float64)])[0]


def pass_together(constraints: Sequence[Any], arrays: Sequence[Any]) -> bool:
    """Whether one kernel can check all these arrays, and they are valid."""
    first = arrays[0]
    if len(arrays) < 2 or type(first) is not np.ndarray or not use_specialised(first.size):
        return False
    alike = all(x.shape == first.shape and x.dtype == first.dtype for x in arrays)
    fixed = all(type(c) is Interval and c._has_plain_bounds for c in constraints)
    return alike and fixed and _all_within(constraints, arrays)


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
