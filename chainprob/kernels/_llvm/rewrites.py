"""Rewrite a program for its shapes: hoist costly terms of broadcast inputs, unroll short rows."""

import functools
import math
from collections.abc import Sequence

from chainprob.kernels._layout import Shape
from chainprob.kernels._math.elementary import maximum, minimum
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import Formula, where
from chainprob.kernels._trace.program import ROW_OPS, Program

MIN_REPEATS = 4


def hoist(
    program: Program, shape: Shape, strides: Sequence[Sequence[int]]
) -> tuple[list[tuple[Program, Shape, list[int]]], Program]:
    """Return the early programs, each with its shape and the inputs it reads, and the main one.

    The main program takes the early outputs after the original inputs. ``program`` must be
    lowered for NumPy, so that each costly function is still a single node.
    """
    extent: dict[Expr, Shape] = {}
    costly: set[Expr] = set()
    for expr in e.schedule(program.outputs):
        if expr.op is e.INPUT:
            steps = strides[expr.payload]
            extent[expr] = tuple(n if step else 1 for n, step in zip(shape, steps, strict=True))
        elif expr.op in ROW_OPS:
            extent[expr] = shape
        else:
            extents = [(1,) * len(shape), *(extent[arg] for arg in expr.args)]
            extent[expr] = tuple(map(max, zip(*extents, strict=True)))
        if is_costly(expr) or not costly.isdisjoint(expr.args):
            costly.add(expr)

    def is_early(expr: Expr) -> bool:
        repeated = math.prod(extent[expr]) * MIN_REPEATS <= math.prod(shape)
        is_number = not (expr.op.boolean or isinstance(expr.op, e.Loop) or expr.op is e.PHILOX)
        return repeated and is_number and expr in costly

    groups: dict[Shape, list[Expr]] = {}
    for expr in e.schedule(program.outputs, needs=lambda x: () if is_early(x) else x.args):
        if is_early(expr):
            groups.setdefault(extent[expr], []).append(expr)

    early = []
    for own_shape, terms in groups.items():
        inputs = [x for x in e.schedule(terms) if x.op is e.INPUT]
        renamed = dict(zip(inputs, e.placeholders(len(inputs)), strict=True))
        reads = [x.payload for x in inputs]
        early.append((Program(len(inputs), e.substitute(terms, renamed)), own_shape, reads))
    hoisted = [term for terms in groups.values() for term in terms]
    inputs = e.placeholders(program.arity + len(hoisted))
    replacements = dict(zip(hoisted, inputs[program.arity :], strict=True))
    return early, Program(len(inputs), e.substitute(program.outputs, replacements))


def is_costly(expr: Expr) -> bool:
    return isinstance(expr.op, Formula | e.Loop) and expr.op not in (maximum, minimum)


def _sum_in_pairs(terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return _sum_in_pairs(terms[:half]) + _sum_in_pairs(terms[half:]) if half else terms[0]


def _maximum(terms: Sequence[Expr]) -> Expr:
    """It passes over NaN, as ``row_max`` does in compiled code."""
    return functools.reduce(lambda a, b: where(b > a, b, a), terms, e.constant(-math.inf))


@functools.lru_cache(maxsize=256)
def unrolled(program: Program, length: int) -> Program:
    """For a program whose outputs are all per row. It takes each column of each input in turn."""
    inputs, columns = e.placeholders(program.arity), e.placeholders(program.arity * length)
    totals: dict[Expr, Expr] = {}
    for reduction in program.reductions:
        terms = [
            e.substitute(
                reduction.args, totals | dict(zip(inputs, columns[j::length], strict=True))
            )[0]
            for j in range(length)
        ]
        totals[reduction] = (_sum_in_pairs if reduction.op is e.ROW_SUM else _maximum)(terms)
    return Program(len(columns), e.substitute(program.outputs, totals))
