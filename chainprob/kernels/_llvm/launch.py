"""Run a program in machine code: on large arrays, as one loop that is made for their layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from chainprob.kernels import _buffers, _layout, _numpy_backend, _run
from chainprob.kernels._layout import LOADABLE, Shape
from chainprob.kernels._llvm import general, machine_code, threads
from chainprob.kernels._llvm.nest import write as write_nest
from chainprob.kernels._llvm.plan import Axes, choose_split, cost_of, is_long, make_plan, order_axes
from chainprob.kernels._llvm.rewrites import MIN_REPEATS, hoist, unrolled
from chainprob.kernels._llvm.row import Access, Nest
from chainprob.kernels._trace.program import Program

_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")
_UNROLLED_ROW = 12
_UNROLLED_SIZE = 1 << 15
# Rows of every length would each need a kernel, which only this many large arrays' worth repays.
_FOR_A_ROW_LENGTH = 8

Layout = tuple[np.dtype, Shape, Sequence[int]]
Kernel = tuple[int, np.ndarray, int, bool, dict[int, int]]
"""Its address, plan and parts, whether it is long, and the sums of which each part has a copy."""


class _Recipe(NamedTuple):
    """All that depends on the layout of the arrays but not on their addresses."""

    early: list[tuple[Program, Shape, list[int]]]
    working: np.dtype
    buffers: list[tuple[Callable[..., Any], Shape, np.dtype]]
    code: int
    plan: np.ndarray
    parts: int
    is_long: bool
    has_private_sums: bool


def run(
    program: Program,
    arrays: Sequence[Any],
    dtype: np.dtype,
    shape: Shape,
    targets: Sequence[Shape],
    into: list[Any] | None = None,
) -> list[Any]:
    """``into`` gives contiguous arrays for outputs that are not sums. They may be inputs too."""
    inputs = [x if type(x) is np.ndarray and x.dtype in LOADABLE else _loadable(x) for x in arrays]
    size = math.prod(shape)
    if size < _run.LARGE:
        return general.run(program, inputs, dtype, shape, targets, into)
    fixes_rows = size >= _FOR_A_ROW_LENGTH * _run.LARGE
    if (
        fixes_rows
        and size >= _UNROLLED_SIZE
        and all(program.per_row)
        and shape[-1] <= _UNROLLED_ROW
    ):
        length, rows = shape[-1], [x.reshape(x.shape or 1) for x in inputs]
        inputs = [x[..., j : j + 1] if x.shape[-1] > 1 else x for x in rows for j in range(length)]
        program, shape = unrolled(program, length), (*shape[:-1], 1)
    layouts = [(x.dtype, x.shape, x.strides) for x in inputs]
    recipe = _prepare(program, tuple(layouts), dtype, shape, tuple(targets), fixes_rows)
    if recipe is None:
        return general.run(program, inputs, dtype, shape, targets, into)
    for early, own_shape, reads in recipe.early:
        sources = [_layout.without_repeats(inputs[index]) for index in reads]
        inputs += run(early, sources, recipe.working, own_shape, [own_shape] * len(early.outputs))
    buffers = into or [allocate(size, kind) for allocate, size, kind in recipe.buffers]
    operands = (*inputs, *buffers)
    threads.run_kernel(recipe.code, recipe.plan, operands, recipe.parts, recipe.is_long)
    if not recipe.has_private_sums:
        return buffers
    with np.errstate(all="ignore"):
        pairs = zip(buffers, targets, strict=True)
        return [y if y.shape == target else np.asarray(np.add.reduce(y)) for y, target in pairs]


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
    fixes_rows: bool,
) -> _Recipe | None:
    """None where the rows are short, unless the kernel may be made for their length."""
    working = program.working_dtype(dtype)
    stored = np.promote_types(dtype, _FLOAT32)
    by_rows = bool(program.reductions)

    def walk(layout: Layout) -> list[int]:
        return _layout.broadcast_strides(layout[1], layout[2], len(shape))

    def packed(kind: np.dtype, size: Shape) -> Layout:
        return kind, size, _layout.contiguous_strides(size, kind.itemsize)

    early, main = split(program, working, dtype, shape, [walk(layout) for layout in layouts])
    inputs = [*layouts, *(packed(working, size) for p, size, _ in early for _ in p.outputs)]
    summed = [not by_rows and math.prod(target) < math.prod(shape) for target in targets]
    operands = inputs + [packed(stored, target) for target in targets]
    axes = _layout.collapse(shape, [walk(layout) for layout in operands], keep_last=by_rows)
    sums_rows = by_rows or 0 in axes[-1][1][len(inputs) :]
    axes, short = order_axes(axes, by_rows, sums_rows, working)
    if short and not fixes_rows:
        return None

    accesses, rows = [], math.prod(length for length, _ in axes[:-1])
    for slot, (kind, size, _) in enumerate(operands):
        # A sum that is complete at the end of each row is stored at once.
        is_sum = slot >= len(inputs) and summed[slot - len(inputs)]
        is_sum &= not (not axes[-1][1][slot] and 1 < math.prod(size) == rows)
        if is_sum:
            for _, steps in axes:
                steps[slot] = steps[slot] // kind.itemsize * _FLOAT64.itemsize
        accesses.append(_access(axes, short, slot, _FLOAT64 if is_sum else kind, is_sum))
    totals = {
        slot: math.prod(operands[slot][1])
        for slot, access in enumerate(accesses)
        if access.accumulates
    }
    nest = Nest(working, len(axes), tuple(accesses), short)
    code, plan, parts, takes_long, private = _shared_out(main, nest, axes, totals)
    buffers = [
        _buffer((parts, *target) if slot in private else target, accesses[slot])
        for slot, target in enumerate(targets, len(inputs))
    ]
    return _Recipe(early, working, buffers, code, plan, parts, takes_long, bool(private))


def fixed(
    program: Program,
    working: np.dtype,
    shape: Shape,
    operands: Sequence[tuple[np.dtype, Sequence[int]]],
    totals: dict[int, int],
) -> Kernel:
    """For inputs and outputs whose dtypes and strides are given, and will be met many times.

    ``totals`` has the size of each output that is added to.
    """
    by_rows = bool(program.reductions)
    axes = _layout.collapse(shape, [strides for _, strides in operands], keep_last=by_rows)
    sums_rows = by_rows or 0 in axes[-1][1][program.arity :]
    axes, short = order_axes(axes, by_rows, sums_rows, working, many_rows=2)
    accesses = [_access(axes, short, i, kind, i in totals) for i, (kind, _) in enumerate(operands)]
    return _shared_out(program, Nest(working, len(axes), tuple(accesses), short), axes, totals)


def _access(axes: Axes, short: int, slot: int, dtype: np.dtype, accumulates: bool) -> Access:
    walk = {0: "fixed", dtype.itemsize: "contiguous"}.get(axes[-1][1][slot], "strided")
    return Access(dtype, walk, accumulates, bool(short) and not axes[-2][1][slot])


def _shared_out(program: Program, nest: Nest, axes: Axes, totals: dict[int, int]) -> Kernel:
    outputs = nest.operands[program.arity :]
    stores_sums = any(access.walk == "fixed" and not access.accumulates for access in outputs)
    whole_rows = bool(program.reductions or nest.short or stores_sums)
    axis, parts = choose_split(axes, totals, whole_rows, cost_of(program))
    private = {slot: size for slot, size in totals.items() if parts > 1 and not axes[axis][1][slot]}
    takes_long = is_long(program, math.prod(length for length, _ in axes))
    return (
        _compile(program, nest),
        make_plan(axes, axis, parts, private),
        parts,
        takes_long,
        private,
    )


def _buffer(shape: Shape, access: Access) -> tuple[Callable[..., Any], Shape, np.dtype]:
    allocate = np.zeros if access.accumulates else _buffers.allocator(shape, access.dtype)
    return allocate, shape, access.dtype


def split(
    program: Program, working: np.dtype, dtype: np.dtype, shape: Shape, strides: list[list[int]]
) -> tuple[list[tuple[Program, Shape, list[int]]], Program]:
    """The split depends on no length beyond the least that repays it, so sizes share one."""
    capped = tuple(min(length, MIN_REPEATS) for length in shape)
    moves = tuple(tuple(map(bool, steps)) for steps in strides)
    early, main = _pieces(program, working, dtype, capped, moves)

    def uncapped(own: Shape) -> Shape:
        return tuple(length if kept > 1 else 1 for length, kept in zip(shape, own, strict=True))

    return [(piece, uncapped(own), reads) for piece, own, reads in early], main


@functools.lru_cache(maxsize=1024)
def _pieces(
    program: Program, working: np.dtype, dtype: np.dtype, shape: Shape, moves: Sequence[Any]
) -> tuple[list[tuple[Program, Shape, list[int]]], Program]:
    if ("coarse", dtype) not in program.built:
        program.built["coarse", dtype] = program.lower(_numpy_backend.NATIVE, working, dtype)
    early, main = hoist(program.built["coarse", dtype], shape, moves)

    def shared(piece: Program) -> Program:
        # Other layouts split the same way, and should reuse what was built for the pieces.
        return program.built.setdefault(("piece", piece.arity, *map(id, piece.outputs)), piece)

    return [(shared(piece), size, reads) for piece, size, reads in early], shared(main)


def _compile(program: Program, nest: Nest) -> int:
    if nest not in program.built:
        lowered = program.lower((), nest.working, nest.working)
        program.built[nest] = machine_code.address_of(
            f"{lowered.listing()} {nest}",
            lambda module, name: write_nest(module, name, lowered, nest),
        )
    return program.built[nest]
