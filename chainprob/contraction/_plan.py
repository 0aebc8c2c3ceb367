"""A plan is a list of steps between numbered slots. It is built from shapes alone.

The adjoints of a plan are computed by another plan, so they have gradients like any value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from chainprob.contraction._semirings import Semiring
from chainprob.contraction._steps import (
    Arrange,
    Arrays,
    Context,
    Fill,
    Matmul,
    Merge,
    Others,
    Split,
    Step,
    Times,
    Total,
)
from chainprob.kernels import Shape

_MATMUL = Matmul()
_KEPT_ADJOINT_PLANS = 8
_arrange = functools.lru_cache(maxsize=256)(Arrange)  # a long chain repeats the same few


class Instruction(NamedTuple):
    step: Step
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Builder:
    """Appends steps. Each method takes slots and returns the slot of its result."""

    def __init__(self, semiring: Semiring) -> None:
        self.semiring = semiring
        self.shapes: list[Shape] = []
        self.inputs: list[int] = []
        self.instructions: list[Instruction] = []

    def input(self, shape: Shape) -> int:
        self.shapes.append(shape)
        self.inputs.append(len(self.shapes) - 1)
        return self.inputs[-1]

    def emit(self, step: Step, inputs: Sequence[int], *shapes: Shape) -> tuple[int, ...]:
        outputs = tuple(range(len(self.shapes), len(self.shapes) + len(shapes)))
        self.shapes += shapes
        self.instructions.append(Instruction(step, tuple(inputs), outputs))
        return outputs

    def fill(self, shape: Shape, value: float) -> int:
        return self.emit(Fill(shape, value), (), shape)[0]

    def arrange(self, x: int, axes: Shape, order: Sequence[int], target: Shape) -> int:
        """View ``x`` with shape ``axes``, transpose it by ``order``, and reshape to ``target``."""
        # Axes of length 1 are left out, so they never count toward NumPy's limit on axes.
        order = [axis for axis in order if axes[axis] != 1]
        kept = sorted(order)
        if order == kept:
            if self.shapes[x] == target:
                return x
            order = kept = []
        sizes = tuple(axes[axis] for axis in kept)
        step = _arrange(self.shapes[x], sizes, tuple(map(kept.index, order)), target)
        return self.emit(step, (x,), target)[0]

    def reshape(self, x: int, target: Shape) -> int:
        return self.arrange(x, (), (), target)

    def split(self, x: int, *pieces: slice) -> tuple[int, ...]:
        outer, length, inner = shape = self.shapes[x]
        shapes = [(outer, len(range(length)[piece]), inner) for piece in pieces]
        return self.emit(Split(shape, pieces), (x,), *shapes)

    def times(self, a: int, b: int) -> int:
        shape = tuple(m if n == 1 else n for n, m in zip(*self._both(a, b), strict=True))
        left, right = (
            tuple(axis for axis, n in enumerate(own) if n != shape[axis])
            for own in self._both(a, b)
        )
        return self.emit(Times((left, right)), (a, b), shape)[0]

    def matmul(self, a: int, b: int) -> int:
        (batch, height, depth), (_, _, width) = self._both(a, b)
        if 0 in (batch, height, depth, width):
            return self.fill((batch, height, width), self.semiring.zero)
        return self.emit(_MATMUL, (a, b), (batch, height, width))[0]

    def sum(self, x: int, axes: Sequence[int]) -> int:
        """The semiring's sum over ``axes``, which stay with length 1."""
        if not axes:
            return x
        shape = self.shapes[x]
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        height, depth = (math.prod(shape[axis] for axis in group) for group in (kept, axes))
        rows = self.arrange(x, shape, [*kept, *axes], (1, height, depth))
        total = self.matmul(rows, self.fill((1, depth, 1), self.semiring.one))
        return self.reshape(total, tuple(1 if i in axes else n for i, n in enumerate(shape)))

    def product(self, x: int) -> int:
        """The semiring's product along the middle axis of three."""
        outer, length, inner = shape = self.shapes[x]
        if not length:
            return self.fill((outer, 1, inner), self.semiring.one)
        if self.semiring.is_additive and length > 1:
            return self.emit(Total(shape), (x,), (outer, 1, inner))[0]
        # A tree of products has derivatives of every order that never divide by a zero.
        return self.fold_in_pairs(x, self.times)

    def fold_in_pairs(self, x: int, combine: Callable[[int, int], int]) -> int:
        """Combine neighbours along the middle axis of three until one is left, keeping order."""
        leftovers = []
        while (length := self.shapes[x][1]) > 1:
            even = length - length % 2
            pieces = [slice(0, even, 2), slice(1, even, 2), *[slice(even, None)] * (length % 2)]
            first, second, *leftover = self.split(x, *pieces)
            leftovers += leftover
            x = combine(first, second)
        for last in reversed(leftovers):
            x = combine(x, last)
        return x

    def _both(self, a: int, b: int) -> tuple[Shape, Shape]:
        return self.shapes[a], self.shapes[b]

    def _flip(self, x: int) -> int:
        batch, height, width = self.shapes[x]
        return self.arrange(x, self.shapes[x], (0, 2, 1), (batch, width, height))

    def adjoints_of(self, instruction: Instruction, adjoints: Sequence[int]) -> Sequence[int]:
        """Given the adjoints of an instruction's outputs, append those of its inputs."""
        step, inputs, _ = instruction
        match step:
            case Fill():
                return ()
            case Arrange():
                return self.emit(step.inverse, adjoints, step.source)
            case Split():
                merge = Merge(step.shape, step.pieces, self.semiring.zero)
                return self.emit(merge, adjoints, step.shape)
            case Total():
                return (self.times(adjoints[0], *self.emit(Others(), inputs, step.shape)),)
            case Times():
                sides = zip(inputs[::-1], step.spread, strict=True)
                return [self.sum(self.times(adjoints[0], other), axes) for other, axes in sides]
        a, b = inputs
        return self.matmul(adjoints[0], self._flip(b)), self.matmul(self._flip(a), adjoints[0])


class Plan:
    """The steps of ``builder`` that lead to ``outputs``."""

    def __init__(self, builder: Builder, outputs: Sequence[int]) -> None:
        self.semiring, self.shapes = builder.semiring, tuple(builder.shapes)
        self.inputs, self.outputs = tuple(builder.inputs), tuple(outputs)
        self.input_names = tuple(f"operand {index}" for index in range(len(self.inputs)))
        live = set(outputs)
        self.instructions: list[Instruction] = []
        self._last_uses: list[tuple[int, ...]] = []
        for instruction in reversed(builder.instructions):
            if not live.isdisjoint(instruction.outputs):
                self.instructions.append(instruction)
                self._last_uses.append(tuple(set(instruction.inputs) - live))
                live.update(instruction.inputs)
        self.instructions.reverse()
        self._last_uses.reverse()
        made = (slots[0] for step, _, slots in self.instructions if step.allocates)
        self.largest = max((math.prod(self.shapes[slot]) for slot in made), default=0)
        self._adjoint_plans: dict[tuple[tuple[int, ...], bool], Plan] = {}

    def run(self, context: Context, arrays: Arrays, saved: list[Any] | None = None) -> Arrays:
        """Return the outputs, which may be views of anything. ``saved`` is for ``pull_back``."""
        values = dict(zip(self.inputs, arrays, strict=True))
        for (step, inputs, outputs), done in zip(self.instructions, self._last_uses, strict=True):
            results, memo = step.forward(context, [values[slot] for slot in inputs])
            values.update(zip(outputs, results, strict=True))
            if saved is not None:
                saved.append(memo)
            for slot in done:
                del values[slot]
        return [values[slot] for slot in self.outputs]

    def pull_back(
        self, context: Context, saved: Sequence[Any], wanted: Sequence[int], upstream: Arrays
    ) -> Arrays:
        """The ordinary gradient for each ``wanted`` input, or None where it is zero."""
        varying = {self.inputs[index] for index in wanted}
        for _, inputs, outputs in self.instructions:
            if not varying.isdisjoint(inputs):
                varying.update(outputs)
        gradients: dict[int, Any] = {}

        def add(slots: Sequence[int], found: Arrays) -> None:
            for slot, g in zip(slots, found, strict=True):
                if g is not None and slot in varying:
                    gradients[slot] = gradients[slot] + g if slot in gradients else g

        add(self.outputs, upstream)
        for (step, inputs, outputs), memo in zip(self.instructions[::-1], saved[::-1], strict=True):
            if not gradients.keys().isdisjoint(outputs):
                gs = [gradients.pop(slot, None) for slot in outputs]
                add(inputs, step.backward(context, memo, [x in varying for x in inputs], gs))
        return [gradients.get(self.inputs[index]) for index in wanted]

    def adjoint(self, wanted: tuple[int, ...], with_value: bool = False) -> Plan:
        """A plan from the inputs and the output's adjoint to the ``wanted`` inputs' adjoints.

        This plan must have one output, and use each slot once.
        """
        plan = self._adjoint_plans.get((wanted, with_value))
        if plan is None:
            if len(self._adjoint_plans) >= _KEPT_ADJOINT_PLANS:
                self._adjoint_plans.clear()
            plan = self._adjoint_plans[wanted, with_value] = self._reverse(wanted, with_value)
        return plan

    def _reverse(self, wanted: tuple[int, ...], with_value: bool) -> Plan:
        builder = Builder(self.semiring)
        builder.shapes, builder.inputs = list(self.shapes), list(self.inputs)
        builder.instructions = list(self.instructions)
        (output,) = self.outputs
        adjoints = {output: builder.input(self.shapes[output])}

        def adjoint_of(slot: int) -> int:
            if slot in adjoints:
                return adjoints[slot]
            return builder.fill(self.shapes[slot], self.semiring.zero)

        for instruction in reversed(self.instructions):
            found = builder.adjoints_of(instruction, list(map(adjoint_of, instruction.outputs)))
            adjoints.update(zip(instruction.inputs, found, strict=True))
        results = [adjoint_of(self.inputs[index]) for index in wanted]
        return Plan(builder, [*results, output] if with_value else results)
