"""Any distribution, as a function of float64 copies of its parameters."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._cache import reachable
from chainprob.distributions import Parametric

DATA = "x"
"""A key that no parameter gets, so that the data can sit beside them."""


def parametrise(dist: Any) -> tuple[dict[str, Variable], Callable[[dict[str, Variable]], Any]]:
    """Return float64 copies of the parameters, and a function that builds ``dist`` on others."""
    found = list(reachable(dist))
    places: dict[int, tuple[str, Any, Any]] = {}
    owned: set[int] = set()
    for _, value in found:
        if isinstance(value, Parametric):
            held = value._parameters
            owned |= {id(item) for _, item in reachable(held)}
            for name, given in held.given.items():
                source = given if isinstance(given, Variable) else given.array
                array = _arrays.as_float(given, np.dtype(np.float64), held.device).array
                places[id(source)] = name, array, value.arg_constraints[name]
    constants: dict[int, Any] = {}
    for name, value in found:
        if id(value) not in owned and getattr(value, "dtype", np.dtype(int)).kind == "f":
            if isinstance(value, Variable):
                places[id(value)] = name.lstrip("_"), value.array, None
            else:
                constants[id(value)] = value.astype(np.float64)

    leaves: dict[str, Variable] = {}
    slots = {}
    for key, (name, array, constraint) in places.items():
        leaf = Variable(array.astype(np.float64))
        if constraint is not None and constraint.discrete:
            constants[key] = leaf
        else:
            label = f"{name} #{len(leaves)}" if name in (*leaves, DATA) else name
            leaves[label], slots[label] = leaf, (key, constraint)

    def rebuild(values: dict[str, Variable]) -> Any:
        memo = dict(constants)
        for label, (key, constraint) in slots.items():
            memo[key] = constraint.retract(values[label]) if constraint else values[label]
        return copy.deepcopy(dist, memo)

    return leaves, rebuild
