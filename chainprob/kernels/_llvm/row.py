"""Write the innermost loops of a kernel: as few passes along a row as its reductions allow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from chainprob.kernels._layout import FLOAT64
from chainprob.kernels._llvm.builder import I1, I32, I64, counting, lesser, variable
from chainprob.kernels._llvm.simd import (
    Vectors,
    lanes_for,
    scalar_type,
    speculate,
    type_suffix,
)
from chainprob.kernels._llvm.stopping import return_if_set
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.program import Program

_AHEAD = 1024  # bytes
_RUN = 8  # short rows that are added up in the working type before they join a float64 total

Sink = Callable[[Any, Any, Any], None]
"""Takes a vector of results, its index in the row, and its mask if it has one."""


class Access(NamedTuple):
    """How the innermost loops reach one operand."""

    dtype: np.dtype
    walk: str  # "contiguous", "strided", or "fixed" for a stride of 0
    accumulates: bool = False
    steady: bool = False
    """Whether successive short rows meet the same elements, which then stay in registers."""


class Nest(NamedTuple):
    working: np.dtype
    depth: int
    operands: tuple[Access, ...]
    short: int = 0
    """The length of the rows, if each is to be one vector."""


class Row:
    def __init__(
        self,
        builder: ir.IRBuilder,
        program: Program,
        nest: Nest,
        length: ir.Value,
        strides: Sequence[ir.Value],
        stop: ir.Value,
    ) -> None:
        # LLVM takes a vector apart unless its length is a power of 2.
        lanes = (
            1 << (nest.short - 1).bit_length() if nest.short else lanes_for(program, nest.working)
        )
        self.b, self.v = builder, Vectors(builder, nest.working, lanes)
        self.program, self.operands, self.short = program, nest.operands, nest.short
        self.filled = None
        if 0 < nest.short < lanes:
            self.filled = ir.Constant(self.v.of(I1), [int(i < nest.short) for i in range(lanes)])
        self.length, self.strides, self.stop = length, strides, stop
        self.addresses: Sequence[ir.Value] = ()
        self.gaps: Sequence[ir.Value] = ()  # from one row to the next
        self.known: dict[Expr, Any] = {}
        self.steady_inputs: set[Expr] = set()
        self.steady: dict[int, _Total] = {}

    def write_column(self, count: ir.Value, locate: Callable[[ir.Value], list[ir.Value]]) -> None:
        """Loop over ``count`` rows. ``locate(index)`` gives the operands' addresses in each."""
        b, v = self.b, self.v
        self.addresses = first_row = locate(I64(0))
        self.gaps = [b.sub(*pair) for pair in zip(locate(I64(1)), first_row, strict=True)]
        for x in e.placeholders(self.program.arity):
            if self.operands[x.payload].steady:
                self.known[x] = self._input(x.payload, I64(0), self.filled)
        self.steady_inputs = set(self.known)
        slots = [slot for slot, x in enumerate(self.operands) if x.steady and x.accumulates]
        if not slots:
            with counting(b, I64(0), count) as index:
                self._write_row(locate(index))
            return

        totals = {slot: _Total(v, e.ROW_SUM, FLOAT64) for slot in slots}
        with counting(b, I64(0), count, _RUN) as start:
            self.steady = {slot: _Total(v, e.ROW_SUM, v.working) for slot in slots}
            with counting(b, start, lesser(b, b.add(start, I64(_RUN)), count)) as index:
                self._write_row(locate(index))
            for slot, total in totals.items():
                total.include(b.load(self.steady[slot].slot), start, None)
        self.addresses = first_row
        for slot, total in totals.items():
            if self.operands[slot].walk == "fixed":
                self._store_scalar(slot, total.finish(), total.dtype)
            else:
                self._store(slot, b.load(total.slot), I64(0), self.filled)

    def _total(self, op: e.Op, term: Expr) -> _Total:
        """A short row is summed in pairs, which loses no more than its terms already have.

        A count is exact in float32 for rows of up to 2^28 elements.
        """
        counts = term.op is e.WHERE and term.args[1].is_constant(1) and term.args[2].is_constant(0)
        is_narrow = op is e.ROW_MAX or self.short or counts
        return _Total(self.v, op, self.v.working if is_narrow else FLOAT64)

    def _write_row(self, addresses: Sequence[ir.Value]) -> None:
        program, self.addresses = self.program, addresses
        if not self.short:
            return_if_set(self.b, self.stop)
        for x in e.placeholders(program.arity):
            if x not in self.known and self.operands[x.payload].walk == "fixed":
                self.known[x] = self._input(x.payload, I64(0), None)
        outputs = dict(enumerate(program.outputs, program.arity))
        per_row = {s: outputs.pop(s) for s in list(outputs) if program.per_row[s - program.arity]}
        pending = set(program.reductions)
        while pending or outputs:

            def is_ready(roots: Sequence[Expr]) -> bool:
                return pending.isdisjoint(e.schedule(roots, self.known))

            ready = [r for r in program.reductions if r in pending and is_ready(r.args)]
            written = [slot for slot, output in outputs.items() if is_ready([output])]
            self._pass(ready, {slot: outputs.pop(slot) for slot in written})
            pending.difference_update(ready)
        if per_row:
            self._write_per_row(per_row)

    def _write_per_row(self, outputs: dict[int, Expr]) -> None:
        b, one = self.b, Vectors(self.b, self.v.working, 1)
        known = {
            r: one.splat(b.extract_element(self.known[r], I32(0))) for r in self.program.reductions
        }
        values = one.evaluate(list(outputs.values()), known, one.constant(one.of(I1), 1))
        for slot, value in zip(outputs, values, strict=True):
            self._store_scalar(slot, b.extract_element(value, I32(0)), one.working)

    def _pass(self, reductions: list[Expr], outputs: dict[int, Expr]) -> None:
        """One pass along the row, which takes some reductions and writes some outputs."""
        v, running = self.v, [self._total(r.op, r.args[0]) for r in reductions]
        sums = {
            slot: self._total(e.ROW_SUM, outputs[slot])
            for slot in outputs
            if self.operands[slot].walk == "fixed" and slot not in self.steady
        }
        totals = sums | self.steady
        sinks: list[Sink] = [total.include for total in running]
        sinks += [
            totals[s].include if s in totals else functools.partial(self._store, s) for s in outputs
        ]
        self._sweep([*(reduction.args[0] for reduction in reductions), *outputs.values()], sinks)
        for reduction, total in zip(reductions, running, strict=True):
            self.known[reduction] = v.splat(v.cast(total.finish(), total.dtype, v.working))
        for slot, total in sums.items():
            self._store_scalar(slot, total.finish(), total.dtype)

    def _sweep(self, roots: Sequence[Expr], sinks: Sequence[Sink]) -> None:
        """Loop along the row, and hand each root's value to its sink."""
        if self.short:
            self._one_vector(roots, sinks, I64(0))
        else:
            with counting(self.b, I64(0), self.length, self.v.lanes) as index:
                self._prefetch(index)
                self._one_vector(roots, sinks, index)

    def _prefetch(self, index: ir.Value) -> None:
        """Arithmetic fills the processor's window, which then cannot look far enough ahead.

        A row's later passes read from the cache, so meanwhile the next row is fetched.
        """
        b, is_later = self.b, any(reduction in self.known for reduction in self.program.reductions)
        for slot, access in enumerate(self.operands):
            if access.walk == "contiguous" and not access.accumulates:
                writes = slot >= self.program.arity
                ahead = self.gaps[slot] if is_later and not writes else I64(_AHEAD)
                offset = b.add(ahead, b.mul(index, I64(access.dtype.itemsize)))
                place = b.inttoptr(b.add(self.addresses[slot], offset), I64.as_pointer())
                self.v.call(
                    "llvm.prefetch.p0", ir.VoidType(), place, I32(int(writes)), I32(3), I32(1)
                )

    def _one_vector(self, roots: Sequence[Expr], sinks: Sequence[Sink], index: ir.Value) -> None:
        """A whole vector first tries the ordinary formula, with no masks and one branch.

        One that needs a rare branch, like a row's ragged end, goes through the general code.
        """
        b, v, steps = self.b, self.v, e.schedule(roots, self.known)

        def loaded(mask: ir.Value | None) -> dict[Expr, Any]:
            inputs = (x for x in steps if x.op is e.INPUT)
            return self.known | {x: self._input(x.payload, index, mask) for x in inputs}

        general, done = b.append_basic_block(), b.append_basic_block()
        if any(x.op is e.ITEM for x in steps):
            return_if_set(b, self.stop)
            b.branch(general)  # beside an iteration, masks cost nothing
        else:
            if not self.short:
                is_full = b.icmp_signed("<=", b.add(index, I64(v.lanes)), self.length)
                whole = b.append_basic_block()
                b.cbranch(is_full, whole, general).set_weights([99, 1])
                b.position_at_end(whole)
            values, wrong = speculate(v, roots, loaded(self.filled), self.steady_inputs)
            ordinary = b.append_basic_block()
            b.cbranch(wrong, general, ordinary).set_weights([1, 999])
            b.position_at_end(ordinary)
            for sink, value in zip(sinks, values, strict=True):
                sink(value, index, self.filled)
            b.branch(done)

        b.position_at_end(general)
        mask = self.filled if self.short else v.first(b.sub(self.length, index))
        values = v.evaluate(roots, loaded(mask), self._mask(mask))
        for sink, value in zip(sinks, values, strict=True):
            sink(value, index, mask)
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

    def _input(self, slot: int, index: ir.Value, mask: ir.Value | None) -> ir.Value:
        v, access = self.v, self.operands[slot]
        if access.walk == "fixed":
            scalar = self.b.load(self._scalar_pointer(slot), align=1)
            return v.splat(v.cast(scalar, access.dtype, v.working))
        return v.cast(self._load(slot, index, mask), access.dtype, v.working)

    def _load(self, slot: int, index: ir.Value, mask: ir.Value | None) -> ir.Value:
        kind, place = self._locate(slot, index)
        contiguous = self.operands[slot].walk == "contiguous"
        if contiguous and mask is None:
            return self.b.load(place, align=1)
        name = _masked("load" if contiguous else "gather", kind, place)
        return self.v.call(name, kind, place, I32(1), self._mask(mask), self.v.constant(kind, 1))

    def _store(self, slot: int, value: ir.Value, index: ir.Value, mask: ir.Value | None) -> None:
        access = self.operands[slot]
        if value.type.element != scalar_type(access.dtype):
            value = self.v.cast(value, self.v.working, access.dtype)
        if access.accumulates:
            value = self.b.fadd(self._load(slot, index, mask), value)
        kind, place = self._locate(slot, index)
        if access.walk == "contiguous" and mask is None:
            self.b.store(value, place, align=1)
        elif access.walk == "contiguous" and self.short:  # a masked store is slow on AMD
            part = ir.Constant(ir.VectorType(I32, self.short), list(range(self.short)))
            value = self.b.shuffle_vector(value, value, part)
            self.b.store(value, self.b.bitcast(place, value.type.as_pointer()), align=1)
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
    """A running sum or maximum, kept lane by lane until the row ends."""

    def __init__(self, v: Vectors, op: e.Op, dtype: np.dtype) -> None:
        self.v, self.op, self.dtype = v, op, dtype
        self.neutral = v.neutral(op, v.of(scalar_type(dtype)))
        self.slot = variable(v.builder, self.neutral)

    def include(self, value: ir.Value, index: ir.Value, mask: ir.Value | None) -> None:
        b, value = self.v.builder, self.v.cast(value, self.v.working, self.dtype)
        if mask is not None:
            value = b.select(mask, value, self.neutral)
        b.store(self.v.combine(self.op, b.load(self.slot), value), self.slot)

    def finish(self) -> ir.Value:
        return self.v.fold(self.op, self.v.builder.load(self.slot))
