"""Run a program on CuPy arrays as one CUDA kernel, with no host synchronisation."""

import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from chainprob.kernels import _cuda_source, _layout
from chainprob.kernels._layout import LOADABLE, Shape
from chainprob.kernels._program import Program

_BLOCK = 128
_MAX_BLOCKS = 1 << 20


def run(
    program: Program, arrays: Sequence[Any], dtype: np.dtype, shape: Shape, targets: Sequence[Shape]
) -> list[Any]:
    with arrays[0].device:
        stored = np.promote_types(dtype, np.float32)
        full = targets if program.reductions else [shape] * len(targets)
        outputs = [cupy.empty(size, stored) for size in full]
        if any(output.size for output in outputs):
            _launch(program, [_loadable(array) for array in arrays], outputs, dtype, shape)
        # Summing afterwards keeps results repeatable, which atomic additions would not.
        return [
            y if y.shape == target else _layout.sum_to(y, target)
            for y, target in zip(outputs, targets, strict=True)
        ]


def _loadable(array: Any) -> Any:
    if array.dtype in LOADABLE:
        return array
    exact = np.float32 if array.dtype.itemsize <= 2 else np.float64
    return _layout.without_repeats(array).astype(exact)


def _launch(
    program: Program, inputs: list[Any], outputs: list[Any], dtype: np.dtype, shape: Shape
) -> None:
    by_rows = bool(program.reductions)
    strides = [_layout.broadcast_strides(x.shape, x.strides, len(shape)) for x in inputs]
    axes = _layout.collapse(shape, strides, keep_last=by_rows)
    if by_rows and len(axes) == 1:
        axes.insert(0, (1, [0] * len(inputs)))
    signature = _cuda_source.Signature(tuple(x.dtype for x in inputs), dtype, len(axes))
    if signature not in program.built:
        code = _cuda_source.source(program, signature)
        program.built[signature] = cupy.RawKernel(code, _cuda_source.KERNEL_NAME)
    threads = math.prod(shape[:-1]) * _cuda_source.WARP if by_rows else math.prod(shape)
    blocks = min(-(-threads // _BLOCK), _MAX_BLOCKS)
    sizes = [size for size, _ in axes]
    steps = [steps[slot] for slot in range(len(inputs)) for _, steps in axes]
    arguments = (*inputs, *outputs, *map(np.int64, sizes + steps))
    program.built[signature]((blocks,), (_BLOCK,), arguments)
