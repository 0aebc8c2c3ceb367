"""Write a program's arithmetic as LLVM vector instructions.

Explicit vectors, unlike a scalar loop left to the optimiser, are certain to vectorise, and can skip
a rare branch for a whole vector.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from chainprob.kernels._llvm.builder import I1, I32, I64, lesser
from chainprob.kernels._llvm.cache_folder import entry_name
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import Formula
from chainprob.kernels._trace.program import Program
from chainprob.kernels._trace.rare_branches import rare_branch_guard

REGISTER_BYTES = 32
_LONG_PROGRAM = 1500  # steps; beyond this, wider vectors would take seconds to compile

_BINARY = {
    e.ADD: "fadd",
    e.SUB: "fsub",
    e.MUL: "fmul",
    e.DIV: "fdiv",
    e.AND: "and_",
    e.OR: "or_",
}
_INTRINSICS = {e.ABS: "fabs", e.SQRT: "sqrt", e.FLOOR: "floor", e.FMA: "fmuladd"}
_INTRINSICS |= {e.LIBM_SIN: "sin", e.LIBM_COS: "cos"}
_ORDERED = {e.LT: "<", e.LE: "<=", e.EQ: "=="}


def scalar_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


def type_suffix(kind: ir.Type) -> str:
    """A type as LLVM spells it in the name of an intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name


def lanes_for(program: Program, working: np.dtype) -> int:
    is_long = len(e.schedule(program.outputs)) > _LONG_PROGRAM
    return REGISTER_BYTES * (1 if is_long else 2) // working.itemsize


def subroutine_identity(function: Formula, working: np.dtype, lanes: int) -> str:
    return f"subroutine {function.name} {working} {lanes}"


@functools.lru_cache(maxsize=4096)
def _repeated(kind: ir.VectorType, spelling: str, value: float) -> ir.Constant:
    # A constant remembers its text, which is slow to make. The spelling tells 0.0 from -0.0.
    return ir.Constant(kind, [value] * kind.count)


class Vectors:
    """Builds operations on 64-byte vectors. Split over narrower registers, they hide latency."""

    def __init__(self, builder: ir.IRBuilder, working: np.dtype, lanes: int = 0) -> None:
        self.builder = builder
        self.working = working
        self.lanes = lanes or 64 // working.itemsize
        self.real = self.of(scalar_type(working))
        self.bits = self.of(ir.IntType(8 * working.itemsize))

    def of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def constant(self, kind: ir.VectorType, value: float) -> ir.Constant:
        return _repeated(kind, repr(value), value)

    def splat(self, scalar: ir.Value) -> ir.Value:
        empty = ir.Constant(self.of(scalar.type), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, I32(0))
        return self.builder.shuffle_vector(first, empty, self.constant(self.of(I32), 0))

    def call(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [arg.type for arg in args]), name)
        return self.builder.call(module.globals[name], args)

    def multiply_add(self, *args: ir.Value) -> ir.Value:
        return self.call(f"llvm.fmuladd.{type_suffix(self.real)}", self.real, *args)

    def first(self, count: ir.Value) -> ir.Value:
        """The mask of the first ``count`` lanes."""
        b = self.builder
        left = self.splat(b.trunc(lesser(b, count, I64(self.lanes)), I32))
        return b.icmp_signed("<", ir.Constant(self.of(I32), list(range(self.lanes))), left)

    def neutral(self, op: e.Op, kind: ir.VectorType) -> ir.Constant:
        return self.constant(kind, -0.0 if op is e.ROW_SUM else -math.inf)

    def any(self, mask: ir.Value) -> ir.Value:
        packed = self.builder.bitcast(mask, ir.IntType(self.lanes))
        return self.builder.icmp_unsigned("!=", packed, packed.type(0))

    def combine(self, op: e.Op, x: ir.Value, y: ir.Value) -> ir.Value:
        """One step of a row sum, or of a row maximum that passes over NaN in ``y``."""
        b = self.builder
        return b.fadd(x, y) if op is e.ROW_SUM else b.select(b.fcmp_ordered(">", y, x), y, x)

    def fold(self, op: e.Op, vector: ir.Value) -> ir.Value:
        """Reduce the lanes, in pairs."""
        b = self.builder
        while (count := vector.type.count) > 1:
            half, rest = 1 << (count - 1).bit_length() - 1, self.neutral(op, vector.type)
            low, high = (
                b.shuffle_vector(vector, rest, ir.Constant(ir.VectorType(I32, half), list(lanes)))
                for lanes in (range(half), range(half, 2 * half))
            )
            vector = self.combine(op, low, high)
        return b.extract_element(vector, I32(0))

    def cast(self, value: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
        """Convert a scalar or vector. One of the two types is a float."""
        if source == target:
            return value
        kind = scalar_type(target)
        kind = self.of(kind) if isinstance(value.type, ir.VectorType) else kind
        if target.kind == "b":
            return self.builder.zext(
                self.builder.fcmp_unordered("!=", value, value.type(None)), kind
            )
        if target.kind != "f":
            method = "fptosi" if target.kind == "i" else "fptoui"
        elif source.kind == "f":
            method = "fpext" if target.itemsize > source.itemsize else "fptrunc"
        else:
            method = "sitofp" if source.kind == "i" else "uitofp"
        return getattr(self.builder, method)(value, kind)

    def evaluate(self, roots: Sequence[Expr], known: dict[Expr, Any], live: ir.Value) -> list[Any]:
        """Emit what ``roots`` need. ``live`` masks the lanes that hold real elements."""
        for expr in e.schedule(roots, known, e.eager_args):
            if expr.op is e.RARELY:
                known[expr] = self._rarely(expr, known, live)
            elif isinstance(expr.op, e.Loop):
                known[expr] = self._loop(expr.op, [known[arg] for arg in expr.args], live)
            else:
                known[expr] = self.operation(expr, [known[arg] for arg in expr.args])
        return [known[root] for root in roots]

    def _rarely(self, expr: Expr, known: dict[Expr, Any], live: ir.Value) -> ir.Value:
        b = self.builder
        test, ordinary = (known[arg] for arg in e.eager_args(expr))
        needy = b.and_(test, live)
        skipped = b.block
        with b.if_then(self.any(needy)):
            (careful,) = self.evaluate([expr.args[1]], dict(known), needy)
            mixed, taken = b.select(test, careful, ordinary), b.block
        result = b.phi(self.real)
        result.add_incoming(ordinary, skipped)
        result.add_incoming(mixed, taken)
        return result

    def _loop(self, loop: e.Loop, initial: list[Any], live: ir.Value) -> list[Any]:
        """Step until no lane runs. A finished lane keeps its state, whatever its neighbours do."""
        b, before = self.builder, self.builder.block
        head, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        state, count = list(initial), b.phi(I32)
        count.add_incoming(I32(0), before)
        for i in loop.changing:
            state[i] = b.phi(self.real)
            state[i].add_incoming(initial[i], before)
        known = dict(zip(loop.state, state, strict=True))
        running = b.and_(self.evaluate([loop.running], known, live)[0], live)
        b.cbranch(b.and_(self.any(running), b.icmp_signed("<", count, I32(loop.cap))), body, after)
        b.position_at_end(body)
        new = self.evaluate([loop.updates[i] for i in loop.changing], known, running)
        for i, value in zip(loop.changing, new, strict=True):
            state[i].add_incoming(b.select(running, value, state[i]), b.block)
        count.add_incoming(b.add(count, I32(1)), b.block)
        b.branch(head)
        b.position_at_end(after)
        return state

    def operation(self, expr: Expr, args: list[Any]) -> Any:
        b, op = self.builder, expr.op
        if op is e.CONSTANT:
            with np.errstate(all="ignore"):
                return self.constant(self.real, float(np.array(expr.payload).astype(self.working)))
        if op in _BINARY:
            return getattr(b, _BINARY[op])(*args)
        if op in _INTRINSICS:
            return self.call(f"llvm.{_INTRINSICS[op]}.{type_suffix(self.real)}", self.real, *args)
        if op in _ORDERED:
            return b.fcmp_ordered(_ORDERED[op], *args)
        if op is e.NE:
            return b.fcmp_unordered("!=", *args)
        if op is e.NOT:
            return b.xor(args[0], self.constant(self.of(I1), 1))
        if op is e.NEG:
            return b.fneg(*args)
        if op is e.WHERE:
            return b.select(*args)
        if isinstance(op, Formula):
            name = entry_name(subroutine_identity(op, self.working, self.lanes))
            return self.call(name, self.real, *args)
        if op is e.ITEM:
            return args[0][expr.payload]
        return self._philox(args) if op is e.PHILOX else self._bit_operation(op, *args)

    def _philox(self, words: list[Any]) -> list[Any]:
        """Each word is the low half of a lane, whose high half is ignored."""
        b, word = self.builder, functools.partial(self.constant, self.bits)
        # Beside 2^52, a whole number is the low bits of a float64.
        shift, low = self.constant(self.real, 2.0**52), word(2**32 - 1)
        k0, k1, c0, c1, c2, c3 = (b.bitcast(b.fadd(x, shift), self.bits) for x in words)
        for _ in range(e.PHILOX_ROUNDS):
            pairs = zip((c0, c2), e.PHILOX_FACTORS, strict=True)
            p0, p1 = (b.mul(b.and_(x, low), word(factor)) for x, factor in pairs)
            c0, c1 = b.xor(b.xor(b.lshr(p1, word(32)), c1), k0), p1
            c2, c3 = b.xor(b.xor(b.lshr(p0, word(32)), c3), k1), p0
            k0, k1 = b.add(k0, word(e.PHILOX_STEPS[0])), b.add(k1, word(e.PHILOX_STEPS[1]))
        shifted = (b.or_(b.and_(x, low), b.bitcast(shift, self.bits)) for x in (c0, c1, c2, c3))
        return [b.fsub(b.bitcast(x, self.real), shift) for x in shifted]

    def _bit_operation(self, op: e.Op, x: ir.Value) -> ir.Value:
        b, info = self.builder, np.finfo(self.working)
        shift = self.constant(self.bits, info.nmant)
        if op is e.POWER_OF_TWO:
            # Adding 2^nmant leaves the biased exponent in the low bits, with no conversion.
            biased = b.fadd(x, self.constant(self.real, 2.0**info.nmant + info.maxexp - 1))
            return b.bitcast(b.shl(b.bitcast(biased, self.bits), shift), self.real)
        # x = mantissa * 2^exponent, with the mantissa in [sqrt(1/2), sqrt(2)).
        lowest = np.array(math.sqrt(0.5), self.working).view(f"i{self.working.itemsize}")
        bits = b.bitcast(x, self.bits)
        exponent = b.ashr(b.sub(bits, self.constant(self.bits, int(lowest))), shift)
        if op is e.MANTISSA:
            return b.bitcast(b.sub(bits, b.shl(exponent, shift)), self.real)
        return b.sitofp(b.trunc(exponent, self.of(I32)), self.real)


def speculate(
    v: Vectors, roots: Sequence[Expr], known: dict[Expr, Any], steady: Container[Expr]
) -> tuple[list[Any], ir.Value]:
    """Return the values, and whether they may be wrong. ``steady`` inputs outlast the loop."""
    b, steps = v.builder, e.schedule(roots, known, e.eager_args)
    for expr in steps:
        args = [known[arg] for arg in e.eager_args(expr)]
        known[expr] = args[1] if expr.op is e.RARELY else v.operation(expr, args)
    finite, tests = rare_branch_guard(steps, v.working)
    others = [test if wanted else ~test for test, wanted in tests]

    def moves(x: Expr) -> bool:
        return any(leaf.op is e.INPUT for leaf in e.schedule([x], steady))

    # Masks wider than a register would be packed and unpacked at every step.
    width = REGISTER_BYTES // v.working.itemsize
    narrow = Vectors(b, v.working, min(v.lanes, width))
    starts = range(0, v.lanes, narrow.lanes)

    def piece(x: Expr, start: int) -> ir.Value:
        if x.op.boolean:
            return narrow.operation(x, [piece(arg, start) for arg in x.args])
        lanes = ir.Constant(narrow.of(I32), list(range(start, start + narrow.lanes)))
        return b.shuffle_vector(known[x], known[x], lanes)

    # What does not move comes first, so that its part of the test can leave the loop.
    masks = [piece(test, start) for test in sorted(others, key=moves) for start in starts]
    if finite:  # a sum of values, each times 0, is NaN unless all are finite
        total = zero = narrow.constant(narrow.real, 0.0)
        for x in sorted(finite, key=moves):
            for start in starts:
                total = narrow.multiply_add(piece(x, start), zero, total)
        masks.append(b.fcmp_unordered("!=", total, total))
    wrong = narrow.any(functools.reduce(b.or_, masks)) if masks else I1(0)
    return [known[root] for root in roots], wrong
