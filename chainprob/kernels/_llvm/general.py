"""Run a program through its general kernel: one for each dtype, which serves every layout.

That kernel is elementwise, over the buffers that ``walk`` fills and empties. A program with row
reductions runs as several such stages, each of which hands its reductions to the later ones.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from chainprob.kernels import _buffers
from chainprob.kernels._layout import FLOAT64, Shape
from chainprob.kernels._llvm import machine_code, subroutines, threads, walk
from chainprob.kernels._llvm.builder import I64, counting, define, word_at
from chainprob.kernels._llvm.plan import cost_of, is_long, parts_for
from chainprob.kernels._llvm.simd import Vectors, lanes_for
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.program import Program

_WORTH_A_TEMPORARY = 200  # instructions an element, beside which a second pass costs little
_IDENTITY = Program(1, e.placeholders(1))


class _Stage(NamedTuple):
    """Operands are numbered through the program's inputs, its outputs, and then its reductions."""

    program: Program
    reads: list[int]
    writes: list[int]
    per_row: bool


class _Call(NamedTuple):
    numbers: np.ndarray
    slots: list[int]
    parts: int
    is_long: bool


class _Recipe(NamedTuple):
    driver: int
    buffers: list[tuple[Callable[..., Any], Shape, np.dtype]]
    calls: list[_Call]
    later_sums: list[int]
    """The outputs that are written whole, because several threads would add to one element."""


def run(
    program: Program,
    inputs: list[np.ndarray],
    dtype: np.dtype,
    shape: Shape,
    targets: Sequence[Shape],
    into: list[Any] | None = None,
) -> list[Any]:
    recipe = _prepare(program, dtype, shape, tuple(targets), *[x.dtype for x in inputs])
    buffers = into or [allocate(size, kind) for allocate, size, kind in recipe.buffers]
    arrays = inputs + buffers
    for numbers, slots, parts, takes_long in recipe.calls:
        operands = [arrays[slot] for slot in slots]
        threads.run_kernel(recipe.driver, numbers, operands, parts, takes_long)
    for i in recipe.later_sums:
        (buffers[i],) = run(_IDENTITY, [buffers[i]], FLOAT64, shape, [targets[i]])
    return buffers[: len(targets)]


@functools.lru_cache(maxsize=4096)
def _prepare(
    program: Program, dtype: np.dtype, shape: Shape, targets: tuple[Shape, ...], *kinds: np.dtype
) -> _Recipe:
    working, size = program.working_dtype(dtype), math.prod(shape)
    stages, column = _stages(program, working, dtype), (*shape[:-1], 1)
    sums = [] if program.reductions else [i for i, x in enumerate(targets) if math.prod(x) < size]
    unit = max((_summed_together(shape, targets[i]) for i in sums), default=1)
    cost, later = cost_of(stages[0].program), []
    if cost >= _WORTH_A_TEMPORARY and size // unit < parts_for(size, cost):
        later, unit = sums, 1

    outputs: list[tuple[Any, Shape, np.dtype]] = [
        ("store", shape, working)
        if i in later
        else (e.ROW_SUM, target, FLOAT64)
        if i in sums
        else ("store", target, np.promote_types(dtype, np.float32))
        for i, target in enumerate(targets)
    ]
    outputs += [(reduction.op, column, FLOAT64) for reduction in program.reductions]
    dtypes = [*kinds, *(kind for *_, kind in outputs)]

    def call(stage: _Stage) -> _Call:
        extent, slots = column if stage.per_row else shape, stage.reads + stage.writes
        block, count = extent[-1] if program.reductions else unit, math.prod(extent)
        parts = min(parts_for(count, cost_of(stage.program)), count // block)
        header = walk.Header(
            _kernel(stage.program, working),
            *(len(stage.reads), len(slots), working.itemsize, len(extent)),
            *(block, count // block, parts),
            *(_mover(action, working, working) for action in ("load", "store")),
        )
        actions = ["load"] * len(stage.reads) + [outputs[i - len(kinds)][0] for i in stage.writes]
        movers = [_mover(x, dtypes[slot], working) for x, slot in zip(actions, slots, strict=True)]
        numbers = np.array([*header, *movers, *extent], np.int64)
        return _Call(numbers, slots, parts, is_long(stage.program, count))

    buffers = [(_allocator(*output), *output[1:]) for output in outputs]
    return _Recipe(_driver(), buffers, list(map(call, stages)), later)


def _summed_together(shape: Shape, target: Shape) -> int:
    """The elements in the shortest run that shares no element of the target with another."""
    padded = (1,) * (len(shape) - len(target)) + target
    return math.prod(shape[next(i for i, size in enumerate(padded) if size < shape[i]) :])


def _lowest(shape: Shape, dtype: np.dtype) -> np.ndarray:
    array = np.empty(shape, dtype)
    array.fill(-math.inf)
    return array


def _allocator(action: e.Op | str, shape: Shape, dtype: np.dtype) -> Callable[..., Any]:
    if action is e.ROW_MAX:
        return _lowest
    return np.zeros if action is e.ROW_SUM else _buffers.allocator(shape, dtype)


@functools.lru_cache(maxsize=4096)
def _stages(program: Program, working: np.dtype, dtype: np.dtype) -> list[_Stage]:
    lowered, arity, stages = program.lower(subroutines.CALLED, working, dtype), program.arity, []
    slots = {x: x.payload for x in e.placeholders(arity)}
    # Lowering keeps the order of the reductions, though it may merge or drop some.
    numbered = dict(enumerate(lowered.reductions, arity + len(lowered.outputs)))
    pending = numbered | dict(enumerate(lowered.outputs, arity))
    per_row = {slot: pending.pop(slot) for slot, x in enumerate(program.per_row, arity) if x}

    def add(roots: dict[int, Expr], *, is_per_row: bool) -> None:
        steps = e.schedule(roots.values(), needs=lambda x: () if x in slots else x.args)
        read = sorted((x for x in steps if x in slots), key=slots.__getitem__)
        renamed = dict(zip(read, e.placeholders(len(read)), strict=True))
        piece = Program(len(read), e.substitute(list(roots.values()), renamed))
        stages.append(_Stage(piece, [slots[x] for x in read], list(roots), is_per_row))

    while pending:
        terms = {slot: x.args[0] if slot in numbered else x for slot, x in pending.items()}
        waiting = {numbered[slot] for slot in pending if slot in numbered}
        ready = {
            slot: x
            for slot, x in terms.items()
            if not waiting or waiting.isdisjoint(e.schedule([x], slots))
        }
        add(ready, is_per_row=False)
        slots |= {numbered[slot]: slot for slot in ready if slot in numbered}
        pending = {slot: x for slot, x in pending.items() if slot not in ready}
    if per_row:
        add(per_row, is_per_row=True)
    return stages


def _write(module: ir.Module, name: str, program: Program, working: np.dtype) -> None:
    b = define(module, name, 2)
    places, count = b.function.args
    v = Vectors(b, working, lanes_for(program, working))
    operands = range(program.arity + len(program.outputs))
    starts = [b.load(word_at(b, places, slot)) for slot in operands]

    def place(slot: int) -> ir.Value:
        return b.inttoptr(b.add(starts[slot], offset), v.real.as_pointer())

    with counting(b, I64(0), count, v.lanes) as index:
        offset, live = b.mul(index, I64(working.itemsize)), v.first(b.sub(count, index))
        # Past the end a buffer may hold subnormals, on which arithmetic is slow.
        known = {
            x: b.select(live, b.load(place(x.payload), align=1), v.constant(v.real, 1.0))
            for x in e.placeholders(program.arity)
        }
        for slot, value in enumerate(v.evaluate(program.outputs, known, live), program.arity):
            b.store(value, place(slot), align=1)
    b.ret_void()


def _kernel(program: Program, working: np.dtype) -> int:
    if "general" not in program.built:
        subroutines.load_for(program, working, lanes_for(program, working))
        program.built["general"] = machine_code.address_of(
            f"{program.listing()} general {working}",
            lambda module, name: _write(module, name, program, working),
        )
    return program.built["general"]


@functools.cache
def _mover(action: e.Op | str, dtype: np.dtype, working: np.dtype) -> int:
    write = functools.partial(walk.write_mover, action=action, dtype=dtype, working=working)
    return machine_code.address_of(f"mover {action} {dtype} {working}", write)


@functools.cache
def _driver() -> int:
    return machine_code.address_of("driver", walk.write_driver)
