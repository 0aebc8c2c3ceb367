"""Choose the backend for a program, by a rule that depends only on the arrays and the config."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy as np

from chainprob._chainer_internals import setting
from chainprob._tracing import local
from chainprob.kernels import _buffers, _numpy_backend
from chainprob.kernels._fork import imported
from chainprob.kernels._layout import Shape
from chainprob.kernels._trace.program import Program

LARGE = 32768
"""The elements from which arrays repay code that is made for their layout."""

_POOLED = 32768

if not hasattr(chainer.global_config, "chainprob_cpu_backend"):
    chainer.global_config.chainprob_cpu_backend = "auto"

_JIT_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")
_ON_HOST = np.ndarray, np.generic


def use_compiled() -> bool:
    """Whether CPU work goes to compiled code."""
    backend = setting("chainprob_cpu_backend")
    if backend == "auto":
        return _can_compile()
    if backend not in ("numpy", "compiled", "numba"):  # the last is an older name for "compiled"
        raise ValueError(
            f"chainprob_cpu_backend must be 'auto', 'numpy' or 'compiled', not {backend!r}"
        )
    return backend != "numpy"


def use_specialised(size: int) -> bool:
    """Whether CPU work on ``size`` elements is worth a kernel that smaller work does without."""
    return size >= LARGE and use_compiled()


@functools.cache
def _can_compile() -> bool:
    return not _JIT_DISABLED and _backend("_llvm.machine_code").is_allowed()


@functools.cache
def _backend(name: str) -> Any:
    """LLVM and CuPy are slow to import, so their backends wait for their first use."""
    return imported(f"chainprob.kernels.{name}")


def in_parts(work: Callable[[int, int], Any], count: int, parts: int) -> None:
    """Share ``work(start, stop)``, which should release the GIL, among the threads."""
    _backend("_llvm.threads").in_parts(work, count, parts)


def call_on_each(function: int, arrays: Sequence[np.ndarray], start: int, stop: int) -> None:
    """Call a C function with a pointer to each array's member. An array with no axes is shared."""
    _backend("_llvm.foreign").call_on_each(function, arrays, start, stop)


def run_indexed(function: Callable[..., None], *args: Any, **options: bool) -> None:
    """Run an indexed loop as machine code. The arguments are those of ``_indexed._llvm.run``."""
    (local.tape.loop if local.tape else _backend("_indexed._llvm").run)(function, *args, **options)


def steps() -> Any:
    """The module that runs many kernels in one call."""
    return _backend("_llvm.steps")


def run(
    program: Program,
    arrays: Sequence[Any],
    dtype: np.dtype,
    shape: Shape,
    targets: Sequence[Shape] | None = None,
    dtypes: Sequence[np.dtype] | None = None,
    into: list[Any] | None = None,
) -> list[Any]:
    """Evaluate ``program`` for results of ``dtype``, over ``shape``, to which all arrays broadcast.

    Each output is a new array, summed in float64 to its shape in ``targets`` and then cast to its
    type in ``dtypes``. A program with row reductions takes no targets: its per-row outputs have a
    last axis of 1. Compiled code writes into the contiguous arrays of ``into``, if there are any.
    """
    if targets is None:
        targets = [(*shape[:-1], 1) if per_row else shape for per_row in program.per_row]
    if local.tape:
        return local.tape.run(program, arrays, dtype, shape, targets, dtypes)
    backend: Any = _numpy_backend
    if not isinstance(arrays[0], _ON_HOST):
        backend = _backend("_cuda.launch")
    elif use_compiled() and 0 not in shape:
        backend = _backend("_llvm.launch")
        if into:
            return backend.run(program, arrays, dtype, shape, targets, into)
    outputs = backend.run(program, arrays, dtype, shape, targets)
    for index, wanted in enumerate(dtypes or [dtype] * len(outputs)):
        if outputs[index].dtype != wanted:
            outputs[index] = cast(outputs[index], wanted)
    return outputs


def cast(array: Any, dtype: np.dtype) -> Any:
    """``astype`` with no needless copy, and no warning on overflow."""
    if array.dtype == dtype:
        return array
    if type(array) is not np.ndarray:
        with np.errstate(all="ignore"), chainer.backends.cuda.get_device_from_array(array):
            return array.astype(dtype)
    with np.errstate(all="ignore"):
        if array.size < _POOLED or not array.flags.c_contiguous:
            return array.astype(dtype)
        result = _buffers.empty(array.shape, np.dtype(dtype))
        np.copyto(result, array, casting="unsafe")
        return result
