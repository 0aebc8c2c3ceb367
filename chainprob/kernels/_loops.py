"""Hand-written Numba loops, for the small matrices that no formula can express.

Decorating one imports Numba, so import a module of such loops only on first need.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from chainprob.kernels._fork import imported, no_fork

# Reordering lets sums vectorise. Nothing here assumes away infinities or NaN.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz"},
    "nogil": True,
}
_OPTIONS["_nrt"] = False  # loops allocate nothing, and counting references to views is slow
_OPTIONS |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # only a cached stub calls it


def length(size: int, *, fixed: bool) -> Any:
    """An argument whose ``len`` is ``size``. If ``fixed``, the loop is compiled for that size."""
    return (0,) * size if fixed and size else np.empty(size, bool)


def _kind(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x.dtype, x.ndim, x.flags.num
    return len(x) if isinstance(x, tuple) else type(x)


def loop(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate a GIL-free loop over arrays and numbers that writes its results into arguments."""
    numba, cache = imported("numba"), imported("chainprob.kernels._numba_cache")
    body = numba.njit(**_OPTIONS)(function)
    kernels: dict[Any, Any] = {}

    @functools.wraps(function)
    def call(*args: Any) -> None:
        key = tuple(map(_kind, args))
        if key not in kernels:
            source = Path(function.__code__.co_filename).read_bytes()
            identity = function.__qualname__, hashlib.sha256(source).hexdigest()
            with no_fork:  # Numba imports as it goes
                signature = numba.void(*map(numba.typeof, args))
                kernels[key] = cache.compiled(repr(identity), body, signature)
        kernels[key](*args)

    return call
