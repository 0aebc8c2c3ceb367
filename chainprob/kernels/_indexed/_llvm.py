"""Compile an indexed loop to machine code, and share its items among threads."""

from __future__ import annotations

import ast
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir

from chainprob.kernels._indexed._source import lowered, sizes_of
from chainprob.kernels._indexed._vectorise import Vectoriser
from chainprob.kernels._layout import FLOAT64
from chainprob.kernels._llvm import machine_code, threads
from chainprob.kernels._llvm.builder import (
    I1,
    I64,
    counting,
    data_of,
    define,
    item_of,
    length_of,
    lesser,
    variable,
    word_at,
)
from chainprob.kernels._llvm.simd import Vectors, scalar_type, type_suffix
from chainprob.kernels._llvm.stopping import return_if_set

Kinds = Sequence[tuple[np.dtype, int]]
"""Each array's dtype and number of axes."""

_DOUBLE = ir.DoubleType()
# Reordering lets sums vectorise. Nothing here assumes away infinities or NaN.
_FLAGS = "contract", "reassoc", "nsz"
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_LOGIC = {ast.BitAnd: "and_", ast.BitOr: "or_"}
_COMPARISONS = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_SHORT = 64  # A loop of a known length up to this needs no look at the stop flag.


def _depth(body: Sequence[Any]) -> int:
    """How deeply the loops in ``body`` nest."""
    depths = (isinstance(node, ast.For) + _depth(getattr(node, "body", [])) for node in body)
    return max(depths, default=0)


class Writer:
    """Writes the body. A literal stays a Python number until it meets a value with a type."""

    def __init__(self, b: ir.IRBuilder, constants: Mapping[str, Any], stop: ir.Value) -> None:
        self.b, self.constants, self.stop = b, constants, stop
        self.loops = 0  # those that are open
        self.has_long_items = False
        self.arrays: dict[str, tuple[ir.Value, list[ir.Value]]] = {}
        self.operations: Mapping[str, Callable[..., list[Any]]] = {}
        self.names: dict[str, Any] = {}

    def convert(self, x: Any, kind: ir.Type) -> ir.Value:
        if not isinstance(x, ir.Value):
            return kind(x if kind == I64 else float(x))
        if x.type == kind:
            return x
        widen = self.b.fpext if kind == _DOUBLE else self.b.fptrunc
        return self.b.sitofp(x, kind) if x.type == I64 else widen(x, kind)

    def _alike(self, *values: Any) -> list[ir.Value]:
        kinds = {x.type for x in values if isinstance(x, ir.Value)} - {I64}
        if len(kinds) > 1 or (not kinds and any(isinstance(x, float) for x in values)):
            kinds = {_DOUBLE}
        kind = kinds.pop() if kinds else I64
        return [self.convert(x, kind) for x in values]

    def element(self, name: str, indices: Sequence[Any]) -> ir.Value:
        b, (data, shape) = self.b, self.arrays[name]
        offset, *rest = (self.convert(index, I64) for index in indices)
        for index, length in zip(rest, shape[1:], strict=True):
            offset = b.add(b.mul(offset, length, flags=["nsw"]), index, flags=["nsw"])
        return b.gep(data, [offset], inbounds=True)

    def _place(self, node: Any) -> ir.Value:
        if isinstance(node, ast.Name):
            return self.names[node.id]
        indices = getattr(node.slice, "elts", [node.slice])
        return self.element(node.value.id, list(map(self.value, indices)))

    def _binary(self, op: Any, left: Any, right: Any) -> ir.Value:
        b, (x, y) = self.b, self._alike(left, right)
        if type(op) in _LOGIC:
            return getattr(b, _LOGIC[type(op)])(x, y)
        if type(op) in _COMPARISONS:
            ordered = b.fcmp_unordered if isinstance(op, ast.NotEq) else b.fcmp_ordered
            return (b.icmp_signed if x.type == I64 else ordered)(_COMPARISONS[type(op)], x, y)
        if x.type == I64:
            return getattr(b, _ARITHMETIC[type(op)])(x, y, flags=["nsw"])
        return getattr(b, f"f{_ARITHMETIC[type(op)]}")(x, y, flags=_FLAGS)

    def value(self, node: Any) -> Any:
        b = self.b
        match node:
            case ast.Constant(value=number):
                return number
            case ast.Name(id=name) if name in self.names:
                held = self.names[name]
                return b.load(held) if isinstance(held, ir.AllocaInstr) else held
            case ast.Name(id=name):
                return self.constants[name]
            case ast.UnaryOp(ast.USub(), operand):
                x = self.value(operand)
                if not isinstance(x, ir.Value):
                    return -x
                return b.neg(x) if x.type == I64 else b.fneg(x)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._binary(op, self.value(left), self.value(right))
            case ast.IfExp(test, body, orelse):
                return b.select(
                    self.value(test), *self._alike(self.value(body), self.value(orelse))
                )
            case ast.Call(ast.Name(id="min"), args):
                return lesser(b, *self._alike(*map(self.value, args)))
            case ast.Call(ast.Name(id="abs"), [argument]):
                x = self.value(argument)
                return Vectors(b, FLOAT64).call(f"llvm.fabs.{type_suffix(x.type)}", x.type, x)
            case ast.Call(ast.Name(id="zero_of"), [ast.Name(id=name)]):
                return self.arrays[name][0].type.pointee(0.0)
            case ast.Call(ast.Name(id="exp" | "log" | "sqrt" as name), [argument]):
                x = self.convert(self.value(argument), _DOUBLE)
                return Vectors(b, FLOAT64).call(f"llvm.{name}.f64", _DOUBLE, x)
            case ast.Call(ast.Name(id=name), args) if name in self.operations:
                return self.operations[name](self, args)
            case ast.Subscript(ast.Attribute(ast.Name(id=name), "shape"), ast.Constant(int(axis))):
                return self.arrays[name][1][axis]
            case ast.Subscript(ast.Name(id=name), ast.Constant(int(index))) if name in self.names:
                return self.names[name][index]
            case ast.Subscript():
                return b.load(self._place(node))
        raise NotImplementedError(f"an indexed loop cannot use {ast.unparse(node)}")

    def _assign(self, target: Any, x: Any) -> None:
        if not isinstance(target, ast.Name) or target.id in self.names:
            place = self._place(target)
            self.b.store(self.convert(x, place.type.pointee), place)
        elif isinstance(x, list):  # the results of a vector operation
            self.names[target.id] = x
        else:
            self.names[target.id] = variable(self.b, self._alike(x)[0])

    def block(self, body: Sequence[Any], **bound: ir.Value) -> None:
        b, outer = self.b, self.names
        self.names = outer | bound
        for node in body:
            match node:
                case ast.Assign(targets, value):
                    x = self.value(value)
                    for target in targets:
                        self._assign(target, x)
                case ast.AugAssign(target, op, value):
                    self._assign(target, self._binary(op, self.value(target), self.value(value)))
                case ast.Expr(value):
                    self.value(value)
                case ast.If(test, inner, []):
                    with b.if_then(self.convert(self.value(test), I1)):
                        self.block(inner)
                case ast.For(ast.Name(id=name), ast.Call(args=args), inner):
                    start, stop, *down = self._alike(
                        *[0] * (len(args) == 1), *map(self.value, args)
                    )
                    first, last = (I64(0), b.sub(start, stop)) if down else (start, stop)
                    is_short = isinstance(last, ir.Constant) and last.constant <= _SHORT
                    with counting(b, first, last) as index:
                        is_outer = not is_short and _depth(inner) >= (2 if self.loops else 1)
                        if self.has_long_items and is_outer:
                            return_if_set(b, self.stop)
                        self.loops += 1
                        self.block(inner, **{name: b.sub(start, index) if down else index})
                        self.loops -= 1
                case _:
                    raise NotImplementedError(f"an indexed loop cannot use {ast.unparse(node)}")
        self.names = outer


def _write(
    module: ir.Module, name: str, function: Any, kinds: Kinds, fixed: Mapping[str, int]
) -> None:
    """The function takes the array [count, parts, *sizes], the arrays and stop flag, and a part."""
    names, body = lowered(function)
    floats = {name for name, (kind, _) in zip(names, kinds, strict=True) if kind == np.float64}
    vectoriser = Vectoriser(fixed, floats)
    body = vectoriser.block(body, set())

    # Only as arguments can the arrays be declared not to overlap.
    pointers = [scalar_type(kind).as_pointer() for kind, _ in kinds]
    inner = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3 + pointers), "body")
    inner.linkage = "internal"
    b = define(module, name, 3)
    arrays = (item_of(b, b.function.args[1], slot) for slot in range(len(kinds)))
    data = [b.inttoptr(data_of(b, x), kind) for x, kind in zip(arrays, pointers, strict=True)]
    b.call(inner, [*b.function.args, *data])
    b.ret_void()

    b = ir.IRBuilder(inner.append_basic_block())
    numbers, operands, part, *data = inner.args
    numbers = data_of(b, numbers)
    writer = Writer(b, function.__globals__, data_of(b, item_of(b, operands, len(kinds))))
    writer.operations = vectoriser.operations
    writer.has_long_items = bool(fixed)  # Elsewhere a look at the flag is not worth its cost.
    for slot, (own, pointer, (_, ndim)) in enumerate(zip(names, data, kinds, strict=True)):
        pointer.add_attribute("noalias")
        shape = [length_of(b, item_of(b, operands, slot), axis) for axis in range(ndim)]
        writer.arrays[own] = pointer, shape
    for index, size in enumerate(sizes_of(function), 2):
        writer.names[size] = I64(fixed[size]) if fixed else b.load(word_at(b, numbers, index))
    count, parts = (b.load(word_at(b, numbers, index)) for index in range(2))
    start, stop = (b.sdiv(b.mul(count, b.add(part, I64(i))), parts) for i in range(2))
    with counting(b, start, stop) as item:
        return_if_set(b, writer.stop)
        writer.block(body, s=item)
    b.ret_void()


@functools.cache
def _compiled(function: Any, kinds: Kinds, fixed: tuple[tuple[str, int], ...]) -> int:
    source = hashlib.sha256(Path(function.__code__.co_filename).read_bytes()).hexdigest()
    return machine_code.address_of(
        repr((function.__name__, source, kinds, fixed)),
        lambda module, name: _write(module, name, function, kinds, dict(fixed)),
        scalar=True,
    )


def prepare(
    function: Callable[..., None],
    count: int,
    parts: int,
    kinds: Kinds,
    sizes: Mapping[str, int],
    specialise: bool,
) -> tuple[int, np.ndarray]:
    """The address of the code, and the numbers that it takes."""
    code = _compiled(function, kinds, tuple(sizes.items()) if specialise else ())
    return code, np.array([count, parts, *[sizes[name] for name in sizes_of(function)]], np.int64)


def run(
    function: Callable[..., None],
    count: int,
    parts: int,
    arrays: tuple[np.ndarray, ...],
    sizes: Mapping[str, int],
    *,
    specialise: bool = False,
    is_long: bool = False,
) -> None:
    """Do ``count`` items. With ``specialise``, the code is compiled for these very sizes.

    Ctrl-C stops a call that ``is_long``: between items, and if specialised inside them too.
    """
    if not all(x.flags.c_contiguous and x.flags.aligned for x in arrays):
        raise ValueError(f"{function.__name__} takes contiguous arrays")
    kinds = tuple([(x.dtype, x.ndim) for x in arrays])
    code, numbers = prepare(function, count, parts, kinds, sizes, specialise)
    threads.run_kernel(code, numbers, arrays, parts, is_long)
