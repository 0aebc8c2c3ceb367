"""Write the loops that carry a program over strided arrays, as one LLVM function.

The function takes the addresses of a plan and of a tuple of the operands and the stop flag, and the
number of the part to do. The plan is an int64 table for each part: a row of loop lengths and, for
each operand, a row of byte strides followed by an offset.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from llvmlite import ir

from chainprob.kernels._llvm.builder import I64, counting, data_of, define, item_of, word_at
from chainprob.kernels._llvm.row import Nest, Row
from chainprob.kernels._llvm.stopping import return_if_set
from chainprob.kernels._trace.program import Program


def write(module: ir.Module, name: str, program: Program, nest: Nest) -> None:
    b = define(module, name, 3)
    plan, operands, part = b.function.args
    width, height = nest.depth + 1, len(nest.operands) + 1
    start = b.add(data_of(b, plan), b.mul(part, I64(8 * width * height)))
    lengths, *table = (
        [b.load(word_at(b, start, row * width + column)) for column in range(width)]
        for row in range(height)
    )

    def moved(addresses: Sequence[ir.Value], axis: int, index: ir.Value) -> list[ir.Value]:
        pairs = zip(addresses, table, strict=True)
        return [b.add(address, b.mul(index, row[axis])) for address, row in pairs]

    addresses = [b.add(data_of(b, item_of(b, operands, i)), row[-1]) for i, row in enumerate(table)]
    stop = data_of(b, item_of(b, operands, len(table)))
    column = nest.depth - 2
    with contextlib.ExitStack() as loops:
        for axis in range(column):
            index = loops.enter_context(counting(b, I64(0), lengths[axis]))
            return_if_set(b, stop)
            addresses = moved(addresses, axis, index)
        row = Row(b, program, nest, lengths[-2], [strides[-2] for strides in table], stop)
        row.write_column(lengths[column], lambda index: moved(addresses, column, index))
    b.ret_void()
