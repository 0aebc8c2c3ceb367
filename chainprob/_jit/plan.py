"""Give every value a place in memory, and turn the operations into steps that replay."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chainprob._jit import fusion
from chainprob._jit.builder import Builder, NotNative, steps
from chainprob._jit.graph import OBJECT, Map, Op, Python, Routine, Value, View
from chainprob.kernels import FLOAT64, buffers, ops

_LINE = 64
_MOST_IDLE = 8

Segment = Callable[[list[Any]], bool]
"""Takes a call's slots, and says whether the recording still applies."""


def _own_results(graph: Builder, results: Sequence[Sequence[View]]) -> list[list[Value]]:
    """Each result needs a value that its phase makes, and that is nothing else's."""
    owned: list[list[Value]] = []
    for graph.phase, views in enumerate(results):
        free = {x.value for op in graph.ops if op.phase == graph.phase for x in op.writes}
        owned.append([])
        for view in views:
            own = view if view.is_whole and view.value in free else _copy_of(graph, view)
            free.discard(own.value)
            owned[-1].append(own.value)
    return owned


def _copy_of(graph: Builder, view: View) -> View:
    copy, graph.label = View.new(view.shape, view.dtype), "copy"
    try:
        if not view.size or view.dtype == np.int64:
            raise NotNative
        graph.store(view, copy)
    except NotNative:
        graph.ops.append(Python("copy", graph.phase, [view], [copy], lambda x: [x.copy()]))
    return copy


class _Scratch:
    """Offsets into one block. A value's memory serves another once its last reader has run."""

    def __init__(self) -> None:
        self.size = _LINE  # the alarm comes first
        self._free: dict[int, list[int]] = collections.defaultdict(list)

    def take(self, size: int) -> int:
        size += -size % _LINE
        if self._free[size]:
            return self._free[size].pop()
        self.size += size + _LINE  # so that equal arrays do not compete for one cache set
        return self.size - size - _LINE

    def give_back(self, offset: int, size: int) -> None:
        self._free[size + -size % _LINE].append(offset)


def _bytes(value: Value) -> int:
    return value.size * value.dtype.itemsize


def _on_own_lines(shape: tuple[int, ...]) -> np.ndarray:
    """Threads would slow each other down if their arrays shared a cache line."""
    size = math.prod(shape)
    return np.empty(size + 2 * _LINE)[_LINE : _LINE + size].reshape(shape)


class Plan:
    """A call has a list of slots: the stop flag, the inputs, and then what each phase makes.

    A later phase finds its own inputs in the slots of ``later_inputs``.
    """

    def __init__(
        self,
        graph: Builder,
        inputs: Sequence[Value | None],
        later_inputs: Sequence[Sequence[Value]],
        results: Sequence[Sequence[View]],
    ) -> None:
        owned = _own_results(graph, results)
        needed = fusion.live(graph.ops, itertools.chain(*owned))
        phases = [[op for op in needed if op.phase == phase] for phase in range(len(results))]
        kept = {value for op in needed if op.phase for value in op.needs}
        kept &= {view.value for op in phases[0] for view in op.writes}
        self.phases = [fusion.scheduled(own, kept.union(*owned)) for own in phases]

        self.is_native = not any(isinstance(op, Python) for op in needed)
        by_python = [x.value for op in needed if isinstance(op, Python) for x in op.writes]
        self._slots = {value: slot for slot, value in enumerate(inputs, 1) if value}
        rest = dict.fromkeys(itertools.chain(*later_inputs, *owned, by_python))
        self._slots |= {value: slot for slot, value in enumerate(rest, 1 + len(inputs))}
        self._blanks = [None] * len(rest)
        self.input_slots = [[self._slots[x] for x in group] for group in later_inputs]
        self._result_slots = [[self._slots[x] for x in group] for group in owned]
        self._result_shapes = [[view.shape for view in views] for views in results]
        self._allocations = [
            [
                (
                    self._slots[value],
                    buffers.allocator(view.shape, view.dtype),
                    view.shape,
                    view.dtype,
                )
                for value, view in zip(values, views, strict=True)
                if value not in by_python
            ]
            for values, views in zip(owned, results, strict=True)
        ]
        self._reshapes = any(value in by_python for value in itertools.chain(*owned))
        self._scratch = _Scratch()
        self._offsets: dict[Value, int] = {}
        self._segments = [self._lay_out(own, kept) for own in self.phases]
        self._idle: list[list[list[Segment]]] = []

    def _place(self, view: View) -> Any:
        value, width = view.value, view.dtype.itemsize
        if value.constant is not None:
            base, start = steps.ABSOLUTE, value.constant.ctypes.data
        elif value in self._slots:
            base, start = self._slots[value], 0
        else:
            base, start = steps.SCRATCH, self._offsets[value]
        strides = tuple(stride * width for stride in view.strides)
        return steps.Place(base, start + view.offset * width, view.dtype, view.shape, strides)

    def _lay_out(self, scheduled: list[Op], kept: set[Value]) -> list[Any]:
        """Python's operations, with a batch of steps for each stretch between them."""
        last = {view.value: op for op in scheduled for view in op.writes}
        last |= {value: op for op in scheduled for value in op.needs}
        segments: list[Any] = []
        for is_python, stretch in itertools.groupby(scheduled, lambda op: isinstance(op, Python)):
            batch: list[Any] = []
            for op in stretch:
                touched = dict.fromkeys([*op.needs, *(view.value for view in op.writes)])
                ending = [value for value in touched if last[value] is op and value not in kept]
                batch += [op] if is_python else self._steps(op, ending)
                for value in ending:
                    if value in self._offsets:
                        self._scratch.give_back(self._offsets[value], _bytes(value))
            segments += batch if is_python else [steps.Batch(batch)]
        return segments

    def _steps(self, op: Op, ending: list[Value]) -> list[Any]:
        """This takes from ``ending`` each value whose memory passes on to its successor."""
        before = []
        for value in dict.fromkeys(view.value for view in op.writes):
            prior, whole = value.prior, View.of(value, ())
            is_read = any(view.value is prior for view in op.reads)
            if (
                prior in ending
                and prior in self._offsets
                and not is_read
                and value not in self._slots
            ):
                ending.remove(prior)
                self._offsets[value] = self._offsets[prior]
                continue
            if value not in self._slots:
                self._offsets[value] = self._scratch.take(_bytes(value))
            if prior:
                source = self._place(View.of(prior, ()))
                before.append(steps.copy(source, self._place(whole), _bytes(value)))
            elif value.is_zeroed or value.is_sum:
                before.append(steps.zero(self._place(whole), _bytes(value)))
        if isinstance(op, Routine):
            return [*before, op.prepare(list(map(self._place, op.operands)))]
        assert isinstance(op, Map)
        views, outputs = [*op.reads, *op.writes], list(op.outputs)
        places = list(map(self._place, views))
        sums = [slot for slot in range(len(op.reads), len(views)) if views[slot].value.is_sum]
        if op.guard is not None:
            sums.append(len(places))
            places.append(steps.Place(steps.SCRATCH, steps.ALARM, FLOAT64, (), [0] * len(op.shape)))
            outputs.append(ops.rarely(op.guard, 1, -0.0))
        program = steps.program_of(len(op.reads), *outputs)
        return before + steps.formulas(program, op.working, op.shape, places, sums, self._borrow)

    def _borrow(self, size: int) -> Any:
        return steps.Place(steps.SCRATCH, self._scratch.take(size))

    def _reader(self, view: View, scratch: np.ndarray) -> Callable[[list[Any]], Any]:
        value = view.value
        if value in self._slots:
            slot = self._slots[value]
            return lambda slots: slots[slot] if view.dtype == OBJECT else view.on(slots[slot])
        if value.constant is None:
            array = view.on(scratch, self._offsets[value])
        else:
            array = view.on(value.constant)
        return lambda slots: array

    def _segment(self, segment: Any, scratch: np.ndarray) -> Segment:
        if not isinstance(segment, Python):
            run, alarm = segment.on(scratch), scratch[:8].data.cast("q")

            def natively(slots: list[Any]) -> bool:
                run(tuple(slots))
                return not alarm[0]

            return natively
        readers = [self._reader(view, scratch) for view in segment.reads]
        written, function = [self._slots[x.value] for x in segment.writes], segment.function

        def in_python(slots: list[Any]) -> bool:
            results = function(*[read(slots) for read in readers])
            for slot, result in zip(written, results or (), strict=False):
                slots[slot] = result
            return results is not None

        return in_python

    def slots_for(self, arguments: Sequence[Any], reached: Sequence[Any]) -> list[Any]:
        return [steps.Batch.NEVER, *arguments, *reached, *self._blanks]

    def _new_scratch(self) -> np.ndarray:
        return buffers.aligned((self._scratch.size,), np.dtype(np.uint8))

    def callback(self, x: np.ndarray, reached: list[Any], threads: int, fallback: Any) -> Any:
        """A plan from a vector to a value and a gradient, as a C function, if it is short."""
        batch = self._segments[0][0]
        if not self.is_native or batch.parts > 1 or batch.is_long:
            return None
        seats = []
        for _ in range(threads):
            slots = self.slots_for([_on_own_lines(x.shape)], reached)
            for slot, _, shape, _ in self._allocations[0]:
                slots[slot] = _on_own_lines(shape)
            ends = [slots[slot] for slot in (1, *self._result_slots[0])]
            seats.append((self._new_scratch(), tuple(slots), ends))
        return steps.Callback(batch, seats, fallback)

    def borrow_frame(self) -> list[list[Segment]]:
        """The segments of each phase, on scratch memory that no other call is using."""
        try:
            return self._idle.pop()
        except IndexError:
            bind = functools.partial(self._segment, scratch=self._new_scratch())
            return [list(map(bind, segments)) for segments in self._segments]

    def give_back(self, frame: list[list[Segment]]) -> None:
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(frame)

    def run(self, frame: list[list[Segment]], phase: int, slots: list[Any]) -> list[Any] | None:
        """The phase's results, or None if the data leave the path that was recorded."""
        for slot, allocate, shape, dtype in self._allocations[phase]:
            slots[slot] = allocate(shape, dtype)
        for segment in frame[phase]:
            if not segment(slots):
                return None
        results = [slots[slot] for slot in self._result_slots[phase]]
        if self._reshapes:
            return list(map(np.ndarray.reshape, results, self._result_shapes[phase]))
        return results

    def describe(self) -> list[str]:
        lines = []
        for phase, scheduled in enumerate(self.phases):
            lines += ["backward:"] * bool(phase)
            for op in scheduled:
                kind = {Map: "kernel", Routine: "routine", Python: "Python"}[type(op)]
                size = (
                    math.prod(op.shape) if isinstance(op, Map) else sum(x.size for x in op.writes)
                )
                lines.append(f"  {kind:<8}{size:>9}  {op.label}")
        return lines
