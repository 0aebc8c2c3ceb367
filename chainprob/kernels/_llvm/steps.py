"""Run a fixed list of kernels in one call, with no return to Python in between.

Kernels expect a tuple of NumPy arrays. Here they get a table that imitates the few fields which
they read, and a driver points those at the memory of each call's arrays.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from chainprob.kernels import _numpy_backend
from chainprob.kernels._indexed import _llvm as indexed
from chainprob.kernels._layout import FLOAT64, Shape, contiguous_strides
from chainprob.kernels._llvm import (
    callback,
    foreign,
    launch,
    machine_code,
    product,
    stopping,
    threads,
)
from chainprob.kernels._llvm.builder import (
    DATA,
    I64,
    ITEMS,
    call_at,
    counting,
    data_of,
    define,
    item_of,
    word_at,
)
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.program import Program

ABSOLUTE, SCRATCH, _TABLE = -3, -2, -1
"""Where a place is counted from, if not from one of a call's arrays."""

ALARM = 0
"""The float64 at this offset of the scratch memory ends a run once it is not 0."""

_HEADER, _STEP = 6, 6  # words
_IDENTITY = Program(1, e.placeholders(1))

split, Callback = launch.split, callback.Callback


def coarse(program: Program, working: np.dtype) -> Program:
    """With what depends on the dtype settled, but with each costly function still one node."""
    return program.lower(_numpy_backend.NATIVE, working, working)


class Place(NamedTuple):
    """An array in memory. The offset and the strides count bytes."""

    base: int
    offset: int
    dtype: np.dtype = FLOAT64
    shape: Shape = ()
    strides: Sequence[int] = ()


class Step(NamedTuple):
    """A call of machine code. An argument is a number, a Place, an array, or a tuple of Places.

    A list of numbers and Places stands for an array of them.
    """

    code: int
    arguments: Sequence[Any]
    parts: int = 1
    is_long: bool = False


def zero(place: Place, size: int) -> Step:
    return Step(threads.address_of(ctypes.memset), (place, 0, size))


def copy(source: Place, place: Place, size: int) -> Step:
    return Step(threads.address_of(ctypes.memmove), (place, source, size))


def loop(
    function: Callable[..., None],
    count: int,
    parts: int,
    places: Sequence[Place],
    sizes: Mapping[str, int],
    *,
    specialise: bool = False,
    is_long: bool = False,
) -> Step:
    kinds = tuple((place.dtype, len(place.shape)) for place in places)
    code, numbers = indexed.prepare(function, count, parts, kinds, sizes, specialise)
    return Step(code, (numbers, tuple(places)), parts, is_long)


def on_each(function: int, places: Sequence[Place], count: int) -> Step:
    """As ``foreign.call_on_each``."""
    strides = [place.strides[0] if place.shape else 0 for place in places]
    return Step(foreign.caller_address(len(places)), (function, [*places, *strides], 0, count))


def multiply(places: Sequence[Place]) -> Step:
    """The product of two stacks of matrices, into a third that is contiguous."""
    left, right, out = places
    first, second = (tuple(n // out.dtype.itemsize for n in x.strides) for x in (left, right))
    (count, rows, depth), columns, width = left.shape, right.shape[2], product.register_bytes()
    task = product.Product(out.dtype, count, rows, depth, columns, first, second, width)
    code = machine_code.address_of(repr(task), functools.partial(product.write, product=task))
    return Step(code, (list(places),), task.parts)


@functools.lru_cache(maxsize=1024)
def program_of(arity: int, *outputs: e.Expr) -> Program:
    """One object for equal formulas, so that they share what is built from them."""
    return Program(arity, outputs)


def formulas(
    program: Program,
    working: np.dtype,
    shape: Shape,
    places: Sequence[Place],
    sums: Sequence[int],
    borrow: Callable[[int], Place],
) -> list[Step]:
    """Run a coarsely lowered program. ``sums`` are the float64 places that it adds to.

    ``borrow(size)`` gives scratch memory for these steps alone.
    """
    places = list(places)
    totals = {
        slot: math.prod(n for n, step in zip(shape, places[slot].strides, strict=True) if step)
        for slot in sums
    }
    layouts = [(place.dtype, place.strides) for place in places]
    code, plan, parts, is_long, private = launch.fixed(program, working, shape, layouts, totals)
    before, after = [], []
    for slot, count in private.items():
        size, shares = parts * count * FLOAT64.itemsize, (parts, count)
        total = places[slot]._replace(strides=(0, FLOAT64.itemsize * (count > 1)))
        places[slot] = borrow(size)._replace(strides=contiguous_strides(shares, FLOAT64.itemsize))
        before.append(zero(places[slot], size))
        after += formulas(_IDENTITY, FLOAT64, shares, [places[slot], total], [1], borrow)
    return [*before, Step(code, (plan, tuple(places)), parts, is_long), *after]


def _write_driver(module: ir.Module, name: str) -> None:
    """Takes the table, the tuple of arrays, and the threads' board."""
    b = define(module, name, 3)
    table, arrays, board = b.function.args

    def words(address: ir.Value, row: Any, width: int) -> list[ir.Value]:
        start = b.add(address, b.mul(row, I64(8 * width)))
        return [b.load(word_at(b, start, column)) for column in range(width)]

    moves, move_count, steps, step_count, alarm, share = words(table, I64(0), _HEADER)
    with counting(b, I64(0), move_count) as row:
        word, index, offset = words(moves, row, 3)
        b.store(b.add(data_of(b, item_of(b, arrays, index)), offset), word_at(b, table, word))
    b.store(I64(0), word_at(b, alarm))
    with counting(b, I64(0), step_count) as row:
        code, parts, *arguments = words(steps, row, _STEP)
        with b.if_else(b.icmp_signed(">", parts, I64(1))) as (shared, alone):
            with shared:
                call_at(b, share, board, code, *arguments[:2], parts)
            with alone:
                call_at(b, code, *arguments)
        with b.if_then(b.icmp_signed("!=", b.load(word_at(b, alarm)), I64(0)), likely=False):
            b.ret_void()
        stopping.return_if_set(b, data_of(b, item_of(b, arrays, 0)))
    b.ret_void()


class Batch:
    """Steps that run together. Array 0 of each call is the stop flag, ``NEVER``."""

    NEVER = stopping.NEVER

    def __init__(self, steps: Sequence[Step]) -> None:
        self.parts = max(step.parts for step in steps)
        self.is_long = any(step.is_long for step in steps)
        self.driver = threads.callable_at(machine_code.address_of("steps", _write_driver))
        self._steps, self._words = steps, [0] * _HEADER
        self._places: dict[int, Place] = {}
        rows = []
        for step in steps:
            arguments = [*map(self._argument, step.arguments), 0, 0, 0]
            rows += [step.code, step.parts, *arguments[: _STEP - 2]]
        first_step = self._append(rows)
        moves = [(word, x.base, x.offset) for word, x in self._places.items() if x.base >= 0]
        first_move = self._append([number for move in moves for number in move])
        share = threads.share_address() if self.parts > 1 else 0
        self._words[:_HEADER] = 0, len(moves), 0, len(steps), 0, share
        self._places |= {0: first_move, 2: first_step, 4: Place(SCRATCH, ALARM)}
        self._table = np.array(self._words, np.int64)
        self._table[list(self._places)] = [place.offset for place in self._places.values()]
        self._from = {
            base: np.array([word for word, x in self._places.items() if x.base == base], np.intp)
            for base in (SCRATCH, _TABLE)
        }

    def _append(self, items: Sequence[Any], before: int = 0) -> Place:
        """Returns the place that is ``before`` words short of the items."""
        start = len(self._words)
        for word, item in enumerate(items, start):
            if isinstance(item, Place):
                self._places[word] = item
        self._words += [0 if isinstance(item, Place) else item for item in items]
        return Place(_TABLE, 8 * (start - before))

    def _array(self, place: Place) -> Place:
        return self._append([place, len(place.shape), self._append(place.shape)], DATA)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, np.ndarray):
            return id(argument)
        if isinstance(argument, list):
            return self._array(self._append(argument))
        if type(argument) is tuple:
            return self._append([*map(self._array, (*argument, Place(0, 0)))], ITEMS)
        return argument

    def table_for(self, scratch: np.ndarray) -> np.ndarray:
        table = self._table.copy()
        table[self._from[_TABLE]] += table.ctypes.data
        table[self._from[SCRATCH]] += scratch.ctypes.data
        return table

    def on(self, scratch: np.ndarray) -> Callable[[tuple[Any, ...]], None]:
        """A function of the tuple of arrays, for use by one thread at a time."""
        table, driver, parts = self.table_for(scratch), self.driver, self.parts
        address = table.ctypes.data

        def run(arrays: tuple[Any, ...], keeps: Any = (self, table, scratch)) -> None:
            driver(address, id(arrays), threads.board_for(parts) if parts > 1 else 0)

        def stoppable(arrays: tuple[Any, ...]) -> None:
            stopping.run_stoppable(lambda flag: run((flag, *arrays[1:])))

        return stoppable if self.is_long else run
