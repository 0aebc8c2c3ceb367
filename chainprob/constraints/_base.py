"""The base class of constraints, and arrays of constrained values."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np

from chainprob import _arrays
from chainprob._arrays import ArrayLike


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
        if isinstance(array, np.ndarray):
            return _arrays.surely(self.holds(array))
        with _arrays.on_device_of(array):
            return bool(chainer.backends.cuda.to_cpu(self.holds(array).all()))

    def _fault(self, value: Any) -> str:
        """For an error: what is wrong with one value on the host, where that is hard to see."""
        return ""

    def retract(self, value: chainer.Variable) -> chainer.Variable:
        """Bring a value that finite differences have nudged back onto the set, differentiably."""
        return value


def first_bad_entry(value: Any, bad: Any) -> str:
    index = _arrays.first_index(bad)
    return "" if index is None else f"entry {list(index)} is {value[index]!s}"


class Independent(Constraint):
    """Arrays whose last ``ndim`` axes hold values of ``base``."""

    def __init__(self, base: Constraint, ndim: int) -> None:
        self.base, self.ndim = base, ndim
        self.event_ndim, self.discrete = base.event_ndim + ndim, base.discrete

    def holds(self, x: Any) -> Any:
        return self.base.holds(x).all(axis=tuple(range(-self.ndim, 0)))

    def holds_everywhere(self, array: Any) -> bool:
        return self.base.holds_everywhere(array)

    def _fault(self, value: Any) -> str:
        return "" if self.base.event_ndim else first_bad_entry(value, ~self.base.holds(value))

    def __repr__(self) -> str:
        return f"{'vectors' if self.ndim == 1 else f'{self.ndim}-d arrays'} of {self.base}"
