"""Vector operations on the short rows of an indexed loop.

LLVM unrolls a loop of known, small length before it would vectorise it, and a call to libm's exp
never vectorises. These work on the last axis of float64 arrays. A row is passed as a tuple of its
array and its leading indices.
"""

import ast
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from chainprob.kernels._layout import FLOAT64
from chainprob.kernels._llvm.builder import I1
from chainprob.kernels._llvm.simd import Vectors
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.program import Program

_CHAINS = 2  # independent sums, so that a multiply-add need not wait for the last


class _Operands:
    """The rows and numbers that an operation is called with."""

    def __init__(self, writer: Any, nodes: Sequence[Any], length: int) -> None:
        self.writer, self.nodes = writer, nodes
        self.b, self.v = writer.b, Vectors(writer.b, FLOAT64, length)

    def element(self, slot: int, *last: int) -> ir.Value:
        array, *leading = self.nodes[slot].elts
        return self.writer.element(array.id, [*map(self.writer.value, leading), *last])

    def _row(self, slot: int, *inner: int) -> ir.Value:
        return self.b.bitcast(self.element(slot, *inner, 0), self.v.real.as_pointer())

    def load(self, slot: int, *inner: int) -> ir.Value:
        if isinstance(self.nodes[slot], ast.Tuple):
            return self.b.load(self._row(slot, *inner), align=8)
        number = self.writer.value(self.nodes[slot])
        return self.v.splat(self.writer.convert(number, ir.DoubleType()))

    def store(self, slot: int, value: ir.Value) -> None:
        self.b.store(value, self._row(slot), align=8)


def _operation(length: int, write: Callable[[_Operands], list[Any]]) -> Any:
    return lambda writer, nodes: write(_Operands(writer, nodes, length))


def elementwise(length: int, program: Program, reductions: Sequence[e.Op]) -> Any:
    """Takes the inputs, then a row for each output but the last few, which it reduces."""
    lowered = program.lower((), FLOAT64, FLOAT64)
    stored = len(program.outputs) - len(reductions)

    def write(operands: _Operands) -> list[Any]:
        v = operands.v
        known = {x: operands.load(x.payload) for x in e.placeholders(program.arity)}
        values = v.evaluate(lowered.outputs, known, v.constant(v.of(I1), 1))
        for slot, value in enumerate(values[:stored], program.arity):
            operands.store(slot, value)
        lowest = v.constant(v.real, -np.inf)  # in place of NaN, which a running maximum skips
        return [
            v.fold(op, value if op is e.ROW_SUM else v.combine(op, lowest, value))
            for op, value in zip(reductions, values[stored:], strict=True)
        ]

    return _operation(length, write)


def vector_times_matrix(length: int) -> Any:
    """Takes a row, a square matrix, and the row for the result."""

    def write(operands: _Operands) -> list[Any]:
        b, v = operands.b, operands.v
        sums = [v.constant(v.real, -0.0)] * _CHAINS
        for i in range(length):
            factor = v.splat(b.load(operands.element(0, i)))
            sums[i % _CHAINS] = v.multiply_add(factor, operands.load(1, i), sums[i % _CHAINS])
        operands.store(2, b.fadd(*sums))
        return []

    return _operation(length, write)
