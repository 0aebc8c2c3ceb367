"""Tensor variable elimination: from factors over named axes, some of them plates, to a plan."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from chainprob.contraction._order import pairs_in_order
from chainprob.contraction._plan import Builder, Plan
from chainprob.contraction._semirings import Semiring
from chainprob.kernels import Shape, cached_attribute

Names: TypeAlias = tuple[Hashable, ...]
# Axes are numbered: sets of ints iterate alike in every process, so plans and draws repeat.
Axes: TypeAlias = tuple[int, ...]


class Factor(NamedTuple):
    """A slot whose elements run over ``axes``, in order, whatever its shape."""

    slot: int
    axes: Axes


class Elimination(NamedTuple):
    """The matrix product of a (batch, rows, summed) slot and a (batch, summed, columns) one."""

    left: int
    right: int
    batch: Axes
    rows: Axes
    columns: Axes
    summed: Axes


def axis_sizes(
    owner: str, labels: Sequence[str], names: Sequence[Names], shapes: Sequence[Shape]
) -> dict[Hashable, int]:
    """The size of each named axis, in order of appearance. ``labels`` name the tables in errors."""
    sizes: dict[Hashable, int] = {}
    source = {}
    for label, axes, shape in zip(labels, names, shapes, strict=True):
        if len(axes) != len(shape):
            raise ValueError(f"{owner}: {label} has shape {shape}, but its axes are named {axes}")
        for name, size in zip(axes, shape, strict=True):
            if name not in sizes:
                sizes[name], source[name] = size, label
            elif size != sizes[name]:
                raise ValueError(
                    f"{owner}: mismatched sizes: {name!r} has size {sizes[name]} in "
                    f"{source[name]}, but {size} in {label}"
                )
    return sizes


def _connected(factors: Sequence[Factor], links: frozenset[int]) -> Iterator[list[Factor]]:
    """Group the factors that are joined through any of the axes in ``links``."""
    users = collections.defaultdict(list)
    for index, factor in enumerate(factors):
        for axis in links.intersection(factor.axes):
            users[axis].append(index)
    seen = set()
    for start in range(len(factors)):
        group, stack = [], [start]
        while stack:
            if (index := stack.pop()) not in seen:
                seen.add(index)
                group.append(index)
                stack += (i for axis in factors[index].axes for i in users.pop(axis, ()))
        if group:
            yield [factors[index] for index in sorted(group)]


class Problem:
    """The plan for one sum-product, and the eliminations by which to trace an assignment back."""

    def __init__(
        self,
        owner: str,
        inputs: Sequence[Names],
        output: Names,
        plates: Iterable[Hashable],
        shapes: Sequence[Shape],
        semiring: Semiring,
    ) -> None:
        labels = [f"operand {index}" for index in range(len(inputs))]
        sizes = axis_sizes(owner, labels, inputs, shapes)
        self.owner, self.names, self.sizes = owner, list(sizes), list(sizes.values())
        number = {name: axis for axis, name in enumerate(sizes)}
        kept = tuple(number[name] for name in output)
        self.plates = frozenset(number[name] for name in plates if name in number) - set(kept)
        self.builder = builder = Builder(semiring)
        self.eliminations: list[Elimination] = []
        factors = [
            self._diagonal(Factor(builder.input(shape), tuple(number[name] for name in names)))
            for names, shape in zip(inputs, shapes, strict=True)
        ]
        # Each variable that is summed out, with the plates that it is local to.
        self.homes: dict[int, frozenset[int]] = {}
        for factor in factors:
            around = self.plates.intersection(factor.axes)
            for axis in set(factor.axes) - self.plates - set(kept):
                self.homes[axis] = self.homes.get(axis, around) & around
        result = self._eliminate(factors)
        self.plan = Plan(builder, [self._view(result, *([axis] for axis in kept))])

    @cached_attribute
    def trace(self) -> Plan:
        """A plan for the two sides of each elimination, and then the result."""
        sides = [slot for step in self.eliminations for slot in (step.left, step.right)]
        return Plan(self.builder, [*sides, *self.plan.outputs])

    def size(self, axes: Iterable[int]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def _view(self, factor: Factor, *groups: Sequence[int]) -> int:
        """The factor with one axis for each group of its own."""
        order = [factor.axes.index(axis) for group in groups for axis in group]
        shape = tuple(self.sizes[axis] for axis in factor.axes)
        return self.builder.arrange(factor.slot, shape, order, tuple(map(self.size, groups)))

    def _diagonal(self, factor: Factor) -> Factor:
        for axis in factor.axes:
            while factor.axes.count(axis) > 1:
                twice = [i for i, other in enumerate(factor.axes) if other == axis][:2]
                order = [i for i in range(len(factor.axes)) if i not in twice]
                rest, n = tuple(factor.axes[i] for i in order), self.sizes[axis]
                shape = tuple(self.sizes[other] for other in factor.axes)
                target = (self.size(rest), n * n, 1)
                flat = self.builder.arrange(factor.slot, shape, order + twice, target)
                (diagonal,) = self.builder.split(flat, slice(None, None, n + 1))
                factor = Factor(diagonal, (*rest, axis))
        return factor

    def _eliminate(self, factors: Sequence[Factor]) -> Factor:
        """Work outward from the deepest plates: sum their own variables, then multiply slices."""
        levels = collections.defaultdict(list)
        for factor in factors:
            levels[self.plates.intersection(factor.axes)].append(factor)
        finished = []
        while levels:
            level = max(levels, key=len)
            here = levels.pop(level)
            local = frozenset(x for f in here for x in f.axes if self.homes.get(x) == level)
            for group in _connected(here, local):
                factor = self._contract(group, local)
                if not level:
                    finished.append(factor)
                    continue
                shared = [axis for axis in factor.axes if axis in self.homes]
                outer = frozenset().union(*(self.homes[axis] for axis in shared))
                if outer == level:
                    raise self._intractable(shared)
                for plate in sorted(level - outer):
                    factor = self._multiply_over(factor, plate)
                levels[outer].append(factor)
        return functools.reduce(self._times, sorted(finished, key=lambda f: self.size(f.axes)))

    def _intractable(self, variables: Sequence[int]) -> ValueError:
        described = " and ".join(
            f"{self.names[axis]!r} (in {', '.join(repr(self.names[p]) for p in sorted(home))})"
            for axis in variables
            if (home := self.homes[axis])
        )
        return ValueError(
            f"{self.owner}: these plates are intractable, with no polynomial-time order: "
            f"{described} are coupled, but none of them is in the plates of all the others"
        )

    def _multiply_over(self, factor: Factor, plate: int) -> Factor:
        at = factor.axes.index(plate)
        before, after = factor.axes[:at], factor.axes[at + 1 :]
        return Factor(
            self.builder.product(self._view(factor, before, [plate], after)), before + after
        )

    def _contract(self, factors: Sequence[Factor], local: frozenset[int]) -> Factor:
        """Multiply the factors, and sum each local variable as soon as no other factor has it."""
        uses = collections.Counter(axis for factor in factors for axis in factor.axes)
        waiting = [
            self._sum(factor, tuple(x for x in factor.axes if x in local and uses[x] == 1))
            for factor in factors
        ]
        inputs = [frozenset(factor.axes) for factor in waiting]
        sizes = {axis: max(1, self.sizes[axis]) for axis in uses}
        for first, second in pairs_in_order(inputs, frozenset(uses) - local, sizes):
            a, b = waiting[first], waiting[second]
            common = [axis for axis in a.axes if axis in b.axes]
            uses.subtract(common)
            summed = tuple(axis for axis in common if axis in local and uses[axis] == 1)
            waiting.append(self._matmul(a, b, summed) if summed else self._times(a, b))
        return waiting[-1]

    def _times(self, a: Factor, b: Factor) -> Factor:
        if len(a.axes) < len(b.axes):
            a, b = b, a
        axes = (*a.axes, *(axis for axis in b.axes if axis not in a.axes))
        # Neighbouring axes that the same sides have are merged, which keeps the arrays flat.
        groups: list[list[int]] = [[]]
        last = None
        for axis in axes:
            sides = (axis in a.axes, axis in b.axes) if self.sizes[axis] != 1 else last
            if last is not None and sides != last:
                groups.append([])
            groups[-1].append(axis)
            last = sides
        views = (self._view(f, *([x for x in g if x in f.axes] for g in groups)) for f in (a, b))
        return Factor(self.builder.times(*views), axes)

    def _sum(self, factor: Factor, summed: Axes) -> Factor:
        if not summed:
            return factor
        ones = self.builder.fill((1, self.size(summed), 1), self.builder.semiring.one)
        return self._matmul(factor, Factor(ones, summed), summed)

    def _matmul(self, a: Factor, b: Factor, summed: Axes) -> Factor:
        batch = tuple(axis for axis in a.axes if axis in b.axes and axis not in summed)
        rows = tuple(axis for axis in a.axes if axis not in b.axes)
        columns = tuple(axis for axis in b.axes if axis not in a.axes)
        left, right = self._view(a, batch, rows, summed), self._view(b, batch, summed, columns)
        self.eliminations.append(Elimination(left, right, batch, rows, columns, summed))
        return Factor(self.builder.matmul(left, right), batch + rows + columns)


cached_problem = functools.lru_cache(maxsize=256)(Problem)
