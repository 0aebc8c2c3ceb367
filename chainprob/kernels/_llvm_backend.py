"""Run a program as one vectorised, threaded loop in machine code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from chainprob.kernels import _buffers, _layout, _loop_nest, _machine_code, _numpy_backend, _threads
from chainprob.kernels import _expr as e
from chainprob.kernels._hoisting import hoist, is_costly
from chainprob.kernels._layout import LOADABLE, Shape
from chainprob.kernels._program import Program
from chainprob.kernels._row import Access, Nest
from chainprob.kernels._run import COMPILE_THRESHOLD, weighted_size
from chainprob.kernels._simd import REGISTER_BYTES
from chainprob.kernels._unrolling import unrolled

_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")
_PART_WORK, _MAX_PARTS = 1_000_000, 32  # a part's elements times the program's cost
_MIN_PARTS = 3  # less work than this is over before another thread could help
_MIN_DEPTH = 3  # most layouts then share one compiled nest
_GATHERED_ROW = 4  # shorter rows than this leave too many lanes empty
_SHORT_ROW_BYTES = 128
_UNROLLED_ROW, _WORTH_UNROLLING = 12, 1 << 15
_MANY_ROWS = 512  # enough to be worth a kernel for their length

Layout = tuple[np.dtype, Shape, Sequence[int]]
Axes = list[tuple[int, list[int]]]


class _Recipe(NamedTuple):
    """All that depends on the layout of the arrays but not on their addresses."""

    early: list[tuple[Program, Shape, list[int]]]
    working: np.dtype
    buffers: list[tuple[Callable[..., Any], Shape, np.dtype]]
    code: int
    plan: np.ndarray
    plan_address: int
    parts: int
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
    if (
        all(program.per_row)
        and 0 < shape[-1] <= _UNROLLED_ROW
        and math.prod(shape) >= _WORTH_UNROLLING
    ):
        length, rows = shape[-1], [x.reshape(x.shape or 1) for x in inputs]
        inputs = [x[..., j : j + 1] if x.shape[-1] > 1 else x for x in rows for j in range(length)]
        program, shape = unrolled(program, length), (*shape[:-1], 1)
    layouts = [(x.dtype, x.shape, x.strides) for x in inputs]
    recipe = _prepare(program, tuple(layouts), dtype, shape, tuple(targets))
    for early, own_shape, reads in recipe.early:
        backend = (
            run if weighted_size(early, own_shape) >= COMPILE_THRESHOLD else _numpy_backend.run
        )
        sources = [_layout.without_repeats(inputs[index]) for index in reads]
        terms = backend(early, sources, recipe.working, own_shape, [own_shape] * len(early.outputs))
        inputs += [np.asarray(term, order="C") for term in terms]
    buffers = into or [allocate(size, kind) for allocate, size, kind in recipe.buffers]
    operands = (*inputs, *buffers)
    _threads.share(recipe.code, recipe.plan_address, id(operands), recipe.parts)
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
    operands = inputs + [packed(stored, target) for target in targets]
    axes = _layout.collapse(shape, [walk(layout) for layout in operands], keep_last=by_rows)
    sums_rows = by_rows or 0 in axes[-1][1][len(inputs) :]
    axes, short = _order_axes(axes, by_rows, sums_rows, working)

    accesses, rows = [], math.prod(length for length, _ in axes[:-1])
    for slot, (kind, size, _) in enumerate(operands):
        walks = {0: "fixed", kind.itemsize: "contiguous"}.get(axes[-1][1][slot], "strided")
        # A sum that is complete at the end of each row is stored at once.
        is_sum = slot >= len(inputs) and summed[slot - len(inputs)]
        is_sum &= not (walks == "fixed" and 1 < math.prod(size) == rows)
        if is_sum:
            for _, steps in axes:
                steps[slot] = steps[slot] // kind.itemsize * _FLOAT64.itemsize
        steady = bool(short) and not axes[-2][1][slot]
        accesses.append(Access(_FLOAT64 if is_sum else kind, walks, is_sum, steady))
    totals = {
        slot: math.prod(operands[slot][1])
        for slot, access in enumerate(accesses)
        if access.accumulates
    }
    whole_rows = (
        by_rows
        or bool(short)
        or any(
            access.walk == "fixed" and not access.accumulates for access in accesses[len(inputs) :]
        )
    )
    axis, parts = _choose_split(axes, totals, whole_rows, _cost(main))
    private = {slot: size for slot, size in totals.items() if parts > 1 and not axes[axis][1][slot]}
    plan = _make_plan(axes, axis, parts, private)
    buffers = [
        _buffer((parts, *target) if slot in private else target, accesses[slot])
        for slot, target in enumerate(targets, len(inputs))
    ]
    code = _compile(main, Nest(working, len(axes), tuple(accesses), short))
    return _Recipe(early, working, buffers, code, plan, plan.ctypes.data, parts, bool(private))


def _buffer(shape: Shape, access: Access) -> tuple[Callable[..., Any], Shape, np.dtype]:
    is_large = math.prod(shape) * access.dtype.itemsize >= _buffers.SMALLEST
    allocate = np.zeros if access.accumulates else _buffers.empty if is_large else np.empty
    return allocate, shape, access.dtype


def _order_axes(axes: Axes, by_rows: bool, sums_rows: bool, working: np.dtype) -> tuple[Axes, int]:
    """Put the loops in order. Also return the length of the rows, if each is to be one vector."""
    if not by_rows and axes[-1][0] < _GATHERED_ROW:
        axes.append(axes.pop(max(range(len(axes)), key=lambda axis: axes[axis][0])))
    length, rows = axes[-1][0], math.prod(size for size, _ in axes[:-1])
    is_short = 1 < length <= _SHORT_ROW_BYTES // working.itemsize and rows >= _MANY_ROWS
    if is_short:  # the next loop out is the long one along which the fewest operands move

        def merit(axis: int) -> tuple[int, ...]:
            return axes[axis][0] >= 8, axes[axis][1].count(0), axis

        axes.insert(-1, axes.pop(max(range(len(axes) - 1), key=merit)))
        lanes, steps = REGISTER_BYTES // working.itemsize, axes[-1][1]
        # One register at a time, so that the steady operands all fit.
        if not sums_rows and length > lanes and length % lanes == 0:
            axes.insert(-2, (length // lanes, [step * lanes for step in steps]))
            axes[-1], length = (lanes, steps), lanes
    padding = [(1, [0] * len(axes[0][1])) for _ in range(_MIN_DEPTH - len(axes))]
    return padding + axes, length * is_short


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


def _choose_split(
    axes: Axes, totals: dict[int, int], whole_rows: bool, cost: int
) -> tuple[int, int]:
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

    def merit(axis: int) -> tuple[int, int]:
        # Parts that lie far apart in memory share no cache lines.
        return min(parts_along(axis), 8), axes[axis][0] * max(map(abs, axes[axis][1]))

    axis = max(range(len(axes) - whole_rows), key=merit)
    return axis, parts_along(axis)


def _make_plan(axes: Axes, axis: int, parts: int, private: dict[int, int]) -> np.ndarray:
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
    return table


def _compile(program: Program, nest: Nest) -> int:
    if nest not in program.built:
        lowered = program.lower((), nest.working, nest.working)
        program.built[nest] = _machine_code.address_of(
            f"{lowered.listing()} {nest}",
            lambda module, name: _loop_nest.write(module, name, lowered, nest),
        )
    return program.built[nest]
