"""The dtype and device on which a transform, or a distribution under one, computes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob._cache import reachable
from chainprob.functions import as_dtype


class Place(NamedTuple):
    dtype: np.dtype
    device: Any

    @classmethod
    def of(cls, x: Variable) -> Place:
        return cls(x.dtype, _arrays.device_of(x.array))

    def put(self, value: ArrayLike) -> Variable:
        """``value`` in this dtype. Numbers and host constants also move to this device."""
        given = _arrays.read(value, "value")
        moves = self.device is not _arrays.CPU and isinstance(given.array, np.ndarray)
        if moves and not getattr(given, "requires_grad", False):
            given = _arrays.Literal(given.array)
        return as_dtype(_arrays.as_float(given, self.dtype, self.device), self.dtype)


def own_variables(owner: Any) -> dict[str, Variable]:
    """The Variables that ``owner`` holds, less those that a distribution made of plain numbers."""
    found = list(reachable(owner))
    made = {
        id(variable)
        for _, held in found
        for name, variable in getattr(held, "_variables", {}).items()
        if variable is not held.given[name]
    }
    variables: dict[str, Variable] = {}
    for name, value in found:
        if isinstance(value, Variable) and value.array is not None and id(value) not in made:
            made.add(id(value))
            variables[name if name not in variables else f"{name}_{len(variables)}"] = value
    return variables


def place_of(owner: Any) -> Place:
    """Where the first float Variable of ``owner`` is; without one, float64 on the host."""
    floats = (Place.of(v) for v in own_variables(owner).values() if v.dtype.kind == "f")
    return next(floats, Place(np.dtype(np.float64), _arrays.CPU))
