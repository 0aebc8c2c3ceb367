"""Write the loops that carry a program over strided arrays, as the body of a Numba function.

The function reads a plan, an int64 array: the next part to claim, the count of parts finished,
the count of parts, each part, and each operand's address. A part is a table with a row of loop
lengths and, for each operand, a row of byte strides followed by an offset. Every thread calls the
same function on the same plan, and claims parts until none is left.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from chainprob.kernels import _expr as e
from chainprob.kernels._expr import Expr
from chainprob.kernels._program import Program
from chainprob.kernels._simd import I1, I32, I64, Vectors, scalar_type, type_suffix

_HEADER = 3
_FLOAT64 = np.dtype("float64")
_SPINS = 200_000

Sink = Callable[[Any, Any, Any], None]
"""Takes a vector of results, its index in the row, and its mask if it has one."""


class Access(NamedTuple):
    """How the innermost loop reaches one operand."""

    dtype: np.dtype
    walk: str  # "contiguous", "strided", or "fixed" for a stride of 0
    accumulates: bool = False


class Nest(NamedTuple):
    working: np.dtype
    depth: int
    operands: tuple[Access, ...]
    lanes: int = 0
    """The vector length, if not the usual."""


def write(builder: ir.IRBuilder, plan_address: ir.Value, program: Program, nest: Nest) -> ir.Value:
    """Emit the whole function. It returns whether every part has finished."""
    b = builder
    plan = b.inttoptr(plan_address, I64.as_pointer())
    next_part, finished, count_at = (b.gep(plan, [I64(slot)]) for slot in range(_HEADER))
    count = b.load(count_at)
    claim, work, wait = (b.append_basic_block(name) for name in ("claim", "work", "wait"))
    b.branch(claim)
    b.position_at_end(claim)
    part = b.atomic_rmw("add", next_part, I64(1), "monotonic")
    b.cbranch(b.icmp_signed("<", part, count), work, wait)

    b.position_at_end(work)
    width = nest.depth + 1
    start, bases = (
        b.gep(plan, [b.add(I64(_HEADER), b.mul(skipped, I64(width * (1 + len(nest.operands)))))])
        for skipped in (part, count)
    )
    table = [
        [b.load(b.gep(start, [I64(row * width + column)])) for column in range(width)]
        for row in range(1 + len(nest.operands))
    ]
    with contextlib.ExitStack() as loops:
        addresses = [
            b.add(b.load(b.gep(bases, [I64(slot)])), row[-1]) for slot, row in enumerate(table[1:])
        ]
        for axis in range(nest.depth - 1):
            index = loops.enter_context(cgutils.for_range(b, table[0][axis])).index
            addresses = [
                b.add(address, b.mul(index, row[axis]))
                for address, row in zip(addresses, table[1:], strict=True)
            ]
        _Row(b, program, nest, table[0][-2], addresses, [row[-2] for row in table[1:]]).write()
    b.atomic_rmw("add", finished, I64(1), "release")
    b.branch(claim)

    # Another thread's last part ends sooner than a sleeping thread would wake.
    b.position_at_end(wait)
    result = cgutils.alloca_once_value(b, I1(0))
    with cgutils.for_range(b, I64(_SPINS)) as spin:
        done = b.icmp_signed("==", b.load_atomic(finished, "acquire", 8), count)
        with b.if_then(done):
            b.store(done, result)
            spin.do_break()
    return b.load(result)


class _Row:
    """The innermost loops: one for each row reduction, then one for the outputs."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        program: Program,
        nest: Nest,
        length: ir.Value,
        addresses: Sequence[ir.Value],
        strides: Sequence[ir.Value],
    ) -> None:
        self.b, self.v = builder, Vectors(builder, nest.working, nest.lanes)
        self.program, self.operands = program, nest.operands
        self.length, self.addresses, self.strides = length, addresses, strides
        self.known: dict[Expr, Any] = {}

    def write(self) -> None:
        b, v, program = self.b, self.v, self.program
        for x in e.placeholders(program.arity):
            if (access := self.operands[x.payload]).walk == "fixed":
                scalar = b.load(self._scalar_pointer(x.payload), align=1)
                self.known[x] = v.splat(v.cast(scalar, access.dtype, v.working))
        while pending := [r for r in program.reductions if r not in self.known]:
            ready = [r for r in pending if not set(pending) & set(e.schedule(r.args, self.known))]
            totals = [_Total(v, reduction.op) for reduction in ready]
            self._sweep([reduction.args[0] for reduction in ready], [t.include for t in totals])
            for reduction, total in zip(ready, totals, strict=True):
                self.known[reduction] = v.splat(v.cast(total.finish(), total.dtype, v.working))

        swept = {}
        for slot, (output, per_row) in enumerate(
            zip(program.outputs, program.per_row, strict=True), program.arity
        ):
            if per_row:
                (value,) = v.evaluate([output], self.known, v.constant(v.of(I1), 1))
                self._store_scalar(slot, b.extract_element(value, I32(0)), v.working)
            else:
                swept[slot] = output
        if swept:
            self._write_outputs(swept)

    def _write_outputs(self, outputs: dict[int, Expr]) -> None:
        totals = {
            slot: _Total(self.v, e.ROW_SUM)
            for slot in outputs
            if self.operands[slot].walk == "fixed"
        }
        sinks = [
            totals[slot].include if slot in totals else functools.partial(self._store, slot)
            for slot in outputs
        ]
        self._sweep(list(outputs.values()), sinks)
        for slot, total in totals.items():
            self._store_scalar(slot, total.finish(), total.dtype)

    def _sweep(self, roots: Sequence[Expr], sinks: Sequence[Sink]) -> None:
        """Loop along the row, and hand each root's value to its sink.

        A whole vector first tries the ordinary formula, with no masks and one branch. A vector
        that needs a rare branch, like the row's ragged end, goes through the general code.
        """
        b, v = self.b, self.v

        def loaded(index: ir.Value, mask: ir.Value | None) -> dict[Expr, Any]:
            known = dict(self.known)
            for x in e.schedule(roots, self.known):
                if x.op is e.INPUT:
                    value = self._load(x.payload, index, mask)
                    known[x] = v.cast(value, self.operands[x.payload].dtype, v.working)
            return known

        with cgutils.for_range_slice(b, I64(0), self.length, I64(v.lanes)) as (index, _):
            general, done = b.append_basic_block(), b.append_basic_block()
            left = b.sub(self.length, index)
            full = b.icmp_signed(">=", left, I64(v.lanes))
            if any(x.op is e.ITEM for x in e.schedule(roots, self.known)):
                b.branch(general)  # beside an iteration, masks cost nothing
            else:
                whole, ordinary = b.append_basic_block(), b.append_basic_block()
                b.cbranch(full, whole, general).set_weights([999, 1])
                b.position_at_end(whole)
                values, wrong = v.speculate(roots, loaded(index, None))
                b.cbranch(v.any(wrong), general, ordinary).set_weights([1, 999])
                b.position_at_end(ordinary)
                for sink, value in zip(sinks, values, strict=True):
                    sink(value, index, None)
                b.branch(done)

            b.position_at_end(general)
            filled = v.splat(b.trunc(b.select(full, I64(v.lanes), left), I32))
            live = b.icmp_signed("<", ir.Constant(v.of(I32), list(range(v.lanes))), filled)
            values = v.evaluate(roots, loaded(index, live), live)
            for sink, value in zip(sinks, values, strict=True):
                sink(value, index, live)
            b.branch(done)
            b.position_at_end(done)

    def _scalar_pointer(self, slot: int) -> ir.Value:
        kind = scalar_type(self.operands[slot].dtype)
        return self.b.inttoptr(self.addresses[slot], kind.as_pointer())

    def _locate(self, slot: int, index: ir.Value) -> tuple[ir.VectorType, ir.Value]:
        """A vector's type, and a pointer to it or a vector of pointers to its elements."""
        b, v, access = self.b, self.v, self.operands[slot]
        kind = v.of(scalar_type(access.dtype))
        if access.walk == "contiguous":
            return kind, b.bitcast(b.gep(self._scalar_pointer(slot), [index]), kind.as_pointer())
        indices = b.add(v.splat(index), ir.Constant(v.of(I64), list(range(v.lanes))))
        offsets = b.mul(indices, v.splat(self.strides[slot]))
        addresses = b.add(v.splat(self.addresses[slot]), offsets)
        return kind, b.inttoptr(addresses, v.of(kind.element.as_pointer()))

    def _load(self, slot: int, index: ir.Value, mask: ir.Value | None) -> ir.Value:
        kind, place = self._locate(slot, index)
        contiguous = self.operands[slot].walk == "contiguous"
        if contiguous and mask is None:
            return self.b.load(place, align=1)
        name = _masked("load" if contiguous else "gather", kind, place)
        return self.v.call(name, kind, place, I32(1), self._mask(mask), self.v.constant(kind, 1))

    def _store(self, slot: int, value: ir.Value, index: ir.Value, mask: ir.Value | None) -> None:
        access = self.operands[slot]
        value = self.v.cast(value, self.v.working, access.dtype)
        if access.accumulates:
            value = self.b.fadd(self._load(slot, index, mask), value)
        kind, place = self._locate(slot, index)
        if access.walk == "contiguous" and mask is None:
            self.b.store(value, place, align=1)
        else:
            name = _masked("store" if access.walk == "contiguous" else "scatter", kind, place)
            self.v.call(name, ir.VoidType(), value, place, I32(1), self._mask(mask))

    def _store_scalar(self, slot: int, value: ir.Value, dtype: np.dtype) -> None:
        access, place = self.operands[slot], self._scalar_pointer(slot)
        value = self.v.cast(value, dtype, access.dtype)
        self.b.store(self.b.fadd(self.b.load(place), value) if access.accumulates else value, place)

    def _mask(self, mask: ir.Value | None) -> ir.Value:
        return self.v.constant(self.v.of(I1), 1) if mask is None else mask


def _masked(action: str, kind: ir.Type, place: ir.Value) -> str:
    return f"llvm.masked.{action}.{type_suffix(kind)}.{type_suffix(place.type)}"


class _Total:
    """A running sum (in float64) or maximum, kept lane by lane until the row ends."""

    def __init__(self, v: Vectors, op: e.Op) -> None:
        self.v, self.sums = v, op is e.ROW_SUM
        self.dtype = _FLOAT64 if self.sums else v.working
        self.neutral = v.constant(v.of(scalar_type(self.dtype)), 0.0 if self.sums else -math.inf)
        self.slot = cgutils.alloca_once_value(v.builder, self.neutral)

    def _combine(self, a: ir.Value, c: ir.Value) -> ir.Value:
        b = self.v.builder
        return b.fadd(a, c) if self.sums else b.select(b.fcmp_ordered(">", c, a), c, a)

    def include(self, value: ir.Value, index: ir.Value, mask: ir.Value | None) -> None:
        b, value = self.v.builder, self.v.cast(value, self.v.working, self.dtype)
        if mask is not None:
            value = b.select(mask, value, self.neutral)
        b.store(self._combine(b.load(self.slot), value), self.slot)

    def finish(self) -> ir.Value:
        b = self.v.builder
        total = b.load(self.slot)
        while (half := total.type.count // 2) > 0:
            low, high = (
                b.shuffle_vector(total, total, ir.Constant(ir.VectorType(I32, half), list(lanes)))
                for lanes in (range(half), range(half, 2 * half))
            )
            total = self._combine(low, high)
        return b.extract_element(total, I32(0))
