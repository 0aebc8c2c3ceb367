"""A matrix product that is compiled for its very sizes.

At a batch of 64, BLAS spends a third of its time on copying and dispatch, and its threads spin
against ours. Here a panel of the right matrix stays in the first cache, and a tile of the result in
registers. Sums run in one order, on any number of threads.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from chainprob.kernels._llvm.builder import I32, I64, counting, data_of, define, variable, word_at
from chainprob.kernels._llvm.cache_folder import processor
from chainprob.kernels._llvm.simd import Vectors, scalar_type

_DEPTH = 256  # rows of a panel
_UNROLLED = 4
_PART_WORK = 1 << 20  # multiply-adds


class Product(NamedTuple):
    """A stack of contiguous results. Each operand has strides, in elements, for its three axes."""

    dtype: np.dtype
    members: int
    rows: int
    depth: int
    columns: int
    left: tuple[int, ...]
    right: tuple[int, ...]
    register_bytes: int

    @property
    def lanes(self) -> int:
        return self.register_bytes // self.dtype.itemsize

    @property
    def parts(self) -> int:
        """Each is a run of panels."""
        work = self.members * self.rows * self.depth * self.columns // _PART_WORK
        wanted = min(work, 16, -(-self.columns // (2 * self.lanes)))
        return wanted if wanted >= 3 else 1


def register_bytes() -> int:
    return 64 if "+avx512f" in processor()[1] else 32


def _shuffled(b: ir.IRBuilder, x: ir.Value, y: ir.Value, lanes: Any) -> ir.Value:
    lanes = list(lanes)
    return b.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _in_blocks(b: ir.IRBuilder, length: int, size: int, body: Callable[[Any, int], None]) -> None:
    """``body(start, length)`` for each whole block, and then for the rest."""
    whole = length - length % size
    if whole:
        with counting(b, I64(0), I64(whole), size) as start:
            body(start, size)
    if length > whole:
        body(I64(whole), length - whole)


class _Writer:
    def __init__(self, b: ir.IRBuilder, product: Product) -> None:
        self.b, self.p, self.v = b, product, Vectors(b, product.dtype, product.lanes)
        self.scalar = scalar_type(product.dtype)
        self.panel = b.alloca(self.v.real, 2 * min(product.depth, _DEPTH))
        self.panel.align = 64

    def at(self, start: ir.Value, *moves: tuple[Any, int]) -> ir.Value:
        for index, stride in moves:
            offset = (
                I64(index * stride) if isinstance(index, int) else self.b.mul(index, I64(stride))
            )
            start = self.b.gep(start, [offset])
        return start

    def _span(self, place: ir.Value, count: int) -> ir.Value:
        return self.b.bitcast(place, ir.VectorType(self.scalar, count).as_pointer())

    def load(self, place: ir.Value, count: int) -> ir.Value:
        """A vector that starts with ``count`` elements. Its other lanes repeat them."""
        found = self.b.load(self._span(place, count), align=1)
        return _shuffled(self.b, found, found, (i % count for i in range(self.v.lanes)))

    def store(self, value: ir.Value, place: ir.Value, count: int) -> None:
        self.b.store(
            _shuffled(self.b, value, value, range(count)), self._span(place, count), align=1
        )

    def vectors(self, width: int) -> list[tuple[int, int]]:
        """The first column and the count of each vector in a panel."""
        lanes = self.v.lanes
        return [(start, min(lanes, width - start)) for start in range(0, width, lanes)]

    def _turned(self, source: ir.Value, width: int, count: int) -> list[ir.Value]:
        """``count`` rows of one vector, from a matrix whose columns are contiguous."""
        b, lanes, across = self.b, self.v.lanes, self.p.right[2]
        turned = []
        for first in range(count):  # count columns meet in each group of count lanes
            places = (
                self.at(source, (min(j, width - 1), across)) for j in range(first, lanes, count)
            )
            pieces = [b.load(self._span(place, count), align=1) for place in places]
            while len(pieces) > 1:
                pairs = zip(pieces[::2], pieces[1::2], strict=True)
                pieces = [_shuffled(b, x, y, range(2 * x.type.count)) for x, y in pairs]
            turned += pieces
        half = count // 2
        for _ in range(half):  # which is log2(count), up to 4
            turned = [
                _shuffled(
                    b,
                    x,
                    y,
                    (i - i % count + i % count // 2 + high + i % 2 * lanes for i in range(lanes)),
                )
                for x, y in zip(turned[:half], turned[half:], strict=True)
                for high in (0, half)
            ]
        return turned

    def pack(self, right: ir.Value, depth: int, width: int) -> None:
        b, (_, down, across) = self.b, self.p.right

        def copy(row: ir.Value, count: int) -> None:
            for index, (column, own) in enumerate(self.vectors(width)):
                source = self.at(right, (row, down), (column, across))
                found = (
                    [self.load(source, own)] if across == 1 else self._turned(source, own, count)
                )
                for step, vector in enumerate(found):
                    b.store(vector, self.at(self.panel, (row, 2), (2 * step + index, 1)))

        size = 16 // self.p.dtype.itemsize if across != 1 and down == 1 else 1
        whole = depth - depth % size
        for start, stop, count in (0, whole, size), (whole, depth, 1):
            if start < stop:
                with counting(b, I64(start), I64(stop), count) as row:
                    copy(row, count)

    def tile(self, left: Any, out: Any, rows: int, depth: int, width: int, adds: bool) -> None:
        b, v, (_, down, across) = self.b, self.v, self.p.left
        places = {
            (row, index): (self.at(out, (row, self.p.columns), (column, 1)), count)
            for row in range(rows)
            for index, (column, count) in enumerate(self.vectors(width))
        }
        zero = v.constant(v.real, 0.0)
        sums = {key: variable(b, self.load(*at) if adds else zero) for key, at in places.items()}

        def steps(start: ir.Value, count: int) -> None:
            panel, column = self.at(self.panel, (start, 2)), self.at(left, (start, across))
            for step in range(count):
                indexes = range(len(self.vectors(width)))
                factors = [b.load(self.at(panel, (2 * step + index, 1))) for index in indexes]
                for row in range(rows):
                    weight = v.splat(b.load(self.at(column, (row, down), (step, across)), align=1))
                    for index, factor in enumerate(factors):
                        total = sums[row, index]
                        b.store(v.multiply_add(weight, factor, b.load(total)), total)

        _in_blocks(b, depth, _UNROLLED, steps)
        for key, at in places.items():
            self.store(b.load(sums[key]), *at)

    def strip(self, left: Any, right: Any, out: Any, depth: int, width: int, adds: bool) -> None:
        """One panel times every row."""
        self.pack(right, depth, width)
        most = 12 if self.p.register_bytes == 64 or width <= self.v.lanes else 6
        # Equal tiles, because a short last one could not hide the latency of its sums.
        height = -(-self.p.rows // -(-self.p.rows // most))

        def tile(row: ir.Value, rows: int) -> None:
            places = self.at(left, (row, self.p.left[1])), self.at(out, (row, self.p.columns))
            self.tile(*places, rows, depth, width, adds)

        _in_blocks(self.b, self.p.rows, height, tile)

    @contextlib.contextmanager
    def panels(self, part: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        """This part's panels: the first column of each, and whether it is a whole one."""
        b, width = self.b, 2 * self.v.lanes
        count, parts = I64(-(-self.p.columns // width)), I64(self.p.parts)
        start, stop = (b.sdiv(b.mul(count, b.add(part, I64(i))), parts) for i in range(2))
        with counting(b, start, stop) as index:
            yield b.mul(index, I64(width)), b.icmp_signed("<", index, I64(self.p.columns // width))

    def block(self, operands: Any, part: ir.Value, start: Any, depth: int, adds: bool) -> None:
        """The terms from ``start`` on, for this part's columns."""
        (left, right, out), p, width = operands, self.p, 2 * self.v.lanes
        left, right = self.at(left, (start, p.left[2])), self.at(right, (start, p.right[1]))
        with self.panels(part) as (column, is_whole), self.b.if_else(is_whole) as branches:
            widths = width * (p.columns >= width), p.columns % width
            for branch, own in zip(branches, widths, strict=True):
                with branch:
                    if own:
                        panel, result = (
                            self.at(right, (column, p.right[2])),
                            self.at(out, (column, 1)),
                        )
                        self.strip(left, panel, result, depth, own, adds)


def write(module: ir.Module, name: str, product: Product) -> None:
    """The function takes an array of the three addresses, nothing, and the part."""
    b = define(module, name, 3)
    addresses, _, part = b.function.args
    writer, p = _Writer(b, product), product
    words = [b.load(word_at(b, data_of(b, addresses), index)) for index in range(3)]
    starts = [b.inttoptr(word, writer.scalar.as_pointer()) for word in words]
    depth = -(-p.depth // -(-p.depth // _DEPTH))
    first = p.depth % depth or depth
    with counting(b, I64(0), I64(p.members)) as member:
        strides = p.left[0], p.right[0], p.rows * p.columns
        operands = [writer.at(x, (member, n)) for x, n in zip(starts, strides, strict=True)]
        writer.block(operands, part, 0, first, adds=False)
        if first < p.depth:
            with counting(b, I64(first), I64(p.depth), depth) as start:
                writer.block(operands, part, start, depth, adds=True)
    b.ret_void()
