"""Vector operations on the short rows of a hand-written loop.

LLVM unrolls a loop of known, small length before it would vectorise it, and a call to libm's exp
never vectorises. These work on the last axis of contiguous float64 arrays, at a tuple of leading
indices that are not negative. Each is made for one row length.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from chainprob.kernels import _expr as e
from chainprob.kernels._control_flow import I1, I64
from chainprob.kernels._elementary import exp
from chainprob.kernels._program import Program
from chainprob.kernels._simd import Vectors, type_suffix

_FLOAT64 = np.dtype(np.float64)


def _row(context: Any, builder: Any, kind: Any, array: Any, index: Any, length: int) -> ir.Value:
    """A pointer to the row, as one vector."""
    fields = context.make_array(kind)(context, builder, array)
    indices = [*cgutils.unpack_tuple(builder, index), I64(0)]
    first = cgutils.get_item_pointer(context, builder, kind, fields, indices)
    return builder.bitcast(first, ir.VectorType(ir.DoubleType(), length).as_pointer())


@functools.cache
def dot(length: int) -> Any:
    """``dot(a, a_index, b, b_index)`` is the inner product of two rows."""

    @intrinsic
    def call(typing_context: Any, a: Any, a_index: Any, b: Any, b_index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            left, right = (
                builder.load(_row(context, builder, kind, args[at], args[at + 1], length), align=8)
                for kind, at in ((a, 0), (b, 2))
            )
            product = builder.fmul(left, right, flags=["contract"])
            name = f"llvm.vector.reduce.fadd.{type_suffix(product.type)}"
            start = ir.DoubleType()(-0.0)
            total = Vectors(builder, _FLOAT64).call(name, start.type, start, product)
            total.fastmath.update(["reassoc", "contract"])
            return total

        return numba.float64(a, a_index, b, b_index), generate

    return call


@functools.cache
def exponentiate(length: int) -> Any:
    """``exponentiate(out, out_index, a, a_index)`` stores the exponential of a row."""
    program = Program.trace(exp, 1).lower((), _FLOAT64, _FLOAT64)

    @intrinsic
    def call(typing_context: Any, out: Any, out_index: Any, a: Any, a_index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            v = Vectors(builder, _FLOAT64, length)
            x = builder.load(_row(context, builder, a, args[2], args[3], length), align=8)
            known = {e.placeholders(1)[0]: x}
            (y,) = v.evaluate(program.outputs, known, v.constant(v.of(I1), 1))
            builder.store(y, _row(context, builder, out, args[0], args[1], length), align=8)
            return context.get_dummy_value()

        return numba.void(out, out_index, a, a_index), generate

    return call
