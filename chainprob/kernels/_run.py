"""Choose the backend for a program, by a rule that depends only on the arrays and the config."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy as np

from chainprob._chainer_internals import setting
from chainprob.kernels import _buffers, _numpy_backend
from chainprob.kernels._fork import imported
from chainprob.kernels._layout import Shape
from chainprob.kernels._trace.program import Program

# Below this many elements, a compiled loop saves too little to be worth waiting for.
COMPILE_THRESHOLD = 32768
_ITERATION_WEIGHT = 32

if not hasattr(chainer.global_config, "chainprob_cpu_backend"):
    chainer.global_config.chainprob_cpu_backend = "auto"

_JIT_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")
_ON_HOST = np.ndarray, np.generic


def use_compiled(size: int) -> bool:
    """Whether CPU work on ``size`` elements goes to compiled code."""
    backend = setting("chainprob_cpu_backend")
    if backend == "auto":
        return size >= COMPILE_THRESHOLD and not _JIT_DISABLED
    if backend not in ("numpy", "numba"):
        raise ValueError(
            f"chainprob_cpu_backend must be 'auto', 'numpy' or 'numba', not {backend!r}"
        )
    return backend == "numba" and size > 0


def weighted_size(program: Program, shape: Shape) -> int:
    """An iteration costs NumPy hundreds of calls, so it is worth compiling much sooner."""
    return math.prod(shape) * (_ITERATION_WEIGHT if program.iterates else 1)


def _backend(name: str) -> Any:
    """LLVM and CuPy are slow to import, so their backends wait for their first use."""
    return imported(f"chainprob.kernels.{name}")


def in_parts(work: Callable[[int, int], Any], count: int, parts: int) -> None:
    """Share ``work(start, stop)``, which should release the GIL, among the threads."""
    _backend("_llvm.threads").in_parts(work, count, parts)


def run_indexed(function: Callable[..., None], *args: Any, **options: bool) -> None:
    """Run an indexed loop as machine code. The arguments are those of ``_indexed._llvm.run``."""
    _backend("_indexed._llvm").run(function, *args, **options)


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
    backend: Any = _numpy_backend
    if not isinstance(arrays[0], _ON_HOST):
        backend = _backend("_cuda.launch")
    elif use_compiled(weighted_size(program, shape)):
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
    if type(array) is np.ndarray and array.size >= COMPILE_THRESHOLD and array.flags.c_contiguous:
        result = _buffers.empty(array.shape, np.dtype(dtype))
        with np.errstate(all="ignore"):
            np.copyto(result, array, casting="unsafe")
        return result
    if type(array) is np.ndarray and dtype == np.float64:  # nothing can overflow
        return array.astype(dtype)
    with np.errstate(all="ignore"), chainer.backends.cuda.get_device_from_array(array):
        return array.astype(dtype)
