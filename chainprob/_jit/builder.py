"""Adds operations to a graph. It works on views alone, and never sees an argument's numbers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import chainer
import numpy as np

from chainprob import kernels
from chainprob._jit.graph import Map, Op, Routine, Value, View
from chainprob._tracing import paused
from chainprob.kernels import (
    FLOAT64,
    INPUT,
    LOADABLE,
    Expr,
    Program,
    Shape,
    expr,
    number,
    placeholders,
    schedule,
    without_repeats,
)

BOOL, INT64, FLOAT32 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32)
_EXACT = 2.0**53
steps = kernels.steps()


class NotNative(Exception):
    """There is no machine code for this case, so NumPy will compute it."""


def _is_simple(x: float) -> bool:
    """Other constants are operands, so that a mean's kernel serves every batch size."""
    return not math.isfinite(x) or (abs(x) <= 4 and 2 * x % 1 == 0)


def interpreted(*args: Any) -> list[Any]:
    """``kernels.run`` on NumPy, because a kernel that is used once does not repay compiling."""
    with paused(), chainer.using_config("chainprob_cpu_backend", "numpy"):
        return kernels.run(*args)


class Builder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.label, self.phase = "", 0
        self._constants: dict[Any, Value] = {}
        self._made: dict[Any, list[View]] = {}
        self._working: dict[Value, np.dtype] = {}

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        count, made = len(self.ops), len(self._made)
        try:
            yield
        except NotNative:
            del self.ops[count:]
            while len(self._made) > made:
                self._made.popitem()
            raise

    def constant(self, array: Any, *, is_dense: bool = False) -> View:
        """A copy, so that later writes to the original change nothing."""
        array = np.asarray(array)
        if array.dtype.hasobject:
            raise NotNative
        kept = array if is_dense else without_repeats(array)
        data = kept.tobytes()
        if not is_dense and data and data == data[: kept.itemsize] * kept.size:
            kept, data = np.zeros((), kept.dtype), data[: kept.itemsize]
        if (data, kept.dtype) not in self._constants:
            copy = kernels.buffers.aligned((kept.size,), kept.dtype)
            copy[:] = np.frombuffer(data, kept.dtype)
            self._constants[data, kept.dtype] = Value(kept.size, kept.dtype, copy)
        return View.of(self._constants[data, kept.dtype], kept.shape).broadcast(array.shape)

    def working_for(self, dtype: np.dtype, reads: Sequence[View]) -> np.dtype:
        """Conditions take that of their sources, and so can join their kernels."""
        if dtype == BOOL:
            return next(
                (self._working[x.value] for x in reads if x.value in self._working), FLOAT32
            )
        return FLOAT32 if dtype == FLOAT32 else FLOAT64

    def apply(
        self,
        formula: Callable[..., Any],
        reads: Sequence[View],
        dtype: np.dtype,
        working: np.dtype | None = None,
    ) -> View:
        """``formula`` of views that broadcast, with the meaning that NumPy gives integers."""
        working = working or self.working_for(dtype, reads)
        shape = np.broadcast_shapes(*(x.shape for x in reads))
        program = Program.trace(formula, len(reads))
        if working == FLOAT64:
            self.bound(reads)
        if dtype.kind in "iu" and program.outputs[0].op not in (INPUT, expr.WHERE):
            low, high = max(np.iinfo(dtype).min, -_EXACT), min(np.iinfo(dtype).max, _EXACT)
            self.require(lambda *xs: ((y := formula(*xs)) >= low) & (y < high), reads, working)
        (result,) = self.run(program, reads, working, dtype, shape)
        return result

    def bound(self, reads: Sequence[View]) -> None:
        for x in reads:
            if x.dtype == INT64 and not x.value.is_bounded:
                if x.value.constant is None:
                    self.require(lambda x: abs(x) < _EXACT, [x.without_repeats()], FLOAT64)
                elif not (abs(x.value.constant.astype(FLOAT64)) < _EXACT).all():
                    raise NotNative

    def require(
        self, holds: Callable[..., Expr], reads: Sequence[View], working: np.dtype | None = None
    ) -> None:
        """Let the recording apply only where ``holds`` is true throughout."""
        working = working or self.working_for(BOOL, reads)
        shape = np.broadcast_shapes(*(x.shape for x in reads))
        failure = Program(len(reads), [~holds(*placeholders(len(reads)))])
        if 0 not in shape:
            (lowered,) = steps.coarse(failure, working).outputs
            self._add_map([x.broadcast(shape) for x in reads], [], shape, working, [], lowered != 0)

    def run(
        self,
        program: Program,
        reads: Sequence[View],
        working: np.dtype,
        dtype: np.dtype,
        shape: Shape,
        targets: Sequence[Shape] | None = None,
        dtypes: Sequence[np.dtype] | None = None,
    ) -> list[View]:
        """As ``kernels.run``."""
        dtypes = dtypes or [dtype] * len(program.outputs)
        if 0 in shape or not LOADABLE.issuperset([dtype, *dtypes, *(x.dtype for x in reads)]):
            raise NotNative
        if targets is None:
            targets = [(*shape[:-1], 1) if per_row else shape for per_row in program.per_row]
        reads = [x.broadcast(shape) for x in reads]
        limits = dtype if dtype.kind == "f" else working
        early, main = steps.split(program, working, limits, shape, [x.strides for x in reads])
        for piece, own_shape, sources in early:
            operands = [reads[index].without_repeats() for index in sources]
            reads += [x.broadcast(shape) for x in self._early(piece, operands, working, own_shape)]

        def output(target: Shape, kind: np.dtype) -> View:
            if math.prod(target) < math.prod(shape) and not program.reductions:
                return View.new(target, FLOAT64, is_sum=True)
            return View.new(target, kind, is_bounded=True)

        writes = list(map(output, targets, dtypes))
        writes = self._add_map(
            reads, writes, shape, working, main.outputs, None, program.reductions
        )
        return [self.cast(x, kind) for x, kind in zip(writes, dtypes, strict=True)]

    def _early(
        self, piece: Program, reads: list[View], working: np.dtype, shape: Shape
    ) -> list[View]:
        if all(x.value.constant is not None for x in reads):
            arrays = [x.on(x.value.constant) for x in reads] or [np.zeros(())]
            found = interpreted(Program(len(arrays), piece.outputs), arrays, working, shape)
            return list(map(self.constant, found))
        writes = [View.new(shape, working) for _ in piece.outputs]
        reads = [x.broadcast(shape) for x in reads]
        return self._add_map(reads, writes, shape, working, piece.outputs)

    def _add_map(
        self,
        reads: list[View],
        writes: list[View],
        shape: Shape,
        working: np.dtype,
        outputs: Sequence[Expr],
        guard: Expr | None = None,
        by_rows: Any = False,
    ) -> list[View]:
        """Returns ``writes``, or those of an equal operation."""
        key = *reads, *[(x.shape, x.dtype) for x in writes], shape, working, *outputs, guard
        for phase in 0, self.phase:
            if (phase, key) in self._made:
                return self._made[phase, key]
        self._made[self.phase, key] = writes
        self._working |= {x.value: working for x in writes}
        simple = {
            name: expr.constant(x.value.constant[0])
            for name, x in zip(placeholders(len(reads)), reads, strict=True)
            if x.value.size == 1 and x.value.constant is not None
            if _is_simple(float(x.value.constant[0])) and not by_rows
        }
        *outputs, test = expr.substitute([*outputs, number(0) if guard is None else guard], simple)
        spread = [x.broadcast(shape) for x in writes]
        op = Map(self.label, self.phase, reads, spread, shape, working, outputs)
        op.guard, op.by_rows = None if guard is None else test, bool(by_rows)
        self.ops.append(op)
        return writes

    def cast(self, x: View, dtype: np.dtype) -> View:
        if x.dtype == dtype:
            return x
        if dtype == BOOL:
            return self.apply(lambda x: x != 0, [x], dtype, self.working_for(x.dtype, [x]))
        if dtype.kind == "f" or x.dtype == BOOL:
            return self.run(_IDENTITY, [x], self.working_for(dtype, [x]), dtype, x.shape)[0]
        return self.apply(lambda x: 0 - _negated_whole_part(x), [x], dtype)

    def copy(self, x: View) -> View:
        return self.apply(lambda x: x, [x], x.dtype)

    def whole(self, x: View) -> View:
        return x if x.is_whole else self.copy(x)

    def reshape(self, x: View, shape: Shape) -> View:
        return x.reshaped(shape) or View.of(self.copy(x).value, shape)

    def total(self, formula: Callable[..., Any], reads: list[View], axes: Any, dtype: Any) -> View:
        """The sum of ``formula`` over ``axes``, which stay with a length of 1."""
        shape = np.broadcast_shapes(*(x.shape for x in reads))
        target = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
        working = self.working_for(np.result_type(*(x.dtype for x in reads)), reads)
        self.bound(reads)
        program = Program.trace(formula, len(reads))
        return self.run(program, reads, working, working, shape, [target], [dtype])[0]

    @staticmethod
    def renewed(x: View) -> View:
        """The same view of a new value, which starts as a copy of the old one."""
        old = x.value
        if old.constant is not None and not old.constant.view(np.uint8).any():
            return x._replace(value=Value(old.size, old.dtype, is_zeroed=True))
        return x._replace(value=Value(old.size, old.dtype, prior=old))

    def store(self, source: View, place: View) -> None:
        """Write into a view of a value that has no operation yet."""
        if source.dtype not in LOADABLE or place.dtype not in LOADABLE:
            raise NotNative
        source = self.cast(source, place.dtype)
        self.bound([source])
        reads, working = [source.broadcast(place.shape)], self.working_for(place.dtype, [source])
        self.ops.append(
            Map(self.label, self.phase, reads, [place], place.shape, working, placeholders(1))
        )

    def routine(
        self,
        prepare: Callable[..., Any],
        operands: list[View],
        written: Sequence[int],
        *,
        trusts_data: bool = False,
    ) -> None:
        reads = [x for index, x in enumerate(operands) if index not in written]
        writes = [operands[index] for index in written]
        self.ops.append(
            Routine(self.label, self.phase, reads, writes, operands, prepare, trusts_data)
        )

    def loop(
        self,
        function: Callable[..., None],
        count: int,
        parts: int,
        operands: list[View],
        sizes: dict[str, int],
        *,
        trusts_data: bool = False,
        **options: bool,
    ) -> None:
        """An indexed loop over contiguous views. Those that it writes have no operation yet."""

        def prepare(places: Sequence[Any]) -> Any:
            return steps.loop(function, count, parts, places, sizes, **options)

        self.routine(prepare, operands, kernels.written_by(function), trusts_data=trusts_data)


_IDENTITY = Program(1, placeholders(1))


def _negated_whole_part(x: Expr) -> Expr:
    return kernels.ops.where(x < 0, kernels.ops.floor(-x), -kernels.ops.floor(x))


def inputs_of(roots: Sequence[Expr]) -> list[Expr]:
    return [x for x in schedule(roots) if x.op is INPUT]
