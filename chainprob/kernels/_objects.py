"""Read tuples and NumPy arrays from machine code, which spares Python from listing addresses."""

from llvmlite import ir

from chainprob.kernels._control_flow import word_at

# Each keeps its fields right after the object's header. NumPy's are part of its stable ABI.
_ITEMS, _DATA = tuple.__basicsize__ // 8, object.__basicsize__ // 8
_SHAPE = _DATA + 2


def item_of(b: ir.IRBuilder, items: ir.Value, index: int) -> ir.Value:
    return b.load(word_at(b, items, _ITEMS + index))


def data_of(b: ir.IRBuilder, array: ir.Value) -> ir.Value:
    return b.load(word_at(b, array, _DATA))


def length_of(b: ir.IRBuilder, array: ir.Value, axis: int) -> ir.Value:
    return b.load(word_at(b, b.load(word_at(b, array, _SHAPE)), axis))
