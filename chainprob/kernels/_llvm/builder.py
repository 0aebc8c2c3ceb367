"""Functions, loops, variables and the fields of Python objects, for code that writes LLVM."""

import contextlib
from collections.abc import Iterator

from llvmlite import ir

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)


def define(module: ir.Module, name: str, arity: int) -> ir.IRBuilder:
    """Start a function of 64-bit integers that returns nothing."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * arity), name)
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block())


def variable(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A slot that is set to ``value`` here. LLVM keeps it in registers."""
    here = b.block
    b.position_at_start(b.function.entry_basic_block)
    slot = b.alloca(value.type)
    b.position_at_end(here)
    b.store(value, slot)
    return slot


def word_at(b: ir.IRBuilder, address: ir.Value, index: int | ir.Value = 0) -> ir.Value:
    """A pointer to one of the 64-bit integers that start at ``address``."""
    offset = I64(index) if isinstance(index, int) else index
    return b.gep(b.inttoptr(address, I64.as_pointer()), [offset])


def call_at(b: ir.IRBuilder, address: ir.Value, *args: ir.Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    b.call(b.inttoptr(address, kind.as_pointer()), args)


def lesser(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.icmp_signed("<", x, y), x, y)


@contextlib.contextmanager
def counting(b: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
    """``for index in range(start, stop, step)``."""
    before = b.block
    head, body, after = (b.append_basic_block() for _ in range(3))
    b.branch(head)
    b.position_at_end(head)
    index = b.phi(I64)
    index.add_incoming(start, before)
    b.cbranch(b.icmp_signed("<", index, stop), body, after)
    b.position_at_end(body)
    yield index
    index.add_incoming(b.add(index, I64(step), flags=["nsw"]), b.block)
    b.branch(head)
    b.position_at_end(after)


@contextlib.contextmanager
def forever(b: ir.IRBuilder) -> Iterator[ir.Block]:
    """``while True``. Branching to the block that this yields is a ``break``."""
    head, after = b.append_basic_block(), b.append_basic_block()
    b.branch(head)
    b.position_at_end(head)
    yield after
    b.branch(head)
    b.position_at_end(after)


# Each keeps its fields right after the object's header. NumPy's are part of its stable ABI.
ITEMS, DATA = tuple.__basicsize__ // 8, object.__basicsize__ // 8
_NDIM, _SHAPE, _STRIDES = range(DATA + 1, DATA + 4)


def item_of(b: ir.IRBuilder, items: ir.Value, index: int | ir.Value) -> ir.Value:
    return b.load(word_at(b, b.add(items, I64(8 * ITEMS)), index))


def data_of(b: ir.IRBuilder, array: ir.Value) -> ir.Value:
    return b.load(word_at(b, array, DATA))


def length_of(b: ir.IRBuilder, array: ir.Value, axis: int) -> ir.Value:
    return b.load(word_at(b, b.load(word_at(b, array, _SHAPE)), axis))


def axes_of(b: ir.IRBuilder, array: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The number of axes, and the addresses of their lengths and strides."""
    ndim = b.load(b.bitcast(word_at(b, array, _NDIM), I32.as_pointer()))
    return b.zext(ndim, I64), b.load(word_at(b, array, _SHAPE)), b.load(word_at(b, array, _STRIDES))
