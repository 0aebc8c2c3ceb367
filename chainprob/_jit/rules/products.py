"""Rules for matrix products."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from chainprob._jit.builder import FLOAT32, Builder, NotNative, steps
from chainprob._jit.graph import View
from chainprob._jit.rules.table import rule
from chainprob.functions import blas_call
from chainprob.kernels import FLOAT64, imported

# In multiply-adds. Tiles are wasted on less than the first, and BLAS blocks better past the second.
_SMALL, _LARGE = 512, 1 << 26


def on_each(
    graph: Builder, address: int, cells: Sequence[Any], count: int, written: Sequence[int]
) -> None:
    """A BLAS call for each member. A cell is a view of a stack, or an array of one number."""
    operands = [x if isinstance(x, View) else graph.constant(x) for x in cells]
    graph.routine(functools.partial(steps.on_each, address, count=count), operands, written)


def _for_blas(graph: Builder, stack: View) -> tuple[View, bytes, int]:
    """The stack, its flag as the transpose that Fortran sees, and its leading dimension."""
    (_, rows, columns), (_, down, across) = stack.shape, stack.strides
    if across == 1 and down >= columns:
        return stack, b"N", down
    if down == 1 and across >= rows:
        return stack, b"T", across
    return graph.copy(stack), b"N", columns


def _product(graph: Builder, a: View, b: View, dtype: np.dtype) -> View:
    if dtype not in (FLOAT32, FLOAT64):
        raise NotNative
    a, b = graph.cast(a, dtype), graph.cast(b, dtype)
    if len(b.shape) == 2 and (folded := a.reshaped((math.prod(a.shape[:-1]), a.shape[-1]))):
        a = folded
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (rows, depth), columns, count = a.shape[-2:], b.shape[-1], math.prod(batch)
    if rows * depth * columns <= _SMALL or depth == 1 or rows * columns == 1:
        left = a.permuted([*range(len(a.shape)), None])
        right = b.permuted([*range(len(b.shape) - 2), None, -2, -1])
        return graph.total(operator.mul, [left, right], [len(batch) + 1], dtype)
    if columns == 1:  # the transpose has the same layout, and fills the lanes
        a, b = (x.permuted([*range(len(x.shape) - 2), -1, -2]) for x in (b, a))
        rows, columns = columns, rows
    a, b = (
        graph.reshape(x.broadcast(batch + x.shape[-2:]), (count, *x.shape[-2:])) for x in (a, b)
    )
    out = View.new((count, rows, columns), dtype)
    if rows * depth * columns <= _LARGE:
        graph.routine(steps.multiply, [a, b, out], [2])
        return out
    (a, flag_a, lead_a), (b, flag_b, lead_b) = _for_blas(graph, a), _for_blas(graph, b)
    sizes = flag_b, flag_a, columns, rows, depth
    address, cells = blas_call("gemm", dtype, *sizes, 1.0, b, lead_b, a, lead_a, 0.0, out, columns)
    on_each(graph, address, cells, count, [len(cells) - 2])
    return out


@rule("matmul")
def _matmul(tape: Any, result: Any, a: Any, b: Any) -> View:
    left, right = tape.view(a), tape.view(b)
    left = left.permuted([None, 0]) if len(left.shape) == 1 else left
    right = right.permuted([0, None]) if len(right.shape) == 1 else right
    return _product(tape.graph, left, right, result.dtype)


@rule("einsum")
def _einsum(tape: Any, result: Any, equation: Any, *arrays: Any, optimize: Any = False) -> View:
    if not isinstance(equation, str) or result.dtype.kind != "f" or (optimize and arrays[1:]):
        raise NotNative
    views = list(map(tape.view, arrays))
    parse = imported("opt_einsum.parser").parse_einsum_input
    terms, output, _ = parse([equation, *(np.broadcast_to(0, x.shape) for x in views)])
    letters = list(dict.fromkeys(output + terms.replace(",", "")))

    def aligned(term: str, x: View) -> View:
        axes = [[axis for axis, own in enumerate(term) if own == letter] for letter in letters]
        shape = tuple(x.shape[found[0]] if found else 1 for found in axes)
        strides = tuple(sum(x.strides[axis] for axis in found) for found in axes)
        return x._replace(shape=shape, strides=strides)

    reads, summed = list(map(aligned, terms.split(","), views)), range(len(output), len(letters))
    return tape.graph.total(lambda *xs: math.prod(xs), reads, summed, result.dtype)


@rule("dot")
def _dot(tape: Any, result: Any, a: Any, b: Any) -> View:
    if not tape.view(a).shape or len(tape.view(b).shape) not in (1, 2):
        raise NotNative
    return _matmul(tape, result, a, b)
