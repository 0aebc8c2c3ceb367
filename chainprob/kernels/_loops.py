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
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from chainprob.kernels import _numba_cache, _threads
from chainprob.kernels._control_flow import I64, define

# Reordering lets sums vectorise. Nothing here assumes away infinities or NaN.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz"},
    "nogil": True,
}
_OPTIONS["_nrt"] = False  # loops allocate nothing, and counting references to views is slow
_OPTIONS |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # only loops call them


def helper(function: Callable[..., Any]) -> Any:
    """Decorate a function that loops call. Keep it in their module, which keys the disk cache."""
    return numba.njit(**_OPTIONS)(function)


def length(size: int, *, fixed: bool) -> Any:
    """An argument whose ``len`` is ``size``. If ``fixed``, the loop is compiled for that size."""
    return (0,) * size if fixed and size else np.empty(size, bool)


def _kind(x: Any) -> Any:
    return len(x) if isinstance(x, tuple) else type(x)


def _dispatcher(function: Callable[..., None], body: Any, variant: str) -> Callable[..., None]:
    """Calls ``body``, which is made from ``function``, through the disk cache."""
    kernels: dict[Any, Any] = {}

    def call(*args: Any) -> None:
        key = tuple(
            [(x.dtype, x.ndim, x.flags.num) if type(x) is np.ndarray else _kind(x) for x in args]
        )
        if key not in kernels:
            source = Path(str(sys.modules[function.__module__].__file__)).read_bytes()
            identity = function.__qualname__, variant, hashlib.sha256(source).hexdigest()
            signature = numba.void(*map(numba.typeof, args))
            kernels[key] = _numba_cache.compiled(repr(identity), body, signature)
        kernels[key](*args)

    return call


def loop(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate a GIL-free loop over arrays and numbers that writes its results into arguments."""
    return functools.wraps(function)(_dispatcher(function, helper(function), "alone"))


def shared_loop(function: Callable[..., None]) -> Callable[..., None]:
    """The same for ``function(start, stop, ...)``, whose items are independent.

    The result takes ``(count, parts, ...)``, and gives the threads slices of ``range(count)``.
    """
    work = helper(function)

    @intrinsic
    def on_threads(typing_context: Any, *args: Any) -> Any:
        kinds = numba.types.StarArgTuple.from_types(args)
        own = (numba.int64, numba.int64, *kinds[4:])
        compiled = work.get_compile_result(numba.void(*own))

        def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            part = define(b.module, b.module.get_unique_name("part"), 3)
            part.function.linkage = "internal"
            address, _, index = part.function.args
            packed = part.load(part.inttoptr(address, values[0].type.as_pointer()))
            _, _, count, parts, *rest = cgutils.unpack_tuple(part, packed)
            ends = [part.sdiv(part.mul(count, part.add(index, I64(i))), parts) for i in (0, 1)]
            context.call_internal_no_propagate(
                part, compiled.fndesc, compiled.signature, ends + rest
            )
            part.ret_void()

            share, board, _, parts, *_ = cgutils.unpack_tuple(b, values[0])
            pointers = part.function, cgutils.alloca_once_value(b, values[0])
            kind = ir.FunctionType(ir.VoidType(), [I64] * 5)
            words = board, *(b.ptrtoint(pointer, I64) for pointer in pointers), I64(0), parts
            b.call(b.inttoptr(share, kind.as_pointer()), words)
            return context.get_dummy_value()

        return numba.void(kinds), generate

    call = _dispatcher(function, on_threads, "shared")

    @functools.wraps(function)
    def start(count: int, parts: int, *args: Any) -> None:
        call(*_threads.entry_point(parts), count, parts, *args)

    return start
