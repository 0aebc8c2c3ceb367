"""Constraints: the sets that parameters and samples must lie in."""

from __future__ import annotations

import functools
import math
from typing import Any

import chainer
import numpy as np

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.kernels import Expr, ops
from chainprob.kernels._elementary import row_max, row_sum
from chainprob.kernels._program import Program
from chainprob.kernels._run import run, use_compiled

__all__ = [
    "Constraint",
    "Independent",
    "Interval",
    "binary",
    "extended_real",
    "logits",
    "nonnegative",
    "positive",
    "real",
    "simplex",
    "unit_interval",
]


class Constraint:
    """A set of values. A subclass defines :meth:`holds` and ``__repr__``."""

    event_ndim = 0
    """The number of trailing axes that make up one value."""

    discrete = False
    """Whether the set is countable."""

    def holds(self, x: Any) -> Any:
        """Test an array, or for a set of scalars a traced value too."""
        raise NotImplementedError

    def check(self, value: ArrayLike) -> Any:
        """Return a boolean array that tells, for each value, whether it lies in the set."""
        array = _arrays.read(value, "value").array
        if array.ndim < self.event_ndim:
            raise ValueError(f"{self} needs {self.event_ndim} axes, but the shape is {array.shape}")
        with chainer.backends.cuda.get_device_from_array(array):
            return self.holds(array)

    def holds_everywhere(self, array: Any) -> bool:
        """Whether every value lies in the set. On a GPU this waits for the answer."""
        return bool(self.holds(array).all())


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

    def _is_whole_line(self, closed: str) -> bool:
        bounds = self.low, self.high
        fixed = all(isinstance(bound, float) for bound in bounds)
        return fixed and bounds == (-math.inf, math.inf) and self.closed == closed

    def holds(self, x: Any) -> Any:
        if self._is_whole_line("neither"):
            inside = abs(x) < math.inf
        elif self._is_whole_line("both"):
            inside = x == x
        else:
            above = x >= self.low if self.closed in ("both", "left") else x > self.low
            inside = above & (x <= self.high if self.closed in ("both", "right") else x < self.high)
        if self.discrete and isinstance(x, Expr):
            return inside & (ops.floor(x) == x)
        if self.discrete and x.dtype.kind == "f":
            return inside & (chainer.backend.get_array_module(x).floor(x) == x)
        return inside

    def holds_everywhere(self, array: Any) -> bool:
        if not isinstance(array, np.ndarray) or np.ndim(self.low) or np.ndim(self.high):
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
    return Program.trace(lambda x: ~Interval(low, high, closed, integer=integer).holds(x), 1)


class Independent(Constraint):
    """Arrays whose last ``ndim`` axes hold values of ``base``."""

    def __init__(self, base: Constraint, ndim: int) -> None:
        self.base, self.ndim = base, ndim
        self.event_ndim, self.discrete = base.event_ndim + ndim, base.discrete

    def holds(self, x: Any) -> Any:
        return self.base.holds(x).all(axis=tuple(range(-self.ndim, 0)))

    def holds_everywhere(self, array: Any) -> bool:
        return self.base.holds_everywhere(array)

    def __repr__(self) -> str:
        return f"{'vectors' if self.ndim == 1 else f'{self.ndim}-d arrays'} of {self.base}"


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

    def __repr__(self) -> str:
        return "non-negative vectors that sum to 1 (the simplex)"


class _Logits(Constraint):
    event_ndim = 1
    _peak = Program.trace(lambda x: abs(row_max(ops.where(x == x, x, math.inf))), 1)

    def holds(self, x: Any) -> Any:
        return _per_row(self._peak, x) < math.inf

    def __repr__(self) -> str:
        return "vectors with a finite entry and no NaN or +inf"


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
simplex: Constraint = _Simplex()
"""Probability vectors, to within rounding."""
logits: Constraint = _Logits()
"""Unnormalised log-probability vectors, in which ``-inf`` masks a class."""
