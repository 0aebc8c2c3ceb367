"""Hand-written Numba loops, for recursions and small matrices that no formula can express.

This module imports Numba, so import it, and any module of such loops, only on first need.
"""

import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from chainprob.kernels import _numba_cache

# Reordering lets sums vectorise. Nothing here assumes away infinities or NaN.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}, "nogil": True}


def helper(function: Callable[..., Any]) -> Any:
    """Decorate a function that loops call. Keep it in their module, which keys the disk cache."""
    return numba.njit(**_OPTIONS)(function)


def length(size: int, *, fixed: bool) -> Any:
    """An argument whose ``len`` is ``size``. If ``fixed``, the loop is compiled for that size."""
    return (0,) * size if fixed and size else np.empty(size, bool)


def _kind(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x.dtype, x.ndim, x.flags.num
    return len(x) if isinstance(x, tuple) else type(x)


def loop(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate a GIL-free loop over arrays and numbers that writes its results into arguments."""
    body = helper(function)
    kernels: dict[Any, Any] = {}

    @functools.wraps(function)
    def call(*args: Any) -> None:
        key = tuple(map(_kind, args))
        if key not in kernels:
            source = Path(str(sys.modules[function.__module__].__file__)).read_bytes()
            identity = function.__qualname__, hashlib.sha256(source).hexdigest()
            signature = numba.void(*map(numba.typeof, args))
            kernels[key] = _numba_cache.compiled(repr(identity), body, signature)
        kernels[key](*args)

    return call
