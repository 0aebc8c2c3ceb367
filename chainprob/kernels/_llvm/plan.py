"""Decide the order of a kernel's loops, and how they are shared among threads."""

import functools
import math

import numpy as np

from chainprob.kernels._llvm.rewrites import is_costly
from chainprob.kernels._llvm.simd import REGISTER_BYTES
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.program import Program

_PART_WORK, _MAX_PARTS = 1_000_000, 32  # a part's elements times the program's cost
_MIN_PARTS = 3  # less work than this is over before another thread could help
_LONG = 1 << 30  # instructions, roughly, from which a call must be open to Ctrl-C
_STEPS = 32  # of an iteration that takes long
_MIN_DEPTH = 3  # most layouts then share one compiled nest
_GATHERED_ROW = 4  # shorter rows than this leave too many lanes empty
_SHORT_ROW_BYTES = 128
_MANY_ROWS = 512  # enough to be worth a kernel for their length

Axes = list[tuple[int, list[int]]]
"""Each loop's length, and each operand's stride along it, from the outermost."""


def order_axes(
    axes: Axes, by_rows: bool, sums_rows: bool, working: np.dtype, many_rows: int = _MANY_ROWS
) -> tuple[Axes, int]:
    """Put the loops in order. Also return the length of the rows, if each is to be one vector."""
    if not by_rows and axes[-1][0] < _GATHERED_ROW:
        axes.append(axes.pop(max(range(len(axes)), key=lambda axis: axes[axis][0])))
    length, rows = axes[-1][0], math.prod(size for size, _ in axes[:-1])
    is_short = 1 < length <= _SHORT_ROW_BYTES // working.itemsize and rows >= many_rows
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


@functools.lru_cache(maxsize=4096)
def cost_of(program: Program) -> int:
    """Roughly the instructions that one element takes."""
    steps = e.schedule(program.outputs, needs=e.eager_args)
    return 10 + sum(400 if isinstance(x.op, e.Loop) else 15 if is_costly(x) else 1 for x in steps)


def parts_for(size: int, cost: int) -> int:
    wanted = min(_MAX_PARTS, size * cost // _PART_WORK)
    return wanted if wanted >= _MIN_PARTS else 1


def is_long(program: Program, size: int) -> bool:
    return size * cost_of(program) * (_STEPS if program.iterates else 1) >= _LONG


def choose_split(
    axes: Axes, totals: dict[int, int], whole_rows: bool, cost: int
) -> tuple[int, int]:
    """Return the axis to share among threads, and the number of parts.

    Neither depends on the number of threads, so sums come out the same with any number.
    """
    size = math.prod(length for length, _ in axes)
    wanted = parts_for(size, cost)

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


def make_plan(axes: Axes, axis: int, parts: int, private: dict[int, int]) -> np.ndarray:
    length, steps = axes[axis]
    bounds = np.arange(parts + 1) * length // parts
    if length >= 1024 * parts:
        bounds[:-1] -= bounds[:-1] % 16  # whole vectors, and no shared cache line
    table = np.zeros((parts, 1 + len(steps), len(axes) + 1), np.int64)
    table[:, :, :-1] = np.transpose([[size, *strides] for size, strides in axes])
    table[:, 0, axis] = np.diff(bounds)
    table[:, 1:, -1] = np.outer(bounds[:-1], steps)
    for slot, count in private.items():
        table[:, 1 + slot, -1] = np.arange(parts) * count * np.dtype(np.float64).itemsize
    return table
