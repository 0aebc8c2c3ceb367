"""Run a program on CuPy arrays as one CUDA kernel, with no host synchronisation."""

import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from chainprob.kernels import _layout
from chainprob.kernels._cuda import source
from chainprob.kernels._cuda.machine_code import launch
from chainprob.kernels._layout import LOADABLE, Shape
from chainprob.kernels._trace.program import Program

_BLOCK = 128
_MAX_BLOCKS = 1 << 20
_WORTH_SUMMING_INSIDE = 1 << 16  # elements; below this a temporary beats another compile
_BUSY_THREADS = 1 << 18  # enough to fill a large card
_MIN_TERMS = 16  # for one thread


def run(
    program: Program, arrays: Sequence[Any], dtype: np.dtype, shape: Shape, targets: Sequence[Shape]
) -> list[Any]:
    with arrays[0].device:
        stored = np.promote_types(dtype, np.float32)
        size = math.prod(shape)
        sums = not program.reductions and any(math.prod(target) < size for target in targets)
        if sums and size >= _WORTH_SUMMING_INSIDE:
            return _run_summing(program, list(map(_loadable, arrays)), dtype, shape, targets)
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


def _run_summing(
    program: Program, inputs: list[Any], dtype: np.dtype, shape: Shape, targets: Sequence[Shape]
) -> list[Any]:
    """One launch for each shape of sum. The first also writes the outputs that are not summed."""
    padded = [(1,) * (len(shape) - len(target)) + target for target in targets]
    results: dict[int, Any] = {}
    for frame in dict.fromkeys(own for own in padded if own != shape):
        slots = [i for i, own in enumerate(padded) if own in (frame, shape) and i not in results]
        key = ("outputs", *slots)
        if key not in program.built:
            program.built[key] = Program(program.arity, [program.outputs[i] for i in slots])
        summed = tuple(padded[i] == frame for i in slots)
        found = _launch_sums(program.built[key], inputs, dtype, shape, frame, summed)
        results |= {i: y.reshape(targets[i]) for i, y in zip(slots, found, strict=True)}
    return [results[i] for i in range(len(targets))]


def _launch_sums(
    program: Program,
    inputs: list[Any],
    dtype: np.dtype,
    shape: Shape,
    frame: Shape,
    summed: tuple[bool, ...],
) -> list[Any]:
    walks = [(x.shape, x.strides) for x in inputs]
    walks += [(own, _layout.contiguous_strides(own, 1)) for own in (shape, frame)]
    strides = [_layout.broadcast_strides(*walk, len(shape)) for walk in walks]
    axes = _layout.collapse(shape, strides, keep_last=False)
    by_shares = not axes[-1][1][-1]  # neighbouring threads should read neighbouring elements
    kept = [axis for axis in axes if axis[1][-1]] or [(1, [0] * len(walks))]
    axes = kept + [axis for axis in axes if not axis[1][-1]]

    count = math.prod(frame)
    wanted = max(_BUSY_THREADS // count, source.WARP if by_shares else 1)
    shares = max(1, min(wanted, math.prod(shape) // count // _MIN_TERMS))
    stored = np.promote_types(dtype, np.float32)
    partial = (count, shares) if by_shares else (shares, count)
    outputs = [
        cupy.empty(partial if sums else shape, np.float64 if sums and shares > 1 else stored)
        for sums in summed
    ]
    kinds = tuple(x.dtype for x in inputs)
    signature = source.Signature(kinds, dtype, len(axes), summed, len(kept), shares == 1)
    numbers = _sizes_and_strides(axes, len(inputs))
    numbers += [steps[-2] for _ in outputs for _, steps in axes] + [shares, by_shares]
    _call(program, signature, count * shares, [*inputs, *outputs], numbers)
    return [
        y.sum(axis=int(by_shares)) if sums and shares > 1 else y
        for y, sums in zip(outputs, summed, strict=True)
    ]


def _launch(
    program: Program, inputs: list[Any], outputs: list[Any], dtype: np.dtype, shape: Shape
) -> None:
    by_rows = bool(program.reductions)
    strides = [_layout.broadcast_strides(x.shape, x.strides, len(shape)) for x in inputs]
    axes = _layout.collapse(shape, strides, keep_last=by_rows)
    if by_rows and len(axes) == 1:
        axes.insert(0, (1, [0] * len(inputs)))
    signature = source.Signature(tuple(x.dtype for x in inputs), dtype, len(axes))
    threads = math.prod(shape[:-1]) * source.WARP if by_rows else math.prod(shape)
    _call(program, signature, threads, [*inputs, *outputs], _sizes_and_strides(axes, len(inputs)))


def _sizes_and_strides(axes: Sequence[tuple[int, list[int]]], inputs: int) -> list[int]:
    return [size for size, _ in axes] + [steps[i] for i in range(inputs) for _, steps in axes]


def _call(
    program: Program,
    signature: source.Signature,
    threads: int,
    arrays: list[Any],
    numbers: list[int],
) -> None:
    if signature not in program.built:
        program.built[signature] = source.source(program, signature)
    blocks = min(-(-threads // _BLOCK), _MAX_BLOCKS)
    launch(program.built[signature], source.KERNEL_NAME, blocks, _BLOCK, arrays, numbers)
