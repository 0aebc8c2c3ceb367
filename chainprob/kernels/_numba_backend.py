"""Run a program as one vectorised, threaded Numba loop."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic

from chainprob.kernels import _disk_cache, _layout, _loop_nest, _numpy_backend, _threads
from chainprob.kernels import _expr as e
from chainprob.kernels._hoisting import hoist, is_costly
from chainprob.kernels._layout import LOADABLE, Shape
from chainprob.kernels._loop_nest import Access, Nest
from chainprob.kernels._program import Program
from chainprob.kernels._run import COMPILE_THRESHOLD

_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")
_PART_WORK, _MAX_PARTS = 2_000_000, 32  # a part's elements times the program's cost
_MIN_PARTS = 6  # less work than this is over before a sleeping thread could help
_MIN_DEPTH = 3  # most layouts then share one compiled nest
_SHORT_ROW, _WIDE_ROW = 4, 48

Layout = tuple[np.dtype, Shape, Sequence[int]]
Axes = list[tuple[int, list[int]]]


class _Recipe(NamedTuple):
    """All that depends on the layout of the arrays but not on their addresses."""

    early: list[tuple[Program, Shape, list[int]]]
    loop: Callable[[int], bool]
    plan: array[int]
    parts: int
    buffers: list[tuple[Shape, Access]]
    working: np.dtype


def run(
    program: Program, arrays: Sequence[Any], dtype: np.dtype, shape: Shape, targets: Sequence[Shape]
) -> list[Any]:
    inputs = list(map(_loadable, arrays))
    layouts = tuple((x.dtype, x.shape, x.strides) for x in inputs)
    recipe = _prepare(program, layouts, dtype, shape, tuple(targets))
    for early, own_shape, reads in recipe.early:
        backend = run if math.prod(own_shape) >= COMPILE_THRESHOLD else _numpy_backend.run
        sources = [_layout.without_repeats(inputs[index]) for index in reads]
        terms = backend(early, sources, recipe.working, own_shape, [own_shape] * len(early.outputs))
        inputs += [np.asarray(term, order="C") for term in terms]
    buffers = [
        (np.zeros if access.accumulates else np.empty)(size, access.dtype)
        for size, access in recipe.buffers
    ]
    operands = inputs + buffers
    plan = recipe.plan[:]
    plan.extend([operand.ctypes.data for operand in operands])
    _threads.share(recipe.loop, plan, recipe.parts, operands)
    return list(map(_join_parts, buffers, targets))


def _join_parts(buffer: Any, target: Shape) -> Any:
    if buffer.shape == target:
        return buffer
    with np.errstate(all="ignore"):
        return np.asarray(buffer.sum(0))


def _loadable(x: Any) -> Any:
    if x.dtype in LOADABLE:
        return np.asarray(x)
    exact = _FLOAT32 if x.dtype.itemsize <= 2 else _FLOAT64
    with np.errstate(all="ignore"):
        return np.asarray(_layout.without_repeats(x), exact)


@functools.lru_cache(maxsize=1024)
def _prepare(
    program: Program,
    layouts: tuple[Layout, ...],
    dtype: np.dtype,
    shape: Shape,
    targets: tuple[Shape, ...],
) -> _Recipe:
    working = program.working_dtype(dtype)
    stored = np.promote_types(dtype, _FLOAT32)
    by_rows = bool(program.reductions)

    def walk(layout: Layout) -> list[int]:
        return _layout.broadcast_strides(layout[1], layout[2], len(shape))

    def packed(kind: np.dtype, size: Shape) -> Layout:
        return kind, size, _layout.contiguous_strides(size, kind.itemsize)

    early, main = _split(program, working, dtype, shape, [walk(layout) for layout in layouts])
    inputs = [*layouts, *(packed(working, size) for p, size, _ in early for _ in p.outputs)]
    summed = [not by_rows and math.prod(target) < math.prod(shape) for target in targets]
    outputs = [
        packed(_FLOAT64 if sums else stored, target)
        for sums, target in zip(summed, targets, strict=True)
    ]
    operands = inputs + outputs
    axes = _layout.collapse(shape, [walk(layout) for layout in operands], keep_last=by_rows)
    if not by_rows and axes[-1][0] < _SHORT_ROW:
        # Gathering along a long axis beats leaving most lanes empty.
        axes.append(axes.pop(max(range(len(axes)), key=lambda axis: axes[axis][0])))
    axes = [(1, [0] * len(operands))] * (_MIN_DEPTH - len(axes)) + axes

    accesses = tuple(
        Access(kind, {0: "fixed", kind.itemsize: "contiguous"}.get(step, "strided"), sums)
        for (kind, _, _), step, sums in zip(
            operands, axes[-1][1], [False] * len(inputs) + summed, strict=True
        )
    )
    totals = {
        slot: math.prod(operands[slot][1])
        for slot, access in enumerate(accesses)
        if access.accumulates
    }
    axis, parts = _choose_split(axes, totals, by_rows, _cost(main))
    private = {slot: size for slot, size in totals.items() if parts > 1 and not axes[axis][1][slot]}
    plan = _make_plan(axes, axis, parts, private)
    buffers = [
        ((parts, *target) if slot in private else target, accesses[slot])
        for slot, target in enumerate(targets, len(inputs))
    ]
    # Folding a wide vector at the end of every short row costs more than the width saves.
    lanes = 32 // working.itemsize if by_rows and axes[-1][0] < _WIDE_ROW else 0
    loop = _compile(main, Nest(working, len(axes), accesses, lanes))
    return _Recipe(early, loop, plan, parts, buffers, working)


def _split(
    program: Program, working: np.dtype, dtype: np.dtype, shape: Shape, strides: list[list[int]]
) -> tuple[list[tuple[Program, Shape, list[int]]], Program]:
    if ("coarse", dtype) not in program.built:
        program.built["coarse", dtype] = program.lower(_numpy_backend.NATIVE, working, dtype)
    early, main = hoist(program.built["coarse", dtype], shape, strides)

    def shared(piece: Program) -> Program:
        # Other shapes split the same way, and should reuse what was built for the pieces.
        return program.built.setdefault(("piece", piece.arity, *map(id, piece.outputs)), piece)

    return [(shared(piece), size, reads) for piece, size, reads in early], shared(main)


def _cost(program: Program) -> int:
    """Roughly the instructions that one element takes."""
    steps = e.schedule(program.outputs, needs=e.eager_args)
    return 10 + sum(400 if isinstance(x.op, e.Loop) else 15 if is_costly(x) else 1 for x in steps)


def _choose_split(axes: Axes, totals: dict[int, int], by_rows: bool, cost: int) -> tuple[int, int]:
    """Return the axis to share among threads, and the number of parts.

    Neither depends on the number of threads, so sums come out the same with any number.
    """
    size = math.prod(length for length, _ in axes)
    wanted = min(_MAX_PARTS, size * cost // _PART_WORK)
    wanted = wanted if wanted >= _MIN_PARTS else 1

    def parts_along(axis: int) -> int:
        length, steps = axes[axis]
        # A sum across this axis needs a private copy in every part.
        copied = sum(count for slot, count in totals.items() if not steps[slot])
        return max(1, min(wanted, length, size // (32 * copied) if copied else wanted))

    axis = max(range(len(axes) - by_rows), key=lambda axis: min(parts_along(axis), 8))
    return axis, parts_along(axis)


def _make_plan(axes: Axes, axis: int, parts: int, private: dict[int, int]) -> array[int]:
    length, steps = axes[axis]
    bounds = np.arange(parts + 1) * length // parts
    if length >= 1024 * parts:
        bounds[:-1] -= bounds[:-1] % 16  # whole vectors, and no shared cache line
    table = np.zeros((parts, 1 + len(steps), len(axes) + 1), np.int64)
    table[:, :, :-1] = np.transpose([[size, *strides] for size, strides in axes])
    table[:, 0, axis] = np.diff(bounds)
    table[:, 1:, -1] = np.outer(bounds[:-1], steps)
    for slot, count in private.items():
        table[:, 1 + slot, -1] = np.arange(parts) * count * _FLOAT64.itemsize
    return array("q", [0, 0, parts, *table.ravel().tolist()])


def _compile(program: Program, nest: Nest) -> Callable[[int], bool]:
    if nest not in program.built:
        lowered = program.lower((), nest.working, nest.working)
        signature = numba.boolean(numba.int64)

        @intrinsic
        def body(typing_context: Any, plan: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
                return _loop_nest.write(builder, args[0], lowered, nest)

            return signature, generate

        program.built[nest] = _disk_cache.compiled(f"{lowered.listing()} {nest}", body, signature)
    return program.built[nest]
