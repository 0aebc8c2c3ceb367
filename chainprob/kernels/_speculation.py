"""Emit a vector's ordinary formula, and one cheap test of whether it needs a rare branch.

The test may err on the safe side, because the general code is right for every element. So all the
checks for NaN and infinities become one: a sum of their subjects, each times 0, is NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from chainprob.kernels import _expr as e
from chainprob.kernels._control_flow import I1, I32
from chainprob.kernels._expr import Expr
from chainprob.kernels._simd import Vectors

_REGISTER_BYTES = 32

# The arguments that must be finite if the result is.
_CARRIED = dict.fromkeys((e.ADD, e.SUB, e.MUL, e.FMA, e.NEG, e.ABS, e.FLOOR), slice(None))
_CARRIED |= {e.DIV: slice(1), e.RARELY: slice(2, None)}


def _causes(test: Expr, wanted: bool = True) -> Iterator[tuple[Expr, bool]]:
    """Conditions and truth values, one of which is met whenever ``test`` has the ``wanted`` one."""
    if test.op is e.NOT:
        yield from _causes(test.args[0], not wanted)
    elif test.op is (e.OR if wanted else e.AND):
        for part in test.args:
            yield from _causes(part, wanted)
    else:
        yield test, wanted


def _unless_finite(test: Expr, wanted: bool, largest: float) -> Expr | None:
    """A value that is not finite whenever this cause is met, if there is one."""
    if test.op not in (e.EQ, e.NE, e.LT, e.LE):
        return None
    x, bound = test.args
    if x is bound:
        return x if test.op is (e.NE if wanted else e.EQ) else None
    limit = bound.payload if bound.op is e.CONSTANT else 0
    if test.op is e.LT:
        is_met_only_there = limit <= -largest if wanted else limit == math.inf
    else:
        is_met_only_there = test.op is e.EQ and wanted and math.isinf(limit)
    return (x.args[0] if x.op is e.ABS else x) if is_met_only_there else None


def _without_implied(values: Sequence[Expr]) -> list[Expr]:
    def carried(x: Expr) -> Sequence[Expr]:
        return x.args[_CARRIED.get(x.op, slice(0))]

    implied = set(e.schedule([arg for x in values for arg in carried(x)], needs=carried))
    return [x for x in dict.fromkeys(values) if x not in implied]


def speculate(
    v: Vectors, roots: Sequence[Expr], known: dict[Expr, Any], steady: Container[Expr]
) -> tuple[list[Any], ir.Value]:
    """Return the values, and whether they may be wrong. ``steady`` inputs outlast the loop."""
    b = v.builder
    causes: dict[tuple[int, bool], Expr] = {}
    for expr in e.schedule(roots, known, e.eager_args):
        if expr.op is e.RARELY:
            causes |= {(id(test), wanted): test for test, wanted in _causes(expr.args[0])}
            known[expr] = known[expr.args[2]]
        else:
            known[expr] = v.operation(expr, [known[arg] for arg in expr.args])

    def moves(x: Expr) -> bool:
        return any(leaf.op is e.INPUT for leaf in e.schedule([x], steady))

    largest, finite, others = float(np.finfo(v.working).max), [], []
    for (_, wanted), test in causes.items():
        if (subject := _unless_finite(test, wanted, largest)) is None:
            others.append(test if wanted else ~test)
        else:
            finite.append(subject)

    # Masks wider than a register would be packed and unpacked at every step.
    width = _REGISTER_BYTES // v.working.itemsize
    narrow = Vectors(b, v.working, min(v.lanes, width))
    starts = range(0, v.lanes, narrow.lanes)

    def piece(x: Expr, start: int) -> ir.Value:
        if x.op.boolean:
            return narrow.operation(x, [piece(arg, start) for arg in x.args])
        lanes = ir.Constant(narrow.of(I32), list(range(start, start + narrow.lanes)))
        return b.shuffle_vector(known[x], known[x], lanes)

    # What does not move comes first, so that its part of the test can leave the loop.
    masks = [piece(test, start) for test in sorted(others, key=moves) for start in starts]
    if finite:
        total = zero = narrow.constant(narrow.real, 0.0)
        for x in sorted(_without_implied(finite), key=moves):
            for start in starts:
                total = narrow.multiply_add(piece(x, start), zero, total)
        masks.append(b.fcmp_unordered("!=", total, total))
    wrong = narrow.any(functools.reduce(b.or_, masks)) if masks else I1(0)
    return [known[root] for root in roots], wrong
