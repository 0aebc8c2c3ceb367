"""Emit a vector's ordinary formula, and one test of whether it needs a rare branch."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any

from llvmlite import ir

from chainprob.kernels import _expr as e
from chainprob.kernels._control_flow import I1, I32
from chainprob.kernels._doubts import doubts_about
from chainprob.kernels._expr import Expr
from chainprob.kernels._simd import REGISTER_BYTES, Vectors


def speculate(
    v: Vectors, roots: Sequence[Expr], known: dict[Expr, Any], steady: Container[Expr]
) -> tuple[list[Any], ir.Value]:
    """Return the values, and whether they may be wrong. ``steady`` inputs outlast the loop."""
    b, steps = v.builder, e.schedule(roots, known, e.eager_args)
    for expr in steps:
        args = [known[arg] for arg in e.eager_args(expr)]
        known[expr] = args[1] if expr.op is e.RARELY else v.operation(expr, args)
    finite, tests = doubts_about(steps, v.working)
    others = [test if wanted else ~test for test, wanted in tests]

    def moves(x: Expr) -> bool:
        return any(leaf.op is e.INPUT for leaf in e.schedule([x], steady))

    # Masks wider than a register would be packed and unpacked at every step.
    width = REGISTER_BYTES // v.working.itemsize
    narrow = Vectors(b, v.working, min(v.lanes, width))
    starts = range(0, v.lanes, narrow.lanes)

    def piece(x: Expr, start: int) -> ir.Value:
        if x.op.boolean:
            return narrow.operation(x, [piece(arg, start) for arg in x.args])
        lanes = ir.Constant(narrow.of(I32), list(range(start, start + narrow.lanes)))
        return b.shuffle_vector(known[x], known[x], lanes)

    # What does not move comes first, so that its part of the test can leave the loop.
    masks = [piece(test, start) for test in sorted(others, key=moves) for start in starts]
    if finite:  # a sum of values, each times 0, is NaN unless all are finite
        total = zero = narrow.constant(narrow.real, 0.0)
        for x in sorted(finite, key=moves):
            for start in starts:
                total = narrow.multiply_add(piece(x, start), zero, total)
        masks.append(b.fcmp_unordered("!=", total, total))
    wrong = narrow.any(functools.reduce(b.or_, masks)) if masks else I1(0)
    return [known[root] for root in roots], wrong
