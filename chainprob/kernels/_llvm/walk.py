"""Machine code that carries any general kernel over arrays of any shape, strides and dtype.

It takes a chunk of elements at a time. For each operand a *mover* copies the chunk between the
array and a contiguous buffer of the working dtype, or adds it to the array. The kernel gets the
address of each buffer, or of the array itself where that is already laid out as one. Shapes and
strides are read from the arrays, so a call needs no plan.

The function takes an int64 array of :class:`Header`, each operand's mover and the shape; then a
tuple of the operands and the stop flag; and then the number of the part to do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from chainprob.kernels._llvm.builder import (
    I64,
    axes_of,
    call_at,
    counting,
    data_of,
    define,
    forever,
    item_of,
    lesser,
    variable,
    word_at,
)
from chainprob.kernels._llvm.simd import Vectors, scalar_type
from chainprob.kernels._llvm.stopping import return_if_set
from chainprob.kernels._trace import expr as e

CHUNK = 512
BUFFER_BYTES = 8 * CHUNK + 64  # a last vector may overrun, and buffers should not share cache sets
_LANES = 8
_WIDEST_VECTOR = 16
_MOST_AXES = 65


class Header(NamedTuple):
    kernel: Any
    inputs: Any
    operands: Any
    itemsize: Any
    ndim: Any
    unit: Any
    """Parts meet at multiples of this many elements."""
    units: Any
    parts: Any
    load: Any
    store: Any
    """These two are the movers that only copy."""


def write_mover(
    module: ir.Module, name: str, action: e.Op | str, dtype: np.dtype, working: np.dtype
) -> None:
    """``action`` is "load", "store", or the reduction by which the buffer joins the array."""
    b = define(module, name, 6)
    first, step, count, gap, rows, buffer = b.function.args
    v = Vectors(b, dtype, _LANES)

    def place(start: ir.Value, index: ir.Value, stride: ir.Value, kind: ir.Type) -> ir.Value:
        return b.inttoptr(b.add(start, b.mul(index, stride)), kind.as_pointer())

    def buffered(index: ir.Value, is_vector: bool) -> ir.Value:
        kind = v.of(scalar_type(working)) if is_vector else scalar_type(working)
        return place(buffer, b.add(b.mul(row, count), index), I64(working.itemsize), kind)

    def given(index: ir.Value, is_vector: bool) -> ir.Value:
        return place(address, index, step, v.real if is_vector else v.real.element)

    def join(index: ir.Value, is_vector: bool, target: ir.Value) -> None:
        value = v.cast(b.load(buffered(index, is_vector), align=1), working, dtype)
        if isinstance(action, e.Op):
            value = v.combine(action, b.load(target, align=1), value)
        b.store(value, target, align=1)

    def move(index: ir.Value, is_vector: bool) -> None:
        if action != "load":
            return join(index, is_vector, given(index, is_vector))
        value = v.cast(b.load(given(index, is_vector), align=1), dtype, working)
        return b.store(value, buffered(index, is_vector), align=1)

    def sweep(visit: Callable[[ir.Value, bool], None], in_vectors: ir.Value) -> None:
        with counting(b, I64(0), in_vectors, _LANES) as index:
            visit(index, True)
        with counting(b, in_vectors, count) as index:
            visit(index, False)

    whole = b.and_(count, I64(-_LANES))
    with counting(b, I64(0), rows) as row:
        address = b.add(first, b.mul(row, gap))
        with b.if_else(b.icmp_signed("==", step, I64(0))) as (one_element, many):
            with many:
                sweep(move, b.select(b.icmp_signed("==", step, I64(dtype.itemsize)), whole, I64(0)))
            with one_element:
                own = given(I64(0), False)
                if action == "load":
                    value = v.splat(v.cast(b.load(own, align=1), dtype, working))
                    with counting(b, I64(0), count, _LANES) as index:
                        b.store(value, buffered(index, True), align=1)
                elif isinstance(action, e.Op):
                    totals = variable(b, b.load(own)), variable(b, v.neutral(action, v.real))
                    sweep(lambda index, wide: join(index, wide, totals[wide]), whole)
                    b.store(
                        v.combine(action, b.load(totals[0]), v.fold(action, b.load(totals[1]))), own
                    )
                else:
                    move(I64(0), False)
    b.ret_void()


def _axes_scratch(b: ir.IRBuilder) -> list[ir.Value]:
    return [b.alloca(I64, _MOST_AXES + 1) for _ in range(2)]


def _merge_axes(
    b: ir.IRBuilder, array: ir.Value, shape: ir.Value, ndim: ir.Value, scratch: list[ir.Value]
) -> Any:
    """The lengths and strides by which ``array`` walks ``shape``, last axis first.

    Axes that it walks as one are merged. The one after the outermost has a length of 0.
    """
    lengths, strides = scratch
    own_ndim, own_shape, own_strides = axes_of(b, array)
    last = variable(b, I64(0))
    b.store(I64(1), lengths)
    b.store(I64(0), strides)
    with counting(b, I64(0), ndim) as back:
        length = b.load(word_at(b, shape, b.sub(b.sub(ndim, back), I64(1))))
        with b.if_then(b.icmp_signed(">", length, I64(1))):
            stride, axis = variable(b, I64(0)), b.sub(b.sub(own_ndim, back), I64(1))
            with b.if_then(b.icmp_signed(">=", axis, I64(0))):
                moves = b.icmp_signed(">", b.load(word_at(b, own_shape, axis)), I64(1))
                b.store(b.select(moves, b.load(word_at(b, own_strides, axis)), I64(0)), stride)
            run, step = (b.load(b.gep(x, [b.load(last)])) for x in (lengths, strides))
            is_first = b.icmp_signed("==", run, I64(1))
            continues = b.icmp_signed("==", b.load(stride), b.mul(run, step))
            index = b.add(b.load(last), b.zext(b.not_(b.or_(is_first, continues)), I64))
            b.store(index, last)
            b.store(b.select(continues, b.mul(run, length), length), b.gep(lengths, [index]))
            b.store(b.select(continues, step, b.load(stride)), b.gep(strides, [index]))
    b.store(I64(0), b.gep(lengths, [b.add(b.load(last), I64(1))]))
    b.store(I64(0), b.gep(strides, [b.add(b.load(last), I64(1))]))
    return lengths, strides, b.load(last)


def _write_walk(module: ir.Module) -> ir.Function:
    """Hands a chunk to a mover, in blocks of whole rows or pieces of one."""
    b = define(module, "walk", 8)
    b.function.linkage = "internal"
    array, mover, shape, ndim, start, count, buffer, itemsize = b.function.args
    lengths, strides, last = _merge_axes(b, array, shape, ndim, _axes_scratch(b))
    (length, height), (step, gap) = (
        [b.load(b.gep(x, [I64(axis)])) for axis in range(2)] for x in (lengths, strides)
    )
    done = variable(b, I64(0))
    with forever(b) as finished:
        left, position = b.sub(count, b.load(done)), b.add(start, b.load(done))
        with b.if_then(b.icmp_signed("<=", left, I64(0))):
            b.branch(finished)
        address, rest, row = (variable(b, x) for x in (data_of(b, array), position, I64(0)))
        with counting(b, I64(0), b.add(last, I64(1))) as axis:
            size, stride = (b.load(b.gep(x, [axis])) for x in (lengths, strides))
            index = b.urem(b.load(rest), size)
            b.store(b.udiv(b.load(rest), size), rest)
            b.store(b.add(b.load(address), b.mul(index, stride)), address)
            b.store(b.select(b.icmp_signed("==", axis, I64(1)), index, b.load(row)), row)
        width = lesser(b, b.sub(length, b.urem(position, length)), left)
        rows = lesser(b, b.udiv(left, length), b.sub(height, b.load(row)))
        is_block = b.and_(b.icmp_signed("==", width, length), b.icmp_signed(">", rows, I64(0)))
        rows, here = b.select(is_block, rows, I64(1)), b.add(buffer, b.mul(b.load(done), itemsize))
        call_at(b, mover, b.load(address), step, width, gap, rows, here)
        b.store(b.add(b.load(done), b.mul(rows, width)), done)
    b.ret_void()
    return b.function


def write_driver(module: ir.Module, name: str) -> None:
    walk, b = _write_walk(module), define(module, name, 3)
    numbers, operands, part = b.function.args
    numbers, fields = data_of(b, numbers), len(Header._fields)
    header = Header(*(b.load(word_at(b, numbers, index)) for index in range(fields)))
    movers = b.add(numbers, I64(8 * fields))
    shape = b.add(movers, b.mul(header.operands, I64(8)))
    stop = data_of(b, item_of(b, operands, header.operands))
    memory = b.alloca(ir.IntType(8), b.mul(header.operands, I64(BUFFER_BYTES)))
    memory.align = 64
    places, steps = (b.alloca(I64, header.operands) for _ in range(2))
    first, end = (
        b.mul(b.udiv(b.mul(header.units, b.add(part, I64(i))), header.parts), header.unit)
        for i in range(2)
    )

    def equal(x: ir.Value, y: ir.Value) -> ir.Value:
        return b.icmp_signed("==", x, y)

    def buffer_of(slot: ir.Value) -> ir.Value:
        return b.add(b.ptrtoint(memory, I64), b.mul(slot, I64(BUFFER_BYTES)))

    def move(slot: ir.Value) -> None:
        array, mover = item_of(b, operands, slot), b.load(word_at(b, movers, slot))
        extent = shape, header.ndim, start, count
        b.call(walk, [array, mover, *extent, buffer_of(slot), header.itemsize])

    # The stride of each operand that has only one, and otherwise -1.
    scratch = _axes_scratch(b)
    with counting(b, I64(0), header.operands) as slot:
        _, strides, last = _merge_axes(b, item_of(b, operands, slot), shape, header.ndim, scratch)
        b.store(b.select(equal(last, I64(0)), b.load(strides), I64(-1)), b.gep(steps, [slot]))

    with counting(b, first, end, CHUNK) as start:
        return_if_set(b, stop)
        count = lesser(b, b.sub(end, start), I64(CHUNK))
        fills_vectors = equal(b.urem(count, I64(_WIDEST_VECTOR)), I64(0))
        with counting(b, I64(0), header.operands) as slot:
            step, mover = b.load(b.gep(steps, [slot])), b.load(word_at(b, movers, slot))
            copies = b.or_(equal(mover, header.load), equal(mover, header.store))
            in_place = b.and_(b.and_(copies, fills_vectors), equal(step, header.itemsize))
            own = b.add(data_of(b, item_of(b, operands, slot)), b.mul(start, step))
            b.store(b.select(in_place, own, buffer_of(slot)), b.gep(places, [slot]))
            is_filled = b.and_(equal(step, I64(0)), b.icmp_signed(">", start, first))
            is_input = b.icmp_signed("<", slot, header.inputs)
            with b.if_then(b.and_(is_input, b.not_(b.or_(in_place, is_filled)))):
                move(slot)
        call_at(b, header.kernel, b.ptrtoint(places, I64), count)
        with (
            counting(b, header.inputs, header.operands) as slot,
            b.if_then(equal(b.load(b.gep(places, [slot])), buffer_of(slot))),
        ):
            move(slot)
    b.ret_void()
