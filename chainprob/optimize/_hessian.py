"""Exact second derivatives, and how SciPy's methods get them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np

from chainprob.optimize._objective import Objective


def hessian(func: Callable[..., chainer.Variable], params: Any, args: Any = ()) -> np.ndarray:
    """The second derivatives of `func` at `params`, by one backward pass for each number.

    Args:
        func: As for `value_and_grad`. Its nodes must have a differentiable ``backward``.
        params: Anything that `chainprob.flatten` takes, such as a result's ``params``.
        args: More arguments for `func`.

    Returns:
        A symmetric float64 NumPy matrix, whose rows are in the order of `chainprob.flatten`.

    >>> chainprob.optimize.hessian(lambda p: p["a"] ** 2 * p["b"], {"a": 1.0, "b": 3.0})
    array([[6., 2.],
           [2., 0.]])
    """
    objective = Objective(func, params)
    return _matrix(objective, objective.start, *(args if isinstance(args, tuple) else (args,)))


def _matrix(objective: Objective, x: np.ndarray, /, *args: Any) -> np.ndarray:
    matrix = objective.hessian_times(x, np.eye(len(x)), *args)
    return (matrix + matrix.T) / 2


def _or_else(stand_in: np.ndarray, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """SciPy also asks at trial points that it is about to reject."""
    try:
        with np.errstate(all="ignore"):
            found = compute()
    except (ValueError, ArithmeticError):
        return stand_in
    return found if np.isfinite(found).all() else stand_in


def curvature_for(method: Any, objective: Objective) -> dict[str, Any]:
    """The keyword that `method` cannot do without."""

    def whole(x: np.ndarray, *args: Any) -> np.ndarray:
        return _or_else(np.eye(len(x)), functools.partial(_matrix, objective, x, *args))

    def product(x: np.ndarray, vector: np.ndarray, *args: Any) -> np.ndarray:
        return _or_else(vector, lambda: objective.hessian_times(x, vector[None], *args)[0])

    name = str(method).lower()
    if name in ("dogleg", "trust-exact"):
        return {"hess": whole}
    return {"hessp": product} if name in ("trust-ncg", "trust-krylov") else {}
