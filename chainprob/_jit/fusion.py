"""Drop what no result needs, order the rest, and join neighbouring maps into one kernel each.

Every operation gets a level, below those of its readers. Only a reader that takes each element
where it was made may share its level, and it then shares its kernel, so no cycle can arise.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from chainprob._jit.builder import inputs_of
from chainprob._jit.graph import Map, Op, Python, Routine, Value, View
from chainprob.kernels import Expr, expr, placeholders, schedule

# A larger kernel would spill its registers, and take long to compile.
_MOST_OPERANDS, _MOST_STEPS = 24, 600


def _pruned(op: Map, needed: set[Value]) -> Map:
    kept = [index for index, view in enumerate(op.writes) if view.value in needed]
    roots = [op.outputs[index] for index in kept] + ([] if op.guard is None else [op.guard])
    used = inputs_of(roots)
    roots = expr.substitute(roots, dict(zip(used, placeholders(len(used)), strict=True)))
    return dataclasses.replace(
        op,
        reads=[op.reads[x.payload] for x in used],
        writes=[op.writes[index] for index in kept],
        outputs=roots[: len(kept)],
        guard=None if op.guard is None else roots[-1],
    )


def _is_guard(op: Op) -> bool:
    return isinstance(op, Map) and op.guard is not None


def live(ops: Sequence[Op], results: Iterable[Value]) -> list[Op]:
    needed, kept = set(results), []
    for op in reversed(ops):
        # Python checks its results' shapes, on which other constants may rest.
        if (
            _is_guard(op)
            or isinstance(op, Python)
            or any(view.value in needed for view in op.writes)
        ):
            kept.append(_pruned(op, needed) if isinstance(op, Map) else op)
            needed.update(kept[-1].needs)
    return kept[::-1]


def _can_share(first: Op, second: Op, value: Value) -> bool:
    """Whether ``second`` can take ``value`` from the registers of ``first``."""
    if not (isinstance(first, Map) and isinstance(second, Map)) or first.by_rows or second.by_rows:
        return False
    is_unrounded = value.dtype.kind != "f" or value.dtype == first.working
    views = [view for view in (*first.writes, *second.reads) if view.value is value]
    return (
        first.working == second.working
        and is_unrounded
        and not value.is_sum
        and all(view.is_whole for view in views)
        and all(view.value.prior is not value for view in second.writes)
    )


def _sources(ops: Sequence[Op]) -> dict[Op, dict[Op, bool]]:
    """For each operation, those that must not come later, and whether they can join it."""
    maker: dict[Value, Op] = {}
    sources: dict[Op, dict[Op, bool]] = {}
    barriers: list[Op] = []
    for op in ops:
        own = sources[op] = {}
        for value in op.needs:
            if source := maker.get(value):
                own[source] = own.get(source, True) and _can_share(source, op, value)
        if isinstance(op, Python) or (isinstance(op, Routine) and op.trusts_data):
            own.update(dict.fromkeys(barriers, False))
            barriers = [op]
        elif _is_guard(op):
            barriers.append(op)
        maker.update(dict.fromkeys((view.value for view in op.writes), op))
    return sources


class _Group:
    """Maps over equally many elements, which one nest of loops can visit."""

    def __init__(self, op: Map) -> None:
        views = [*op.reads, *op.writes]
        self.members = [op]
        self.cuts = {1, math.prod(op.shape), *(count for view in views for count, _ in view.walk)}
        self.reads = {(view.value, view.offset, view.walk) for view in op.reads}
        self.made = {view.value for view in op.writes}
        self.steps = len(schedule(op.outputs))

    @staticmethod
    def fit(groups: Sequence[_Group]) -> bool:
        cuts = sorted(set().union(*(group.cuts for group in groups)))
        made = set().union(*(group.made for group in groups))
        operands = {read for group in groups for read in group.reads if read[0] not in made}
        return (
            all(larger % smaller == 0 for smaller, larger in itertools.pairwise(cuts))
            and len(operands) <= _MOST_OPERANDS
            and sum(group.steps for group in groups) <= _MOST_STEPS
        )

    def absorb(self, other: _Group, group_of: dict[Op, _Group]) -> None:
        self.members += other.members
        self.cuts |= other.cuts
        self.reads |= other.reads
        self.made |= other.made
        self.steps += other.steps
        group_of.update(dict.fromkeys(other.members, self))

    def suits(self, other: _Group) -> bool:
        """Whether two groups of one level gain from one kernel."""
        first, second = self.members[0], other.members[0]
        size = max(self.cuts)
        if first.by_rows or second.by_rows or first.working != second.working:
            return False
        shares = size == 1 or any(value.size > 1 for value, *_ in self.reads & other.reads)
        return size == max(other.cuts) and shares and self.fit([self, other])


def _levels(ops: Sequence[Op]) -> tuple[dict[Op, int], dict[Op, _Group]]:
    """A map joins its first readers if it can. Anything else runs as early as it may."""
    sources = _sources(ops)
    level: dict[Op, int] = {}
    readers: dict[Op, list[Op]] = collections.defaultdict(list)
    for op in ops:
        level[op] = max((level[x] + (not joins) for x, joins in sources[op].items()), default=0)
        for source in sources[op]:
            readers[source].append(op)
    group_of: dict[Op, _Group] = {op: _Group(op) for op in ops if isinstance(op, Map)}
    for op in filter(readers.get, reversed(ops)):
        latest = min(level[reader] for reader in readers[op])
        first = [reader for reader in readers[op] if level[reader] == latest]
        if all(sources[reader][op] for reader in first):
            groups = list(dict.fromkeys(group_of[x] for x in (*first, op)))
            if _Group.fit(groups):
                level[op] = latest
                for group in groups[1:]:
                    groups[0].absorb(group, group_of)
                continue
        level[op] = min(level[op], latest - 1)
    return level, group_of


def _inlined(roots: Sequence[Expr], inputs: Sequence[Expr]) -> list[Expr]:
    """``roots`` on ``inputs``. A condition that was to be stored as 0 or 1 is used as it is."""
    new = dict(zip(placeholders(len(inputs)), inputs, strict=True))
    for x in schedule(roots, new):
        args = [new[arg] for arg in x.args]
        new[x] = expr.node(x.op, *args, payload=x.payload)
        if x.op in (expr.NE, expr.EQ) and args[1].is_constant(0) and args[0].op is expr.WHERE:
            test, if_true, if_false = args[0].args
            if if_true.is_constant(1) and if_false.is_constant(0):
                new[x] = test if x.op is expr.NE else ~test
    return [new[root] for root in roots]


def _joined(group: _Group, order: dict[Op, int], is_stored: set[Value]) -> Map:
    members = sorted(group.members, key=order.__getitem__)
    if members[0].by_rows:
        return members[0]
    cuts = sorted(group.cuts)
    shape = tuple(larger // smaller for smaller, larger in itertools.pairwise(cuts))[::-1]
    made: dict[Value, Expr] = {}
    reads: dict[View, Expr] = {}
    writes, outputs, guards = [], [], []

    def common(view: View) -> Any:
        return view.reshaped(shape)

    def operand(view: View) -> Expr:
        if view.value in made:
            return made[view.value]
        return reads.setdefault(common(view), expr.node(expr.INPUT, payload=len(reads)))

    for op in members:
        roots = op.outputs + ([] if op.guard is None else [op.guard])
        found = _inlined(roots, list(map(operand, op.reads)))
        guards += found[len(op.outputs) :]
        for view, output in zip(op.writes, found, strict=False):
            made[view.value] = output
            if view.value in is_stored:
                writes.append(common(view))
                outputs.append(output)
    label = " ".join(dict.fromkeys(op.label for op in members))
    guard = functools.reduce(Expr.__or__, dict.fromkeys(guards)) if guards else None
    return Map(label, op.phase, list(reads), writes, shape, op.working, outputs, guard)


def _leading_python(ops: Sequence[Op]) -> list[Op]:
    """Draws, mostly: what Python can do before any machine code runs."""
    later: set[Value] = set()
    leading: list[Op] = []
    for op in ops:
        if isinstance(op, Python):
            if not op.has_effect or not op.label.startswith("draw") or later & set(op.needs):
                break
            leading.append(op)
        else:
            later.update(view.value for view in op.writes)
    return leading


def scheduled(ops: Sequence[Op], kept: set[Value]) -> list[Op]:
    """One phase as it will run. ``kept`` is what outlives it."""
    leading = _leading_python(ops)
    ops = [op for op in ops if op not in leading]
    level, group_of = _levels(ops)
    by_level: dict[int, list[Op]] = collections.defaultdict(list)
    for op in ops:
        by_level[level[op]].append(op)
    for same in by_level.values():
        settled: list[_Group] = []
        for group in dict.fromkeys(group_of[op] for op in same if op in group_of):
            if host := next((other for other in settled if other.suits(group)), None):
                host.absorb(group, group_of)
            else:
                settled.append(group)

    is_stored = set(kept)
    for op in ops:
        is_stored.update(set(op.needs) - (group_of[op].made if op in group_of else set()))
    order, result = {op: index for index, op in enumerate(ops)}, leading
    for _, same in sorted(by_level.items()):
        groups = dict.fromkeys(group_of[op] for op in same if op in group_of)
        result += [_joined(group, order, is_stored) for group in groups]
        result += sorted(
            (op for op in same if op not in group_of), key=lambda op: type(op) is Python
        )
    return result
